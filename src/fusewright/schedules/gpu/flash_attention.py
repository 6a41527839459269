"""FlashAttention: scores, their softmax and the product with the values, with nothing leaving the registers between.

The sums of one mma come out in just the places where the next one wants its operand. So a warp takes 16 queries through
all three stages, a few keys at a time. Its softmax is online: it works with the greatest score so far, and scales down
what it has summed whenever that grows.

                 32 keys, 8 for each t
    query g      [ t=0 | t=1 | t=2 | t=3 ]    -> weights -> [ accumulators: 16 queries by the head size ]
    query g + 8  [ t=0 | t=1 | t=2 | t=3 ]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

from fusewright.dtypes import F32, U32, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.chains import Chain
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.exponentials import clears_nan, path_to_weights
from fusewright.graph.masks import Band, band_in
from fusewright.graph.primitives import Contract
from fusewright.index import Index, Mask, Point, Shape, flatten, maximum, predicate, unflatten, volume
from fusewright.kernel import math
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads
from fusewright.kernel.ir import Reg, Variable, join, select
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access, Location, Placement
from fusewright.schedules.common.gemm import Gemm, GemmSchedule
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.gemm import GpuGemm, before
from fusewright.schedules.gpu.gemm_mma import interleaved

STEP_KEYS = 32


@dataclass(frozen=True)
class Attention(GemmSchedule):
    """Its region and GEMM are those of the chain's last stage, so K runs over the keys."""

    chain: Chain

    @cached_property
    def scoring(self) -> Gemm:
        return Gemm(self.chain.stages[0], self.context)


@dataclass(frozen=True)
class FlashAttention(GpuGemm, Attention):
    warps: int  # They lie along the queries.
    steps: int  # This many come between one rescaling and the next.

    @property
    def threads(self) -> int:
        return WARP * self.warps * self.split_k

    @property
    def block_m(self) -> int:
        return 16 * self.warps

    @property
    def block_keys(self) -> int:
        return STEP_KEYS * self.steps

    @property
    def spare_registers(self) -> int:
        return 0

    @cached_property
    def band(self) -> Band:
        return band_of(self.chain)

    def visible_keys(self, k: Builder, block: Block) -> Index | None:
        """Say how many keys a causal mask leaves to the block's last query. The others add nothing to any sum."""
        offset = self.band.ahead
        return None if offset is None else k.opaque(maximum(0, block.first + block.size + offset))

    def place(self, workgroup: Index) -> Point:
        """Under a causal mask the last queries take longest, so they all start first."""
        return super().place(workgroup) if self.band.ahead is None else last_rows_first(workgroup, self.grid)

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        """The epilogue has its rows in other threads, so what it needs of the softmax goes through shared memory."""
        origin = flatten(block.batch, self.gemm.batch) * self.gemm.m + block.first
        per_row = {
            x: Location(k.shared(arithmetic(x.dtype), self.block_m), partial(_row_number, x.shape, origin))
            for x in self.chain.stages[1].stored
            if x.shape[-1] == 1
        }
        super().emit_block(k, Access(access.arguments, self.region, Placement(per_row, per_row.keys())), block)


class Softmax:
    """What all online softmaxes share. What there is one of for each of a thread's queries is a vector."""

    def __init__(self, schedule: Attention, access: Access, queries: int) -> None:
        scoring, softmax, _ = schedule.chain.stages
        self.k, self.operand_type = access.k, schedule.gemm.operand_type
        self.scoring = Access(access.arguments, scoring, access.placement)
        self.softmax = Access(access.arguments, softmax, access.placement, coarse=True)
        self.maximum, self.sum = softmax.anchors
        self.greatest, self.total = (Variable(self.k.const(start, F32, queries)) for start in (-inf, 0))
        self._clears = any(map(clears_nan, path_to_weights(schedule.gemm.lhs)))

    def cleared(self, x: Reg) -> Reg:
        """Make NaN zero, if the model does that to its weights."""
        return select(x != x, 0, x) if self._clears else x

    def packed(self, exponentials: Reg) -> Reg:
        """Give the words that the last GEMM multiplies."""
        return math.convert(self.cleared(exponentials), self.operand_type).bitcast(U32)

    def of_row(self, row: Point, greatest: Reg, total: Reg) -> dict[Value, Reg]:
        """Give what the last GEMM's epilogue needs of a query's softmax."""
        once = (x for x in self.softmax.region.stored if x.shape[-1] == 1)
        return self.softmax.members(once, (*row, 0), (), {self.maximum: greatest, self.sum: total})


class Scores(NamedTuple):
    """A thread's 8 keys of its two queries."""

    first: Index
    mask: Mask
    known: list[dict[Value, Reg]]  # For each query, this is what the first stage passes on.


