"""What the contraction schedules share: operand access, the epilogue, and splitting the depth among threads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.dtypes import DType, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.group import Group
from fusewright.graph import Stage, Value
from fusewright.graph.primitives import Contract
from fusewright.index import Index, Mask, Point, Shape, ceil_div, fixed, minimum, unflatten, unproven, volume
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access, Result
from fusewright.schedules.base import Block, RowSchedule
from fusewright.schedules.tensors import Context, Packing, Weight


class Product:
    """A group's contraction as [batch] x M x K x N."""

    def __init__(self, group: Group, context: Context) -> None:
        (self.anchor,) = group.anchors
        op = self.anchor.op
        assert isinstance(op, Contract)
        self.lhs, self.rhs = self.anchor.operands
        self.batch: Shape = self.lhs.shape[: op.batch]
        self.rows: Shape = self.lhs.shape[op.batch : op.batch + op.rows]
        self.depth: Shape = self.lhs.shape[op.batch + op.rows :]
        self.columns: Shape = self.rhs.shape[op.batch + op.depth :]
        self.m, self.k, self.n = volume(self.rows), volume(self.depth), volume(self.columns)
        self.sum_type = arithmetic(self.anchor.dtype)
        self.operand_type = context.operand_type(self.rhs)
        self.packed = self.rhs.stage is Stage.CONSTANT

    def weight(self, width: int, run: int = 1) -> tuple[Weight, Packing]:
        packing = Packing(self.batch, fixed(self.k), fixed(self.n), width, run)
        return Weight(self.rhs, self.operand_type, packing), packing


@dataclass(frozen=True)
class Contraction(RowSchedule):
    product: Product

    @property
    def row_space(self) -> tuple[Shape, Shape]:
        return self.product.batch, self.product.rows

    def operand(self, access: Access, value: Value, point: Point, mask: Mask, dtype: DType) -> Reg:
        """An element rounded as the model's precision says and then converted to `dtype`; 0 where `mask` fails."""
        element = access.load_or(0, value, point, unproven(mask))
        return math.convert(access.k, math.narrow(access.k, element, self.context.operand_type(value)), dtype)

    def results(
        self, access: Access, row: Point, column: Index, sums: Reg, mask: Mask, guard: Mask = ()
    ) -> list[Result]:
        point = row + unflatten(column, self.product.columns)
        return access.results(point, {self.product.anchor: sums}, unproven(mask + guard), guard=unproven(guard))


@dataclass(frozen=True)
class Fragment:
    """One thread's sums for neighbouring columns of one row, counted from the corner of the block."""

    row: Index
    column: Index
    sums: Reg


@dataclass(frozen=True)
class Cooperative(Contraction):
    """A contraction by a group of threads. With `split` above 1, that many sets of them each take part of the depth."""

    split: int

    @property
    def block_columns(self) -> int:
        raise NotImplementedError

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Fragment]:
        raise NotImplementedError

    @property
    def column_blocks(self) -> Index:
        return ceil_div(self.product.n, self.block_columns)

    @cached_property
    def pitch(self) -> int:
        return self.block_columns + 4  # so that the rows of a fragment fall in different banks

    @property
    def partial_bytes(self) -> int:
        return (self.split > 1) * self.split * self.block_rows * self.pitch * self.product.sum_type.itemsize

    def part(self, k: Builder) -> Index:
        return k.thread // (self.threads // self.split)

    def depth_steps(self, k: Builder, step: int, unroll: int) -> Iterator[tuple[Index, Index | None]]:
        """This thread's steps through the depth: where each starts and, unless it is sure to be whole, the depth's end."""
        depth = self.product.k
        rounds, stride = depth // (step * self.split), step * self.split
        chunk = next(n for n in range(unroll, 0, -1) if rounds % n == 0 or n == 1) if rounds != 0 else 1
        for outer in k.loop(rounds // chunk):
            for inner in range(chunk):
                yield (outer * chunk + inner) * stride + self.part(k) * step, None
        for _ in k.when((depth % stride - 1,)):
            yield rounds * stride + self.part(k) * step, depth

    def column_mask(self, column: Index) -> Mask:
        return () if self.product.n % self.block_columns == 0 else (self.product.n - 1 - column,)

    def rhs(self, access: Access, batch: Point, depth: Index, column: Index, end: Index | None, dtype: DType) -> Reg:
        """Elements of a right-hand side that is not packed."""
        product = self.product
        point = batch + unflatten(depth, product.depth) + unflatten(column, product.columns)
        return self.operand(access, product.rhs, point, before(end, depth) + self.column_mask(column), dtype)

    def lhs(self, access: Access, row: Point, depth: Index, end: Index | None, dtype: DType) -> Reg:
        product = self.product
        return self.operand(access, product.lhs, row + unflatten(depth, product.depth), before(end, depth), dtype)

    def packed(
        self, access: Access, width: int, run: int, batch: Point, depth: Index, column: Index, end: Index | None
    ) -> Reg:
        weight, packing = self.product.weight(width, run)
        padded_columns, padded_depth = -(-packing.columns // width) * width, -(-packing.depth // run) * run
        mask = () if padded_columns % self.block_columns == 0 else (padded_columns - 1 - column,)
        mask += before(None if end is None else padded_depth, depth)
        return memory.load(access.k, access.tensors.buffer(weight), packing.address(batch, depth, column), mask)

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        partials = k.fast(self.product.sum_type, self.partial_bytes // self.product.sum_type.itemsize)
        own = (
            [block.column_block]
            if block.column_block is not None
            else k.loop(self.column_blocks, self.column_blocks in (1, 2))
        )
        for column_block in own:
            first = column_block * self.block_columns
            fragments = self.multiply(k, access, block, first)
            if block.last_stage:
                k.release()
            if self.split == 1:
                self.finish(access, block, first, fragments)
                continue
            for fragment in fragments:
                address = (self.part(k) * self.block_rows + fragment.row) * self.pitch + fragment.column
                memory.store(k, partials, address + lane(fragment.sums.lanes), fragment.sums)
            k.barrier()
            cells = self.block_rows * self.block_columns
            width = next(n for n in (4, 2, 1) if self.block_columns % n == 0 and (cells >= n * self.threads or n <= 2))
            totals, guards = [], []
            for turn in range(-(-cells // (width * self.threads))):
                cell = turn * self.threads + k.thread
                guards.append(unproven([cells // width - 1 - cell]))
                row, column = unflatten(
                    minimum(cell, cells // width - 1) * width, (self.block_rows, self.block_columns)
                )
                addresses = [(i * self.block_rows + row) * self.pitch + column + lane(width) for i in range(self.split)]
                total, *others = [memory.load(k, partials, address) for address in addresses]
                for other in others:
                    total = math.call(k, Fn.ADD, total, other)
                totals.append(Fragment(row, column, total))
            self.finish(access, block, first, totals, guards)
            if block.column_block is None:
                k.barrier()

    def finish(
        self, access: Access, block: Block, first: Index, fragments: Sequence[Fragment], owned: Sequence[Mask] = ()
    ) -> None:
        """All loads of the epilogue come before its stores, which they could not otherwise overtake."""
        ready = []
        for number, fragment in enumerate(fragments):
            row, exists = block.row(fragment.row, 0)
            column = first + fragment.column + lane(fragment.sums.lanes)
            mask = exists + (owned[number] if owned else ())
            ready += self.results(access, row, column, fragment.sums, mask, self.column_mask(column))
        access.store(ready)


def before(end: Index | None, position: Index) -> Mask:
    return () if end is None else (end - 1 - position,)
