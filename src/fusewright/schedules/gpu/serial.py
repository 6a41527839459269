"""Scans, scatters and suppression on a GPU."""

from dataclasses import replace

from fusewright.graph import primitives as p
from fusewright.index import Index, size_hint, unflatten, volume
from fusewright.kernel.builder import Builder
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments
from fusewright.schedules.common.serial import Scan, Scatter, Serial
from fusewright.schedules.common.suppression import Suppression

THREADS = 64
SCATTERS_PER_SM = 256  # These all run at once; more would only repeat the pass over the indices.


class GpuSerial(Serial):
    """Each thread takes one task."""

    @property
    def threads(self) -> int:
        return min(THREADS, self.hardware.max_threads)

    @property
    def places_each(self) -> int:
        return self.threads

    def emit(self, k: Builder, arguments: Arguments) -> None:
        self.emit_as(k, arguments, k.workgroup)

    def emit_as(self, k: Builder, arguments: Arguments, workgroup: Index) -> None:
        with k.when((number := workgroup * self.threads + k.thread) < volume(self.grid)):
            self.emit_task(k, Access(arguments, self.region), unflatten(k.opaque(number), self.grid))


class GpuScan(GpuSerial, Scan):
    pass


class GpuScatter(GpuSerial, Scatter):
    @property
    def by_updates(self) -> bool:
        return self.anchor.op == p.Scatter(None, in_place=True, distinct=True)

    @property
    def workgroups(self) -> Index:
        return super().workgroups * len(self.region.anchors)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        """Several anchors have nothing in common but their shapes, and take the workgroups in turn."""
        workgroup, which = k.workgroup // len(self.region.anchors), k.workgroup % len(self.region.anchors)
        for number, anchor in enumerate(self.region.anchors):
            own = [x for x in self.region.stored if x is anchor or x not in self.region.anchors]
            alone = replace(self, region=replace(self.region, anchors=[anchor], stored=own))
            with k.when(which >= number, which <= number):
                alone.emit_as(k, arguments, workgroup)

    def parts(self, blocks: int) -> int:
        return min(self.hardware.cores * SCATTERS_PER_SM // blocks, size_hint(self.region.domain[1]) // 4)


class GpuSuppression(Suppression):
    """A whole workgroup takes one task."""

    @property
    def threads(self) -> int:
        return min(THREADS, self.hardware.max_threads) if self.hardware.has_shared_memory else 1

    def emit(self, k: Builder, arguments: Arguments) -> None:
        self.emit_task(k, Access(arguments, self.region), unflatten(k.workgroup, self.grid))
