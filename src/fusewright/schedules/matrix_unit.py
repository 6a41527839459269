"""Contractions of 16-bit floats on matrix units, with operands loaded straight into fragments.

Small problems are bound by latency, not arithmetic. So nothing is staged in shared memory, the depth is split among
the warps of a group, and the loop over it is unrolled: all weights are then on their way before the kernel waits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from fusewright.dtypes import F32, U32
from fusewright.fusion.group import Group
from fusewright.index import Index, example, unflatten
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import matrix_step
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block, waves
from fusewright.schedules.contraction import Cooperative, Fragment, Product
from fusewright.schedules.tensors import Context

WARP = 32
STEP = 32  # depths at a time: 16 bytes for each of the four threads that share a row
PANEL = 32  # columns of packed weights that lie together
MAX_REGISTERS = 232


@dataclass(frozen=True)
class Fragments(Cooperative):
    tall: int  # tiles of 16 rows, for each warp
    wide: int  # tiles of 8 columns, for each warp
    down: int  # warps along the rows
    across: int  # and along the columns

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across * self.split

    @property
    def block_rows(self) -> int:
        return 16 * self.tall * self.down

    @property
    def block_columns(self) -> int:
        return 8 * self.wide * self.across

    @property
    def rounds(self) -> int:
        return -(-example(self.product.k) // (STEP * self.split))

    @property
    def unroll(self) -> int:
        """Steps whose weights fit in registers together."""
        budget = min(MAX_REGISTERS, 65536 // self.threads) - 4 * self.tall * self.wide - 16 * self.tall - 24
        return max(
            1,
            min(12, budget // (4 * self.wide))
            if budget >= 4 * self.wide * self.rounds
            else min(4, budget // (4 * self.wide + 8 * self.tall)),
        )

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Fragment]:
        product, dtype = self.product, self.product.operand_type
        _, y, x, g, t = unflatten(k.thread, (self.split, self.down, self.across, 8, 4))
        numbers = [(y * self.tall * 2 + half) * 8 + g for half in range(2 * self.tall)]
        rows = [block.row(number, 0)[0] for number in numbers]
        # Columns are dealt to the tiles so that each thread ends up with a run of neighbours: one wide store.
        run = min(self.wide, 4)
        corner = x * self.wide * 8
        columns = [corner + j // run * run * 8 + g // 2 * 2 * run + j % run * 2 + g % 2 for j in range(self.wide)]
        sums = [[k.variable(k.const(0, F32, 4)) for _ in columns] for _ in range(self.tall)]

        def words(x: Reg) -> Reg:
            return k.bitcast(k.splat(x, 8), U32)

        def rhs(depth: Index, column: Index, end: Index | None) -> Reg:
            if product.packed:
                return self.packed(access, PANEL, STEP, block.batch, depth, column, end)
            return self.rhs(access, block.batch, depth, column, end, dtype)

        for start, end in self.depth_steps(k, STEP, self.unroll):
            depth = start + t * 8 + lane(8)
            b = [words(rhs(depth, first_column + column, end)) for column in columns]
            a = [words(self.lhs(access, row, depth, end, dtype)) for row in rows]
            for word, i, j in combinations((0, 2), range(self.tall), range(self.wide)):
                upper, lower, column = (k.slice(x, word, 2) for x in (a[2 * i], a[2 * i + 1], b[j]))
                k.assign(sums[i][j], matrix_step(k, upper, lower, column, k.read(sums[i][j]), dtype))
        return [
            Fragment(
                number,
                corner + first * 8 + t * 2 * run,
                k.join([k.slice(k.read(total), half % 2 * 2, 2) for total in sums[half // 2][first : first + run]]),
            )
            for half, number in enumerate(numbers)
            for first in range(0, self.wide, run)
        ]

    def block_seconds(self) -> float:
        return self.seconds() / max(1, waves(self.groups, self.hardware))

    def seconds(self) -> float:
        warps, resident = self.threads // WARP, max(1, waves(self.groups, self.hardware))
        depth = self.rounds * STEP * self.split
        registers = 4 * self.tall * self.wide + 4 * self.wide * min(self.rounds, self.unroll) + 16 * self.tall + 24
        at_once = max(1, min(resident, 65536 // (self.threads * registers)))
        multiplying = self.rounds * warps * self.tall * self.wide * 2 * 2.4
        loading = self.rounds * warps * (16 * self.tall + 4 * self.wide)
        fetching = (self.block_rows + self.block_columns / 2) * depth * 2 / 40
        busy = resident * max(multiplying, loading, fetching)
        waiting = -(-resident // at_once) * (-(-self.rounds // self.unroll) * 700 + self.rounds * 30 * self.tall + 600)
        finishing = resident * (
            self.block_rows * self.block_columns / 16 + (self.split > 1) * (100 + self.partial_bytes / 60)
        )
        return (busy + waiting + finishing + 40 * resident) / 1.7e9


def fragment_schedules(group: Group, context: Context) -> Iterator[Fragments]:
    product, hardware = Product(group, context), context.hardware
    rows, columns, depth = (max(1, example(extent)) for extent in (product.m, product.n, product.k))
    steps = -(-depth // STEP)
    splits = [n for n in (1, 2, 3, 4, 5, 6, 8, 9, 12, 16) if n == 1 or (n <= steps and -steps % n * 8 <= steps)]
    for tall, wide, down, across, split in combinations((1, 2, 4), (1, 2, 4, 8), (1, 2, 4), (1, 2, 4, 8), splits):
        schedule = Fragments(context, group, product, split, tall, wide, down, across)
        useful = schedule.block_rows < 2 * max(rows, 9) and schedule.block_columns < 2 * max(columns, 5)
        registers = 4 * tall * wide + 4 * wide + 16 * tall + 24
        fits = schedule.threads <= min(512, hardware.group_size) and registers * schedule.threads <= 65536
        if useful and fits and schedule.partial_bytes <= min(hardware.fast_bytes, 96 * 1024):
            yield schedule
