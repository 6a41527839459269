"""Rewrites and limits that only large graphs or large tensors reach."""

from dataclasses import replace
from functools import reduce as fold
from random import Random

import numpy as np
import pytest
from core.differential import agrees, build, run
from onnx_models import assert_like_onnxruntime, floats, parsed

import fusewright as fw
from fusewright.devices import open_device
from fusewright.dtypes import F16, F32, I32
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import apply, cast, constant, is_fn, placeholder, topological, views
from fusewright.graph.evaluate import evaluate
from fusewright.graph.primitives import Reduce
from fusewright.index import variable
from fusewright.operators import indexing
from fusewright.operators.linear import convolve, matmul
from fusewright.operators.reductions import reduce, softmax
from fusewright.operators.scatter import scatter_along_axis
from fusewright.operators.sorting import argsort
from fusewright.passes.pipeline import optimize


@pytest.fixture
def cpu():
    return open_device("cpu")


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (softmax, (1, 1_000_003), F32),
        (lambda x: reduce(Fn.MAX, -apply(Fn.ABS, x) - 1, 0), (400_001, 3), F16),
        (lambda x: reduce(Fn.ADD, x), (1013, 1009), I32),
    ],
    ids=["softmax", "columns", "integers"],
)
def test_long_rows_are_reduced_in_pieces(device, rng, function, shape, dtype):
    device = open_device(device)
    hardware = replace(device.hardware, cores=16, launch_seconds=1e-8)
    assert agrees(function, device, rng.normal(0, 3, shape).astype(dtype), hardware=hardware).auxiliary


def test_a_sum_of_millions_keeps_float32_accuracy(device):
    device, array = open_device(device), np.full((1_000_000, 3), 0.1, F32)
    array[5, 2] = np.inf
    x = placeholder("x", array.shape, F32)
    outputs = {"columns": reduce(Fn.ADD, x, 0), "rows": reduce(Fn.ADD, views.reshape(x, (3, -1)), 1)}
    columns, rows = run(build([x], outputs, device, Target(device.hardware)).job({}), device, [array], Random(1))
    np.testing.assert_allclose([columns, rows[::-1]], [[1e5, 1e5, np.inf]] * 2, rtol=1e-4)


def test_a_deep_graph_needs_no_deep_stack(cpu):
    agrees(lambda x: fold(lambda y, i: y * 3 + i, range(600), x), cpu, np.arange(5, dtype=I32))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x, lambda x: matmul(x, constant(np.eye(15, 8, dtype=I32)))),
        (lambda x: x, lambda x: views.concat([views.section(x, 1, i % 15, 1) * i for i in range(20)], 1)),
        (lambda x: argsort(x * 37 & 255), lambda x: x),
    ],
    ids=["alone", "gemm", "columns", "sort"],
)
def test_views_of_views_stay_small(cpu, before, after):
    def shuffled(x, _):
        return views.reshape(views.permute(views.reshape(x, (5, 6, 7)), (2, 0, 1)), (14, 15))

    agrees(lambda x: after(fold(shuffled, range(60), before(x))), cpu, np.arange(210, dtype=I32).reshape(14, 15))


def test_a_value_read_at_many_places_is_not_computed_exponentially_often(cpu):
    def smoothed(x, i):
        return indexing.roll(x, 0, i + 1) + indexing.flip(x, 0)

    agrees(lambda x: fold(smoothed, range(24), x), cpu, np.arange(64, dtype=I32))


def test_more_tensors_than_a_kernel_has_arguments(device, rng):
    device = open_device(device)
    arrays = [rng.integers(0, 100, 3, I32) for _ in range(75)]
    plan = agrees(
        lambda *xs: (views.concat(xs), sum(xs), *(xs[0] + i for i in range(len(xs)))),
        device,
        *arrays,
        hardware=replace(device.hardware, max_arguments=32),
    )
    assert max(len(step.buffers) for step in plan.steps) <= 32


