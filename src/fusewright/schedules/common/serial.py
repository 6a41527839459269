"""Scans and scatters over [outer, n, inner]: work that has an order along the middle axis, and none across the others.

Each task owns a block of the result that no other touches, so there are no atomics and results are reproducible.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import I64, arithmetic
from fusewright.functions import identity
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.graph.views import varying_axes
from fusewright.index import Index, Mask, Point, Shape, bounds, ceil_div, minimum, predicate, size_hint, volume_hint
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.schedule import Schedule, in_vectors


@dataclass(frozen=True)
class Serial(Schedule):
    """A grid of tasks, each of which one thread takes from start to end."""

    region: Region

    @property
    def anchor(self) -> Value:
        return self.region.anchors[0]

    @property
    def lanes(self) -> int:
        return 1

    @property
    def elements(self) -> int:
        """This measures the work."""
        return volume_hint(self.region.domain)

    @abstractmethod
    def emit_task(self, k: Builder, access: Access, task: Point) -> None: ...

    def seconds(self) -> float:
        return self.elements * 1e-9


class Scan(Serial):
    """A task runs down a few neighbouring columns."""

    @property
    def columns(self) -> int:
        return 1

    @property
    def grid(self) -> Shape:
        outer, _, inner = self.region.domain
        return outer, ceil_div(inner, self.columns)

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        (outer, piece), inner = task, self.region.domain[2]
        whole, rest = inner // self.columns, inner % self.columns
        tail = predicate(piece >= whole, rest > 0), (whole, rest)
        for number, count in k.cases((piece < whole, (piece, self.columns)), tail):
            self.scan(k, access, outer, number * self.columns, count)

    def scan(self, k: Builder, access: Access, outer: Index, first: Index, count: Index) -> None:
        anchor, dtype, lanes = self.anchor, arithmetic(self.anchor.dtype), self.lanes
        assert isinstance(anchor.op, p.Scan)
        start = k.const(identity(anchor.op.fn, dtype), dtype, lanes)
        totals = {offset + lane(lanes): Variable(start) for offset in range(0, bounds(count)[1], lanes)}
        for i in k.loop(self.region.domain[1]):
            for column, total in totals.items():
                point, mask = (outer, i, first + column), predicate(column < count)
                so_far, element = total.value, access.load(anchor.operands[0], point, mask)
                total.value = result = math.call(anchor.op.fn, so_far, element)
                access.store(access.results(point, {anchor: result}, mask))


class Scatter(Serial):
    """A task copies its block of the data, and then goes through all indices for the updates that land in it."""

    @cached_property
    def whole_rows(self) -> bool:
        """Whether one index serves the whole inner axis, so that updates move in vectors."""
        return 2 not in varying_axes(self.anchor.operands[1])

    @property
    def columns(self) -> int:
        return 1

    @abstractmethod
    def parts(self, blocks: int) -> int:
        """Say into how many parts the middle axis is cut, if the other two make so many blocks."""

    @property
    def elements(self) -> int:
        assert isinstance(self.anchor.op, p.Scatter)
        return volume_hint(self.anchor.operands[2].shape) if self.anchor.op.in_place else super().elements

    @property
    def by_updates(self) -> bool:
        """Whether each task takes one update instead, wherever that lands."""
        return False

    @cached_property
    def grid(self) -> Shape:
        outer, across = self.region.domain[0], ceil_div(self.region.domain[2], self.columns)
        if self.by_updates:
            return outer, self.anchor.operands[2].shape[1], across
        return outer, max(1, self.parts(max(1, size_hint(outer * across)))), across

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        anchor, (outer, part, piece), (_, length, _) = self.anchor, task, self.region.domain
        assert isinstance(anchor.op, p.Scatter)
        data, indices, updates = anchor.operands
        rows = length if self.by_updates else ceil_div(length, self.grid[1])
        first = 0 if self.by_updates else part * rows
        for i in k.loop(0 if anchor.op.in_place else rows):
            with k.when(first + i < length):
                for column, mask in self.across(k, piece, self.lanes):
                    point = outer, first + i, column
                    access.store(access.results(point, {anchor: access.load(data, point, mask)}, mask))
        for i in [part] if self.by_updates else k.loop(updates.shape[1]):
            for column, mask in self.across(k, piece, self.lanes if self.whole_rows else 1):
                index = access.load(indices, (outer, i, 0 if self.whole_rows else column))
                row = access.checked(index, length)
                with k.when(row >= first, row < first + rows, length > 0), self.unless_faulty(k, index):
                    point, new = (outer, row, column), access.load(updates, (outer, i, column), mask)
                    if anchor.op.fn:
                        (result,) = access.destinations(anchor)
                        old = memory.load(k, result.buffer, result.address(point), mask)
                        new = math.call(anchor.op.fn, math.convert(old, new.dtype), new)
                    access.store(access.results(point, {anchor: new}, mask))

    def unless_faulty(self, k: Builder, index: Reg) -> AbstractContextManager[object]:
        """An index out of range stands for the first row, which must not be harmed if it is the caller's own."""
        assert isinstance(self.anchor.op, p.Scatter)
        if not self.anchor.op.in_place:
            return nullcontext()
        position, length = index.cast(I64), k.index(self.region.domain[1], I64)
        return k.when_any((position < length) & (position + length >= 0))

    def across(self, k: Builder, piece: Index, width: int) -> Iterator[tuple[Index, Mask]]:
        """Loop over the columns of a block."""
        first = piece * self.columns
        count = 1 if self.columns == 1 else minimum(self.columns, self.region.domain[2] - first)
        return ((first + column, mask) for column, mask in in_vectors(k, count, width))
