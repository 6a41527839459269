"""The plain SIMT GEMM: each thread has a register tile, and reads its operands through the caches.

              across = 4 threads, N0 = 8
              t0 t1 t2 t3 t0 t1 t2 t3     A thread's vectors of 4 columns alternate with its neighbours',
down = 2      t0 t1 t2 t3 t0 t1 t2 t3     so that together they read and write whole lines.
M0 = 2        t4 t5 t6 t7 t4 t5 t6 t7
              t4 t5 t6 t7 t4 t5 t6 t7
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from fusewright.fusion.region import Region
from fusewright.graph.requests import TileSettings
from fusewright.index import Index, common_factor, size_hint, unflatten
from fusewright.kernel import math
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, join
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm, as_words, words_of_columns
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block, ranked
from fusewright.schedules.gpu.gemm import PANEL, SM_REGISTERS, Fragment, GpuGemm, Work, before

THREAD_COUNTS = 1, 2, 4, 8, 16, 32  # A workgroup may have this many along either side.

# A GPU without shared memory starts from these M0 x N0 x K0, by the bytes of an operand. They follow what Arm Compute
# Library chooses for a Mali-G610, whose tile for float16 is a row taller since it sums in 16 bits, and whose tile for
# few rows is one column since it does not pack weights.
MOBILE_TILES = {2: (4, 8, 4), 4: (4, 4, 4)}
FEW_ROWS, FEW_ROWS_TILE = 64, (1, 4, 16)
LAYOUTS_PER_TILE = 3  # With no more than this, tuning gets to try every tile.


@dataclass(frozen=True)
class SimtGemm(GpuGemm):
    m0: int
    n0: int
    k0: int
    down: int
    across: int

    @property
    def threads(self) -> int:
        return self.down * self.across * self.split_k

    @property
    def block_m(self) -> int:
        return self.down * self.m0

    @property
    def block_n(self) -> int:
        return self.across * self.n0

    @cached_property
    def width(self) -> int:
        return next(n for n in (4, 2, 1) if self.n0 % n == 0)

    @property
    def unroll(self) -> int:
        return max(1, min(4, 256 // (self.m0 * self.n0 * self.k0)))

    @cached_property
    def rhs_along_k(self) -> bool:
        """Whether the right operand lies transposed in memory."""
        return bool(self.gemm.k_order)

    def fragments(self, k: Builder) -> list[Fragment]:
        _, y, x = unflatten(k.thread, (self.split_k, self.down, self.across))
        columns = [(j * self.across + x) * self.width for j in range(self.n0 // self.width)]
        return [Fragment(y * self.m0 + i, column, self.width) for i in range(self.m0) for column in columns]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        fragments, vectors, step = self.fragments(k), self.n0 // self.width, self.k0 * self.gemm.k_pack
        rows = [block.row(fragment.row, 0)[0] for fragment in fragments[::vectors]]
        columns = [first_column + fragment.column for fragment in fragments[:vectors]]
        tile = RegisterTile(k, self.gemm, self.m0, vectors, self.width)
        if not self.gemm.dot:
            self.prefetch(k, access)
        for start, end in self.along_k(k, step, self.unroll):
            kk, dtype = start + lane(step), self.gemm.lhs.dtype if self.gemm.dot else self.gemm.accumulator_type
            lines = (self.lhs(access, row, kk, before(end, kk), dtype) for row in rows)
            a = [as_words(line, step) if self.gemm.dot else line for line in lines]
            for offset in range(self.k0):
                b = [self.rhs_vector(access, block, start, offset, column, end) for column in columns]
                tile.add_outer_product(lambda i: a[i].slice(offset), b)  # noqa: B023
        return tile.read()

    def rhs_vector(
        self, access: Access, block: Block, start: Index, offset: int, first: Index, end: Index | None
    ) -> Reg:
        """Load some columns, `offset` multiply-adds after `start`. With a dot product, each gives a word along K."""
        gemm, kk = self.gemm, start + offset * self.gemm.k_pack
        dtype, elements = gemm.rhs.dtype if gemm.dot else gemm.accumulator_type, self.width * gemm.k_pack

        def rhs(kk: Index, column: Index) -> Reg:
            return self.rhs(access, block.batch, kk, column, self.in_block(kk, column, end), dtype)

        if gemm.packed:
            packed = self.packed(access, gemm.weight(PANEL, gemm.k_pack)[0], block.batch, kk, first, end, elements)
            return as_words(packed, elements) if gemm.dot else math.convert(packed, dtype)
        if gemm.dot:
            return words_of_columns([rhs(kk + i, first + lane(self.width)) for i in range(gemm.k_pack)], self.width)
        if self.rhs_along_k:
            return join([rhs(start + lane(self.k0), first + j).slice(offset) for j in range(self.width)])
        return rhs(kk, first + lane(self.width))

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.simt_gemm

    def work(self, implicit: bool) -> Work:
        rounds, fmas = -(-size_hint(self.gemm.k_steps) // (self.k0 * self.split_k)), self.m0 * self.n0 * self.k0
        steps, rhs_loads = rounds * -(-self.threads // WARP), self.n0 // self.width * self.k0
        instructions, rows = fmas + self.m0 * (2 + 3 * implicit) + rhs_loads, max(1, WARP // self.across)
        lhs_lines = steps * self.m0 * min(rows, self.down)
        rhs_lines = steps * (rhs_loads * max(1, min(self.across, WARP) / 8, rows / self.down))
        occupancy = SM_REGISTERS // (self.threads * (self.m0 * self.n0 + 4 * (self.m0 + rhs_loads) + 24))
        return Work(steps * instructions, lhs_lines, rhs_lines, rounds / self.unroll, rounds * fmas, occupancy)

    def seconds(self) -> float:
        if self.hardware.has_shared_memory:
            return super().seconds()
        # A mobile GPU has no warps to speak of, so arithmetic and loads count, with a preference for small workgroups.
        rounds = -(-size_hint(self.gemm.k_steps) // self.k0)
        step = self.m0 * self.n0 * self.k0 + 3 * (self.m0 + self.n0 // self.width * self.k0) + 8
        threads = max(1, self.waves) * self.threads * (1 + abs(self.threads - 64) / 2e3)
        return threads * (rounds * step + 10 * self.m0 * self.n0) * 1e-9


def simt_gemms(region: Region, context: Context) -> Iterator[SimtGemm]:
    gemm, hardware, run = (gemm := Gemm(region, context)), context.hardware, common_factor(gemm.k_shape[-1])
    m, n, k_steps = (max(1, size_hint(extent)) for extent in (gemm.m, gemm.n, gemm.k_steps))
    k0 = next(size for size in (4, 2, 1) if run % size == 0 or len(gemm.k_shape) == 1)
    words = next(size for size in (4, 2, 1) if run % (size * gemm.k_pack) == 0 or size == 1) if gemm.dot else k0
    fewest, most = min(WARP, hardware.max_threads), min(512, hardware.max_threads)
    most_parts = 1 if not hardware.has_shared_memory else 128 if m == 1 else 32
    for m0, n0 in ((1, 1), (1, 4), (2, 4), (4, 4), (8, 4), (4, 8), (8, 8)):
        if m0 * n0 > 2 * hardware.registers or m0 > m or n0 > 2 * n or (n0 == 1 and n > 2):
            continue
        for down, across, bits in product(THREAD_COUNTS, THREAD_COUNTS, range(most_parts.bit_length())):
            schedule = SimtGemm(context, region, gemm, 1 << bits, m0, n0, words, down, across)
            useful = (not bits or k0 << bits <= k_steps) and (across <= 8 or across * n0 < 2 * n)
            fits = schedule.split_k_bytes <= hardware.shared_bytes and schedule.threads * m0 * n0 <= SM_REGISTERS // 4
            if useful and fits and fewest <= schedule.threads <= most:
                yield schedule


def mobile_gemms(region: Region, context: Context) -> list[SimtGemm]:
    """The table's tile comes first, and then the others by their estimates."""
    gemm = Gemm(region, context)
    few = size_hint(gemm.m) < FEW_ROWS
    m0, n0, k0 = FEW_ROWS_TILE if few else MOBILE_TILES.get(gemm.operand_type.itemsize, MOBILE_TILES[4])
    layouts: dict[tuple[int, int], list[SimtGemm]] = {}
    for schedule in ranked(simt_gemms(region, context)):
        layouts.setdefault((schedule.m0, schedule.n0), []).append(schedule)
    first = layouts.pop((m0, n0), [])
    if common_factor(gemm.k_shape[-1]) % k0 == 0:
        first = [replace(schedule, k0=k0) for schedule in first]
    return [schedule for own in (first, *layouts.values()) for schedule in own[:LAYOUTS_PER_TILE]]


def given_tile_gemms(region: Region, context: Context, tile: TileSettings) -> Iterator[SimtGemm]:
    """M0, N0 and K0 are the user's. Only how the tiles are shared out is left to the cost model."""
    gemm = Gemm(region, context)
    m0, n0, k0 = gemm.given_tile(tile)
    tall, wide = gemm.typical_tiles(m0, n0)
    for down, across in product(THREAD_COUNTS, repeat=2):
        if down * across <= min(128, context.hardware.max_threads) and down < 2 * tall and across < 2 * wide:
            yield SimtGemm(context, region, gemm, 1, m0, n0, k0, down, across)
