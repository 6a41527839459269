"""Pointwise regions on a GPU. A thread takes one vector, or a team of them shares its window."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.graph import Stage
from fusewright.index import Index, bounds, common_factor, minimum, predicate, size_hint, volume
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_threads
from fusewright.kernel.ir import Reg
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.pointwise import Pointwise
from fusewright.schedules.common.reduction import Axes, Masked
from fusewright.schedules.common.schedule import power_within, steps

THREADS_PER_SM = 512  # This many in flight hide the latency of memory.


@dataclass(frozen=True)
class GpuPointwise(Pointwise):
    strips: int
    team: int = 1  # This many threads share one row.

    @property
    def threads(self) -> int:
        return self.strips * self.team

    @property
    def strip_columns(self) -> Index:
        return self.width

    def emit(self, k: Builder, arguments: Arguments) -> None:
        total, number = volume(self.grid), k.workgroup * self.strips + k.thread % self.strips
        even = total % self.strips == 0
        # The threads of a warp take a patch of transposed tiles, so that both loads and stores cover whole lines.
        patch = [gcd(common_factor(n), most) for n, most in zip(self.grid[-2:], (8, 16))]
        *rows, strip = self.place(k.opaque(number if even else minimum(number, total - 1)), *patch)
        first, whole = strip * self.width, self.columns % self.width == 0
        exists = predicate(even or number < total, whole or first + lane(self.width) < self.columns)
        self.emit_tile(k, Access(arguments, self.region), rows, first, self.width, exists, k.thread // self.strips)

    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        if self.team == 1:
            yield from super().along_row(k, member)
            return
        length = self.axes.size(self.axes.reduced)
        for start, size in steps(k, length, self.team, isinstance(length, int) and length <= 16 * self.team):
            yield self.axes.locate(start + member, self.axes.reduced), predicate(member < size)

    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        return across_threads(k, fn, partial, self.team, self.strips)


def vector_width(region: Region, context: Context, extent: Index) -> int:
    """Count the lanes in one full-width access to the narrowest large tensor, as far as they divide the extent."""
    tensors = [x for x in (*region.inputs, *region.stored) if x.stage is Stage.RUN] or region.stored
    return gcd(min(8, max(context.hardware.lanes(context.stored_type(x)) for x in tensors)), common_factor(extent))


def pointwise(region: Region, context: Context, axes: Axes, column_axes: int) -> list[GpuPointwise]:
    hardware, outer = context.hardware, axes.kept[: len(axes.kept) - column_axes]
    length = size_hint(axes.size(axes.reduced))
    width = vector_width(region, context, axes.size(axes.kept[len(outer) :]))
    windowed = bool(outer) and 1 < length <= 64 and len(region.anchors) == 1
    shortest, wanted = max(1, bounds(axes.domain[outer[-1]])[0]) if windowed else 1, hardware.cores * THREADS_PER_SM

    def estimate(x: GpuPointwise) -> tuple[float, str]:
        crowd = size_hint(axes.size(axes.kept)) // x.width // shortest * -(-shortest // x.height) * x.team
        serial = -(-length // x.team) * (x.height + 2) * (x.width + 3) + 40 * (x.team > 1) + 60
        cramped = 1 + windowed * max(0, x.width - 4) / 8  # A wide window leaves registers for few threads.
        misfit = abs(x.threads.bit_length() - (9 if crowd > 2 * wanted else 8))  # A workgroup takes 0.15 us to start.
        return serial * cramped * (1 + 2 * crowd / wanted) * (1 + 0.02 * misfit), x.name

    teams = [n for n in (1, 4, 8, 16, 32) if n == 1 or (2 * n <= length > 16 and hardware.has_shared_memory)]
    sizes, most_values = {min(n, hardware.max_threads) for n in (64, 128, 256)}, 32 if hardware.has_shared_memory else 8
    found = (
        GpuPointwise(context, region, column_axes, lanes, height, threads // team, team=team)
        for lanes, height, team, threads in product({max(1, width >> i) for i in range(3)}, (1, 2, 4, 7), teams, sizes)
        if height <= shortest and height * lanes <= most_values and team < threads and 1 in (team, height)
    )
    return sorted(found, key=estimate)


def transpositions(region: Region, context: Context, axes: Axes) -> list[GpuPointwise]:
    """A result that lies otherwise than what it is computed from is made in squares, transposed in registers."""
    transposed = axes.transposed(region, context)
    if transposed is None or size_hint(rows := transposed.size(transposed.kept[-2:-1])) < 32:
        return []
    width = vector_width(region, context, transposed.size(transposed.kept[-1:]))
    height = min(8, 32 // context.stored_type(region.stored[0]).itemsize, power_within(bounds(rows)[0]))
    sizes = dict.fromkeys(min(n, context.hardware.max_threads) for n in (128, 256)) if min(width, height) > 1 else ()
    return [GpuPointwise(context, region, 1, width, height, threads, transposed=True) for threads in sizes]
