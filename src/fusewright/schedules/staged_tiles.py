"""Register tiles fed from shared memory. The group fetches the next slab of both operands into registers while it
multiplies the last, so nothing waits for memory, and producers and window addresses are computed once for the group."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as cartesian

from fusewright.dtypes import F32
from fusewright.fusion.group import Group
from fusewright.index import Index, Mask, Point, ceil_div, example, minimum, unflatten, unproven
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Result
from fusewright.schedules.access import Access
from fusewright.schedules.base import Block, waves
from fusewright.schedules.contraction import Fragment, Product
from fusewright.schedules.estimate import Rates, Work
from fusewright.schedules.register_tile import RegisterTile
from fusewright.schedules.tensors import Context
from fusewright.schedules.tiles import Tiles


@dataclass(frozen=True)
class StagedTiles(Tiles):
    """K0 is how many depths of a slab each part of the split takes."""

    RATES = Rates(0.15, 0.67, 6.9, 0.018, 0.0042, 0.0076, 0.012, 170, 0.17, 3.1, 210, 660)

    @property
    def depth(self) -> int:
        return self.k0 * self.split

    @property
    def slab_elements(self) -> int:
        """Rows of the left side are a vector longer than they need be, so that neighbours start in other banks."""
        return self.block_rows * (self.depth + 4) + self.depth * self.block_columns

    @property
    def fast_bytes(self) -> int:
        return 8 * self.slab_elements + self.partial_bytes

    @property
    def fetched(self) -> int:
        """Vectors that a thread fetches in each step."""
        return sum(-(-side * self.depth // (4 * self.threads)) for side in (self.block_rows, self.block_columns))

    @property
    def resident(self) -> int:
        registers = self.m0 * self.n0 + 2 * (self.m0 + self.n0) + 4 * self.fetched + 16
        return min(self.hardware.fast_bytes // self.fast_bytes, 65536 // (self.threads * registers))

    def fragments(self, k: Builder) -> list[Fragment]:
        _, y, x = unflatten(k.thread, (self.split, self.down, self.across))
        places = cartesian(range(self.m0), range(self.n0 // 4))
        return [Fragment(i * self.down + y, (j * self.across + x) * 4, 4) for i, j in places]

    def multiply(self, k: Builder, access: Access, block: Block, first_column: Index) -> list[Reg]:
        product, depth, vectors, fragments = self.product, self.depth, self.n0 // 4, self.fragments(k)
        slabs, rhs_start = k.fast(F32, 2 * self.slab_elements), self.block_rows * (depth + 4)
        steps, end = ceil_div(product.k, depth), None if product.k % depth == 0 else product.k
        k.resident = min(self.resident, waves(self.groups, self.hardware), 2)

        def shares(lines: int, length: int) -> Iterator[tuple[Point, Mask]]:
            last = lines * length // 4 - 1
            for cell in (first + k.thread for first in range(0, last + 1, self.threads)):
                yield unflatten(minimum(cell, last) * 4, (lines, length)), unproven([last - cell])

        def fetch(step: Index, half: Index) -> Iterator[Result]:
            start = half * self.slab_elements + lane(4)
            for (row, d), owned in shares(self.block_rows, depth):
                element = self.lhs(access, block.row(row, 0)[0], step * depth + d + lane(4), end, F32)
                yield Result(slabs, start + row * (depth + 4) + d, element, owned)
            for (d, column), owned in shares(depth, self.block_columns):
                element = self.columns(access, block, step * depth + d, first_column + column, end)
                yield Result(slabs, start + rhs_start + d * self.block_columns + column, element, owned)

        self.prefetch(k, access, self.PANEL)
        tile = RegisterTile(k, product, self.m0, [4] * vectors)
        for _ in k.when((steps - 1,)):
            access.store(fetch(0, 0))
        k.barrier()
        for step in k.loop(steps):
            following = list(fetch(minimum(step + 1, steps - 1), 1 - step % 2)) if steps != 1 else []
            start = step % 2 * self.slab_elements + lane(4)
            for first in (self.part(k) * self.k0 + offset for offset in range(0, self.k0, 4)):
                a = [memory.load(k, slabs, start + f.row * (depth + 4) + first) for f in fragments[::vectors]]
                for d in range(4):
                    line = start + rhs_start + (first + d) * self.block_columns
                    b = [memory.load(k, slabs, line + fragment.column) for fragment in fragments[:vectors]]
                    tile.add_outer_product(lambda i: k.slice(a[i], d), b)  # noqa: B023
            access.store(following)
            k.barrier()
        return [k.read(total) for sums in tile.sums for total in sums]

    def work(self, overlapping: bool) -> Work:
        steps, warps = -(-example(self.product.k) // self.depth), self.threads // 32
        reads, fetching = (self.m0 + self.n0) * self.k0 // 4, self.fetched * (1 + overlapping)
        serial = steps * (self.m0 * self.n0 * self.k0 + reads + 4 * fetching + 10)
        return Work(warps * serial, warps * steps * reads, warps * steps * self.fetched, steps, serial, self.resident)


def staged_schedules(group: Group, context: Context) -> Iterator[StagedTiles]:
    product, hardware = Product(group, context), context.hardware
    rows, columns, depth = map(example, (product.m, product.n, product.k))
    if product.sum_type != F32 or min(rows, columns, depth) < 16:
        return
    shapes = cartesian(((4, 4), (8, 4), (8, 8)), (4, 8, 16), (4, 8, 16), (1, 2, 4, 8, 16), (4, 8, 16))
    for (m0, n0), down, across, split, k0 in shapes:
        schedule = StagedTiles(context, group, product, split, m0, n0, k0, down, across)
        useful = schedule.block_rows < 2 * rows and schedule.block_columns < 2 * columns and schedule.depth <= depth
        sized = min(64, hardware.group_size) <= schedule.threads <= min(512, hardware.group_size)
        if useful and sized and schedule.depth >= 8 and schedule.fetched <= 8 and schedule.resident >= 1:
            yield schedule
