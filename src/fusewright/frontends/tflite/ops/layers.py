"""Convolutions, products, pools and resizing."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any

import tflite

from fusewright.dtypes import I8, I16, I32, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Sizes, moot
from fusewright.frontends.tflite.ops import fixed_point
from fusewright.frontends.tflite.ops.activations import activated, clamped, clamped_as_stored
from fusewright.frontends.tflite.quantization import Encoded, as_bias, factors, is_hybrid
from fusewright.frontends.tflite.registry import CUSTOM_OPERATORS, Real, builtin
from fusewright.frontends.tflite.structure import TfliteOperation
from fusewright.functions import Fn
from fusewright.graph import Value, apply, constant
from fusewright.graph.views import move_axis, permute, reshape
from fusewright.index import Index, Shape, specialise, volume
from fusewright.operators import linear, pooling
from fusewright.operators.elementwise import round_away
from fusewright.operators.quantization import minus_zero_point
from fusewright.operators.resize import resize_image
from fusewright.operators.transposed import convolve_transposed

_IMAGE = 1, 2, 3  # A hybrid convolution has one scale for each image.


def _window(
    extents: Sequence[Index],
    size: Shape,
    *,
    padding: int = tflite.Padding.SAME,
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> pooling.Window:
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    window = pooling.Window(size, strides[-len(size) :], [(0, 0)] * len(size), dilations[-len(size) :])
    if padding not in (tflite.Padding.SAME, tflite.Padding.VALID):
        raise ModelError(f"{padding} is not the number of a kind of padding")
    return window.with_same_padding(tuple(extents)) if padding == tflite.Padding.SAME else window


WindowOptions = Annotated[Any, _window]


def _biased(sums: Value, bias: Encoded | None, x: Encoded, w: Encoded) -> Value:
    if not is_float(sums.dtype):
        raise UnsupportedError(f"operands of type {sums.dtype} need quantization parameters")
    if (addend := as_bias(bias, x.encoding, w.encoding)) is None:
        return sums
    if volume(addend.shape) != sums.shape[-1]:
        raise ModelError(f"the bias {addend} does not fit the result {sums}")
    return sums + reshape(addend, sums.shape[-1:])


def _convolved(x: Value, w: Value, options: dict[str, int]) -> Value:
    """The weights are [O, *taps, C / groups]."""
    window, groups = (
        _window(x.shape[1:-1], w.shape[1:-1], **options),
        specialise(x.shape[-1]) // specialise(w.shape[-1]),
    )
    return linear.convolve(x, w, stride=window.stride, padding=window.padding, dilation=window.dilation, groups=groups)


def _transposed(x: Value, w: Value, extents: Sequence[Index], options: dict[str, int]) -> Value:
    """The weights are [C, *taps, O]. It crops what the convolution that it transposes would pad."""
    window = _window(extents, w.shape[1:-1], **options)
    axes = zip(x.shape[1:-1], extents, window.size, window.stride, window.dilation, window.padding, strict=True)
    cropping = [
        (before, (size - 1) * stride + (taps - 1) * dilation + 1 - before - wanted)
        for size, wanted, taps, stride, dilation, (before, _) in axes
    ]
    return convolve_transposed(x, w, stride=window.stride, cropping=cropping, dilation=window.dilation)


@builtin(batched=True)
@moot(quantized_bias_type="the bias states its own type")
def conv_2d(
    x: Encoded,
    w: Encoded,
    bias: Encoded | None = None,
    *,
    fused_activation_function: int = 0,
    **attributes: WindowOptions,
) -> Real:
    """LiteRT's hybrid kernel for one scale and one group is symmetric, and its other one is not."""
    per_channel = w.encoding is not None and len({*w.encoding.scale.flat}) > 1
    pair = factors(x, w, _IMAGE, asymmetric=per_channel or x.stored.shape[-1] != w.stored.shape[-1])
    return clamped(_biased(_convolved(*pair, attributes), bias, x, w), fused_activation_function)


@builtin()
@moot(depth_multiplier="the weights' shape decides")
def depthwise_conv_2d(
    x: Encoded,
    w: Encoded,
    bias: Encoded | None = None,
    *,
    fused_activation_function: int = 0,
    **attributes: WindowOptions,
) -> Real:
    """The weights are [1, H, W, C * multiplier]."""
    image, filters = factors(x, w, _IMAGE, asymmetric=True)
    sums = _convolved(image, permute(filters, (3, 1, 2, 0)), attributes)
    return clamped(_biased(sums, bias, x, w), fused_activation_function)


@builtin()
def conv_3d(
    x: Value, w: Value, bias: Value | None = None, *, fused_activation_function: int = 0, **attributes: WindowOptions
) -> Value:
    """The weights are [D, H, W, C, O]."""
    sums = _convolved(x, move_axis(w, -1, 0), attributes)
    return clamped(sums + bias if bias else sums, fused_activation_function)


