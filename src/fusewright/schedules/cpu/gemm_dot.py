"""The packed GEMM for narrow integers and bfloat16, on a CPU with a dot-product instruction.

Two or four neighbours along K make a 32-bit word, and the instruction multiplies two words into one 32-bit sum.
Counted in words, the GEMM then has the shape of a float32 one.
"""

from fusewright.dtypes import U32
from fusewright.index import Index, Shape, bounds, predicate, volume
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, lanes_of
from fusewright.kernel.ir import Reg
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.gemm import as_words, words_of_columns
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.cpu.gemm import PackedGemm, Reader

UNROLLED_VECTORS = 4  # Staging a window has no loops if a pixel takes no more than these.


class DotGemm(PackedGemm):
    def unroll(self, length: Index) -> int:
        """Where the additions are instructions of their own, LLVM regroups those of many steps, and spills."""
        return super().unroll(length) if self.gemm.dot and self.gemm.dot.accumulates else 2

    def elements_of(self, step: Index) -> Index:
        """Give the positions along K that make up a word, or a vector of neighbouring words."""
        count = lanes_of(step)
        return (step - lane(count)) * self.gemm.k_pack + lane(count * self.gemm.k_pack)

    def lhs_reader(self, k: Builder, access: Access, block: Block) -> tuple[Reader, Shape]:
        k_pack, (*outer, inner) = self.gemm.k_pack, self.gemm.k_shape or (1,)
        if inner % k_pack == 0 and self.is_plain(0):

            def in_place(number: Index, step: Index) -> Reg:
                row, kk = block.row(number, self.m0)[0], self.elements_of(step)
                return as_words(self.lhs(access, row, kk, (), self.lhs_type), lanes_of(kk))

            return in_place, (*(extent for extent in outer if extent != 1), inner // k_pack)
        staged, pitch = self.stage_words(k, access, block)

        def from_staged(number: Index, step: Index) -> Reg:
            return memory.load(k, staged, number * pitch + self.elements_of(step)).bitcast(U32)

        return from_staged, (self.gemm.k_steps,)

    def stage_words(self, k: Builder, access: Access, block: Block) -> tuple[Buffer, Index]:
        lanes = self.lanes * (self.gemm.k_pack if self.gemm.in_tiles else 2)
        return self.stage_lhs(
            k, access, block, lanes, bounds(volume(self.gemm.k_shape[-1:]))[1] <= UNROLLED_VECTORS * lanes
        )

    def reads_rhs_in_place(self, block: Block) -> bool:
        return False

    @property
    def transposes(self) -> bool:
        """Words can be transposed if they lie in order."""
        return self.gemm.k_order == tuple(axis for axis, extent in enumerate(self.gemm.k_shape) if extent != 1) != ()

    def unpacked(self, access: Access, block: Block, step: Index, column: Index) -> Reg:
        gemm = self.gemm

        def elements(kk: Index) -> Reg:
            return self.rhs(access, block.batch, kk, column, predicate(kk < gemm.k, column < gemm.n), gemm.operand_type)

        if lanes_of(step) > 1:
            return as_words(elements(kk := self.elements_of(step)), lanes_of(kk))
        return words_of_columns([elements(step * gemm.k_pack + i) for i in range(gemm.k_pack)], self.lanes)
