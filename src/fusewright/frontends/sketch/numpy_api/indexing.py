"""Reading and writing through subscripts and masks."""

import math
from typing import Any, NoReturn

import numpy as np

from fusewright.dtypes import BOOL
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.numpy_api.dispatch import implements, is_number, only, promoted, tensor, writable
from fusewright.frontends.sketch.ops.shapes import assign, extreme_of_no_elements, subscript
from fusewright.frontends.sketch.sizes import Size
from fusewright.frontends.sketch.storage import Lens, Order
from fusewright.frontends.sketch.tensor import NUMPY, Tensor
from fusewright.graph import digest
from fusewright.graph.views import normalize_axis
from fusewright.index import Shape, equal

ALL = slice(None)


def _normalized(key: Any) -> list[Any]:
    """Lists and arrays become values."""
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, bool | np.bool_ | np.ndarray) and np.ndim(item) == 0 and np.result_type(item) == BOOL:
            raise ModelError("cannot index with a boolean; use fw.where")
        if isinstance(item, slice) and any(isinstance(end, Tensor) for end in leaves(item)):
            raise UnsupportedError("the ends of a slice cannot depend on the data; write fw.crop(x, start, size)")
        if isinstance(item, np.integer):
            item = int(item)
        elif isinstance(item, list | tuple | range | np.ndarray):
            item = tensor(item, np.int64 if isinstance(item, list) and not item else None)
        items.append(item)
    return items


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == BOOL


def _have_sizes(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))


def _spelled_out(x: Tensor, items: list[Any]) -> list[tuple[Any, int]]:
    """Return each item and the first axis that it applies to."""
    widths = [0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items]
    widths = [x.ndim - sum(widths) if item is ... else width for item, width in zip(items, widths)]
    placed = [(item, sum(widths[:n])) for n, item in enumerate(items)]
    for item, axis in placed:
        if _is_mask(item) and not _have_sizes(item.value.shape, x.value.shape[axis : axis + item.ndim]):
            raise ModelError(f"the mask {item} does not match {x} from axis {axis} on")
    return placed


def items_of(x: Tensor, key: Any) -> list[Any]:
    """Return the items of a subscript. A constant mask stands for the places where it holds."""
    given, items = key if isinstance(key, tuple) else (key,), list[Any]()
    for original, (item, _) in zip(given, _spelled_out(x, _normalized(key))):
        is_constant = _is_mask(item) and not any(isinstance(part, Tensor) for part in leaves(original))
        items += map(tensor, np.nonzero(original)) if is_constant else [item]
    return items


def get_item(x: Tensor, key: Any) -> Any:
    items = items_of(x, key)
    if any(map(_is_mask, items)):
        region, mask, inner = _masked(x, items)
        return Selection(region.copy(), mask.copy(), inner)
    if any(isinstance(item, Tensor) for item in items):
        picked = subscript(x, items)
        picked.order = picked.order if len(items) == 1 else Order.UNKNOWN  # NumPy may transpose a result into place.
        return picked
    if len(items) == x.ndim and all(isinstance(item, int | Size) for item in items):
        return subscript(x, items)
    lens = Lens(lambda whole: subscript(whole, items), lambda whole, part: assign(whole, items, part), items)
    first, *rest = [item for item in items if item is not None] or [ALL]
    has_gaps = getattr(first, "step", None) not in (None, 1) or any(item not in (ALL, ...) for item in rest)
    return x.through(lens, min(x.order, Order.ROW_MAJOR) if has_gaps else x.order)


def set_item(x: Tensor, key: Any, update: Any) -> None:
    items = items_of(x, key)
    if any(map(_is_mask, items)):
        region, mask, inner = _masked(x, items)
        region.overwrite(ops.where(mask, tensor(Selection(region, mask, inner).aligned(update), x.dtype), region))
        return
    is_view = isinstance(update, Tensor) and not any(isinstance(item, Tensor) for item in items)
    if not (is_view and update.is_item(x, items)):  # `x[key] += y` has written through that view already.
        x.overwrite(assign(x, items, tensor(update, x.dtype)))


NUMPY[np.ndarray.__getitem__], NUMPY[np.ndarray.__setitem__] = get_item, set_item


def _masked(x: Tensor, items: list[Any]) -> tuple[Any, Any, int]:
    """Return the view that a subscript gives without its mask, the mask for it, and how many axes follow the mask's."""
    (place, *others) = (n for n, item in enumerate(items) if isinstance(item, Tensor))
    if others or not items[place].ndim:
        raise UnsupportedError("a mask that depends on the data goes only with integers and slices; use np.where")
    mask, axis = _spelled_out(x, items)[place]
    after = items[place + 1 :]
    dropped, added = sum(isinstance(item, int | Size) for item in after), sum(item is None for item in after)
    inner = x.ndim - axis - mask.ndim - dropped + added
    return x[(*items[:place], *[ALL] * mask.ndim, *after)], mask[(..., *[None] * inner)], inner


