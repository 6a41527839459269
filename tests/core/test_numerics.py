"""What a rewrite must not change: where a NaN reaches, the digits of a long sum, and that a finite result is finite."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from core.differential import agrees, build, gpu_shaped, run
from onnx_models import assert_like_onnxruntime, floats, integers, one_node, parsed, reference_session
from references import BF16

import fusewright as fw
from fusewright.devices import open_device
from fusewright.dtypes import F16, F32
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import constant, known, placeholder
from fusewright.index import variable
from fusewright.operators import linear
from fusewright.operators.quantization import quantize
from fusewright.operators.reductions import reduce, softmax


@pytest.mark.parametrize("seed", range(24))
def test_a_transposed_convolution_spreads_a_nan_only_through_its_taps(device, seed):
    if device == "opencl" and seed >= 3:
        pytest.skip("the rewrite is the same on every device")
    random = Random(seed)
    rank, (groups, inputs) = random.choice([1, 2, 2]), random.choice([(1, 5), (1, 8), (2, 3), (4, 1)])
    taps, strides, dilations = (
        [random.choice(own) for _ in range(rank)] for own in [(1, 2, 3, 4, 5)] + [(1, 2, 3, 4)] * 2
    )
    if seed % 3 == 0:
        taps, dilations = [2 * s for s in strides], [1] * rank
    x, w = floats(2, groups * inputs, *[7] * rank), floats(groups * inputs, random.choice([1, 3]), *taps)
    spoiled = w if seed % 2 else x
    spoiled.flat[random.sample(range(spoiled.size), 2)] = np.nan, np.inf
    model, feed = one_node(
        "ConvTranspose", x, w if seed % 4 > 1 else list(w), strides=strides, dilations=dilations, group=groups,
        pads=[random.randrange(3) for _ in range(2 * rank)], output_padding=[random.randrange(s) for s in strides],
    )  # fmt: skip
    assert_like_onnxruntime(device, model, feed)


@pytest.mark.parametrize(("channels", "taps", "stride"), [(1, 3, 2), (2, 7, 2), (3, 5, 4)])
def test_a_gpus_first_layer_reads_nothing_beside_its_window(opencl, channels, taps, stride):
    device, image, filters = open_device(opencl), floats(1, channels, 24, 29), floats(8, taps, taps, channels)
    image[0, 0, 9, ::7] = np.nan

    def layer(x):
        options = {"stride": [stride] * 2, "padding": [(1, 1)] * 2, "dilation": [1, 1]}
        return linear.convolve(linear.channels_last(x), constant(filters), **options)

    hardware = replace(gpu_shaped(device), launch_seconds=1e-12)  # so that copying the image pays
    assert agrees(layer, device, image, hardware=hardware).auxiliary


@pytest.mark.parametrize("fuse", [True, False])
def test_a_product_counts_past_two_to_the_24(device, fuse):
    x = np.ones((2**24 + 2**20 + 6, 1), F32)
    assert fw.jit(lambda x: x.T @ x, device=device, fuse=fuse)(x) == len(x)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 300_007, 5), (20, 100_000, 24)])
@pytest.mark.parametrize("weights", [False, True])
def test_a_long_product_is_as_accurate_as_numpy(device, rng, m, k, n, weights):
    a, b = rng.random((m, k), F32), rng.random((k, n), F32)
    found = fw.jit(lambda x: x @ b, device=device)(a) if weights else fw.jit(fw.matmul, device=device)(a, b)
    np.testing.assert_allclose(found, a.astype(float) @ b, rtol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((2048, 3), 0), ((3, 16001), 1), ((9001, 300), 0), ((100_003, 16), 0)])
def test_the_errors_of_equal_terms_do_not_add_up(device, rng, shape, axis):
    x = np.ones(shape, F32) * np.expand_dims(rng.random(shape[1 - axis], F32), axis)
    x[0, 0] = np.inf
    found = fw.jit(lambda x: x.sum(axis), device=device)(x)
    np.testing.assert_allclose(found, x.sum(axis, float), rtol=3e-6)


def test_long_sums_of_a_convolution_and_of_an_open_size(rng):
    model, feed = one_node("Conv", rng.random((1, 700, 21, 22), F32), list(rng.random((3, 700, 20, 20), F32)))
    assert_like_onnxruntime("cpu", model, feed, rtol=2e-6)
    gram = fw.load(parsed("(float[n, 3] x) => (float y) { t = Transpose(x)  y = MatMul(t, x) }"), device="cpu")
    for rows in 500_000, 600_001, 270_000:
        x = rng.random((rows, 3), F32)
        np.testing.assert_allclose(gram.run({"x": x})["y"], x.astype(float).T @ x, rtol=2e-6)


def test_one_plan_sums_a_k_of_any_length(rng):
    cpu, x = open_device("cpu"), placeholder("x", (variable("k", 1, 2**31, example=70), 3), F32)
    loaded = build([x], {"y": linear.matmul(linear.move_axis(x, 0, 1), x)}, cpu, Target(cpu.hardware))
    for rows in 1, 70, 1024, 1025, 400_000:
        array = rng.random((rows, 3), F32)
        (found,) = run(loaded.job({"k": rows}), cpu, [array], Random(0))
        assert loaded.plan.serves({"k": rows})
        np.testing.assert_allclose(found, array.astype(float).T @ array, rtol=2e-6)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_attention_averages_huge_values_without_overflow(device, rng, dtype):
    queries, keys = (rng.normal(0, 0.1, (2, n, 16)).astype(dtype) for n in (20, 300))
    values = (rng.uniform(0.5, 1, (2, 300, 16)) * 2e38).astype(dtype)

    def attention(q, k, v):
        return linear.matmul(softmax(linear.matmul(q, linear.move_axis(k, 1, 2))), v)

    agrees(attention, open_device(device), queries, keys, values)


@pytest.mark.parametrize("taps", ["dense", "depthwise"])
@pytest.mark.parametrize("form", ["QDQ", "QLinearConv"])
def test_a_quantized_bias_does_not_wrap(device, form, taps):
    groups = 1 if taps == "dense" else 4
    w, bias = integers(100, 128, 4, 4 // groups, 3, 3, dtype=np.int8), np.int32([2**31 - 9, 5000, -(2**31), 2**30])
    w[2] *= -1
    scales = {"one": np.float32(1), "step": np.float32(2**25), "zero": np.uint8(0), "middle": np.uint8(128)}
    scales |= {"w": w, "b": bias, "none": np.int8(0)}
    signature = "(uint8[1, 4, 6, 6] x) => (uint8 y)"
    floating = f"""{{ a = DequantizeLinear(x, one, zero)  u = DequantizeLinear(w, one, none)
        c = DequantizeLinear(b, one)  s = Conv<group = {groups}>(a, u, c)  y = QuantizeLinear(s, step, middle) }}"""
    whole = f"{{ y = QLinearConv<group = {groups}>(x, one, zero, w, one, none, step, middle, b) }}"
    feed = {"x": integers(100, 256, 1, 4, 6, 6, dtype=np.uint8)}
    (expected,) = reference_session(parsed(signature + floating, **scales)).run(None, feed)
    model = fw.load(parsed(signature + (floating if form == "QDQ" else whole), **scales), device=device)
    np.testing.assert_array_equal(model.run(feed)["y"], expected)


def test_padding_keeps_the_sign_of_zero(device):
    x = floats(3, 5)
    for found, zero in zip(
        fw.jit(lambda x: [fw.pad(x, [(1, 0), (0, 2)], z) for z in (0.0, -0.0)], device=device)(x), (0.0, -0.0)
    ):
        assert found.tobytes() == np.pad(x, [(1, 0), (0, 2)], constant_values=zero).tobytes()


def test_a_running_product_overflows_only_where_numpys_does(device):
    x = np.full((2, 2000), 2, F32)
    x[0, 3], x[1, :120], x[1, 120:256], x[1, 456:] = 0, 0.5, 1, 1
    np.testing.assert_array_equal(fw.jit(lambda x: np.cumprod(x, 1), device=device)(x), np.cumprod(x, 1))


@pytest.mark.parametrize("axis", [1, (1, 2), (0, 2)])
def test_a_product_overflows_only_where_numpys_does(device, axis):
    x = np.full((3, 3000, 2), 2, F32)
    x[0, 0], x[1, ::2], x[2, 100:], x[2, 50:100] = 0, 0.5, 1, 0.5
    np.testing.assert_array_equal(fw.jit(lambda x: x.prod(axis), device=device)(x), x.prod(axis))


def test_a_product_may_pass_beyond_float16_on_its_way(device):
    x = np.tile(np.repeat(F32.type([4, 0.25]), 20), (3, 1))
    agrees(lambda x: reduce(Fn.MUL, x, 1), open_device(device), x, precision=F16)


def test_a_huge_exponent_overflows(device):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 21, 4096).astype(float), 10 ** random.uniform(305, 308, 4096)
    found = fw.jit(lambda x, y: x**y, device=device)(x, y)
    np.testing.assert_array_equal(found, np.where(x > 1, np.inf, x))


def test_a_product_of_any_length(device):
    sketch = fw.Sketch()
    sketch.output("y", fw.prod(sketch.input("x", (2, "n")), axis=1))
    model = sketch.compile(device=device, sizes="any")
    for n in (0, 1, 5, 5000):
        x = np.resize(F32.type([4, 0.25]), (2, n))
        np.testing.assert_array_equal(model.run({"x": x})["y"], x.prod(1))


@pytest.mark.parametrize(("extent", "count"), [(9, 6), (10, 6), (7, 15)])
def test_a_nan_reaches_only_the_areas_that_cover_it(extent, count):
    x = np.where(np.eye(extent), np.nan, 1).astype(F32)
    result = fw.jit(lambda x: fw.resize(x, (extent, count), method="area"), device="cpu")(x)
    np.testing.assert_allclose(result, x.repeat(count, 1).reshape(extent, count, extent).mean(2), rtol=1e-6)


def test_antialiasing_spreads_a_nan_no_further_than_onnxruntime():
    model = parsed(
        '(float[16, 16] x) => (float y) { y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes) }',
        sizes=np.array([16, 7]),
    )
    assert_like_onnxruntime("cpu", model, {"x": np.where(np.eye(16), np.nan, 1).astype(F32)})


def test_quantizing_with_ties_away_saturates_an_infinity():
    x = constant([np.inf, -np.inf, 3e38, 0.25, -0.75, 0.24999999], F32)
    codes = quantize(x, constant(0.5, F32), None, np.dtype("int8"), ties_away=True)
    assert known(codes).tolist() == [127, -128, 127, 1, -2, 0]
