"""Products, convolutions, pooling and quantization."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright.dtypes import BF16, F32, F64, DType, arithmetic, as_dtype, is_float, is_integer, limits
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import Verbatim
from fusewright.frontends.sketch.tensor import public
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, cast, known, result_type
from fusewright.graph.requests import TileSettings
from fusewright.graph.views import expand_dims, move_axis, normalize_axes, permute, reshape
from fusewright.index import Shape, equal, specialise, volume
from fusewright.index.guards import is_open
from fusewright.operators import einsum as summation
from fusewright.operators import linear, pooling, quantization
from fusewright.operators.linear import channels_first, channels_last
from fusewright.operators.reductions import reduce
from fusewright.operators.transposed import convolve_transposed
from fusewright.operators.weight_formats import WeightFormat

__all__ = [
    "conv2d", "conv_transpose2d", "depthwise_conv2d", "dequantize", "einsum", "gemm", "matmul", "pool2d", "quantize",
    "tensordot", "vecdot",
]  # fmt: skip

Pair: TypeAlias = int | tuple[int, int]
Padding: TypeAlias = int | Literal["same", "valid"] | tuple[Pair, Pair]
Layout: TypeAlias = Literal["NHWC", "NCHW"]
Rounding: TypeAlias = Literal["floor", "ceil"]


def _product(a: Value, b: Value, adj_lhs: bool, adj_rhs: bool, dtype: DType | None) -> Value:
    return linear.matmul(move_axis(a, -1, -2) if adj_lhs else a, move_axis(b, -1, -2) if adj_rhs else b, dtype)


@public
def matmul(
    a: Value,
    b: Value,
    *,
    adj_lhs: bool = False,
    adj_rhs: bool = False,
    out_dtype: DType | None = None,
    settings: TileSettings | None = None,
) -> Value:
    """a @ b, with broadcast batch axes. `adj_lhs` and `adj_rhs` say that an operand is stored transposed.

    `settings` chooses the tile; like any argument of that name, it reaches the schedule through the operator's origin.
    """
    return _product(a, b, adj_lhs, adj_rhs, out_dtype)


@public
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    adj_lhs: bool = False,
    adj_rhs: bool = False,
    settings: TileSettings | None = None,
) -> Value:
    """alpha * (a @ b) + beta * c, where c broadcasts to the product."""
    return linear.scaled_sum(_product(a, b, adj_lhs, adj_rhs, None), c, alpha, beta)


@public
def tensordot(x1: Value, x2: Value, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Value:
    """Products summed over pairs of axes: the last of x1 with the first of x2, or two lists of them."""
    if isinstance(axes, int) and axes < 0:
        raise ModelError(f"the number of axes cannot be negative, as {axes} is")
    lists = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = normalize_axes(lists[0], x1.rank), normalize_axes(lists[1], x2.rank)
    if len(left) != len(right) or not all(equal(x1.shape[i], x2.shape[j]) for i, j in zip(left, right)):
        raise ModelError(f"axes {list(left)} of {x1} do not match axes {list(right)} of {x2}")
    a = permute(x1, [*(axis for axis in range(x1.rank) if axis not in left), *left])
    b = permute(x2, [*right, *(axis for axis in range(x2.rank) if axis not in right)])
    total = volume(b.shape[: len(right)])
    rows, columns = a.shape[: a.rank - len(left)], b.shape[len(right) :]
    product = linear.matmul(reshape(a, (volume(rows), total)), reshape(b, (total, volume(columns))))
    return reshape(product, rows + columns)


@public
def vecdot(x1: Value, x2: Value, axis: int = -1) -> Value:
    """Dot products along one axis, with the others broadcast."""
    a, b = move_axis(x1, axis, -1), move_axis(x2, axis, -1)
    if not equal(a.shape[-1], b.shape[-1]):
        raise ModelError(f"axis {axis} has different sizes in {x1} and {x2}")
    dtype = result_type(a, b)
    return cast(reduce(Fn.ADD, cast(a, arithmetic(dtype)) * cast(b, arithmetic(dtype)), -1), dtype)


def einsum(equation: str, *operands: Any) -> Any:
    """Einstein summation, with one product for each pair of operands from the left."""
    return einstein_sum(equation, operands)


@public
def einstein_sum(equation: str, operands: Sequence[Value]) -> Value:
    return summation.einsum(equation, operands)


def pair(given: Any) -> tuple[Any, Any]:
    return given if isinstance(given, tuple) else (given, given)


def as_nhwc(x: Value, layout: Layout, role: str = "the input") -> Value:
    if x.rank != 4:
        raise ModelError(f"{role} must be 4-D in layout {layout}, not {x}")
    return x if layout == "NHWC" else channels_last(x)


def in_layout(x: Value, layout: Layout) -> Value:
    return x if layout == "NHWC" else channels_first(x)


def _window(
    image: Value, size: Shape, stride: Pair, padding: Padding, dilation: Pair, rounding: Rounding
) -> pooling.Window:
    window = pooling.Window(size, pair(stride), [(0, 0)] * 2, pair(dilation), rounding == "ceil")
    if padding == "same":
        return window.with_same_padding(image.shape[1:3])
    widths = [pair(side) for side in pair(0 if padding == "valid" else padding)]
    if min(*widths[0], *widths[1]) < 0:
        raise ModelError(f"padding cannot be negative, as in {padding}")
    return replace(window, padding=widths)


def _check_weights(w: Value) -> None:
    if any(map(is_open, w.shape)):
        raise UnsupportedError(f"the weights {w} have a symbolic size; give them a fixed shape")
    if any(equal(size, 0) for size in w.shape):
        raise ModelError(f"the weights {w} are empty")


def _convolve(
    image: Value, w: Value, bias: Value | None, window: pooling.Window, groups: int, dtype: DType | None
) -> Value:
    _check_weights(w)
    padding = window.reach(image.shape[1:3])
    result = linear.convolve(
        image, w, stride=window.stride, padding=padding, dilation=window.dilation, groups=groups, dtype=dtype
    )
    return _with_bias(result, bias)


def _with_bias(result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    if bias.rank != 1 or not equal(bias.shape[0], result.shape[-1]):
        raise ModelError(f"{result.shape[-1]} output channels need a bias of shape [{result.shape[-1]}], not {bias}")
    if is_float(bias.dtype) and not is_float(result.dtype):
        raise ModelError(f"an integer convolution needs an integer bias, not {bias}; or dequantize its operands")
    wide = arithmetic(result.dtype)
    return cast(cast(result, wide) + cast(bias, wide), result.dtype) if bias.dtype != result.dtype else result + bias


@public
def conv2d(
    x: Value,
    w: Value,
    bias: Verbatim | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: Layout = "NHWC",
    rounding: Rounding = "floor",
    out_dtype: DType | None = None,
    weight_format: str | None = None,
    out_channels: int | None = None,
) -> Value:
    """A convolution with OHWI weights for NHWC, or OIHW weights for NCHW.

    With `weight_format`, `w` comes from `pack_weights` and holds `out_channels` filters.
    """
    image = as_nhwc(x, layout)
    if weight_format is None:
        w = as_nhwc(w, layout, "the weights")
    else:
        packing = WeightFormat.named(weight_format)
        if layout != "NHWC" or groups != 1:
            raise UnsupportedError("weights in a fixed format need layout 'NHWC' and one group")
        w = packing.unpacked(w, out_channels, image.shape[3])
        if packing.bfloat16:
            image, out_dtype = cast(image, as_dtype(BF16)), out_dtype or x.dtype
    if out_channels is not None and not equal(w.shape[0], out_channels):
        raise ModelError(f"out_channels is {out_channels}, but the weights hold {w.shape[0]} filters")
    window = _window(image, w.shape[1:3], stride, padding, dilation, rounding)
    return in_layout(_convolve(image, w, bias, window, groups, out_dtype), layout)


@public
def depthwise_conv2d(
    x: Value,
    w: Value,
    bias: Verbatim | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    layout: Layout = "NHWC",
    rounding: Rounding = "floor",
    out_dtype: DType | None = None,
) -> Value:
    """A convolution with weights [KH, KW, C*m], in which output channel c*m + j reads input channel c alone."""
    image = as_nhwc(x, layout)
    channels = image.shape[3]
    if w.rank != 3 or equal(channels, 0) or not equal(w.shape[2] % channels, 0):
        raise ModelError(f"{channels} channels need weights of shape [KH, KW, a multiple of {channels}], not {w}")
    window = _window(image, w.shape[:2], stride, padding, dilation, rounding)
    filters = expand_dims(move_axis(w, 2, 0), 3)
    return in_layout(_convolve(image, filters, bias, window, specialise(channels), out_dtype), layout)


@public
def conv_transpose2d(
    x: Value,
    w: Value,
    bias: Verbatim | None = None,
    *,
    stride: Pair = 1,
    padding: int | tuple[Pair, Pair] = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: Layout = "NHWC",
) -> Value:
    """The transpose of `conv2d` with the same weights, which are therefore IHWO for NHWC, and IOHW for NCHW."""
    image, w = as_nhwc(x, layout), as_nhwc(w, layout, "the weights")
    _check_weights(w)
    if min(*pair(stride), *pair(dilation)) < 1 or min(pair(output_padding)) < 0:
        raise ModelError(f"stride {stride} and dilation {dilation} must be positive, and output_padding not negative")
    window = _window(image, w.shape[1:3], stride, padding, dilation, "floor")
    cropping = [(before, after - more) for (before, after), more in zip(window.padding, pair(output_padding))]
    y = convolve_transposed(image, w, stride=window.stride, cropping=cropping, dilation=window.dilation, groups=groups)
    return in_layout(_with_bias(y, bias), layout)


@public
def pool2d(
    x: Value,
    kind: Literal["max", "avg", "l2"],
    window: Pair | None = None,
    *,
    stride: Pair | None = None,
    padding: Padding = 0,
    exclude_padding: bool = True,
    layout: Layout = "NHWC",
    rounding: Rounding = "floor",
) -> Value:
    """The maximum, mean or root mean square of each window; with no window, of the whole image."""
    image, sliding = as_nhwc(x, layout), None
    if window is not None:
        sliding = _window(image, pair(window), window if stride is None else stride, padding, 1, rounding)
    elif padding not in (0, "valid", ((0, 0), (0, 0))):
        raise ModelError(f"global pooling takes no padding, not {padding!r}; give a window")
    if kind == "max":
        return in_layout(pooling.max_pool(image, sliding), layout)
    average = pooling.average_pool if kind == "avg" else pooling.rms_pool
    return in_layout(average(image, sliding, count_padding=not exclude_padding), layout)


def _checked_scale(scale: Value, zero_point: Value, dtype: DType) -> Value:
    """Return the scale as a float of at most 32 bits."""
    if not is_integer(dtype) or not is_integer(zero_point.dtype):
        raise ModelError(f"quantized values and zero points are integers, not {dtype} and {zero_point.dtype}")
    scale = scale if is_float(scale.dtype) and scale.dtype != F64 else cast(scale, F32)
    if scale.stage is Stage.CONSTANT and not np.all((known(scale) > 0) & np.isfinite(known(scale))):
        raise ModelError(f"scales must be positive and finite, not {known(scale)}")
    least, greatest = limits(dtype)
    if zero_point.stage is Stage.CONSTANT and not all(least <= int(z) <= greatest for z in known(zero_point).flat):
        raise ModelError(f"the zero point {known(zero_point)} is outside the range of {dtype}")
    return scale


@public
def quantize(x: Value, scale: Verbatim, zero_point: Value, dtype: DType, *, axis: int | None = None) -> Value:
    """round(x / scale) + zero_point, saturated; ties go to even. With `axis`, each position there has its own pair."""
    return quantization.quantize(x, _checked_scale(scale, zero_point, dtype), zero_point, dtype, axis=axis)


@public
def dequantize(q: Value, scale: Verbatim, zero_point: Value, *, axis: int | None = None) -> Value:
    """scale * (q - zero_point). A product or convolution of two such values is computed in integers."""
    return quantization.dequantize(q, _checked_scale(scale, zero_point, q.dtype), zero_point, axis=axis)
