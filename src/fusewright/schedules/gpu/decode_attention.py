"""Attention of a few queries over a long cache, on tensor cores. A cluster of workgroups shares out the keys.

    keys    [ warp 0 | warp 1 | ... ][ warp 0 | warp 1 | ... ] ...    Each warp has an online softmax of its own.
            `--- workgroup 0 -------'`--- workgroup 1 -------'

A warp takes up to 8 queries, and its thread 4*g + t has query g. At the end the warps of a workgroup merge their sums
in shared memory. Then each workgroup gets a share of the results from all the others, and runs the epilogue for those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, product
from math import inf
from typing import NamedTuple

from fusewright.dtypes import BOOL, F32, U32
from fusewright.functions import Fn
from fusewright.fusion.chains import DECODING_ROWS, Chain
from fusewright.graph import Value, topological
from fusewright.graph.masks import hiding
from fusewright.index import (
    Index,
    Mask,
    Point,
    bounds,
    ceil_div,
    maximum,
    minimum,
    predicate,
    size_hint,
    unflatten,
    volume_hint,
)
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import Cluster, across_lanes, across_threads
from fusewright.kernel.ir import Reg, Variable, fma, join
from fusewright.kernel.memory import Write
from fusewright.kernel.tensor_cores import mma, upper_rows
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm, as_words
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.flash_attention import Attention, Softmax, keeps_scores, shift_for

ROWS = 8
USUAL_KEYS = 2048  # A cache whose length is open is planned for with so many.


class Sums(NamedTuple):
    """Of one query over some keys. The terms are exp(score - greatest)."""

    greatest: Reg
    total: Reg
    weighted: Reg  # These are four features of the values.


@dataclass(frozen=True)
class DecodeAttention(Attention):
    cluster: int
    warps: int
    run: int  # A thread has the scores of so many neighbouring keys at a time.

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def block_m(self) -> int:
        return min(ROWS, bounds(self.gemm.m)[1])

    @property
    def column_blocks(self) -> Index:
        return self.cluster

    @property
    def fours(self) -> int:
        """Count a query's results, in fours."""
        return size_hint(self.gemm.n) // 4

    @property
    def share(self) -> int:
        """Each workgroup finishes so many fours."""
        return -(-self.block_m * self.fours // self.cluster)

    def block_seconds(self) -> float:
        return 0 if size_hint(self.gemm.m) <= DECODING_ROWS else 1

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        cluster, rank = Cluster(k, self.cluster, 1) if self.cluster > 1 else None, block.column_block or 0
        warp, last = _Warp(self, access, block), self.block_m * self.fours - 1
        stride, first = self.cluster * self.warps * 4 * self.run, (rank * self.warps + warp.number) * 4 * self.run
        own = minimum(rank * self.share + k.thread % self.share, last)
        warp.take(first, is_first=True)
        # Only the loads of this rehearsal stay, so that nothing waits for them at the end.
        made_up = Sums(k.const(0, F32), k.const(1, F32), k.const(0, F32, 4))
        warp.finish(Access(access.arguments, self.region, rehearsal=True), own, made_up)
        for iteration in k.loop(maximum(ceil_div(self.gemm.k, stride), 1) - 1):
            with k.when_any(warp.sees(later := first + (iteration + 1) * stride)):
                warp.take(later)
        sums = warp.merged(warp.exchanged(minimum(k.thread, last)))
        if cluster:
            words = join([sums.weighted, *sums[:2], *sums[:2]])
            board = cluster.exchange(words, k.thread // self.share, k.thread % self.share, self.share)
        with k.when(k.thread < self.share, rank * self.share + k.thread <= last):
            if cluster:
                parts = (memory.load(k, board, 8 * (i * self.share + k.thread) + lane(8)) for i in range(self.cluster))
                sums = warp.merged([Sums(x.slice(4), x.slice(5), x.slice(0, 4)) for x in parts])
            access.store(warp.finish(access, own, sums))


class _Warp(Softmax):
    """One warp's way through its keys."""

    def __init__(self, schedule: DecodeAttention, access: Access, block: Block) -> None:
        super().__init__(schedule, access, queries=1)
        self.schedule, self.access, self.block, self.run, k = schedule, access, block, schedule.run, access.k
        self.number, self.g, self.t = unflatten(k.thread, (schedule.warps, 8, 4))
        self.row, self.keys = block.row(minimum(self.g, block.size - 1), 0)[0], schedule.gemm.k
        self.features = range(0, 4 * schedule.fours, 64)
        self.tiles = [[Variable(k.const(0, F32, 2)) for _ in range(8)] for _ in self.features]

    def place(self, first: Index) -> tuple[Point, Mask]:
        """Say which scores the thread has."""
        keys = first + self.t * self.run + lane(self.run)
        return (*self.row, keys), predicate(keys < self.keys)

    def sees(self, first: Index) -> Reg:
        """Tell whether the masks leave any of the warp's scores. Most of a static cache may be unfilled."""
        k, (point, mask), stages = self.k, self.place(first), (self.scoring.region, self.softmax.region)
        computed, seen = {x for stage in stages for x in stage.places}, k.holds(mask).splat(self.run)
        for x in hiding(self.maximum.operands[0], computed):
            if computed.isdisjoint(topological([x], computed.__contains__)):
                owner = self.scoring if x in stages[0].inputs or x in stages[0].inlined else self.softmax
                element = owner.load(x, point, mask)
                seen &= element if x.dtype == BOOL else element != -inf
        # Where shuffles and tensor cores are emulated, they take the whole workgroup.
        return across_threads(k, Fn.OR, across_lanes(Fn.OR, seen), WARP if k.hardware.shuffles else k.threads)

    def line(self, value: Value, lead: Point, trail: Point = (), mask: Mask = ()) -> list[Reg]:
        """Load the thread's features of a query or a key, eight of each 32."""
        gemm = self.schedule.scoring
        places = (start + 8 * self.t + lane(8) for start in range(0, size_hint(gemm.k), 32))
        load = partial(self.schedule.operand, self.scoring, value, dtype=gemm.operand_type)
        return [as_words(load((*lead, kk, *trail), predicate(mask, kk < gemm.k)), 8) for kk in places]

    def cached(self, first: Index) -> tuple[list[list[Reg]], list[list[Reg]]]:
        """Load keys and values. The keys are permuted so that each thread gets the scores of neighbours."""
        schedule, batch, g = self.schedule, self.block.batch, self.g
        places = (first + g // 2 * self.run + 2 * tile + g % 2 for tile in range(self.run // 2))
        keys = [self.line(schedule.scoring.rhs, batch, (x,), predicate(x < self.keys)) for x in places]
        own = [first + self.t * self.run + i for i in range(self.run)]
        load = partial(schedule.rhs, self.access, batch, dtype=schedule.gemm.operand_type)
        columns = (start + 8 * g + lane(8) for start in self.features)
        return keys, [[load(x, j, predicate(x < self.keys, j < schedule.gemm.n)) for x in own] for j in columns]

    def take(self, first: Index, is_first: bool = False) -> None:
        k, schedule, dtype = self.k, self.schedule, self.schedule.gemm.operand_type
        keys, values = self.cached(first)
        if is_first:
            memory.prefetch_loads(k, chain(*keys, *values))
        query = self.line(schedule.scoring.lhs, self.row)
        weights, factor = self.weights(first, join([self.scores(query, key) for key in keys]))
        self.total.value = fma(self.total.value, factor, across_lanes(Fn.ADD, weights))
        words, zeros = self.packed(weights), k.const(0, F32, 2)
        for (lines, sums), j in product(zip(values, self.tiles), range(8)):
            column = join([x.slice(j) for x in lines]).bitcast(U32)
            x = join([zeros if is_first else sums[j].value * self.cleared(factor), zeros])
            for word in range(0, words.lanes, 2):
                x = mma(k, upper_rows(words, word), column.slice(word, 2), x, dtype)
            sums[j].value = x.slice(0, 2)

    def scores(self, query: Sequence[Reg], key: Sequence[Reg]) -> Reg:
        k, total = self.k, self.k.const(0, F32, 4)
        for (a, b), word in product(zip(query, key), (0, 2)):
            total = mma(k, upper_rows(a, word), b.slice(word, 2), total, self.schedule.scoring.operand_type)
        return total.slice(0, 2)

    def weights(self, first: Index, sums: Reg) -> tuple[Reg, Reg]:
        """Give the terms of the softmax, and the factor that brings earlier sums in line with them."""
        point, mask = self.place(first)
        known = self.scoring.members(self.scoring.region.stored, point, mask, {self.schedule.scoring.anchor: sums})
        scores = self.softmax.load_or(-inf, self.maximum.operands[0], point, mask, known).splat(self.run)
        earlier, own = self.greatest.value, across_threads(self.k, Fn.MAX, across_lanes(Fn.MAX, scores), 4)
        self.greatest.value = most = math.call(Fn.MAX, earlier, own)
        terms = self.softmax.load_or(0, self.sum.operands[0], point, mask, {**known, self.maximum: shift_for(most)})
        return terms.splat(self.run), math.call(Fn.EXP, earlier - shift_for(most), coarse=True)

    def exchanged(self, four: Index) -> list[Sums]:
        """Give each warp's sums for one of the block's fours. A line has the features, and then what all share."""
        k, schedule, width = self.k, self.schedule, 4 * self.schedule.fours
        rows, pitch = schedule.block_m, width + 4
        board, line = k.shared(F32, schedule.warps * rows * pitch), (self.number * rows + self.g) * pitch
        shared = join([self.greatest.value, across_threads(k, Fn.ADD, self.total.value, 4)])
        with k.when(self.g < rows):
            memory.store(k, board, line + width + lane(2), shared, predicate(self.t < 1))
            for (start, sums), odd in product(zip(self.features, self.tiles), (0, 1)):
                column, features = start + 8 * (2 * self.t + odd), join([x.value.slice(odd) for x in sums])
                memory.store(k, board, line + column + lane(8), features, predicate(column < width))
        k.barrier()
        found = []
        for line in ((warp * rows + four // schedule.fours) * pitch for warp in range(schedule.warps)):
            shared = memory.load(k, board, line + width + lane(2))
            weighted = memory.load(k, board, line + four % schedule.fours * 4 + lane(4))
            found.append(Sums(shared.slice(0), shared.slice(1), weighted))
        return found

    def merged(self, parts: Sequence[Sums]) -> Sums:
        most = reduce(partial(math.call, Fn.MAX), (x.greatest for x in parts))
        total, weighted = most.k.const(0, F32), most.k.const(0, F32, 4)
        for x in parts:
            factor = math.call(Fn.EXP, x.greatest - shift_for(most), coarse=True)
            total, weighted = fma(x.total, factor, total), fma(x.weighted, self.cleared(factor), weighted)
        return Sums(most, total, weighted)

    def finish(self, access: Access, four: Index, sums: Sums) -> list[Write]:
        number, column = four // self.schedule.fours, four % self.schedule.fours
        row, exists = self.block.row(number, 0)
        known = self.of_row(row, sums.greatest, sums.total) | {self.schedule.gemm.anchor: sums.weighted}
        return access.results((*row, column * 4 + lane(4)), known, exists)


def decode_attentions(chain: Chain, context: Context) -> list[DecodeAttention]:
    """The likeliest comes first."""
    first, _, last = chain.stages
    scoring, gemm, hardware = Gemm(first, context), Gemm(last, context), context.hardware
    plain = len(scoring.k_shape) == len(gemm.n_shape) == 1 and keeps_scores(chain)
    if not (plain and gemm.n in range(8, 257, 8) and 0 < size_hint(gemm.m) <= DECODING_ROWS):
        return []
    keys, heads = min(bounds(gemm.k)[1], max(size_hint(gemm.k), USUAL_KEYS)), volume_hint(gemm.batch)

    def fits(x: DecodeAttention) -> bool:
        shared = 16 * x.warps * x.block_m * (x.fours + 1) + 48 * x.threads
        useful = x.cluster <= hardware.max_cluster and 2 * x.run * x.warps * x.cluster < max(keys, 17)
        return useful and x.share * x.cluster <= x.threads <= hardware.max_threads and shared < hardware.shared_bytes

    def misfit(x: DecodeAttention) -> tuple[float, ...]:
        rounds = -(-keys // (4 * x.run * x.warps * x.cluster)) * -(-heads * x.cluster // hardware.cores)
        crowds = x.cluster > 8 and 2 * heads * x.cluster > hardware.cores  # Few parts of a chip have room for one.
        return crowds, rounds * x.run * (x.warps + 1), abs(x.warps - 8)

    choices = product((1, 2, 4, 8, 16), (2, 4, 8, 16), (4, 8))
    return sorted(filter(fits, (DecodeAttention(context, last, gemm, chain, *x) for x in choices)), key=misfit)
