"""Operators that scan, scatter, sort or select. Those whose result's size depends on data compute as much as there
could be, and a last stage cuts that to the count they found."""

from collections.abc import Sequence

from fusewright.dtypes import BOOL, I64, is_float
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.expansion import Stages, expansion, first
from fusewright.frontends.onnx.registry import Like, Size, choose, moot, operator
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.functions import Fn
from fusewright.graph import Value, broadcast_to, cast
from fusewright.graph import views as v
from fusewright.index import specialise, volume
from fusewright.operators import selection, sorting
from fusewright.operators.elementwise import floor_divide, full, modulo, where
from fusewright.operators.indexing import positions, select
from fusewright.operators.reductions import widened
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import compact, count_true, scatter_along_axis, scatter_nd

_REDUCTIONS = {"none": None, "add": Fn.ADD, "mul": Fn.MUL, "max": Fn.MAX, "min": Fn.MIN, "mean": Fn.ADD}


@operator("CumSum", "CumProd")
def running(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False, node: OnnxNode) -> Value:
    return cumulative(Fn.ADD if node.op == "CumSum" else Fn.MUL, x, axis, exclusive=exclusive, reverse=reverse)


@operator("Scatter", "ScatterElements", "ScatterND")
def scatter(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none", node: OnnxNode
) -> Value:
    def into(data: Value, parts: Value) -> Value:
        fn = choose("reduction", reduction, _REDUCTIONS)
        if node.op == "ScatterND":
            return scatter_nd(data, indices, parts, fn)
        return scatter_along_axis(data, indices, parts, axis, fn)

    if reduction != "mean":
        return into(x, updates)
    counts = into(full(x.shape, 1, I64), full(updates.shape, 1, I64))
    if is_float(x.dtype):
        return cast(into(widened(x), updates) / counts, x.dtype)
    wide = x if x.dtype.itemsize == 8 else cast(x, I64)
    return cast(floor_divide(into(wide, updates), cast(counts, wide.dtype)), x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = v.normalize_axis(axis, cache.rank)
    places = cast(positions(update, axis), I64)
    if starts:
        places += v.reshape(starts, (update.shape[0],) + (1,) * (update.rank - 1))
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = modulo(places, cache.shape[axis])
    return scatter_along_axis(cache, broadcast_to(places, update.shape), update, axis)


@operator("OneHot")
def one_hot(indices: Value, depth: Size, values: Value, *, axis: int = -1) -> Value:
    chosen = cast(indices, I64)
    hot = selection.one_hot(where(chosen < 0, chosen + depth, chosen), depth, axis)
    return where(hot, select(values, 0, 1), select(values, 0, 0))


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return selection.reverse_sequence(x, lengths, batch_axis, time_axis)


@operator("TopK")
@moot(sorted="without it any order will do, the sorted one included")
def top_k(x: Value, k: Size, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    return sorting.top_k(x, k, axis, largest=largest)


@expansion("NonZero")
def non_zero(stages: Stages) -> Sequence[str]:
    """Coordinates are worked out after the cut, for only the elements that count, unless nothing else needs a cut."""
    (x,) = stages.inputs(1)
    if stages.is_last:
        return stages.add(first, *stages.add(selection.nonzero, x, results=2), along=1)
    return stages.add(_coordinates, *stages.add(first, *stages.add(selection.nonzero_places, x, results=2)), x)


def _coordinates(places: Value, x: Like) -> Value:
    return selection.coordinates_of(places, x.shape)


@expansion("Compress")
def compress(stages: Stages) -> Sequence[str]:
    x, condition = stages.inputs(2)
    (count,), along = stages.add(_count, x, condition), stages.attribute("axis", 0)
    return stages.add(first, *stages.add(_compressed, x, condition), count, along=along)


def _mask(x: Value, condition: Value, axis: int | None) -> Value:
    """Make the condition as long as the axis."""
    length = volume(x.shape) if axis is None else x.shape[axis]
    return v.pad(v.flattened(cast(condition, BOOL)), [(0, length - volume(condition.shape))], False)


def _count(x: Like, condition: Value, *, axis: int | None = None) -> Value:
    """This is a stage of its own, since a constant condition then needs no cut."""
    return count_true(_mask(x, condition, axis))


def _compressed(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return compact(v.flattened(x) if axis is None else x, _mask(x, condition, axis), axis or 0)


@expansion("Unique")
def unique(stages: Stages) -> Sequence[str]:
    items, firsts, inverse, counts, count = stages.add(_unique, *stages.inputs(1), results=5)
    (items,) = stages.add(first, items, count, along=stages.attribute("axis", 0))
    return items, *stages.add(first, firsts, count), inverse, *stages.add(first, counts, count)


def _unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> tuple[Value, ...]:
    x, axis = (v.flattened(x), 0) if axis is None else (x, v.normalize_axis(axis, x.rank))
    item = specialise(volume(v.replaced(x.shape, axis, 1)))
    limits.check_limit("the size of the items that it compares", item, limits.PARTS)
    return selection.unique(x, axis, sorted=sorted)
