"""The mma GEMM: 16-bit floats or bytes on tensor cores, with operands loaded straight into fragments.

Small problems are bound by latency, not arithmetic. So nothing is staged in shared memory, K is split among the warps
of a workgroup, and the loop over it is unrolled: all weights are then on their way before the kernel waits.

                 wide = 2 tiles of 16 columns
    tall = 2     [ mma ][ mma ]      This is one warp's share of the block; a workgroup has `down` by `across`
    tiles of 8   [ mma ][ mma ]      such warps for each part of split-K.

The instruction computes the transposed product. Its larger operand interleaves two lines, which costs nothing for
weights, as they are packed so; its smaller one is a plain run of one row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from fusewright.fusion.region import Region
from fusewright.index import Index, size_hint, unflatten
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable, join
from fusewright.kernel.tensor_cores import mma
from fusewright.machines.costs import GemmCosts
from fusewright.machines.instructions import WARP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context, Digit
from fusewright.schedules.common.gemm import Gemm, as_words
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.gemm import PANEL, SM_REGISTERS, Fragment, GpuGemm, Work, before

STEP_WORDS = 16  # A step is two instructions along K: four words for each of the four threads that share a row.
MOST_REGISTERS = 232
MOST_SPLIT_K_BYTES = 96 * 1024


def _per_word(gemm: Gemm) -> int:
    return 4 // gemm.operand_type.itemsize


def _fragment_order(n: int) -> tuple[Digit, ...]:
    """Within a panel and a step, weights go by instruction, tile, thread 4*g + t, and that thread's words of n."""
    places = (True, 2 * n, 2), (False, 2, 2), (False, 4, 8), (True, 4 * n, 4)
    return tuple(Digit(*digit) for digit in (*places, (True, n, 2), (False, 1, 2), (True, 1, n)))


