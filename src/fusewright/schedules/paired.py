"""Products with a quarter fewer multiplications, for cores whose adders would otherwise be idle.

Winograd's identity of 1968 gets two terms of an inner product from one multiplication and two additions:

    a0 * b0 + a1 * b1 = (a0 + b1) * (b0 + a1) - a0 * a1 - b0 * b1

The corrections belong to one row or one column each, so they cost next to nothing. Half of the depths are paired like
this, which keeps adders and multipliers about equally busy. Every other pair subtracts instead, so that the
corrections cancel and do not outgrow the sums.

Adding a to b loses the digits of the smaller one. So each row is scaled by a power of two to a largest element near 1,
and `passes.balanced_weights` has done the like for the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fusewright.dtypes import F32, F64, I32, Array
from fusewright.functions import Fn
from fusewright.fusion.group import Group
from fusewright.graph import primitives as p
from fusewright.index import Index, ceil_div, example, fixed
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes
from fusewright.kernel.ir import Buffer, Op, Reg
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block, steps
from fusewright.schedules.contraction import Product
from fusewright.schedules.panels import Panels, Reader, panel_blocks, panel_shapes
from fusewright.schedules.tensors import Context, Packing, Weight

STEP = 8  # depths
PAIRS = {0: Fn.ADD, 4: Fn.SUB}  # by their first depth within a step
ORDER = 2, 0, 3, 6, 4, 7  # single depths around each pair
SHAPE = 4, 2  # a pair's operands take the other 8 of 16 registers
ONE = 0x3F800000  # the bits of 1.0
EXPONENT = 0x7F800000


@dataclass(frozen=True)
class Corrections(Packing):
    """Not the weights, but what each column's sums start from."""

    def arrange(self, array: Array) -> Array:
        by_step = array.reshape(-1, STEP, self.columns)
        added, subtracted = (np.einsum("ij,ij->j", by_step[:, i], by_step[:, i + 1], dtype=F64) for i in PAIRS)
        return np.pad(subtracted - added, (0, -self.columns % self.width)).astype(F32)


