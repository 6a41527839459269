"""What persistent, warp-specialised schedules share.

One workgroup stays on each SM and takes tile after tile. Its last warpgroup is the producer, which only copies and runs
ahead into the next tile. It gives most of its registers to the others, the consumers, which multiply.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator

from fusewright.index import Index, Point, ceil_div, minimum, volume, volume_hint
from fusewright.kernel.builder import Builder
from fusewright.kernel.mbarriers import Mbarriers
from fusewright.kernel.ops import Op, SetRegisters
from fusewright.machines.instructions import WARP, WARPGROUP
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.gemm import GemmSchedule
from fusewright.schedules.common.schedule import Block
from fusewright.schedules.gpu.gemm import SM_REGISTERS

MBARRIER_BYTES = 1024  # So much shared memory is left for them.


def overlapped(a: float, b: float) -> float:
    """Estimate the time of two things that go on at once. The longer one never hides all of the other."""
    return float((a**4 + b**4) ** 0.25)


class Persistent(GemmSchedule):
    @property
    @abstractmethod
    def consumers(self) -> int: ...

    @property
    def cluster(self) -> int:
        """So many workgroups take a place of the grid together."""
        return 1

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 else 32

    @property
    def consumer_registers(self) -> int:
        total = SM_REGISTERS // self.threads // 8 * 8 * (self.consumers + 1)
        return (total - self.producer_registers) // self.consumers // 8 * 8

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)

    @property
    def workgroups(self) -> Index:
        return minimum(volume(self.grid), self.hardware.cores // self.cluster) * self.cluster

    @property
    def waves(self) -> int:
        return -(-volume_hint(self.grid) // (self.hardware.cores // self.cluster))

    def block_seconds(self) -> float:
        return self.seconds() / self.waves

    def emit_block(self, k: Builder, access: Access, block: Block) -> None:
        raise AssertionError("a persistent schedule loops over its own blocks, so no chain takes it as a stage")

    def tile_count(self, k: Builder) -> Index:
        return ceil_div(volume(self.grid) - k.workgroup // self.cluster, self.hardware.cores // self.cluster)

    def own_tiles(self, k: Builder, first: Index = 0, stride: int = 1) -> Iterator[tuple[Index, Point]]:
        """Loop over some of this workgroup's tiles, giving each one's number among them and its place in the grid."""
        for i in k.loop(ceil_div(self.tile_count(k) - first, stride)):
            number = k.opaque(first + i * stride)
            tile = k.workgroup // self.cluster + number * (self.hardware.cores // self.cluster)
            yield number, tuple(map(k.opaque, self.place(k.below(tile, volume(self.grid)))))

    def specialise(self, access: Access, produce: Callable[[], None], consume: Callable[[Index], None]) -> None:
        """Send the warpgroups their ways, once the mbarriers are made. Each consumer is told its number."""
        k = access.k
        with k.before_wait():
            k.barrier()
            if k.cluster > 1:
                k.here(Op.CLUSTER_ARRIVE)
                k.here(Op.CLUSTER_BARRIER)
        k.occupancy, warpgroup = 1, k.here(Op.UNIFORM, [k.index(k.thread // WARPGROUP)], k.index_type)
        with k.when_any(warpgroup >= self.consumers):
            k.here(SetRegisters("dec", self.producer_registers))
            produce()
            access.arguments.store_fault()
            k.here(Op.EXIT)
        k.here(SetRegisters("inc", self.consumer_registers))
        consume(k.symbol(warpgroup, self.consumers))


class Baton:
    """Consumers pass it round, so that one multiplies while the others do the rest of their work."""

    def __init__(self, k: Builder, consumers: int) -> None:
        self.k, self.consumers, self.mbarriers = k, consumers, Mbarriers(k, consumers, arrivals=4)

    def take(self, consumer: Index, times_before: Index) -> None:
        """The first consumer has it at first, since a new mbarrier has just ended an odd phase."""
        self.mbarriers.wait(consumer, times_before + 1 - minimum(consumer, 1))

    def pass_on(self, consumer: Index) -> None:
        with self.k.when(self.k.thread % WARP < 1):
            self.mbarriers.arrive((consumer + 1) % self.consumers)
