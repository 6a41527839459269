"""Selections that depend on the elements. Where the size of a result does too, it has room for the most that there
could be, and comes with its count."""

from itertools import pairwise

from fusewright.dtypes import BOOL, I64
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast, iota
from fusewright.graph import views as v
from fusewright.index import Index, Shape, axes_of, maximum, minimum, specialise, unflatten, volume
from fusewright.operators.elementwise import full, is_nan, where
from fusewright.operators.indexing import counting_type, positions, select, take, take_along_axis
from fusewright.operators.reductions import reduce
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import compact, count_true, scatter_along_axis
from fusewright.operators.sorting import argsort


def one_hot(indices: Value, depth: Index, axis: int = -1) -> Value:
    """Return a mask with a new axis, along which it is true where an index points, if anywhere."""
    chosen = v.expand_dims(indices, axis)
    shape = v.replaced((1,) * chosen.rank, axis := v.normalize_axis(axis, chosen.rank), depth)
    return apply(Fn.EQ, chosen, iota(shape, axes_of(shape)[axis]))


def reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """Each sequence of a batch is reversed within its own length."""
    time = positions(x, time_axis)
    length = v.reshape(lengths, v.replaced((1,) * x.rank, batch_axis, x.shape[batch_axis]))
    return take_along_axis(x, broadcast_to(where(time < length, length - 1 - time, time), x.shape), time_axis)


def nonzero(x: Value) -> tuple[Value, Value]:
    """Return the coordinates of the elements that are not 0, with a row for each axis, and their count."""
    mask, shape = v.flattened(cast(x, BOOL)), (x.rank, volume(x.shape), 1)
    row, place, _ = axes_of(shape)
    # As one expression, a coordinate is worked out only for an element that is kept. Each row adds a difference.
    steps = pairwise((0, *unflatten(place, x.shape)))
    table = iota(shape, sum((new - old) * minimum(maximum(row + 1 - a, 0), 1) for a, (old, new) in enumerate(steps)))
    return v.squeeze(compact(table, mask, 1), 2) if x.rank else full((0, 1), 0, I64), count_true(mask)


def nonzero_places(x: Value) -> tuple[Value, Value]:
    """Return the row-major places of the nonzero elements, which need less room than coordinates, and their count."""
    mask = v.flattened(cast(x, BOOL))
    return _kept_places(mask), count_true(mask)


def _kept_places(mask: Value) -> Value:
    places = iota(shape := (1, *mask.shape, 1), axes_of(shape)[1], counting_type(shape[1]))
    return v.flattened(compact(places, mask, 1))


def coordinates_of(places: Value, shape: Shape) -> Value:
    """Row-major places as coordinates, with a row for each axis."""
    rows = [apply(Fn.REM, apply(Fn.DIV, places, volume(shape[a + 1 :])), extent) for a, extent in enumerate(shape)]
    return cast(v.stack(rows), I64) if rows else full((0, *places.shape), 0, I64)


def unique(x: Value, axis: int, *, sorted: bool) -> tuple[Value, ...]:
    """Return the distinct items along an axis, where each first occurs, the number of each item of x among them, how
    often each occurs, and how many there are. All have room for every item of x."""
    order, opens = _groups(v.move_axis(x, axis, 0))
    places, leads, groups = order, opens, _numbered(opens)
    if not sorted:
        places, leads = iota(order.shape, axes_of(order.shape)[0]), scatter_along_axis(opens, order, opens, 0)
        groups = take(_numbered(leads), take(compact(order, opens, 0), groups))
    inverse = scatter_along_axis(groups, order, groups, 0)
    count = count_true(opens)
    if sorted:  # A group ends where the next one starts.
        starts = cast(_kept_places(opens), I64)
        counts = where(positions(order, 0) + 1 < count, v.pad(starts, [(-1, 1)]), order.shape[0]) - starts
    else:
        counts = scatter_along_axis(full(order.shape, 0, I64), groups, full(order.shape, 1, I64), 0, Fn.ADD)
    return compact(take(x, places, axis), leads, axis), compact(places, leads, 0), inverse, counts, count


def _numbered(opens: Value) -> Value:
    return cumulative(Fn.ADD, cast(opens, I64), 0) - 1


def _groups(items: Value) -> tuple[Value, Value]:
    """Return the order that sorts the items, and which of the sorted ones open a group of equals."""
    items = v.reshape(items, (items.shape[0], volume(items.shape[1:])))
    order = iota(items.shape[:1], axes_of(items.shape)[0])
    for column in reversed(range(specialise(items.shape[1]))):
        order = take(order, argsort(take(select(items, 1, column), order)))
    ordered = take(items, order)
    previous = v.pad(ordered, [(1, -1), (0, 0)])
    differs = apply(Fn.NE, ordered, previous) & ~(is_nan(ordered) & is_nan(previous))
    return order, reduce(Fn.MAX, differs, 1) | (positions(order, 0) < 1)
