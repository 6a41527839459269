"""Elementwise work and reductions: sweeps over the domain, one for each reduction and one for the results.

`Cells` puts the vector lanes on an axis that is kept (maps, pools, depthwise convolutions), and `Rows` on one that is
reduced (softmax, norms).
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from fusewright.dtypes import F32, arithmetic, is_float
from fusewright.functions import Fn, identity
from fusewright.fusion.group import Group
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.index import (
    Index,
    Mask,
    Point,
    Shape,
    bounds,
    ceil_div,
    example,
    flatten,
    minimum,
    unflatten,
    unproven,
    variables,
    volume,
)
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access, Result, tail_of
from fusewright.schedules.base import Block, RowSchedule, Schedule, nest, steps, waves
from fusewright.schedules.tensors import Context, Location, Tensors

Coordinates = dict[int, Index]  # of some axes of the domain
Cell = tuple[Coordinates, Mask]  # one row: the kept coordinates, and whether it is to be stored

WINDOW_UNROLL = 32
PLAIN_SUM_TERMS = 16384  # for one thread; more could lose a float32 sum its fourth digit
VALUES_IN_REGISTERS = 64  # of a row, for each thread; a row that fits is loaded only once


@dataclass(frozen=True)
class Axes:
    """The axes of a group's domain that are longer than 1, by role, each in memory order."""

    domain: Shape
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    mixed: tuple[int, ...]  # by a Transform
    innermost: int | None

    @staticmethod
    def of(group: Group, context: Context) -> "Axes":
        kind = group.kind
        whole = (x for x, place in group.places.items() if x.shape == group.domain and x in group.stored)
        model = group.anchors[0].operands[0] if isinstance(kind, p.Reduce) else next(whole, next(iter(group.places)))
        layout = context.layouts.order(group.anchors[0] if isinstance(kind, p.Transform) else model)
        order = [axis for axis in layout if group.domain[axis] != 1]
        special = kind.axes if isinstance(kind, p.Reduce | p.Transform) else ()
        kept = tuple(axis for axis in order if axis not in special)
        reduced = tuple(axis for axis in order if axis in special) if isinstance(kind, p.Reduce) else ()
        return Axes(
            group.domain, kept, reduced, special if isinstance(kind, p.Transform) else (), order[-1] if order else None
        )

    def shape(self, axes: Sequence[int]) -> Shape:
        return tuple(self.domain[axis] for axis in axes)

    def size(self, axes: Sequence[int]) -> Index:
        return volume(self.shape(axes))

    def locate(self, position: Index, axes: Sequence[int]) -> Coordinates:
        return dict(zip(axes, unflatten(position, self.shape(axes))))

    def point(self, coordinates: Coordinates) -> Point:
        return tuple(coordinates.get(axis, 0) for axis in range(len(self.domain)))


