"""The operators of onnxruntime's own domain that its quantizer writes into files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from fusewright.dtypes import F32, U8, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.ops.attention import attention_over
from fusewright.frontends.onnx.ops.linear import gemm
from fusewright.frontends.onnx.ops.microsoft import lengths_of
from fusewright.frontends.onnx.ops.normalization import layer_normalization, softmax_along_axis, softmax_from_axis
from fusewright.frontends.onnx.ops.pooling import pool
from fusewright.frontends.onnx.ops.quantization import dynamic_quantize_linear, matmul_integer
from fusewright.frontends.onnx.ops.recurrent import recurrence
from fusewright.frontends.onnx.registry import choose, moot, only_at, operator, together
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.graph import views as v
from fusewright.graph.primitives import Contract
from fusewright.index import ceil_div
from fusewright.operators import activations, linear
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.indexing import flip, take
from fusewright.operators.quantization import dequantize, minus_zero_point, quantize, spread, unpacked
from fusewright.operators.reductions import mean


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = cast(matmul_integer(a, b, a_zero, b_zero), F32) * (a_scale * b_scale)
    return cast(product + bias if bias else product, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Annotated[Any, attention_over],
) -> tuple[Value, Value | None]:
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return attention_over(projected, mask, past, **attributes)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *parameters: Value,
    node: OnnxNode,
    **attributes: Annotated[Any, recurrence],
) -> tuple[Value, ...]:
    """The inputs and the states stay floats, where onnxruntime rounds them to 8 bits."""

    def weights(codes: Value, scale_and_zero: Sequence[Value]) -> Value:
        scale, zero = (v.reshape(own, (codes.shape[0], -1, 1)) for own in scale_and_zero)
        return (cast(v.move_axis(codes, 1, 2), F32) - cast(zero, F32)) * scale

    w, r = weights(w, parameters[:2]), weights(r, parameters[2:])
    return recurrence(x, w, r, bias, lengths, h, c, peepholes, node=replace(node, op="LSTM"), **attributes)


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not implemented; use 2, 4 or 8")


@operator("com.microsoft.MatMulNBits")
@only_at(weight_prepacked=0)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`groups` says which block's scale and zero point each term of the sum has, where GPTQ has reordered them."""
    _check_bits(bits)
    if 0 in packed.shape:  # The model leaves this projection out.
        return full((*a.shape[:-1], N), bias or 0, a.dtype)
    blocks = ceil_div(K, block_size)
    codes = v.reshape(unpacked(v.reshape(packed, (N, -1)), bits), (N, blocks, block_size))
    if zeros:
        zeros = v.reshape(zeros, (N, -1))
        zeros = v.expand_dims(zeros if is_float(zeros.dtype) else v.section(unpacked(zeros, bits), 1, 0, blocks), 2)
    scales = v.reshape(scales, (N, blocks, 1))
    if groups:
        codes, groups = v.section(v.reshape(codes, (N, -1, 1)), 1, 0, K), v.section(groups, 0, 0, K)
        scales, zeros = take(scales, groups, 1), zeros and take(zeros, groups, 1)
    weights = (cast(codes, a.dtype) - (zeros or 1 << bits - 1)) * scales
    y = linear.matmul(a, v.permute(v.section(v.reshape(weights, (N, -1)), 1, 0, K), (1, 0)))
    if accuracy_level == 4 and isinstance(y.op, Contract):
        y = Value(replace(y.op, may_round_lhs=True), y.operands, y.shape, y.dtype)
    return cast(linear.scaled_sum(y, bias, 1, 1), a.dtype)


# The sixteen levels of bitsandbytes' two formats. NF4's are quantiles of the normal distribution.
_FP4 = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


@operator("com.microsoft.MatMulBnb4")
@moot(training_mode="it only keeps the weights from being prepared ahead")
def matmul_bnb4(
    a: Value, packed: Value, scales: Value, *, K: int, N: int, block_size: int, quant_type: int, transB: bool = True
) -> Value:
    """Blocks run through the whole matrix of N by K, and the first code of a byte is in its high bits."""
    levels = constant(choose("quant_type", quant_type, {0: _FP4, 1: _NF4}), F32)
    codes = v.flattened(flip(unpacked(v.reshape(packed, (-1, 1)), 4), 1))
    weights = take(levels, v.section(codes, 0, 0, N * K))
    weights = weights * spread(v.flattened(scales), weights, 0, block_size)
    return gemm(a, cast(v.reshape(weights, (N, K)), a.dtype), transB=transB)


