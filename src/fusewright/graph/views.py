"""These functions rearrange elements. No view costs a kernel of its own: consumers read through the index map."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import copysign

from fusewright.dtypes import is_float
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.value import Value, broadcast_to, cast, result_type
from fusewright.index import (
    Index,
    Point,
    Shape,
    at,
    axes_in,
    axes_of,
    counter,
    expect_at_most,
    expect_equal,
    flatten,
    inside,
    unflatten,
    variables,
    volume,
)
from fusewright.index.expr import complexity

MAX_COMPLEXITY = 100  # Each reshape of a transpose can triple the terms in a point's indices.


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Count axes from the front, in the order given; None means all."""
    listed = range(rank) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    result = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(result)) < len(result):
        raise ModelError(f"axes {list(listed)} name one axis twice")
    return result


def view(x: Value, shape: Sequence[Index], source: Callable[[Point], Sequence[Index]]) -> Value:
    """result[p] = x[source(p)], which must lie inside x."""
    return Value(p.View(tuple(source(axes_of(tuple(shape))))), (x,), shape, x.dtype)


def copy(x: Value, partial: bool = False) -> Value:
    return Value(p.Copy(partial=partial), (x,), x.shape, x.dtype)


def copy_in_order(x: Value, order: Sequence[int], partial: bool = False) -> Value:
    """Return a copy whose axes lie in memory in the given order, outermost first."""
    return permute(copy(permute(x, order), partial), sorted(range(x.rank), key=order.__getitem__))


def permute(x: Value, axes: Sequence[int]) -> Value:
    order = normalize_axes(axes, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"{list(axes)} is not a permutation of the {x.rank} axes of {x}")
    if order == tuple(range(x.rank)):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    new, old = axes_of(shape), axes_of(x.shape)
    source = tuple(new[order.index(axis)] for axis in range(x.rank))
    return Value(p.View(source, inverse=tuple(old[axis] for axis in order)), (x,), shape, x.dtype)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return permute(x, order)


def reshape(x: Value, shape: Sequence[Index]) -> Value:
    """Return the same elements in another shape, of which one extent may be -1."""
    target = list(shape)
    if target.count(-1) == 1 and (rest := volume(n for n in target if n != -1)) != 0:
        target[target.index(-1)] = volume(x.shape) // rest
    if not all(expect_at_most(0, n) for n in target) or not expect_equal(volume(target), volume(x.shape)):
        raise ModelError(f"cannot reshape {x} to {list(shape)}")
    new = tuple(target)
    if new == x.shape:
        return x
    if isinstance(x.op, p.Reshape):
        return reshape(x.operands[0], new)
    return Value(p.Reshape(_regroup(new, x.shape), inverse=_regroup(x.shape, new)), (x,), new, x.dtype)


def flattened(x: Value) -> Value:
    return reshape(x, (volume(x.shape),))


