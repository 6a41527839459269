"""The packed GEMM: one core takes a block of rows and a few panels of columns that fit its cache. With AVX2:

                             N0 = 16   N0 = 16
                            +--------+--------+
                          K | panel  | panel  |    A panel lies in one piece, so it streams through the cache.
              K             +--------+--------+
       +-------------+      +--------+--------+
M0 = 6 | ----------> |      |  tile  |        |    A tile's accumulators are 12 of the 16 registers.
M0 = 6 |             |      |        |        |
       +-------------+      +--------+--------+
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from math import gcd
from typing import TypeVar

from fusewright.dtypes import HALVES, U32
from fusewright.functions import Fn
from fusewright.index import (
    Expr,
    Index,
    Shape,
    ceil_div,
    common_factor,
    flatten,
    maximum,
    minimum,
    predicate,
    size_hint,
    specialise,
    unflatten,
    volume,
)
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.dots import Matrix
from fusewright.kernel.ir import Reg, join
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Load, Op
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block, length_of_part, nest, steps
from fusewright.schedules.cpu.gemm_base import SHORT_RUN, CpuGemm
from fusewright.schedules.cpu.packed_weights import PackedWeights, packed_panels

K_UNROLL = 4
SHORT_ROW = 96  # A matrix with no more columns than this is read in place.
FEW_WEIGHTS = 6400  # This many words stay in the first-level cache.
WIDENED_ROWS = 48  # With fewer rows, converting 16-bit weights for each tile costs less than storing them.
PREFETCHED_WEIGHTS = 16384  # Fewer weights than this are not worth prefetching.

T = TypeVar("T")
Reader = Callable[[Index, Index], Reg]  # It takes a row and a step along K, or a step and columns.


class PackedGemm(CpuGemm):
    """Here `width` counts vectors."""

    @property
    def vectors(self) -> int:
        return self.width

    @property
    def n0(self) -> int:
        return self.vectors * self.lanes

    @property
    def stays_cached(self) -> bool:
        """Whether the right operand is one small matrix with short rows, which packing would not make faster."""
        gemm, rhs = self.gemm, self.gemm.rhs
        whole = rhs in self.region.inputs and not gemm.batch and self.context.layouts.innermost(rhs) == rhs.rank - 1
        short = gemm.n in range(self.n0, SHORT_ROW + 1, self.n0)
        return whole and short and 16 * size_hint(gemm.k * gemm.n) <= self.hardware.shared_bytes

    def step_slots(self) -> float:
        """A step takes its multiply-adds, or its loads, or the latency of one multiply-add: whichever is longest."""
        costs = self.hardware.cpu_costs
        loading = (self.m0 + self.vectors) * costs.load_slots
        return max(self.m0 * self.vectors, loading, costs.latency_slots) + costs.step_slots

    def multiplying_slots(self, rows: int) -> float:
        costs, k_steps = self.hardware.cpu_costs, size_hint(self.gemm.k_steps)
        one_tile = k_steps * self.step_slots() + costs.store_slots * self.m0 * self.vectors + costs.tile_slots
        return rows / self.m0 * self.panels * one_tile

    @property
    def row_step(self) -> int:
        """The rows that are multiplied come in multiples of this."""
        return 2 if self.has_short_tiles else self.m0

    def block_seconds(self) -> float:
        hardware, gemm, step = self.hardware, self.gemm, self.row_step
        line, rows = 4 * size_hint(gemm.k_steps), min(self.block_m, -(-size_hint(gemm.m) // step) * step)
        lhs_bytes, rhs_bytes = rows * line, self.panels * self.n0 * line // gemm.steps_per_word
        lhs_reads = 1 if lhs_bytes + 2 * self.n0 * line <= hardware.shared_bytes * 0.75 else self.panels / 2 + 0.5
        moving = (lhs_bytes * lhs_reads + rhs_bytes * 0.5 * (not self.stays_cached)) / hardware.bandwidth
        working = self.seconds_of(self.multiplying_slots(rows)) + moving / 2
        return working * hardware.cores + self.packing_seconds() + hardware.cpu_costs.task_seconds

    def packing_seconds(self) -> float:
        """Estimate the time to pack a right operand that is not constant, or to dequantize one."""
        size = self.panels * self.n0 * size_hint(self.gemm.k_steps) * 4
        if self.gemm.quantized:
            return 2 * size * self.hardware.cores / self.hardware.flops
        if self.gemm.packed or self.stays_cached:
            return 0
        return 0.75 * size * self.hardware.cores / self.hardware.bandwidth

    def seconds(self) -> float:
        """Lower blocks have less to multiply, but read as many weights."""
        lowered = size_hint(self.grid[-2]) / max(1, size_hint(self.tasks[-2]))
        return super().seconds() * (0.1 + 0.9 * lowered)

    @property
    def tasks(self) -> Shape:
        """An open number of rows makes lower blocks where the cores would have too few tasks, or an odd few."""
        *batch, blocks, across = self.grid
        if isinstance(self.gemm.m, Expr):
            others, cores = maximum(volume(batch) * across, 1), self.hardware.cores
            step = cores // gcd(cores, common_factor(others))
            wanted = ceil_div(maximum(blocks, ceil_div(cores, others)), step) * step
            blocks = minimum(wanted, ceil_div(self.gemm.m, self.m0))
        return *batch, blocks, across

    @property
    def workgroups(self) -> Index:
        return volume(self.tasks)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        """An open number of rows is shared out evenly: a last block of a few would read all the weights for them."""
        if isinstance(m := self.gemm.m, int):
            return super().emit(k, arguments)
        *batch, row_block, column_block = map(k.opaque, unflatten(k.workgroup, self.tasks))
        tiles, blocks = k.opaque(ceil_div(m, self.m0)), k.opaque(self.tasks[-2])
        first, end = (k.below(tiles * n // blocks, ceil_div(m, self.m0) + 1) for n in (row_block, row_block + 1))
        rows = (k.below(end - first - 1, self.tiles) + 1) * self.m0
        block = Block(tuple(batch), self.row_space[1], first * self.m0, rows, column_block)
        return self.emit_block(k, Access(arguments, self.region), block)

    def unroll(self, length: Index) -> int:
        return 2 * K_UNROLL if length in range(8) else K_UNROLL

    def panel_range(self, block: Block) -> tuple[Index, Index]:
        """Return the block's first panel, and how many it has."""
        all_panels = ceil_div(self.gemm.n, self.n0)
        if block.column_block is None:
            return 0, all_panels
        first = block.column_block * self.panels
        return first, length_of_part(first, self.panels, all_panels)

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        self.multiply(k, access, block, *self.lhs_reader(k, access, block))

    def multiply(self, k: Builder, access: Access, block: Block, lhs: Reader, k_shape: Shape) -> None:
        for column, rhs, tile, top, height in self.walk(k, block, partial(self.rhs_reader, k, access, block)):
            self.prefetch_results(access, block, top, height, column)
            # Steps alternate between two tiles where one's few accumulators would each wait for their last result.
            copies = 2 if height == 2 < self.m0 else 1
            tiles = [RegisterTile(k, self.gemm, height, self.vectors, self.lanes) for _ in range(copies)]
            for outer in nest(k, k_shape[:-1]):
                for start, size in steps(k, k_shape[-1], self.unroll(k_shape[-1])):
                    first = flatten((*outer, start), k_shape)
                    self.prefetch(k, access, block, tile, column, first, size)
                    by_lane = self.hardware.multiplies_by_lane and size == self.lanes
                    lines = [lhs(top + i, first + lane(self.lanes)) for i in range(height * by_lane)]
                    for inner, accumulators in zip(k.loop(size, unroll=True), cycle(tiles)):
                        row = [rhs(first + inner, j * self.lanes + lane(self.lanes)) for j in range(self.vectors)]
                        accumulators.add_outer_product(partial(_factor, lhs, lines, top, first, inner), row)
                        if isinstance(self.gemm.m, Expr) and not by_lane and height == self.m0:
                            # With a pointer for each row, LLVM would load for all steps at once, and spill.
                            k.here(Op.KEEP_ALIVE, (accumulators.accumulators[-1][-1].value,))
            for other in tiles[1:]:
                tiles[0].add(other)
            sums = [[total.value for total in row] for row in tiles[0].accumulators]
            self.finish(k, access, block, top, column, sums)

    def walk(
        self, k: Builder, block: Block, read: Callable[[Index], T]
    ) -> Iterator[tuple[Index, T, Index, Index, int]]:
        """Loop over the block, giving what `each_panel` and `row_tiles` give.

        A panel usually stays in the first-level cache while the rows pass by. If all the weights fit there, it is the
        other way round, and the results are written in order."""
        if self.goes_along_rows:
            return ((*panel, *rows) for rows in self.row_tiles(k, block) for panel in self.each_panel(k, block, read))
        return ((*panel, *rows) for panel in self.each_panel(k, block, read) for rows in self.row_tiles(k, block))

    def each_panel(self, k: Builder, block: Block, read: Callable[[Index], T]) -> Iterator[tuple[Index, T]]:
        """Give each panel's first column, and `read` of that."""
        first, count = self.panel_range(block)
        for column in ((first + panel) * self.n0 for panel in k.loop(count)):
            yield column, read(column)

    @property
    def goes_along_rows(self) -> bool:
        """Whether one tile of rows meets all the panels before the next does."""
        return self.gemm.packed and size_hint(self.gemm.k_steps * self.gemm.n) < FEW_WEIGHTS

    @property
    def has_short_tiles(self) -> bool:
        m = self.gemm.m
        return isinstance(m, Expr) and size_hint(m) < 32 * self.m0 and self.gemm.packed and self.m0 >= 6

    def row_tiles(self, k: Builder, block: Block) -> Iterator[tuple[Index, Index, int]]:
        """Give each tile's number, first row and height. Where the rows are few and their number is open, padding them
        to whole tiles could double the work, so the last tiles are two rows shorter, and two rows have their own."""
        count, m = ceil_div(block.count, self.m0), self.gemm.m
        if not self.has_short_tiles and isinstance(m % self.m0, Expr) and self.m0 >= 4:
            # Whole tiles are told that their rows exist, which spares a check and an address for each.
            whole = k.opaque(block.count // self.m0)
            for tile in k.loop(whole):
                yield tile, k.below(block.first + tile * self.m0, m - self.m0 + 1) - block.first, self.m0
            yield from ((whole, whole * self.m0 + 2 * pair, 2) for pair in k.loop(ceil_div(block.count % self.m0, 2)))
            return
        if not self.has_short_tiles:
            yield from ((tile, tile * self.m0, self.m0) for tile in k.loop(count))
            return
        short = k.opaque(minimum(count, -block.count % self.m0 // 2))
        yield from k.cases((m <= 2, (0, 0, 2)))
        for tall in k.cases((m > 2, maximum(0, count - short))):
            yield from ((tile, tile * self.m0, self.m0) for tile in k.loop(tall))
            yield from ((tall + tile, tall * self.m0 + tile * (self.m0 - 2), self.m0 - 2) for tile in k.loop(short))

    def finish(self, k: Builder, access: Access, block: Block, top: Index, first: Index, sums: list[list[Reg]]) -> None:
        n, even = self.gemm.n, self.gemm.n % self.n0 == 0
        for ragged in k.cases((even or first + self.n0 <= n, False), (not even and first + self.n0 > n, True)):
            start = n // self.n0 * self.n0 if ragged else first
            # Whole rows make one wide vector, whose parts hide each other's latency in a long epilogue.
            # LLVM takes one of three parts apart into single lanes wherever it crosses a branch.
            count = 1 if ragged or self.n0 > self.hardware.max_lanes or self.vectors == 3 else self.vectors
            for i, j in product(range(len(sums)), range(0, self.vectors, count)):
                row, exists = block.row(top + i, self.m0)
                left, totals = n - start - j * self.lanes, join(sums[i][j : j + count])
                width = min(totals.lanes, left) if ragged and isinstance(left, int) else totals.lanes
                if width > 0:
                    column = start + j * self.lanes + lane(width)
                    guard = predicate(not ragged or column < n)
                    access.store(self.epilogue(access, row, column, totals.slice(0, width), exists, guard))

    def prefetch(
        self, k: Builder, access: Access, block: Block, tile: Index, column: Index, step: Index, size: Index
    ) -> None:
        """Fetch the next panel of weights bit by bit while this one is used, so that no tile waits for memory."""
        gemm = self.gemm
        if not gemm.has_weights or not isinstance(size, int) or size_hint(gemm.k * gemm.n) < PREFETCHED_WEIGHTS:
            return
        if gemm.packed:
            weight, packing = packed_panels(gemm, self.n0)
            buffer, length = access.arguments.buffer(weight), packing.padded_k
            panel = packing.address(block.batch, 0, column + self.n0)
        elif gemm.stored_rhs and gemm.k_order and isinstance(gemm.k, int):
            buffer, length = access.arguments.buffer(gemm.stored_rhs), gemm.k
            panel = (flatten(block.batch, gemm.batch) * gemm.n + column + self.n0) * length
        else:
            return
        # An open M may well be less than is typical, and the panel must still arrive within its tiles.
        typical = size_hint(gemm.m) // self.m0
        fewest = min(self.tiles, max(2, min(4, typical), typical // 2)) if isinstance(gemm.m, Expr) else self.tiles
        pace = -(-self.n0 * -(-length // gemm.k_pack) // (fewest * specialise(gemm.padded_steps))) * gemm.k_pack
        for offset in range(0, size * pace, CACHE_LINE // buffer.dtype.itemsize):
            memory.prefetch(k, buffer, panel + (tile * gemm.padded_steps + step) * pace + offset)

    def prefetch_results(self, access: Access, block: Block, top: Index, height: int, first: Index) -> None:
        """A tile's results, and what is added to them, lie rows apart, so a core would not fetch them by itself."""
        widest = max(self.context.stored_type(x).itemsize for x in self.region.stored)
        for i, j in product(range(height), range(0, self.n0, CACHE_LINE // widest)):
            access.prefetch(block.row(top + i, self.m0)[0] + unflatten(first + j, self.gemm.n_shape))

    def is_plain(self, side: int) -> bool:
        """Tell whether an operand can be read in place: in one load, at addresses that advance evenly along K."""
        row = self.any_row((probe := self.probe()).k)
        gemm, k, dtype = self.gemm, probe.k, self.gemm.operand_type if side and self.gemm.dot else self.lhs_type
        for outer in nest(k, gemm.k_shape[:-1]):
            for start, _ in steps(k, gemm.k_shape[-1] * K_UNROLL + K_UNROLL, K_UNROLL):
                kk, columns = (*outer, k.below(start, gemm.k_shape[-1])), unflatten(lane(self.lanes), gemm.n_shape)
                point = row + kk if side == 0 else row[: len(gemm.batch)] + kk + columns
                element = self.operand(probe, gemm.anchor.operands[side], point, (), dtype)
                divides = any(reg.op in (Fn.DIV, Fn.REM) for reg in k.scope.code)
                return element.kind is Load and len(element.args) == 1 and not divides
        return False

    def reads_lhs_in_place(self) -> bool:
        return self.is_plain(0)

    def lhs_reader(self, k: Builder, access: Access, block: Block) -> tuple[Reader, Shape]:
        """Return a reader, and the loops that the steps along K should have."""
        if self.reads_lhs_in_place():

            def in_place(number: Index, kk: Index) -> Reg:
                return self.lhs(access, block.row(number, self.m0)[0], kk, (), self.lhs_type)

            return in_place, tuple(extent for extent in self.gemm.k_shape if extent != 1) or (1,)
        staged, pitch = self.stage_lhs(k, access, block, self.lanes, size_hint(self.gemm.k_shape[-1]) <= SHORT_RUN)
        return lambda number, kk: memory.load(k, staged, number * pitch + kk), (self.gemm.k,)

    def rhs_reader(self, k: Builder, access: Access, block: Block, first: Index) -> Reader:
        gemm, lanes = self.gemm, self.lanes
        if gemm.packed and not self.widens_panels:
            packed = PackedWeights(access.arguments, gemm, self.n0, lanes, block.batch)
            return lambda step, j: packed.weights(step, first + j - lane(lanes))
        if not gemm.packed and self.reads_rhs_in_place(block):
            return lambda step, j: self.unpacked(access, block, step, first + j)
        staged, start, _ = self.panel(k, access, block, first)
        return lambda step, j: memory.load(k, staged, start + step * self.n0 + j)

    @property
    def widens_panels(self) -> bool:
        """Whether packed weights are made float32, or dequantized, once for all the rows of a task."""
        halves = self.gemm.operand_type in HALVES and not self.gemm.dot and not self.goes_along_rows
        return bool(self.gemm.quantized) or (halves and min(self.block_m, size_hint(self.gemm.m)) >= WIDENED_ROWS)

    def reads_rhs_in_place(self, block: Block) -> bool:
        once = self.tiles <= 2 and block.iteration is None
        return (once or self.stays_cached) and self.gemm.n % self.n0 == 0 and self.is_plain(1)

    def unpacked(self, access: Access, block: Block, step: Index, column: Index) -> Reg:
        """Read a right operand that is not constant, with the lanes on either the steps or the columns."""
        gemm = self.gemm
        ragged, gathered = gemm.n % self.n0 != 0, self.context.layouts.innermost(gemm.rhs) != gemm.rhs.rank - 1
        # Repeating the last column is cheaper than masking where the lanes are fetched one by one anyway.
        column = minimum(column, gemm.n - 1) if ragged and gathered else column
        mask = predicate(not ragged or gathered or column < gemm.n)
        return self.rhs(access, block.batch, step, column, mask, gemm.accumulator_type)

    def panel(self, k: Builder, access: Access, block: Block, first: Index) -> Matrix:
        """Give the panel from column `first` on, with a row for each step. What is not packed yet is packed now."""
        gemm, lanes = self.gemm, self.lanes
        if gemm.packed and not self.widens_panels:
            weight, packing = packed_panels(gemm, self.n0)
            start = packing.address(block.batch, 0, first)
            return Matrix(access.arguments.buffer(weight), start, self.n0 * gemm.k_pack)
        size = room_for(gemm.padded_steps, self.hardware) * self.n0
        kept = block.iteration is not None and not gemm.packed  # A task's later blocks reuse the panels of its first.
        count = ceil_div(room_for(gemm.n, self.hardware), self.n0) if kept else 1
        staged = k.shared(U32 if gemm.dot else gemm.accumulator_type, size * count)
        start = first // self.n0 * size * kept
        if gemm.packed:
            packed = PackedWeights(access.arguments, gemm, self.n0, lanes, block.batch)
            for top, height in steps(k, gemm.k_steps, gemm.steps_per_word):
                for i, j in product(k.loop(height, unroll=True), range(0, self.n0, lanes)):
                    memory.store(k, staged, (top + i) * self.n0 + j + lane(lanes), packed.weights(top + i, first + j))
        else:
            with k.when((block.iteration or 0) < 1):
                for vectors in self.panel_vectors(k, lambda step, j: self.unpacked(access, block, step, first + j)):
                    memory.store_all(k, [Write(staged, start + address, vector) for address, vector in vectors])
        return Matrix(staged, start, self.n0)

    @property
    def transposes(self) -> bool:
        return bool(self.gemm.k_order)

    def panel_vectors(self, k: Builder, rhs: Reader) -> Iterator[list[tuple[Index, Reg]]]:
        """Loop over a panel, giving vectors with their places in it. A right operand that lies along K is read that
        way, in squares that can be transposed in registers."""
        gemm, lanes = self.gemm, self.lanes
        order = gemm.k_order or range(len(gemm.k_shape))

        def step_at(place: Index) -> Index:
            """A convolution's filters may have their axes in another order than its windows have."""
            point = dict(zip(order, unflatten(place, tuple(gemm.k_shape[axis] for axis in order))))
            return place if gemm.dot else flatten([point.get(i, 0) for i in range(len(gemm.k_shape))], gemm.k_shape)

        squares = gemm.padded_steps // lanes if self.transposes else 0
        for vector in k.loop(self.vectors if self.transposes else 0):
            for step in (step_at(square * lanes + lane(lanes)) for square in k.loop(squares)):
                yield [(step * self.n0 + j, rhs(step, j)) for j in (vector * lanes + i for i in range(lanes))]
        for step in (step_at(squares * lanes + i) for i in k.loop(gemm.padded_steps - squares * lanes)):
            for j in (vector * lanes + lane(lanes) for vector in range(self.vectors)):
                yield [(step * self.n0 + j, rhs(step, j))]


def _factor(lhs: Reader, lines: list[Reg], top: Index, first: Index, step: Index, row: int) -> Reg:
    """Give a row's element for one step: from the vector that holds several steps', if there is one."""
    return lines[row].slice(specialise(step)) if lines else lhs(top + row, first + step)


@dataclass(frozen=True)
class GivenTileGemm(PackedGemm):
    """Its M0, N0 and K0 are the user's. Only how the tiles are shared out is left to the cost model."""

    given_lanes: int
    k0: int

    @property
    def lanes(self) -> int:
        return self.given_lanes

    def unroll(self, length: Index) -> int:
        return self.k0
