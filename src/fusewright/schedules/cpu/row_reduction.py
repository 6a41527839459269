"""Row reductions on a CPU. A row stays in the cache from one pass to the next."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.dtypes import F32, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.index import Index, at, flatten, size_hint
from fusewright.kernel.builder import Builder, room_for
from fusewright.kernel.collective import across_lanes
from fusewright.kernel.ir import Reg
from fusewright.schedules.common.access import Access, Location
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.reduction import Axes, Masked
from fusewright.schedules.common.row_reduction import RowReduction
from fusewright.schedules.common.schedule import Block, in_vectors, nest, power_within, steps
from fusewright.schedules.cpu.pointwise import rows_per_task, vector_width

LONG_ROW = 1024  # A few copies of a longer one crowd a core's first-level cache.


@dataclass(frozen=True)
class CpuRowReduction(RowReduction):
    rows: int
    together: int  # This many short rows are taken at once, so that one need not wait for another's results.

    @property
    def block_m(self) -> int:
        return self.rows

    @property
    def lanes(self) -> int:
        """An accumulator has this many. Each step's vectors are folded into one, which leaves registers for the
        work."""
        widest = max(arithmetic(x.dtype).itemsize for x in self.region.anchors)
        return min(self.width, self.hardware.vector_bytes // max(4, widest))

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        for start, size in steps(k, block.count, self.together):
            at_once = self.together if size == self.together else 1
            for first in k.loop(size // at_once):
                points = [block.row(start + first + i)[0] for i in range(at_once)]
                self.emit_rows(k, access, [(dict(zip(self.row_axes, point)), ()) for point in points], 0, self.lanes)

    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        outer, inner = self.loops
        for point in nest(k, self.axes.shape(outer)):
            for start, size in steps(k, self.axes.size(inner), self.width):
                width = self.width if size == self.width else self.lanes
                for offset, mask in in_vectors(k, size, width, unroll=True):
                    yield dict(zip(outer, point)) | self.axes.locate(start + offset, inner), mask

    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        return across_lanes(fn, partial)

    def keep(self, k: Builder, access: Access, value: Value) -> Location | None:
        reduced, (_, wide) = self.axes.reduced, self.results
        room, shape = room_for(self.axes.size(reduced), self.hardware), self.axes.shape(reduced)
        longest = size_hint(room)
        if longest > LONG_ROW and len(wide) == 1 and value is self.passes[-1][0].operands[0]:
            # A long row goes where its results will, which leaves the cache one row less to hold.
            place, result = self.region.places[wide[0]], access.destinations(wide[0])[0]
            if result.buffer.dtype == F32 and not place.valid:
                return Location(result.buffer, lambda point: result.address(at(place.point, point)))
        if longest > self.hardware.shared_bytes:  # Up to here, the cache that the cores share will do.
            return None
        return Location(k.shared(F32, room), lambda point: flatten([point[axis] for axis in reduced], shape))


def row_reduction(
    region: Region, context: Context, span: int | None = None, rows: int | None = None
) -> CpuRowReduction:
    """A stage of a chain is told its rows, and has its lanes on all reduced axes."""
    axes, width = Axes.of(region, context), vector_width(region, context)
    if rows is None:
        total = size_hint(axes.size(axes.kept))
        # An open number of rows may well be small, and then needs small tasks to keep the cores busy.
        many = total if isinstance(axes.size(axes.kept), int) else total // 4
        share = size_hint(rows_per_task(many, 4 * size_hint(axes.size(axes.reduced)), context))
        rows = min(max(1, total), -(-share // 4) * 4 if share > 2 else share)
    span = span or len(axes.reduced)
    vectors = size_hint(axes.size(axes.reduced[-span:])) // width
    together = 1 if len(region.anchors) == 1 or vectors > 48 else 2 if vectors > 12 else 4
    together = min(together, power_within(rows))
    width *= min(2 if together == 4 else 4, power_within(vectors))
    return CpuRowReduction(context, region, span, min(width, context.hardware.max_lanes), rows, together)