def _regroup(shape: Shape, other: Shape) -> Point:
    """Tell where a point of `shape` lies in `other`. Runs of axes with equal volumes are mapped separately, which keeps
    the expressions as simple as the reshape is."""
    point, result = axes_of(shape), list[Index]()
    start = end = 0
    for stop in range(1, len(other) + 1):
        run = other[len(result) : stop]
        end = next((e for e in range(start, len(shape) + 1) if volume(shape[start:e]) == volume(run)), -1)
        if end >= 0 and stop < len(other):
            result += unflatten(flatten(point[start:end], shape[start:end]), run)
            start = end
    return (*result, *unflatten(flatten(point[start:], shape[start:]), other[len(result) :]))


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    rank = x.rank + (len(axes) if isinstance(axes, Sequence) else 1)
    added, extents = normalize_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(extents) for axis in range(rank)])


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    dropped = normalize_axes(axes, x.rank)
    if not all(expect_equal(x.shape[axis], 1) for axis in dropped):
        raise ModelError(f"cannot squeeze axes {list(dropped)} of {x}: their extents are not all 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def section(x: Value, axis: int, start: Index, count: Index, step: int = 1) -> Value:
    """Take `count` elements along one axis, from `start`. They must all exist."""
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    shape = replaced(x.shape, axis, count)
    new, old = axes_of(shape), axes_of(x.shape)
    inverse = replaced(old, axis, (old[axis] - start) * step) if abs(step) == 1 else None
    return Value(p.View(replaced(new, axis, start + new[axis] * step), inverse=inverse), (x,), shape, x.dtype)


def split(x: Value, axis: int, lengths: Sequence[Index]) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    if not expect_equal(sum(lengths), x.shape[axis]) or not all(expect_at_most(0, length) for length in lengths):
        raise ModelError(f"cannot split axis {axis} of {x} into parts of {list(lengths)}")
    return [section(x, axis, start, length) for start, length in zip(accumulate(lengths, initial=0), lengths)]


def pad(x: Value, widths: Sequence[tuple[Index, Index]], fill: float = 0) -> Value:
    """Add `(before, after)` elements along each axis; a negative width removes some."""
    if all(pair == (0, 0) for pair in map(tuple, widths)):
        return x
    if is_float(x.dtype) and fill == 0 and copysign(1, fill) < 0:  # As a view's fill, -0.0 would pass for 0.0.
        return -pad(-x, widths)
    shape = tuple(before + extent + after for extent, (before, after) in zip(x.shape, widths, strict=True))
    if not all(expect_at_most(0, extent) for extent in shape):
        raise ModelError(f"padding {list(widths)} removes more than all of {x}")
    source = tuple(coordinate - before for coordinate, (before, _) in zip(axes_of(shape), widths))
    return Value(p.View(source, inside(source, x.shape), fill), (x,), shape, x.dtype)


def in_pieces(x: Value, axis: int, count: Index, length: Index, fill: float = 0) -> Value:
    """Replace an axis by two, of `count` pieces and their `length`. The last piece is filled up."""
    widths = [(0, count * length - extent if own == axis else 0) for own, extent in enumerate(x.shape)]
    return reshape(pad(x, widths, fill), (*x.shape[:axis], count, length, *x.shape[axis + 1 :]))


def windows(x: Value, size: Sequence[Index], stride: Sequence[int], dilation: Sequence[int]) -> Value:
    """See [N, *spatial, C] as [N, *positions, *taps, C], with every window that fits whole."""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation)]
    if not all(expect_at_most(span, extent) for span, extent in zip(spans, x.shape[1:-1], strict=True)):
        raise ModelError(f"a window of {spans} is larger than the padded input of {list(x.shape[1:-1])}")
    positions = [(extent - span) // s + 1 for extent, span, s in zip(x.shape[1:], spans, stride)]
    shape = (x.shape[0], *positions, *size, x.shape[-1])
    image, *spatial, channel = axes_of(shape)
    pixels = [i * s + tap * d for i, tap, s, d in zip(spatial, spatial[len(size) :], stride, dilation)]
    op = p.Windows((image, *pixels, channel), stride=tuple(stride), dilation=tuple(dilation))
    return Value(op, (x,), shape, x.dtype)


def concat(parts: Sequence[Value], axis: int = 0) -> Value:
    if not parts:
        raise ModelError("there is nothing to concatenate")
    first, dtype = parts[0], result_type(*parts)
    axis = normalize_axis(axis, first.rank)
    for part in parts:
        others = replaced(part.shape, axis, first.shape[axis])
        if part.rank != first.rank or not all(map(expect_equal, others, first.shape)):
            raise ModelError(f"cannot concatenate {first} and {part} along axis {axis}: their other extents differ")
    kept = [cast(part, dtype) for part in parts if part.shape[axis] != 0] or [cast(first, dtype)]
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in kept))
    return kept[0] if len(kept) == 1 else Value(p.Concat(axis), kept, shape, dtype)


def gather(x: Value, shape: Sequence[Index], source: Callable[[Point], Sequence[Index | Value]]) -> Value:
    """result[p] = x[source(p)], where a coordinate may be an integer value that broadcasts to `shape`."""
    coordinates = source(axes_of(tuple(shape)))
    given = [broadcast_to(c, shape) for c in coordinates if isinstance(c, Value)]
    if any(indices.dtype.kind not in "iu" for indices in given):
        raise ModelError(f"indices must be integers, not {[str(indices.dtype) for indices in given]}")
    op = p.Gather(tuple(None if isinstance(c, Value) else c for c in coordinates))
    return Value(op, (x, *given), shape, x.dtype)


def replaced(items: Sequence[Index], axis: int, item: Index) -> tuple[Index, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def beneath_views(value: Value) -> Value:
    while isinstance(value.op, p.View) and not value.op.valid:
        value = value.operands[0]
    return value


def composed(x: Value) -> tuple[Value, Point]:
    """Return what x is a view of, and where its elements lie there. It stops at padding, at sliding windows, and
    before the indices grow without bound."""
    point = axes_of(x.shape)
    while isinstance(op := x.op, p.View) and not (op.valid or isinstance(op, p.Windows)):
        if complexity(*point) > MAX_COMPLEXITY:
            break
        x, point = x.operands[0], at(op.source, point)
    return x, point


def varying_axes(x: Value) -> set[int]:
    """Return the axes along which x may not be merely repeated. Composing the views could take exponential time."""
    origins = [axes_in(coordinate) for coordinate in axes_of(x.shape)]
    while isinstance(x.op, p.View) and not x.op.valid:
        origins, x = [{a for axis in axes_in(index) for a in origins[axis]} for index in x.op.source], x.operands[0]
    return set[int]().union(*origins)


def repeats(x: Value, axis: int, count: int) -> bool:
    """Tell whether each `count` positions along an axis are known to repeat their first."""
    within = counter("within", count)

    def ignores(value: Value, point: Point) -> bool:
        match value.op:
            case _ if variables(within).isdisjoint(variables(*point)):
                return True
            case p.View(source, valid=()):
                return ignores(value.operands[0], at(source, point))
            case p.Concat(own) if variables(within).isdisjoint(variables(point[own])):
                return all(ignores(y, replaced(point, own, counter("part", y.shape[own]))) for y in value.operands)
            case p.Elementwise(Fn.CAST):
                return ignores(value.operands[0], point)
        return False

    point = [counter(f"axis{number}", extent) for number, extent in enumerate(x.shape)]
    return ignores(x, replaced(point, axis, counter("first", x.shape[axis] // count) * count + within))


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_dims(x, axis) for x in parts], axis)
