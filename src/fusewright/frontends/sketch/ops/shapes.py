"""Making, selecting and rearranging elements."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright import graph
from fusewright.dtypes import BOOL, F32, F64, I32, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import Verbatim
from fusewright.frontends.sketch.tensor import public
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, cast, iota, result_type, views
from fusewright.graph.views import normalize_axes, normalize_axis, replaced
from fusewright.index import Expr, Index, Shape, at_most, axes_of, ceil_div, maximum, specialise
from fusewright.operators import assignment, elementwise, indexing

__all__ = [
    "arange", "asarray", "broadcast_arrays", "broadcast_to", "concat", "diff", "expand_dims", "eye", "flip", "full",
    "full_like", "linspace", "matrix_transpose", "meshgrid", "moveaxis", "ones", "ones_like", "pad", "permute_dims",
    "repeat", "reshape", "roll", "squeeze", "stack", "take", "take_along_axis", "tile", "tril", "triu", "unstack",
    "zeros", "zeros_like",
]  # fmt: skip

Sizes: TypeAlias = Index | Sequence[Index]
Axes: TypeAlias = int | Sequence[int]
Key: TypeAlias = Sequence[Index | slice | EllipsisType | Value | None]


def _listed(sizes: Sizes) -> Shape:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def _shape(sizes: Sizes) -> Shape:
    if not all(at_most(0, size) for size in _listed(sizes)):
        raise ModelError(f"the sizes in a shape cannot be negative, as in {list(_listed(sizes))}")
    return _listed(sizes)


@public
def asarray(x: Verbatim, dtype: DType | None = None, *, copy: bool | None = None) -> Value:
    """An array as a constant. float64 becomes float32 unless `dtype` says otherwise."""
    return cast(x, dtype or (F32 if x.dtype == F64 and x.stage is graph.Stage.CONSTANT else x.dtype))


@public
def full(shape: Sizes, fill_value: Operand, dtype: DType | None = None) -> Value:
    """One number throughout."""
    return elementwise.full(_shape(shape), fill_value, dtype or result_type(fill_value))


@public
def full_like(x: Value, fill_value: Operand, dtype: DType | None = None) -> Value:
    """One number throughout, in the shape of x."""
    return elementwise.full(x.shape, fill_value, dtype or x.dtype)


def zeros(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 0.0, dtype)


def ones(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 1.0, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 1, dtype)


@public
def arange(
    start: Expr | float, stop: Expr | float | None = None, step: float = 1, *, dtype: DType | None = None
) -> Value:
    """start, start + step, ... up to but not including `stop`."""
    ends: Any = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ModelError("the step cannot be 0")
    if not all(isinstance(number, Expr) or math.isfinite(number) for number in (*ends, step)):
        raise ModelError(f"the ends {list(ends)} and the step {step} must be finite")
    dtype = dtype or result_type(*ends, step)
    if any(isinstance(number, float) for number in (*ends, step)):
        first, last = (specialise(end) if isinstance(end, Expr) else end for end in ends)
        return cast(graph.constant(np.arange(first, last, step)), dtype)
    count = maximum(ceil_div((ends[1] - ends[0]) * (1 if step > 0 else -1), int(abs(step))), 0)
    return cast(iota((count,), ends[0] + axes_of((count,))[0] * int(step)), dtype)


@public
def linspace(start: float, stop: float, num: Index, *, dtype: DType | None = None, endpoint: bool = True) -> Value:
    """`num` evenly spaced numbers from `start` to `stop`, or without `endpoint` to one step before it."""
    shape = _shape(num)
    if isinstance(num, int):
        return cast(graph.constant(np.linspace(start, stop, num, endpoint)), dtype or F32)
    position = cast(iota(shape, axes_of(shape)[0]), F64 if dtype and dtype == F64 else F32)
    share = position / maximum(num - int(endpoint), 1)
    return cast(start * (1 - share) + stop * share, dtype or F32)


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    """Each vector along an axis of its own, in their common shape. With "xy", the first two swap their axes."""
    return tuple(grid_of(arrays, indexing))


@public
def grid_of(arrays: Sequence[Value], indexing: Literal["xy", "ij"]) -> list[Value]:
    if any(x.rank != 1 for x in arrays):
        raise ModelError(f"a grid is made of vectors, not of {list(arrays)}")
    axes = [1 - n if n < 2 <= len(arrays) and indexing == "xy" else n for n in range(len(arrays))]
    shape = tuple(arrays[n].shape[0] for n in axes)
    lines = (views.reshape(x, replaced((1,) * len(axes), axis, x.shape[0])) for x, axis in zip(arrays, axes))
    return [graph.broadcast_to(line, shape) for line in lines]


@public
def eye(n_rows: Index, n_cols: Index | None = None, *, k: int = 0, dtype: DType | None = None) -> Value:
    """Ones on the kth diagonal, and zeros elsewhere."""
    shape = _shape((n_rows, n_rows if n_cols is None else n_cols))
    return cast(indexing.eye(shape, k), dtype or F32)


@public
def tril(x: Value, k: Index = 0) -> Value:
    """x with zeros above its kth diagonal."""
    return indexing.triangle(x, k, upper=False)


@public
def triu(x: Value, k: Index = 0) -> Value:
    """x with zeros below its kth diagonal."""
    return indexing.triangle(x, k, upper=True)


@public
def reshape(x: Value, shape: Sizes, *, copy: bool | None = None) -> Value:
    """The same elements in another shape, of which one size may be -1. The result is always a copy."""
    return views.reshape(x, _listed(shape))


@public
def permute_dims(x: Value, axes: Sequence[int]) -> Value:
    """The axes in another order."""
    return views.permute(x, axes)


@public
def matrix_transpose(x: Value) -> Value:
    """The last two axes swapped."""
    return views.move_axis(x, -1, -2)


@public
def moveaxis(x: Value, source: Axes, destination: Axes) -> Value:
    """Some axes in new places, and the others in their old order."""
    moved, places = normalize_axes(source, x.rank), normalize_axes(destination, x.rank)
    if len(moved) != len(places):
        raise ModelError(f"{len(moved)} axes cannot move to {len(places)} places")
    others = (axis for axis in range(x.rank) if axis not in moved)
    return views.permute(x, [moved[places.index(n)] if n in places else next(others) for n in range(x.rank)])


@public
def expand_dims(x: Value, axis: Axes = 0) -> Value:
    """x with new axes of size 1."""
    return views.expand_dims(x, axis)


@public
def squeeze(x: Value, axis: Axes) -> Value:
    """x without some axes of size 1."""
    return views.squeeze(x, axis)


@public
def broadcast_to(x: Value, shape: Sizes) -> Value:
    """x repeated along new axes and those of size 1."""
    return graph.broadcast_to(x, _shape(shape))


def broadcast_arrays(*arrays: Any) -> list[Any]:
    """The arrays in their common shape."""
    return list(broadcast_together(arrays))


@public
def broadcast_together(arrays: Sequence[Value]) -> list[Value]:
    return [graph.broadcast_to(x, graph.broadcast_shapes(*(other.shape for other in arrays))) for x in arrays]


@public
def concat(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    """Arrays joined along an axis that they have; with no axis, flattened and joined."""
    return views.concat([views.flattened(x) for x in arrays]) if axis is None else views.concat(arrays, axis)


@public
def stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    """Arrays joined along a new axis."""
    return views.stack(arrays, axis)


@public
def unstack(x: Value, axis: int = 0) -> tuple[Value, ...]:
    """x at each position of an axis."""
    count = x.shape[axis := normalize_axis(axis, x.rank)]
    if not isinstance(count, int):
        raise UnsupportedError(f"cannot take {x} apart along axis {axis}, whose size is symbolic")
    return tuple(indexing.select(x, axis, position) for position in range(count))


@public
def flip(x: Value, axis: Axes | None = None) -> Value:
    """x backward along some axes, or all."""
    return indexing.flip(x, axis)


@public
def roll(x: Value, shift: Sizes, axis: Axes | None = None) -> Value:
    """Elements moved forward along axes, those at the end coming round to the front."""
    rolled = views.flattened(x) if axis is None else x
    axes = normalize_axes(axis, rolled.rank)
    shifts = _listed(shift) if isinstance(shift, Sequence) else (shift,) * len(axes)
    if len(shifts) != len(axes):
        raise ModelError(f"{len(axes)} axes need as many shifts, not {list(shifts)}")
    for along, distance in zip(axes, shifts):
        rolled = indexing.roll(rolled, along, distance)
    return views.reshape(rolled, x.shape)


@public
def tile(x: Value, repetitions: Sizes) -> Value:
    """The whole of x, several times along each axis."""
    counts = _listed(repetitions)
    padded = views.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    return indexing.tile(padded, (1,) * (x.rank - len(counts)) + counts)


@public
def repeat(x: Value, repeats: Index, axis: int | None = None) -> Value:
    """Each element several times in a row."""
    x = views.flattened(x) if axis is None else x
    return indexing.repeat(x, normalize_axis(axis or 0, x.rank), repeats)


@public
def pad(
    x: Value,
    widths: Sizes | Sequence[Sequence[Index]],
    value: float = 0,
    *,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
) -> Value:
    """x with a border. As in `numpy.pad`, `widths` is one number, one `(before, after)`, or one of those an axis."""
    given: Any = widths
    per_axis = isinstance(widths, Sequence) and all(isinstance(row, Sequence) for row in widths)
    rows = [_shape(row) for row in (given if per_axis else [given])]
    if len(rows) not in (1, x.rank) or any(len(row) not in (1, 2) for row in rows):
        raise ModelError(f"{x} needs one (before, after) pair, or {x.rank} of them, not {widths}")
    pairs = [(row[0], row[-1]) for row in (rows * x.rank)[: x.rank]]
    return indexing.pad(x, pairs, mode, elementwise.full((), value, x.dtype))


@public
def diff(x: Value, axis: int = -1, n: int = 1, *, prepend: Value | None = None, append: Value | None = None) -> Value:
    """Each element less the one before it, n times over, after joining `prepend` and `append` to the axis."""
    if n < 0:
        raise ModelError(f"n cannot be negative, as {n} is")
    if prepend is not None or append is not None:
        x = views.concat([part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(n):
        later, earlier = indexing.slice_axis(x, axis, 1, None), indexing.slice_axis(x, axis, None, -1)
        x = apply(Fn.NE if x.dtype == BOOL else Fn.SUB, later, earlier)
    return x


@public
def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    """The elements at some positions of an axis. An index out of range is an `InputError` when the model runs."""
    return indexing.take(views.flattened(x) if axis is None else x, indices, axis or 0)


@public
def extreme_of_no_elements(extreme: Value, is_empty: Value) -> Value:
    """Pass on a mask's maximum or minimum. Where it selected nothing, the run fails under this name, as NumPy would."""
    return indexing.take(views.reshape(extreme, (1, *extreme.shape)), graph.cast(is_empty, I32), 0)


