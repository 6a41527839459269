"""Pooling over the spatial axes of [N, *spatial, C], and the padding rules that it shares with convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from fusewright.dtypes import DType
from fusewright.errors import ModelError
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, cast, to_float
from fusewright.graph.views import pad, reshape, windows
from fusewright.index import Index, Shape, at_most, ceil_div, equal, maximum, minimum, volume
from fusewright.index.guards import stays_open
from fusewright.operators.elementwise import full, power
from fusewright.operators.reductions import reduce, widened
from fusewright.operators.scans import around_axis

Padding: TypeAlias = Sequence[tuple[Index, Index]]


def same_padding(
    extents: Shape, size: Sequence[Index], stride: Sequence[int], dilation: Sequence[int], *, odd_first: bool = False
) -> list[tuple[Index, Index]]:
    """Return the padding that gives ceil(extent / stride) positions. An odd pixel goes last, unless `odd_first`."""
    pairs = []
    for extent, k, s, d in zip(extents, size, stride, dilation):
        total = maximum((ceil_div(extent, s) - 1) * s + (k - 1) * d + 1 - extent, 0)
        half = total // 2
        pairs.append((total - half, half) if odd_first else (half, total - half))
    return pairs


@dataclass(frozen=True)
class Window:
    """How a window slides, with one entry for each spatial axis."""

    size: Sequence[Index]
    stride: Sequence[int]
    padding: Padding
    dilation: Sequence[int]
    ceil: bool = False
    at_least_one: bool = False  # It rounds up, as `ceil` does, along an axis that holds no whole window.

    def __post_init__(self) -> None:
        if not len(self.size) == len(self.stride) == len(self.padding) == len(self.dilation):
            raise ModelError(f"{self} must state the same number of axes throughout")
        if not all(at_most(1, n) for n in (*self.size, *self.stride, *self.dilation)):
            raise ModelError(f"size, stride and dilation must be positive in {self}")

    def with_same_padding(self, extents: Shape) -> Self:
        return replace(self, padding=same_padding(extents, self.size, self.stride, self.dilation))

    def overhang(self, extents: Shape) -> list[Index]:
        """Return how far the last window reaches past the padding. Ceil mode drops one that starts behind the input."""
        result: list[Index] = []
        for extent, k, s, (before, after), d in zip(extents, self.size, self.stride, self.padding, self.dilation):
            room = before + extent + after - ((k - 1) * d + 1)
            lacking = minimum(maximum(-room, 0), s - 1)  # A first window may lack less than a stride.
            if not self.ceil:
                result.append(lacking if self.at_least_one else 0)
            elif stays_open(room):
                last = ceil_div(room, s)
                result.append(
                    maximum(minimum(last, (before + extent - 1) // s), maximum(last - 1, minimum(last, 0))) * s - room
                )
            elif not at_most(0, room):
                result.append(lacking)
            elif at_most((last := ceil_div(room, s) * s), before + extent - 1):
                result.append(last - room)
            else:
                result.append(-s if room and equal(last, room) else 0)
        return result

    def reach(self, extents: Shape) -> list[tuple[Index, Index]]:
        """Return the padding, overhang included."""
        return [(before, after + extra) for (before, after), extra in zip(self.padding, self.overhang(extents))]

    def over(self, x: Value, fill: float = 0) -> Value:
        """The result is [N, *positions, *taps, C]."""
        if x.rank != len(self.size) + 2:
            raise ModelError(f"a window of {list(self.size)} needs an input of rank {len(self.size) + 2}, not {x}")
        return windows(
            pad(x, [(0, 0), *self.reach(x.shape[1:-1]), (0, 0)], fill), self.size, self.stride, self.dilation
        )


def pool(fn: Fn, x: Value, window: Window | None) -> Value:
    """Reduce the real pixels of each window. No window means the whole image, whose axes stay with extent 1."""
    if window is None:
        return reduce(fn, x, range(1, x.rank - 1), keepdims=True)
    return reduce(fn, window.over(x, identity(fn, x.dtype)), range(-1 - len(window.size), -1))


def max_pool(x: Value, window: Window | None) -> Value:
    return pool(Fn.MAX, x, window)


def average_pool(x: Value, window: Window | None, *, count_padding: bool = False) -> Value:
    total = pool(Fn.ADD, widened(x), window)
    return cast(total / _counts(x.shape[1:-1], window, count_padding, total.dtype), to_float(x).dtype)


def lp_pool(x: Value, window: Window | None, p: float) -> Value:
    return cast(power(pool(Fn.ADD, power(apply(Fn.ABS, widened(x)), p), window), 1 / p), to_float(x).dtype)


def rms_pool(x: Value, window: Window | None, *, count_padding: bool = False) -> Value:
    wide = widened(x)
    return cast(apply(Fn.SQRT, average_pool(wide * wide, window, count_padding=count_padding)), to_float(x).dtype)


def normalize_locally(x: Value, axis: int, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Local response normalization: x / (bias + alpha * the sum of `size` squares around it along an axis) ** beta."""
    rows = widened(around_axis(x, axis))
    near = windows(pad(rows * rows, [(0, 0), ((size - 1) // 2, size // 2), (0, 0)]), [size], [1], [1])
    return cast(x * power(reshape(reduce(Fn.ADD, near, 2), x.shape) * alpha + bias, -beta), x.dtype)


def _counts(extents: Shape, window: Window | None, count_padding: bool, dtype: DType) -> Value | Index:
    """Return how many pixels each window averages. The overhang never counts."""
    if window is None:
        return volume(extents)
    if count_padding:
        overhang = [(0, extra) for extra in window.overhang(extents)]
        extents = tuple(before + extent + after for extent, (before, after) in zip(extents, window.padding))
        window = Window(window.size, window.stride, overhang, window.dilation)
    if all(pair == (0, 0) for pair in window.reach(extents)):
        return volume(window.size)
    return pool(Fn.ADD, full((1, *extents, 1), 1, dtype), window)
