"""Selecting and repeating elements."""

from collections.abc import Sequence
from typing import Any

from fusewright.dtypes import I32, I64, DType, is_float, limits
from fusewright.errors import ModelError, UnsupportedError
from fusewright.functions import Fn
from fusewright.graph import (
    Stage,
    Value,
    apply,
    broadcast_shapes,
    broadcast_to,
    cast,
    constant,
    iota,
    known_sizes,
    scalar,
)
from fusewright.graph import views as v
from fusewright.graph.value import current_origin
from fusewright.index import (
    Expr,
    Index,
    Point,
    at_most,
    axes_of,
    bounds,
    ceil_div,
    equal,
    expect_at_most,
    maximum,
    minimum,
    specialise,
    volume,
)
from fusewright.index.guards import stays_open
from fusewright.operators.elementwise import is_nan, where
from fusewright.operators.reductions import reduce


def counting_type(extent: Index) -> DType:
    return I32 if bounds(extent)[1] <= limits(I32)[1] else I64


def positions(x: Value, axis: int) -> Value:
    """Return each element's coordinate along one axis, shaped to broadcast against x."""
    shape = v.replaced((1,) * x.rank, axis, x.shape[axis])
    return iota(shape, axes_of(shape)[axis], counting_type(x.shape[axis]))


def slice_axis(x: Value, axis: int, start: Index | None, stop: Index | None, step: int = 1) -> Value:
    """x[start:stop:step] along one axis, by Python's rules."""
    axis = v.normalize_axis(axis, x.rank)
    return v.section(x, axis, *slice_range(x.shape[axis], start, stop, step))


def slice_range(extent: Index, start: Index | None, stop: Index | None, step: int) -> tuple[Index, Index, int]:
    """Return the first place that a slice picks from an axis, how many it picks, and the step between them."""
    if step == 0:
        raise ModelError("the step of a slice cannot be 0")
    lo, hi = (0, extent) if step > 0 else (-1, extent - 1)

    def resolved(end: Index | None, default: Index) -> Index:
        if end is None:
            return default
        return _lesser(end, hi) if at_most(0, end) else -_lesser(-end - extent, -lo)

    first, last = resolved(start, lo if step > 0 else hi), resolved(stop, hi if step > 0 else lo)
    distance = last - first if step > 0 else first - last
    count = ceil_div(-_lesser(-distance, 0), abs(step))
    return first if count != 0 else 0, count, step if count not in (0, 1) else 1


def _lesser(a: Index, b: Index) -> Index:
    return minimum(a, b) if stays_open(a - b) else a if at_most(a, b) else b


def select(x: Value, axis: int, index: Index) -> Value:
    """Return the elements at one position of an axis, which is dropped."""
    extent = x.shape[axis]
    if not (expect_at_most(-extent, index) and expect_at_most(index, extent - 1)):
        raise ModelError(f"index {index} is out of range for axis {axis} of {x}")
    return v.squeeze(v.section(x, axis, index if at_most(0, index) else index + extent, 1), axis)


def take(x: Value, indices: Value, axis: int = 0, batch: int = 0) -> Value:
    """NumPy's take: the axes of `indices` replace one axis of x. The two share their first `batch` axes."""
    axis = v.normalize_axis(axis, x.rank)
    if not 0 <= batch <= min(axis, indices.rank) or not all(map(equal, x.shape[:batch], indices.shape)):
        raise ModelError(f"indices {indices} with {batch} batch axes do not fit axis {axis} of {x}")
    own = indices.shape[batch:]
    shape = x.shape[:axis] + own + x.shape[axis + 1 :]
    if indices.stage is not Stage.RUN and indices.dtype.kind in "iu" and volume(indices.shape) == 1:
        return v.reshape(select(x, axis, known_sizes(indices)[0]), shape)
    spread = v.reshape(indices, indices.shape[:batch] + (1,) * (axis - batch) + own + (1,) * (x.rank - axis - 1))
    return v.gather(x, shape, lambda p: (*p[:axis], spread, *p[axis + len(own) :]))


