"""Pooling. The place of a maximum counts the pixels of one channel in row-major order."""

from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from typing import Any

from fusewright.dtypes import I64, limits
from fusewright.frontends.torch.ops.layers import for_each_axis
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, cast, iota
from fusewright.graph.views import expand_dims, squeeze, view
from fusewright.index import Index, Point, Shape, axes_of, ceil_div, equal, flatten, minimum, specialise
from fusewright.operators import pooling
from fusewright.operators.elementwise import is_nan, where
from fusewright.operators.linear import channels_first, channels_last
from fusewright.operators.pooling import Window
from fusewright.operators.reductions import reduce, widened

NOWHERE = limits(I64)[1]  # Padding has this place.


def _pooled(x: Value, window: Window, pool: Callable[[Value, Window], Value]) -> Value:
    if x.rank == len(window.size) + 1:
        return squeeze(_pooled(expand_dims(x, 0), window, pool), 0)
    return channels_first(pool(channels_last(x), window))


def _window(axes: int, size: Shape, stride: Shape, padding: Any, dilation: Any, ceil: bool) -> Window:
    borders = [(n, n) for n in for_each_axis(padding, axes)]
    return Window(
        for_each_axis(size, axes), for_each_axis(stride or size, axes), borders, for_each_axis(dilation, axes), ceil
    )


def _max_pool(
    axes: int, x: Value, size: Shape, stride: Shape = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Value, Value]:
    def places(images: Value, window: Window) -> Value:
        spatial = images.shape[1:-1]
        numbers = iota((1, *spatial, 1), flatten(axes_of((1, *spatial, 1))[1:-1], spatial))
        taps = window.over(images, identity(Fn.MAX, x.dtype)), window.over(numbers, NOWHERE)
        return _place_of_maximum(*taps, range(-1 - axes, -1))

    window = _window(axes, size, stride, padding, dilation, ceil)
    return _pooled(x, window, pooling.max_pool), _pooled(x, window, places)


def _place_of_maximum(values: Value, places: Value, axes: Sequence[int]) -> Value:
    """PyTorch gives the first maximum, or the last NaN."""
    is_greatest = apply(Fn.EQ, values, reduce(Fn.MAX, values, axes, keepdims=True))
    last_nan = reduce(Fn.MAX, where(is_nan(values), places, -1), axes)
    return where(last_nan < 0, reduce(Fn.MIN, where(is_greatest, places, NOWHERE), axes), last_nan)


def _average_pool(
    axes: int,
    x: Value,
    size: Shape,
    stride: Shape = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    window = _window(axes, size, stride, padding, 1, ceil)
    if divisor:
        return _pooled(widened(x), window, partial(pooling.pool, Fn.ADD)) / divisor
    return _pooled(x, window, partial(pooling.average_pool, count_padding=count_padding))


def _adaptive_windows(x: Value, size: Shape) -> tuple[Value, Value, Value]:
    """Windows of unequal sizes, as [..., *positions, *taps]: the pixels, their places, and which of them count. A short
    window repeats its last pixel."""
    extents = x.shape[-len(size) :]
    taps = [specialise(ceil_div(extent, count)) + 1 for extent, count in zip(extents, size)]
    table = *size, *taps

    def spans(point: Point) -> list[tuple[Index, Index]]:
        """Return for each axis the pixel that a tap would read, and the window's last."""
        axes = zip(point, point[len(size) :], extents, size)
        return [(i * extent // count + tap, ceil_div((i + 1) * extent, count) - 1) for i, tap, extent, count in axes]

    def pixel(point: Point) -> list[Index]:
        return [minimum(*span) for span in spans(point)]

    lead = x.rank - len(size)
    pixels = view(x, x.shape[:lead] + table, lambda p: (*p[:lead], *pixel(p[lead:])))
    room = fold(minimum, (last - wanted for wanted, last in spans(axes_of(table))))
    return pixels, iota(table, flatten(pixel(axes_of(table)), extents)), iota(table, room) >= 0


def _even_window(x: Value, size: Shape) -> Shape | None:
    pairs = list(zip(x.shape[-len(size) :], size))
    return tuple(n // count for n, count in pairs) if all(equal(n % count, 0) for n, count in pairs) else None


def _adaptive_max_pool(x: Value, size: Shape) -> tuple[Value, Value]:
    if window := _even_window(x, size):
        return _max_pool(len(size), x, window)
    (pixels, places, _), taps = _adaptive_windows(x, size), range(-len(size), 0)
    return reduce(Fn.MAX, pixels, taps), _place_of_maximum(pixels, places, taps)


def _adaptive_average_pool(x: Value, size: Shape) -> Value:
    if window := _even_window(x, size):
        return _average_pool(len(size), x, window)
    (pixels, _, counts), taps = _adaptive_windows(widened(x), size), range(-len(size), 0)
    return reduce(Fn.ADD, where(counts, pixels, 0), taps) / reduce(Fn.ADD, cast(counts, pixels.dtype), taps)


for _axes in (2, 3):
    operator(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    operator(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    operator(f"adaptive_max_pool{_axes}d")(_adaptive_max_pool)
    operator(f"_adaptive_avg_pool{_axes}d")(_adaptive_average_pool)
