"""FlashAttention for long sequences: keys and values stream through a pipeline in shared memory, from where the tensor
cores read them for 64 queries at once.

    shared memory:  [ queries ][ stage 0: keys, values ][ stage 1: keys, values ]
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from fusewright.dtypes import F32
from fusewright.fusion.chains import Chain
from fusewright.index import Index, minimum, size_hint, specialise, unflatten
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable, join
from fusewright.kernel.memory import Write
from fusewright.kernel.tensor_cores import TILE_ALIGNMENT, WGMMA_M, swizzled, wgmma, wgmma_from_registers, wgmma_wait
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARPGROUP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.flash_attention import STEP_KEYS, FlashAttention, FlashSoftmax
from fusewright.schedules.gpu.gemm import SM_REGISTERS, Fragment, Work, before
from fusewright.schedules.gpu.gemm_wgmma import permuted
from fusewright.schedules.gpu.pipeline import AsyncPipeline, copy_async

LINE = 64  # A row of a swizzled tile has this many 16-bit elements.


class WgmmaFlashAttention(FlashAttention):
    @property
    def block_n(self) -> int:
        return LINE * (1 + (size_hint(self.gemm.n) > LINE))

    @property
    def head_size(self) -> int:
        """This is the size of queries and keys, rounded up to whole lines."""
        return -(-specialise(self.scoring.k) // LINE) * LINE

    @property
    def elements(self) -> int:
        return self.block_m * self.head_size + 2 * self.block_keys * (self.head_size + self.block_n)

    @property
    def occupancy(self) -> int:
        """While one workgroup works out its weights, another on the same SM keeps the tensor cores busy."""
        registers = 48 + self.block_keys * 3 // 4 + self.block_n // 2
        return min(self.hardware.shared_bytes // (2 * self.elements + 2048), SM_REGISTERS // (self.threads * registers))

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.wgmma_attention

    def work(self, implicit: bool) -> Work:
        rounds = -(-size_hint(self.gemm.k) // self.block_keys)
        serial = rounds * (self.steps * (110 + (self.head_size + self.block_n) // 2) + 90 + self.block_n // 2)
        # The warpgroups move in step, so they wait for one another where separate workgroups would overlap.
        return Work(serial * self.warps, 0, 0, rounds, serial * (1 + self.warps / 4), self.occupancy)

    def fragments(self, k: Builder) -> list[Fragment]:
        y, g, t = unflatten(k.thread, (self.warps, 8, 4))
        return [Fragment(y * 16 + half + g, j + 2 * t, 2) for j, half in product(range(0, self.block_n, 8), (0, 8))]

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        tiles = k.shared(self.gemm.operand_type, self.elements, TILE_ALIGNMENT)
        super().emit_block(k, access, replace(block, scratch=tiles))

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        scoring, dtype, length, keys = self.scoring, self.gemm.operand_type, self.gemm.k, self.block_keys
        tiles, lines = self.scratch(k, block), self.threads // 8
        sums = [Variable(k.const(0, F32, LINE // 2)) for _ in range(self.block_n // LINE)]
        softmax, (line, vector) = FlashSoftmax(self, access, block, sums), unflatten(k.thread, (lines, 8))
        k.occupancy, own = min(self.occupancy, self.waves), vector * 8 + lane(8)

        def stage(step: Index, start: int) -> Index:
            """Locate a step's keys from some feature on. The columns of its values follow the last feature."""
            return self.block_m * self.head_size + (step % 2 * (self.head_size + self.block_n) + start) * keys

        def queries() -> Iterator[Write]:
            for first, start in product(range(0, self.block_m, lines), range(0, self.head_size, LINE)):
                (row, exists), kk = block.row(first + line, 0), start + own
                point, mask = row + unflatten(kk, scoring.k_shape), exists + before(scoring.k, kk)
                element = self.operand(softmax.scoring, scoring.lhs, point, mask, dtype)
                yield Write(tiles, start * self.block_m + swizzled(k, first + line, vector, dtype), element)

        def keys_and_values(step: Index) -> Iterator[Write]:
            for number in (first + line for first in range(0, keys, lines)):
                key, end = step * keys + permuted(number, 8), None if length % keys == 0 else length
                for start in range(0, self.head_size, LINE):
                    point = *block.batch, *unflatten(start + own, scoring.k_shape), key
                    mask = before(scoring.k, start + own) + before(end, key)
                    element = self.operand(softmax.scoring, scoring.rhs, point, mask, dtype)
                    yield Write(tiles, stage(step, start) + swizzled(k, number, vector, dtype), element)
                for start in range(0, self.block_n, LINE):
                    column = first_column + start + own
                    element = self.rhs(access, block.batch, key, column, self.in_block(key, column, end), dtype)
                    place = stage(step, self.head_size + start) + swizzled(k, number, vector, dtype)
                    yield Write(tiles, place, element)

        visible = self.visible_keys(k, block)
        last = length if visible is None else minimum(length, visible)
        pipeline = AsyncPipeline(k, keys_and_values, lambda step: step * keys < last, ahead=1)
        copy_async(k, queries())
        pipeline.fill()
        for first_key, end in self.along_k(k, keys, 1, visible):
            step, scores = first_key // keys, Variable(k.const(0, F32, keys // 2))
            with pipeline.stage(step, last=end is not None):
                for start in range(0, self.head_size, LINE):
                    own_queries = start * self.block_m + k.thread // WARPGROUP * WGMMA_M * LINE
                    wgmma(k, scores, tiles, own_queries, stage(step, start))
            wgmma_wait(k, scores, 0)
            ready = scores.value
            by_step = [[ready.slice(16 * i + 4 * j, 4) for j in range(4)] for i in range(self.steps)]
            steps = [softmax.scores(first_key + i * STEP_KEYS, end, x) for i, x in enumerate(by_step)]
            weights = join(softmax.weights(steps))
            for number, total in enumerate(sums):
                wgmma_from_registers(k, total, weights, tiles, stage(step, self.head_size + number * LINE))
            for total in sums:
                wgmma_wait(k, total, 0)
        softmax.finish()
        return [x.slice(first, 2) for x in (total.value for total in sums) for first in range(0, LINE // 2, 2)]


def wgmma_flash_attentions(chain: Chain, context: Context) -> Iterator[WgmmaFlashAttention]:
    scoring, gemm = (Gemm(chain.stages[stage], context) for stage in (0, -1))
    if context.hardware.wgmma(gemm.operand_type) and scoring.operand_type == gemm.operand_type:
        for warps, steps in product((4, 8), (2, 4)):
            schedule = WgmmaFlashAttention(context, chain.stages[-1], gemm, chain, 1, warps, steps)
            if schedule.occupancy and schedule.threads <= context.hardware.max_threads:
                yield schedule
