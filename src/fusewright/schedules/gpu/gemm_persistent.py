"""The persistent, warp-specialised wgmma GEMM, for large problems.

In ping-pong, each of the two consumer warpgroups has tiles of its own, so one's epilogue hides behind the other's
products. Otherwise they cooperate on a tile of twice the size, which takes fewer bytes for each product.

    producer      | copy 0 | copy 1 | copy 2 | copy 3 |
    consumer 0      | mma 0  | epilogue | mma 2  | epilogue |
    consumer 1               | mma 1  | epilogue | mma 3  |

A pair of workgroups can take two blocks of rows of the same columns. They then fetch the right operand's tiles in turn,
and multicast them to both.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import gcd

from fusewright.fusion.region import Region
from fusewright.graph import topological
from fusewright.index import (
    Index,
    Mask,
    Point,
    bounds,
    ceil_div,
    common_factor,
    flatten,
    minimum,
    size_hint,
    unflatten,
    volume,
    volume_hint,
)
from fusewright.index.tensor_map import TensorMap
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Reg, Variable
from fusewright.kernel.memory import Tile
from fusewright.kernel.ops import Buffer, Load
from fusewright.kernel.tensor_cores import SWIZZLE_BYTES, TILE_ALIGNMENT, WGMMA_M, wgmma, wgmma_wait
from fusewright.machines.instructions import WARPGROUP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context, Digit
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.gemm import LINE_BYTES, PANEL, Fragment
from fusewright.schedules.gpu.gemm_wgmma import WgmmaGemm
from fusewright.schedules.gpu.persistent import MBARRIER_BYTES, Baton, Persistent, overlapped
from fusewright.schedules.gpu.pipeline import MbarrierPipeline
from fusewright.schedules.gpu.tiles import ImageWindows, Matrices, image_windows, matrices

BAND_ROWS = 2048  # Tiles go down so many rows first, so those under way share their operands in the cache.
COPYING_REGISTERS = 56  # A producer needs so many to address the left operand itself.
OTHER_REGISTERS = 28  # A consumer needs so many besides its sums and the epilogue's operands.
PIECE = 16  # The epilogue takes so many of a thread's sums at a time.
MOST_STAGES = 8
TILES = (  # Each gives its warpgroups, slices and columns.
    *((1, 2, columns) for columns in (64, 96, 128, 160, 192)),
    *((2, 1, columns) for columns in (64, 96, 128, 160, 192, 256)),
    *((2, 2, columns) for columns in (128, 160)),
    (1, 1, 256),
)


@dataclass(frozen=True)
class PersistentGemm(Persistent, WgmmaGemm):
    """`warpgroups` is how many consumers share a tile: 1 in ping-pong."""

    slices: int  # Each consumer has so many slices of 64 rows.
    paired: bool
    left: Matrices | ImageWindows | None  # Without it, the producer's threads copy the operand.
    right: Matrices | None  # Without it, the operand is packed.

    @property
    def consumers(self) -> int:
        return 2

    @property
    def cluster(self) -> int:
        return 1 + self.paired

    @property
    def block_m(self) -> int:
        return WGMMA_M * self.warpgroups * self.slices

    @property
    def k_steps(self) -> Index:
        return ceil_div(self.gemm.k, self.block_k)

    @property
    def producer_registers(self) -> int:
        return super().producer_registers if self.left else COPYING_REGISTERS

    @property
    def spare_registers(self) -> int:
        return self.consumer_registers - OTHER_REGISTERS - self.slices * self.block_n // 2

    @cached_property
    def run(self) -> int:
        return 2 if self.right and not self.right.may_permute else super().run

    def is_consumer(self, k: Builder) -> Mask:
        return ()  # The producer has left by the time of the epilogue.

    def row_blocks(self, across: Index) -> tuple[Index, Index]:
        return ceil_div(self.gemm.m, self.block_m * self.cluster), self.block_m * self.cluster

    def place(self, workgroup: Index) -> Point:
        *batch, rows, columns = self.grid
        band = gcd(common_factor(rows), BAND_ROWS // (self.block_m * self.cluster))
        *entry, first, column_block, row = unflatten(workgroup, (*batch, rows // band, columns, band))
        return *entry, first * band + row, column_block

    def block_at(self, k: Builder, place: Point) -> tuple[Block, Index]:
        """Give this workgroup's rows, which have the size of the cluster's to tell if all exist, and first column."""
        (*batch, row_block, column_block), rows = place, self.block_m * self.cluster
        first = k.opaque(row_block * self.cluster + k.workgroup % self.cluster) * self.block_m
        return Block(tuple(batch), self.gemm.m_shape, first, rows), column_block * self.block_n

    def emit(self, k: Builder, arguments: Arguments) -> None:
        dtype, access, k.cluster = self.gemm.operand_type, Access(arguments, self.region), self.cluster
        tiles = k.shared(dtype, self.pipeline_bytes // dtype.itemsize, TILE_ALIGNMENT)
        with k.before_wait():
            pipeline = MbarrierPipeline(k, self.stages, self.warpgroups, 0 if self.left else WARPGROUP)
            baton = Baton(k, self.consumers)
        roles = partial(self.produce, access, tiles, pipeline), partial(self.consume, access, tiles, pipeline, baton)
        self.specialise(access, *roles)

    def produce(self, access: Access, tiles: Buffer, pipeline: MbarrierPipeline) -> None:
        k, left, leads = access.k, self.left, access.k.thread % WARPGROUP < 1
        with k.when(not left or leads):
            for number, place in self.own_tiles(k):
                block, first_column = self.block_at(k, place)
                for step in k.loop(self.k_steps):
                    pipeline.reserve(position := k.opaque(number * self.k_steps + step))
                    start, right_start = self.tile_starts(position)
                    if not left:
                        pipeline.copy(position, self.lhs_tile(access, block, tiles, start, step))
                    with k.when(bool(left) or leads):
                        mbarrier = pipeline.expect(position, (bool(left) * self.block_m + self.block_n) * SWIZZLE_BYTES)
                        if left:
                            tile = left.tile(access.arguments, block.batch, block.first, self.block_m, step)
                            memory.copy_tile(k, tiles, start, tile, mbarrier)
                        with k.when((position + k.workgroup) % self.cluster < 1):
                            tile = self.right_tile(access.arguments, block.batch, first_column, step)
                            memory.copy_tile(k, tiles, right_start, tile, mbarrier, self.cluster)
            pipeline.drain(self.tile_count(k) * self.k_steps)

    def right_tile(self, arguments: Arguments, batch: Point, first_column: Index, step: Index) -> Tile:
        if self.right:
            return self.right.tile(arguments, batch, first_column, self.block_n, step, permute=self.run > 2)
        columns = Digit(False, 2, self.run // 2), Digit(False, self.run, 4), Digit(False, 1, 2)
        digits = Digit(False, 4 * self.run, PANEL // (4 * self.run)), *columns, Digit(True, 1, self.block_k)
        weight, packing = self.gemm.weight(PANEL, self.block_k, digits)
        panels, steps = (digit.base for digit in packing.order[:2])
        extents = SWIZZLE_BYTES, steps * PANEL, volume(packing.batch) * panels
        strides, box = (SWIZZLE_BYTES, steps * PANEL * SWIZZLE_BYTES), (SWIZZLE_BYTES, PANEL, self.block_n // PANEL)
        corner = 0, step * PANEL, flatten(batch, packing.batch) * panels + first_column // PANEL
        return Tile(arguments.buffer(weight), TensorMap(extents, strides, box), corner)

    def consume(self, access: Access, tiles: Buffer, pipeline: MbarrierPipeline, baton: Baton, consumer: Index) -> None:
        k, ping_pong = access.k, self.warpgroups == 1
        tops = [i * self.warpgroups * WGMMA_M for i in range(self.slices)]
        own = 0 if ping_pong else consumer * WGMMA_M
        for number, place in self.own_tiles(k, consumer * ping_pong, self.consumers // self.warpgroups):
            sums = [Variable(k.const(0, self.gemm.accumulator_type, self.block_n // 2)) for _ in tops]
            block, first_column = self.block_at(k, place)
            self.prefetch_addends(access, block, first_column)
            if ping_pong:  # Taking turns also keeps each from waiting for a phase too early.
                baton.take(consumer, number // 2)
            for step in k.loop(self.k_steps):
                pipeline.acquire(position := k.opaque(number * self.k_steps + step))
                start, right_start = self.tile_starts(position)
                for top, accumulators in zip(tops, sums):
                    wgmma(k, accumulators, tiles, start + (own + top) * self.block_k, right_start)
                wgmma_wait(k, sums[-1], len(sums))
                with k.when(step > 0):
                    pipeline.release(k.opaque(position + self.stages - 1))
            if ping_pong:
                baton.pass_on(consumer)
            fragments = [x._replace(row=x.row + top) for top in tops for x in self.fragments(k)]
            epilogue = self.piecemeal(access, block, first_column, fragments)
            for accumulators in sums:
                wgmma_wait(k, accumulators, 0)
            pipeline.release(k.opaque((number + 1) * self.k_steps + self.stages - 1))
            epilogue([x for accumulators in sums for x in self.by_fragment(accumulators.value)])

    def prefetch_addends(self, access: Access, block: Block, first_column: Index) -> None:
        """Ask the cache for what the tile's epilogue will load, such as a residual, a line for each thread."""
        k, threads, width = access.k, WARPGROUP * self.warpgroups, LINE_BYTES // 2
        across, rehearsal = -(-self.block_n // width), Access(access.arguments, self.region, rehearsal=True)
        zero = k.const(0, self.gemm.accumulator_type)
        for first in range(0, self.block_m * across, threads):
            number = minimum(first + k.thread % threads, self.block_m * across - 1)
            row, line = unflatten(number, (self.block_m, across))
            writes = self.finish(rehearsal, block, first_column, [Fragment(row, line * width, 1)], [zero])
            memory.prefetch_operands(writes)

    def piecemeal(
        self, access: Access, block: Block, first_column: Index, fragments: Sequence[Fragment]
    ) -> Callable[[Sequence[Reg]], None]:
        """Start an epilogue, and return the rest of it, which takes the sums. Registers cannot hold all that it loads.
        So it goes in pieces, and the loads of later ones start as soon as earlier ones have made room for them."""
        size, rehearsal = PIECE // self.run, Access(access.arguments, self.region, rehearsal=True)
        pieces = [slice(first, first + size) for first in range(0, len(fragments), size)]
        zeros = [access.k.const(0, self.gemm.accumulator_type, self.run)] * size
        loaded = 0

        def load_ahead(done: int) -> None:
            nonlocal loaded
            room = self.spare_registers + (done - 1) * PIECE
            while loaded < len(pieces) and (loaded + 1 - done) * self.piece_registers <= room:
                self.finish(rehearsal, block, first_column, fragments[pieces[loaded]], zeros)
                loaded += 1

        def rest(sums: Sequence[Reg]) -> None:
            for done, piece in enumerate(pieces, 1):
                access.store(self.finish(access, block, first_column, fragments[piece], sums[piece]))
                load_ahead(done)

        load_ahead(0)
        return rest

    @cached_property
    def piece_registers(self) -> int:
        """Estimate how many hold the operands of a piece of the epilogue. Its two rows share a vector of columns."""
        operands = topological(self.gemm.anchor.operands, lambda x: x not in self.region.inputs)
        tensors = [x for x in self.region.inputs if x not in operands and volume_hint(x.shape) > 1]
        whole = volume_hint(self.region.domain)
        sizes = (self.context.stored_type(x).itemsize * (1 + (volume_hint(x.shape) >= whole)) for x in tensors)
        return max(1, sum(sizes) * PIECE // 8)

    def seconds(self) -> float:
        costs, gemm, sums = self.hardware.gpu_costs.persistent_gemm, self.gemm, self.slices * self.block_n // 2
        lines = self.block_m * (1 if self.left else costs.copying_factor) + self.block_n / self.cluster
        step = overlapped(self.block_m * self.block_n * costs.product_ns, lines * costs.line_ns) + costs.step_ns
        products = size_hint(self.k_steps) * step * (costs.alone_factor if self.warpgroups == 1 else 1)
        stored = (self.context.stored_type(x).itemsize for x in self.region.stored)
        # Memory moves in whole sectors.
        traffic = self.piece_registers * 4 / PIECE + sum(max(size, 8 / self.run) for size in stored)
        epilogue = sums * self.warpgroups * (gemm.epilogue_work * costs.instruction_ns + traffic * costs.byte_ns)
        epilogue += costs.cramped_ns * (self.piece_registers > self.spare_registers / 2) + costs.tile_ns
        if self.warpgroups == 1:
            total = products + (self.waves - 1) * overlapped(products, (products + epilogue) / 2) + epilogue
        else:
            total = self.waves * (products + epilogue)
        return 1e-9 * (total + costs.launch_ns + self.paired * costs.cluster_ns)

    def threads_copy_lhs(self) -> bool:
        """Whether asynchronous copies can bring the left operand. This is found by writing the loads of a step."""
        access = self.probe(self.workgroups, self.threads)
        k, tiles = access.k, access.k.shared(self.gemm.operand_type, 0)
        for _, place in self.own_tiles(k):
            for step in k.loop(self.k_steps):
                write = next(self.lhs_tile(access, self.block_at(k, place)[0], tiles, 0, step))
                return write.value.kind is Load and memory.is_copy(write.value)
        return False


def persistent_gemms(region: Region, context: Context) -> Iterator[PersistentGemm]:
    gemm, hardware = Gemm(region, context), context.hardware
    m, n = size_hint(gemm.m), size_hint(gemm.n)
    if not (hardware.warp_specialization and hardware.wgmma(gemm.operand_type) and bounds(gemm.k)[0] and m > WGMMA_M):
        return
    shapes = gemm.m_shape, gemm.k_shape
    left = matrices(region, context, gemm.lhs, *shapes) or image_windows(region, context, gemm.lhs, *shapes)
    right, found = matrices(region, context, gemm.rhs, gemm.n_shape, gemm.k_shape, transposed=True), []
    for (warpgroups, slices, block_n), paired in product(TILES, (False, True)[: hardware.max_cluster]):
        stage_bytes = (WGMMA_M * warpgroups * slices + block_n) * SWIZZLE_BYTES
        stages = min(MOST_STAGES, (hardware.shared_bytes - MBARRIER_BYTES) // stage_bytes)
        x = PersistentGemm(
            context, region, gemm, 1, warpgroups, block_n, stages, True, True, slices, paired, left, right
        )
        filled = 2 * n > block_n and 2 * m > x.block_m * x.cluster and x.cluster <= hardware.cores
        if filled and x.spare_registers >= 8 and x.waves > (warpgroups == 1):
            found.append(x)
    if found and (right or gemm.packed) and (left or found[0].threads_copy_lhs()):
        yield from found
