"""Reductions down the columns of a tensor that is too large for the cache, as in a softmax over an image's channels.

Going down one vector of columns at a time would take a few bytes from every page. So a task has a strip of columns,
crosses it with a few rows at a time, and has its accumulators in shared memory.

              <--- strip: up to 1,024 --->
    4 rows    [ --> --> --> --> --> -->  ] . . . . .
              [ --> --> --> --> --> -->  ] . . . . .
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import F32
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.primitives import Windows
from fusewright.index import Index, Point, Shape, bounds, ceil_div, flatten, minimum, size_hint, unflatten
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.ir import Reg, Variable
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.access import Access, Location
from fusewright.schedules.common.accumulator import BLOCK_TERMS, Accumulator
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.reduction import Aside, Axes, Coordinates, Masked, Reductions
from fusewright.schedules.common.schedule import in_vectors, length_of_part
from fusewright.schedules.cpu.pointwise import vector_width

LONGEST_STRIP = 1024  # This many columns are a page of each row.


@dataclass(frozen=True)
class ColumnReduction(Reductions):
    span: int  # The columns are this many of the last kept axes, taken as one.
    width: int
    strip: int
    height: int  # This many rows are read side by side.

    @cached_property
    def outer(self) -> tuple[int, ...]:
        return self.axes.kept[: -self.span]

    @cached_property
    def inner(self) -> tuple[int, ...]:
        return self.axes.kept[-self.span :]

    @property
    def grid(self) -> Shape:
        return *self.axes.shape(self.outer), ceil_div(self.axes.size(self.inner), self.strip)

    @property
    def pays(self) -> bool:
        """Whether the rows are wide and too many for the cache, and yet it holds a strip that is read again."""
        length, columns = (size_hint(self.axes.size(axes)) for axes in (self.axes.reduced, self.inner))
        room = self.hardware.shared_bytes // 4
        wide = columns >= 4 * self.width and length > 4 and length * columns > room
        return wide and (len(self.passes) == 1 or length * self.strip <= 2 * room)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        axes, access, length = self.axes, Access(arguments, self.region), self.axes.size(self.axes.reduced)
        *rows, number = unflatten(k.workgroup, self.grid)
        columns, first = axes.size(self.inner), k.opaque(number) * self.strip
        count = length_of_part(first, self.strip, columns)
        bands, finished = ceil_div(length, self.height), dict[Value, Buffer]()

        def across() -> Iterator[tuple[Index, Masked, dict[Value, Reg]]]:
            """Give each vector's place in the strip and in the domain, and the results of earlier passes for it."""
            for place, exists in in_vectors(k, count, self.width):
                where = dict(zip(self.outer, rows)) | axes.locate(first + place, self.inner)
                known = {anchor: memory.load(k, buffer, place) for anchor, buffer in finished.items()}
                yield place, (where, exists), known

        def down(top: Index) -> Iterator[Coordinates]:
            for i in k.loop(minimum(self.height, length - top)):
                yield axes.locate(top + i, axes.reduced)

        for anchors in self.passes:
            totals = {anchor: Accumulator(k, anchor, self.width, bounds(length)[1]) for anchor in anchors}
            partials = {x.partial: k.shared(x.partial.dtype, self.strip) for x in totals.values()}
            carried = {x.total: k.shared(x.total.dtype, self.strip) for x in totals.values() if x.total}
            waiting, kept = partials | carried, self.set_aside(k, access, anchors, first)
            for vector in k.loop(self.strip // self.width):
                for variable, buffer in waiting.items():
                    memory.store(k, buffer, vector * self.width + lane(self.width), variable.initial)
            for band in k.loop(bands):
                for place, (where, exists), known in across():
                    with _resumed(k, partials, place):
                        for row in down(band * self.height):
                            if anchors is self.passes[-1]:
                                self.look_ahead(access, axes.point(where | row), self.strip)
                            self.accumulate(access, totals, axes.point(where | row), exists, (), known, kept)
                if carried:  # Blocks are counted from the end, so that the last band ends one.
                    with k.when((bands - 1 - band) % max(1, BLOCK_TERMS // self.height) < 1):
                        for vector in k.loop(self.strip // self.width):
                            with _resumed(k, waiting, vector * self.width + lane(self.width)):
                                for total in totals.values():
                                    total.carry()
            access.set_aside |= kept
            finished |= {anchor: waiting[x.total or x.partial] for anchor, x in totals.items()}
        per_row, wide = self.results
        for _, (where, exists), known in across() if per_row else ():
            access.store(access.results(axes.point(where), known, exists, per_row))
        for band in k.loop(bands if wide else 0):
            for _, (where, exists), known in across():
                for row in down(band * self.height):
                    access.store(access.results(axes.point(where | row), known, exists, wide))

    def set_aside(self, k: Builder, access: Access, anchors: Sequence[Value], first: Index) -> Aside:
        axes, pitch = self.axes, self.strip + 16  # The padding puts the rows in different sets of the cache.
        size = room_for(axes.size(axes.reduced), self.hardware) * pitch

        def address(point: Point) -> Index:
            row, column = (flatten([point[a] for a in own], axes.shape(own)) for own in (axes.reduced, self.inner))
            return row * pitch + column - first

        wanted = self.worth_keeping(access, anchors) if size_hint(size) <= self.hardware.shared_bytes else []
        return {value: Location(k.shared(F32, size), address) for value in wanted}


def column_reductions(region: Region, context: Context, axes: Axes) -> list[ColumnReduction]:
    windowed = any(isinstance(x.op, Windows) for x in (*region.places, *region.inlined))
    if windowed or not axes.reduced or axes.innermost in axes.reduced:
        return []
    order = context.layouts.order(region.anchors[0].operands[0])
    span = sum(axis in axes.kept for axis in order[order.index(axes.reduced[-1]) :])
    columns = max(1, size_hint(axes.size(axes.kept[-span:])))
    width = min(4 * vector_width(region, context), context.hardware.max_lanes)
    tasks = -(-context.hardware.cores // max(1, size_hint(axes.size(axes.kept[:-span]))))
    tasks *= -(-columns // (tasks * LONGEST_STRIP))
    strip = -(-columns // (tasks * width)) * width
    return [ColumnReduction(context, region, span, width, strip, 1 if len(region.anchors) > 1 else 4)]


@contextmanager
def _resumed(k: Builder, buffers: dict[Variable, Buffer], place: Index) -> Iterator[None]:
    """A strip has more columns than there are registers, so its running results wait in memory between bands."""
    for variable, buffer in buffers.items():
        variable.value = memory.load(k, buffer, place)
    yield
    for variable, buffer in buffers.items():
        memory.store(k, buffer, place, variable.value)
