"""Operators that rearrange elements. As in LiteRT, they copy quantized ones whatever scales the tensors state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright.dtypes import I64, U8
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.shapes import checked_shape
from fusewright.frontends.onnx.registry import Ints, Known, Like, Sizes, moot
from fusewright.frontends.tflite.quantization import Encoded, stored
from fusewright.frontends.tflite.registry import builtin
from fusewright.frontends.tflite.structure import Encoding, TfliteOperation
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_shapes, broadcast_to, cast, constant, known_sizes, views
from fusewright.graph.views import normalize_axis
from fusewright.index import Index, at_most, equal, volume
from fusewright.operators import indexing
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.selection import reverse_sequence

moving = partial(builtin, takes_complex=True)


@moving()
def reshape(x: Value, shape: Known | None = None, *, new_shape: Ints = ()) -> Value:
    given = known_sizes(shape) if shape is not None and shape.rank == 1 else tuple(new_shape)
    return views.reshape(x, () if given == (0,) and volume(x.shape) == 1 else given)  # [0] once meant a scalar.


@moving()
def squeeze(x: Value, *, squeeze_dims: Ints = ()) -> Value:
    listed = sorted({normalize_axis(axis, x.rank) for axis in squeeze_dims})
    return views.squeeze(x, listed or [axis for axis, n in enumerate(x.shape) if equal(n, 1)])


@moving()
def expand_dims(x: Value, axis: int) -> Value:
    return views.expand_dims(x, axis)


@moving()
def transpose(x: Value, order: Ints) -> Value:
    return views.permute(x, order)


@moving()
def reverse_v2(x: Value, axes: Ints) -> Value:
    return indexing.flip(x, axes)


@moving("REVERSE_SEQUENCE")
def reverse_each(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return reverse_sequence(x, lengths, batch_dim, seq_dim)


@moving()
def tile(x: Value, counts: Sizes) -> Value:
    return indexing.tile(x, counts)


@moving("BROADCAST_TO")
def broadcast(x: Value, shape: Sizes) -> Value:
    return broadcast_to(x, checked_shape(shape))


@moving()
def fill(shape: Sizes, number: Value) -> Value:
    return broadcast(number, shape)


@moving()
def zeros_like(x: Like) -> Value:
    return full(x.shape, 0, x.dtype)


@moving()
@moot(out_type="the result states its type")
def shape(x: Like) -> Value:
    return indexing.vector_of(x.shape)


@moving()
def rank(x: Like) -> Value:
    return constant(x.rank)


@builtin()
def broadcast_args(first: Sizes, second: Sizes) -> Value:
    return indexing.vector_of(broadcast_shapes(tuple(first), tuple(second)))


@moving()
def concatenation(*parts: Encoded, axis: int = 0, operation: TfliteOperation) -> Value:
    """Unsigned bytes alone are brought to the scale of the result."""
    (target,) = operation.outputs

    def matched(x: Encoded) -> Value:
        differs = x.encoding and target.encoding and not _are_equal(x.encoding, target.encoding)
        return stored(x.real, target, ties_away=True) if differs and target.dtype == U8 else x.stored

    return views.concat(list(map(matched, parts)), axis)


def _are_equal(a: Encoding, b: Encoding) -> bool:
    return np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)


@moving()
@moot(values_count="the operands are counted")
def pack(*parts: Value, axis: int = 0) -> Value:
    return views.stack(parts, axis)


@moving()
def unpack(x: Value, *, num: int = 0, axis: int = 0) -> tuple[Value, ...]:
    along = normalize_axis(axis, x.rank)
    if not equal(x.shape[along], num):
        raise ModelError(f"axis {along} of {x} does not hold {num} parts")
    return tuple(indexing.select(x, along, position) for position in range(num))


@moving()
def split(axis: int, x: Value, *, num_splits: int = 0, operation: TfliteOperation) -> tuple[Value, ...]:
    _check_count(num_splits, operation)
    return tuple(views.split(x, axis, [x.shape[normalize_axis(axis, x.rank)] // num_splits] * num_splits))


@moving()
def split_v(x: Value, sizes: Sizes, axis: int, *, num_splits: int = 0, operation: TfliteOperation) -> tuple[Value, ...]:
    _check_count(num_splits, operation)
    rest = x.shape[normalize_axis(axis, x.rank)] - sum(sizes) - 1
    return tuple(views.split(x, axis, [rest if size == -1 else size for size in sizes]))


def _check_count(parts: int, operation: TfliteOperation) -> None:
    if parts != len(operation.outputs):
        raise ModelError(f"it makes {parts} parts, but lists {len(operation.outputs)} outputs")


@moving()
def slice_(x: Value, begin: Sizes, size: Sizes) -> Value:
    for axis, (extent, start, count) in enumerate(zip(x.shape, begin, size, strict=True)):
        count = extent - start if count == -1 else count
        x = views.split(x, axis, [start, count, extent - start - count])[1]
    return x


@moving()
def strided_slice(
    x: Value,
    begin: Sizes,
    end: Sizes,
    strides: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    def item(bit: int, start: Index, stop: Index, step: int) -> Any:
        if bit & (ellipsis_mask | new_axis_mask):
            return ... if bit & ellipsis_mask else None
        if bit & shrink_axis_mask:
            return 0 if bit & begin_mask else start
        to_the_end = bool(bit & end_mask)
        if offset:  # The stop counts from the start, and changes its sign where it leaves the axis.
            stop += start
            to_the_end |= at_most(0, start) != at_most(0, stop)
        return slice(None if bit & begin_mask else start, None if to_the_end else stop, step)

    ranges = zip(begin, end, strides, strict=True)
    return indexing.subscript(x, tuple(item(1 << place, *ends) for place, ends in enumerate(ranges)))


@moving()
def dynamic_update_slice(x: Value, update: Value, begin: Value) -> Value:
    """A start from which the update would not fit is moved back until it does."""
    if update.rank != x.rank or not all(map(at_most, update.shape, x.shape)):
        raise ModelError(f"the update {update} does not fit into {x}")
    inside, places = constant(True), dict[int, Value]()
    for axis, (extent, count) in enumerate(zip(x.shape, update.shape)):
        if not equal(extent, count):
            start = clip(cast(indexing.select(begin, 0, axis), I64), 0, extent - count)
            place = indexing.positions(x, axis) - start
            inside, places[axis] = inside & (place >= 0) & (place < count), clip(place, 0, count - 1)
    if not places or equal(volume(update.shape), 0):
        return x if places else update
    return where(inside, views.gather(update, x.shape, lambda p: [places.get(a, i) for a, i in enumerate(p)]), x)


def _pairs(widths: Sizes) -> list[tuple[Index, Index]]:
    return list(zip(widths[::2], widths[1::2], strict=True))


def zero_of(operation: TfliteOperation) -> int:
    """Return what the result holds for the number 0."""
    encoding = operation.outputs[0].encoding
    return int(encoding.zero_point[0]) if encoding and operation.outputs[0].dtype.itemsize <= 2 else 0


@builtin("PAD", "PADV2")
def pad(x: Encoded, widths: Sizes, number: Value | None = None, *, operation: TfliteOperation) -> Value:
    (target,) = operation.outputs
    if not number and x.encoding and target.encoding and target.dtype.itemsize == 1:
        # On real numbers the padding is zeros, which a convolution that follows takes as its own.
        return stored(indexing.pad(Encoded(x.stored, target.encoding).real, _pairs(widths)), target)
    return indexing.pad(x.stored, _pairs(widths), fill=views.reshape(number, ()) if number else zero_of(operation))


@builtin()
def mirror_pad(x: Value, widths: Sizes, *, mode: int = 0) -> Value:
    return indexing.pad(x, _pairs(widths), ("reflect", "symmetric")[mode])


@builtin()
def dilate(x: Value, spacings: Ints, number: Value) -> Value:
    for axis, (extent, spacing) in enumerate(zip(x.shape, spacings, strict=True)):
        on_grid = apply(
            Fn.EQ, apply(Fn.REM, indexing.positions(x := indexing.repeat(x, axis, spacing), axis), spacing), 0
        )
        x = views.section(where(on_grid, x, views.reshape(number, ())), axis, 0, (extent - 1) * spacing + 1)
    return x


@builtin()
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    padded = views.pad(diagonal, [(0, 0)] * (diagonal.rank - 1) + [(0, x.shape[-1] - diagonal.shape[-1])])
    return where(indexing.eye(x.shape[-2:], 0), views.expand_dims(padded, -2), x)


@builtin()
def matrix_diag(diagonal: Value) -> Value:
    return matrix_set_diag(full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


def _shuffle(x: Value, split: Sequence[Index], order: list[int], merged: list[Index]) -> Value:
    """Reshape to `split`, put the axes in `order`, and reshape to `merged`."""
    return views.reshape(views.permute(views.reshape(x, split), order), merged)


@builtin()
def depth_to_space(x: Value, *, block_size: int = 0) -> Value:
    (n, h, w, c), b = x.shape, block_size
    return _shuffle(x, [n, h, w, b, b, c // (b * b)], [0, 1, 3, 2, 4, 5], [n, h * b, w * b, c // (b * b)])


@builtin()
def space_to_depth(x: Value, *, block_size: int = 0) -> Value:
    (n, h, w, c), b = x.shape, block_size
    return _shuffle(x, [n, h // b, b, w // b, b, c], [0, 1, 3, 2, 4, 5], [n, h // b, w // b, b * b * c])


@builtin()
def space_to_batch_nd(x: Value, block: Ints, widths: Sizes, *, operation: TfliteOperation) -> Value:
    padded = views.pad(x, [(0, 0), *_pairs(widths), (0, 0)], zero_of(operation))
    n, *extents, c = padded.shape
    coarse = [extent // size for extent, size in zip(extents, block, strict=True)]
    last = 2 * len(block) + 1
    split = [n, *(part for pair in zip(coarse, block) for part in pair), c]
    return _shuffle(padded, split, [*range(2, last, 2), 0, *range(1, last, 2), last], [n * volume(block), *coarse, c])


@builtin()
def batch_to_space_nd(x: Value, block: Ints, crops: Sizes) -> Value:
    batch, *coarse, c = x.shape
    n, count = batch // volume(block), len(block)
    order = [count, *(axis for k in range(count) for axis in (count + 1 + k, k)), 2 * count + 1]
    whole = _shuffle(x, [*block, n, *coarse, c], order, [n, *(a * b for a, b in zip(coarse, block, strict=True)), c])
    return views.pad(whole, [(0, 0), *((-before, -after) for before, after in _pairs(crops)), (0, 0)])