def test_nothing_is_summed_to_zero_and_multiplied_to_one(device):
    def function(a, b):
        return (
            matmul(a, b) + 1,
            reduce(Fn.MUL, a, 1),
            reduce(Fn.MAX, b, 0),
            cast(a, I32),
            views.pad(a, [(0, 0), (1, 1)], 7),
        )

    agrees(function, open_device(device), np.ones((3, 0), F32), np.ones((0, 5), F32))


def test_half_precision_scatters_its_sums_in_float32(device):
    arrays = np.zeros(2, F32), np.zeros(3000, I32), np.ones(3000, F32)  # float16 stops counting at 2048
    agrees(lambda *xs: scatter_along_axis(*xs, 0, Fn.ADD), open_device(device), *arrays, precision=F16)


def test_half_precision_keeps_masks_and_epsilons(device, rng):
    """Scalars and arithmetic stay float32, so no infinity or NaN may appear."""
    device, x = open_device(device), placeholder("x", (40, 64), F32)
    outputs = {
        "masked": softmax(x + cast(x < 0, F32) * -3.4e38),
        "epsilon": x * 0 / apply(Fn.SQRT, reduce(Fn.ADD, x * 0, 1, keepdims=True) + 1e-12),
    }
    array = rng.normal(size=(40, 64)).astype(F32)
    results = run(build([x], outputs, device, Target(device.hardware, F16)).job({}), device, [array], Random(1))
    assert all(np.isfinite(result).all() for result in results)
    np.testing.assert_allclose(results[0], evaluate([outputs["masked"]], {"x": array})[0], rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_parts_of_sums_and_their_reciprocals_are_not_narrowed(device, precision):
    x = np.full((1, 2**22), 3, F32)
    total, weights = fw.jit(lambda x: (fw.sum(x), fw.softmax(x)), device=device, precision=precision)(x)
    assert total == 3 * 2**22
    np.testing.assert_allclose(weights, 2.0**-22, rtol=1e-5)


def test_an_index_computed_from_a_product_is_checked_on_its_real_value(device):
    table, w = np.arange(5, dtype=F32), np.ones((32, 8), F32)
    pick = fw.jit(lambda x: fw.take(table, fw.reshape(fw.astype(x @ w - 30, "int32"), (-1,))), device=device)
    np.testing.assert_array_equal(pick(np.ones((4, 32), F32)), np.full(32, 2))


@pytest.mark.parametrize("scale", [1e-5, 30])
def test_half_precision_stores_no_square(device, rng, scale):
    """The activations of language models reach thousands, and an RMS norm squares them."""
    x, w = (rng.normal(size=shape).astype(F32) for shape in ((300, 512), (512, 512)))

    def normed(x, library=fw):
        h = x @ w * scale
        return h / library.sqrt(library.mean(h * h, axis=-1, keepdims=True))

    np.testing.assert_allclose(fw.jit(normed, device=device, precision="float16")(x), normed(x, np), atol=1e-2)


@pytest.mark.parametrize("length", [5, 37, "open"])
def test_shifted_rows_are_read_along_diagonals(cpu, rng, length):
    def shifted(n):
        x = placeholder("x", (3, n, 2 * n - 1), F32)
        skewed = views.reshape(views.pad(x, [(0, 0), (0, 0), (1, 0)]), (3, 2 * n, n))
        return x, views.section(views.reshape(views.section(skewed, 1, 1, 2 * n - 1), x.shape), 2, 0, n)

    n = variable("n", 1, 2**31 - 1, example=37) if length == "open" else length
    x, y = shifted(n)
    (optimized,) = optimize([y], Target(cpu.hardware))
    assert optimized.operands == (x,) and not optimized.op.valid
    n = 40 if length == "open" else length
    array = rng.normal(size=(3, n, 2 * n - 1)).astype(F32)
    (found,) = run(build([x], {"y": y}, cpu, Target(cpu.hardware)).job({"n": n}), cpu, [array], Random(0))
    np.testing.assert_array_equal(found, np.stack([array[:, i, n - 1 - i : 2 * n - 1 - i] for i in range(n)], 1))


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_a_batch_norm_goes_into_the_filters(cpu, groups):
    weights = {"w": floats(8, 8 // groups, 3, 3), "variance": np.abs(floats(8)) + 0.1}
    weights |= {name: floats(8) for name in ("bias", "scale", "shift", "mean")}
    layers = f"c = Conv<group = {groups}>(x, w, bias)  y = BatchNormalization(c, scale, shift, mean, variance)"
    for results, multiplications in ("float y", 0), ("float y, float c", 1):
        model = parsed(f"(float[1, 8, 9, 9] x) => ({results}) {{ {layers} }}", **weights)
        traced = assert_like_onnxruntime("cpu", model, {"x": floats(1, 8, 9, 9)}).source.trace
        optimized = optimize(list(traced({"x": placeholder("x", (1, 8, 9, 9), F32)}).values()), Target(cpu.hardware))
        assert sum(is_fn(x, Fn.MUL) and x.shape == (1, 8, 7, 7) for x in topological(optimized)) == multiplications


@pytest.mark.parametrize(("dtype", "special"), [(np.float16, 1), (np.float32, np.inf)])
def test_a_batch_norm_leaves_narrow_and_infinite_filters_alone(cpu, dtype, special):
    filters = floats(8, 3, 5).astype(dtype)
    filters[0, 0, 0] = special

    def layer(x):
        y = convolve(x, constant(filters), stride=(1,), padding=[(0, 0)], dilation=(1,), groups=1)
        return cast(y, F32) * constant(floats(1, 1, 8)) + constant(floats(1, 1, 8))

    (optimized,) = optimize([layer(placeholder("x", (4, 9, 5), np.dtype(dtype)))], Target(cpu.hardware))
    assert any(is_fn(x, Fn.MUL) and x.shape == (4, 7, 8) for x in topological([optimized]))


def test_a_gain_after_a_sum_of_halves_keeps_their_type(cpu):
    x, gain = np.arange(40, dtype=F16).reshape(5, 8), np.arange(8, dtype=F16) / 8
    result = fw.jit(lambda x: fw.sum(x * 2.0, axis=0) * gain + 1.0, device="cpu")(x)
    np.testing.assert_array_equal(result, (x * 2).sum(0) * gain + 1, strict=True)


def test_a_gain_after_a_thousand_biases_needs_no_deep_stack(cpu):
    gain = constant(floats(1, 8))
    agrees(lambda x: fold(lambda y, _: y + 1, range(1000), x) * gain + gain, cpu, floats(3, 8))


def test_an_exported_group_norm_reduces_the_image_as_it_lies(cpu):
    model = parsed(
        """(float[2, 3, 9, 9] x) => (float y) {
            c = Conv(x, w)  rows = Reshape(c, flat)  n = InstanceNormalization(rows, scale, shift)
            shape = Shape(c)  y = Reshape(n, shape) }""",
        w=floats(16, 3, 3, 3), flat=np.array([0, 4, -1]), scale=floats(4), shift=floats(4),
    )  # fmt: skip
    traced = assert_like_onnxruntime("cpu", model, {"x": floats(2, 3, 9, 9)}).source.trace
    optimized = optimize([traced({"x": placeholder("x", (2, 3, 9, 9), F32)})["y"]], Target(cpu.hardware, fuse=False))
    assert {x.operands[0].shape for x in topological(optimized) if isinstance(x.op, Reduce)} == {(2, 4, 4, 7, 7)}


def test_narrow_convolutions_of_one_image_become_one():
    weights = {"a": floats(8, 12, 3, 3), "b": floats(16, 12, 3, 3), "c": floats(16)}
    text = """(float[2, 12, 9, 7] x) => (float[2, 8, 9, 7] y, float[2, 16, 9, 7] z) {
        y = Conv <pads = [1, 1, 1, 1]> (x, a)
        gate = Conv <pads = [1, 1, 1, 1]> (x, b, c)
        z = Sigmoid (gate)
    }"""
    model = assert_like_onnxruntime("cpu", parsed(text, **weights), {"x": floats(2, 12, 9, 7)}, atol=1e-4)
    assert sum(kernel.flops > 0 for kernel in model.plan().kernels) == 1
