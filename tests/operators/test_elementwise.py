import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import BF16, run

import fusewright as fw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the special values

FLOATS = np.float32([0, -0.0, 0.1, -0.3, 0.5, 1, -1, 1.5, 2.5, -2.5, 7, -30, 100, -100, 1e30, np.inf, -np.inf, np.nan])
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
erf = np.vectorize(math.erf)


def edge_values(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [n for n in (least, least + 1, -7, -1, 0, 1, 2, 3, 7, 70, greatest - 1, greatest) if n >= least], dtype
    )


def assert_like(found, expected, name):
    if found.dtype.kind == "f":
        assert_allclose(found, expected.astype(found.dtype), rtol=2e-6, atol=1e-37, err_msg=name)
    else:
        assert_array_equal(found, expected, err_msg=name, strict=True)


def test_functions_of_one_float(device):
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log log1p log2
    log10 negative positive reciprocal round sign signbit sin sinh sqrt square tan tanh trunc"""
    found = run(lambda x: {name: getattr(fw, name)(x) for name in names.split()}, FLOATS, device=device)
    for name, result in found.items():
        assert_like(result, getattr(np, name)(FLOATS.astype(np.float64)), name)


def test_functions_of_two_floats(device):
    names = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
    logical_and logical_or logical_xor maximum minimum multiply not_equal pow remainder subtract"""
    found = run(lambda a, b: {n: getattr(fw, n)(a, b) for n in names.split()}, FLOATS[:, None], FLOATS, device=device)
    for name, result in found.items():
        expected = getattr(np, name)(FLOATS[:, None].astype(np.float64), FLOATS)
        if name == "logaddexp":  # the sum may cancel
            assert_allclose(result, expected, rtol=1e-6, atol=2e-7)
        else:
            assert_like(result, expected, name)


@pytest.mark.parametrize("dtype", [fw.float32, fw.float16, fw.bfloat16])
def test_nextafter(device, dtype):
    x = np.concat([FLOATS, [1e-45, -6e-8, 65504, np.finfo(np.float32).min]]).astype(dtype)
    found, expected = run(fw.nextafter, x[:, None], x, device=device), np.nextafter(x[:, None], x)
    assert found.dtype == dtype
    assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


