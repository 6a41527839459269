"""The GPU kernels of one step of a decoder, under random schedules. On PoCL, tensor cores are emulated."""

from math import inf
from random import Random

import numpy as np
import pytest
from core.differential import build, compare, gpu_shaped, run
from core.error_bounds import reference
from onnx_models import FULL, floats, integers
from references import BF16

from fusewright.devices import open_device
from fusewright.dtypes import F16, F32
from fusewright.fusion.target import Target
from fusewright.graph import Value, cast, constant, placeholder
from fusewright.graph.primitives import Input
from fusewright.graph.views import move_axis
from fusewright.index import variable
from fusewright.machines.instructions import emulated
from fusewright.operators.attention import attended, scores_of
from fusewright.operators.indexing import repeat
from fusewright.operators.linear import matmul
from fusewright.operators.quantization import dequantize
from fusewright.operators.reductions import unit_rms
from fusewright.runtime.signature import value_of

K, N = 576, 139


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("these are a GPU's kernels")
    return open_device(device)


def checked(gpu, outputs, inputs, random=None, sizes=None, precision=None, **features):
    """Give the plan's steps, once its results are those of float64."""
    hardware = gpu.hardware
    if gpu.name.startswith("opencl"):
        features = {"has_shared_memory": True, "instructions": tuple(emulated(F16, BF16)), **features}
        hardware = gpu_shaped(gpu, **features)
    loaded = build(inputs, outputs, gpu, Target(hardware, precision), random)
    found = run(loaded.job(sizes or {}), gpu, list(inputs.values()), random)
    compare(outputs, found, reference(list(outputs.values()), inputs, precision), list(loaded.plan.sources))
    return loaded.plan.steps


def coded(dtype, bits, block, zeros):
    codes, blocks = constant(integers(0, 1 << bits, N, K, dtype="u1")), (N, K // block)
    zero = integers(0, 1 << bits, *blocks, dtype="u1") if zeros else np.uint8(1 << bits - 1)
    scales = (floats(*blocks) / (4 << bits)).astype(dtype)
    return move_axis(dequantize(codes, constant(scales), constant(zero), axis=1, block=block), 0, 1)


FORMATS = [(F16, 4, 32, False), (F16, 8, 16, True), (F32, 4, 16, True), (BF16, 4, 64, True), (F32, 8, 64, False)]


@pytest.mark.parametrize(("dtype", "bits", "block", "zeros"), FORMATS)
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_quantized_weights_stay_packed(gpu, dtype, bits, block, zeros, rows):
    if not (FULL or gpu.name == "cuda" or (rows, block) in ((1, 32), (3, 16))):
        pytest.skip("PoCL is slow to build these")
    x, random = placeholder("x", (rows, K), dtype), Random(rows * bits + block) if rows > 1 else None
    outputs = {"y": matmul(x, coded(dtype, bits, block, zeros))}
    (step,) = checked(gpu, outputs, {x: floats(rows, K).astype(dtype)}, random)
    assert "gemv" in step.kernel or rows > 1
    weights = step.bytes - rows * (K + N) * dtype.itemsize
    assert 8 * weights / (K * N) == bits + 8 * dtype.itemsize * (1 + zeros) / block


def test_quantized_weights_on_a_mobile_gpu_and_with_less_precision(gpu):
    x = placeholder("x", (2, K), F32)
    outputs, inputs = {"y": matmul(x, coded(F32, 4, 32, True))}, {x: floats(2, K)}
    for features in {"has_shared_memory": False, "instructions": ()}, {"precision": F16}:
        assert sum(step.bytes for step in checked(gpu, outputs, inputs, **features)) < K * N


@pytest.mark.parametrize(("dtype", "rows", "in_place"), [(F16, 1, False), (F16, 3, True), (F32, 2, True)])
def test_a_norm_and_a_gemv_are_one_kernel(gpu, dtype, rows, in_place):
    x, array = placeholder("x", (rows, K), dtype), (floats(N, K) / 20).astype(dtype)
    w = Value(Input("w", weight=True), (), (N, K), dtype) if in_place else constant(array)
    inputs = {x: floats(rows, K).astype(dtype)} | ({w: array} if in_place else {})
    outputs = {"y": matmul(cast(unit_rms(x, 1, 1e-5), dtype), move_axis(w, 0, 1))}
    (step,) = checked(gpu, outputs, inputs)
    assert "gemv" in step.kernel


def attention(dtype, keys, head, queries=1, open_length=False):
    length = variable("n", 1, 4096, example=keys) if open_length else keys
    shapes = {"q": (2, 6, queries, head), "k": (2, 2, keys, head), "v": (2, 2, keys, head), "mask": (2, 6, 1, keys)}
    arrays = {name: floats(*shape).astype(dtype) for name, shape in shapes.items()}
    arrays["mask"][0, :, :, 100:400] = -inf  # This hides whole pieces, and the first steps of some warps.
    arrays["mask"][1, 0, :, 1:] = -inf
    q, k, v, mask = (placeholder(name, [length if n == keys else n for n in x], dtype) for name, x in shapes.items())
    return {"y": attended(scores_of(q, k) + cast(mask, F32), v)}, dict(zip((q, k, v, mask), arrays.values()))


@pytest.mark.parametrize(
    ("dtype", "keys", "head", "queries"), [(F16, 531, 40, 1), (BF16, 150, 72, 3), (F16, 37, 128, 1)]
)
def test_attention_shares_keys_within_a_group(gpu, dtype, keys, head, queries):
    outputs, inputs = attention(dtype, keys, head, queries, open_length=queries == 1)
    (step,) = checked(gpu, outputs, inputs, sizes={"n": keys}, cores=4)
    assert step.kernel.startswith("decode_attention")


@pytest.mark.parametrize(("keys", "open_length"), [(531, False), (130, True)])
def test_without_clusters_a_long_cache_is_cut_into_pieces(gpu, keys, open_length):
    outputs, inputs = attention(F32, keys, 24, open_length=open_length)
    steps = checked(gpu, outputs, inputs, sizes={"n": keys})
    assert value_of(steps[0].workgroups, {"n": keys}) >= 4 * -(-keys // 128) and len(steps) <= 3


@pytest.mark.parametrize("dtype", [F16, F32])
def test_rows_that_are_masked_or_not_finite_stay_so(gpu, dtype):
    outputs, inputs = attention(dtype, 600, 16)
    mask = list(inputs.values())[-1]
    mask[1, 1], mask[1, 2, 0, 300], mask[1, 3, 0, 599], mask[1, 4] = -inf, np.nan, inf, np.finfo(dtype).min
    hardware = (
        gpu.hardware if gpu.name == "cuda" else gpu_shaped(gpu, has_shared_memory=True, instructions=emulated(F16))
    )
    loaded = build(inputs, outputs, gpu, Target(hardware))
    (y,) = run(loaded.job({}), gpu, list(inputs.values()), None)
    assert np.isnan(y[1, :, 0]).all(1).tolist() == [False, True, True, True, False, False]
    assert np.isfinite(y[0]).all() and np.isfinite(y[1, 4]).all()


def test_copies_of_the_keys_for_each_head_are_read_once(gpu):
    _, inputs = attention(F16, 70, 16)
    q, k, v, mask = inputs
    outputs = {"y": attended(scores_of(q, repeat(k, 1, 3)) + cast(mask, F32), repeat(v, 1, 3))}
    (step,) = checked(gpu, outputs, inputs)
    cluster = int(step.kernel.split("_")[2].split("x")[0])
    assert step.workgroups == 4 * cluster