class Selection(np.lib.mixins.NDArrayOperatorsMixin):
    """`x[mask]`, whose size depends on the data. It keeps all of x beside the mask, which is enough for arithmetic,
    for reductions, and for assigning it under the same mask."""

    def __init__(self, values: Any, mask: Any, inner: int) -> None:
        self.values, self.mask, self.inner = values, mask, inner

    def aligned(self, other: Any) -> Any:
        """Return an operand as it goes with all of the values."""
        if isinstance(other, Selection):
            if digest(other.mask.value) == digest(self.mask.value) and other.values.ndim == self.values.ndim:
                return other.values
        elif is_number(other) or tensor(other).ndim <= self.inner:
            return other
        self.refuse()

    @property
    def size(self) -> Any:
        return ops.count_nonzero(ops.broadcast_to(self.mask, self.values.shape))

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "the size of what a mask selects depends on the data, so x[mask] can only be reduced, or assigned under "
            "the same mask; keep the shape with fw.where(mask, x, 0), or take a fixed number with fw.top_k"
        )

    __array__ = __len__ = __iter__ = __bool__ = __getitem__ = __setitem__ = refuse

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or not all(isinstance(x, Selection) for x in out):
            self.refuse()
        result = ufunc(*map(self.aligned, operands), out=self.aligned(out[0]) if out else None, **options)
        return out[0] if out else Selection(result, self.mask, self.inner)

    def __array_function__(self, function: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self, function.__name__)(*args[1:], **kwargs) if args and args[0] is self else self.refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all"):
            self.refuse()

        def reduce(axis: int | None = None, **options: Any) -> Any:
            if axis not in (None, 0) or (axis == 0 and self.mask.ndim < self.values.ndim) or "keepdims" in options:
                self.refuse()
            axes = None if axis is None else tuple(range(self.values.ndim - self.inner))
            result = getattr(self.values, name)(axes, where=self.mask, **options)
            needs_elements = name in ("max", "min") and "initial" not in options
            return extreme_of_no_elements(result, ~self.mask.any()) if needs_elements else result

        return reduce


@implements(np.take, np.ndarray.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a, indices = tensor(a) if axis is not None else ops.reshape(tensor(a), -1), tensor(indices)
    only("mode", mode, "raise", "wrap", "clip")
    if mode != "raise":
        length, indices = a.shape[axis or 0], tensor(indices, np.int64)
        indices = indices % length if mode == "wrap" else ops.clip(indices, 0, length - 1)
    return ops.take(a, indices, axis or 0)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return ops.take_along_axis(ops.reshape(tensor(arr), -1) if axis is None else tensor(arr), indices, axis or 0)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    key = [ops.arange(n)[(ALL, *[None] * (arr.ndim - a - 1))] for a, n in enumerate(writable(arr).shape)]
    key[normalize_axis(axis, arr.ndim)] = tensor(indices)
    arr[tuple(key)] = values


@implements(np.copyto)
def copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    src = tensor(src, np.result_type(writable(dst), src) if is_number(src) else None)
    dst.receive(src if where is True else ops.where(tensor(where), src, tensor(dst, np.result_type(src, dst))), casting)


@implements(np.ndarray.fill)
def fill(a: Any, value: Any) -> None:
    a[...] = value


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    writable(a)[(np.arange(min(a.shape)),) * a.ndim] = val


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    if isinstance(obj, Tensor):
        raise UnsupportedError("the size of its result depends on the data; keep the shape with np.where")
    return take(arr, np.delete(np.arange(arr.size if axis is None else arr.shape[axis]), obj), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    if not isinstance(obj, int | np.integer):
        raise UnsupportedError("it takes one constant position; use np.concatenate")
    x, axis = ops.reshape(tensor(arr), -1) if axis is None else tensor(arr), axis or 0
    rows, new = ops.moveaxis(x, axis, 0), tensor(values, x.dtype)
    if not -len(rows) <= obj <= len(rows):
        raise ModelError(f"position {obj} is out of range for axis {axis} of {x}")
    new = new[(None,) * (x.ndim - new.ndim)]
    new = ops.broadcast_to(new, (new.shape[0], *rows.shape[1:]))
    return ops.moveaxis(ops.concat([rows[:obj], new, rows[obj:]]), 0, axis)


@implements(np.choose, np.ndarray.choose)
def choose(a: Any, choices: Any) -> Any:
    places, *options = ops.broadcast_arrays(tensor(a, np.int64), *promoted(*choices))
    return ops.take_along_axis(ops.stack(options), places[None], 0)[0].copy()


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    return tuple(tensor(indices, np.int64) // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape))
