"""The packed GEMM with instructions that multiply several rows at once: Arm's in vector registers, and AMX's in tiles.

Both read the left operand from a staged copy, in which every row is padded with zeros to whole instructions.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fusewright.dtypes import U64
from fusewright.index import Index, ceil_div, minimum, size_hint
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.dots import Matrix, TileSums
from fusewright.kernel.ir import Reg, Variable
from fusewright.machines.instructions import TILE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.cpu.gemm_dot import DotGemm

TILE_SLOTS, TILE_LOAD_SLOTS = 32, 44  # A product of tiles takes 16 cycles, and a load from the second-level cache more.
STAGING_SLOTS = 6  # Copying a line of the left operand takes this many.
CACHED_SHARE = 0.6  # Weights may take this much of the second-level cache, and stay there.
MANY_ROWS = 256  # This many rows on each core make up for waiting for those weights the first time.
STEPS_AHEAD = 2  # So early, tiles are fetched into the first-level cache.


class MatrixGemm(DotGemm):
    """One vector has two words of each of two rows, or of two columns, and a vector of sums has their 2 x 2 results."""

    def step_slots(self) -> float:
        return super().step_slots() / 2

    def staged_address(self, number: Index, kk: Index, pitch: Index) -> Index:
        depth = self.gemm.k_multiple
        return number // 2 * 2 * pitch + (kk // depth * 2 + number % 2) * depth + kk % depth

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        (staged, pitch), gemm, lanes = self.stage_words(k, access, block), self.gemm, self.lanes

        def rows(top: Index, pair: int) -> Reg:
            return Matrix(staged, (top + 2 * pair) * pitch, 0).at(0, step * lanes).words(k, lanes)

        for column, panel, tile, top, height in self.walk(k, block, partial(self.panel, k, access, block)):
            self.prefetch_results(access, block, top, height, column)
            squares = RegisterTile(k, gemm, height // 2, 2 * self.vectors, lanes, gemm.matrix)
            for step in k.loop(gemm.padded_steps // 2):
                self.prefetch(k, access, block, tile, column, 2 * step, 2)
                columns = [panel.at(2 * step, j * lanes).words(k, lanes) for j in range(2 * self.vectors)]
                squares.add_outer_product(partial(rows, top), columns)
            halves = [[total.value.bitcast(U64) for total in own] for own in squares.accumulators]
            sums = [
                [memory.interleave(a, b, i, 2).bitcast(gemm.accumulator_type) for a, b in zip(own[::2], own[1::2])]
                for own in halves
                for i in range(2)
            ]
            self.finish(k, access, block, top, column, sums)


class TileGemm(DotGemm):
    """The tile unit and the vector units work side by side: between the steps of one tile along K, the epilogue takes
    a few rows of the tile before."""

    @property
    def goes_along_rows(self) -> bool:
        gemm, room = self.gemm, CACHED_SHARE * self.hardware.shared_bytes
        share = 1 if size_hint(gemm.m) >= MANY_ROWS * self.hardware.cores else 0.1
        return gemm.packed and 4 * size_hint(gemm.k_steps * gemm.n) <= share * room

    def multiplying_slots(self, rows: int) -> float:
        costs, down, depth = self.hardware.cpu_costs, self.m0 // TILE, size_hint(self.gemm.padded_steps) // TILE
        multiplying = depth * max(down * self.vectors * TILE_SLOTS, (down + self.vectors) * TILE_LOAD_SLOTS)
        one_tile = multiplying + self.m0 * (self.vectors * costs.store_slots + costs.tile_slots / 2)
        return rows / self.m0 * self.panels * one_tile + rows * depth * STAGING_SLOTS

    @property
    def row_step(self) -> int:
        return TILE

    def staged_rows(self, block: Block) -> Index:
        """A tile may end in rows that hold anything, since their sums are never read."""
        return block.count

    def row_tiles(self, k: Builder, block: Block) -> Iterator[tuple[Index, Index, int]]:
        whole = k.opaque((block.count + TILE - 1) // self.m0)
        yield from ((tile, tile * self.m0, self.m0) for tile in k.loop(whole))
        if self.m0 > TILE:
            yield from k.cases((whole * self.m0 < block.count, (whole, whole * self.m0, TILE)))

    def operands(self, k: Builder, access: Access, block: Block) -> Iterator[tuple[Matrix, Matrix, Index, Index, int]]:
        """Loop over the block's tiles, giving both operands, the first column and row, and the height. Rows that meet
        all the panels at once are staged just before, and so stay in the first-level cache."""
        read = partial(self.panel, k, access, block)
        if not self.goes_along_rows:
            staged, pitch = self.stage_words(k, access, block)
            for column, panel, _, top, height in self.walk(k, block, read):
                yield Matrix(staged, top * pitch, pitch), panel, column, top, height
            return
        for top in (tile * self.m0 for tile in k.loop(ceil_div(block.count, self.m0))):
            rows = replace(block, first=block.first + top, size=self.m0)
            staged, pitch = replace(self, tiles=1).stage_words(k, access, rows)
            for column, panel in self.each_panel(k, block, read):
                yield Matrix(staged, 0, pitch), panel, column, top, self.m0

    def prefetch_tiles(self, k: Builder, lhs: Matrix, rhs: Matrix, height: int) -> None:
        """Fetch the operand that passes by. Registers are not renamed, so a tile's own load cannot start early."""
        if self.goes_along_rows:
            lines = [rhs.at(STEPS_AHEAD * TILE + i, j) for i in range(TILE) for j in range(0, self.n0, TILE)]
        else:
            lines = [lhs.at(i, STEPS_AHEAD * TILE) for i in range(height)]
        for line in lines:
            memory.prefetch(k, line.buffer, line.start, near=True)

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        gemm, depth = self.gemm, self.gemm.padded_steps // TILE
        assert gemm.matrix
        sums, pace = k.shared(gemm.accumulator_type, self.m0 * self.n0), ceil_div(self.m0, depth + 1)
        waiting = [Variable(k.const(0, k.index_type)) for _ in range(3)]  # The tile in `sums`: top, panel and height.

        def finish_rows(first: Index, count: Index) -> Iterator[Index]:
            extents = self.block_m, ceil_div(gemm.n, self.n0), self.m0 + 1
            top, panel, height = (k.symbol(x.value, extent) for x, extent in zip(waiting, extents))
            for row in (first + i for i in k.loop(minimum(count, height - first))):
                yield row
                totals = [memory.load(k, sums, row * self.n0 + j + lane(TILE)) for j in range(0, self.n0, TILE)]
                self.finish(k, access, block, k.below(top + row, self.block_m), panel * self.n0, [totals])

        for lhs, rhs, column, top, height in self.operands(k, access, block):
            tiles = TileSums(k, gemm.matrix, height // TILE, self.vectors)
            for step in k.loop(depth + 1):
                with k.when(step < depth):
                    operands = lhs.at(0, step * TILE), rhs.at(step * TILE, 0)
                    tiles.add_product(*operands)
                    self.prefetch_tiles(k, *operands, height)
                    if not self.goes_along_rows:
                        self.prefetch(k, access, block, top // self.m0, column, step * TILE, TILE)
                for row in finish_rows(step * pace, pace):
                    self.prefetch_results(access, block, top + row, 1, column)
            tiles.store(Matrix(sums, 0, self.n0))
            for variable, x in zip(waiting, (top, column // self.n0, minimum(height, block.count - top))):
                variable.value = k.index(x)
        for _ in finish_rows(0, self.m0):
            pass