def _looked_up(
    table: Value,
    bits: int,
    indices: Value,
    scales: Value,
    zeros: Value | None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
) -> Value:
    """Only what is looked up is unpacked. By this operator's definition, an index out of range gives zeros."""
    axis, blocked = (v.normalize_axis(a, table.rank) for a in (gather_axis, quantize_axis))
    if axis == table.rank - 1:
        table, bits = unpacked(table, bits), 8
    extent = table.shape[axis]
    forward = where(indices < 0, indices + extent, indices)
    rows = clip(forward, 0, extent - 1)
    blocks = apply(Fn.DIV, rows, block_size) if axis == blocked else rows
    codes = unpacked(take(table, rows, axis), bits)
    scales, zeros = take(scales, blocks, axis), zeros and take(zeros, blocks, axis)
    if axis == blocked:
        real = cast(cast(codes, F32) - cast(zeros, F32) if zeros else codes, scales.dtype) * scales
    else:
        real = dequantize(codes, scales, zeros, axis=blocked + (blocked > axis) * (rows.rank - 1), block=block_size)
    inside = v.reshape(apply(Fn.EQ, rows, forward), rows.shape + (1,) * (table.rank - axis - 1))
    return where(inside, real, 0)


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    packed: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    **attributes: Annotated[Any, _looked_up],
) -> Value:
    """Each byte of the table holds several codes, as does each byte of the zero points."""
    _check_bits(bits)
    if packed.dtype != U8:
        raise ModelError(f"its table {packed} must be of uint8, or be stored in the model as int4 or uint4")
    zeros = unpacked(zeros, bits) if zeros else full(scales.shape, 1 << bits - 1, U8)
    zeros = v.section(zeros, zeros.rank - 1, 0, scales.shape[-1])
    return _looked_up(packed, bits, indices, scales, zeros, **attributes)


@only_at(bits=4)
def gather_nibbles(
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    table: StoredTensor,
    **attributes: Annotated[Any, _looked_up],
) -> Value:
    """This is GatherBlockQuantized for a table of int4 or uint4."""
    pairs = table.pairs()
    return _looked_up(pairs or table.value, 4 if pairs else 8, indices, scales, zeros, **attributes)


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    place_table: Value,
    segment_table: Value | None,
    gain: Value,
    bias: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """The parameters are the scales of the three tables, the gain and the bias, and then their zero points."""

    def real(codes: Value, number: int) -> Value:
        if not (scale := parameters[number]):
            raise ModelError(f"the scale of {codes} is missing")
        return dequantize(codes, scale, parameters[5 + number])

    together(segment_ids=segments, segment_embedding=segment_table)
    total = real(take(token_table, tokens), 0) + real(v.section(place_table, 0, 0, tokens.shape[1]), 1)
    total = total + real(take(segment_table, segments), 2) if segment_table and segments else total
    return layer_normalization(total, real(gain, 3), real(bias, 4), epsilon=epsilon)[0], lengths_of(mask, tokens)


def _quantized_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(f"com.microsoft.{name}")
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None,
    ) -> Value:
        return quantize(function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, a.dtype)


_quantized_binary("QLinearAdd", Value.__add__)
_quantized_binary("QLinearMul", Value.__mul__)


@operator("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def qlinear_activation(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
    *,
    alpha: float = 0.01,
    node: OnnxNode,
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    real = activations.sigmoid(real) if node.op.endswith("Sigmoid") else activations.leaky_relu(real, alpha)
    return quantize(real, scale, zero, x.dtype)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None, *, channels_last: bool = False
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    pooled = mean(real, range(1, x.rank - 1) if channels_last else range(2, x.rank), keepdims=True)
    return quantize(pooled, scale, zero, x.dtype)


@operator("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
    *,
    channels_last: bool = False,
    node: OnnxNode,
    **attributes: Annotated[Any, pool],
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    real = linear.channels_first(real) if channels_last else real
    (pooled,) = pool(real, node=replace(node, op="AveragePool"), **attributes)
    return quantize(linear.channels_last(pooled) if channels_last else pooled, scale, zero, x.dtype)


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
    *,
    opset: int,
    axis: int = -1,
    node: OnnxNode,
) -> Value:
    softmax = softmax_along_axis if opset >= 13 else softmax_from_axis
    return quantize(softmax(dequantize(x, x_scale, x_zero), axis=axis, node=node), scale, zero, x.dtype)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(chosen, scale, zero, a.dtype)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(v.concat(parts, axis), scale, zero, zero.dtype)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    sums = gemm(
        minus_zero_point(a, a_zero), minus_zero_point(b, b_zero, 0 if transB else 1), transA=transA, transB=transB
    )
    real = cast(sums, F32) * (step := a_scale * b_scale * alpha)
    if bias:  # The compiler adds it to the integers instead, wherever they cannot wrap around.
        real += cast(bias, F32) * step
    return quantize(real, scale, zero, a.dtype) if scale else real
