"""Sweeps with the vector lanes on an axis that is reduced: softmax and the norms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.index import (
    Index,
    Point,
    Shape,
    bounds,
    example,
    flatten,
    minimum,
    substitute,
    unproven,
)
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block, RowSchedule, nest, steps
from fusewright.schedules.sweep import Cell, Sweep
from fusewright.schedules.tensors import Location

VALUES_IN_REGISTERS = 64  # of a row, for each thread; a row that fits is loaded only once


@dataclass(frozen=True)
class Rows(Sweep, RowSchedule):
    span: int  # the lanes run over this many of the last reduced axes, taken as one
    width: int
    team: int  # threads that share one row
    teams: int  # in a group; on a CPU, the one thread is the only team
    rounds: int  # rows that each team takes in turn

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def row_space(self) -> tuple[Shape, Shape]:
        return (), tuple(self.group.domain[axis] for axis in self.row_axes)

    @cached_property
    def row_axes(self) -> list[int]:
        assert isinstance(self.group.kind, p.Reduce)
        return [axis for axis in range(len(self.group.domain)) if axis not in self.group.kind.axes]

    @property
    def block_rows(self) -> int:
        return self.teams * self.rounds

    def block_seconds(self) -> float:
        return self.instructions() * max(1, self.threads // 128) * 1e-9

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        threaded = self.hardware.threaded
        if example(self.groups) > 2 * self.hardware.units:
            k.load_late()  # the registers are better spent on more groups
        for turn in k.loop(self.rounds if threaded else block.count, unroll=threaded and self.rounds <= 2):
            number, last = turn * self.teams + k.thread // self.team, block.size - 1
            point, exists = block.row(minimum(number, last) if threaded else number, 0 if threaded else 1)
            exists += unproven([last - number]) * threaded  # a chain's block can have fewer rows than there are teams
            self.sweep(k, access, [(dict(zip(self.row_axes, point)), exists)], k.thread % self.team, self.width)

    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        reduced = self.axes.reduced
        outer, inner = reduced[: len(reduced) - self.span], reduced[len(reduced) - self.span :]
        length, offset = self.axes.size(inner), member * self.width + lane(self.width)
        in_registers = isinstance(length, int) and length <= VALUES_IN_REGISTERS * self.team and self.hardware.threaded
        for point in nest(k, self.axes.shape(outer)):
            for start, size in steps(k, length, self.team * self.width, in_registers):
                yield dict(zip(outer, point)) | self.axes.locate(start + offset, inner), unproven([size - 1 - offset])

    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        return [across_threads(k, fn, across_lanes(k, fn, partial), self.team) for partial in partials]

    def look_ahead(self, k: Builder, access: Access, point: Point) -> None:
        """A core's own prefetcher stops between passes, so ask for the next row, and for this row's results."""
        if not self.hardware.threaded and len(self.group.anchors) > 1:
            for number in range(0, self.width, 16):
                access.prefetch(substitute(point, {"@lane": number}), ahead=self.axes.size(self.axes.reduced))

    def keep(self, k: Builder, value: Value) -> Location | None:
        reduced, group = self.axes.reduced, self.group
        longest = bounds(self.axes.size(reduced))[1]
        readers = sum(value in member.operands for member in (*group.places, *group.inlined))
        worthwhile = value in group.places and value.dtype == F32 and readers > 1
        if self.hardware.threaded or not worthwhile or longest > self.hardware.fast_bytes:  # the shared cache will do
            return None
        shape = self.axes.shape(reduced)
        return Location(k.fast(F32, longest), lambda point: flatten([point[axis] for axis in reduced], shape))
