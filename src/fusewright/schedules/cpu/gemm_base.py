"""What a CPU's GEMMs and GEMVs share: register tiles of M0 rows, and staging the left operand."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import DType
from fusewright.graph import topological
from fusewright.graph.primitives import Concat
from fusewright.index import Index, Mask, Point, ceil_div, flatten, predicate, specialise, unflatten, volume
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.ops import Buffer, Load, Op
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.gemm import GemmSchedule
from fusewright.schedules.common.schedule import Block, nest, steps

SHORT_RUN = 16  # A window whose pixels have no more channels than this has its taps unrolled.
MOST_UNROLLED = 64  # A row with seams is staged without a loop if it has at most so many vectors.


@dataclass(frozen=True)
class CpuGemm(GemmSchedule):
    m0: int
    width: int  # It is N0, in a unit that `n0` knows.
    tiles: int  # A task has this many tiles of M0 rows.
    panels: int  # It has this many panels of N0 columns.

    @property
    def n0(self) -> int:
        return self.width

    @property
    def block_m(self) -> int:
        return self.tiles * self.m0

    @property
    def column_blocks(self) -> Index:
        return ceil_div(self.gemm.n, self.panels * self.n0)

    @property
    def lanes(self) -> int:
        return self.gemm.lanes

    @property
    def lhs_type(self) -> DType:
        return self.context.operand_type(self.gemm.lhs) if self.gemm.dot else self.gemm.accumulator_type

    def seconds(self) -> float:
        """Cores never keep pace exactly, and the smaller the tasks, the less one waits for another at the end."""
        return (self.waves + 0.1 * (self.hardware.cores > 1)) * self.block_seconds()

    def seconds_of(self, slots: float) -> float:
        """Convert issue slots to seconds of the whole processor."""
        return slots * 2 * self.lanes / self.hardware.flops

    def along_k(self, k: Builder, lanes: int, short: bool = False) -> Iterator[tuple[Point, Mask]]:
        """Loop over K a vector at a time. The taps of a window with `short` runs of channels are unrolled."""
        k_shape = self.gemm.k_shape or (1,)
        axes = 2 if short and self.has_rows_of_taps else 1
        for outer in nest(k, k_shape[:-axes], unroll=9 if short else 1):
            for start, size in steps(k, volume(k_shape[-axes:]), lanes, unroll=short or self.has_seams):
                width = size if isinstance(size, int) else lanes
                point = *outer, *unflatten(start + lane(width), k_shape[-axes:])
                yield point[: len(self.gemm.k_shape)], predicate(lane(width) < size)

    @cached_property
    def has_seams(self) -> bool:
        """Whether a row of the left operand is put together from parts, and short enough to unroll. Each vector then
        knows its part, and does not have to read them all."""
        short = self.gemm.k_shape[-1:] == (self.gemm.k,) and self.gemm.k in range(MOST_UNROLLED * self.lanes + 1)
        computed = topological([self.gemm.lhs], self.region.inlined.__contains__) if short else ()
        return any(isinstance(x.op, Concat) and x in self.region.inlined for x in computed)

    def any_row(self, k: Builder) -> Point:
        shape = self.gemm.batch + self.gemm.m_shape
        return tuple(k.symbol(k.here(Op.WORKGROUP, (), k.index_type), extent) for extent in shape)

    @property
    def has_rows_of_taps(self) -> bool:
        """Whether one load takes the channels of several neighbouring taps."""
        *outer, taps, channels = (1, 1, *self.gemm.k_shape)[-max(2, len(self.gemm.k_shape)) :]
        if not self.gemm.dot or taps not in range(2, SHORT_RUN) or channels not in range(1, SHORT_RUN):
            return False
        access = self.probe()
        point = (
            *self.any_row(access.k),
            *(0 for _ in outer),
            *unflatten(lane(specialise(taps * channels)), (taps, channels)),
        )
        element = self.operand(access, self.gemm.lhs, point, (), self.lhs_type)
        return element.kind is Load and len(element.args) == 1

    def stage_lhs(
        self, k: Builder, access: Access, block: Block, lanes: int, short: bool = False, padding: int | None = None
    ) -> tuple[Buffer, Index]:
        """Compute a block's rows of the left operand into shared memory, and return that buffer and its pitch.

        Its producers then run a vector at a time, and once for all columns.
        """
        gemm, dtype = self.gemm, self.lhs_type
        pitch = ceil_div(room_for(gemm.k, self.hardware), lanes) * lanes + (padding or CACHE_LINE // dtype.itemsize)
        staged = k.shared(dtype, self.block_m * pitch)
        for number in k.loop(self.staged_rows(block)):
            with k.when(gemm.k % gemm.k_multiple > 0):  # An instruction reads past the end of the row.
                end = gemm.k // gemm.k_multiple * gemm.k_multiple + lane(gemm.k_multiple)
                memory.store(k, staged, self.staged_address(number, end, pitch), k.const(0, dtype))
            for point, mask in self.along_k(k, lanes, short):
                element = self.operand(access, gemm.lhs, block.row(number, self.m0)[0] + point, mask, dtype)
                memory.store(k, staged, self.staged_address(number, flatten(point, gemm.k_shape), pitch), element)
        return staged, pitch

    def staged_rows(self, block: Block) -> Index:
        return ceil_div(block.count, self.m0) * self.m0

    def staged_address(self, number: Index, kk: Index, pitch: Index) -> Index:
        return number * pitch + kk


def even_parts(total: int) -> list[int]:
    """List sizes that cut `total` into nearly equal parts."""
    counts = [n << shift for n in (2, 3) for shift in range(total.bit_length())]
    return sorted({-(-total // count) for count in (1, 5, 7, *counts)})
