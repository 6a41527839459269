"""A chain as one kernel: each stage's own schedule runs in turn over one block of rows.

queries --> [ GEMM ] --> scores --> [ row reductions ] --> weights --> [ GEMM ] --> results
                         `------ a block's rows stay in shared memory ------'
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from fusewright.dtypes import U8, DType, arithmetic
from fusewright.fusion.chains import Chain, split_axes
from fusewright.fusion.region import Region
from fusewright.graph import Value
from fusewright.graph.primitives import Contract
from fusewright.index import Index, Point, Shape, ceil_div, flatten, size_hint, volume
from fusewright.kernel.builder import Builder, room_for
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.access import Location
from fusewright.schedules.common.gemm import GemmSchedule
from fusewright.schedules.common.schedule import Block, BlockSchedule, Schedule

LINE_BYTES = 128  # This covers all banks of shared memory.


@dataclass(frozen=True)
class ChainSchedule(Schedule):
    chain: Chain
    stages: tuple[BlockSchedule, ...]

    @property
    def name(self) -> str:
        return "_".join(stage.name for stage in self.stages)

    @property
    def threads(self) -> int:
        return self.stages[0].threads

    @cached_property
    def lead(self) -> GemmSchedule:
        """The stage that says how rows are divided into batch entries."""
        return next(stage for stage in self.stages if isinstance(stage, GemmSchedule))

    @property
    @abstractmethod
    def fits(self) -> bool: ...

    def passed_type(self, value: Value) -> DType:
        return arithmetic(value.dtype)

    def row_format(self, value: Value) -> tuple[int, Index]:
        """Give the number of row axes of a value that passes between stages, and the pitch of its rows."""
        count, line = split_axes(value, self.chain.passed[value]), LINE_BYTES // self.passed_type(value).itemsize
        assert count is not None
        # A row has whole lines and half of one more, so that the same column of neighbouring rows is in other banks.
        return count, ceil_div(room_for(volume(value.shape[count:]), self.hardware), line) * line + line // 2

    @cached_property
    def extents(self) -> dict[Value, slice]:
        """The bytes of shared memory that each passed value has, in the order they are computed."""
        extents: dict[Value, slice] = {}
        end: Index = 0
        for value in self.chain.passed:
            size = self.lead.block_m * self.row_format(value)[1] * self.passed_type(value).itemsize
            extents[value] = slice(end, end := end + size)
        return extents

    @property
    def shared_bytes(self) -> int:
        """Rows whose length is open on a CPU count with a typical one."""
        return max((size_hint(extent.stop) for extent in self.extents.values()), default=0)

    def loses_to(self, apart: Iterable[Schedule]) -> bool:
        """Tell whether the stages are likely to be faster as these kernels."""
        return False

    def allocate(self, k: Builder, block: Block) -> tuple[int, dict[Value, Location]]:
        """Return where the chain's shared memory starts, and where each passed value lies in it."""
        origin = flatten(block.batch, self.lead.row_space[0]) * volume(block.shape) + block.first
        *_, passed = 0, *(extent.stop for extent in self.extents.values())
        start = k.shared(U8, self.shared_bytes if isinstance(passed, int) else passed).shared_offset or 0

        def address(shape: Shape, count: int, pitch: Index, point: Point) -> Index:
            return (flatten(point[:count], shape[:count]) - origin) * pitch + flatten(point[count:], shape[count:])

        def location(value: Value) -> Location:
            buffer = Buffer.in_shared(self.passed_type(value), start + self.extents[value].start)
            return Location(buffer, partial(address, value.shape, *self.row_format(value)))

        return start, {value: location(value) for value in self.extents}

    @property
    def private(self) -> set[Value]:
        return set(self.chain.passed) - set(self.chain.stored)


def combinations(
    chain: Chain,
    gemms: Callable[[Region], Iterable[GemmSchedule]],
    reduction: Callable[[Region, int, int], BlockSchedule],
    fits: Callable[[GemmSchedule], bool],
) -> Iterator[tuple[tuple[BlockSchedule, ...], list[GemmSchedule]]]:
    """For each height and size of workgroup that all GEMMs allow, give the best stages, and all of the last one's."""
    contractions = [stage for stage in chain.stages if isinstance(stage.kind, Contract)]
    options: dict[tuple[int, int], dict[Region, list[GemmSchedule]]] = {}
    for stage in contractions:
        for schedule in gemms(stage):
            options.setdefault((schedule.block_m, schedule.threads), {}).setdefault(stage, []).append(schedule)
    for (block_m, threads), by_stage in options.items():
        best = {
            stage: next(filter(fits, sorted(own, key=lambda s: s.block_seconds() * size_hint(s.column_blocks))), None)
            for stage, own in by_stage.items()
        }
        if all(map(best.get, contractions)):
            stages = tuple(best.get(stage) or reduction(stage, block_m, threads) for stage in chain.stages)
            yield stages, by_stage.get(chain.stages[-1], [])
