"""A 16-bit `precision` gives the right answer to its number of digits, or says that it cannot."""

import numpy as np
import pytest
from onnx_models import parsed

import fusewright as fw
from fusewright.dtypes import F32
from fusewright.fusion.target import Target

HALVES = pytest.mark.parametrize("precision", ["float16", "bfloat16"])
FREQUENCIES = (1e4 ** -(np.arange(16) / 16)).astype(F32)
PLACES = np.arange(3000, 3008)
MIXING = np.random.default_rng(0).normal(size=(3, 16)).astype(F32)


@pytest.fixture
def narrowing(monkeypatch):
    """Even a CPU then keeps its tensors in 16 bits, so that no GPU is needed to test that."""
    monkeypatch.setattr(Target, "of", Target)


pytestmark = pytest.mark.usefixtures("narrowing")


def stored(function, device, precision, *arrays):
    """Unfused, every operator's result goes through memory."""
    return [fw.jit(function, device=device, precision=precision, fuse=fuse)(*arrays) for fuse in (True, False)]


@HALVES
@pytest.mark.parametrize(
    ("function", "array"),
    [
        (lambda x, np: np.cos(np.astype(x, "float32")[:, None] @ FREQUENCIES[None]), PLACES),
        (lambda x, np: np.sin(x[:, None] * FREQUENCIES + 0.5), PLACES.astype(F32)),
        (lambda x, np: np.sin(np.stack([x, x + 7, x / 3], axis=1) @ MIXING), PLACES.astype(F32) / 8),
        (lambda x, np: np.sin(np.cumulative_sum(x * 1.001, axis=0)), np.full(500, 3, F32)),
        (lambda x, np: np.astype(x, "float32") * 0.5 - 1500, PLACES),
        (lambda x, np: x @ PLACES.astype(F32), np.eye(8, dtype=F32)),
        (lambda x, np: np.astype(x * 3 + 1, "int32"), PLACES.astype(F32)),
    ],
    ids=["rotary", "timestep", "fourier features", "phase", "distance", "soft argmax", "index"],
)
def test_angles_and_positions_keep_their_digits(precision, function, array):
    for found in stored(lambda x: function(x, fw), "cpu", precision, array):
        np.testing.assert_allclose(found, function(array, np), atol=1e-2)


@HALVES
@pytest.mark.parametrize("huge", [-3.4e38, -1e9])
def test_masks_keep_working(device, rng, precision, huge):
    x, keep = rng.normal(size=(6, 40)).astype(F32), rng.random((6, 40)) < 0.5
    mask = np.where(keep, 0, huge).astype(F32)

    def masked(x, keep, mask):
        given, made = x * 2 + mask, fw.where(keep, x * 2, huge)
        return fw.softmax(given), fw.softmax(made), fw.max(given, axis=1), fw.sigmoid(made + 1)

    weights = np.exp(2 * x) * keep / (np.exp(2 * x) * keep).sum(1, keepdims=True)
    expected = weights, weights, (2 * x + mask).max(1), keep / (1 + np.exp(-2 * x - 1))
    for found in stored(masked, device, precision, x, keep, mask):
        for array, right in zip(found, expected, strict=True):
            np.testing.assert_allclose(array, right, rtol=0.05, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: np.log(np.maximum((x * x) @ abs(w), 1e-14)),
        lambda x, w: (x * 1e-3) @ w * 1e9,
        lambda x, w: (x * 1e8) @ (w * 1e-9),
        lambda x, w: np.log(abs(x * 1e-4).sum(axis=1)),
    ],
    ids=["mel spectrogram", "large factor", "small weights", "logarithm"],
)
def test_what_float16_would_flush_to_zero_keeps_its_digits(device, rng, function):
    x, w = rng.normal(0, 1e-5, (20, 48)).astype(F32), rng.normal(size=(48, 24)).astype(F32)
    expected = function(x.astype(float), w)
    for found in stored(lambda x: function(x, w), device, "float16", x):
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())


def test_an_infinity_stays_one_in_a_product_of_small_weights():
    x, w = np.float32([[np.inf, 1], [2, 3]]), np.full((2, 2), 2.0**-30, F32)
    expected = [[np.inf] * 2, [5 * 2.0**-30] * 2]
    np.testing.assert_array_equal(fw.jit(lambda x: x @ w, device="cpu", precision="float16")(x), expected)


def test_an_overflow_of_float16_names_its_operator(device):
    """The middle products share one kernel, and only the second overflows."""
    eye = np.eye(64, dtype=F32)
    model = parsed(
        """(float[9, 64] x) => (float y) {
            ["in"] a = MatMul(x, u)  ["first"] b = MatMul(a, u)  ["second"] c = MatMul(b, v)  ["third"] d = MatMul(c, w)
            ["out"] y = MatMul(d, u) }""",
        u=eye, v=eye * 1024, w=eye / 1024,
    )  # fmt: skip
    x, half = np.full((9, 64), 32, F32), fw.load(model, device=device, precision="float16", fuse=False)
    loud = x.copy()
    loud[8, 63] = -64
    with pytest.raises(fw.InputError, match=r"values in MatMul 'second' reach beyond 65,504.*bfloat16"):
        half.run({"x": loud})
    with pytest.raises(fw.InputError, match="MatMul 'in'"):
        half.run({"x": x * 1e4})
    np.testing.assert_array_equal(half.run({"x": x})["y"], x)
    np.testing.assert_array_equal(fw.load(model, device=device, precision="bfloat16").run({"x": loud})["y"], loud)
    assert not np.isfinite(half.run({"x": x * np.inf})["y"]).any()  # An infinity is no overflow.


def test_weights_beyond_float16_are_refused():
    with pytest.raises(fw.ModelError, match=r"weights of .* reach beyond 65,504"):
        fw.jit(lambda x: x @ np.full((16, 16), 1e5, F32), device="cpu", precision="float16")(np.ones((16, 16), F32))


def test_wide_numbers_round_to_16_bits_once(device):
    """Each lies just beside a tie, which it would hit on its way through float32."""
    for dtype, tie, step in (np.float64, 1 + 2**-8, 2**-40), (np.int64, 2**40 + 2**32, 1), (np.int32, 2**30 + 2**22, 1):
        x = np.array([tie + step, tie - step, tie, -tie - step, 0], dtype)
        below, above = tie / 257 * 256, tie / 257 * 258
        found = fw.jit(lambda x: fw.astype(x, "bfloat16"), device=device)(x)
        np.testing.assert_array_equal(found.astype(float), [above, below, below, -above, 0])
    x = np.array([1 + 2**-11 + 2**-40, 65520 - 2**-30, 2**-25 + 2**-70, 1e300, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(fw.jit(lambda x: fw.astype(x, "float16"), device=device)(x), x.astype("f2"))


def test_only_a_value_that_is_clipped_at_both_ends_goes_unchecked():
    x, w = np.full((16, 16), -1e5, F32), np.eye(16, dtype=F32)
    both, one = (fw.jit(lambda x, lo=lo: fw.clip(x, lo, 6) @ w, device="cpu", precision="float16") for lo in (-6, -1e6))
    np.testing.assert_array_equal(both(x), -6)
    with pytest.raises(fw.InputError, match="beyond 65,504"):
        one(x)
