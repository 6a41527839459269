"""A packed right operand as a CPU reads it: in panels of columns, each with all of K in order."""

from dataclasses import dataclass

from fusewright.dtypes import F32, U32
from fusewright.graph import Value
from fusewright.index import Index, Point, minimum, specialise
from fusewright.kernel import math, memory
from fusewright.kernel.builder import lane
from fusewright.kernel.ir import Reg, permute
from fusewright.schedules.common.arguments import Arguments, Packing, Weight
from fusewright.schedules.common.gemm import Gemm

PREFETCH_BYTES = 1024  # On Zen 3, a distance of 512 does as well, and 4096 worse.


def steps_side_by_side(gemm: Gemm) -> int:
    """A column has this many words in one piece."""
    return 1 if gemm.in_tiles else gemm.k_multiple // gemm.k_pack


def packed_panels(gemm: Gemm, panel: int) -> tuple[Weight | Value, Packing]:
    if gemm.given_panels:
        stored, width = gemm.given_panels
        return stored, Packing((), *gemm.sizes, width, gemm.k_pack)
    if not (form := gemm.quantized):
        return gemm.weight(panel, gemm.k_pack * steps_side_by_side(gemm))
    k, n = gemm.sizes
    packing = Packing((), k // form.block * form.block_words * gemm.k_pack, n, panel, gemm.k_pack)
    return Weight(gemm.rhs, form.lane_type, packing, quantized=(k, n)), packing


@dataclass(frozen=True)
class PackedWeights:
    """For one step along K, and a vector of columns from `column` on, the weights are `unscaled` times `scales`."""

    arguments: Arguments
    gemm: Gemm
    panel: int
    lanes: int
    batch: Point

    @property
    def together(self) -> int:
        """The same loads read this many steps."""
        return self.gemm.steps_per_word * steps_side_by_side(self.gemm)

    def weights(self, step: Index, column: Index) -> Reg:
        unscaled = self.unscaled(step, column)
        return unscaled * self.scales(step, column) if self.gemm.steps_per_scale else unscaled

    def unscaled(self, step: Index, column: Index) -> Reg:
        """The loop over the steps must be unrolled `together` times."""
        if form := self.gemm.quantized:
            word, below = self.word(form.code_word(step), column), form.bits * specialise(step % form.fields)
            if form.has_zeros:
                vector = (word >> below & (1 << form.bits) - 1) - self.word(form.zero_word(step), column)
            else:
                spare = 8 * form.dtype.itemsize - form.bits
                vector = word << spare - below >> spare
        else:
            vector = self.word(step, column)
        return vector.bitcast(U32) if self.gemm.dot else math.convert(vector, self.gemm.accumulator_type)

    def scales(self, step: Index, column: Index) -> Reg:
        assert self.gemm.quantized
        return self.word(self.gemm.quantized.scale_word(step), column).bitcast(F32)

    def prefetch(self, step: Index, column: Index) -> None:
        """Dequantizing fills a core's window of instructions, so it does not run ahead to the next lines by itself."""
        if form := self.gemm.quantized:
            weight, packing = packed_panels(self.gemm, self.panel)
            address = packing.address(self.batch, (form.code_word(step) - form.heading) * form.run, column)
            ahead = PREFETCH_BYTES // weight.dtype.itemsize
            memory.prefetch(self.arguments.k, self.arguments.buffer(weight), address + ahead)

    def word(self, number: Index, column: Index) -> Reg:
        k_pack, (weight, packing) = self.gemm.k_pack, packed_panels(self.gemm, self.panel)
        if self.gemm.given_panels:  # They are padded only to their own width, so the last vector is read again.
            column = minimum(column, (packing.n - 1) // self.lanes * self.lanes)
        k, buffer, count = self.arguments.k, self.arguments.buffer(weight), steps_side_by_side(self.gemm)
        start, size = packing.address(self.batch, number // count * count * k_pack, column), self.lanes * k_pack
        first, *rest = (memory.load(k, buffer, start + i * size + lane(size)) for i in range(count))
        if not rest:
            return first
        picks = range(specialise(number % count), count * self.lanes, count)
        return permute(first.bitcast(U32), rest[0].bitcast(U32), picks)
