"""Pooling, and the attributes that describe a sliding window."""

from dataclasses import replace

from fusewright.dtypes import I64, limits
from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import Ints, Sizes, choose, operator
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.functions import Fn
from fusewright.graph import Value, apply, iota
from fusewright.graph.primitives import View
from fusewright.graph.views import reshape
from fusewright.index import Shape, at_most, axes_of, flatten, inside, unproven, volume
from fusewright.operators import pooling
from fusewright.operators.elementwise import full, is_nan, where
from fusewright.operators.linear import channels_first, channels_last
from fusewright.operators.pooling import Window
from fusewright.operators.reductions import reduce
from fusewright.operators.scatter import scatter_along_axis


def window_of(
    extents: Shape,
    size: Sizes,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> Window:
    count = len(extents)
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    if not count or not len(size) == len(strides) == len(dilations) == len(pads) / 2 == count:
        raise ModelError(f"its kernel {list(size)}, strides, dilations and pads must describe {count} spatial axes")
    if min(*strides, *dilations) < 1:
        raise ModelError(f"its strides {list(strides)} and dilations {list(dilations)} must be positive")
    modes = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}
    if (odd_first := choose("auto_pad", auto_pad, modes)) is not None:
        padding = pooling.same_padding(extents, size, strides, dilations, odd_first=odd_first)
        return Window(size, strides, padding, dilations)
    padding = [(0, 0)] * count if auto_pad == "VALID" else list(zip(pads, pads[count:]))
    if ceil_mode and not any(pads) and set(dilations) == {1}:
        # Rounding up gives one window that covers all of a smaller image: how some models spell a global pool.
        size = [n if at_most(n + 1, k) and at_most(k, n + s - 1) else k for k, n, s in zip(size, extents, strides)]
    return Window(size, strides, padding, dilations, ceil_mode)


@operator("MaxPool", "AveragePool", "LpPool")
def pool(
    x: Value,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    storage_order: bool = False,
    p: int = 2,
    node: OnnxNode,
) -> tuple[Value, ...]:
    image = channels_last(x)
    window = window_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    window = replace(window, at_least_one=True)  # ONNX's shape inference and onnxruntime divide toward zero.
    if node.op == "AveragePool":
        if max(window.dilation) > 1:  # For a dilated window, ONNX's tests count the overhang as padding.
            window = Window(window.size, window.stride, window.reach(x.shape[2:]), window.dilation)
        results = [pooling.average_pool(image, window, count_padding=count_include_pad)]
    elif node.op == "LpPool":
        results = [pooling.lp_pool(image, window, p)]
    else:
        results = [pooling.max_pool(image, window)]
        if any(node.outputs[1:]):
            results.append(_places_of(results[0], x, window, storage_order))
    return tuple(map(channels_first, results))


def _places_of(maxima: Value, x: Value, window: Window, column_major: bool) -> Value:
    """Find where in the whole of x each window first has its maximum."""
    count, nowhere = len(window.size), limits(I64)[1]
    values = window.over(channels_last(x))
    places = window.over(channels_last(iota(x.shape, flatten(axes_of(x.shape), x.shape))), nowhere)
    found = apply(Fn.EQ, values, reshape(maxima, maxima.shape[:-1] + (1,) * count + maxima.shape[-1:])) | is_nan(values)
    first = reduce(Fn.MIN, where(found, places, nowhere), range(-1 - count, -1))
    if not column_major:
        return first
    result = first - apply(Fn.REM, first, volume(x.shape[2:]))
    for axis in range(2, x.rank):
        coordinate = apply(Fn.REM, apply(Fn.DIV, first, volume(x.shape[axis + 1 :])), x.shape[axis])
        result += coordinate * volume(x.shape[2:axis])
    return result


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return channels_first(pooling.average_pool(channels_last(x), None))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return channels_first(pooling.max_pool(channels_last(x), None))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return channels_first(pooling.lp_pool(channels_last(x), None, p))


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    places: Value,
    shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Value:
    window = window_of(x.shape[2:], kernel_shape, strides, None, pads)
    geometry = zip(x.shape[2:], window.stride, window.size, window.padding)
    whole = tuple(shape or (*x.shape[:2], *((n - 1) * s + k - before - after for n, s, k, (before, after) in geometry)))
    flat = (volume(x.shape),)
    return reshape(
        scatter_along_axis(full((volume(whole),), 0, x.dtype), reshape(places, flat), reshape(x, flat), 0), whole
    )


@operator("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Sizes,
    block_shape: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Value:
    """Each pixel sums the taps that land on it."""
    window, rank = window_of(tuple(image_shape), block_shape, strides, dilations, pads), len(block_shape)
    places = window.over(full((1, *image_shape, 1), 0, x.dtype)).shape[1 : 1 + rank]
    blocks = reshape(x, (x.shape[0], x.shape[1] // volume(block_shape), *block_shape, *places))
    shape = (*blocks.shape[: 2 + rank], *image_shape)
    point = axes_of(shape)
    offsets = [
        pixel + before - tap * d
        for tap, pixel, d, (before, _) in zip(point[2:], point[2 + rank :], window.dilation, window.padding)
    ]
    source = (*point[: 2 + rank], *(offset // s for offset, s in zip(offsets, window.stride)))
    valid = inside(source, blocks.shape) + unproven(-(offset % s) for offset, s in zip(offsets, window.stride))
    return reduce(Fn.ADD, Value(View(source, valid), (blocks,), shape, x.dtype), range(2, 2 + rank))
