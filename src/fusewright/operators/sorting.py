"""Sorting any type along any axis, by way of rows of integer keys."""

from fusewright.dtypes import F32, F64, I32, I64, U32, U64, DType, is_float, limits
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Value, bitcast, cast, iota
from fusewright.graph.primitives import Sort
from fusewright.graph.views import move_axis, normalize_axis, reshape
from fusewright.index import Index, at_most, volume
from fusewright.operators.elementwise import is_nan, where
from fusewright.operators.indexing import arg_reduce, take_along_axis


def argsort(x: Value, axis: int = -1, *, descending: bool = False, count: Index | None = None) -> Value:
    """Return the places of the elements in order, or of the first `count`. The sort is stable, and NaN is greatest."""
    moved = move_axis(x, axis, -1)
    length = moved.shape[-1]
    count = length if count is None else count
    keys = ordered_integers(reshape(moved, (volume(moved.shape[:-1]), length)))
    shape = (keys.shape[0], count)
    order = iota(shape, 0, I32) if length == 0 else Value(Sort(), (~keys if descending else keys,), shape, I32)
    return move_axis(reshape(cast(order, I64), (*moved.shape[:-1], count)), -1, axis)


def ranking(x: Value, wanted: Value) -> Value:
    """Rank the wanted floats along the last axis from the greatest down, in int32 places as a sparse `Sort` does."""
    keys = where(wanted, ~ordered_integers(cast(x, F32)), limits(I32)[1])
    rows = reshape(keys, (volume(x.shape[:-1]), x.shape[-1]))
    return reshape(Value(Sort(sparse=True), (rows,), rows.shape, I32), x.shape)


def ordered_integers(x: Value) -> Value:
    """Return int32 or int64 numbers that compare as the elements do."""
    dtype: DType = I64 if x.dtype.itemsize == 8 else I32
    least, greatest = limits(dtype)
    if not is_float(x.dtype):
        return cast(x, dtype) + least if x.dtype in (U32, U64) else cast(x, dtype)
    bits = bitcast(cast(x, F64 if dtype == I64 else F32), dtype)
    return where(is_nan(x), greatest, where(bits < 0, -(bits & greatest), bits))


def top_k(x: Value, k: Index, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """Return the k greatest or least elements in order, and their int64 places."""
    if not (at_most(0, k) and at_most(k, x.shape[normalize_axis(axis, x.rank)])):
        raise ModelError(f"cannot take {k} elements from axis {axis} of {x}")
    if k == 1 and largest:
        places = arg_reduce(Fn.MAX, x, axis, keepdims=True)
    else:
        places = argsort(x, axis, descending=largest, count=k)
    return take_along_axis(x, places, axis), places
