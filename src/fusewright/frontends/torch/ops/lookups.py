"""Reading and writing at indices that are data."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from fusewright.dtypes import BOOL, I64, U8, is_float
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.ops.movement import full
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn, identity
from fusewright.graph import Operand, Value, broadcast_shapes, broadcast_to, cast, iota
from fusewright.graph import views as v
from fusewright.index import Index, axes_of, flatten
from fusewright.index.guards import is_empty
from fusewright.operators import elementwise, indexing
from fusewright.operators.elementwise import where
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import count_true, scatter_along_axis, scatter_flat

_COMBINATIONS = {
    "add": Fn.ADD, "sum": Fn.ADD, "mean": Fn.ADD, "multiply": Fn.MUL, "prod": Fn.MUL, "amax": Fn.MAX, "amin": Fn.MIN
}  # fmt: skip


def from_the_front(indices: Value, extent: Index) -> Value:
    """Only subscripts, `take`, `put` and `index_fill` count negative indices from the end. For the other operators one
    becomes an index past the end, which the kernel reports."""
    return where(indices < 0, extent, indices)


def _along_an_axis(function: Callable[..., Value]) -> Callable[..., Value]:
    """Adapt an operator of a tensor, an axis and indices, to which a tensor without axes is a vector of one."""

    @wraps(function)
    def on_vectors(x: Value, dim: int, *operands: Any, **options: Any) -> Value:
        x, *rest = (v.flattened(y) if isinstance(y, Value) and not y.rank else y for y in (x, *operands))
        return function(x, v.normalize_axis(dim, x.rank), *rest, **options)

    return on_vectors


@operator("embedding")
def embedding(table: Value, indices: Value, *_: Any) -> Value:
    return indexing.take(table, from_the_front(indices, table.shape[0]))


@operator("index_select")
@_along_an_axis
def index_select(x: Value, axis: int, indices: Value) -> Value:
    return indexing.take(x, from_the_front(indices, x.shape[axis]), axis)


@operator("gather")
@_along_an_axis
def gather(x: Value, axis: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    if is_empty(indices.shape):  # Empty indices may have any rank.
        return full(indices.shape, 0, dtype=x.dtype)
    return indexing.take_along_axis(x, from_the_front(indices, x.shape[axis]), axis)


@operator("index", "_unsafe_index")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    if any(map(_is_mask, indices)):
        raise UnsupportedError("selecting by a mask gives a size that depends on data; use torch.where")
    return indexing.subscript(x, tuple(i or slice(None) for i in indices))


def _is_mask(indices: Value | None) -> bool:
    return indices is not None and indices.dtype in (BOOL, U8)


@operator("index_put", "_unsafe_index_put")
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    (first, mask), *others = [(axis, i) for axis, i in enumerate(indices) if i]
    values = cast(values, x.dtype)
    if _is_mask(mask) and not others:
        return _put_where(x, first, cast(mask, BOOL), values, accumulate, uses_all=True)
    # Selecting from a tensor of positions tells where each value goes, by the same rules as reading.
    places = index(iota(x.shape, flatten(axes_of(x.shape), x.shape)), indices)
    return put(x, places, broadcast_to(of_rank(values, places.rank), places.shape), accumulate)


def of_rank(values: Value, rank: int) -> Value:
    """Assigned values may lack leading axes, or have further ones of extent 1."""
    return v.reshape(values, ((1,) * rank + values.shape)[values.rank :])


def _put_where(x: Value, first: int, mask: Value, values: Value, accumulate: bool, uses_all: bool) -> Value:
    """x[..., mask, ...] = values, where the mask starts at axis `first`, and stands for one axis of the values."""
    values = of_rank(values, x.rank - mask.rank + 1)
    if values.shape[first] == 1 and uses_all:
        spread = v.reshape(values, (*values.shape[:first], *(1,) * mask.rank, *values.shape[first + 1 :]))
    elif is_empty(values.shape):
        return x
    else:
        numbers = cumulative(Fn.ADD, cast(v.flattened(mask), I64), 0, exclusive=True)
        places, count = where(mask, v.reshape(numbers, mask.shape), 0), values.shape[first]
        if uses_all:  # Values that are left over are reported as an index out of range, as missing ones are.
            places = where(count_true(mask) < count, count, places)
        spread = indexing.take(values, places, first)
    mask = v.reshape(mask, mask.shape + (1,) * (x.rank - first - mask.rank))
    return where(mask, x + spread if accumulate else spread, x)


@operator("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    return _put_where(
        broadcast_to(x, shape), 0, broadcast_to(mask, shape), v.flattened(source), accumulate=False, uses_all=False
    )


@operator("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    return scatter_flat(x, indices, source, Fn.ADD if accumulate else None)


@operator("scatter")
@_along_an_axis
def scatter(x: Value, axis: int, indices: Value, source: Operand, *, reduce: str | None = None) -> Value:
    if is_empty(indices.shape):
        return x
    updates = source if isinstance(source, Value) else full(indices.shape, source, dtype=x.dtype)
    for own, extent in enumerate(indices.shape):
        updates = v.section(updates, own, 0, extent)
    places = from_the_front(indices, x.shape[axis])
    return scatter_along_axis(x, places, updates, axis, _COMBINATIONS[reduce] if reduce else None)


operator("scatter_add")(lambda *arguments: scatter(*arguments, reduce="add"))


@operator("scatter_reduce")
@_along_an_axis
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, how: str, *, include_self: bool = True) -> Value:
    start = x if include_self else scatter(x, dim, indices, identity(_COMBINATIONS[how], x.dtype))
    result = scatter(start, dim, indices, source, reduce=how)
    if how != "mean":
        return result
    counts = scatter(full(x.shape, include_self, dtype=I64), dim, indices, 1, reduce="add")
    return (elementwise.divide if is_float(x.dtype) else elementwise.floor_divide)(result, elementwise.clip(counts, 1))


def _spread(indices: Value, axis: int, like: Value) -> Value:
    """Return a vector of indices along an axis, repeated along the others."""
    return broadcast_to(v.reshape(indices, v.replaced((1,) * like.rank, axis, indices.shape[0])), like.shape)


@operator("index_copy")
@_along_an_axis
def index_copy(x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter(x, axis, _spread(indices, axis, source), source)


@operator("index_add")
@_along_an_axis
def index_add(x: Value, axis: int, indices: Value, source: Value, *, alpha: float = 1) -> Value:
    scaled = source if alpha == 1 else source * full((), alpha, dtype=x.dtype)
    return scatter(x, axis, _spread(indices, axis, source), scaled, reduce="add")


@operator("index_reduce")
@_along_an_axis
def index_reduce(x: Value, axis: int, indices: Value, source: Value, how: str, *, include_self: bool = True) -> Value:
    return scatter_reduce(x, axis, _spread(indices, axis, source), source, how, include_self=include_self)


@operator("index_fill")
@_along_an_axis
def index_fill(x: Value, axis: int, indices: Value, fill: Operand) -> Value:
    none, some = full((x.shape[axis],), False, dtype=BOOL), full(indices.shape, True, dtype=BOOL)
    chosen = _spread(scatter_along_axis(none, indices, some, 0), axis, x)
    return where(chosen, cast(full((1,), fill, dtype=x.dtype), x.dtype), x)
