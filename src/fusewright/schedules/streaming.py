"""Attention on matrix units, for rows of any length: its intermediates never leave the registers.

The sums of one product come out of the instruction in just the places where the next one wants its operand. So a warp
takes 16 rows through all three stages, a few columns at a time. It works with the greatest score so far, and scales
down what it has summed whenever that grows. Several warps may each take a part of the columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product as cartesian
from math import inf
from typing import NamedTuple

from fusewright.dtypes import F32, U32, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.chains import Chain
from fusewright.graph import Value
from fusewright.graph.exponentials import clears_nan, path_to_weights
from fusewright.index import Index, Mask, Point, Shape, at, example, fixed, flatten, minimum, unflatten, unproven
from fusewright.kernel import math
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads, matrix_step
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block
from fusewright.schedules.contraction import Cooperative, Fragment, Product, before
from fusewright.schedules.estimate import Rates, Work
from fusewright.schedules.matrix_unit import WARP
from fusewright.schedules.tensors import Context, Location

STEP = 32  # depths of two instructions: 16 bytes for each of the four threads that share a row


@dataclass(frozen=True)
class Streaming(Cooperative):
    """Its group and product are those of the chain's last stage."""

    chain: Chain
    down: int  # warps along the rows
    stride: int  # steps of columns between one rescaling and the next

    RATES = Rates(0.16, 1.2, 1.2, 0, 0.016, 0.002, 0.0076, 300, 1.2, 0.2, 900, 640)

    @property
    def threads(self) -> int:
        return WARP * self.down * self.split

    @property
    def block_rows(self) -> int:
        return 16 * self.down

    @property
    def block_columns(self) -> int:
        return next(n for n in (16, 32, 64, 128) if n >= example(self.product.n) or n == 128)

    @property
    def run(self) -> int:
        """Tiles whose columns are dealt out so that a thread reads neighbours, and ends up with twice as many."""
        return min(self.block_columns // 8, 8)

    @cached_property
    def scoring(self) -> Product:
        return Product(self.chain.stages[0], self.context)

    def work(self, overlapping: bool) -> Work:
        steps = -(-example(self.product.k) // (STEP * self.stride * self.split))
        widths, warps = example(self.scoring.k) + self.block_columns, self.threads // WARP
        serial = steps * (self.stride * (170 + widths) + 50 + self.block_columns // 2) + 150 * (self.split > 1)
        loads = steps * self.stride * warps * widths / 2
        registers = 56 + widths // 2 + self.stride * (16 + widths // 8)
        return Work(serial * warps, loads, 0, steps - 1, serial, 65536 // (self.threads * registers))

    def fragments(self, k: Builder) -> list[Fragment]:
        _, y, g, t = unflatten(k.thread, (self.split, self.down, 8, 4))
        places = cartesian((0, 8), range(0, self.block_columns, 8 * self.run), (0, 1))
        return [Fragment(y * 16 + half + g, first + (2 * t + odd) * self.run, self.run) for half, first, odd in places]

    @property
    def spare_registers(self) -> int:
        return 0

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        warp = _Warp(self, access, block)
        for start, end in self.depth_steps(k, STEP * self.stride, 1):
            steps = [warp.score(start + step * STEP, end) for step in range(self.stride)]
            shift = warp.rescale(across_threads(k, Fn.MAX, warp.greatest_of(steps), 4))
            for step in steps:
                warp.weigh(step, shift, first_column)
        warp.finish_rows()
        sums, places = list(map(k.read, warp.sums)), cartesian((0, 2), range(0, len(warp.sums), self.run), (0, 1))
        return [k.join([k.slice(x, half + odd) for x in sums[j : j + self.run]]) for half, j, odd in places]


class _Step(NamedTuple):
    """A thread's 8 columns of its two rows."""

    first: Index
    end: Index | None
    known: list[dict[Value, Reg]]  # for each row, what the first stage passes on

    @property
    def mask(self) -> Mask:
        return unproven(before(self.end, self.first + lane(8)))


class _Warp:
    """Thread 4*g + t has rows g and g + 8. What there is one of for each row is a vector of two lanes."""

    def __init__(self, schedule: Streaming, access: Access, block: Block) -> None:
        self.schedule, self.block, self.k, chain = schedule, block, access.k, schedule.chain
        k, tensors = access.k, access.tensors
        self.scores, self.weights, self.access = *(Access(tensors, stage) for stage in chain.stages[:2]), access
        self.weights.coarse = True  # the weights are rounded for the product
        _, y, self.g, self.t = unflatten(k.thread, (schedule.split, schedule.down, 8, 4))
        self.rows = [block.row(y * 16 + half + self.g, 0) for half in (0, 8)]
        self.clears = any(map(clears_nan, path_to_weights(schedule.product.lhs)))
        self.maximum, self.sum = chain.stages[1].anchors
        # The epilogue has its rows in other threads, so what it needs of them goes through shared memory.
        self.per_row = [value for value in chain.stages[1].stored if value.shape[-1] == 1]
        origin = flatten(block.batch, schedule.product.batch) * schedule.product.m + block.first
        for value in self.per_row:
            address = partial(_row_number, value.shape, origin)
            tensors.in_fast_memory[value] = Location(k.fast(arithmetic(value.dtype), schedule.block_rows), address)
        tensors.not_needed_outside = set(self.per_row)
        starts = range(0, fixed(schedule.scoring.k), STEP)
        self.queries = {s: [self.words(schedule.scoring.lhs, row, s) for row, _ in self.rows] for s in starts}
        self.greatest, self.totals = (k.variable(k.const(start, F32, 2)) for start in (-inf, 0))
        self.sums = [k.variable(k.const(0, F32, 4)) for _ in range(schedule.block_columns // 8)]

    def words(self, value: Value, lead: Point, start: int, trail: Point = ()) -> Reg:
        """This thread's eight depths of one of the first product's operands."""
        product, depth = self.schedule.scoring, start + self.t * 8 + lane(8)
        point, mask = lead + unflatten(depth, product.depth) + trail, before(product.k, depth)
        element = self.schedule.operand(self.scores, value, point, mask, product.operand_type)
        return self.k.bitcast(self.k.splat(element, 8), U32)

    def score(self, first: Index, end: Index | None) -> _Step:
        """A step of the first product's columns, dealt to four tiles so that each thread gets neighbours."""
        k, product, stage, tiles = self.k, self.schedule.scoring, self.scores.group, []
        for tile in range(4):
            column, sums = first + self.g // 2 * 8 + tile * 2 + self.g % 2, k.const(0, F32, 4)
            column = column if end is None else minimum(column, end - 1)
            for (start, pair), word in cartesian(self.queries.items(), (0, 2)):
                keys = k.slice(self.words(product.rhs, self.block.batch, start, (column,)), word, 2)
                sums = matrix_step(k, _interleaved(k, pair, word), keys, sums, product.operand_type)
            tiles.append(sums)
        step = _Step(first + self.t * 8, end, [])
        outside = [value for value in stage.stored if value in self.schedule.chain.stored]
        for number, (row, exists) in enumerate(self.rows):
            point, known = (
                (*row, step.first + lane(8)),
                {product.anchor: k.join([k.slice(x, 2 * number, 2) for x in tiles])},
            )
            step.known.append(
                {x: self.scores.load(x, at(stage.places[x].point, point), step.mask, known) for x in stage.stored}
            )
            self.scores.store(self.scores.results(point, known, exists + step.mask, outside, step.mask))
        return step

    def cleared(self, x: Reg) -> Reg:
        return self.k.apply(Fn.WHERE, self.k.apply(Fn.NE, x, x), 0, x) if self.clears else x

    def in_rows(self, value: Value, fill: float, step: _Step) -> list[Reg]:
        points = [(*row, step.first + lane(8)) for row, _ in self.rows]
        elements = (self.weights.load_or(fill, value, p, step.mask, known) for p, known in zip(points, step.known))
        return [self.k.splat(element, 8) for element in elements]

    def greatest_of(self, steps: Sequence[_Step]) -> Reg:
        rows = zip(*(self.in_rows(self.maximum.operands[0], -inf, step) for step in steps))
        return self.k.join([across_lanes(self.k, Fn.MAX, self.k.join(row)) for row in rows])

    def rescale(self, score: Reg) -> Reg:
        """Bring the sums in line with a score that may be the greatest. Returns what to subtract from scores now."""
        k, before_now = self.k, self.k.read(self.greatest)
        greatest = math.call(k, Fn.MAX, before_now, score)
        shift = k.apply(Fn.WHERE, k.apply(Fn.EQ, greatest, -inf), 0, greatest)  # all masked so far is no NaN yet
        factor = math.call(k, Fn.EXP, k.apply(Fn.SUB, before_now, shift), coarse=True)
        k.assign(self.greatest, greatest)
        k.assign(self.totals, k.apply(Fn.MUL, k.read(self.totals), factor))
        for total in self.sums:
            k.assign(
                total, k.apply(Fn.MUL, k.read(total), k.join([k.slice(self.cleared(factor), i // 2) for i in range(4)]))
            )
        return shift

    def weigh(self, step: _Step, shift: Reg, first_column: Index) -> None:
        """A step of the last product's depth."""
        k, schedule, dtype = self.k, self.schedule, self.schedule.product.operand_type
        for number, known in enumerate(step.known):
            known[self.maximum] = k.slice(shift, number)
        weights = self.in_rows(self.sum.operands[0], 0, step)
        k.assign(
            self.totals, k.apply(Fn.ADD, k.read(self.totals), k.join([across_lanes(k, Fn.ADD, x) for x in weights]))
        )
        pair = [k.bitcast(math.convert(k, self.cleared(x), dtype), U32) for x in weights]
        for j in range(0, len(self.sums), schedule.run):
            run = first_column + j * 8 + self.g * schedule.run + lane(schedule.run)
            lines = [
                schedule.rhs(self.access, self.block.batch, step.first + i, run, step.end, dtype) for i in range(8)
            ]
            for word, (tile, total) in cartesian((0, 2), enumerate(self.sums[j : j + schedule.run])):
                values = k.bitcast(k.join([k.slice(line, tile) for line in lines[2 * word : 2 * word + 4]]), U32)
                k.assign(total, matrix_step(k, _interleaved(k, pair, word), values, k.read(total), dtype))

    def finish_rows(self) -> None:
        k, split, stride = self.k, self.schedule.split, WARP * self.schedule.down
        if split > 1:
            self.rescale(across_threads(k, Fn.MAX, k.read(self.greatest), split, stride))
        total = across_threads(k, Fn.ADD, across_threads(k, Fn.ADD, k.read(self.totals), 4), split, stride)
        for number, (row, exists) in enumerate(self.rows):
            known = {self.maximum: k.slice(k.read(self.greatest), number), self.sum: k.slice(total, number)}
            first_of_row = *exists, -self.t, -self.schedule.part(k)
            self.weights.store(self.weights.results((*row, 0), known, first_of_row, self.per_row))
        k.barrier()


def _row_number(shape: Shape, origin: Index, point: Point) -> Index:
    return flatten(point, shape) - origin


def _interleaved(k: Builder, rows: Sequence[Reg], word: int) -> Reg:
    return k.join([k.slice(row, word + i) for i in (0, 1) for row in rows])


def streaming_schedules(chain: Chain, context: Context) -> Iterator[Streaming]:
    product = Product(chain.stages[-1], context)
    for split, down, stride in cartesian((1, 2, 4, 8), (1, 2, 4, 8), (1, 2)):
        schedule = Streaming(context, chain.stages[-1], product, split, chain, down, stride)
        useful = split * stride == 1 or STEP * split * stride < 2 * example(product.k)
        fits = schedule.partial_bytes + 16 * schedule.threads < context.hardware.fast_bytes
        if useful and fits and schedule.threads <= min(256, context.hardware.group_size):
            yield schedule