class Sweep:
    """The passes over a set of rows, whichever way the lanes lie."""

    context: Context
    group: Group

    @cached_property
    def axes(self) -> Axes:
        return Axes.of(self.group, self.context)

    @abstractmethod
    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        """Loops over one team member's share of the reduced axes."""

    @abstractmethod
    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        """The result of each row, from one thread's partial results."""

    def keep(self, k: Builder, value: Value) -> Location | None:
        """Somewhere to keep a reduction's operand for later passes, if computing it again would cost more."""
        return None

    def sweep(self, k: Builder, access: Access, cells: Sequence[Cell], member: Index, lanes: int) -> None:
        axes, group = self.axes, self.group
        known: list[dict[Value, Reg]] = [{} for _ in cells]
        for anchor in group.anchors:
            assert isinstance(anchor.op, p.Reduce)
            fn, operand, dtype = anchor.op.fn, anchor.operands[0], arithmetic(anchor.dtype)
            totals = [k.variable(k.const(identity(fn, dtype), dtype, lanes)) for _ in cells]
            lengthy = example(axes.size(axes.reduced)) > PLAIN_SUM_TERMS * (bounds(member)[1] + 1)
            excess = {total: k.variable(k.read(total)) for total in totals if lengthy and fn is Fn.ADD and dtype == F32}
            kept = self.keep(k, operand) if operand not in access.set_aside else None
            for inner, present in self.along_row(k, member):
                for (outer, exists), total, results in zip(cells, totals, known):
                    point = axes.point(outer | inner)
                    x = access.load(operand, point, unproven(tail_of(exists) + present), results)
                    if kept:
                        memory.store(k, kept.buffer, kept.address(point), x, present)
                    x = k.apply(Fn.WHERE, k.holds(present), x, identity(fn, dtype)) if present else x
                    if excess:
                        math.add_compensated(k, total, excess[total], x)
                        continue
                    fused = fn is Fn.ADD and x.op is Fn.MUL and is_float(dtype)
                    so_far = k.read(total)
                    k.assign(total, k.apply(Fn.FMA, *x.args, so_far) if fused else math.call(k, fn, so_far, x))
            if kept:
                access.set_aside[operand] = kept
            for result, results in zip(self.combine(k, fn, [k.read(total) for total in totals]), known):
                results[anchor] = result
        names = {f"#{axis}" for axis in axes.reduced}
        wide = [x for x in group.stored if any(var.name in names for var in variables(*group.places[x].point))]
        per_row = [x for x in group.stored if x not in wide]
        ready: list[Result] = []
        for (outer, exists), results in zip(cells, known):
            ready += access.results(axes.point(outer), results, unproven((*exists, -member)), per_row)
        access.store(ready)
        for inner, present in self.along_row(k, member) if wide else ():
            for (outer, exists), results in zip(cells, known):
                access.store(access.results(axes.point(outer | inner), results, exists + present, wide, present))
        access.set_aside.clear()

    def instructions(self) -> float:
        """What one thread executes, found by writing the kernel."""
        assert isinstance(self, Schedule)
        return self.trace()[0].finish("probe").body.cost()


