"""Pointwise regions on a CPU. A task takes a few whole rows, one vector after another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, reduce
from typing import TypeVar

from fusewright.dtypes import arithmetic
from fusewright.fusion.region import Region
from fusewright.graph import primitives as p
from fusewright.graph.views import replaced
from fusewright.index import (
    Index,
    Mask,
    Point,
    bounds,
    ceil_div,
    impossible,
    maximum,
    minimum,
    predicate,
    size_hint,
    substitute,
    volume,
    volume_hint,
)
from fusewright.kernel.builder import Builder, lane
from fusewright.machines.hardware import MOST_CHANNELS
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.pointwise import Pointwise
from fusewright.schedules.common.reduction import Axes, Coordinates, Masked
from fusewright.schedules.common.schedule import power_within, steps
from fusewright.schedules.cpu.neighbourhoods import Neighbourhood, around

TASK_ELEMENTS = 4096  # Less work than this is not worth handing to another core.
TASKS_PER_CORE = 8
STRIP_ELEMENTS = 16384  # A longer row is cut if there are too few rows for the cores.
LARGE = 16384  # This many elements are worth the further code that treats their edges apart, or that shares loads.
SHARING_ROWS = 12  # A map whose rows read the same elements has this many in a tile.
MOST_UNROLLED = 16  # A loop holds at most this many rows of tiles.
FEW_LOADS = 8  # More loads for one element leave no registers to spare.
CACHE_SET_PITCH = 256  # Rows that lie a multiple of this many elements apart share a few sets of the cache.

P = TypeVar("P", bound="CpuPointwise")


class CpuPointwise(Pointwise):
    @cached_property
    def strip_columns(self) -> Index:
        if self.transposed:  # What a task writes should fill whole lines before they leave the cache.
            lines = 32 if self.shares_cache_sets else 512 if self.fetches_ahead else 64
            return lines if size_hint(self.columns) > max(lines, 64) and lines % self.width == 0 else self.columns
        longest = max(1, STRIP_ELEMENTS // size_hint(self.axes.size(self.axes.reduced) + 1) // self.width) * self.width
        few_rows = bounds(self.axes.size(self.row_axes))[0] < 4 * self.hardware.cores
        return longest if few_rows and bounds(self.columns)[1] > longest else self.columns

    @property
    def shares_cache_sets(self) -> bool:
        return self.axes.size(self.row_axes[-1:]) % CACHE_SET_PITCH == 0

    @cached_property
    def fetches_ahead(self) -> bool:
        """Transposed tiles write to more places than a core's own prefetcher follows, which matters once no cache
        holds the result. Rows that share a few sets of the cache would only push one another out."""
        large = size_hint(self.axes.size(self.axes.kept)) > 8 * self.hardware.shared_bytes
        return self.transposed and large and not self.shares_cache_sets

    def prefetch(self, access: Access, where: Coordinates, rows: Sequence[Index], width: int) -> None:
        for number in range(width) if self.fetches_ahead else ():
            ahead = self.axes.point(where | {self.row_axes[-1]: (rows[-1] + 2) * self.height})
            access.prefetch(substitute(ahead, {"@lane": number}), None)

    @cached_property
    def neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(self.region, self.axes.kept)

    @property
    def is_large(self) -> bool:
        return volume_hint(self.axes.domain) >= LARGE

    def emit(self, k: Builder, arguments: Arguments) -> None:
        """Tiles at the edges get code of their own, so that all the others need no masks."""
        access, (inner, edges) = Access(arguments, self.region), self.column_runs
        for number in places_of_task(k, volume(self.grid), self.strips):
            *anywhere, strip = self.place(number)
            for rows in self.branches(k, anywhere):
                self.emit_run(k, access, rows, strip, inner)
            for run in edges:
                self.emit_run(k, access, anywhere, strip, run)

    def emit_run(self, k: Builder, access: Access, rows: Sequence[Index], strip: Index, tiles: range | None) -> None:
        """Compute some of a strip's tiles, or all."""
        first, extent = strip * self.strip_columns, self.strip_columns
        if tiles:
            first, extent = tiles.start * self.width, len(tiles) * self.width
        if tiles or self.columns % self.strip_columns != 0:
            extent = minimum(extent, self.columns - first)
        for start, length in steps(k, extent, self.period * self.width):
            for column, size in steps(k, length, self.width, unroll=True) if self.period > 1 else [(0, length)]:
                width = size if isinstance(size, int) else self.width
                exists = predicate(isinstance(size, int) or first + start + column + lane(width) < self.columns)
                self.emit_tile(k, access, rows, first + start + column, width, exists)

    @cached_property
    def period(self) -> int:
        """This many tiles are unrolled, so that each finds its lanes at fixed distances in memory."""
        if not (self.is_large and self.column_axes == 1 and isinstance(self.columns, int) and self.grid[-1] == 1):
            return 1
        tiles = Fraction(self.width, self.neighbourhood.period(self.axes.kept[-1])).denominator
        return tiles if tiles * self.height <= MOST_UNROLLED else 1

    @cached_property
    def column_runs(self) -> tuple[range | None, list[range]]:
        """The tiles of a row that are clear of its ends, and the others in runs. None stands for all."""
        if not (self.is_large and self.column_axes and isinstance(self.columns, int) and self.grid[-1] == 1):
            return None, []
        axis, *inner_axes = self.axes.kept[len(self.row_axes) :]
        interior, channels = self.neighbourhood.interiors[axis], size_hint(self.axes.size(inner_axes))
        if not interior or len(interior) == self.axes.domain[axis]:
            return None, []
        columns = range(interior.start * channels, interior.stop * channels)
        inner, edges = around(columns, self.width, -(-self.columns // self.width))
        return (inner, edges) if len(inner) >= 2 else (None, [])

    def branches(self, k: Builder, place: Sequence[Index], position: int = 0) -> Iterator[Point]:
        """Give the same place in the grid in branches that each know more about it."""
        if position == len(place):
            yield from _within_or_not(k, place, [self.clear_tiles(i) for i in range(len(place))])
        elif runs := self.row_runs(position):
            for run in k.cases(*((_within(place[position], run), run) for run in runs)):
                known = replaced(place, position, k.between(place[position], run.start, run.stop - 1))
                yield from self.branches(k, known, position + 1)
        else:
            yield from self.branches(k, place, position + 1)

    def row_runs(self, position: int) -> list[range]:
        """Cut an axis of the grid into runs of like tiles, if its edges are much of it."""
        if (inner := self.clear_tiles(position)) is None or not isinstance(count := self.grid[position], int):
            return []
        tall = position == len(self.row_axes) - 1 and self.height > 1 and (self.transposed or self.axes.reduced)
        wide_edges = not self.axes.reduced and count - len(inner) >= max(4, count // 8)
        return [run for run in (inner, *around(inner, 1, count)[1]) if run] if tall or wide_edges else []

    def clear_tiles(self, position: int) -> range | None:
        """Find the places along one axis of the grid whose tiles are whole and clear of its ends."""
        if position < len(self.row_axes) - 2 or not (self.height > 1 or self.is_large):
            return None
        if not (interior := self.neighbourhood.interiors[self.row_axes[position]]):
            return None
        size = self.height if position == len(self.row_axes) - 1 else 1
        return range(-(-interior.start // size), interior.stop // size)


def _within(i: Index, run: range) -> Mask:
    return predicate(i >= run.start, i < run.stop)


def _within_or_not(k: Builder, place: Sequence[Index], ranges: Sequence[range | None]) -> Iterator[Point]:
    """Give a place twice: with its bounds where it lies within all the ranges that it can, and as it is elsewhere."""
    ranges = [None if not own or impossible(_within(i, own)) else own for i, own in zip(place, ranges)]
    margins = predicate(*(_within(i, own) for i, own in zip(place, ranges) if own))
    least = reduce(minimum, margins) if margins else 0
    for within in k.cases((least >= 0, bool(margins)), (least < 0, False)):
        yield tuple(k.between(i, own.start, own.stop - 1) if own and within else i for i, own in zip(place, ranges))


class Planar(CpuPointwise):
    """For pixels of a few channels, the lanes lie on the pixels, and a tile has a vector for each channel. Loads take
    the pixels apart, stores put them together, and what the channels have in common is computed once."""

    @cached_property
    def channel_axis(self) -> int:
        return channel_axes(self.region, self.context)[0]

    @cached_property
    def axes(self) -> Axes:
        return _without(Axes.of(self.region, self.context), self.channel_axis)

    def vectors(self, rows: Sequence[Masked]) -> Sequence[Masked]:
        channels = range(size_hint(self.axes.domain[self.channel_axis]))
        return [(where | {self.channel_axis: channel}, exists) for where, exists in rows for channel in channels]


def channel_axes(region: Region, context: Context) -> list[int]:
    """Find short axes that are innermost in the result, in what it is computed from, or as the model lists them."""
    axes = Axes.of(region, context)
    orders = [order.kept for order in (axes, axes.transposed(region, context)) if order] + [tuple(sorted(axes.kept))]
    return [kept[-1] for kept in orders if len(kept) > 1 and axes.domain[kept[-1]] in range(2, MOST_CHANNELS + 1)]


def _without(axes: Axes, channel_axis: int) -> Axes:
    kept = tuple(axis for axis in axes.kept if axis != channel_axis)
    return replace(axes, kept=kept, innermost=kept[-1])


def vector_width(region: Region, context: Context) -> int:
    widest = max(arithmetic(x.dtype).itemsize for x in region.places)
    return context.hardware.vector_bytes // (8 if widest == 8 else 4)


def rows_per_task(rows: Index, row_elements: Index, context: Context) -> Index:
    """For open sizes, each run works this out."""
    worthwhile = ceil_div(TASK_ELEMENTS, maximum(1, row_elements))
    return maximum(maximum(worthwhile, 1), rows // (TASKS_PER_CORE * context.hardware.cores))


def places_of_task(k: Builder, total: Index, share: Index) -> Iterator[Index]:
    """Loop over this task's `share` of so many places."""
    start = k.workgroup * share
    for i in k.loop(minimum(share, total - start)):
        yield k.opaque(start + i) if isinstance(total, int) else k.below(start + i, total)


def pointwise(region: Region, context: Context, axes: Axes, column_axes: int) -> CpuPointwise:
    hardware, rows = context.hardware, axes.kept[: len(axes.kept) - column_axes]
    length, width = size_hint(axes.size(axes.reduced)), vector_width(region, context)
    gathers = sum(isinstance(x.op, p.Gather) for x in (*region.places, *region.inlined))
    height, large = 1, volume_hint(axes.domain) >= LARGE
    if rows and 1 < length <= 64 and len(region.anchors) == 1:
        height = _even_height(axes.domain[rows[-1]], hardware.registers // 2 - 1)
    elif rows and large and not region.anchors and Neighbourhood(region, axes.kept).is_shared_along(rows[-1]):
        height = _even_height(axes.domain[rows[-1]], SHARING_ROWS)
    elif gathers * length < 4:  # Independent vectors hide each step's latency.
        vectors = power_within(size_hint(axes.size(axes.kept[len(rows) :])) // width)
        width = min(width * min(4 if axes.reduced else 2, vectors), hardware.max_lanes)
    return _shared_out(CpuPointwise(context, region, column_axes, width, height, 1), length)


def _even_height(rows: Index, most: int) -> int:
    """Each tile costs about one row more than it has, and the last one repeats rows."""
    least = max(1, bounds(rows)[0])
    return min(range(1, min(least, most) + 1), key=lambda height: -(-least // height) * (height + 1))


def planar(region: Region, context: Context, axes: Axes) -> Planar | None:
    if not (found := channel_axes(region, context)):
        return None
    (*rows, pixel), width = _without(axes, found[0]).kept, vector_width(region, context)
    along_rows = axes.innermost in axes.reduced and size_hint(axes.domain[axes.innermost]) >= width
    if size_hint(axes.domain[pixel]) < width or along_rows:  # Such rows are whole vectors already.
        return None
    neighbourhood = Neighbourhood(region, axes.kept)
    if sum(x.dtype.itemsize > 1 for x, _ in neighbourhood.loads) > FEW_LOADS:  # Each takes many shuffles.
        return None
    height = _even_height(axes.domain[rows[-1]], 4) if rows and neighbourhood.is_shared_along(rows[-1]) else 1
    unrolls = width % (period := neighbourhood.period(pixel)) != 0 and period <= MOST_UNROLLED
    light = len(neighbourhood.loads) <= FEW_LOADS and all(x.dtype.itemsize == 1 for x in region.stored)
    if light and not unrolls and size_hint(axes.domain[pixel]) >= 8 * width:
        width *= 2  # A second vector hides the latency of the first.
    work = size_hint(axes.size((*axes.reduced, found[0])))
    return _shared_out(Planar(context, region, 1, width, height, 1), work)


def transposition(region: Region, context: Context, axes: Axes) -> CpuPointwise | None:
    """A result that lies otherwise than what it is computed from is made in squares, transposed in registers."""
    if (transposed := axes.transposed(region, context)) is None:
        return None
    width, rows = vector_width(region, context), transposed.size(transposed.kept[-2:-1])
    line = 16 if rows % CACHE_SET_PITCH == 0 else min(width, 16)  # Otherwise a line would leave the cache half written.
    height = min(line, power_within(bounds(rows)[0]))
    return _shared_out(CpuPointwise(context, region, 1, width, height, 1, True), 1) if min(width, height) > 1 else None


def _shared_out(single: P, work: int) -> P:
    elements = minimum(single.strip_columns, single.columns) * single.height * work
    return replace(single, strips=rows_per_task(single.workgroups, elements, single.context))
