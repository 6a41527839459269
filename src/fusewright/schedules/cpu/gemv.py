"""GEMV: products with few rows or few columns, as in a language model's decoding step.

The large operand is used too few times to be worth packing. So it is read where it lies, in order, and at several
places at once: that keeps more requests to memory under way than a single stream does.

    InnerProductGemv, lanes along K         AxpyGemv, lanes along N
    y[j] = sum(x[:] * w[j, :])              y[:] += x[kk] * w[kk, :]
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

from fusewright.dtypes import F32, U32, is_integer
from fusewright.fusion.region import Region
from fusewright.graph import Stage, Value
from fusewright.graph.primitives import Gather
from fusewright.index import Index, Mask, Point, bounds, ceil_div, flatten, minimum, predicate, size_hint, unflatten
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.collective import sums_of_each
from fusewright.kernel.ir import Reg
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block, in_vectors, length_of_part, nest, power_above, steps
from fusewright.schedules.cpu.gemm_base import CpuGemm, even_parts
from fusewright.schedules.cpu.gemm_tiles import register_tiles
from fusewright.schedules.cpu.packed_weights import PackedWeights

FEW = 8  # A GEMV has at most this many rows, or columns.
STREAMS = 8  # This many rows of a matrix are read side by side.
MOST_COLUMNS = 2048  # The accumulators of this many columns stay in the first-level cache.

Staged = Callable[[Index, Index, Mask], Reg]  # It takes a row's number, a position along K and a mask.
Adder = Callable[[RegisterTile, list[Index]], None]  # It adds to a tile the products for these vectors of columns.


class Gemv(CpuGemm):
    @abstractmethod
    def tile_slots(self) -> float: ...

    def block_seconds(self) -> float:
        hardware, gemm = self.hardware, self.gemm
        tiles = min(self.tiles, -(-size_hint(gemm.m) // self.m0))
        panels = min(self.panels, -(-size_hint(gemm.n) // self.n0))
        lines = tiles * self.m0 + panels * self.n0 / gemm.steps_per_word
        moving = lines * size_hint(gemm.k_steps) / hardware.bandwidth
        working = self.seconds_of(tiles * panels * self.tile_slots()) + moving
        return working * hardware.cores + hardware.cpu_costs.task_seconds

    def columns(self, block: Block) -> tuple[Index, Index]:
        """Return the first of a task's columns, and how many there are."""
        n, size = self.gemm.n, self.panels * self.n0
        if block.column_block is None or self.column_blocks == 1:
            return 0, n
        return block.column_block * size, length_of_part(block.column_block * size, size, n)

    def along_k(self, k: Builder, lanes: int, short: bool = False) -> Iterator[tuple[Point, Mask]]:
        """Every vector is whole, as accumulators along K need them."""
        *outer, inner = self.gemm.k_shape
        for point in nest(k, tuple(outer)):
            for kk, mask in in_vectors(k, inner, lanes, unroll=bounds(inner)[1] <= 8 * lanes):
                yield (*point, kk), mask

    def staged_lhs(self, k: Builder, access: Access, block: Block) -> Staged:
        staged, pitch = self.stage_lhs(k, access, block, self.lanes, padding=max(self.lanes, self.gemm.k_multiple))
        return lambda number, kk, mask: memory.load(k, staged, number * pitch + kk, mask)


class InnerProductGemv(Gemv):
    """A tile has as many results as a vector has lanes."""

    def tile_slots(self) -> float:
        costs, run = self.hardware.cpu_costs, size_hint(self.gemm.k_shape[-1] or 1)
        multiplying = size_hint(self.gemm.k) // run * -(-run // self.lanes) * max(self.lanes, 8, self.m0 + self.n0)
        summing = costs.gemv_sum_slots * self.lanes
        return multiplying * costs.gemv_fma_slots + summing + self.m0 * self.gemm.epilogue_work

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        gemm, (first, count), even = self.gemm, self.columns(block), self.gemm.n % self.n0 == 0
        staged = self.staged_lhs(k, access, block) if size_hint(gemm.n) > FEW else None

        def lhs(number: Index, kk: Point, mask: Mask) -> Reg:
            if staged:
                return staged(number, flatten(kk, gemm.k_shape), mask)
            return self.operand(access, gemm.lhs, block.row(number, self.m0)[0] + kk, mask, self.lhs_type)

        for start in (first + panel * self.n0 for panel in k.loop(ceil_div(count, self.n0))):
            columns = [start + j if even else minimum(start + j, gemm.n - 1) for j in range(self.n0)]
            for top in (tile * self.m0 for tile in k.loop(ceil_div(block.count, self.m0))):
                tile = RegisterTile(k, gemm, self.m0, self.n0, self.lanes)
                for kk, mask in self.along_k(k, self.lanes):
                    rows = [lhs(top + i, kk, mask) for i in range(self.m0)]
                    tile.add_outer_product(rows.__getitem__, [self.column(access, block, kk, j, mask) for j in columns])
                sums, column = sums_of_each(tile.read()), start + lane(self.n0)
                for i in range(self.m0):
                    (row, exists), guard = block.row(top + i, self.m0), predicate(even or column < gemm.n)
                    access.store(self.epilogue(access, row, column, sums.slice(i * self.n0, self.n0), exists, guard))

    def column(self, access: Access, block: Block, kk: Point, number: Index, mask: Mask) -> Reg:
        gemm, dtype = self.gemm, self.gemm.accumulator_type
        if not gemm.packed:
            return self.operand(access, gemm.rhs, block.batch + kk + unflatten(number, gemm.n_shape), mask, dtype)
        weight, packing = gemm.weight(1)
        address = packing.address(block.batch, flatten(kk, gemm.k_shape), number)
        return math.convert(memory.load(access.k, access.arguments.buffer(weight), address, mask), dtype)


