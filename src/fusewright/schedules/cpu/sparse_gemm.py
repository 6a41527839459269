"""A packed GEMM that leaves out the zeros of its left operand. After a ReLU, that is about half of the work.

Rows have their zeros in different places, so the tile is a single row, several panels wide, and each multiply-add
loads its own weights. Only the first-level cache can keep up with that, so K is taken in blocks whose weights stay
there while the rows pass by. One word for each row and block has a bit set for each element to visit.

    a row's 64 elements    0 3 0 0 7 1 0 ...
    its word               0 1 0 0 1 1 0 ...    Only rows 1, 4 and 5 of the weights are read.

The terms are still added from first to last, so leaving some out changes no bit of a sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.dtypes import F32, U64
from fusewright.fusion.region import Region
from fusewright.index import Index, Shape, ceil_div, maximum, minimum, size_hint, specialise
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Variable, fma
from fusewright.kernel.ops import Buffer, Op
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block, steps
from fusewright.schedules.common.zeros import has_idle_terms
from fusewright.schedules.cpu.gemm import PackedGemm, Reader
from fusewright.schedules.cpu.gemm_tiles import packed_gemms

BLOCK_K = 64
TILE_VECTORS = range(8, 13)  # Fewer would wait for one another's multiply-adds, and more overflow the cache.
USUAL_DENSITY = 0.5  # A trained ResNet-50 has 0.05 to 0.7.
HIGHEST_DENSITY = 0.7  # Up to here it still pays, on Zen 3.
MOST_STAGED = 1 << 20  # Each thread holds the bytes of the rows that it copies, and more would leave its cache.


@dataclass(frozen=True)
class SparseGemm(PackedGemm):
    span: int  # A tile is this many panels wide.

    @property
    def k_blocks(self) -> int:
        return -(-specialise(self.gemm.k) // BLOCK_K)

    def multiplying_slots(self, rows: int) -> float:
        costs, length = self.hardware.cpu_costs, specialise(self.gemm.k)
        vectors = -(-self.panels // self.span) * self.span * self.vectors
        one_row = vectors * (USUAL_DENSITY * length * costs.sparse_fma_slots + costs.store_slots)
        marking = length / self.lanes * costs.sparse_mark_slots
        return costs.sparse_fetch_slots * vectors * length + rows * (one_row + marking)

    def reads_lhs_in_place(self) -> bool:
        return self.gemm.k_shape[-1] == self.gemm.k and super().reads_lhs_in_place()

    def multiply(self, k: Builder, access: Access, block: Block, lhs: Reader, k_shape: Shape) -> None:
        """Each task counts its zeros, and so chooses its way."""
        words = k.shared(U64, self.k_blocks * self.block_m)
        most = block.count * int(HIGHEST_DENSITY * specialise(self.gemm.k))
        with k.when((nonzero := self.mark(k, block, lhs, words)) <= most):
            self.multiply_marked(k, access, block, lhs, words)
        with k.when(nonzero > most):
            super().multiply(k, access, block, lhs, k_shape)

    def mark(self, k: Builder, block: Block, lhs: Reader, words: Buffer) -> Index:
        """Write the words, and count their bits. A NaN is not zero."""
        count = Variable(k.const(0, k.index_type))
        for row in k.loop(block.count):
            for start, size in steps(k, self.gemm.k, BLOCK_K):
                word = k.emit(Op.BITMASK, [lhs(row, start + lane(specialise(size))) != 0], U64)
                memory.store(k, words, start // BLOCK_K * self.block_m + row, word)
                count.value += k.emit(Op.POPCOUNT, [word], count.dtype)
        return k.symbol(count.value, self.block_m * self.gemm.k + 1)

    def multiply_marked(self, k: Builder, access: Access, block: Block, lhs: Reader, words: Buffer) -> None:
        width, (first, count) = self.span * self.n0, self.panel_range(block)
        vectors = [j + lane(self.lanes) for j in range(0, width, self.lanes)]
        sums = k.shared(F32, (1 + self.block_m) * width)  # They follow a row of zeros, which the first block adds to.
        for j in vectors:
            memory.store(k, sums, j, k.const(0, F32))
        for wanted in (first + number * self.span for number in k.loop(ceil_div(count, self.span))):
            # The last tile steps back rather than read past the weights.
            left = k.opaque(minimum(wanted, ceil_div(self.gemm.n, self.n0) - self.span))
            rhs = [self.rhs_reader(k, access, block, (left + i) * self.n0) for i in range(self.span)]
            for k_block in k.loop(self.k_blocks):
                for row in k.loop(block.count):
                    self.prefetch_next(k, access, block, left, k_block, row)
                    own = (1 + row) * width
                    so_far = k.opaque(minimum(k_block, 1) * own)
                    tile = [Variable(memory.load(k, sums, so_far + j)) for j in vectors]
                    for bit in k.set_bits(memory.load(k, words, k_block * self.block_m + row)):
                        kk = k_block * BLOCK_K + bit
                        weights = (panel(kk, j) for panel in rhs for j in vectors[: self.vectors])
                        for total, weight in zip(tile, weights):
                            total.value = fma(lhs(row, kk), weight, total.value)
                    for j, total in zip(vectors, tile):
                        memory.store(k, sums, own + j, total.value)
                    with k.when(k_block >= self.k_blocks - 1):
                        for panel in (wanted + i for i in k.loop(minimum(self.span, first + count - wanted))):
                            start = own + (panel - left) * self.n0
                            totals = [memory.load(k, sums, start + j) for j in vectors[: self.vectors]]
                            self.finish(k, access, block, row, panel * self.n0, [totals])

    def prefetch_next(self, k: Builder, access: Access, block: Block, left: Index, k_block: Index, row: Index) -> None:
        """Each row asks for its share of the weights that come next, and in the end for a later row's results."""
        weight, packing = self.gemm.weight(self.n0)
        line, last = CACHE_LINE // F32.itemsize, self.k_blocks - 1
        share = -(-BLOCK_K * self.n0 // (line * max(8, min(self.block_m, size_hint(self.gemm.m))))) * line
        wraps = maximum(0, k_block + 1 - last)
        for i in range(self.span):
            kk, panel = (1 - wraps) * (k_block + 1) * BLOCK_K, left + wraps * self.span + i
            start = packing.address(block.batch, kk, panel * self.n0) + row * share
            for offset in range(0, share, line):
                memory.prefetch(k, access.arguments.buffer(weight), start + offset)
        with k.when(k_block >= last):
            for i in range(self.span):
                self.prefetch_results(access, block, row + 2, 1, (left + i) * self.n0)


def sparse_gemms(region: Region, context: Context) -> Iterator[SparseGemm]:
    gemm = Gemm(region, context)
    if not (gemm.operand_type == F32 and has_idle_terms(region) and specialise(gemm.k) >= BLOCK_K) or gemm.quantized:
        return
    blocks = list(packed_gemms(region, context))
    m0 = min(blocks, key=lambda dense: -(-size_hint(gemm.m) // dense.m0) * dense.step_slots()).m0
    for dense in (dense for dense in blocks if dense.m0 == m0):
        spans = [n for n in range(1, min(dense.panels, TILE_VECTORS.stop) + 1) if n * dense.vectors in TILE_VECTORS]
        if spans:
            _, span = min((-dense.panels % n, n) for n in spans)
            sparse = SparseGemm(context, region, gemm, m0, dense.vectors, dense.tiles, dense.panels, span)
            if 4 * sparse.block_m * specialise(gemm.k) <= MOST_STAGED or sparse.reads_lhs_in_place():
                yield sparse
