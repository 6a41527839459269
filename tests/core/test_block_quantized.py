"""Weights of 4 and 8 bits, which a CPU's kernels decode themselves."""

from random import Random

import numpy as np
import pytest
from core.differential import build, compare, imagined, run
from core.error_bounds import reference
from onnx_models import assert_like_onnxruntime, floats, integers, parsed, reference_session

import fusewright as fw
from fusewright.devices import open_device
from fusewright.dtypes import I8, U8
from fusewright.fusion.target import Target
from fusewright.graph import constant, placeholder
from fusewright.graph.views import move_axis
from fusewright.operators.linear import matmul
from fusewright.operators.quantization import dequantize, minus_zero_point

K, N = 192, 376
ROWS = [{"x": floats(rows, K)} for rows in (1, 3, 41)]


def scales(*shape):
    return floats(*shape) / 300


def bits_per_weight(model, shapes=None):
    return 8 * sum(kernel.bytes for kernel in model.plan(shapes or {"x": (1, K)}).kernels) / (K * N)


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, False), (4, 16, True), (8, 64, True), (2, 64, False)])
def test_matmul_n_bits(bits, block, zeros):
    blocks = K // block
    model = parsed(
        f"""(float[m, {K}] x) => (float y) {{
            y = com.microsoft.MatMulNBits<K = {K}, N = {N}, bits = {bits}, block_size = {block}>(x, q, s{", z" * zeros})
        }}""",
        q=integers(0, 256, N, blocks, block * bits // 8, dtype=np.uint8),
        s=scales(N, blocks),
        z=integers(0, 256, N, -(-blocks * bits // 8), dtype=np.uint8),
    )
    loaded = assert_like_onnxruntime("cpu", model, *ROWS)
    assert bits_per_weight(loaded) < max(4, bits) + 32 * (1 + zeros) / block + 0.5


@pytest.mark.parametrize(("rows", "block", "zeros"), [(1, 32, False), (3, 16, True), (2, 64, False)])
def test_accuracy_level_4_rounds_a_few_rows_as_onnxruntime_does(rows, block, zeros):
    blocks, x = K // block, floats(rows, K)
    x[0, :block] = 0
    model = parsed(
        f"""(float[{rows}, {K}] x) => (float y) {{
            y = com.microsoft.MatMulNBits<K = {K}, N = {N}, bits = 4, block_size = {block}, accuracy_level = 4>
                (x, q, s{", z" * zeros})
        }}""",
        q=integers(0, 256, N, blocks, block // 2, dtype=np.uint8),
        s=scales(N, blocks),
        z=integers(0, 256, N, -(-blocks // 2), dtype=np.uint8),
    )
    loaded = fw.load(model, device="cpu")
    if not loaded.plan().kernels[0].name.startswith("dot_gemv"):
        assert not open_device("cpu").hardware.instruction(U8, I8)
        pytest.skip("this processor has no dot product of bytes")
    np.testing.assert_allclose(loaded.run({"x": x})["y"], reference_session(model).run(None, {"x": x})[0], atol=1e-5)
    x[-1, -1] = np.nan
    assert np.isnan(loaded.run({"x": x})["y"]).sum(1).tolist() == [0] * (rows - 1) + [N]


@pytest.mark.parametrize(
    ("nodes", "weights", "coded"),
    [
        ("w = DequantizeLinear(q, s)", {"s": scales()}, True),
        ("w = DequantizeLinear<axis = 1>(q, s, z)", {"s": scales(N), "z": integers(-128, 128, N, dtype="i1")}, True),
        ("w = DequantizeLinear<axis = 0, block_size = 64>(q, s)", {"s": scales(3, N)}, True),
        ("w = DequantizeLinear<axis = 0, block_size = 24>(q, s)", {"s": scales(8, N)}, False),
        ("w = DequantizeLinear<axis = 0>(q, s)", {"s": scales(K)}, False),
        ("c = Cast<to = 1>(q)  d = Sub(c, z)  w = Mul(d, s)", {"s": scales(N), "z": np.float32(0.5)}, False),
        ("d = Sub(q, z)  c = Cast<to = 1>(d)  w = Mul(c, s)", {"s": scales(N), "z": np.int8(100)}, False),  # wraps
        ("d = DequantizeLinear(q, s)  h = Cast<to = 10>(d)  w = Cast<to = 1>(h)", {"s": scales()}, False),
    ],
)
def test_only_what_is_exactly_codes_times_scales_is_coded(nodes, weights, coded):
    text = f"(float[m, {K}] x) => (float y) {{ {nodes}  y = MatMul(x, w) }}"
    loaded = assert_like_onnxruntime("cpu", parsed(text, q=integers(-128, 128, K, N, dtype="i1"), **weights), *ROWS)
    assert (bits_per_weight(loaded) < 10) == coded


def test_like_layers_and_siblings_keep_their_own_formats(device):
    model = parsed(
        """(float[m, 256] x) => (float y, float other) {
            a = DequantizeLinear(small, s)  b = DequantizeLinear(large, s)  c = DequantizeLinear(large, s, z)
            d = MatMul(x, a)  e = MatMul(d, b)  f = MatMul(e, c)  y = MatMul(f, a)  other = MatMul(f, c) }""",
        small=integers(-8, 8, 256, 256, dtype="i1"), large=integers(-128, 128, 256, 256, dtype="i1"),
        s=np.float32(0.001), z=np.int8(-7),
    )  # fmt: skip
    assert_like_onnxruntime(device, model, {"x": floats(1, 256)}, {"x": floats(20, 256)})


@pytest.mark.parametrize("dtype", ["u1", "u8", "f2"])
def test_siblings_whose_codes_differ_in_type(dtype):
    model = parsed(
        f"""(float[m, {K}] x) => (float y, float other) {{
            a = Cast<to = 1>(p)  b = Cast<to = 1>(q)  y = MatMul(x, a)  other = MatMul(x, b) }}""",
        p=integers(-99, 99, K, N, dtype="i1"), q=integers(0, 150, K, N, dtype="u1").astype(dtype),
    )  # fmt: skip
    assert_like_onnxruntime("cpu", model, *({"x": rows["x"] / 300} for rows in ROWS))


@pytest.mark.parametrize(("dtype", "zero"), [("i1", 0), ("u1", 3)])
def test_integer_products_read_one_byte_for_each_weight(dtype, zero):
    model = parsed(
        f"(uint8[m, {K}] x) => (int32 y) {{ y = MatMulInteger(x, q, a, b) }}",
        q=integers(0, 256, K, N, dtype=dtype), a=np.uint8(9), b=np.array(zero, dtype),
    )  # fmt: skip
    loaded = assert_like_onnxruntime("cpu", model, *({"x": integers(0, 128, m, K, dtype="u1")} for m in (1, 3, 41)))
    assert bits_per_weight(loaded) < 9.5


@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_on_any_vectors(seed):
    random, device = Random(seed), open_device("cpu")
    top, block, rows = random.choice([16, 256]), random.choice([16, 32, 64]), random.choice([1, 2, 5, 8, 30])
    codes = constant(integers(0, top, N, K, dtype="u1"))
    zeros = constant(random.choice([np.uint8(top // 2), integers(0, top, N, K // block, dtype="u1")]))
    if seed % 3:
        array, lhs = floats(rows, K), lambda x: x
        weights = dequantize(codes, constant(scales(N, K // block)), zeros, axis=1, block=block)
    else:
        array, lhs, weights = (
            integers(0, 256, rows, K, dtype="u1"),
            lambda x: minus_zero_point(x, None),
            minus_zero_point(codes, zeros, 1, block),
        )
    x = placeholder("x", array.shape, array.dtype)
    outputs = {"y": matmul(lhs(x), move_axis(weights, 0, 1))}
    loaded = build([x], outputs, device, Target(imagined(device, random)), random)
    found = run(loaded.job({}), device, [array], random)
    compare(outputs, found, reference(list(outputs.values()), {x: array}), loaded.plan.steps)
