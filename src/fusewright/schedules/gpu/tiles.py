"""Operands that the TMA unit can read: those that views make of a tensor in memory, with even strides.

Each function here gives None for an operand that is not of its form.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from fusewright.dtypes import DType
from fusewright.fusion.region import Region, is_folded
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.index import (
    Index,
    Point,
    Shape,
    at,
    axes_in,
    axes_of,
    bounds,
    common_factor,
    flatten,
    inside,
    never_negative,
    predicate,
    unflatten,
    volume,
)
from fusewright.index.expr import recombine
from fusewright.index.tensor_map import TensorMap
from fusewright.kernel.memory import Tile
from fusewright.kernel.tensor_cores import SWIZZLE_BYTES
from fusewright.schedules.common.arguments import Arguments, Context

ALIGNMENT = 16  # A map's strides, and the start of a tile, are multiples of so many bytes.
MOST_PADDING, LONGEST_STEP = 127, 8  # A map of windows has no room for more.
PERMUTED = 32  # Rows are permuted in groups of so many.


class Strided(NamedTuple):
    """Where an operand lies, in bytes."""

    tensor: Value
    start: Index  # It depends on the coordinates of the batch.
    strides: tuple[Index, ...]  # These are for the other axes but the last, along which the elements are neighbours.
    size: Index  # The tensor covers no more than this.


def _beneath(region: Region, value: Value, point: Point, *stops: type) -> tuple[Value, Point]:
    """Follow an element through the views that the kernel computes, as far as they have no padding."""
    while value not in region.inputs and isinstance(view := value.op, p.View):
        if isinstance(view, stops) or predicate(at(view.valid, point)):
            break
        value, point = value.operands[0], tuple(map(recombine, at(view.source, point)))
    return value, point


def _strided(
    region: Region, context: Context, value: Value, point: Point, shape: Shape, batch: int, dtype: DType
) -> Strided | None:
    """`point` is an element of `value`, in terms of the axes of `shape`."""
    value, point = _beneath(region, value, point)
    if value not in region.inputs or is_folded(value) or context.stored_type(value) != dtype:
        return None
    address, axes = context.layouts.address(value, point) * dtype.itemsize, axes_of(shape)
    corner = (*axes[:batch], *[0] * (len(shape) - batch))
    (start,) = at([address], corner)
    steps = [at([address], (*corner[:i], 1, *corner[i + 1 :]))[0] - start for i in range(batch, len(shape))]
    if axes_in(*steps) or address != start + sum(step * i for step, i in zip(steps, axes[batch:])):
        return None
    strides = tuple(ALIGNMENT if extent == 1 else step for step, extent in zip(steps[:-1], shape[batch:]))
    given = value.op.strides if isinstance(value.op, p.Input | p.Copy) else None
    forwards = all(map(never_negative, (*(given.steps if given else ()), *strides))) and 0 not in strides
    if steps[-1] != dtype.itemsize or not forwards or any(common_factor(x) % ALIGNMENT for x in (start, *strides)):
        return None
    last = context.layouts.address(value, tuple(extent - 1 for extent in value.shape))
    return Strided(value, start, strides, (last + 1) * dtype.itemsize)


@dataclass(frozen=True)
class Matrices:
    """A batch of them, whose tiles have some rows of one line of 128 bytes."""

    memory: Strided
    rows: Index
    row_bytes: Index

    @property
    def may_permute(self) -> bool:
        """A permutation takes all five axes of a map, which leaves none for the batch."""
        start = self.memory.start
        aligned = start == 0 or (not axes_in(start) and self.row_bytes % SWIZZLE_BYTES == 0)
        return aligned and self.rows % PERMUTED == 0

    def tile(
        self, arguments: Arguments, batch: Point, first: Index, rows: int, line: Index, permute: bool = False
    ) -> Tile:
        """To `permute` the rows is to order them as `gemm_wgmma.permuted` does for runs of 8."""
        tensor, start, (stride,), size = self.memory
        buffer, column = arguments.buffer(tensor), line * SWIZZLE_BYTES
        if permute:
            extents: Shape = start + self.row_bytes, 2, 4, 4, self.rows // PERMUTED
            strides = tuple(stride * n for n in (1, 8, 2, PERMUTED))
            box = SWIZZLE_BYTES, 2, 4, 4, rows // PERMUTED
            return Tile(buffer, TensorMap(extents, strides, box), (start + column, 0, 0, 0, first // PERMUTED))
        # One more axis reaches every matrix of the batch, however their places follow from its coordinates.
        unit = gcd(common_factor(start), 1 << 12)
        extents = self.row_bytes, self.rows, 1 if start == 0 else size // unit + 1
        tensor_map = TensorMap(extents, (stride, unit), (SWIZZLE_BYTES, rows, 1))
        return Tile(buffer, tensor_map, (column, first, at([start // unit], batch)[0]))


def matrices(
    region: Region, context: Context, value: Value, rows: Shape, columns: Shape, transposed: bool = False
) -> Matrices | None:
    """The operand is [*batch, *rows, *columns], or with the last two swapped if it is `transposed`."""
    dtype, count = context.operand_type(value), value.rank - len(rows) - len(columns)
    *batch, row, column = axes_of(shape := (*value.shape[:count], volume(rows), volume(columns)))
    parts = unflatten(row, rows), unflatten(column, columns)
    found = _strided(region, context, value, (*batch, *parts[transposed], *parts[not transposed]), shape, count, dtype)
    return found and Matrices(found, shape[-2], shape[-1] * dtype.itemsize)


@dataclass(frozen=True)
class ImageWindows:
    """The left operand of a convolution, whose tiles have one line of the channels under one tap."""

    memory: Strided
    extents: Shape  # These are the image's, as a map lists them.
    corners: tuple[int, ...]  # These are the first four of a map's `windows`.
    view: p.Windows
    shape: Shape
    first_line: Index  # Where K is split, this depends on the coordinates of the batch.

    def tile(self, arguments: Arguments, batch: Point, first: Index, rows: int, line: Index) -> Tile:
        (image, y, x), (down, across) = unflatten(first, self.shape[:3]), self.view.stride
        line = arguments.k.opaque(line + at([self.first_line], batch)[0])
        tap_y, tap_x, part = unflatten(line, (*self.shape[3:5], self.extents[0] // SWIZZLE_BYTES))
        windows = *self.corners, across, down
        tensor_map = TensorMap(self.extents, self.memory.strides[::-1], (SWIZZLE_BYTES, rows), windows)
        start = part * SWIZZLE_BYTES, x * across + self.corners[0], y * down + self.corners[1], image
        tap = tap_x * self.view.dilation[1], tap_y * self.view.dilation[0]
        return Tile(arguments.buffer(self.memory.tensor), tensor_map, (*start, *tap))


def image_windows(region: Region, context: Context, lhs: Value, rows: Shape, depth: Shape) -> ImageWindows | None:
    *batch, row, kk = axes_of((*lhs.shape[: lhs.rank - len(rows) - len(depth)], volume(rows), volume(depth)))
    value, point = _beneath(region, lhs, (*batch, *unflatten(row, rows), *unflatten(kk, depth)), p.Windows)
    if not (isinstance(view := value.op, p.Windows) and value.rank == 6) or value in region.inputs:
        return None
    skipped, line = flatten(point[3:], value.shape[3:]) - kk, SWIZZLE_BYTES // context.operand_type(value).itemsize
    whole_lines = volume(depth) % line == 0 and common_factor(skipped) % line == 0
    if not whole_lines or flatten(point[:3], value.shape[:3]) != row or not axes_in(skipped) <= axes_in(*batch):
        return None
    image = padded = value.operands[0]
    dtype, before = context.operand_type(value), (0,) * len(padded.shape)
    if isinstance(padded.op, p.View) and padded.op.valid and padded not in region.inputs:
        if not (widths := _padding(padded)):
            return None
        image, before = padded.operands[0], widths
    images, height, width, channels = image.shape
    reach = [padded.shape[i] - image.shape[i] - (value.shape[i + 2] - 1) * view.dilation[i - 1] for i in (2, 1)]
    corners = -before[2], -before[1], reach[0] - before[2], reach[1] - before[1]
    small = tuple(x for x in corners if isinstance(x, int) and abs(x) <= MOST_PADDING)
    short = all((bounds(taps)[1] - 1) * step <= MOST_PADDING for taps, step in zip(value.shape[3:5], view.dilation))
    row_bytes = channels * dtype.itemsize
    if small != corners or not short or max(view.stride) > LONGEST_STEP or row_bytes % SWIZZLE_BYTES != 0:
        return None
    found = _strided(region, context, image, axes_of(image.shape), image.shape, 0, dtype)
    if not found or found.start != 0:
        return None
    return ImageWindows(found, (row_bytes, width, height, images), small, view, value.shape, skipped // line)


def _padding(padded: Value) -> tuple[int, ...] | None:
    """Say how many zeros come before the image along each axis, if a view adds nothing but zeros around its pixels."""
    view, image = padded.op, padded.operands[0]
    assert isinstance(view, p.View)
    before = tuple(
        x for axis, source in zip(axes_of(padded.shape), view.source) if isinstance(x := axis - source, int) and x >= 0
    )
    whole = image.rank == len(before) == 4 and padded.shape[::3] == image.shape[::3] and before[::3] == (0, 0)
    return before if whole and view.fill == 0 and set(view.valid) == set(inside(view.source, image.shape)) else None