ACTIVATIONS = {
    "identity": ((), lambda x: x),
    "linear": ((2, 3), lambda x: 2 * x + 3),
    "relu": ((), lambda x: np.maximum(x, 0)),
    "relu6": ((), lambda x: np.clip(x, 0, 6)),
    "bounded_relu": ((2,), lambda x: np.clip(x, 0, 2)),
    "lu_bounded_relu": ((2, -1), lambda x: np.clip(x, -1, 2)),
    "clamp": ((-1, 2), lambda x: np.clip(x, -1, 2)),
    "leaky_relu": ((0.1,), lambda x: np.where(x > 0, x, 0.1 * x)),
    "logistic": ((), lambda x: 1 / (1 + np.exp(-x))),
    "tanh": ((2, 0.5), lambda x: 2 * np.tanh(x / 2)),
    "soft_relu": ((), lambda x: np.logaddexp(x, 0)),
    "elu": ((0.5,), lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
    "hard_sigmoid": ((), lambda x: np.clip(x + 3, 0, 6) / 6),
    "hard_swish": ((), lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "swish": ((2,), lambda x: x / (1 + np.exp(-2 * x))),
    "mish": ((), lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "gelu": ((), lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
}


def test_activations_hold_for_large_inputs_and_pass_nan(device):
    x = np.float32([*np.linspace(-8, 8, 97), 90, -90, 1e4, -1e4, 1e30, -1e30, np.nan])
    found = run(
        lambda t: {name: getattr(fw, name)(t, *given) for name, (given, _) in ACTIVATIONS.items()}, x, device=device
    )
    for name, (_, reference) in ACTIVATIONS.items():
        assert_allclose(found[name], reference(x.astype(np.float64)), rtol=2e-6, atol=1e-6, err_msg=name)


def test_every_activation_fuses_into_a_convolution(rng):
    x, w = rng.normal(size=(1, 5, 5, 8)).astype(np.float32), rng.normal(size=(8, 1, 1, 8))

    def activated(t):
        y = fw.conv2d(t, w)
        return {name: getattr(fw, name)(y, *given) for name, (given, _) in ACTIVATIONS.items()}

    for name, result in run(activated, x, kernels=1).items():
        assert_allclose(result, ACTIVATIONS[name][1](x @ w[:, 0, 0].T), atol=1e-5, err_msg=name)


def test_approximate_gelu():
    x = np.float32([*np.linspace(-6, 6, 49), 1e20, -1e20]).astype(np.float64)
    expected = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    assert_allclose(run(lambda t: fw.gelu(t, approximate=True), np.float32(x)), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integers_wrap_and_floor(device, dtype):
    names = """add subtract multiply floor_divide remainder maximum minimum bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift less"""
    x = edge_values(dtype)
    found = run(lambda a, b: {name: getattr(fw, name)(a, b) for name in names.split()}, x[:, None], x, device=device)
    for name, result in found.items():
        assert_like(result, getattr(np, name)(x[:, None], x), name)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_integers_saturate_on_request(dtype):
    x, functions = edge_values(dtype), ["add", "subtract", "multiply"]
    found = run(lambda a, b: {name: getattr(fw, name)(a, b, saturate=True) for name in functions}, x[:, None], x)
    for name in functions:
        exact = getattr(np, name)(x[:, None].astype(object), x.astype(object))
        assert_array_equal(found[name], np.clip(exact, int(x[0]), int(x[-1])).astype(dtype), name, strict=True)


def test_powers():
    base, exponent = np.int32([[-3], [-1], [0], [1], [2], [7]]), np.int32([0, 1, 2, 5, 31, 40])
    assert_array_equal(run(fw.pow, base, exponent), base**exponent)
    x = np.float32([0.25, 1, 3, 1e3])
    for number, result in run(lambda t: {n: t**n for n in (0, 2, 3, 0.5, -0.5, -1, -2, 1.7)}, x).items():
        assert_allclose(result, x.astype(np.float64) ** float(number), rtol=1e-6)


@pytest.mark.parametrize("source", ["int8", "uint8", "int32", "uint64"])
def test_integer_casts_clip_or_wrap(device, source):
    x, cases = edge_values(source), list(itertools.product(INTEGER_TYPES, [True, False]))
    found = run(lambda t: [fw.astype(t, dtype, saturate=saturate) for dtype, saturate in cases], x, device=device)
    for (dtype, saturate), result in zip(cases, found):
        clips = saturate and np.dtype(dtype).itemsize <= x.itemsize
        expected = np.clip(x.astype(object), np.iinfo(dtype).min, np.iinfo(dtype).max) if clips else x
        assert_array_equal(result, expected.astype(dtype), strict=True)


def test_floats_truncate_and_saturate_to_integers(device):
    for dtype, result in run(lambda t: {d: fw.astype(t, d) for d in INTEGER_TYPES}, FLOATS, device=device).items():
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert result.tolist() == [0 if x != x else int(min(max(x, least), greatest)) for x in FLOATS.tolist()]


@pytest.mark.parametrize(
    ("function", "types", "expected"),
    [
        (lambda a, b: a + b, ("int8", "uint8"), "int16"),
        (lambda a, b: a * b, ("int64", "float16"), "float16"),
        (lambda a, b: a - b, ("float16", BF16), "float32"),
        (lambda a, b: a / b, ("int32", "int8"), "float32"),
        (lambda a, b: a // b, ("int32", "int8"), "int32"),
        (lambda a, b: a < b, ("float32", "int8"), "bool"),
        (lambda a: a * 0.5, ("int32",), "float32"),
        (lambda a: 3 / a, ("uint8",), "float32"),
        (lambda a: a + 1, ("int8",), "int8"),
        (lambda a: 2.0**a, ("float16",), "float16"),
        (lambda a: np.ones(3) * a, ("float16",), "float16"),
        (lambda a: a * np.ones(3), ("int16",), "float32"),
        (lambda a: a * np.ones(3), ("float64",), "float64"),
        (lambda a: a * np.float64(2), (BF16,), BF16),
        (lambda a: a * np.ones(3, np.float32), ("float16",), "float32"),
        (lambda a: fw.where(a > 0, 1.0, 0), ("int8",), "float32"),
        (lambda a: fw.sum(a), ("int8",), "int64"),
        (lambda a: fw.mean(a), ("float16",), "float16"),
    ],
)
def test_promotion(function, types, expected):
    sketch = fw.Sketch()
    assert function(*(sketch.input(f"x{n}", (3,), dtype) for n, dtype in enumerate(types))).dtype == expected
