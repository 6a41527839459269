"""Softmax and the norms along an axis that is too long for one team of threads to keep in registers.

Other schedules would read it again for each pass. Here a cluster of workgroups shares it, so each element is read once.

    a row of 131,072:    [ workgroup 0 ][ workgroup 1 ] ... [ workgroup 7 ]    They exchange their partial results.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

from fusewright.dtypes import arithmetic
from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.index import (
    Index,
    Mask,
    Shape,
    ceil_div,
    common_factor,
    minimum,
    predicate,
    size_hint,
    specialise,
    unflatten,
    volume,
    volume_hint,
)
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import Cluster, across_lanes, across_threads
from fusewright.kernel.ir import Reg
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.reduction import Axes, Masked, RegisterReductions
from fusewright.schedules.common.schedule import ranked, steps
from fusewright.schedules.gpu.gemm import SM_REGISTERS

MOST_VALUES = 128  # This many fit in one thread's registers.
SHORTEST = {True: 8192, False: 64}  # Up to here other schedules are as good, with the lanes along a row and across.


@dataclass(frozen=True)
class ClusterReduction(RegisterReductions):
    width: int  # The lanes lie along whichever axis is innermost in memory.
    share: int  # If they run across the rows, a workgroup takes this many vectors of neighbouring rows.
    team: int  # This many threads of one workgroup share a row.
    cluster: int  # This many workgroups do.

    @property
    def lengthwise(self) -> bool:
        return self.axes.innermost in self.axes.reduced

    @property
    def threads(self) -> int:
        return self.share * self.team

    @property
    def row_vectors(self) -> Index:
        return self.axes.size(self.axes.kept) // (1 if self.lengthwise else self.width)

    @property
    def grid(self) -> Shape:
        return ceil_div(self.row_vectors, self.share), self.cluster

    @property
    def stride(self) -> int:
        return self.cluster * self.team * (self.width if self.lengthwise else 1)

    @property
    def values(self) -> int:
        return -(-size_hint(self.axes.size(self.axes.reduced)) // self.stride) * self.width

    @property
    def legal(self) -> bool:
        fits = self.threads <= self.hardware.max_threads and self.cluster <= min(self.hardware.max_cluster, self.team)
        return fits and 8 <= self.values <= min(MOST_VALUES, SM_REGISTERS // self.threads - 24)

    def seconds(self) -> float:
        costs, item = self.hardware.gpu_costs.cluster, self.context.stored_type(self.region.stored[-1]).itemsize
        run_bytes, held = self.width * item * (self.team if self.lengthwise else self.share), self.threads * self.values
        sending = 0 if self.lengthwise else (self.cluster - 1) * self.share * self.width / held
        one_exchange = costs.row_exchange if self.lengthwise else costs.column_exchange
        exchanging = (32 / self.values) ** 2 * one_exchange + sending
        cramped = (held / SM_REGISTERS) ** 2 + self.threads / 2**14  # Few large workgroups take turns on an SM.
        scattered = costs.short_run * (32 / run_bytes) ** (2 if self.width > 1 else 1)
        busy = min(1, size_hint(self.workgroups) / self.hardware.cores)
        copying = 2 * volume_hint(self.region.domain) * item / self.hardware.bandwidth / busy
        return copying * (1 + scattered + exchanging + cramped + costs.scalar / self.width)

    def emit(self, k: Builder, arguments: Arguments) -> None:
        cluster = Cluster(k, self.cluster, len(self.region.anchors)) if self.cluster > 1 else None
        k.load_late()
        member, column = unflatten(k.thread, (self.team, self.share))
        row, even = k.workgroup // self.cluster * self.share + column, self.row_vectors % self.share == 0
        exists = predicate(even or row < self.row_vectors)
        row = row if even else k.opaque(minimum(row, self.row_vectors - 1))
        where = self.axes.locate(row if self.lengthwise else row * self.width + lane(self.width), self.axes.kept)
        member += k.workgroup % self.cluster * self.team

        def combine(fn: Fn, partial: Reg) -> Reg:
            total = self.combine(k, fn, partial)
            return cluster.reduce(fn, total, self.share) if cluster else total

        self.emit_rows(k, Access(arguments, self.region), [(where, exists)], member, self.width, combine)

    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        reduced, length = self.axes.reduced, self.axes.size(self.axes.reduced)
        if self.lengthwise and length % self.width:
            yield from ((self.axes.locate(position, reduced), mask) for position, mask in self.realigned(k, member))
            return
        offset = member * self.width + lane(self.width) if self.lengthwise else member
        for start, size in steps(k, length, self.stride, unroll=True):
            yield self.axes.locate(start + offset, reduced), predicate(offset < size)

    def realigned(self, k: Builder, member: Index) -> Iterator[tuple[Index, Mask]]:
        """For rows that start anywhere within a vector, give the vectors that they fill, then those at the ends."""
        length, width = specialise(self.axes.size(self.axes.reduced)), self.width
        row_start = k.workgroup // self.cluster * length
        head = ceil_div(row_start, width) * width - row_start  # In this form, addresses are seen to be aligned.
        skew = k.between(head, 0, width - 1)
        whole = (length - skew) // width
        for first in range(0, length // width, self.stride // width):
            yield head + (first + member) * width + lane(width), predicate(first + member < whole)
        offset = k.opaque(minimum(member, 1) * (whole + 1) - 1) * width + lane(width)
        yield head + offset, predicate(member < 2, skew + offset >= 0, skew + offset < length)

    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        return across_threads(k, fn, across_lanes(fn, partial) if self.lengthwise else partial, self.team, self.share)


def cluster_reductions(region: Region, context: Context, axes: Axes) -> list[ClusterReduction]:
    hardware, length, lengthwise = context.hardware, axes.size(axes.reduced), axes.innermost in axes.reduced
    if not (hardware.has_shared_memory and isinstance(length, int) and length > SHORTEST[lengthwise]):
        return []
    reread = [x for x in region.stored if volume(x.shape) == volume(region.domain)]
    if not reread or any(arithmetic(x.dtype).itemsize != 4 for x in region.anchors):
        return []
    # Lanes across the rows each have results to exchange, so there are fewer of them.
    widest = min(8 if lengthwise else 4, hardware.lanes(context.stored_type(reread[-1])))
    width = widest if lengthwise else gcd(widest, common_factor(axes.size(axes.kept[-1:])))
    shares = (1,) if lengthwise else (4, 8, 16, 32, 64)
    choices = product(sorted({width, max(1, width // 2)}), shares, (128, 256, 512), (1, 2, 4, 8, 16))
    found = (ClusterReduction(context, region, n, share, threads // share, size) for n, share, threads, size in choices)
    return ranked(schedule for schedule in found if schedule.legal)
