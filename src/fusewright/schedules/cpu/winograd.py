"""A Winograd convolution runs as one kernel on a CPU, or else as its two transforms and a GEMM.

In the one kernel, a core takes a few tiles of one group of channels through the first transform, all the GEMMs and the
second transform. What passes between them is several times the size of the image, and never leaves the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from fusewright.dtypes import BOOL, F32
from fusewright.fusion.chains import Chain
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.primitives import Transform
from fusewright.graph.winograd import CheckedTransform
from fusewright.index import (
    Index,
    Point,
    Shape,
    ceil_div,
    flatten,
    minimum,
    size_hint,
    specialise,
    unflatten,
    volume,
    volume_hint,
)
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder
from fusewright.machines.hardware import CACHE_LINE
from fusewright.schedules.common.access import Access, Location, Placement
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Block, Schedule, nest
from fusewright.schedules.cpu.gemm import PackedGemm
from fusewright.schedules.cpu.gemm_tiles import register_tiles, with_whole_rows
from fusewright.schedules.cpu.pointwise import TASKS_PER_CORE
from fusewright.schedules.cpu.winograd_tile import Energies, Tile, tile_axes

PASSED_COST, WEIGHT_COST = 1 / 4, 1 / 16  # A byte from the shared cache costs this share of one from memory.
STRAGGLING = 0.2  # The cores wait for the last of them for about this share of a task.


@dataclass(frozen=True)
class Winograd(Schedule):
    chain: Chain
    inner: PackedGemm  # Its batch is [groups, *points].

    @property
    def name(self) -> str:
        return f"winograd_{self.inner.name}"

    @property
    def points(self) -> Shape:
        return self.inner.gemm.batch[1:]

    @property
    def grid(self) -> Shape:
        """It has blocks of tiles, and groups of channels."""
        return ceil_div(self.inner.gemm.m, self.inner.block_m), self.inner.gemm.batch[0]

    def seconds(self) -> float:
        """What half the cache does not hold is fetched again: weights cheaply, since they come in order."""
        gemm, hardware, points = self.inner.gemm, self.hardware, volume_hint(self.points)
        rows = min(self.inner.block_m, -(-size_hint(gemm.m) // self.inner.m0) * self.inner.m0)
        depth, columns, room = size_hint(gemm.k), size_hint(gemm.n), hardware.shared_bytes // 2
        passed = max(0, 4 * points * rows * (depth + columns) - room)
        weights = max(0, 4 * points * depth * columns - room)
        multiplying = points * self.inner.seconds_of(self.inner.multiplying_slots(rows))
        fetching = (passed * PASSED_COST + weights * WEIGHT_COST) / hardware.bandwidth
        one_task = (multiplying + fetching) * hardware.cores + hardware.cpu_costs.task_seconds
        return (self.waves + STRAGGLING * (hardware.cores > 1)) * one_task

    def emit(self, k: Builder, arguments: Arguments) -> None:
        row_block, group = map(k.opaque, unflatten(k.workgroup, self.grid))
        block = Block((), self.inner.gemm.m_shape, row_block * self.inner.block_m, self.inner.block_m)
        passed = {value: self.location(k, value, block, group) for value in self.chain.passed}
        before, multiplying, after = (Access(arguments, x, Placement(passed, passed.keys())) for x in self.chain.stages)
        # The first transform has the pixels at hand, so it makes the check for the second.
        closing, groups, even = after.region.kind, specialise(self.grid[-1]), k.shared(BOOL, self.inner.block_m)
        for number in k.loop(block.count):
            energies = Energies(k, closing.tiling) if isinstance(closing, CheckedTransform) else None
            Tile(before, place := block.row(number)[0], group, groups).apply(energies)
            if energies:
                memory.store(k, even, number, energies.are_even(place))
        for point in nest(k, self.points):
            self.inner.emit_block(k, multiplying, replace(block, batch=(group, *point)))
        for number in k.loop(block.count):
            Tile(after, block.row(number)[0], group, groups).transform(memory.load(k, even, number))

    def location(self, k: Builder, value: Value, block: Block, group: Index) -> Location:
        """Lay out [*rows, *points, *columns] as a matrix for each point. Those start in different sets of the cache."""
        rows, rest = len(block.shape), len(block.shape) + len(self.points)
        channels = value.shape[-1] // self.grid[-1]
        columns = *value.shape[rest:-1], channels
        lanes, line = self.hardware.lanes(value.dtype), CACHE_LINE // value.dtype.itemsize
        pitch = specialise(ceil_div(volume(columns), lanes)) * lanes
        pitch += line * (pitch % (16 * line) == 0)  # Otherwise the rows would share a few sets.
        plane = (-(-self.inner.block_m * pitch // line) | 1) * line  # A plane is an odd number of lines.

        def address(point: Point) -> Index:
            row, number = flatten(point[:rows], block.shape) - block.first, flatten(point[rows:rest], self.points)
            return number * plane + row * pitch + flatten((*point[rest:-1], point[-1] - group * channels), columns)

        return Location(k.shared(value.dtype, specialise(volume(self.points)) * plane), address)


@dataclass(frozen=True)
class WinogradTransform(Schedule):
    """This runs either transform as a kernel of its own, for layers whose weights the cores had better share out."""

    region: Region

    @property
    def grid(self) -> Shape:
        """It has the tiles, and then the groups of channels."""
        op = self.region.kind
        assert isinstance(op, Transform)
        return *self.region.domain[: tile_axes(op)], op.groups if isinstance(op, CheckedTransform) else 1

    @property
    def places_each(self) -> int:
        return max(1, volume_hint(self.grid) // (TASKS_PER_CORE * self.hardware.cores))

    def seconds(self) -> float:
        return 2 * F32.itemsize * volume_hint(self.region.domain) / self.hardware.bandwidth

    def emit(self, k: Builder, arguments: Arguments) -> None:
        access, first = Access(arguments, self.region), k.workgroup * self.places_each
        for number in k.loop(minimum(self.places_each, volume(self.grid) - first)):
            *place, group = unflatten(k.opaque(first + number), self.grid)
            Tile(access, tuple(place), group, specialise(self.grid[-1])).transform()


def winograds(chain: Chain, context: Context) -> Iterator[Winograd]:
    gemm = Gemm(chain.stages[1], context)
    for (m0, vectors), tiles in product(register_tiles(gemm), (1, 2, 3, 4, 5, 6, 8, 12, 16)):
        yield Winograd(context, chain, with_whole_rows(chain.stages[1], context, gemm, m0, vectors, tiles))
