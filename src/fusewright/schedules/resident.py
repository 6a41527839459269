"""A chain on matrix units whose intermediates never leave the registers.

The sums of one product come out of the instruction in just the places where the next one wants its operand. So a warp
takes 16 rows through every stage, and where rows are long, several warps each keep a share of their columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product as combinations

from fusewright.dtypes import F32, HALVES, U32, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.chains import Chain
from fusewright.fusion.group import Group
from fusewright.graph import Value
from fusewright.graph.primitives import Contract, Reduce
from fusewright.index import Index, Mask, Point, example, fixed, flatten, minimum, unflatten, unproven
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads, matrix_step
from fusewright.kernel.ir import Buffer, Reg
from fusewright.kernel.memory import NotHeldError
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block, waves
from fusewright.schedules.contraction import Contraction, Product, before
from fusewright.schedules.matrix_unit import WARP, Fragments
from fusewright.schedules.sweep import Cell, Sweep
from fusewright.schedules.tensors import Context, Location

STEP = 32  # 16-bit elements in one step of `Fragments`
MAX_ROUNDS = 8  # steps of columns that one warp can hold: 16 registers each
MAX_DEPTH = 256  # of the first product, whose left side is held too


@dataclass(frozen=True)
class Resident(Contraction):
    """Its group and product are those of the chain's first stage."""

    chain: Chain
    down: int  # warps along the rows
    split: int  # and along the columns

    @property
    def threads(self) -> int:
        return WARP * self.down * self.split

    @property
    def block_rows(self) -> int:
        return 16 * self.down

    @property
    def rounds(self) -> int:
        return -(-fixed(self.product.n) // (STEP * self.split))

    def block_seconds(self) -> float:
        return self.seconds() / max(1, waves(self.groups, self.hardware))

    def seconds(self) -> float:
        instructions = self.rounds * (260 + example(self.product.k) * 2) + 150 + 200 * (self.split > 1)
        warps = waves(self.groups, self.hardware) * self.threads // WARP
        at_once = min(warps, 65536 // (WARP * (16 * self.rounds + 64)))
        fetching = waves(self.groups, self.hardware) * example(self.product.n * self.product.k) * 4 / 40
        return (instructions * warps / 4 + -(-warps // max(1, at_once)) * (2 * instructions + 1200) + fetching) / 1.7e9

    def shares(self, k: Builder) -> Iterator[tuple[Index, Index | None]]:
        """Where each of this warp's steps of columns starts and, if it may be cut short, where the columns end."""
        columns, stride = fixed(self.product.n), STEP * self.split
        for start in range(0, columns, stride):
            yield start + k.thread // (WARP * self.down) * STEP, None if start + stride <= columns else columns

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        tensors, (_, y, g, t) = access.tensors, unflatten(k.thread, (self.split, self.down, 8, 4))
        for value in self.chain.passed:
            held = Buffer(arithmetic(value.dtype), held={})
            tensors.in_fast_memory[value] = Location(held, lambda point, shape=value.shape: flatten(point, shape))  # type: ignore[misc]
        tensors.not_needed_outside = set(self.chain.passed) - set(self.chain.stored)
        rows = [block.row(y * 16 + half + g, 0) for half in (0, 8)]
        self.first_product(k, access, block, rows, g, t)
        for stage in self.chain.stages[1:]:
            if isinstance(stage.kind, Reduce):
                cells = [(dict(enumerate(point)), exists) for point, exists in rows]
                member = t + 4 * (k.thread // (WARP * self.down))
                _HeldRows(self, stage).sweep(k, Access(tensors, stage), cells, member, 8)
            else:
                whole = Block(block.batch, block.shape, block.first, block.size)
                self.last_product(stage).emit_block(k, Access(tensors, stage), whole)

    def first_product(
        self, k: Builder, access: Access, block: Block, rows: Sequence[tuple[Point, Mask]], g: Index, t: Index
    ) -> None:
        product, dtype, depth = self.product, self.product.operand_type, fixed(self.product.k)

        def words(value: Value, lead: Point, start: int, trail: Point = ()) -> Reg:
            position = start + t * 8 + lane(8)
            point, mask = lead + unflatten(position, product.depth) + trail, before(depth, position)
            return k.bitcast(k.splat(self.operand(access, value, point, mask, dtype), 8), U32)

        lhs = {start: [words(product.lhs, row, start) for row, _ in rows] for start in range(0, depth, STEP)}
        for first, end in self.shares(k):
            tiles = []
            for tile in range(4):  # columns are dealt to them so that each thread ends up with 8 neighbours
                column, sums = first + g // 2 * 8 + tile * 2 + g % 2, k.const(0, F32, 4)
                column = column if end is None else minimum(column, end - 1)
                for (start, pair), word in combinations(lhs.items(), (0, 2)):
                    rhs = words(product.rhs, block.batch, start, unflatten(column, product.columns))
                    a = k.join([k.slice(row, word + i) for i in (0, 1) for row in pair])
                    sums = matrix_step(k, a, k.slice(rhs, word, 2), sums, dtype)
                tiles.append(sums)
            column = first + t * 8 + lane(8)
            for half, (row, exists) in enumerate(rows):
                sums = k.join([k.slice(tile, 2 * half, 2) for tile in tiles])
                access.store(self.results(access, row, column, sums, exists, before(end, column)))

    def last_product(self, stage: Group) -> Fragments:
        product = Product(stage, self.context)
        wide = next(n for n in (1, 2, 4) if 16 * n >= example(product.n) or n == 4)
        return _Unrolled(self.context, stage, product, self.split, 2, wide, self.down, 1)


@dataclass(frozen=True)
class _Unrolled(Fragments):
    """Registers have no addresses, so what reads them cannot be a loop."""

    @property
    def unroll(self) -> int:
        return self.rounds


class _HeldRows(Sweep):
    def __init__(self, schedule: Resident, group: Group) -> None:
        self.schedule, self.context, self.group = schedule, schedule.context, group

    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        for first, end in self.schedule.shares(k):
            column = first + k.thread % 4 * 8 + lane(8)
            yield self.axes.locate(column, self.axes.reduced), unproven(before(end, column))

    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        both = across_threads(k, fn, k.join([across_lanes(k, fn, partial) for partial in partials]), 4)
        both = across_threads(k, fn, both, self.schedule.split, WARP * self.schedule.down)
        return [k.slice(both, row) for row in range(len(partials))]


def resident_schedules(chain: Chain, context: Context) -> list[Resident]:
    """None unless every stage reads each element in the thread that has it, which writing the kernel finds out."""
    first, *others = chain.stages
    products = [Product(stage, context) for stage in chain.stages if isinstance(stage.kind, Contract)]
    if not isinstance(first.kind, Contract) or not all(isinstance(stage.kind, Reduce) for stage in others[:-1]):
        return []
    product = products[0]
    if product.packed or not {p.operand_type for p in products} <= HALVES.intersection(context.hardware.matrix_types):
        return []
    if not isinstance(product.n, int) or product.k not in range(1, MAX_DEPTH + 1):
        return []
    if any(p.k != product.n for p in products[1:]) or any(stage.domain != first.domain for stage in others[:-1]):
        return []
    found = [
        schedule
        for down, split in combinations((1, 2, 4), (1, 2, 4, 8))
        if 0 < (schedule := Resident(context, first, product, chain, down, split)).rounds <= MAX_ROUNDS
        and schedule.threads <= min(256, context.hardware.group_size)
        and (split == 1 or STEP * split < 2 * product.n)
    ]
    try:
        return found if found and found[-1].trace() else []
    except NotHeldError:
        return []