@builtin()
@moot(quantized_bias_type="the bias states its own type")
def transpose_conv(
    shape: Sizes,
    w: Encoded,
    x: Encoded,
    bias: Encoded | None = None,
    *,
    fused_activation_function: int = 0,
    **attributes: WindowOptions,
) -> Real:
    """The weights are [O, H, W, C]."""
    image, filters = factors(x, w, _IMAGE, asymmetric=True)
    sums = _transposed(image, permute(filters, (3, 1, 2, 0)), shape[1:-1], attributes)
    return clamped(_biased(sums, bias, x, w), fused_activation_function)


@builtin()
def conv_3d_transpose(
    shape: Sizes,
    w: Value,
    x: Value,
    bias: Value | None = None,
    *,
    fused_activation_function: int = 0,
    **attributes: WindowOptions,
) -> Value:
    """The weights are [D, H, W, O, C]."""
    sums = _transposed(x, move_axis(w, -1, 0), shape[1:-1], attributes)
    return clamped(sums + bias if bias else sums, fused_activation_function)


@builtin("Convolution2DTransposeBias", table=CUSTOM_OPERATORS)
def mediapipe_transpose_conv(x: Value, w: Value, bias: Value, *, options: Any, operation: TfliteOperation) -> Value:
    """Its options are a C structure, whose kinds of padding count from 1. Only the file tells the result's size."""
    if len(options) < 12 or any(options[12:]) or not (declared := operation.inputs[0]):
        raise UnsupportedError(f"its options {options!r} are not just a kind of padding and two strides")
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    sizes = zip(x.shape[1:3], declared.shape[1:3], operation.outputs[0].shape[1:3], (stride_h, stride_w), strict=True)
    extents = [after + (size - before) * stride for size, before, after, stride in sizes]
    window = {"padding": padding - 1, "stride_h": stride_h, "stride_w": stride_w}
    return _transposed(x, permute(w, (3, 1, 2, 0)), extents, window) + bias


def dense(x: Encoded, w: Encoded, bias: Encoded | None, asymmetric: bool) -> Value:
    """Multiply [..., C] by the transpose of [O, C], and add a bias."""
    rows, weights = factors(x, w, -1, asymmetric=asymmetric or bool(w.encoding and w.encoding.block))
    return _biased(linear.matmul(rows, move_axis(weights, 0, 1)), bias, x, w)


@builtin(batched=True)
@moot(quantized_bias_type="the bias states its own type")
def fully_connected(
    x: Encoded,
    w: Encoded,
    bias: Encoded | None = None,
    *,
    fused_activation_function: int = 0,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Real:
    _, inputs = w.stored.shape
    rows = x if keep_num_dims else Encoded(reshape(x.stored, (-1, inputs)), x.encoding)
    sums = dense(rows, w, bias, asymmetric_quantize_inputs)
    return (activated if is_hybrid(x, w) else clamped)(sums, fused_activation_function)


@builtin()
def batch_matmul(
    x: Encoded,
    y: Encoded,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
    operation: TfliteOperation,
) -> Real:
    """A result of type int32 holds the sums of the integers' products, with no scale applied."""
    if is_exact := operation.outputs[0].dtype == I32:
        a, b = (minus_zero_point(q.stored, constant(q.encoding.zero_point) if q.encoding else None) for q in (x, y))
    else:
        a, b = factors(x, y, -2 if adj_x else -1, asymmetric=asymmetric_quantize_inputs)
    a, b = move_axis(a, -1, -2) if adj_x else a, move_axis(b, -1, -2) if adj_y else b
    return linear.matmul(a, b, I32 if is_exact else None)


@builtin("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(
    x: Value,
    *,
    filter_height: int = 0,
    filter_width: int = 0,
    fused_activation_function: int = 0,
    operation: TfliteOperation,
    **attributes: WindowOptions,
) -> Value:
    function = {"MAX": pooling.max_pool, "AVERAGE": pooling.average_pool, "L2": pooling.rms_pool}
    window = _window(x.shape[1:3], (filter_height, filter_width), **attributes)
    pooled = function[operation.op.removesuffix("_POOL_2D")](x, window)
    whole = pooled if pooled.dtype == x.dtype else round_away(pooled)
    return clamped_as_stored(whole, fused_activation_function, operation.outputs[0])


@builtin("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    x: Value, size: Sizes, *, align_corners: bool = False, half_pixel_centers: bool = False, operation: TfliteOperation
) -> Value:
    if align_corners and half_pixel_centers:
        raise UnsupportedError("align_corners together with half_pixel_centers is not implemented; set one of them")
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    (height, width), bilinear = size, operation.op == "RESIZE_BILINEAR"
    result = resize_image(x, (height, width), mode, bilinear=bilinear)
    if bilinear and (x.dtype == I16 or (x.dtype == I8 and fixed_point.drifts(x.shape[1:3], (height, width), mode))):
        return fixed_point.resize_bilinear(x, (height, width), mode)
    return result if result.dtype == x.dtype else apply(Fn.FLOOR, result + 0.5)
