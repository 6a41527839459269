"""The operators of onnxruntime's own domain that its optimizer and its quantizer write into files."""

from collections.abc import Callable
from typing import Annotated, Any

from fusewright.dtypes import F32, U8, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.ops.linear import conv, gemm
from fusewright.frontends.onnx.ops.normalization import layer_normalization, rms_normalization
from fusewright.frontends.onnx.ops.quantization import dynamic_quantize_linear, matmul_integer
from fusewright.frontends.onnx.registry import OPERATORS, Floats, choose, operator
from fusewright.frontends.onnx.structure import Node
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, iota
from fusewright.graph import views as v
from fusewright.index import axes_of, ceil_div
from fusewright.operators import activations
from fusewright.operators.indexing import take
from fusewright.operators.linear import matmul
from fusewright.operators.quantization import centred, dequantize, quantize
from fusewright.operators.reductions import mean, reduce


@operator("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(x: Value, bias: Value | None = None, *, node: Node) -> Value:
    return activations.gelu(x + bias if bias else x, approximate=node.op.endswith("FastGelu"))


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, batch_first: bool, transposed: bool) -> Value:
        x = v.move_axis(x, 0, -2) if batch_first else x
        return v.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    product = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    summand: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Floats = (),
    **attributes: Annotated[Any, conv],
) -> Value:
    names = ("Identity", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Clip")
    entry = choose("activation", activation, {name: OPERATORS[name][0] for name in names})
    y = conv(x, w, bias, **attributes)
    result: Value = entry.function(
        y + summand if summand else y, **dict(zip(list(entry.parameters)[1:], activation_params))
    )
    return result


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Value, skip: Value, scale: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = x + bias + skip if bias else x + skip
    return *layer_normalization(total, scale, beta, epsilon=epsilon), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    total = x + bias + skip if bias else x + skip
    return rms_normalization(total, scale, epsilon=epsilon), None, None, total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None = None,
    token_table: Value | None = None,
    place_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    if not (token_table and place_table and scale):
        raise ModelError("its embeddings or its scale are missing")
    total = take(token_table, tokens) + (
        take(place_table, places) if places else v.section(place_table, 0, 0, tokens.shape[1])
    )
    total = total + take(segment_table, segments) if segment_table and segments else total
    lengths = reduce(Fn.ADD, mask, 1) if mask else iota(tokens.shape[:1], 0, tokens.dtype)
    return layer_normalization(total, scale, bias, epsilon=epsilon)[0], lengths, total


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


def _unpacked(packed: Value, bits: int) -> Value:
    """Rows of bytes as rows of their codes, lowest bits first."""
    shape = (8 // bits,)
    codes = apply(Fn.SHR, v.expand_dims(packed, -1), cast(iota(shape, axes_of(shape)[0] * bits), U8)) & (1 << bits) - 1
    return v.reshape(codes, (packed.shape[0], -1))


@operator("com.microsoft.MatMulNBits")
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
    if groups or bits not in (2, 4, 8):
        raise UnsupportedError("only 2, 4 and 8 bits without g_idx are implemented")
    blocks = ceil_div(K, block_size)
    codes = v.reshape(_unpacked(v.reshape(packed, (N, -1)), bits), (N, blocks, block_size))
    if zeros:
        zeros = v.reshape(zeros, (N, -1))
        zeros = v.expand_dims(zeros if is_float(zeros.dtype) else v.section(_unpacked(zeros, bits), 1, 0, blocks), 2)
    weights = (cast(codes, a.dtype) - (zeros or 1 << bits - 1)) * v.reshape(scales, (N, blocks, 1))
    return gemm(a, v.section(v.reshape(weights, (N, -1)), 1, 0, K), bias, transB=True)


def _quantized_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(f"com.microsoft.{name}")
    def binary(
        a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
    ) -> Value:
        return quantize(function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero, a.dtype)


_quantized_binary("QLinearAdd", Value.__add__)
_quantized_binary("QLinearMul", Value.__mul__)


@operator("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def qlinear_activation(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, alpha: float = 0.01, node: Node
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    real = activations.sigmoid(real) if node.op.endswith("Sigmoid") else activations.leaky_relu(real, alpha)
    return quantize(real, scale, zero, x.dtype)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: bool = False
) -> Value:
    real = dequantize(x, x_scale, x_zero)
    pooled = mean(real, range(1, x.rank - 1) if channels_last else range(2, x.rank), keepdims=True)
    return quantize(pooled, scale, zero, x.dtype)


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
    sums = gemm(centred(a, a_zero), centred(b, b_zero, 0 if transB else 1), bias, transA=transA, transB=transB)
    real = cast(sums, F32) * (a_scale * b_scale * alpha)
    return quantize(real, scale, zero, a.dtype) if scale else real
