"""NumPy's `x[key] = update`, as a new value."""

from collections.abc import Sequence
from typing import Any

from fusewright.dtypes import BOOL
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Value, broadcast_to, cast, iota
from fusewright.graph import views as v
from fusewright.index import Index, at_most, axes_of, flatten, volume
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import counting_type, flip, repeat, slice_range, subscript
from fusewright.operators.scatter import scatter_flat


def assign(x: Value, key: Sequence[Any], update: Value, fn: Fn | None = None) -> Value:
    """Return x with `update` broadcast into `subscript(x, key)`. With `fn`, it is combined with what is there."""
    shape = subscript(x, tuple(key)).shape
    if (spare := update.rank - len(shape)) > 0:
        if volume(update.shape[:spare]) != 1:
            raise ModelError(f"cannot broadcast {update} to {list(shape)}")
        update = v.reshape(update, update.shape[spare:])
    update = broadcast_to(cast(update, x.dtype), shape)
    if volume(shape) == 0:
        return x
    if fn or any(isinstance(item, Value) for item in key):
        places = iota(x.shape, flatten(axes_of(x.shape), x.shape), counting_type(volume(x.shape)))
        return scatter_flat(x, subscript(places, tuple(key)), update, fn)
    ranges = _ranges(x, [item for item in key if item is not None])
    update = v.reshape(update, [count for _, count, _ in ranges])
    if update.shape == x.shape:
        return flip(update, [axis for axis, (*_, step) in enumerate(ranges) if step < 0])
    covered = full(update.shape, True, BOOL)
    for axis, (first, count, step) in enumerate(ranges):
        if step < 0:
            update, first, step = flip(update, axis), first + (count - 1) * step, -step
        if step > 1:
            update, covered = repeat(update, axis, step), repeat(covered, axis, step)
            covered &= iota(covered.shape, axes_of(covered.shape)[axis] % step) < 1
        widths = [(first, x.shape[axis] - first - count * step) if a == axis else (0, 0) for a in range(x.rank)]
        update, covered = v.pad(update, widths), v.pad(covered, widths, False)
    return where(covered, update, x)


def _ranges(x: Value, items: list[Any]) -> list[tuple[Index, Index, int]]:
    """Return for each axis the first place that integers and slices pick, how many they pick, and the step."""
    split = next((n for n, item in enumerate(items) if item is ...), len(items))
    before, after = items[:split], items[split + 1 :]
    items = [*before, *[slice(None)] * (x.rank - len(before) - len(after)), *after]
    return [
        slice_range(extent, item.start, item.stop, item.step or 1)
        if isinstance(item, slice)
        else (item if at_most(0, item) else item + extent, 1, 1)
        for item, extent in zip(items, x.shape)
    ]
