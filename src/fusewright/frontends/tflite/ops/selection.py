"""Operators that gather, scatter, sort, count or draw."""

from fusewright.dtypes import F32, I64, is_float, limits
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.shapes import checked_shape
from fusewright.frontends.onnx.registry import Ints, Known, Like, Size, Sizes, moot
from fusewright.frontends.tflite.idioms import INDEX, SET_ITEM
from fusewright.frontends.tflite.ops.movement import zero_of
from fusewright.frontends.tflite.quantization import Encoded, signed
from fusewright.frontends.tflite.registry import IDIOMS, builtin
from fusewright.frontends.tflite.structure import TfliteOperation
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, broadcast_to, cast, constant, loops
from fusewright.graph import views as v
from fusewright.graph.primitives import Concat, Elementwise, Iota
from fusewright.index import Index, bounds, volume
from fusewright.operators import indexing, random, ranges, selection, sorting
from fusewright.operators.elementwise import full, where
from fusewright.operators.quantization import dequantize
from fusewright.operators.scatter import scatter_nd


def _forward(indices: Value) -> Value:
    """TFLite does not count from the end. A negative index becomes one that is too large, and so an error."""
    return where(indices < 0, limits(indices.dtype)[1], indices)


def _row_of_iteration(x: Value, indices: Value, axis: int) -> Value | None:
    """Return what an index picks, if it is a loop's counter that stays within the axis, and so needs no check."""
    while indices.op == Elementwise(Fn.CAST) and indices.dtype.itemsize >= 4 and not is_float(indices.dtype):
        (indices,) = indices.operands
    if indices.rank or not isinstance(indices.op, Iota):
        return None
    least, greatest = bounds(iteration := indices.op.expression)
    return loops.row(v.move_axis(x, axis, 0), iteration) if least >= 0 and greatest < bounds(x.shape[axis])[0] else None


def _element(vector: Value, position: int) -> Value:
    """Where the vector was packed from scalars, it is the very scalar."""
    if isinstance(vector.op, Concat) and all(x.shape == (1,) for x in vector.operands):
        vector, position = vector.operands[position], 0
    return v.reshape(vector, ()) if vector.shape == (1,) else indexing.select(vector, 0, position)


@builtin(INDEX, table=IDIOMS, takes_complex=True)
@moot(begin_mask="an axis that is not picked from is whole", end_mask="likewise")
def index(x: Value, begin: Value, end: Like, strides: Ints, *, shrink_axis_mask: int = 0) -> Value:
    if not len(strides) == volume(begin.shape) == volume(end.shape):
        raise ModelError(f"its ends {begin} and {end} do not fit its {len(strides)} strides")
    for axis, step in reversed(list(enumerate(strides))):
        if shrink_axis_mask >> axis & 1:
            x = _row_of_iteration(x, place := _element(begin, axis), axis) or indexing.take(x, place, axis)
        else:
            x = indexing.slice_axis(x, axis, None, None, step)
    return x


@builtin(SET_ITEM, table=IDIOMS, takes_complex=True)
def set_item(items: Value, place: Value, item: Value) -> Value:
    return scatter_nd(items, v.reshape(_forward(place), (1, 1)), item)


@builtin(takes_complex=True)
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    along = v.normalize_axis(axis, x.rank)
    if not batch_dims and (row := _row_of_iteration(x, indices, along)):
        return row
    return indexing.take(x, _forward(indices), along, batch_dims + indices.rank if batch_dims < 0 else batch_dims)


@builtin(takes_complex=True)
def gather_nd(x: Value, indices: Value) -> Value:
    return indexing.gather_nd(x, _forward(indices))


