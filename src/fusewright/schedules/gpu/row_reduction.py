"""Row reductions on a GPU. A team of threads shares a row, which stays in their registers if it fits.

a row of 768 float16:    [ t0: 8 ][ t1: 8 ] ... [ t31: 8 ][ t0: 8 ] ...    Each thread takes three vectors.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.index import Index, minimum, predicate, size_hint
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads
from fusewright.kernel.ir import Reg
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.reduction import Axes, Masked
from fusewright.schedules.common.row_reduction import RowReduction
from fusewright.schedules.common.schedule import Block, nest, power_above, steps
from fusewright.schedules.gpu.pointwise import THREADS_PER_SM, vector_width

VALUES_IN_REGISTERS = 64  # A row that gives each thread no more than this is loaded only once.


@dataclass(frozen=True)
class GpuRowReduction(RowReduction):
    team: int  # This many threads share one row.
    teams: int
    rounds: int  # Each team takes this many rows, one after another.

    @property
    def threads(self) -> int:
        return self.team * self.teams

    @property
    def block_m(self) -> int:
        return self.teams * self.rounds

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        if self.waves > 2:
            k.load_late()  # The registers are better spent on more workgroups.
        for i in k.loop(self.rounds, unroll=self.rounds <= 2):
            number = i * self.teams + k.thread // self.team
            point, exists = block.row(minimum(number, block.size - 1), 0)
            row = dict(zip(self.row_axes, point)), predicate(exists, number < block.size)  # A chain's block may be low.
            self.emit_rows(k, access, [row], k.thread % self.team, self.width)

    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        (outer, inner), offset = self.loops, member * self.width + lane(self.width)
        in_registers = isinstance(length := self.axes.size(inner), int) and length <= VALUES_IN_REGISTERS * self.team
        for point in nest(k, self.axes.shape(outer)):
            for start, size in steps(k, length, self.team * self.width, in_registers):
                yield dict(zip(outer, point)) | self.axes.locate(start + offset, inner), predicate(offset < size)

    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        return across_threads(k, fn, across_lanes(fn, partial), self.team)


def row_reductions(region: Region, context: Context, axes: Axes, span: int) -> list[GpuRowReduction]:
    hardware, rows, length = context.hardware, size_hint(axes.size(axes.kept)), size_hint(axes.size(axes.reduced))
    width = vector_width(region, context, axes.size(axes.reduced[-span:]))
    vectors = -(-length // width)

    def estimate(x: GpuRowReduction) -> float:
        values, crowd = -(-vectors // x.team) * width, rows * x.team
        serial = values // width * (width + 4) * (1 if values <= 32 else 1.3 if values <= VALUES_IN_REGISTERS else 2)
        serial = serial + 3 * x.team.bit_length() + 30 * (x.team > WARP)
        scattered = 2 if x.team * width < 32 and x.team < vectors else 1
        misfit = abs(x.threads.bit_length() - (9 if crowd >= 2**16 else 8 if crowd > 2**13 else 7))
        return serial * (1 + 2 * crowd / (hardware.cores * THREADS_PER_SM)) * scattered * (1 + 0.01 * misfit)

    # Exchanging results through emulated shared memory is worth it only for a very long row.
    largest = hardware.max_threads if hardware.has_shared_memory else 16 if length > 4096 else hardware.warp
    found = (
        GpuRowReduction(context, region, len(axes.reduced) if width > 1 else span, width, team, threads // team, 1)
        for team in (1 << bits for bits in range(min(hardware.max_threads, power_above(vectors), largest).bit_length()))
        for threads in sorted({max(team, min(n, hardware.max_threads)) for n in (64, 128, 256)})
    )
    return sorted(found, key=estimate)


def chained_row_reduction(region: Region, context: Context, rows: int, threads: int) -> GpuRowReduction:
    """Make the stage of a chain that has blocks of so many rows and threads. The latter is a power of two."""
    axes, teams = Axes.of(region, context), min(power_above(rows), threads)
    length = axes.size(axes.reduced)
    width = max(vector_width(region, context, length), 4)  # A chain's rows start at whole vectors.
    while width > 1 and width * threads // teams > size_hint(length):
        width //= 2
    return GpuRowReduction(context, region, len(axes.reduced), width, threads // teams, teams, -(-rows // teams))
