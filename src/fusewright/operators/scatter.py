"""Writing at computed places, and keeping what a mask picks."""

from collections.abc import Sequence

from fusewright.dtypes import BOOL, I64
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Value, broadcast_to, cast
from fusewright.graph.primitives import Compact, Scatter
from fusewright.graph.views import flattened, normalize_axis, replaced, reshape
from fusewright.index import Shape, at_most, equal, specialise, volume
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import counting_type, positions, select
from fusewright.operators.reductions import reduce
from fusewright.operators.scans import around_axis


def _same(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def scatter_along_axis(x: Value, indices: Value, updates: Value, axis: int, fn: Fn | None = None) -> Value:
    """Invert `take_along_axis`: return a copy of x with each update combined by `fn` into the place it names."""
    axis = normalize_axis(axis, x.rank)
    fits = indices.rank == x.rank and all(map(at_most, replaced(indices.shape, axis, 0), x.shape))
    if not fits or not _same(indices.shape, updates.shape) or indices.dtype.kind not in "iu":
        raise ModelError(f"indices {indices} and updates {updates} do not fit {x} along axis {axis}")
    if not _same(replaced(indices.shape, axis, 0), replaced(x.shape, axis, 0)):
        coordinates = [indices if a == axis else positions(indices, a) for a in range(x.rank)]
        return _scatter_at(x, coordinates, updates, fn)
    if x.dtype == BOOL and fn is not None:
        fn = Fn.OR if fn in (Fn.ADD, Fn.MAX) else Fn.AND
    data, *others = (around_axis(operand, axis) for operand in (x, indices, cast(updates, x.dtype)))
    return reshape(Value(Scatter(fn), (data, *others), data.shape, x.dtype), x.shape)


def scatter_flat(x: Value, places: Value, updates: Value, fn: Fn | None = None) -> Value:
    """Scatter to places that count all the elements of x in row-major order."""
    return reshape(scatter_along_axis(flattened(x), flattened(places), flattened(updates), 0, fn), x.shape)


def scatter_nd(x: Value, indices: Value, updates: Value, fn: Fn | None = None) -> Value:
    """Invert `gather_nd`. The last axis of `indices` holds coordinates for the leading axes of x."""
    depth = specialise(indices.shape[-1]) if indices.rank and indices.dtype.kind in "iu" else None
    if depth is None or depth > x.rank or not _same(updates.shape, indices.shape[:-1] + x.shape[depth:]):
        raise ModelError(f"indices {indices} and updates {updates} do not fit {x}")
    return _scatter_at(x, [select(indices, indices.rank - 1, k) for k in range(depth)], updates, fn)


def _scatter_at(x: Value, coordinates: Sequence[Value], updates: Value, fn: Fn | None) -> Value:
    """The indexed axes become one. A coordinate that is out of range gives a place that is too, and is reported."""
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    listed = updates.shape[: updates.rank - len(rest)]
    place, inside = full(listed, 0, I64), full((), True, BOOL)
    for coordinate, extent in zip(coordinates, indexed):
        forward = where(coordinate < 0, cast(coordinate, I64) + extent, cast(coordinate, I64))
        place, inside = place * extent + forward, inside & (forward >= 0) & (forward < extent)
    rows = reshape(updates, (volume(listed), volume(rest)))
    places = broadcast_to(reshape(where(inside, place, volume(indexed)), (volume(listed), 1)), rows.shape)
    return reshape(scatter_along_axis(reshape(x, (volume(indexed), volume(rest))), places, rows, 0, fn), x.shape)


def compact(x: Value, mask: Value, axis: int) -> Value:
    """Move the elements that a mask picks along one axis to the front of x. What follows them is arbitrary."""
    values = around_axis(x, normalize_axis(axis, x.rank))
    return reshape(Value(Compact(), (mask, values), values.shape, x.dtype), x.shape)


def count_true(mask: Value) -> Value:
    return cast(reduce(Fn.ADD, cast(mask, counting_type(volume(mask.shape)))), I64)