@dataclass(frozen=True)
class MmaGemm(GpuGemm):
    tall: int
    wide: int
    down: int
    across: int

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across * self.split_k

    @property
    def block_m(self) -> int:
        return 8 * self.tall * self.down

    @property
    def block_n(self) -> int:
        return 16 * self.wide * self.across

    @property
    def rounds(self) -> int:
        return -(-size_hint(self.gemm.k) // (STEP_WORDS * _per_word(self.gemm) * self.split_k))

    def registers(self, unroll: int) -> int:
        return 4 * self.tall * self.wide + 8 * self.wide * unroll + 4 * self.tall * min(unroll, 2) + 24

    @property
    def unroll(self) -> int:
        """How many steps have their weights in registers together."""
        budget = min(MOST_REGISTERS, SM_REGISTERS // self.threads)
        if self.registers(self.rounds) <= budget and self.rounds <= 12:
            return max(1, self.rounds)
        return next(n for n in (4, 3, 2, 1) if n == 1 or self.registers(n) + 4 * self.tall * n <= budget)

    @property
    def run(self) -> int:
        """How many tiles interleave their columns so that a thread ends up with neighbours, for one wide store."""
        return min(self.wide, 2)

    def corner(self, k: Builder) -> tuple[Index, Index, Index, Index]:
        """Return the warp's first row, the thread's first column, and its g and t."""
        _, y, x, g, t = unflatten(k.thread, (self.split_k, self.down, self.across, 8, 4))
        return y * self.tall * 8, x * self.wide * 16 + g * 2 * self.run, g, t

    def fragments(self, k: Builder) -> list[Fragment]:
        row, column, _, t = self.corner(k)
        places = product(range(self.tall), range(2), range(0, self.wide, self.run))
        return [Fragment(row + i * 8 + 2 * t + odd, column + j * 16, 2 * self.run) for i, odd, j in places]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        gemm, dtype, n = self.gemm, self.gemm.operand_type, _per_word(self.gemm)
        top, left, g, t = self.corner(k)
        rows = [block.row(top + i * 8 + g, 0)[0] for i in range(self.tall)]
        columns = [first_column + left + j // self.run * self.run * 16 + j % self.run * 2 for j in range(self.wide)]
        sums = [[Variable(k.const(0, gemm.accumulator_type, 4)) for _ in columns] for _ in rows]
        for start, end in self.along_k(k, STEP_WORDS * n, self.unroll):
            kk = start + t * 4 * n
            a = [self.rhs_fragments(access, block, kk, column, end, j % self.run) for j, column in enumerate(columns)]
            own = kk + lane(4 * n)
            b = [as_words(self.lhs(access, row, own, before(end, own), dtype), 4 * n) for row in rows]
            for half, i, j in product((0, 1), range(self.tall), range(self.wide)):
                sums[i][j].value = mma(k, a[j][half], b[i].slice(2 * half, 2), sums[i][j].value, dtype)
        totals = [[total.value for total in tiles] for tiles in sums]
        return [
            join([total.slice(odd + second) for total in tiles[j : j + self.run] for second in (0, 2)])
            for tiles, odd, j in product(totals, range(2), range(0, self.wide, self.run))
        ]

    def rhs_fragments(
        self, access: Access, block: Block, kk: Index, column: Index, end: Index | None, tile: int
    ) -> list[Reg]:
        """Load two neighbouring columns, for each of a step's two instructions."""
        gemm, n = self.gemm, _per_word(self.gemm)

        def rhs(kk: Index, column: Index) -> Reg:
            return self.rhs(access, block.batch, kk, column, self.in_block(kk, column, end), gemm.operand_type)

        if gemm.packed:
            weight, _ = gemm.weight(PANEL, STEP_WORDS * n, _fragment_order(n))
            halves = (self.packed(access, weight, block.batch, kk + i, column, end, 4 * n) for i in (0, 2 * n))
            return [as_words(half, 4 * n) for half in halves]
        if not gemm.quantized and self.context.layouts.innermost(gemm.rhs) == gemm.rhs.rank - 1:
            lines = [rhs(kk + i, column - 2 * tile + lane(2 * self.run)) for i in range(4 * n)]
            places = [product((i, i + n), (2 * tile, 2 * tile + 1), range(n)) for i in (0, 2 * n)]
            return [as_words(join([lines[i + odd].slice(j) for i, j, odd in four]), 4 * n) for four in places]
        pair = [as_words(rhs(kk + lane(4 * n), column + i), 4 * n) for i in (0, 1)]
        return [interleaved(pair, word) for word in (0, 2)]

    @property
    def costs(self) -> GemmCosts:
        return self.hardware.gpu_costs.mma_gemm

    def work(self, implicit: bool) -> Work:
        steps, tiles = self.rounds * self.threads // WARP, self.tall * self.wide
        serial = self.rounds * (2 * tiles + self.tall * (1 + 2 * implicit))
        round_trips = -(-self.rounds // self.unroll) - 1
        occupancy = SM_REGISTERS // (self.threads * self.registers(self.unroll))
        return Work(steps * tiles, steps * self.tall, steps * self.wide, round_trips, serial, occupancy)


def interleaved(lines: list[Reg], word: int) -> Reg:
    """Make the larger operand of an mma from two words of each of two lines."""
    return join([line.slice(word + i) for i in (0, 1) for line in lines])


def mma_gemms(region: Region, context: Context) -> Iterator[MmaGemm]:
    gemm, hardware = Gemm(region, context), context.hardware
    m, n, steps = size_hint(gemm.m), size_hint(gemm.n), -(-max(1, size_hint(gemm.k)) // (STEP_WORDS * _per_word(gemm)))
    splits = [s for s in (1, 2, 3, 4, 5, 6, 8, 9, 12, 16) if s == 1 or (s <= steps and -steps % s * 8 <= steps)]
    for tall, wide, down, across in product((1, 2, 3, 4, 7, 8), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8)):
        for split_k in splits if 8 * tall * down < 2 * max(m, 9) and 16 * wide * across < 2 * max(n, 9) else ():
            schedule = MmaGemm(context, region, gemm, split_k, tall, wide, down, across)
            fits = schedule.threads <= min(512, hardware.max_threads, SM_REGISTERS // schedule.registers(1))
            if fits and schedule.split_k_bytes <= min(hardware.shared_bytes, MOST_SPLIT_K_BYTES):
                yield schedule
