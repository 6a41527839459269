"""Matrix products and convolutions."""

from fusewright.dtypes import is_float
from fusewright.errors import ModelError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.ops.pooling import window_of
from fusewright.frontends.onnx.registry import Ints, Sizes, moot, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast
from fusewright.graph.views import copy, move_axis, section, squeeze
from fusewright.index import equal, maximum, specialise
from fusewright.operators.einsum import einsum
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import arg_reduce, positions, take_along_axis
from fusewright.operators.linear import channels_first, channels_last, convolve, matmul, scaled_sum
from fusewright.operators.reductions import widened
from fusewright.operators.transposed import convolve_transposed


@operator("MatMul")
def matrix_product(a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Gemm")
@moot(broadcast="a summand that needs no broadcasting is not changed by it")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    y = matmul(move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, -1, -2) if transB else b)
    if not is_float(y.dtype) and alpha % 1 == beta % 1 == 0:  # As floats they would round a large product.
        alpha, beta = int(alpha), int(beta)
    return cast(scaled_sum(y, c, alpha, beta), a.dtype)


def with_bias(y: Value, bias: Value | None) -> Value:
    """Return a channels-last result, finished and in ONNX's layout."""
    if bias and not (bias.rank == 1 and equal(bias.shape[0], y.shape[-1])):
        raise ModelError(f"its bias {bias} must hold one number for each of {y.shape[-1]} output channels")
    return channels_first(y + bias if bias else y)


def taps_of(w: Value, kernel_shape: Ints | None) -> Sizes:
    if kernel_shape and not (len(kernel_shape) == w.rank - 2 and all(map(equal, kernel_shape, w.shape[2:]))):
        raise ModelError(f"its kernel_shape {list(kernel_shape)} disagrees with its weights {w}")
    return w.shape[2:]


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Value:
    window = window_of(x.shape[2:], taps_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    y = convolve(
        channels_last(x),
        channels_last(w),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=group,
    )
    return with_bias(y, bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Value:
    extents = x.shape[2:]
    window = window_of(extents, taps_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    wanted: Sizes = (output_shape or ())[-len(extents) :]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(extents, window.stride)]
    cropping = []
    for axis, extra in zip(range(len(extents)), output_padding or [0] * len(extents), strict=True):
        before, after = window.padding[axis]
        if wanted:
            span = (window.size[axis] - 1) * window.dilation[axis] + 1
            total = (extents[axis] - 1) * window.stride[axis] + span + extra - wanted[axis]
            before = maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        cropping.append((before, after - extra))
    options = {"stride": window.stride, "dilation": window.dilation}
    return with_bias(
        convolve_transposed(channels_last(x), channels_last(w), cropping=cropping, groups=group, **options), bias
    )


@operator("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)


@operator("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination, in which each step removes the row with the largest leading element."""
    rest, result = widened(x), full(x.shape[:-2], 1, x.dtype)
    if not equal(x.shape[-1], x.shape[-2]):
        raise ModelError(f"{x} is not square")
    limits.check_limit("the size of its matrices", specialise(x.shape[-1]), limits.PARTS)
    for size in range(specialise(x.shape[-1]), 0, -1):
        best = arg_reduce(Fn.MAX, apply(Fn.ABS, section(rest, x.rank - 1, 0, 1)), -2, keepdims=True)
        row = take_along_axis(rest, broadcast_to(best, (*x.shape[:-2], 1, size)), -2)
        pivot = section(row, x.rank - 1, 0, 1)
        result = result * squeeze(where((best & 1) > 0, -pivot, pivot), (-2, -1))
        places = positions(section(rest, x.rank - 2, 0, size - 1), x.rank - 2)
        others = broadcast_to(places + cast(places >= best, places.dtype), (*x.shape[:-2], size - 1, size))
        kept = take_along_axis(rest, others, -2)
        factors = where(apply(Fn.EQ, pivot, 0), 0, section(kept, x.rank - 1, 0, 1) / pivot)
        rest = copy(section(kept - factors * row, x.rank - 1, 1, size - 1))
    return cast(result, x.dtype)