@public
def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """Take for each index the element at that place along `axis`, and at the index's own place on the other axes."""
    axis = normalize_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise ModelError(f"indices {indices} must have the rank of {x}")
    others = graph.broadcast_shapes(replaced(x.shape, axis, 1), replaced(indices.shape, axis, 1))
    x, indices = (graph.broadcast_to(part, replaced(others, axis, part.shape[axis])) for part in (x, indices))
    return indexing.take_along_axis(x, indices, axis)


@public
def subscript(x: Value, key: Key) -> Value:
    return indexing.subscript(x, tuple(key))


@public
def assign(x: Value, key: Key, update: Value, combine: Literal["add", "mul", "max", "min"] | None = None) -> Value:
    return assignment.assign(x, key, update, Fn(combine) if combine else None)


@public
def sliding_windows(x: Value, axis: int, length: Index) -> Value:
    """Every run of `length` elements along an axis, which lies along a new last axis."""
    if not (at_most(0, length) and at_most(length, x.shape[axis])):
        raise ModelError(f"a window of {length} does not fit axis {axis} of {x}")
    shape = (*replaced(x.shape, axis, x.shape[axis] - length + 1), length)
    return views.view(x, shape, lambda p: replaced(p[:-1], axis, p[axis] + p[-1]))