class FlashSoftmax(Softmax):
    """Thread 4*g + t has queries g and g + 8."""

    def __init__(
        self, schedule: FlashAttention, access: Access, block: Block, accumulators: Sequence[Variable]
    ) -> None:
        """The `accumulators` are the last GEMM's, each with tiles of four lanes."""
        super().__init__(schedule, access, queries=2)
        self.schedule, self.accumulators = schedule, accumulators
        _, warp, self.g, self.t = unflatten(self.k.thread, (schedule.split_k, schedule.warps, 8, 4))
        self.rows = [block.row(warp * 16 + half + self.g, 0) for half in (0, 8)]

    def scores(self, first: Index, end: Index | None, tiles: Sequence[Reg]) -> Scores:
        """Apply the first GEMM's epilogue to four tiles, whose keys were permuted so that a thread has neighbours."""
        access, stage, first = self.scoring, self.scoring.region, first + self.t * 8
        scores = Scores(first, before(end, first + lane(8)), [])
        outside = [value for value in stage.stored if value in self.schedule.chain.stored]
        for number, (row, exists) in enumerate(self.rows):
            point, mask = (*row, first + lane(8)), scores.mask
            known = {self.schedule.scoring.anchor: join([x.slice(2 * number, 2) for x in tiles])}
            scores.known.append(access.members(stage.stored, point, mask, known))
            access.store(access.results(point, known, exists + mask, outside, mask))
        return scores

    def weights(self, steps: Sequence[Scores]) -> list[Reg]:
        """Turn each step's scores into two operands of the last GEMM, and rescale the accumulators for them."""
        by_row, operands = zip(*(self._in_rows(self.maximum.operands[0], -inf, step) for step in steps)), []
        greatest = join([across_lanes(Fn.MAX, join(row)) for row in by_row])
        shift = self._rescale(across_threads(self.k, Fn.MAX, greatest, 4))
        for step in steps:
            for number, known in enumerate(step.known):
                known[self.maximum] = shift.slice(number)
            weights = self._in_rows(self.sum.operands[0], 0, step)
            totals = join([across_lanes(Fn.ADD, x) for x in weights])
            self.total.value += totals
            pair = list(map(self.packed, weights))
            operands += [interleaved(pair, word) for word in (0, 2)]
        return operands

    def finish(self) -> None:
        k, split_k, stride = self.k, self.schedule.split_k, WARP * self.schedule.warps
        if split_k > 1:
            self._rescale(across_threads(k, Fn.MAX, self.greatest.value, split_k, stride))
        total = across_threads(k, Fn.ADD, across_threads(k, Fn.ADD, self.total.value, 4), split_k, stride)
        for number, (row, exists) in enumerate(self.rows):
            known = {self.maximum: self.greatest.value.slice(number), self.sum: total.slice(number)}
            first_of_row = predicate(exists, self.t <= 0, self.schedule.k_part(k) <= 0)
            self.softmax.store(self.softmax.results((*row, 0), known, first_of_row, self.softmax.placement.shared))
        k.barrier()

    def _in_rows(self, value: Value, fill: float, step: Scores) -> list[Reg]:
        points = [(*row, step.first + lane(8)) for row, _ in self.rows]
        return [self.softmax.load_or(fill, value, p, step.mask, known).splat(8) for p, known in zip(points, step.known)]

    def _rescale(self, score: Reg) -> Reg:
        """Bring the sums in line with a score that may be the greatest, and return what to subtract from scores now."""
        earlier = self.greatest.value
        greatest = math.call(Fn.MAX, earlier, score)
        shift = shift_for(greatest)
        factor = math.call(Fn.EXP, earlier - shift, coarse=True)
        self.greatest.value = greatest
        self.total.value *= factor
        for accumulator in self.accumulators:
            factors = repeated_by_query(self.cleared(factor), accumulator.lanes)
            accumulator.value *= factors
        return shift


def shift_for(greatest: Reg) -> Reg:
    """Give what to subtract from scores. A row that is all masked so far is no NaN yet."""
    return select(greatest == -inf, 0, greatest)


def repeated_by_query(pair: Reg, lanes: int) -> Reg:
    """Line up a number for each of two queries with accumulators, where each query has two lanes in turn."""
    return join([pair.slice(i // 2 % 2) for i in range(lanes)])


def keeps_scores(chain: Chain) -> bool:
    """Tell whether no other kernel needs anything of the first stage."""
    return set(chain.stages[0].stored).isdisjoint(chain.stored)


def last_rows_first(workgroup: Index, grid: Shape) -> Point:
    *batch, rows, columns = grid
    row_block, *entry, column_block = unflatten(workgroup, (rows, *batch, columns))
    return *entry, rows - 1 - row_block, column_block


def band_of(chain: Chain) -> Band:
    """Masked scores can be skipped only if nothing else is made of them."""
    scoring, softmax, _ = chain.stages
    scores = softmax.anchors[0].operands[0]
    plain = scores.shape == scoring.domain and volume(scores.shape[-2:-1]) == volume(_queries(scoring))
    if not (plain and keeps_scores(chain)):
        return Band()
    band = band_in(scores, scoring.anchors[0])
    at_hand = band.bias in scoring.inlined or band.bias in scoring.inputs
    return band if at_hand or not band.bias else Band()


def _queries(scoring: Region) -> Shape:
    assert isinstance(scoring.kind, Contract)
    return scoring.domain[scoring.kind.batch : -1]


def _row_number(shape: Shape, origin: Index, point: Point) -> Index:
    return flatten(point, shape) - origin