@builtin()
def embedding_lookup(indices: Value, table: Encoded, *, operation: TfliteOperation) -> Value:
    if not table.encoding or not is_float(operation.outputs[0].dtype):
        return gather(table.stored, indices)
    encoding = table.encoding
    by_row = encoding.block or not encoding.axis  # Only the rows that are wanted are dequantized.
    scale, zero_point = (
        gather(constant(x), indices) if by_row and x.size > 1 else constant(x)
        for x in (encoding.scale, encoding.zero_point)
    )
    rows = gather(signed(table).stored, indices)
    return dequantize(rows, scale, zero_point, axis=encoding.axis, block=encoding.block)


@builtin("SCATTER_ND")
def scatter(indices: Value, updates: Value, shape: Sizes, *, operation: TfliteOperation) -> Value:
    zero = full((), zero_of(operation), updates.dtype)
    return scatter_nd(broadcast_to(zero, checked_shape(shape)), _forward(indices), updates - zero, Fn.ADD)


@builtin()
@moot(validate_indices="indices are always checked")
def sparse_to_dense(indices: Value, shape: Sizes, values: Value, default: Value) -> Value:
    rows = indices if indices.rank == 2 else v.reshape(indices, (volume(indices.shape), 1))
    blank = broadcast_to(v.reshape(default, ()), checked_shape(shape))
    return scatter_nd(blank, _forward(rows), broadcast_to(values, rows.shape[:1]))


def _segments(fn: Fn, x: Value, ids: Value, count: Index) -> Value:
    """Negative ids belong to no segment, so they go to a spare one at the front."""
    start = limits(x.dtype)[fn is Fn.MIN] if fn in (Fn.MAX, Fn.MIN) else identity(fn, x.dtype)
    blank = full(checked_shape((count + 1, *x.shape[ids.rank :])), start, x.dtype)
    return v.section(scatter_nd(blank, v.expand_dims(apply(Fn.MAX, ids, -1) + 1, -1), x, fn), 0, 1, count)


@builtin("UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_PROD", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN")
def unsorted_segments(x: Value, ids: Value, count: Size, *, operation: TfliteOperation) -> Value:
    fn = {"SUM": Fn.ADD, "PROD": Fn.MUL, "MAX": Fn.MAX, "MIN": Fn.MIN}[operation.op.rpartition("_")[2]]
    return _segments(fn, x, ids, count)


@builtin(counted=True)
def segment_sum(x: Value, ids: Value) -> tuple[Value, Value]:
    """The ids ascend from 0 without gaps, so there are no more segments than rows."""
    count = indexing.select(v.pad(ids, [(1, 0)], -1), 0, -1) + 1
    return _segments(Fn.ADD, x, ids, x.shape[0]), cast(count, I64)


@builtin()
def topk_v2(x: Value, k: Size) -> tuple[Value, Value]:
    return sorting.top_k(x, k)


@builtin()
def one_hot(indices: Value, depth: Size, on: Value, off: Value, *, axis: int = 0) -> Value:
    return where(selection.one_hot(indices, checked_shape([depth])[0], axis), v.reshape(on, ()), v.reshape(off, ()))


@builtin("WHERE", counted=True)
def nonzero(x: Value) -> tuple[Value, Value]:
    coordinates, count = selection.nonzero(x)
    return v.move_axis(coordinates, 0, 1), count


@builtin(counted=True)
@moot(idx_out_type="the result states its type")
def unique(x: Value) -> tuple[Value, Value, Value]:
    items, _, inverse, _, count = selection.unique(x, 0, sorted=False)
    return items, inverse, count


@builtin("RANGE")
def arange(start: Known, limit: Known, delta: Known) -> Value:
    return ranges.arange(start, limit, delta, F32, F32)


@builtin(draws=True)
def random_uniform(stream: Value, shape: Sizes) -> Value:
    return random.uniform(checked_shape(shape), stream)


@builtin(draws=True)
def random_standard_normal(stream: Value, shape: Sizes) -> Value:
    return random.normal(checked_shape(shape), stream)


@builtin(draws=True)
def multinomial(stream: Value, logits: Value, count: Size) -> Value:
    return random.categorical(logits, checked_shape([count])[0], stream)