@dataclass(frozen=True)
class Paired(Panels):
    @property
    def depth(self) -> int:
        return fixed(self.product.k)

    def step_cycles(self) -> float:
        return 0.88 * self.m0 * self.vectors + 0.2

    def block_seconds(self) -> float:
        rows, hardware = min(self.block_rows, example(self.product.m)), self.hardware
        staging = rows * (self.depth // STEP * 14 + 80) * 2 * self.lanes / hardware.flops * hardware.units
        crowded = rows * self.depth * F32.itemsize > 0.4 * hardware.fast_bytes  # the rows are in the cache twice
        return (super().block_seconds() + staging) * (1.04 if crowded else 1)

    def address(self, tile: Index, row: Index, depth: Index) -> Index:
        """A tile's rows take turns, a step at a time, so that it is read as one stream."""
        return tile * self.m0 * self.depth + (depth // STEP * self.m0 + row) * STEP + depth % STEP

    def staged_element(self, k: Builder, staged: Buffer, tile: Index, row: Index, depth: Index) -> Reg:
        return memory.load(k, staged, self.address(tile, row, depth))

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        product = self.product
        staged, tiles = k.fast(F32, self.block_rows * self.depth), ceil_div(block.count, self.m0)
        of_rows, scales = k.fast(F32, self.block_rows), k.fast(F32, self.block_rows)
        for tile in k.loop(tiles):
            for i in k.loop(self.m0):
                correction, scale = self.stage_row(k, access, block, staged, tile, i)
                memory.store(k, of_rows, tile * self.m0 + i, correction)
                memory.store(k, scales, tile * self.m0 + i, scale)
        of_columns = access.tensors.buffer(
            Weight(product.rhs, F32, Corrections((), self.depth, fixed(product.n), self.n0))
        )
        for column in self.panel_columns(k, block):
            rhs = self.rhs_reader(k, access, block, column)
            for tile in k.loop(tiles):
                rows = [tile * self.m0 + i for i in range(self.m0)]
                self.prefetch_results(access, block, rows, column)
                lhs = partial(self.staged_element, k, staged, tile)
                left = [memory.load(k, of_rows, row) for row in rows]
                right = [memory.load(k, of_columns, column + j) for j in self.lanes_of_panel]
                sums = [[k.variable(k.apply(Fn.ADD, a, b)) for b in right] for a in left]
                for step in k.loop(self.depth // STEP):
                    self.prefetch(k, access, block, tile, column, step * STEP, STEP)
                    self.add_step(k, sums, lhs, rhs, step * STEP)
                back = [memory.load(k, scales, row) for row in rows]
                results = [[k.apply(Fn.MUL, k.read(total), scale) for total in row] for row, scale in zip(sums, back)]
                self.finish(k, access, block, rows[0], column, results)

    @property
    def lanes_of_panel(self) -> list[Index]:
        return [j * self.lanes + lane(self.lanes) for j in range(self.vectors)]

    def stage_row(self, k: Builder, access: Access, block: Block, staged: Buffer, tile: Index, i: Index) -> list[Reg]:
        """Copy a row and scale it. Gives its correction, and the factor that undoes the scaling."""
        largest = k.variable(k.const(0, I32, STEP))
        for depth, x in self.row_elements(k, access, block.row(tile * self.m0 + i, self.m0)[0]):
            memory.store(k, staged, self.address(tile, i, depth), x)
            k.assign(largest, math.call(k, Fn.MAX, k.read(largest), k.apply(Fn.AND, k.bitcast(x, I32), EXPONENT)))
        power = math.call(k, Fn.MIN, across_lanes(k, Fn.MAX, k.read(largest)), k.const(2 * ONE - (1 << 23), I32))
        scale = k.bitcast(k.apply(Fn.SUB, 2 * ONE, power), F32)
        totals = [k.variable(k.const(0, F32, STEP)) for _ in range(4)]
        for first, size in steps(k, self.depth, len(totals) * STEP):
            for total, offset in zip(totals, range(0, fixed(size), STEP)):
                address = self.address(tile, i, first + offset + lane(STEP))
                x = k.apply(Fn.MUL, memory.load(k, staged, address), scale)
                memory.store(k, staged, address, x)
                neighbours = k.join([k.slice(x, number ^ 1) for number in range(STEP)])
                k.assign(total, k.apply(Fn.FMA, x, neighbours, k.read(total)))
        products = reduce(lambda a, b: k.apply(Fn.ADD, a, b), map(k.read, totals))
        added, subtracted = (k.slice(products, depth) for depth in PAIRS)
        return [k.apply(Fn.SUB, subtracted, added), k.bitcast(power, F32)]

    def add_step(self, k: Builder, sums: list[list[Reg]], lhs: Reader, rhs: Reader, start: Index) -> None:
        for offset in ORDER:
            depths = range(offset, offset + 1 + (offset in PAIRS))
            weights = [[rhs(start + depth, j) for depth in depths] for j in self.lanes_of_panel]
            for i, row in enumerate(sums):
                a = [k.splat(lhs(i, start + depth), self.lanes) for depth in depths]
                for total, b in zip(row, weights):
                    x, y = a[0], b[0]
                    if fn := PAIRS.get(offset):
                        x, y = k.apply(fn, x, b[1]), k.apply(fn, y, a[1])
                    k.assign(total, k.apply(Fn.FMA, x, y, k.read(total)))
                    for held in (x, y, k.read(total)):  # there is no register to spare for LLVM's own order
                        k.here(Op.HOLD, (held,))


def paired_schedules(group: Group, context: Context) -> Iterator[Paired]:
    product, op = Product(group, context), group.kind
    if isinstance(op, p.Contract) and op.balanced and context.hardware.lanes(F32) == STEP:
        for shape in {SHAPE}.intersection(panel_shapes(product, context)):
            for tiles, panels in panel_blocks(product, *shape):
                yield Paired(context, group, product, *shape, tiles, panels)
