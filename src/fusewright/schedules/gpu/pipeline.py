"""Software pipelines, which bring the next tiles to shared memory while the current one is multiplied.

pipeline.fill()
for step in k.loop(steps):
    with pipeline.stage(step):    Here this step's tiles are in shared memory, and later ones are on their way.
        multiply(step)
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusewright.index import Index, Test
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lanes_of
from fusewright.kernel.ir import Variable
from fusewright.kernel.mbarriers import Mbarriers
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import CopyWait, Op
from fusewright.machines.instructions import WARP

Fetch = Callable[[Index], Iterable[Write]]  # It gives this thread's share of a step's tiles.


@dataclass
class Pipeline:
    k: Builder
    fetch: Fetch
    exists: Callable[[Index], Test]  # It says whether there is such a step.


@dataclass
class AsyncPipeline(Pipeline):
    """Asynchronous copies run `ahead` steps before their use, so shared memory needs at least one stage more."""

    ahead: int

    def fill(self, fetch: Fetch | None = None) -> None:
        """Start the first steps. Where some of their tiles are on their way already, `fetch` gives the rest."""
        for step in range(self.ahead):
            self._request(step, fetch or self.fetch)

    @contextmanager
    def stage(self, step: Index, last: bool = False, produces: bool = True) -> Iterator[None]:
        """Where one warpgroup `produces` for all, the others only wait for it."""
        if produces and self.k.hardware.async_copies:
            self.k.here(CopyWait(self.ahead - 1))
        self.k.barrier()
        if self.k.hardware.async_copies:
            self.k.here(Op.PROXY_FENCE)
        yield
        if produces:
            self._request(step + self.ahead, self.fetch, wanted=not last)

    def _request(self, step: Index, fetch: Fetch, wanted: bool = True) -> None:
        with self.k.when(wanted, self.exists(step)):
            copy_async(self.k, fetch(step))
        if self.k.hardware.async_copies:
            self.k.here(Op.COPY_COMMIT)  # Even an empty batch counts, which keeps the number to wait for constant.


@dataclass
class RegisterPipeline(Pipeline):
    """The next step waits in registers, so shared memory needs one stage only. Any GPU can do this."""

    held: list[tuple[Write, Variable]] = field(default_factory=list)

    def fill(self) -> None:
        self.held = [(write, Variable(write.value.splat(lanes_of(write.address)))) for write in self.fetch(0)]

    @contextmanager
    def stage(self, step: Index) -> Iterator[None]:
        memory.store_all(self.k, [write._replace(value=variable.value) for write, variable in self.held])
        # These loads come before the barrier, or a compiler would save registers by putting them off until needed.
        with self.k.when(self.exists(step + 1)):
            for (_, variable), following in zip(self.held, self.fetch(step + 1)):
                variable.value = following.value
        self.k.barrier()
        yield
        self.k.barrier()


class MbarrierPipeline:
    """Producer warps fill the stages and consumer warps empty them, each at their own pace.

    Steps are numbered through all the tiles of a persistent workgroup, so the producers run on into the next tile.
    Stages are filled by copies alone, and an mbarrier that they complete needs no proxy fence after it. Such a
    fence would wait for the wgmma that is under way.

    The workgroups of a cluster fill one another's stages, so each stage waits for the consumers of them all.
    """

    def __init__(self, k: Builder, stages: int, consumers: int, copying_threads: int = 0) -> None:
        """`consumers` counts the warpgroups that read each stage."""
        self.k, self.stages = k, stages
        self.full = Mbarriers(k, stages, 1 + copying_threads)
        self.empty = Mbarriers(k, stages, 4 * consumers * k.cluster)

    def reserve(self, step: Index) -> None:
        self.empty.wait(step % self.stages, step // self.stages + 1)  # A new mbarrier has just ended an odd phase.

    def expect(self, step: Index, size: int) -> Index:
        """Announce so many bytes from the TMA unit, and return the mbarrier for it to report to."""
        self.full.expect(step % self.stages, size)
        return self.full.offset(step % self.stages)

    def copy(self, step: Index, writes: Iterable[Write]) -> None:
        copy_async(self.k, writes)
        self.full.arrive(step % self.stages, with_copies=True)

    def drain(self, steps: Index) -> None:
        """A producer has to outlive its copies, and the cluster's arrivals at its mbarriers."""
        for stage in self.k.loop(self.stages):
            self.reserve(self.k.opaque(steps + stage))

    def acquire(self, step: Index) -> None:
        self.full.wait(step % self.stages, step // self.stages)

    def release(self, step: Index) -> None:
        k = self.k
        with k.when(k.thread % WARP < k.cluster):
            if k.cluster > 1:
                self.empty.arrive_in(k.thread % WARP, step % self.stages)
            else:
                self.empty.arrive(step % self.stages)


def copy_async(k: Builder, writes: Iterable[Write]) -> None:
    """Start copies that join the next batch."""
    for write in writes:
        memory.store_async(k, write.buffer, write.address, write.value.splat(lanes_of(write.address)))
