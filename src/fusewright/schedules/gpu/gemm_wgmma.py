"""The wgmma GEMM, for large problems: tiles of both operands stream through a pipeline in shared memory, from where the
tensor cores read them. With two warpgroups and float16:

                  block_k = 64        block_n = 256
                  +----------+     +----------------+
    warpgroup 0   | 64 rows  |     | 128 sums/thread|      One stage holds the left tile, and then the right one
    warpgroup 1   | 64 rows  |     |                |      with a row for each column: 48 KiB in all.
                  +----------+     +----------------+
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, product

from fusewright.fusion.region import Region
from fusewright.index import Index, Mask, ceil_div, common_factor, predicate, size_hint, unflatten, volume
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable, join
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Buffer
from fusewright.kernel.tensor_cores import SWIZZLE_BYTES, TILE_ALIGNMENT, WGMMA_M, swizzled, wgmma, wgmma_wait
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARPGROUP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.gemm import PANEL, SM_REGISTERS, Fragment, GpuGemm, Work, before
from fusewright.schedules.gpu.pipeline import AsyncPipeline, copy_async


def permuted(line: Index, run: int) -> Index:
    """Give the column in a line of the right tile, such that each thread ends up with the sums of `run` neighbours."""
    tile, t, odd = unflatten(line % (4 * run), (run // 2, 4, 2))
    return line // (4 * run) * 4 * run + t * run + tile * 2 + odd


@dataclass(frozen=True)
class WgmmaGemm(GpuGemm):
    warpgroups: int
    columns: int
    stages: int
    # One more warpgroup does all the copying. The fence before a wgmma waits for the thread's own copies, however many
    # steps ahead they are, so without it a workgroup that has an SM to itself waits for memory in every step.
    producer_warpgroup: bool
    copies_lhs: bool  # The left operand lies in memory as its tiles want it; otherwise each step waits for its loads.

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.warpgroups + self.producer_warpgroup)

    @property
    def block_m(self) -> int:
        return WGMMA_M * self.warpgroups

    @property
    def block_n(self) -> int:
        return self.columns

    @property
    def block_k(self) -> int:
        return SWIZZLE_BYTES // self.gemm.operand_type.itemsize

    @property
    def pipeline_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * SWIZZLE_BYTES

    @property
    def occupancy(self) -> int:
        """While one workgroup is in its epilogue, another on the same SM keeps the tensor cores busy."""
        by_registers = SM_REGISTERS // (self.threads * (self.block_n // 2 + 56))
        return max(1, min(self.hardware.shared_bytes // self.pipeline_bytes, by_registers))

    @property
    def spare_registers(self) -> int:
        return 64 if self.occupancy == 1 or self.workgroups in range(self.hardware.cores) else 32

    @cached_property
    def run(self) -> int:
        """How many neighbouring columns a thread ends up with. Two suit results that take no stores of eight, since
        the four threads of a row then write neighbours at once."""
        narrow = all(self.context.stored_type(x).itemsize <= 2 for x in self.region.stored)
        return 8 if narrow and common_factor(self.gemm.n_shape[-1]) % 8 == 0 else 2

    def is_consumer(self, k: Builder) -> Mask:
        return predicate(k.thread // WARPGROUP < self.warpgroups)

    def fragments(self, k: Builder) -> list[Fragment]:
        warp, g, t = unflatten(k.thread % (WARPGROUP * self.warpgroups), (4 * self.warpgroups, 8, 4))
        places = product(range(0, self.block_n, 4 * self.run), (0, 8))
        return [Fragment(warp * 16 + g + i, j + t * self.run, self.run, self.is_consumer(k)) for j, i in places]

    def tile_vectors(self, k: Builder, rows: int) -> Iterator[tuple[Index, Index]]:
        """Give the row and the number of each 16 bytes of a tile that this thread copies."""
        lines = (WARPGROUP if self.producer_warpgroup else self.threads) // 8
        line, vector = unflatten(k.thread % (8 * lines), (lines, 8))
        return ((first + line, vector) for first in range(0, rows, lines))

    def tile_starts(self, step: Index) -> tuple[Index, Index]:
        """Return the elements at which a step's left and right tiles start."""
        start = step % self.stages * (self.block_m + self.block_n) * self.block_k
        return start, start + self.block_m * self.block_k

    def lhs_tile(self, access: Access, block: Block, tiles: Buffer, start: Index, step: Index) -> Iterator[Write]:
        gemm, lanes = self.gemm, self.block_k // 8
        for number, vector in self.tile_vectors(access.k, self.block_m):
            # Rows past the end are masked, not repeated: these copies bypass the first-level cache, and would all
            # queue for the same line of the second.
            (row, exists), kk = block.row(number, 0), step * self.block_k + vector * lanes + lane(lanes)
            mask = predicate(exists, gemm.k % self.block_k == 0 or kk < gemm.k)
            element = self.lhs(access, row, kk, mask, tiles.dtype)
            yield Write(tiles, start + swizzled(access.k, number, vector, tiles.dtype), element)

    def rhs_tile(
        self, access: Access, block: Block, first_column: Index, tiles: Buffer, step: Index
    ) -> Iterator[Write]:
        gemm, lanes, (start, _) = self.gemm, self.block_k // 8, self.tile_starts(step)
        for number, vector in self.tile_vectors(access.k, self.block_n):
            column, kk = first_column + permuted(number, self.run), step * self.block_k + vector * lanes
            if gemm.packed:
                element = self.packed(access, gemm.weight(PANEL, self.block_k)[0], block.batch, kk, column, None, lanes)
            else:
                mask = self.in_block(kk + lane(lanes), column, None if gemm.k % self.block_k == 0 else gemm.k)
                element = self.rhs(access, block.batch, kk + lane(lanes), column, mask, tiles.dtype)
            yield Write(tiles, start + swizzled(access.k, self.block_m + number, vector, tiles.dtype), element)

    def by_fragment(self, totals: Reg) -> list[Reg]:
        return [
            join([totals.slice(first + tile * 4 + half, 2) for tile in range(self.run // 2)])
            for first, half in product(range(0, totals.lanes, 2 * self.run), (0, 2))
        ]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        gemm, dtype, block_k = self.gemm, self.gemm.operand_type, self.block_k
        tiles, steps = k.shared(dtype, self.pipeline_bytes // dtype.itemsize, TILE_ALIGNMENT), ceil_div(gemm.k, block_k)
        k.occupancy = min(self.occupancy, self.waves + (self.block_n <= 64))
        rhs_tile = partial(self.rhs_tile, access, block, first_column, tiles)

        def lhs_tile(step: Index) -> Iterator[Write]:
            return self.lhs_tile(access, block, tiles, self.tile_starts(step)[0], step)

        # With stages to spare, a step's wgmma may still be running while the next one is started.
        all_at_once = isinstance(steps, int) and steps <= self.stages
        lag = int(self.stages >= 4 or all_at_once)
        ahead = self.stages if all_at_once else self.stages - 1 - lag
        pipeline = AsyncPipeline(
            k, lambda step: chain(lhs_tile(step), rhs_tile(step)), lambda step: step < steps, ahead
        )
        is_producer = not self.producer_warpgroup or k.thread // WARPGROUP >= self.warpgroups
        if weights_first := gemm.has_weights and isinstance(steps, int):
            with k.before_wait(), k.when(is_producer):
                copy_async(k, (write for step in range(min(ahead, size_hint(steps))) for write in rhs_tile(step)))
        if not all_at_once:
            self.prefetch(k, access, block_k)
        sums = Variable(k.const(0, gemm.accumulator_type, self.block_n // 2))

        def main_loop(produces: bool, consumes: bool) -> None:
            if produces:
                pipeline.fill(lhs_tile if weights_first else None)
            for step in k.loop(steps, unroll=all_at_once):
                with pipeline.stage(step, produces=produces):
                    if consumes:
                        left, right = self.tile_starts(step)
                        wgmma(k, sums, tiles, left + k.thread // WARPGROUP * WGMMA_M * block_k, right)
                if consumes:
                    wgmma_wait(k, sums, lag)
            if consumes:
                wgmma_wait(k, sums, 0)

        with k.when(is_producer):
            main_loop(produces=True, consumes=not self.producer_warpgroup)
        with k.when(self.producer_warpgroup, self.is_consumer(k)):
            main_loop(produces=False, consumes=True)
        return self.by_fragment(sums.value)

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.wgmma_gemm

    def work(self, implicit: bool) -> Work:
        steps, rows = -(-size_hint(self.gemm.k) // self.block_k), self.block_m * (1 + implicit)
        producer = self.producer_warpgroup
        ahead = self.stages if self.stages >= steps else self.stages - 1 - (self.stages >= 4)
        round_trips = max(0, steps - ahead) / (ahead if producer else min(ahead, 1.5))
        serial = self.block_n / 8 + (not producer) * (rows + self.block_n) * 8 / self.threads + 8 * (self.stages == 3)
        if not self.copies_lhs:
            round_trips, serial = 3 * steps, serial + 40 * rows * 8 / (WARPGROUP if producer else self.threads)
        mmas = steps * self.warpgroups * self.block_n
        return Work(mmas, steps * rows / 8, mmas / 8, round_trips, steps * serial, self.occupancy)


def _copies_lhs(schedule: WgmmaGemm) -> bool:
    """This is found by writing the load of one vector."""
    gemm, lanes = schedule.gemm, schedule.block_k // 8
    access = schedule.probe(volume(gemm.batch) * gemm.m)
    k, row = access.k, unflatten(access.k.workgroup, gemm.batch + gemm.m_shape)
    kk = k.symbol(k.const(0, k.index_type), ceil_div(gemm.k, lanes)) * lanes + lane(lanes)
    return memory.is_copy(schedule.lhs(access, row, kk, before(gemm.k, kk), gemm.operand_type))


def wgmma_gemms(region: Region, context: Context) -> Iterator[WgmmaGemm]:
    gemm, hardware = Gemm(region, context), context.hardware
    m, n, steps = size_hint(gemm.m), size_hint(gemm.n), ceil_div(gemm.k * gemm.operand_type.itemsize, SWIZZLE_BYTES)
    if not hardware.wgmma(gemm.operand_type) or m <= WGMMA_M // 2:
        return
    copies_lhs = _copies_lhs(WgmmaGemm(context, region, gemm, 1, 1, PANEL, 1, False, True))
    for warpgroups, block_n in product((1, 2), (32, 64, 96, 128, 192, 256)):
        if 2 * m > WGMMA_M * warpgroups and block_n < 2 * n and WARPGROUP * warpgroups <= hardware.max_threads:
            for stages in sorted({min(s, steps) if isinstance(steps, int) else s for s in (3, 4, 6, 8)} - {0}):
                for producer in (False, True)[: 1 + (hardware.async_copies and stages >= 4 and stages != steps)]:
                    schedule = WgmmaGemm(context, region, gemm, 1, warpgroups, block_n, stages, producer, copies_lhs)
                    useful = producer or stages <= 4 or stages == steps
                    if useful and schedule.pipeline_bytes <= hardware.shared_bytes:
                        yield schedule