@dataclass(frozen=True)
class Cells(Sweep, Schedule):
    group: Group
    span: int  # the lanes run over this many of the last kept axes, taken as one
    width: int
    repeat: int  # neighbouring rows computed together, so that overlapping windows share their loads
    share: int  # rows of a CPU task, or vectors of a GPU group
    team: int = 1  # threads that share one row

    @property
    def threads(self) -> int:
        return self.share * self.team if self.hardware.threaded else 1

    @cached_property
    def outer(self) -> tuple[int, ...]:
        return self.axes.kept[: len(self.axes.kept) - self.span]

    @cached_property
    def columns(self) -> Index:
        return self.axes.size(self.axes.kept[len(self.outer) :])

    @cached_property
    def piece(self) -> Index:
        """Columns that go together: a vector on a GPU; on a CPU a whole row, unless that is too much for one task."""
        if self.hardware.threaded:
            return self.width
        longest = max(self.width, 16384 // example(self.axes.size(self.axes.reduced) + 1) // self.width * self.width)
        few_rows = example(self.axes.size(self.outer)) < 4 * self.hardware.units
        return longest if few_rows and example(self.columns) > longest else self.columns

    @cached_property
    def grid(self) -> Shape:
        rows = list(self.axes.shape(self.outer))
        if rows:
            rows[-1] = ceil_div(rows[-1], self.repeat)
        return *rows, 1 if self.piece == self.columns else ceil_div(self.columns, self.piece)

    @property
    def groups(self) -> Index:
        return ceil_div(volume(self.grid), self.share) if self.columns != 0 else 0

    def seconds(self) -> float:
        return waves(self.groups, self.hardware) * self.instructions() * max(1, self.threads // 128) * 1e-9

    def emit(self, k: Builder, tensors: Tensors) -> None:
        access, total = Access(tensors, self.group), volume(self.grid)
        if self.hardware.threaded:
            position = k.group * self.share + k.thread % self.share
            exists = () if total % self.share == 0 else (total - 1 - position,)
            *rows, piece = unflatten(k.opaque(minimum(position, total - 1) if exists else position), self.grid)
            k.release()
            self.emit_vector(k, access, rows, piece * self.width, self.width, self.columns % self.width != 0, exists)
            return
        for i in k.loop(minimum(self.share, total - k.group * self.share)):
            *rows, piece = unflatten(k.opaque(k.group * self.share + i), self.grid)
            first = piece * self.piece
            extent = self.piece if self.columns % self.piece == 0 else minimum(self.piece, self.columns - first)
            for start, size in steps(k, extent, self.width):
                exact = isinstance(size, int)
                self.emit_vector(
                    k, access, rows, first + start, size if isinstance(size, int) else self.width, not exact
                )

    def emit_vector(
        self,
        k: Builder,
        access: Access,
        rows: Sequence[Index],
        first: Index,
        width: int,
        ragged: bool,
        exists: Mask = (),
    ) -> None:
        column = first + lane(width)
        if ragged:
            exists += (self.columns - 1 - column,)
        where = dict(zip(self.outer, rows)) | self.axes.locate(column, self.axes.kept[len(self.outer) :])
        cells = [(where, exists)]
        if self.repeat > 1:
            # The last tile moves back to end at the edge, and does not store the rows it shares with the one before.
            axis, own = self.outer[-1], rows[-1] * self.repeat
            extent = self.axes.domain[axis]
            start = own if extent % self.repeat == 0 else k.opaque(minimum(own, extent - self.repeat))
            cells = [(where | {axis: start + i}, exists + unproven([start + i - own])) for i in range(self.repeat)]
        if self.axes.mixed:
            self.transform(k, access, *cells[0])
        else:
            self.sweep(k, access, cells, k.thread // self.share if self.team > 1 else 0, width)

    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        reduced = self.axes.reduced
        if self.team == 1:
            for point in nest(k, self.axes.shape(reduced), WINDOW_UNROLL):
                yield dict(zip(reduced, point)), ()
            return
        length = self.axes.size(reduced)
        for start, size in steps(k, length, self.team, isinstance(length, int) and length <= 16 * self.team):
            yield self.axes.locate(start + member, reduced), unproven([size - 1 - member])

    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        return [across_threads(k, fn, partial, self.team, self.share) for partial in partials]

    def transform(self, k: Builder, access: Access, where: Coordinates, exists: Mask) -> None:
        """Apply the matrix along one axis after another, to a block held in registers."""
        (anchor,), mixed = self.group.anchors, self.axes.mixed
        assert isinstance(anchor.op, p.Transform)
        matrix = anchor.op.matrix
        block = {
            taps: access.load(anchor.operands[0], self.axes.point(where | dict(zip(mixed, taps))), tail_of(exists))
            for taps in product(range(len(matrix[0])), repeat=len(mixed))
        }
        for _ in mixed:  # each round consumes the first axis and appends its replacement
            lines = {taps[1:]: [block[i, *taps[1:]] for i in range(len(matrix[0]))] for taps in block if taps[0] == 0}
            block = {
                (*rest, i): _weighted(k, row, line) for rest, line in lines.items() for i, row in enumerate(matrix)
            }
        for taps, result in block.items():
            access.store(access.results(self.axes.point(where | dict(zip(mixed, taps))), {anchor: result}, exists))


def _weighted(k: Builder, weights: Sequence[float], values: Sequence[Reg]) -> Reg:
    (scale, total), *others = sorted(((w, x) for w, x in zip(weights, values) if w), key=lambda term: term[0] != 1)
    total = total if scale == 1 else k.apply(Fn.MUL, total, scale)
    for weight, x in others:
        total = (
            k.apply(Fn.ADD if weight > 0 else Fn.SUB, total, x)
            if abs(weight) == 1
            else k.apply(Fn.FMA, x, weight, total)
        )
    return total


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
        if block.last_stage:
            k.release()
        for turn in k.loop(self.rounds if threaded else block.count, unroll=threaded and self.rounds <= 2):
            point, exists = block.row(turn * self.teams + k.thread // self.team, 0 if threaded else 1)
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

    def keep(self, k: Builder, value: Value) -> Location | None:
        reduced, group = self.axes.reduced, self.group
        longest = bounds(self.axes.size(reduced))[1]
        readers = sum(value in member.operands for member in (*group.places, *group.inlined))
        worthwhile = value in group.places and value.dtype == F32 and readers + (value in group.stored) > 1
        if self.hardware.threaded or not worthwhile or longest * 8 > self.hardware.fast_bytes:
            return None
        shape = self.axes.shape(reduced)
        return Location(k.fast(F32, longest), lambda point: flatten([point[axis] for axis in reduced], shape))
