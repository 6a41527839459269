"""What a CPU's GEMMs and GEMVs share: register tiles of M0 rows, and staging the left operand."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import DType
from fusewright.index import Index, Mask, Point, ceil_div, flatten, predicate
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.ops import Buffer
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.gemm import GemmSchedule
from fusewright.schedules.common.schedule import Block, nest, steps

SHORT_RUN = 16  # A window whose pixels have no more channels than this has its taps unrolled.


@dataclass(frozen=True)
class CpuGemm(GemmSchedule):
    m0: int
    width: int  # It is N0, in a unit that `n0` knows.
    tiles: int  # A task has so many tiles of M0 rows.
    panels: int  # It has so many panels of N0 columns.

    @property
    def n0(self) -> int:
        return self.width

    @property
    def block_m(self) -> int:
        return self.tiles * self.m0

    @property
    def column_blocks(self) -> Index:
        return ceil_div(self.gemm.n, self.panels * self.n0)

    @cached_property
    def lanes(self) -> int:
        return self.hardware.lanes(self.gemm.accumulator_type)

    @property
    def lhs_type(self) -> DType:
        return self.gemm.lhs.dtype if self.gemm.dot else self.gemm.accumulator_type

    def seconds_of(self, slots: float) -> float:
        """Convert issue slots to seconds of the whole processor."""
        return slots * 2 * self.lanes / self.hardware.flops

    def along_k(self, k: Builder, lanes: int, short: bool = False) -> Iterator[tuple[Point, Mask]]:
        """Loop over K a vector at a time. The taps of a window with `short` runs of channels are unrolled."""
        for outer in nest(k, self.gemm.k_shape[:-1], unroll=9 if short else 1):
            for start, size in steps(k, self.gemm.k_shape[-1], lanes):
                width = size if isinstance(size, int) else lanes
                yield (*outer, start + lane(width)), predicate(lane(width) < size)

    def stage_lhs(
        self, k: Builder, access: Access, block: Block, lanes: int, short: bool = False, padding: int | None = None
    ) -> tuple[Buffer, Index]:
        """Compute a block's rows of the left operand into shared memory, and return that buffer and its pitch.

        Its producers then run a vector at a time, and once for all columns.
        """
        gemm, dtype = self.gemm, self.lhs_type
        pitch = ceil_div(room_for(gemm.k, self.hardware), lanes) * lanes + (padding or CACHE_LINE // dtype.itemsize)
        staged = k.shared(dtype, self.block_m * pitch)
        for number in k.loop(ceil_div(block.count, self.m0) * self.m0):
            self.pad_row(k, staged, number * pitch)
            for point, mask in self.along_k(k, lanes, short):
                element = self.operand(access, gemm.lhs, block.row(number, self.m0)[0] + point, mask, dtype)
                memory.store(k, staged, number * pitch + flatten(point, gemm.k_shape), element)
        return staged, pitch

    def pad_row(self, k: Builder, staged: Buffer, start: Index) -> None:
        """Fill what an instruction reads past the end of a staged row."""


def even_parts(total: int) -> list[int]:
    """List sizes that cut `total` into nearly equal parts."""
    counts = [n << shift for n in (2, 3) for shift in range(total.bit_length())]
    return sorted({-(-total // count) for count in (1, 5, 7, *counts)})
