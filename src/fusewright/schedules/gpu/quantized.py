"""Block-quantized weights on a GPU, where each thread decodes a run of one column.

A word has its even codes in the low half and its odd ones in the high half, so one mask picks two neighbours:

    bit 31  [ 7 | 5 | 3 | 1 ][ 6 | 4 | 2 | 0 ]  bit 0

No code is converted, which is slow. It becomes the last bits of a float's significand, and the rest is subtracted.
"""

from typing import NamedTuple

from fusewright.dtypes import F16, F32, U32, DType
from fusewright.graph.block_quantized import BlockFormat
from fusewright.index import Index, Mask
from fusewright.kernel import math, memory
from fusewright.kernel.builder import lane
from fusewright.kernel.ir import Reg, fma, join
from fusewright.kernel.tensor_cores import half_fma
from fusewright.schedules.common.arguments import Arguments, Packing, Weight
from fusewright.schedules.common.gemm import Gemm

PANEL = 32
TWO_TO_23, TWO_TO_10_TWICE = 0x4B000000, 0x64006400  # In float32 and in float16, their last bits are worth 1.


def weights_of(gemm: Gemm) -> list[Weight]:
    """List the codes, the scales, and any zero points."""
    form, (k, n) = gemm.quantized, gemm.sizes
    assert form
    parts = [("codes", U32, Packing((), k // form.word_codes, n, PANEL, 4))]
    headings = ("scales", "zeros")[: 1 + form.has_zeros]
    parts += [(part, form.scale_type, Packing((), k // form.block, n, PANEL)) for part in headings]
    return [Weight(gemm.rhs, dtype, packing, None, (k, n), part) for part, dtype, packing in parts]


def load_run(arguments: Arguments, gemm: Gemm, kk: Index, column: Index, count: int, mask: Mask) -> list[Reg]:
    """Load what `Run` takes for so many weights, which lie in one block. `kk` is even."""
    k, form, loaded = arguments.k, gemm.quantized, []
    assert form
    for weight in weights_of(gemm):
        assert weight.packing
        step, lanes = (form.word_codes, -(-count // form.word_codes)) if weight.part == "codes" else (form.block, 1)
        address = weight.packing.address((), kk // step, column) + lane(lanes)
        loaded.append(memory.load(k, arguments.buffer(weight), address, mask))
    if (skipped := kk % form.word_codes // 2) != 0:
        loaded[0] >>= k.index(skipped * form.bits).cast(U32)
    return loaded


class Run(NamedTuple):
    format: BlockFormat
    words: Reg
    scale: Reg
    zero: Reg | None = None

    def _offset(self, power: float) -> Reg:
        zero = self.words.k.const(1 << self.format.bits - 1, F32) if self.zero is None else math.convert(self.zero, F32)
        return -power - zero

    def differences(self) -> Reg:
        """Give the codes less the zero point, as float32."""
        bits, found = self.format.bits, []
        for word in map(self.words.slice, range(self.words.lanes)):
            for shift in range(0, 16, bits):
                for half in word, word >> 16:
                    x = (half | TWO_TO_23) & (TWO_TO_23 | (1 << bits) - 1 << shift)
                    found.append(fma(x.bitcast(F32), 2.0**-shift, self._offset(2.0 ** (23 - shift))))
        return join(found)

    def weights(self, dtype: DType) -> Reg:
        if not dtype == self.scale.dtype == F16:
            return math.convert(self.differences() * math.convert(self.scale, F32), dtype)
        k, bits, found = self.words.k, self.format.bits, []

        def twice(x: Reg) -> Reg:
            return math.convert(x, F16).splat(2).bitcast(U32)

        for word in map(self.words.slice, range(self.words.lanes)):
            for byte in word, word >> 8:
                for shift in range(0, 8, bits):
                    x = (byte | TWO_TO_10_TWICE) & (TWO_TO_10_TWICE | ((1 << bits) - 1 << shift) * 0x10001)
                    x = half_fma(x, twice(k.const(2.0**-shift, F32)), twice(self._offset(2.0 ** (10 - shift))))
                    found.append(half_fma(x, twice(self.scale), k.const(0, U32)))
        return join(found).bitcast(F16)