def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """The result has the shape of `indices`, whose other extents may be smaller than those of x."""
    axis = v.normalize_axis(axis, x.rank)
    if indices.rank != x.rank or not all(map(at_most, v.replaced(indices.shape, axis, 0), x.shape)):
        raise ModelError(f"indices {indices} do not fit {x} in the axes other than {axis}")
    return v.gather(x, indices.shape, lambda p: (*p[:axis], indices, *p[axis + 1 :]))


def gather_nd(x: Value, indices: Value, batch: int = 0) -> Value:
    """The last axis of `indices` holds coordinates for the axes of x that follow the `batch` shared ones."""
    depth = specialise(indices.shape[-1]) if indices.rank > batch else None
    if depth is None or batch + depth > x.rank or not all(map(equal, x.shape[:batch], indices.shape)):
        raise ModelError(f"indices {indices} with {batch} batch axes do not fit {x}")
    outer, inner = indices.shape[:-1], x.shape[batch + depth :]
    given = [v.reshape(select(indices, indices.rank - 1, k), outer + (1,) * len(inner)) for k in range(depth)]
    return v.gather(x, outer + inner, lambda p: (*p[:batch], *given, *p[len(outer) :]))


def subscript(x: Value, key: Any) -> Value:
    """x[key] by NumPy's rules, for integers, slices, None, ... and integer values."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise ModelError(f"{key!r} names too many axes for {x}")
    listed = any(isinstance(item, Value) for item in items)
    picked = [n for n, item in enumerate(items) if isinstance(item, Value | int | Expr)]
    axis, chosen = 0, dict[int, Value]()
    for item in items:
        if item is ...:
            axis += spare
            continue
        if item is None:
            x = v.expand_dims(x, axis)
        elif isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
        elif isinstance(item, Value):
            chosen[axis] = item
        elif isinstance(item, int | Expr) and not isinstance(item, bool):
            x, axis = select(x, axis, item), axis - 1
        else:
            raise ModelError(f"cannot index with {item!r}; use integers, slices, None, ... or integer values")
        axis += 1
    return _pick(x, chosen, adjacent=picked[-1] - picked[0] < len(picked)) if listed else x


def _pick(x: Value, chosen: dict[int, Value], adjacent: bool) -> Value:
    """Index several axes by values that broadcast together. Their axes come first unless they were adjacent."""
    common = broadcast_shapes(*(indices.shape for indices in chosen.values()))
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in chosen]
    place = min(chosen) if adjacent else 0

    def source(point: Point) -> list[Index | Value]:
        others, units = iter(point[:place] + point[place + len(common) :]), (1,) * (len(kept) - place)
        return [v.reshape(chosen[a], chosen[a].shape + units) if a in chosen else next(others) for a in range(x.rank)]

    return v.gather(x, (*kept[:place], *common, *kept[place:]), source)


def flip(x: Value, axes: int | Sequence[int] | None = None) -> Value:
    for axis in v.normalize_axes(axes, x.rank):
        x = slice_axis(x, axis, None, None, -1)
    return x


def roll(x: Value, axis: int, distance: Index) -> Value:
    extent = x.shape[axis]
    return (
        x if extent == 0 else v.view(x, x.shape, lambda p: v.replaced(p, axis, (p[axis] + -distance % extent) % extent))
    )


def tile(x: Value, repeats: Sequence[Index]) -> Value:
    """Return the whole of x, `repeats[axis]` times along each axis."""
    if len(repeats) != x.rank or not all(at_most(0, n) for n in repeats):
        raise ModelError(f"tiling {x} needs {x.rank} counts that are not negative, not {list(repeats)}")
    spaced = v.reshape(x, [n for extent in x.shape for n in (1, extent)])
    repeated = broadcast_to(spaced, [n for pair in zip(repeats, x.shape) for n in pair])
    ragged = x.rank and repeats[-1] != 1 and isinstance(x.shape[-1], int) and x.shape[-1] > 8 and x.shape[-1] % 8
    if ragged and x.stage is Stage.RUN and not current_origin().demands:
        repeated = v.copy(repeated)  # A reader's vectors would straddle the seams, and be fetched lane by lane.
    return v.reshape(repeated, [count * extent for count, extent in zip(repeats, x.shape)])


def repeat(x: Value, axis: int, count: Index) -> Value:
    """Return each element, `count` times in a row."""
    repeated = tile(v.expand_dims(x, axis + 1), v.replaced((1,) * (x.rank + 1), axis + 1, count))
    return v.reshape(repeated, v.replaced(x.shape, axis, x.shape[axis] * count))


def eye(shape: Sequence[Index], diagonal: int) -> Value:
    """Make a mask that is true on one diagonal of a matrix."""
    row, column = axes_of(tuple(shape))
    return apply(Fn.EQ, iota(tuple(shape), column - row), diagonal)


def vector_of(sizes: Sequence[Index]) -> Value:
    if not any(isinstance(size, Expr) for size in sizes):
        return constant(sizes, I64)
    return v.concat([iota((1,), size) for size in sizes])


def triangle(x: Value, diagonal: Index | Value = 0, *, upper: bool) -> Value:
    """Put zeros below a diagonal of the last two axes if `upper`, and otherwise above it."""
    if x.rank < 2:
        raise ModelError(f"a triangle needs a matrix, not {x}")
    offset = cast(positions(x, x.rank - 1), I64) - positions(x, x.rank - 2)
    return where(offset >= diagonal if upper else offset <= diagonal, x, False)


def pad(x: Value, widths: Sequence[tuple[Index, Index]], mode: str = "constant", fill: Value | float = 0) -> Value:
    """`numpy.pad`; a negative width removes elements before any are added."""
    if len(widths) != x.rank:
        raise ModelError(f"padding {x} needs {x.rank} pairs of widths, not {list(widths)}")
    if mode == "constant":
        number = scalar(fill) if isinstance(fill, Value) else fill
        if number is not None:
            return v.pad(x, widths, number)
        return where(v.pad(broadcast_to(iota((), 1, I32), x.shape), widths) > 0, v.pad(x, widths), fill)
    # A guard on each sign, as max(width, 0) in a size would double its expression at every layer.
    added = [tuple(width if at_most(0, width) else 0 for width in pair) for pair in widths]
    x = v.pad(x, [(before - more[0], after - more[1]) for (before, after), more in zip(widths, added)])
    for axis, (before, after) in enumerate(added):
        x = _extend(x, axis, before, after, mode)
    return x


def _extend(x: Value, axis: int, before: Index, after: Index, mode: str) -> Value:
    extent = x.shape[axis]
    if (before, after) == (0, 0):
        return x
    if not at_most(1, extent):
        raise ModelError(f"cannot pad the empty axis {axis} of {x} in mode {mode!r}")

    def source(i: Index) -> Index:
        if mode == "edge" or (mode == "reflect" and equal(extent, 1)):
            return minimum(maximum(i, 0), extent - 1)
        if mode == "wrap":
            return i % extent
        if mode not in ("reflect", "symmetric"):
            raise UnsupportedError(f"padding mode {mode!r} is not implemented; use constant, edge, reflect or wrap")
        twice = int(mode == "symmetric")  # It is 1 if the edge itself is mirrored.
        period = 2 * (extent - 1 + twice)
        once = at_most(before, extent - 1) and at_most(after, extent - 1)
        i = maximum(i, -i - twice) if once else i % period
        return minimum(maximum(minimum(i, period - twice - i), 0), extent - 1)

    shape = v.replaced(x.shape, axis, before + extent + after)
    return v.view(x, shape, lambda p: v.replaced(p, axis, source(p[axis] - before)))


def arg_reduce(fn: Fn, x: Value, axis: int | None, keepdims: bool = False, *, last: bool = False) -> Value:
    """Find where MAX or MIN finds its result, as int64: the first such place, or the last. NaN wins. With no axis, the
    place is among all elements."""
    if axis is None:
        return v.reshape(arg_reduce(fn, v.flattened(x), 0, last=last), (1,) * x.rank * keepdims)
    axis = v.normalize_axis(axis, x.rank)
    if not at_most(1, x.shape[axis]) and not equal(volume(v.replaced(x.shape, axis, 1)), 0):
        raise ModelError(f"axis {axis} of {x} is empty, so it has no {fn}imum")
    found = apply(Fn.EQ, x, reduce(fn, x, axis, keepdims=True))
    if is_float(x.dtype):
        found |= is_nan(x)
    places = positions(x, axis)
    candidates = where(found, places, 0 if last else limits(places.dtype)[1])
    return cast(reduce(Fn.MAX if last else Fn.MIN, candidates, axis, keepdims), I64)
