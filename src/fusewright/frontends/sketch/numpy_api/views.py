"""The functions whose results share memory with their arguments in NumPy, and those that copy on purpose."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from fusewright.dtypes import as_dtype
from fusewright.errors import ModelError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.numpy_api.dispatch import implements, only, tensor
from fusewright.frontends.sketch.numpy_api.indexing import ALL
from fusewright.frontends.sketch.ops.elementwise import reinterpret
from fusewright.frontends.sketch.ops.layers import einsum
from fusewright.frontends.sketch.ops.shapes import sliding_windows
from fusewright.frontends.sketch.storage import Lens, Order
from fusewright.frontends.sketch.tensor import NUMPY, Tensor
from fusewright.graph.views import normalize_axes, normalize_axis

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.real, np.ndarray.conj)(lambda val: val)


@implements(np.ndarray.copy)
def copy(a: Any, order: str = "C") -> Any:
    row_major = order == "C" or (order != "F" and a.order)
    return Tensor(a.term, Order.CONTIGUOUS if row_major else Order.UNKNOWN, a.is_scalar)


implements(np.copy)(lambda a, order="K": copy(a[...], order))


@implements(np.astype, np.ndarray.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    result = tensor(x, dtype)
    return result.copy("K") if copy and result is x else result


@implements(np.ndarray.view)
def view(a: Any, dtype: Any = None) -> Any:
    if dtype is None or as_dtype(dtype) == a.dtype:
        return a[...]
    return a.through(Lens(lambda x: reinterpret(x, dtype), lambda x, part: reinterpret(part, x.dtype)), a.order)


def _reshaped(a: Tensor, reshape: Callable[[Any], Any]) -> Tensor:
    return a.through(Lens(reshape, lambda whole, part: ops.reshape(part, whole.shape)), a.order)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    only("order", order, "C", "F")
    result = ops.reshape(a, shape)
    if order == "F":
        return reshape(a.T, result.shape[::-1], copy=copy).T
    if copy:
        return result.copy()
    if a.order is Order.CONTIGUOUS or [n for n in a.shape if n != 1] == [n for n in result.shape if n != 1]:
        return _reshaped(a, lambda x: ops.reshape(x, result.shape))
    return a.view_or_copy(result)


@implements(np.ndarray.reshape)
def _reshape_method(a: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel, np.ndarray.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    only("order", order, "C", "F")
    a = a.T if order == "F" else a
    return reshape(a, -1) if a.order is Order.CONTIGUOUS else a.view_or_copy(ops.reshape(a, -1))


implements(np.ndarray.flatten)(lambda a, order="C": ravel(a, order).copy())


class Flat:
    """`x.flat`. What is read from it is a copy, but what is assigned reaches x, however that lies in memory."""

    def __init__(self, x: Tensor) -> None:
        self._elements = _reshaped(x, lambda whole: ops.reshape(whole, -1))

    def __getitem__(self, key: Any) -> Any:
        return self._elements.copy()[key]

    def __setitem__(self, key: Any, update: Any) -> None:
        self._elements[key] = update

    def __iter__(self) -> Iterator[Any]:
        return iter(self._elements)


NUMPY[np.flatiter] = Flat


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    return _reshaped(a, lambda x: ops.expand_dims(x, axis))


@implements(np.squeeze, np.ndarray.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    if axis is None and isinstance(a.size, str):
        raise ModelError(f"which axes of {a} have one element is not known until the model runs; give `axis`")
    axes = [n for n, size in enumerate(a.shape) if size == 1] if axis is None else axis
    return _reshaped(a, lambda x: ops.squeeze(x, axes))


def at_least(rank: int, x: Any) -> Any:
    x = tensor(x)
    added = {(1, 3): (0, 2), (2, 3): (2,)}.get((x.ndim, rank), range(rank - x.ndim))
    return expand_dims(x, added) if added else x


def _each_at_least(rank: int) -> Callable[..., Any]:
    return lambda *arys: at_least(rank, *arys) if len(arys) == 1 else tuple(at_least(rank, x) for x in arys)


for _rank, _function in enumerate([np.atleast_1d, np.atleast_2d, np.atleast_3d], 1):
    implements(_function)(_each_at_least(_rank))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    order = normalize_axes(list(range(a.ndim)[::-1] if axes is None else map(int, np.ravel(axes))), a.ndim)
    back = np.argsort(order)
    return a.through(Lens(lambda x: ops.permute_dims(x, order), lambda _, part: ops.permute_dims(part, back)))


implements(np.ndarray.transpose)(lambda a, *axes: transpose(a, axes[0] if len(axes) == 1 else axes or None))


@implements(np.swapaxes, np.ndarray.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    lens = Lens(lambda x: ops.moveaxis(x, source, destination), lambda _, x: ops.moveaxis(x, destination, source))
    return a.through(lens)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = normalize_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if n in axes else ALL for n in range(m.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rotate(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    m = m[...]
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    return array.through(Lens(lambda x: ops.broadcast_to(x, shape)))


implements(np.imag)(lambda val: broadcast_to(ops.zeros((), val.dtype), val.shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> Any:
    shape = ops.broadcast_arrays(*args)[0].shape
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in map(tensor, args))


@implements(np.diagonal, np.ndarray.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    rest = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    length = rest.shape[-1] if rest.shape[-1] == rest.shape[-2] else min(rest.shape[-2:])
    return rest[..., :length, :length].through(Lens(lambda x: einsum("...ii->...i", x)))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    lengths = window_shape if isinstance(window_shape, tuple | list) else [window_shape]
    axes = [normalize_axis(int(a), x.ndim) for a in np.ravel(range(x.ndim) if axis is None else axis)]
    if len(axes) != len(lengths):
        raise ModelError(f"a window of {list(lengths)} needs as many axes, not {axes}")

    def windows(whole: Any) -> Any:
        for along, length in zip(axes, lengths):
            whole = sliding_windows(whole, along, length)
        return whole

    return x.through(Lens(windows))


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    axis, cuts = normalize_axis(axis, ary.ndim), indices_or_sections
    if isinstance(cuts, Integral):
        length, count = ary.shape[axis], int(cuts)
        if count < 1:
            raise ModelError(f"cannot split {ary} into {count} parts")
        cuts = accumulate((length + count - 1 - n) // count for n in range(count - 1))
    return [ary[(*[ALL] * axis, slice(*ends))] for ends in pairwise([0, *cuts, None])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    parts, length = array_split(ary, indices_or_sections, axis), ary.shape[axis]
    if isinstance(indices_or_sections, Integral) and isinstance(length, int) and length % len(parts):
        raise ModelError(f"axis {axis} of {ary} does not divide into {len(parts)} equal parts; use np.array_split")
    return parts


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
implements(np.unstack)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))
