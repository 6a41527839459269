"""What all schedules share: their interface, blocks of rows, and loops in steps."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import TypeVar

from fusewright.fusion.region import Region
from fusewright.index import Expr, Index, Mask, Point, Shape, ceil_div, minimum, predicate, size_hint, unflatten, volume
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ops import Buffer
from fusewright.machines.hardware import Hardware
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context

ROOMY_THREADS = 512  # If an SM runs no more threads than this, each can have 128 registers.

S = TypeVar("S", bound="Schedule")


@dataclass(frozen=True)
class Schedule(ABC):
    """One way to run a kernel. The fields after `context` are its choices."""

    context: Context

    @property
    def hardware(self) -> Hardware:
        return self.context.hardware

    @property
    def name(self) -> str:
        """This names the kernel in profiles, and this choice among the remembered winners of tuning."""
        kind = re.sub(r"\B([A-Z])", r"_\1", re.sub("^(Cpu|Gpu)", "", type(self).__name__)).lower()
        choices = (getattr(self, field.name) for field in fields(self))
        return f"{kind}_{'x'.join(str(int(c)) for c in choices if isinstance(c, int))}".rstrip("_")

    @property
    def threads(self) -> int:
        return 1

    @property
    @abstractmethod
    def grid(self) -> Shape:
        """Its places are the pieces of work that can be done apart."""

    @property
    def places_each(self) -> Index:
        """A workgroup takes so many places of the grid."""
        return 1

    @property
    def workgroups(self) -> Index:
        return ceil_div(volume(self.grid), self.places_each)

    @property
    def waves(self) -> int:
        """How many workgroups the busiest core runs."""
        return waves(self.workgroups, self.hardware)

    @abstractmethod
    def seconds(self) -> float:
        """Estimate the time, well enough to rank the schedules of one region."""

    @abstractmethod
    def emit(self, k: Builder, arguments: Arguments) -> None: ...

    def trace(self) -> Arguments:
        k = Builder(self.hardware, self.workgroups, self.threads)
        if self.waves * self.threads <= ROOMY_THREADS:
            k.occupancy = 1  # Otherwise the compiler saves registers that nobody needs, by starting loads one by one.
        arguments = Arguments(k, self.context)
        with k.waiting():
            self.emit(k, arguments)
            arguments.store_fault()
        return arguments


@dataclass(frozen=True)
class Block:
    """The rows that one workgroup computes: `size` of them from `first`, within one batch entry."""

    batch: Point
    shape: Shape  # This is the shape of all rows.
    first: Index
    size: Index
    column_block: Index | None = None  # With None, the block has all columns.
    last_stage: bool = True
    iteration: Index | None = None  # A task that takes several blocks of one batch entry numbers them.
    scratch: Buffer | None = None  # This is shared memory that the schedule may use while it computes the block.

    @property
    def count(self) -> Index:
        """How many of its rows exist."""
        return length_of_part(self.first, self.size, volume(self.shape))

    def row(self, number: Index, step: int = 1) -> tuple[Point, Mask]:
        """Give a row's coordinates, and whether it exists. One past the end repeats the last, so it is safe to read.

        `number` stays within the block, and below `count` rounded up to a multiple of `step`. With a step of 0 it may
        be any, and a block whose size is open ends where the next one starts.
        """
        total, position = volume(self.shape), self.first + number
        if isinstance(self.size, Expr) and not step:
            return self._up_to(self.first + self.count, position)
        if total % self.size == 0 or (step and total % step == 0 and self.size % step == 0):
            return self.batch + unflatten(position, self.shape), ()
        return self._up_to(total, position)

    def _up_to(self, end: Index, position: Index) -> tuple[Point, Mask]:
        return self.batch + unflatten(minimum(position, end - 1), self.shape), predicate(position < end)


@dataclass(frozen=True)
class BlockSchedule(Schedule):
    """A schedule that works on blocks of `block_m` rows, and so can be one stage of a chain."""

    region: Region

    @property
    @abstractmethod
    def row_space(self) -> tuple[Shape, Shape]:
        """The shapes of the batch and of the rows."""

    @property
    @abstractmethod
    def block_m(self) -> int: ...

    @property
    def column_blocks(self) -> Index:
        return 1

    @abstractmethod
    def emit_block(self, k: Builder, access: Access, block: Block) -> None: ...

    @abstractmethod
    def block_seconds(self) -> float:
        """Estimate the time of one workgroup on one core."""

    def row_blocks(self, across: Index) -> tuple[Index, Index]:
        """Say how many blocks a batch entry's rows make, and how high each is, if `across` workgroups share a block."""
        return ceil_div(volume(self.row_space[1]), self.block_m), self.block_m

    @property
    def grid(self) -> Shape:
        return *self.row_space[0], self.row_blocks(self.column_blocks)[0], self.column_blocks

    def seconds(self) -> float:
        return self.waves * self.block_seconds()

    def rows_in_block(self, k: Builder) -> Index:
        """There are at most `block_m`."""
        return k.opaque(self.row_blocks(self.column_blocks)[1])

    def place(self, workgroup: Index) -> Point:
        return unflatten(workgroup, self.grid)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        *batch, row_block, column_block = self.place(k.workgroup)
        rows = self.rows_in_block(k)
        block = Block(tuple(batch), self.row_space[1], row_block * rows, rows, column_block)
        self.emit_block(k, Access(arguments, self.region), block)


def ranked(schedules: Iterable[S]) -> list[S]:
    return sorted(schedules, key=lambda schedule: schedule.seconds())


def waves(workgroups: Index, hardware: Hardware) -> int:
    return -(-size_hint(workgroups) // hardware.cores)


def power_above(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def power_within(n: int) -> int:
    return 1 << max(1, n).bit_length() - 1


def length_of_part(first: Index, size: Index, total: Index) -> Index:
    """Where `total` is cut into parts of `size`, give the length of the one from `first`. The last may be short."""
    return size if total % size == 0 else minimum(size, total - first)


def steps(k: Builder, extent: Index, step: int, unroll: bool = False) -> Iterator[tuple[Index, Index]]:
    """Cover an extent, giving the start and size of each whole step, and then of what is left."""
    for i in k.loop(extent // step, unroll):
        yield i * step, step
    yield from k.cases((extent % step > 0, (extent // step * step, extent % step)))


def in_vectors(k: Builder, extent: Index, width: int, unroll: bool = False) -> Iterator[tuple[Index, Mask]]:
    """Cover an extent with whole vectors, giving the positions in each, and which of those exist."""
    return ((start + lane(width), predicate(lane(width) < size)) for start, size in steps(k, extent, width, unroll))


def nest(k: Builder, shape: Shape, unroll: int = 1) -> Iterator[Point]:
    """Loop over every point of a shape. Inner loops are unrolled while the body has at most `unroll` copies."""
    if not shape:
        yield ()
        return
    size = volume(shape)
    for i in k.loop(shape[0], unroll=isinstance(size, int) and size <= unroll):
        for rest in nest(k, shape[1:], unroll):
            yield i, *rest