class AxpyGemv(Gemv):
    """A tile spans several panels of a packed matrix. Any other matrix is taken a few rows at a time across all of a
    task's columns, whose accumulators wait in the cache meanwhile."""

    @property
    def in_one_pass(self) -> bool:
        return self.gemm.packed or self.panels == 1 or self.gemm.k_steps == STREAMS

    def step_slots(self) -> float:
        vectors, dequantizing = self.n0 // self.lanes, self.hardware.cpu_costs.gemv_dequantize_slots
        multiplying = self.m0 * (self.gemm.dot.slots if self.gemm.dot else 1)
        return max((multiplying + dequantizing * bool(self.gemm.quantized)) * vectors, self.m0 + vectors, 8)

    def tile_slots(self) -> float:
        costs, vectors, k_steps = self.hardware.cpu_costs, self.n0 // self.lanes, size_hint(self.gemm.k_steps)
        strided = not self.gemm.packed and self.column_blocks != 1
        step = self.step_slots() + strided * costs.gemv_restart_slots / self.panels
        return k_steps * step + ((1 if self.in_one_pass else k_steps / STREAMS) + 4) * self.m0 * vectors

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        gemm, (first, count), lanes, dtype = self.gemm, self.columns(block), self.lanes, self.gemm.accumulator_type
        panels = ceil_div(room_for(count, self.hardware), self.n0) if block.column_block is None else self.panels
        lhs, pitch, offsets = self.staged_lhs(k, access, block), panels * self.n0 + lanes, range(0, self.n0, lanes)
        partials, add_packed = k.shared(dtype, self.m0 * pitch), self.packed_adder(access, block, lhs)

        def rhs(kk: Index, column: Index, left: Index) -> Reg:
            return self.rhs(access, block.batch, kk, column + lane(lanes), predicate(lane(lanes) < left), dtype)

        for vector in k.loop(self.m0 * pitch // lanes):
            memory.store(k, partials, vector * lanes + lane(lanes), k.const(0, dtype))
        for top, height in [(0, gemm.k_steps)] if self.in_one_pass else steps(k, gemm.k, STREAMS):
            for start, size in steps(k, count, self.n0):
                tile = RegisterTile(k, gemm, self.m0, len(offsets), lanes)
                vectors = [(first + start + j, size - j) for j in offsets]
                rows = enumerate(tile.accumulators)
                places = {x: i * pitch + start + j + lane(lanes) for i, row in rows for j, x in zip(offsets, row)}
                for total, place in places.items():
                    total.value = memory.load(k, partials, place)
                if gemm.packed:
                    add_packed(tile, self.whole(vectors))
                for kk in () if gemm.packed else (top + i for i in k.loop(height)):
                    tile.add_outer_product(lambda i: lhs(i, kk, ()), [rhs(kk, *vector) for vector in vectors])  # noqa: B023
                for total, place in places.items():
                    memory.store(k, partials, place, total.value)
        for i in k.loop(block.count):
            for column, guard in in_vectors(k, count, lanes):
                sums = memory.load(k, partials, i * pitch + column)
                access.store(self.epilogue(access, block.row(i)[0], first + column, sums, (), guard))

    def whole(self, vectors: list[tuple[Index, Index]]) -> list[Index]:
        """Return the first column of each vector. One that lies past the end repeats the last."""
        last = (self.gemm.n - 1) // self.lanes * self.lanes
        return [column if bounds(left)[0] > 0 else minimum(column, last) for column, left in vectors]

    def packed_weights(self, access: Access, block: Block) -> PackedWeights:
        return PackedWeights(access.arguments, self.gemm, _panel_width(self.gemm), self.lanes, block.batch)

    def packed_adder(self, access: Access, block: Block, lhs: Staged) -> Adder:
        return partial(self.add_packed, access, block, lhs)

    def add_packed(self, access: Access, block: Block, lhs: Staged, tile: RegisterTile, columns: list[Index]) -> None:
        """This covers all of K. Block-quantized weights are summed a block at a time, and then scaled all at once."""
        k, gemm, packed = access.k, self.gemm, self.packed_weights(access, block)

        def factor(step: Index, number: Index) -> Reg:
            element = lhs(number, step * gemm.k_pack + lane(gemm.k_pack), ())
            return element.bitcast(U32) if gemm.dot else element

        length, together = ceil_div(gemm.k_steps, packed.together) * packed.together, packed.together
        span = gemm.steps_per_scale or length
        for top in (number * span for number in k.loop(length // span)):
            part = RegisterTile(k, gemm, self.m0, len(columns), self.lanes) if gemm.steps_per_scale else tile
            for first in (top + word * together for word in k.loop(span // together)):
                for column in columns[:: max(1, CACHE_LINE // self.hardware.vector_bytes)]:
                    packed.prefetch(first, column)
                for step in (first + i for i in range(together)):
                    part.add_outer_product(partial(factor, step), [packed.unscaled(step, column) for column in columns])
            if gemm.steps_per_scale:
                tile.add(part, [packed.scales(top, column) for column in columns])


def _panel_width(gemm: Gemm) -> int:
    """It is the packed GEMM's, so that a prompt and the steps after it share one copy of the weights."""
    return next(register_tiles(gemm))[1] * gemm.lanes


def _is_decoded(value: Value, region: Region) -> bool:
    """Tell whether floats are made of integers as the kernel loads them."""
    if value in region.inputs or isinstance(value.op, Gather):
        return is_integer(value.dtype)
    return any(_is_decoded(operand, region) for operand in value.operands if operand.stage is Stage.RUN)


def gemvs(region: Region, context: Context, axpy: type[AxpyGemv] = AxpyGemv) -> Iterator[Gemv]:
    gemm, layouts = Gemm(region, context), context.layouts
    lanes, m, n = gemm.lanes, max(1, size_hint(gemm.m)), max(1, size_hint(gemm.n))
    if gemm.accumulator_type == F32 and (n <= FEW or not gemm.packed):
        gemm = Gemm(region, context, with_dot=False)
    most_rows = FEW if gemm.packed else 2 * FEW  # A GEMM would first have to pack the matrix.
    if (m > most_rows and n > FEW) or not gemm.k_shape or (gemm.dot and not gemm.packed):
        return

    lhs_along_k = layouts.innermost(gemm.lhs) == gemm.lhs.rank - 1
    rhs_along_k = layouts.innermost(gemm.rhs) == len(gemm.batch) + len(gemm.k_shape) - 1
    if n <= FEW and lhs_along_k and not gemm.dot and (gemm.packed or rhs_along_k):
        n0 = min(power_above(n), lanes)
        for tiles in even_parts(-(-m * n0 // lanes)):
            yield InnerProductGemv(context, region, gemm, lanes // n0, n0, tiles, -(-n // n0))
    elif m <= most_rows and rhs_along_k and not gemm.packed:
        # Each tile computes its columns anew, so those that are dequantized on the way get the tallest.
        decoded = isinstance(gemm.m, int) and _is_decoded(gemm.rhs, region)
        for m0 in [min(power_above(m), lanes // 2)] if decoded else range(1, min(2, m) + 1):
            for panels in even_parts(-(-n // (lanes // m0))):
                yield InnerProductGemv(context, region, gemm, m0, lanes // m0, -(-m // m0), panels)
    elif m <= most_rows:
        least = _panel_width(gemm) if gemm.packed else lanes
        for m0 in {-(-m // parts) for parts in range(1, 2 + -(-m // 6))}:
            held = m0 + 2 * bool(gemm.quantized)  # A vector of columns takes this many registers.
            widest = min(8, (context.hardware.registers - 4) // held) * lanes
            for n0 in range(least, min(widest, n + least - 1) + 1, least):
                for panels in even_parts(-(-n // n0)):
                    if panels * n0 <= MOST_COLUMNS:
                        yield axpy(context, region, gemm, m0, n0, 1, panels)
