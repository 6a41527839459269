"""FlashAttention with its operands loaded straight into fragments. Split-K gives several warps a part of the keys."""

from collections.abc import Iterator
from itertools import product

from fusewright.dtypes import F32, U32
from fusewright.fusion.chains import Chain
from fusewright.graph import Value
from fusewright.index import Index, Point, minimum, size_hint, specialise, unflatten
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable, join
from fusewright.kernel.tensor_cores import mma
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm, as_words
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.flash_attention import STEP_KEYS, FlashAttention, FlashSoftmax
from fusewright.schedules.gpu.gemm import SM_REGISTERS, Fragment, Work, before
from fusewright.schedules.gpu.gemm_mma import interleaved


class MmaFlashAttention(FlashAttention):
    @property
    def block_n(self) -> int:
        return next(n for n in (16, 32, 64, 128) if n >= size_hint(self.gemm.n) or n == 128)

    @property
    def run(self) -> int:
        """How many tiles interleave their columns so that a thread reads neighbours, and ends up with twice as many."""
        return min(self.block_n // 8, 8)

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.mma_attention

    def work(self, implicit: bool) -> Work:
        rounds = -(-size_hint(self.gemm.k) // (self.block_keys * self.split_k))
        widths, warps = size_hint(self.scoring.k) + self.block_n, self.threads // WARP
        serial = rounds * (self.steps * (170 + widths) + 50 + self.block_n // 2) + 150 * (self.split_k > 1)
        loads, registers = rounds * self.steps * warps * widths / 2, 56 + widths // 2 + self.steps * (16 + widths // 8)
        return Work(serial * warps, loads, 0, rounds - 1, serial, SM_REGISTERS // (self.threads * registers))

    def fragments(self, k: Builder) -> list[Fragment]:
        _, y, g, t = unflatten(k.thread, (self.split_k, self.warps, 8, 4))
        places = product((0, 8), range(0, self.block_n, 8 * self.run), (0, 1))
        return [Fragment(y * 16 + half + g, first + (2 * t + odd) * self.run, self.run) for half, first, odd in places]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        sums = [Variable(k.const(0, F32, 4)) for _ in range(self.block_n // 8)]
        softmax, scoring, dtype = FlashSoftmax(self, access, block, sums), self.scoring, self.gemm.operand_type
        g, t = softmax.g, softmax.t

        def words(value: Value, lead: Point, start: int, trail: Point = ()) -> Reg:
            """Load this thread's eight features of a query or a key."""
            kk = start + t * 8 + lane(8)
            point, mask = lead + unflatten(kk, scoring.k_shape) + trail, before(scoring.k, kk)
            return as_words(self.operand(softmax.scoring, value, point, mask, scoring.operand_type), 8)

        starts = range(0, specialise(scoring.k), 32)
        queries = {start: [words(scoring.lhs, row, start) for row, _ in softmax.rows] for start in starts}

        def score(first: Index, end: Index | None, tile: int) -> Reg:
            key, total = first + g // 2 * 8 + tile * 2 + g % 2, k.const(0, F32, 4)
            key = key if end is None else minimum(key, end - 1)
            for (start, pair), word in product(queries.items(), (0, 2)):
                keys = words(scoring.rhs, block.batch, start, (key,)).slice(word, 2)
                total = mma(k, interleaved(pair, word), keys, total, scoring.operand_type)
            return total

        for start, end in self.along_k(k, self.block_keys, 1, self.visible_keys(k, block)):
            firsts = [start + step * STEP_KEYS for step in range(self.steps)]
            steps = [softmax.scores(first, end, [score(first, end, tile) for tile in range(4)]) for first in firsts]
            for (number, weights), j in product(enumerate(softmax.weights(steps)), range(0, len(sums), self.run)):
                keys = [steps[number // 2].first + number % 2 * 4 + i for i in range(4)]
                run = first_column + j * 8 + g * self.run + lane(self.run)
                lines = [self.rhs(access, block.batch, key, run, self.in_block(key, run, end), dtype) for key in keys]
                for tile, total in enumerate(sums[j : j + self.run]):
                    values = join([line.slice(tile) for line in lines]).bitcast(U32)
                    total.value = mma(k, weights, values, total.value, dtype)
        softmax.finish()
        totals, places = [total.value for total in sums], product((0, 2), range(0, len(sums), self.run), (0, 1))
        return [join([x.slice(half + odd) for x in totals[j : j + self.run]]) for half, j, odd in places]


def mma_flash_attentions(chain: Chain, context: Context) -> Iterator[MmaFlashAttention]:
    gemm = Gemm(chain.stages[-1], context)
    for split_k, warps, steps in product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2)):
        schedule = MmaFlashAttention(context, chain.stages[-1], gemm, chain, split_k, warps, steps)
        useful = split_k * steps == 1 or schedule.block_keys * split_k < 2 * size_hint(gemm.k)
        fits = schedule.split_k_bytes + 16 * schedule.threads < context.hardware.shared_bytes
        if useful and fits and schedule.threads <= min(256, context.hardware.max_threads):
            yield schedule
