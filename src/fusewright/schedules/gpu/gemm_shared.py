"""The SIMT GEMM fed from shared memory. A workgroup fetches the next tiles of both operands into registers while it
multiplies the last, so nothing waits for memory, and producers and window addresses are computed once for all threads.

    shared memory:  [ left: block_m rows of block_k + 4 ][ right: block_k rows of block_n ]
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, pairwise, product

from fusewright.dtypes import F32
from fusewright.fusion.region import Region
from fusewright.index import Index, bounds, ceil_div, maximum, minimum, predicate, size_hint, unflatten, volume
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Buffer
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block, waves
from fusewright.schedules.gpu.gemm import SM_REGISTERS, Fragment, Work, before, vectors_of_thread
from fusewright.schedules.gpu.gemm_simt import SimtGemm
from fusewright.schedules.gpu.pipeline import RegisterPipeline

SM_SHARED_BYTES = 220_000  # An H100 has this many, and the estimate is fitted to it.
MOST_SHARED_BYTES = 48 * 1024  # Deeper tiles gain little, and crowd out other workgroups.
MOST_FETCHED = 12  # A thread holds at most this many vectors for the next step.
K_UNROLL = 8  # More takes longer to build, and runs no faster.
HEIGHTS = 4  # A tile whose rows are open has code for this many.
FETCH_COST = 14  # Fetching one element takes as long as this many multiply-adds.


class SharedGemm(SimtGemm):
    """K0 is how much of `block_k` each part of split-K takes. There is room for only one stage: a second saves a
    barrier, but measures no faster than one of twice the size."""

    @property
    def block_k(self) -> int:
        return self.k0 * self.split_k

    def row_blocks(self, across: Index) -> tuple[Index, Index]:
        """A wave takes as long if it leaves SMs idle. So an open number of rows makes lower blocks, as many as fill its
        last wave."""
        m, (blocks, size) = self.gemm.m, super().row_blocks(across)
        if isinstance(m, int):
            return blocks, size
        beside, cores = maximum(volume(self.gemm.batch) * across, 1), self.hardware.cores
        room = ceil_div(blocks * beside, cores) * cores // beside
        size = minimum(maximum(ceil_div(m, maximum(room, 1)), 1), size)
        return ceil_div(m, size), size

    def heights(self, rows: Index) -> list[int]:
        """List the few heights of a thread's tile that have code, for blocks of so many rows."""
        possible = self.m0 + 1 - max(1, -(-bounds(rows)[0] // self.down))
        return sorted({self.m0 - possible * i // HEIGHTS for i in range(HEIGHTS)})

    def branch_on_height(self, k: Builder, rows: Index) -> Iterator[int]:
        """Take the lowest tile that covers a block's rows. Skipping rows within one loop would make less code, but each
        branch there keeps the next loads from starting early."""
        heights = pairwise([0, *self.heights(rows)])
        return k.cases(*((predicate(rows > low * self.down, rows <= high * self.down), high) for low, high in heights))

    def left(self, row: Index, kk: Index) -> Index:
        """Rows are a vector longer than they need be, so that neighbours start in other banks."""
        return row * (self.block_k + 4) + kk

    def right(self, kk: Index, column: Index) -> Index:
        return self.left(self.block_m, 0) + kk * (self.block_n + 4 * self.rhs_along_k) + column

    @cached_property
    def stage_elements(self) -> int:
        return size_hint(self.right(self.block_k, 0))

    @cached_property
    def band_rows(self) -> int:
        """There are as few even bands as fit where the operands were."""
        most = max(1, self.stage_elements // (self.split_k * self.down * self.pitch))
        return self.down * -(-self.m0 // -(-self.m0 // most))

    @property
    def scratch_bytes(self) -> int:
        return max(4 * self.stage_elements, self.split_k_bytes)

    @cached_property
    def fetched(self) -> int:
        """How many vectors a thread fetches in each step."""
        return sum(-(-side * self.block_k // (4 * self.threads)) for side in (self.block_m, self.block_n))

    @property
    def occupancy(self) -> int:
        registers = self.m0 * self.n0 + 4 * (self.m0 + self.n0 + self.fetched) + 24
        return max(1, min(SM_SHARED_BYTES // self.scratch_bytes, SM_REGISTERS // (self.threads * registers)))

    def fragments(self, k: Builder) -> list[Fragment]:
        _, y, x = unflatten(k.thread, (self.split_k, self.down, self.across))
        places = product(range(self.m0), range(self.n0 // 4))
        return [Fragment(i * self.down + y, (j * self.across + x) * 4, 4) for i, j in places]

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        super().emit_block(k, access, replace(block, scratch=self.scratch(k, block)))

    def fetch(self, access: Access, block: Block, first_column: Index, step: Index) -> Iterator[Write]:
        k, first, end = access.k, step * self.block_k, None if self.gemm.k % self.block_k == 0 else self.gemm.k
        tiles = self.scratch(k, block)
        for (row, start), owned in vectors_of_thread(k, (self.block_m, self.block_k), 4):
            kk = start + lane(4)
            element = self.lhs(access, block.row(row, 0)[0], first + kk, before(end, first + kk), F32)
            yield Write(tiles, self.left(row, kk), element, predicate(owned, row < block.size))
        if self.rhs_along_k:  # Two threads read one sector, and a warp's transposing stores meet in no bank.
            for (eighth, j, start), owned in vectors_of_thread(k, (self.block_k // 8, self.block_n, 8), 4):
                kk, column = eighth * 8 + start + lane(4), first_column + j
                element = self.rhs(access, block.batch, first + kk, column, self.in_block(first + kk, column, end), F32)
                yield Write(tiles, self.right(kk, j), element, owned)
        else:
            for (kk, j), owned in vectors_of_thread(k, (self.block_k, self.block_n), 4):
                element = self.rhs_vector(access, block, first + kk, 0, first_column + j, end)
                yield Write(tiles, self.right(kk, j + lane(4)), element, owned)

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        steps, tile = ceil_div(self.gemm.k, self.block_k), RegisterTile(k, self.gemm, self.m0, self.n0 // 4, 4)
        k.occupancy = min(self.occupancy, self.waves, 2)
        self.prefetch(k, access)
        pipeline = RegisterPipeline(k, partial(self.fetch, access, block, first_column), lambda step: step < steps)
        pipeline.fill()
        for step in k.loop(steps):
            with pipeline.stage(step):
                for height in self.branch_on_height(k, block.size):
                    for i in k.loop(-(-self.k0 // K_UNROLL)):
                        start = self.k_part(k) * self.k0 + i * K_UNROLL
                        self.multiply_stage(k, self.scratch(k, block), tile, height, start)
        return tile.read()

    def multiply_stage(self, k: Builder, tiles: Buffer, tile: RegisterTile, height: int, start: Index) -> None:
        fragments, vectors = self.fragments(k), self.n0 // 4
        for kk in (start + offset for offset in range(0, min(self.k0, K_UNROLL), 4)):
            a = [memory.load(k, tiles, self.left(f.row, kk + lane(4))) for f in fragments[::vectors][:height]]
            for offset in range(4):
                b = [memory.load(k, tiles, self.right(kk + offset, f.column + lane(4))) for f in fragments[:vectors]]
                tile.add_outer_product(lambda i: a[i].slice(offset), b, height)  # noqa: B023

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.shared_gemm

    def work(self, implicit: bool) -> Work:
        steps, warps = -(-size_hint(self.gemm.k) // self.block_k), -(-self.threads // WARP)
        rows = self.row_blocks(self.column_blocks)[1]
        height = next(n for n in self.heights(rows) if n * self.down >= size_hint(rows))
        reads, fetching = (height + self.n0) * self.k0 // 4, self.fetched * (4 + 2 * implicit)
        serial = steps * (height * self.n0 * self.k0 + reads + fetching + 10)
        adding = 25 * self.split_k * -(-self.block_m // self.band_rows) * (self.split_k > 1)  # Each term is waited for.
        loads = warps * steps * reads, warps * steps * self.fetched
        return Work(warps * serial, *loads, steps, serial + adding, self.occupancy)


def shared_gemms(region: Region, context: Context, chained: bool = False) -> Iterator[SharedGemm]:
    """Only blocks that share the work out about as evenly as any are listed: with few workgroups, that matters most.
    A workgroup of a chain takes all the blocks of its rows."""
    gemm, hardware = Gemm(region, context), context.hardware
    batch, m, n, length = map(size_hint, (volume(gemm.batch), gemm.m, gemm.n, gemm.k))
    if gemm.accumulator_type != F32 or (m <= 16 and bounds(gemm.m)[0] < 16) or min(n, length) < 16:
        return

    def burden(block_m: int, block_n: int) -> int:
        """Estimate the work of the busiest SM."""
        bands, blocks = batch * -(-m // block_m), -(-n // block_n)
        count = waves(bands, hardware) * blocks if chained else waves(bands * blocks, hardware)
        return count * (block_m * block_n + FETCH_COST * (block_m + block_n))

    layouts = product(range(2, 14), (4, 8, 12), (4, 8, 16), (2, 4, 8, 16, 32, 64) if chained else (2, 4, 8, 16))
    burdens = {x: burden(x[0] * x[2], x[1] * x[3]) for x in layouts if x[0] * x[1] <= 2 * hardware.registers}
    most, room = (2 if chained else 1.25) * min(burdens.values()), min(hardware.shared_bytes, MOST_SHARED_BYTES)
    for (m0, n0, down, across), threads in product(burdens, (64, 128, 256)):
        split_k = threads // (down * across)
        if burdens[m0, n0, down, across] <= most and split_k and threads <= hardware.max_threads:
            sizes = [k0 for k0 in (32, 16, 8, 4) if 8 <= k0 * split_k < length + 16]
            largest_first = (SharedGemm(context, region, gemm, split_k, m0, n0, k0, down, across) for k0 in sizes)
            yield from islice((s for s in largest_first if s.fetched <= MOST_FETCHED and s.scratch_bytes <= room), 2)
