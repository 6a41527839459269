"""A GEMV that rounds its left operand to bytes, and multiplies those with 4-bit weights as integers.

The weights lie as for any other product: a word has the codes of eight neighbours along K. Its low nibbles are then the
four even ones, as bytes, and its high nibbles the odd ones. So the left operand's bytes are put in that order too.
"""

from functools import partial
from typing import NamedTuple

from fusewright.dtypes import F32, I8, I32, U8, U32
from fusewright.functions import Fn
from fusewright.graph.block_quantized import BlockFormat
from fusewright.graph.primitives import Contract
from fusewright.index import Index
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes
from fusewright.kernel.dots import dot
from fusewright.kernel.ir import fma, permute
from fusewright.kernel.ops import Buffer
from fusewright.machines.hardware import CACHE_LINE
from fusewright.machines.instructions import Instruction
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.register_tile import RegisterTile
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.cpu.gemv import Adder, AxpyGemv, Staged
from fusewright.schedules.cpu.packed_weights import PackedWeights

NIBBLES, SIGNS = 0x0F0F0F0F, 0x88888888
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # Adding this float leaves the nearest integer in the low bits.
LEAST_BITS = 0x05000000  # 127 divided by this float is still finite.
SLOTS_PER_STEP = 1.0  # A word takes about eight instructions for its eight steps.


def byte_dot(gemm: Gemm) -> Instruction | None:
    """Return the instruction, if the product may use one. Codes up to 15 suit both signed and saturating ones."""
    assert isinstance(gemm.anchor.op, Contract)
    if not (gemm.anchor.op.may_round_lhs and gemm.quantized and gemm.quantized[:2] == (F32, 4)):
        return None
    return gemm.hardware.instruction(U8, I8) or gemm.hardware.instruction(I8, I8)


class _Rounded(NamedTuple):
    """A task's rows: their bytes, and for each block its scale and the negated sum of its bytes."""

    words: Buffer
    scales: Buffer
    sums: Buffer


class DotGemv(AxpyGemv):
    @property
    def form(self) -> BlockFormat:
        assert self.gemm.quantized
        return self.gemm.quantized

    @property
    def blocks(self) -> Index:
        return self.gemm.k // self.form.block

    def step_slots(self) -> float:
        return SLOTS_PER_STEP * (1 + (self.m0 - 1) / 3) * self.n0 // self.lanes

    def packed_adder(self, access: Access, block: Block, lhs: Staged) -> Adder:
        return partial(self.add_rounded, access.k, self.packed_weights(access, block), self.rounded(access.k, lhs))

    def rounded(self, k: Builder, lhs: Staged) -> _Rounded:
        size, count = self.form.block, self.m0 * self.blocks
        rounded = _Rounded(k.shared(U32, count * size // 4), k.shared(F32, count), k.shared(I32, count))
        order = tuple(first + i for first in range(0, size, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7))
        for row in k.loop(self.m0):
            for number in k.loop(self.blocks):
                x, place = lhs(row, number * size + lane(size), ()), row * self.blocks + number
                # As bits, NaN is the greatest. It then becomes the scale, and so reaches the result.
                bits = across_lanes(Fn.MAX, abs(x).bitcast(I32))
                greatest = math.call(Fn.MAX, bits, k.const(LEAST_BITS, I32)).bitcast(F32)
                codes = (x * (127 / greatest) + ROUNDER).bitcast(I32) - ROUNDER_BITS
                ordered = permute(codes.cast(I8), codes.cast(I8), order)
                memory.store(k, rounded.words, place * size // 4 + lane(size // 4), ordered.bitcast(U32))
                memory.store(k, rounded.scales, place, greatest * (1 / 127))
                memory.store(k, rounded.sums, place, 0 - across_lanes(Fn.ADD, codes))
        return rounded

    def add_rounded(
        self, k: Builder, packed: PackedWeights, lhs: _Rounded, tile: RegisterTile, columns: list[Index]
    ) -> None:
        """Each block's sum starts as what its zero point takes off. Flipping their signs adds 8 to signed codes."""
        form, lanes, instruction = self.form, self.lanes, byte_dot(self.gemm)
        assert instruction
        for number in k.loop(self.blocks):
            top, places = number * form.block, [row * self.blocks + number for row in range(self.m0)]
            zeros = [packed.word(form.zero_word(top), x) if form.has_zeros else k.const(8, I32) for x in columns]
            sums = [[(memory.load(k, lhs.sums, at) * zero).splat(lanes) for zero in zeros] for at in places]
            for offset in range(0, form.block, 8):
                for j, column in enumerate(columns):
                    if j * self.hardware.vector_bytes % CACHE_LINE == 0:
                        packed.prefetch(top + offset, column)
                    word = packed.word(form.code_word(top + offset), column).bitcast(U32)
                    for half in range(2):
                        codes = (word if form.has_zeros else word ^ SIGNS) >> 4 * half & NIBBLES
                        for own, at in zip(sums, places):
                            x = memory.load(k, lhs.words, (at * form.block + offset) // 4 + half)
                            own[j] = dot(instruction, codes, x.splat(lanes), own[j])
            for totals, own, at in zip(tile.accumulators, sums, places):
                for total, part, column in zip(totals, own, columns):
                    scales = packed.scales(top, column) * memory.load(k, lhs.scales, at)
                    total.value = fma(part.cast(F32), scales, total.value)
