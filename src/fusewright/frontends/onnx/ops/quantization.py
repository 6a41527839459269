"""Quantization, and products and convolutions of quantized operands."""

from typing import Annotated, Any

from fusewright.dtypes import F32, I32, U8
from fusewright.frontends.onnx.ops.linear import conv
from fusewright.frontends.onnx.registry import moot, operator
from fusewright.frontends.onnx.tensors import NIBBLES, element_type
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant, to_float
from fusewright.graph.views import expand_dims
from fusewright.operators.elementwise import clip, where
from fusewright.operators.linear import matmul
from fusewright.operators.quantization import dequantize, minus_zero_point, quantize, spread
from fusewright.operators.reductions import reduce, widened


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
@moot(saturate="it concerns only the 8-bit floats, which are refused")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    dtype = zero_point.dtype if zero_point else element_type(output_dtype) if output_dtype else U8
    if precision:  # The division is done in this precision.
        divided = element_type(precision)
        steps = widened(cast(x, divided)) / widened(cast(spread(scale, x, axis, block_size), divided))
        x, scale = cast(steps, divided), constant(1, F32)
    return quantize(x, to_float(scale), zero_point, dtype, axis=axis, block=block_size)


def quantize_to_nibbles(
    x: Value, scale: Value, zero_point: Value | None = None, **attributes: Annotated[Any, quantize_linear]
) -> Value:
    dtype = zero_point.dtype if zero_point else NIBBLES[attributes["output_dtype"]]
    codes = quantize_linear(x, scale, zero_point, **attributes | {"output_dtype": 2 if dtype == U8 else 3})
    return clip(codes, 0, 15) if dtype == U8 else clip(codes, -8, 7)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    q: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    real = dequantize(q, scale, zero_point, axis=axis, block=block_size)
    return cast(real, element_type(output_dtype)) if output_dtype else real


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    least, greatest = apply(Fn.MIN, reduce(Fn.MIN, x), 0), apply(Fn.MAX, reduce(Fn.MAX, x), 0)
    scale = where(greatest > least, (greatest - least) / 255, 1)
    zero_point = cast(apply(Fn.RINT, -least / scale), U8)
    return quantize(x, scale, zero_point, U8), scale, zero_point


def _per_row(parameter: Value, a: Value) -> Value:
    """A vector of parameters for a left-hand matrix belongs to its rows."""
    return expand_dims(parameter, 1) if parameter.rank == 1 and a.rank > 1 else parameter


def _matmul_operand(q: Value, zero_point: Value | None, axis: int) -> Value:
    if zero_point and zero_point.rank > 1:
        return cast(q, I32) - cast(zero_point, I32)
    return minus_zero_point(q, zero_point, axis)


@operator("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_matmul_operand(a, a_zero, -2), _matmul_operand(b, b_zero, -1), I32)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    real = cast(matmul_integer(a, b, a_zero, b_zero), F32) * (cast(_per_row(a_scale, a), F32) * b_scale)
    return quantize(real, scale, zero, zero.dtype, axis=-2)


@operator("ConvInteger")
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Annotated[Any, conv]
) -> Value:
    return conv(minus_zero_point(x, x_zero), minus_zero_point(w, w_zero, 0), **attributes)


@operator("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attributes: Annotated[Any, conv],
) -> Value:
    sums = conv(minus_zero_point(x, x_zero), minus_zero_point(w, w_zero, 0), **attributes)
    real = dequantize(sums, x_scale * w_scale, None, axis=1)
    if bias:  # The compiler adds it to the integers instead, wherever they cannot wrap around.
        real += expand_dims(dequantize(bias, x_scale * w_scale, None, axis=0), range(1, x.rank - 1))
    return quantize(real, scale, zero, zero.dtype)
