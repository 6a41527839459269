"""Making new arrays, and joining, repeating and padding others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.errors import ModelError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.numpy_api.dispatch import implements, only, promoted, tensor
from fusewright.frontends.sketch.numpy_api.views import at_least, diagonal
from fusewright.frontends.sketch.sizes import Size
from fusewright.frontends.sketch.storage import Order


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return ops.broadcast_to(tensor(fill_value, dtype), shape).copy()


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    result = full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    result.order, result.is_scalar = Order.CONTIGUOUS if a.order else Order.UNKNOWN, False
    return result


implements(np.zeros_like, np.empty_like)(lambda a, dtype=None, *, shape=None: full_like(a, 0, dtype, shape=shape))
implements(np.ones_like)(lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape))
# These come here when they are given a sketch value as `like`.
implements(np.zeros, np.empty)(lambda shape, dtype=None: full(shape, 0.0, dtype))
implements(np.asarray)(lambda a, dtype=None: tensor(a, dtype))
implements(np.array)(lambda object, dtype=None: tensor(object, dtype).copy("K"))


def _together(arrays: Any, dtype: Any = None) -> list[Any]:
    return promoted(*(tensor(x, dtype) for x in arrays))


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    return ops.concat(_together(arrays, dtype), axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return ops.stack(_together(arrays, dtype), axis)


def _stacking(rank: int, axis: int) -> Callable[..., Any]:
    def join(tup: Any, *, dtype: Any = None) -> Any:
        parts = [at_least(rank, x) for x in tup]
        return concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype)

    return join


implements(np.hstack)(_stacking(1, 1))
implements(np.vstack)(_stacking(2, 0))
implements(np.dstack)(_stacking(3, 2))


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else ops.reshape(x, (-1, 1)) for x in map(tensor, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    rank = max(depth(arrays), *map(np.ndim, leaves(arrays)))

    def join(x: Any) -> Any:
        if isinstance(x, list):
            return concatenate(list(map(join, x)), -depth(x))
        return ops.expand_dims(tensor(x), range(rank - np.ndim(x)))

    return join(arrays)


implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))
implements(np.tile)(lambda A, reps: ops.tile(A, reps))
implements(np.tril)(lambda m, k=0: ops.tril(m if m.ndim > 1 else ops.broadcast_to(m, m.shape * 2), k))
implements(np.triu)(lambda m, k=0: ops.triu(m if m.ndim > 1 else ops.broadcast_to(m, m.shape * 2), k))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return ops.roll(a, shift, axis)


@implements(np.repeat, np.ndarray.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if isinstance(repeats, int | np.integer | Size):
        return ops.repeat(a, repeats, axis)
    return ops.take(a, np.arange(a.size if axis is None else a.shape[axis]).repeat(np.asarray(repeats)), axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    return ops.meshgrid(*(ops.reshape(tensor(x), -1) for x in xi), indexing=indexing)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ModelError(f"it takes a vector or a matrix, not {v}")
    if v.ndim == 2:
        return diagonal(v, k)
    columns = ops.pad(v, (max(k, 0), max(-k, 0)))
    return ops.where(ops.eye(columns.shape[0], k=k, dtype="bool"), columns, False)


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    only("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    if mode != "constant" or type(constant_values) is int:
        return ops.pad(array, pad_width, constant_values, mode=mode)
    if isinstance(constant_values, float) and array.dtype in (np.float32, np.float64):
        return ops.pad(array, pad_width, float(array.dtype.type(constant_values)))
    widths = np.broadcast_to(np.array(pad_width, object), (array.ndim, 2))
    fills = ops.broadcast_to(tensor(constant_values, array.dtype), (array.ndim, 2))
    for axis, sides in enumerate(widths):
        shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in sides]
        array = ops.concat([full(shapes[0], fills[axis, 0]), array, full(shapes[1], fills[axis, 1])], axis)
    return array
