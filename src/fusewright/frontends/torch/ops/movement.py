"""Operators that make tensors, or move their elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.dtypes import BOOL, F64, I64, DType, as_dtype, is_float
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, bitcast, broadcast_to, cast, iota, known_numbers
from fusewright.graph import views as v
from fusewright.index import (
    Expr,
    Index,
    Point,
    Shape,
    at_most,
    axes_of,
    ceil_div,
    equal,
    minimum,
    specialise,
    volume,
)
from fusewright.operators import elementwise, indexing
from fusewright.operators.elementwise import where
from fusewright.operators.reductions import reduce

operator("view", "_unsafe_view")(v.reshape)
operator("permute")(v.permute)
operator("unsqueeze")(v.expand_dims)
operator("flip")(lambda x, dims: indexing.flip(x, dims) if x.rank else x)
operator("triu")(lambda x, diagonal=0: indexing.triangle(x, diagonal, upper=True))
operator("tril")(lambda x, diagonal=0: indexing.triangle(x, diagonal, upper=False))
operator("sym_size")(lambda x, dim: x.shape[dim])
operator("sym_numel")(lambda x: volume(x.shape))


@operator("clone", "alias", "detach", "_to_copy", "lift_fresh", "lift_fresh_copy", "prims.convert_element_type")
def same_elements(x: Value, *_: Any, non_blocking: bool = False) -> Value:
    return x


@operator("view.dtype")
def reinterpreted(x: Value, _: Any, *, dtype: DType) -> Value:
    """Between types of different sizes, the last axis grows or shrinks. The lowest bytes come first."""
    old, new = (as_dtype(f"u{own.itemsize}") for own in (x.dtype, dtype))
    bits = cast(x, old) if x.dtype == BOOL else bitcast(x, old)
    if old != new:
        wide, narrow = max(old, new), min(old, new)
        count = wide.itemsize // narrow.itemsize
        shifts = iota((count,), axes_of((count,))[0] * 8 * narrow.itemsize, wide)
        if old == wide:
            parts = cast(apply(Fn.SHR, v.expand_dims(bits, -1), shifts), new)
            bits = v.reshape(parts, (*x.shape[:-1], x.shape[-1] * count))
        else:
            parts = cast(v.reshape(bits, (*x.shape[:-1], x.shape[-1] // count, count)), new)
            bits = reduce(Fn.ADD, apply(Fn.SHL, parts, shifts), -1)
    return bits if dtype == BOOL else bitcast(bits, dtype)


@operator("_local_scalar_dense")
def item(x: Value) -> Any:
    return known_numbers(x).item()


@operator("full")
def full(size: Shape, number: Operand, *, dtype: DType) -> Value:
    if isinstance(number, Value):
        return broadcast_to(number, size)
    return elementwise.full(tuple(size), number_as(number, dtype), dtype)


def number_as(number: Any, dtype: DType) -> Any:
    """PyTorch truncates a float that is to be an integer, and lets a negative one wrap around."""
    if isinstance(number, Expr) or is_float(dtype):
        return number
    return bool(number) if dtype == BOOL else np.array(int(number)).astype(dtype).item()


operator("scalar_tensor")(lambda number, *, dtype: full((), number, dtype=dtype))
operator("full_like", "fill")(lambda x, number, *, dtype: full(x.shape, number, dtype=dtype))
operator("empty", "empty_strided", "empty_permuted")(lambda size, *_, dtype: full(size, 0, dtype=dtype))


@operator("arange")
def count(*bounds: Any, dtype: DType) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not any(isinstance(x, float) for x in bounds):
        shape = (ceil_div(end - start, step) if at_most(0, step) else ceil_div(start - end, -step),)
        return iota(shape, start + axes_of(shape)[0] * step)
    start, end, step = (x if isinstance(x, float) else specialise(x) for x in (start, end, step))
    return cast(count(math.ceil((end - start) / step), dtype=I64), F64) * step + start


@operator("copy")
def overwrite(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return broadcast_to(source, x.shape)


@operator("expand")
def expand(x: Value, size: Shape, *, implicit: bool = False) -> Value:
    return broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


@operator("squeeze")
def squeeze(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    return v.squeeze(x, [axis for axis in v.normalize_axes(dims, x.rank) if equal(x.shape[axis], 1)]) if x.rank else x


@operator("select")
def select(x: Value, dim: int, index: Index) -> Value:
    return indexing.select(x, v.normalize_axis(dim, x.rank), index)


@operator("slice")
def part(x: Value, dim: int = 0, start: Index | None = None, end: Index | None = None, step: Index = 1) -> Value:
    return indexing.slice_axis(x, dim, start, end, specialise(step))


@operator("split_with_sizes")
def split(x: Value, sizes: Shape, dim: int = 0) -> list[Value]:
    return v.split(x, dim, sizes)


@operator("cat")
def concatenate(parts: Sequence[Value], dim: int = 0, *, dtype: DType) -> Value:
    kept = [cast(x, dtype) for x in parts if x.shape != (0,)]  # An empty vector goes with any shape.
    return v.concat(kept, dim) if kept else parts[0]


@operator("repeat")
def tile(x: Value, repeats: Shape) -> Value:
    return indexing.tile(v.expand_dims(x, range(len(repeats) - x.rank)), repeats)


@operator("unfold")
def unfold(x: Value, dim: int, size: Index, step: Index) -> Value:
    if not x.rank:
        return v.section(v.flattened(x), 0, 0, size)
    axis = v.normalize_axis(dim, x.rank)
    shape = (*v.replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    return v.view(x, shape, lambda p: v.replaced(p[:-1], axis, p[axis] * step + p[-1]))


@operator("diagonal")
def diagonal(x: Value, offset: Index = 0, dim1: int = 0, dim2: int = 1) -> Value:
    first, second = v.normalize_axes((dim1, dim2), x.rank)
    rows = part(x, second, offset) if at_most(0, offset) else part(x, first, -offset)
    square = v.permute(rows, [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second])
    *others, height, width = square.shape
    return v.view(square, (*others, height if at_most(height, width) else width), lambda p: (*p, p[-1]))


def _pad(mode: str, x: Value, widths: Shape, fill: Any = 0) -> Value:
    """A negative width removes elements after the others have been added."""
    pairs = [(0, 0)] * (x.rank - len(widths) // 2) + list(zip(widths[::2], widths[1::2]))[::-1]
    if mode == "constant":
        return indexing.pad(x, pairs, mode, full((), fill, dtype=x.dtype))
    added = [(before if at_most(0, before) else 0, after if at_most(0, after) else 0) for before, after in pairs]
    removed = [(own[0] - more[0], own[1] - more[1]) for own, more in zip(pairs, added)]
    return v.pad(indexing.pad(x, added, mode), removed)


for _name, _mode in {"constant": "constant", "reflection": "reflect", "replication": "edge"}.items():
    operator(*(f"{_name}_pad{axes}" for axes in ("_nd", "1d", "2d", "3d")))(
        lambda *arguments, mode=_mode: _pad(mode, *arguments)
    )


@operator("slice_scatter")
def slice_scatter(
    x: Value, source: Value, dim: int = 0, start: Index | None = None, end: Index | None = None, step: int = 1
) -> Value:
    axis, first = v.normalize_axis(dim, x.rank), start or 0
    if equal(source.shape[axis], 0):
        return x
    if not at_most(0, first):
        first = first + x.shape[axis] if at_most(0, first + x.shape[axis]) else 0
    spaced = v.section(indexing.repeat(source, axis, step), axis, 0, (source.shape[axis] - 1) * step + 1)
    after = x.shape[axis] - first - spaced.shape[axis]
    if step == 1:
        return v.concat([v.section(x, axis, 0, first), spaced, v.section(x, axis, x.shape[axis] - after, after)], axis)
    offset = indexing.positions(x, axis) - first
    chosen = (offset >= 0) & (offset < spaced.shape[axis]) & (elementwise.modulo(offset, step) <= 0)
    return where(chosen, v.pad(spaced, [(first, after) if n == axis else (0, 0) for n in range(x.rank)]), x)


@operator("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    first, second = v.normalize_axes((dim1, dim2), x.rank)
    if equal(source.shape[-1], 0):
        return x

    def along(p: Point) -> list[Index]:
        others = (i for axis, i in enumerate(p) if axis not in (first, second))
        return [*others, minimum(p[first if offset >= 0 else second], source.shape[-1] - 1)]

    distance = indexing.positions(x, second) - indexing.positions(x, first)
    return where(apply(Fn.EQ, distance, offset), v.view(source, x.shape, along), x)


@operator("select_scatter")
def select_scatter(x: Value, source: Value, dim: int, index: Index) -> Value:
    return slice_scatter(x, v.expand_dims(source, dim), dim, index)
