"""FlashAttention-3: the persistent, warp-specialised form, for many queries.

The TMA unit brings queries, keys and values through a pipeline each. A consumer has 64 queries. It starts the scores of
one step together with the product of the step before, and works out the weights while that product is under way.

    tensor cores   | Q K1 | P0 V0 |        | Q K2 | P1 V1 |        The other consumers fill the gaps.
    the rest              |   weights P1   |      |   weights P2   |
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, product
from math import e, inf, log2, prod
from typing import NamedTuple

from fusewright.dtypes import F16, F32, I32
from fusewright.functions import Fn
from fusewright.fusion.chains import Chain
from fusewright.graph import Value, is_fn, scalar
from fusewright.graph.exponentials import path_to_weights
from fusewright.graph.masks import Band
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
    specialise,
    unflatten,
    volume,
)
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, across_threads
from fusewright.kernel.ir import Reg, Variable, fma, join, select
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Buffer, Op, Shuffle
from fusewright.kernel.tensor_cores import (
    SWIZZLE_BYTES,
    TILE_ALIGNMENT,
    WGMMA_M,
    wgmma,
    wgmma_from_registers,
    wgmma_wait,
)
from fusewright.machines.instructions import WARP, WARPGROUP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.flash_attention import (
    Attention,
    Softmax,
    band_of,
    keeps_scores,
    last_rows_first,
    repeated_by_query,
    shift_for,
)
from fusewright.schedules.gpu.flash_attention_wgmma import LINE
from fusewright.schedules.gpu.persistent import MBARRIER_BYTES, Baton, Persistent, overlapped
from fusewright.schedules.gpu.pipeline import MbarrierPipeline
from fusewright.schedules.gpu.tiles import Matrices, matrices

LOG2_E = log2(e)
MODERATE = 500  # Below this, rounding the greatest score's exponent changes no weight by more than 1e-4 of itself.
OUTWEIGHS_FLOAT16 = -1e30  # No product of float16 brings a key with such a bias near one with a greater bias.
SCANNED = 4  # A thread has so many loads of a bias under way.
OTHER_REGISTERS = 32  # A consumer needs so many besides its scores, weights and sums.
MOST_STAGES = 4


class Stages(NamedTuple):
    number: int
    lines: int
    rows: int

    @property
    def elements(self) -> int:
        return self.number * self.lines * self.rows * LINE


class Stream:
    """The stages in shared memory through which one operand passes."""

    def __init__(self, k: Builder, tiles: Buffer, first: int, shape: Stages, consumers: int) -> None:
        self.tiles, self.first, self.shape = tiles, first, shape
        self.pipeline = MbarrierPipeline(k, shape.number, consumers)

    def start(self, position: Index, line: int = 0) -> Index:
        count, lines, rows = self.shape
        return self.first + (position % count * lines + line) * rows * LINE

    def fetch(self, arguments: Arguments, source: Matrices, batch: Point, first: Index, position: Index) -> None:
        _, lines, rows = self.shape
        mbarrier = self.pipeline.expect(position, lines * rows * SWIZZLE_BYTES)
        for line in range(lines):
            tile = source.tile(arguments, batch, first, rows, line)
            memory.copy_tile(arguments.k, self.tiles, self.start(position, line), tile, mbarrier)


class Span(NamedTuple):
    """One tile of queries, and the keys that it sees."""

    number: Index  # A workgroup counts its tiles.
    block: Block
    first_key: Index
    steps: Index  # There is at least one.
    position: Index  # This is that of its first step in the pipelines.
    unbiased: Index  # The keys before this one have a bias of 0.


@dataclass(frozen=True)
class PersistentFlashAttention(Persistent, Attention):
    warpgroups: int
    block_keys: int
    operands: tuple[Matrices, ...]  # These are the queries, the keys and the values.
    band: Band

    @property
    def consumers(self) -> int:
        return self.warpgroups

    @property
    def block_m(self) -> int:
        return WGMMA_M * self.warpgroups

    @property
    def block_n(self) -> int:
        return -(-specialise(self.gemm.n) // 8) * 8

    @property
    def takes_turns(self) -> bool:
        """With narrow heads the exponentials take longest, and an order among the consumers gains 3% on an H200."""
        return self.block_n <= 80

    @cached_property
    def stages(self) -> list[Stages]:
        """With room for two blocks of queries, the next tile starts without a wait."""
        deep, wide = (-(-size // LINE) for size in (specialise(self.scoring.k), self.block_n))
        room = (self.hardware.shared_bytes - MBARRIER_BYTES) // SWIZZLE_BYTES
        queries, step = deep * self.block_m, (deep + wide) * self.block_keys
        blocks = 2 if 2 * (queries + step) <= room else 1
        steps = min(MOST_STAGES, (room - blocks * queries) // step)
        return [Stages(blocks, deep, self.block_m), *(Stages(steps, n, self.block_keys) for n in (deep, wide))]

    @cached_property
    def headroom(self) -> float:
        """The model multiplies the exponentials by this."""
        return prod(float(scalar(x.operands[1])) for x in path_to_weights(self.gemm.lhs) if is_fn(x, Fn.MUL))

    @property
    def fits(self) -> bool:
        registers = self.block_keys * 3 // 4 + self.block_n // 2 + OTHER_REGISTERS
        return self.stages[1].number >= 2 and registers <= self.consumer_registers and 0 < self.headroom <= 1

    def place(self, workgroup: Index) -> Point:
        """Under a causal mask the last queries take longest. They come first, and every other round of the workgroups
        goes backwards, which evens out their work."""
        if self.band.ahead is None or self.band.behind is not None:
            return unflatten(workgroup, self.grid)
        cores, total = self.hardware.cores, volume(self.grid)
        wave, own = workgroup // cores, workgroup % cores
        return last_rows_first(workgroup + wave % 2 * (minimum(cores, total - wave * cores) - 1 - 2 * own), self.grid)

    def spans(self, k: Builder, padding: Callable[[Index, Block], tuple[Index, Index]]) -> Iterator[Span]:
        """Loop over the tiles. For each, `padding` says where a bias of the keys starts, and where visible keys end."""
        behind, ahead, done = self.band.behind, self.band.ahead, Variable(k.const(0, k.index_type))
        for number, (*batch, row_block, _) in self.own_tiles(k):
            block = Block(tuple(batch), self.gemm.m_shape, row_block * self.block_m, self.block_m)
            unbiased, end = padding(number, block)
            first = 0 if behind is None else k.opaque(maximum(0, minimum(block.first - behind, end - 1)) // 8) * 8
            end = end if ahead is None else minimum(end, block.first + self.block_m + ahead)
            steps, position = k.opaque(maximum(1, ceil_div(end - first, self.block_keys))), k.symbol(done.value, 1 << 8)
            yield Span(number, block, first, steps, position, unbiased)
            done.value = k.index((position + steps) % (2 * self.stages[1].number)).cast(k.index_type)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        *starts, total = accumulate((x.elements for x in self.stages), initial=0)
        tiles, access = k.shared(self.gemm.operand_type, total, TILE_ALIGNMENT), Access(arguments, self.region)
        notes = k.shared(I32, 2 * self.stages[0].number)  # What `padding` gives goes along with the queries.
        with k.before_wait():
            streams = [Stream(k, tiles, start, shape, self.consumers) for start, shape in zip(starts, self.stages)]
            baton = Baton(k, self.consumers)
        roles = partial(self.produce, arguments, streams, notes), partial(self.consume, access, streams, notes, baton)
        self.specialise(access, *roles)

    def produce(self, arguments: Arguments, streams: list[Stream], notes: Buffer) -> None:
        k, (queries, keys, values) = arguments.k, streams
        leads = k.thread % WARP < 1

        def padding(number: Index, block: Block) -> tuple[Index, Index]:
            ends = self.padding(arguments, block) if self.band.bias else (self.gemm.k, self.gemm.k)
            with k.when(leads):
                queries.pipeline.reserve(number)
                if self.band.bias:
                    note = join([k.index(x, I32) for x in ends])
                    memory.store(k, notes, number % queries.shape.number * 2 + lane(2), note)
                queries.fetch(arguments, self.operands[0], block.batch, block.first, number)
            return ends

        def fetch(stream: Stream, source: Matrices, span: Span, step: Index) -> None:
            stream.pipeline.reserve(position := k.opaque(span.position + step))
            stream.fetch(arguments, source, span.block.batch, span.first_key + step * self.block_keys, position)

        with k.when(k.thread % WARPGROUP < (WARP if self.band.bias else 1)):
            for span in self.spans(k, padding):
                with k.when(leads):
                    fetch(keys, self.operands[1], span, 0)
                    for step in k.loop(span.steps):
                        with k.when(step + 1 < span.steps):
                            fetch(keys, self.operands[1], span, step + 1)
                        fetch(values, self.operands[2], span, step)

    def padding(self, arguments: Arguments, block: Block) -> tuple[Index, Index]:
        """Have a warp find the first key with a bias, and the end of those that their bias does not hide."""
        k, length, bias = arguments.k, self.gemm.k, self.band.bias
        assert bias
        access, (row, _) = Access(arguments, self.chain.stages[0]), block.row(0, 0)
        hidden = OUTWEIGHS_FLOAT16 if self.gemm.operand_type == F16 else -inf
        first, end = Variable(k.index(length, I32)), Variable(k.const(0, I32))
        for i in k.loop(ceil_div(length, SCANNED * WARP)):
            for key in (minimum((i * SCANNED + j) * WARP + k.thread % WARP, length - 1) for j in range(SCANNED)):
                x, place = access.load(bias, (*row, key)), k.index(key, I32)
                first.value = select(x == 0, first.value, math.call(Fn.MIN, first.value, place))
                end.value = select(x <= hidden, end.value, place + 1)
        unbiased, visible = across_threads(k, Fn.MIN, first.value, WARP), across_threads(k, Fn.MAX, end.value, WARP)
        visible = select(visible > 0, visible, k.index(length, I32))  # Keys that are all hidden still have weights.
        return k.symbol(unbiased, length + 1), k.symbol(visible, length + 1)

    def consume(self, access: Access, streams: list[Stream], notes: Buffer, baton: Baton, consumer: Index) -> None:
        k, queries, length = access.k, streams[0], self.gemm.k

        def padding(number: Index, _: Block) -> tuple[Index, Index]:
            queries.pipeline.acquire(number)
            if not self.band.bias:
                return length, length
            ends = k.here(Op.UNIFORM, [memory.load(k, notes, number % queries.shape.number * 2 + lane(2))], I32, 2)
            return k.symbol(ends.slice(0), length + 1), k.symbol(ends.slice(1), length + 1)

        for span in self.spans(k, padding):
            self.attend(access, streams, baton, consumer, span)

    def attend(self, access: Access, streams: list[Stream], baton: Baton, consumer: Index, span: Span) -> None:
        k, (queries, keys, values), depth = access.k, streams, specialise(self.scoring.k)
        softmax, sums = _Softmax(self, access, span, consumer), Variable(k.const(0, F32, self.block_n // 2))

        def scores_of(step: Index, weights: Reg | None) -> tuple[Reg, Reg]:
            """Start the products, and give the step's exponentials and the factors for the sums so far."""
            position, products = k.opaque(span.position + step), Variable(k.const(0, F32, self.block_keys // 2))
            keys.pipeline.acquire(position)
            if self.takes_turns:
                baton.take(consumer, position)
            for line, feature in enumerate(range(0, depth, LINE)):
                own = queries.start(span.number, line) + consumer * WGMMA_M * LINE
                count = -(-min(LINE, depth - feature) // 16)
                wgmma(k, products, keys.tiles, own, keys.start(position, line), count, accumulates=line > 0)
            if weights is not None:
                wgmma_from_registers(k, sums, weights, values.tiles, values.start(k.opaque(position - 1)))
            if self.takes_turns:
                baton.pass_on(consumer)
            softmax.load_early(first := span.first_key + step * self.block_keys)
            wgmma_wait(k, products, int(weights is not None))
            keys.pipeline.release(position)
            results = softmax.step(first, products)
            values.pipeline.acquire(position)  # Its loop keeps the compiler from moving the next wait up any further.
            return results

        weights = Variable(softmax.packed(scores_of(0, None)[0]))
        for step in k.loop(span.steps - 1):
            exponentials, factors = scores_of(step + 1, weights.value)
            wgmma_wait(k, sums, 0)
            values.pipeline.release(k.opaque(span.position + step))
            sums.value *= repeated_by_query(factors, sums.lanes)
            weights.value = softmax.packed(exponentials)
        queries.pipeline.release(span.number)
        last = k.opaque(span.position + span.steps - 1)
        wgmma_from_registers(k, sums, weights.value, values.tiles, values.start(last))
        per_row = softmax.finish()
        self.finish(Access(access.arguments, self.region, rehearsal=True), softmax, per_row, sums.initial)
        wgmma_wait(k, sums, 0)
        values.pipeline.release(last)
        access.store(self.finish(access, softmax, per_row, sums.value))

    def finish(self, access: Access, softmax: "_Softmax", per_row: list[dict[Value, Reg]], sums: Reg) -> list[Write]:
        writes = []
        for (half, (row, exists)), j in product(enumerate(softmax.rows), range(0, self.block_n, 16)):
            pairs = [sums.slice(first // 2 + 2 * half, 2) for first in range(j, min(j + 16, self.block_n), 8)]
            first, own = _side_by_side(access, softmax.t, *pairs) if pairs[1:] else (2 * softmax.t, pairs[0])
            column, known = j + first + lane(own.lanes), per_row[half] | {self.gemm.anchor: own}
            point, guard = row + unflatten(column, self.gemm.n_shape), predicate(column < self.gemm.n)
            writes += access.results(point, known, exists + guard, readable=guard)
        return writes

    def seconds(self) -> float:
        costs, keys = self.hardware.gpu_costs.persistent_attention, size_hint(self.gemm.k)
        behind, ahead, scale, _ = self.band
        if ahead is not None:
            seen = size_hint(self.gemm.m) // 2 if behind is None else size_hint(behind)
            keys = min(keys, seen + size_hint(ahead) + self.block_m)
        products = self.block_keys * (size_hint(self.scoring.k) + self.block_n) * costs.product_ns
        softmax = self.block_keys * (costs.score_ns if scale else costs.masked_score_ns) + costs.step_ns
        step = overlapped(self.consumers * overlapped(products, softmax), costs.alone_factor * (products + softmax))
        tile = -(-keys // self.block_keys) * step + self.block_n * costs.column_ns
        return 1e-9 * (self.waves * tile + costs.launch_ns)


def _side_by_side(access: Access, t: Index, left: Reg, right: Reg) -> tuple[Index, Reg]:
    """Trade a thread's two columns of two tiles of 8 for four neighbours, and say where those start. The four threads
    of a row then fill a whole sector of memory with one store."""
    odd = access.k.holds(t % 2 > 0)
    traded = access.k.here(Shuffle(1), (select(odd, left, right),), F32, 2)
    return t % 2 * 8 + t // 2 * 4, join([select(odd, traded, left), select(odd, right, traded)])


class _Softmax(Softmax):
    """Of each 8 keys, a thread has two for its first query, and then those two for its second."""

    def __init__(self, schedule: PersistentFlashAttention, access: Access, span: Span, consumer: Index) -> None:
        super().__init__(schedule, access, queries=2)
        self.schedule, self.unbiased, block = schedule, span.unbiased, span.block
        warp, g, self.t = unflatten(self.k.thread % WARPGROUP, (4, 8, 4))
        numbers = [consumer * WGMMA_M + warp * 16 + half + g for half in (0, 8)]
        self.rows, self.queries = [block.row(n, 0) for n in numbers], [block.first + n for n in numbers]
        self.first_query = block.first + consumer * WGMMA_M

    def load_early(self, first: Index) -> None:
        """Start the loads of a mask or a bias while the tensor cores are at work."""
        if not self.schedule.band.scale:
            self._scores(first, self.k.const(0, F32, self.schedule.block_keys // 2), rehearsal=True)

    def step(self, first: Index, products: Variable) -> tuple[Reg, Reg]:
        """Give the exponentials of the keys from `first` on, and the factors that bring earlier sums in line."""
        k, scale = self.k, self._apply_model(first, products)
        self._hide(first, products)
        own = join([across_lanes(Fn.MAX, x) for x in self._by_row(products.value)])
        earlier, highest = self.greatest.value, across_threads(k, Fn.MAX, own, 4)
        self.greatest.value = greatest = math.call(Fn.MAX, earlier, highest * scale)
        shift = Variable(shift_for(greatest))
        factors, slope = k.emit(Op.EXP2, [(earlier - shift.value) * LOG2_E], F32, 2), Variable(scale * LOG2_E)
        # One fma does for two products and a difference, unless the scores are so large that it would not cancel.
        with k.when_any(abs(shift.value) > MODERATE):
            products.value = products.value * scale - repeated_by_query(shift.value, products.lanes)
            shift.value, slope.value = k.const(0, F32), k.const(LOG2_E, F32)
        offsets = fma(shift.value, -LOG2_E, log2(self.schedule.headroom))
        exponents = fma(products.value, slope.value, repeated_by_query(offsets, products.lanes))
        terms = k.emit(Op.EXP2, [exponents], F32, products.lanes)
        self.total.value = fma(self.total.value, factors, join([across_lanes(Fn.ADD, x) for x in self._by_row(terms)]))
        return terms, self.cleared(factors)

    def _apply_model(self, first: Index, products: Variable) -> Reg:
        """Turn products into scores, except for a factor that is returned. Most steps need no more than that factor."""
        k, band = self.k, self.schedule.band
        scale = Variable(k.const(band.scale or 1, F32))
        with k.when(not band.scale or (bool(band.bias) and first + self.schedule.block_keys > self.unbiased)):
            products.value, scale.value = self._scores(first, products.value), k.const(1, F32)
        return scale.value

    def finish(self) -> list[dict[Value, Reg]]:
        """Give what the epilogue needs of each row."""
        totals, greatest = across_threads(self.k, Fn.ADD, self.total.value, 4), self.greatest.value
        return [self.of_row(row, greatest.slice(half), totals.slice(half)) for half, (row, _) in enumerate(self.rows)]

    def _pairs(self, first: Index) -> Iterator[tuple[int, Index]]:
        """Give the query and the two keys of each pair of lanes."""
        starts = product(range(0, self.schedule.block_keys, 8), (0, 1))
        return ((half, first + j + 2 * self.t + lane(2)) for j, half in starts)

    def _exists(self, key: Index) -> Mask:
        schedule = self.schedule
        whole = schedule.band.behind is None and schedule.gemm.k % schedule.block_keys == 0
        return predicate(whole or key < schedule.gemm.k)

    def _scores(self, first: Index, products: Reg, rehearsal: bool = False) -> Reg:
        """Apply whatever the model does between the products and the softmax."""
        stage, parts = self.scoring.region, []
        scoring = Access(self.scoring.arguments, stage, rehearsal=rehearsal)
        softmax = Access(self.scoring.arguments, self.softmax.region, rehearsal=rehearsal)
        for number, (half, key) in enumerate(self._pairs(first)):
            point, mask = (*self.rows[half][0], key), self._exists(key)
            known = scoring.members(stage.stored, point, mask, {stage.anchors[0]: products.slice(2 * number, 2)})
            parts.append(math.contracted(softmax.load(self.maximum.operands[0], point, mask, known)).splat(2))
        return join(parts)

    def _hide(self, first: Index, scores: Variable) -> None:
        """Mask the keys that do not exist or lie outside the band, in the few steps that have any."""
        k, (behind, ahead, scale, _), keys = self.k, self.schedule.band, self.schedule.block_keys

        def visible(query: Index, key: Index) -> Mask:
            sides = (behind is None or key >= query - behind), (ahead is None or key <= query + ahead)
            return predicate(self._exists(key), *(sides if scale else ()))

        if corners := visible(self.first_query, first + keys - 1) + visible(self.first_query + WGMMA_M - 1, first):
            with k.when_any(~k.holds(corners)):
                # A copy of the position keeps the comparisons from being hoisted out of the branch.
                own = k.symbol(Variable(k.index(first)).value, bounds(first)[1] + 1)
                shown = [k.holds(visible(self.queries[half], key)).splat(2) for half, key in self._pairs(own)]
                scores.value = select(join(shown), scores.value, -inf)

    def _by_row(self, x: Reg) -> list[Reg]:
        return [join([x.slice(i, 2) for i in range(2 * half, x.lanes, 4)]) for half in (0, 1)]


def persistent_flash_attentions(chain: Chain, context: Context) -> Iterator[PersistentFlashAttention]:
    first, _, last = chain.stages
    scoring, gemm = Gemm(first, context), Gemm(last, context)
    same = scoring.operand_type == gemm.operand_type and (scoring.batch, scoring.m_shape) == (gemm.batch, gemm.m_shape)
    plain = same and gemm.n in range(1, 257) and bounds(gemm.k)[0] and keeps_scores(chain)
    if not (context.hardware.warp_specialization and plain and size_hint(gemm.m) > WGMMA_M):
        return
    queries = matrices(first, context, scoring.lhs, scoring.m_shape, scoring.k_shape)
    keys = matrices(first, context, scoring.rhs, scoring.n_shape, scoring.k_shape, transposed=True)
    if queries and keys and (values := matrices(last, context, gemm.rhs, gemm.k_shape, gemm.n_shape)):
        operands, band = (queries, keys, values), band_of(chain)
        for warpgroups, block_keys in product((2, 3), (64, 80, 112, 128, 176)):
            x = PersistentFlashAttention(context, last, gemm, chain, warpgroups, block_keys, operands, band)
            if x.fits:
                yield x
