"""Scans, scatters and suppression on a CPU, with the vector lanes across the axis that has an order."""

from functools import cached_property

from fusewright.dtypes import F32, arithmetic
from fusewright.functions import identity
from fusewright.graph import primitives as p
from fusewright.index import Index, minimum, size_hint, unflatten, volume, volume_hint
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments
from fusewright.schedules.common.schedule import in_vectors, power_within
from fusewright.schedules.common.serial import Scan, Scatter, Serial
from fusewright.schedules.common.suppression import Suppression

SERIAL_ELEMENTS = 16384  # A workgroup has about this many, which outweighs claiming it.
SCAN_VECTORS = 8  # A task scans this many side by side, which hides the latency of each step.
STRIP = 1024  # This many columns of float32 fill a page, which is as far as a prefetcher runs ahead.
STREAMED_ELEMENTS = 1 << 21


class CpuSerial(Serial):
    @property
    def lanes(self) -> int:
        fitting = min(self.hardware.lanes(arithmetic(self.anchor.dtype)), size_hint(self.region.domain[2]))
        return power_within(fitting)

    @cached_property
    def places_each(self) -> int:
        return max(1, SERIAL_ELEMENTS * volume_hint(self.grid) // max(1, self.elements))

    def emit(self, k: Builder, arguments: Arguments) -> None:
        access, total, first = Access(arguments, self.region), volume(self.grid), k.workgroup * self.places_each
        for number in k.loop(minimum(self.places_each, total - first)):
            with k.when(first + number < total):
                self.emit_task(k, access, unflatten(k.opaque(first + number), self.grid))


class CpuScan(CpuSerial, Scan):
    @cached_property
    def streams(self) -> bool:
        """Whether the rows are wide and too many for the caches. The prefetcher then needs long runs of each row."""
        _, length, inner = map(size_hint, self.region.domain)
        return inner >= 4 * SCAN_VECTORS * self.lanes and length * inner > STREAMED_ELEMENTS

    @property
    def columns(self) -> int:
        outer, _, inner = map(size_hint, self.region.domain)
        most = min(STRIP, inner * outer // self.hardware.cores) // self.lanes if self.streams else 0
        return self.lanes * max(1, min(max(most, SCAN_VECTORS), inner // self.lanes))

    def scan(self, k: Builder, access: Access, outer: Index, first: Index, count: Index) -> None:
        """A strip's totals are too many for the registers, and wait in the cache."""
        if not self.streams:
            return super().scan(k, access, outer, first, count)
        anchor, dtype, lanes = self.anchor, arithmetic(self.anchor.dtype), self.lanes
        assert isinstance(anchor.op, p.Scan)
        totals = k.shared(dtype, self.columns)
        for vector in k.loop(self.columns // lanes):
            memory.store(k, totals, vector * lanes + lane(lanes), k.const(identity(anchor.op.fn, dtype), dtype))
        for i in k.loop(self.region.domain[1]):
            for column, mask in in_vectors(k, count, lanes):
                element = access.load(anchor.operands[0], point := (outer, i, first + column), mask)
                result = math.call(anchor.op.fn, memory.load(k, totals, column), element)
                memory.store(k, totals, column, result)
                access.store(access.results(point, {anchor: result}, mask))


class CpuScatter(CpuSerial, Scatter):
    @property
    def columns(self) -> int:
        return 1 if self.region.domain[2] == 1 else 4096 if self.whole_rows else 256

    def parts(self, blocks: int) -> int:
        """Each part goes through all indices, and at many of them guesses wrong which part they are for."""
        indices = volume_hint(self.anchor.operands[1].shape[: 2 if self.whole_rows else 3])
        return min(self.hardware.cores // blocks, self.elements // SERIAL_ELEMENTS, self.elements // (8 * indices + 1))


class CpuSuppression(CpuSerial, Suppression):
    @property
    def lanes(self) -> int:
        return self.hardware.lanes(F32)
