"""The shapes of Arm Compute Library's test data sets. FUSEWRIGHT_FULL_TESTS=1 runs all, instead of a sample."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import references
from conftest import DEVICES
from numpy.testing import assert_allclose, assert_array_equal
from references import BF16, FULL, assert_sums_close, run

import fusewright as fw

FILE = Path(__file__).parents[3] / "shared/data/acl_shapes.json"
SAMPLE = {device: 1 if device.startswith("opencl") else 6 for device in DEVICES}  # PoCL builds slowly


def cases(kind):
    """Each case comes with a number that is fixed for it, and chooses the variations that it is run with."""
    if not FILE.exists():
        return pytest.mark.skip("there is no ../shared")
    listed = list(enumerate(json.loads(FILE.read_text())[kind]))
    random.Random(kind).shuffle(listed)
    chosen = [
        pytest.param(device, number, case, id=f"{device}-{case['id']}")
        for device, count in SAMPLE.items()
        for number, case in listed[: None if FULL else count]
    ]
    return pytest.mark.parametrize(("device", "number", "case"), chosen, indirect=["device"])


def uniform(rng, shape, dtype=np.float32, reach=1):
    return rng.uniform(-reach, reach, shape).astype(dtype)


def window_options(case):
    pad = case["pad"]
    options = {name: tuple(case[name]) for name in ("stride", "dilation") if name in case}
    return options | {
        "padding": ((pad["top"], pad["bottom"]), (pad["left"], pad["right"])),
        "rounding": case["rounding"],
    }


def in_layout(array, layout):
    return np.ascontiguousarray(array.transpose(0, 3, 1, 2)) if layout == "NCHW" else array


@cases("conv2d")
def test_conv2d(device, number, case, rng):
    dtype, layout = [np.float32, np.float16, BF16][number % 3], ["NHWC", "NCHW"][number // 3 % 2]
    x, w = uniform(rng, case["input"], dtype), uniform(rng, case["weights"], dtype)
    result_type = np.float32 if dtype == BF16 else dtype
    bias, options = uniform(rng, case["bias"], result_type), window_options(case) | {"groups": case["groups"]}

    def convolve(x, w=in_layout(w, layout), bias=bias):  # noqa: B008
        return fw.conv2d(x, w, bias, layout=layout, out_dtype=result_type, **options)

    changing = [in_layout(w, layout), bias] if number // 6 % 2 else []
    found = run(convolve, in_layout(x, layout), *changing, device=device)
    expected, magnitude = references.conv2d(x, w, **options) + bias, references.conv2d(abs(x), abs(w), **options) + 1
    assert list(expected.shape) == case["output"] and found.dtype == result_type
    assert_sums_close(found, in_layout(expected, layout), in_layout(magnitude, layout), w[0].size)


@cases("depthwise_conv2d")
def test_depthwise_conv2d(device, number, case, rng):
    dtype, layout = [np.float32, np.float16][number % 2], ["NHWC", "NHWC", "NCHW"][number % 3]
    channels, options = case["weights"][2] * [1, 2, 4, 5, 8][number % 5], window_options(case)
    x, w, bias = (uniform(rng, shape, dtype) for shape in (case["input"], [*case["weights"][:2], channels], [channels]))

    def convolve(x, w=w, bias=bias):
        return fw.depthwise_conv2d(x, w, bias, layout=layout, **options)

    found = run(convolve, in_layout(x, layout), *([w, bias] if number // 2 % 2 else []), device=device, kernels=1)
    expected, magnitude = (references.depthwise_conv2d(a, b, **options) for a, b in ((x, w), (abs(x), abs(w))))
    assert list(expected.shape[:3]) == case["output"][:3]
    assert_sums_close(found, in_layout(expected + bias, layout), in_layout(magnitude + 1, layout), w[..., 0].size)


def check_quantized(device, number, rng, convolve, reference, input_shape, weight_shape, axis):
    """The result is the exact integer sum times the ratio of the scales, rounded once."""
    dtype, per_channel = [np.uint8, np.int8][number % 2], number // 2 % 2
    least, greatest, channels = np.iinfo(dtype).min, np.iinfo(dtype).max, weight_shape[axis]
    x = rng.integers(least, greatest, input_shape, dtype, endpoint=True)
    w = rng.integers(0, 256, weight_shape, np.uint8).view(np.int8 if per_channel else dtype)
    x_zero, w_zero, zero = least + 100, 0 if per_channel else least + 140, least + 60
    x_scale, w_scale = np.float32(0.02), rng.uniform(0.01, 0.02, channels if per_channel else ()).astype(np.float32)
    bias = rng.integers(-5000, 5000, channels, np.int32)
    real = (reference(x.astype(int) - x_zero, w.astype(int) - w_zero) + bias) * (x_scale * w_scale)
    scale = np.float32(abs(real).max() / 250)

    def quantized(x):
        weights = fw.dequantize(w, w_scale, w_zero, axis=axis if per_channel else None)
        offsets = fw.dequantize(bias, x_scale * w_scale, 0, axis=0 if per_channel else None)
        return fw.quantize(fw.relu(convolve(fw.dequantize(x, x_scale, x_zero), weights, offsets)), scale, zero, dtype)

    steps = np.clip(np.maximum(real, 0) / scale + zero, least, greatest)
    assert abs(run(quantized, x, device=device) - steps).max() <= 0.5 + 256 * 4 * 2.0**-24  # four float32 roundings


@cases("conv2d")
def test_quantized_conv2d(device, number, case, rng):
    options = window_options(case) | {"groups": case["groups"]}
    functions = partial(fw.conv2d, **options), partial(references.conv2d, **options)
    check_quantized(device, number, rng, *functions, case["input"], case["weights"], 0)


@cases("depthwise_conv2d")
def test_quantized_depthwise_conv2d(device, number, case, rng):
    options, shape = window_options(case), [*case["weights"][:2], case["weights"][2] * (1 + number % 3)]
    functions = partial(fw.depthwise_conv2d, **options), partial(references.depthwise_conv2d, **options)
    check_quantized(device, number, rng, *functions, case["input"], shape, 2)


@cases("matmul")
def test_matmul(device, number, case, rng):
    dtype = [np.float32, np.float16][number % 2]
    a, b = uniform(rng, case["lhs"], dtype), uniform(rng, case["rhs"], dtype)

    def products(a, at, b, bt):
        return [fw.matmul(x, y, adj_lhs=x is at, adj_rhs=y is bt) for x in (a, at) for y in (b, bt)]

    for found in run(products, a, a.mT.copy(), b, b.mT.copy(), device=device, kernels=4):
        assert list(found.shape) == case["output"]
        assert_sums_close(found, np.float64(a) @ b, np.float64(abs(a)) @ abs(b), a.shape[-1])


@cases("softmax")
def test_softmax(device, number, case, rng):
    dtype, beta, log = [np.float32, np.float16][number % 2], 1 + number // 2 % 2, number % 3 == 0
    x = uniform(rng, case["input"], dtype, 10)
    found = run(lambda t: fw.softmax(t, case["axis"], beta=beta, log=log), x, device=device, kernels=1)
    expected = references.softmax(x, case["axis"], beta, log)
    # An exponent is rounded at its own size, up to 40, which is a relative error in the result of as many roundings.
    assert_sums_close(found, expected, 1 + abs(expected) if log else expected, x.shape[-1] + 100)


@cases("pool2d")
def test_pool2d(device, number, case, rng):
    dtype, layout = [np.float32, np.float16][number % 2], ["NHWC", "NHWC", "NCHW"][number % 3]
    x, options = uniform(rng, case["input"], dtype), window_options(case) | {"exclude_padding": case["exclude_padding"]}
    pool = partial(fw.pool2d, kind=case["type"], window=case["window"], layout=layout, **options)
    expected = references.pool2d(x, case["type"], case["window"], **options)
    assert list(expected.shape) == case["output"]
    found = run(pool, in_layout(x, layout), device=device, kernels=1)
    assert_sums_close(found, in_layout(expected, layout), int(case["type"] != "max"), np.prod(case["window"]))


@cases("resize")
def test_resize(device, number, case, rng):
    dtype, layout = [np.float32, np.float16, np.int8][number // 6 % 3], ["NHWC", "NCHW"][number // 18 % 2]
    method, sampling = case["interpolation"], "corners" if case["align_corners"] else case["sampling"]
    x, size = uniform(rng, case["input"], dtype, 127 if dtype == np.int8 else 5), case["output"][1:3]
    resize = partial(fw.resize, size=size, method=method, sampling=sampling, layout=layout)
    found = run(resize, in_layout(x, layout), device=device)
    expected = in_layout(references.resize(x, size, method, sampling), layout)
    assert found.dtype == dtype
    if method == "nearest":
        assert_array_equal(found, expected)
    elif dtype == np.int8:
        assert_allclose(found, expected, rtol=0, atol=0.5 + 127 * 8 * 2.0**-24)
    else:
        assert_sums_close(found, expected, 5, 4)
