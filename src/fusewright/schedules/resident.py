"""Softmax and the norms along an axis that is too long for `Rows` or `Cells` to keep in registers.

Those would read it again for each pass. Here a cluster of groups shares it, so each element is read once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product as cartesian

from fusewright.dtypes import arithmetic
from fusewright.functions import Fn
from fusewright.fusion.group import Group
from fusewright.index import Index, ceil_div, common_factor, example, minimum, unflatten, unproven
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_groups, across_lanes, across_threads, form_cluster
from fusewright.kernel.ir import Reg
from fusewright.schedules.access import Access
from fusewright.schedules.base import Schedule, steps
from fusewright.schedules.sweep import Axes, Cell, Sweep
from fusewright.schedules.tensors import Context, Tensors

MOST_VALUES = 128  # in one thread's registers


@dataclass(frozen=True)
class Resident(Sweep, Schedule):
    group: Group
    width: int  # lanes, along whichever axis is innermost in memory
    share: int  # vectors of neighbouring rows that a group takes, if the lanes run across the rows
    team: int  # threads of one group that share a row
    cluster: int  # groups that do

    @property
    def lengthwise(self) -> bool:
        return self.axes.innermost in self.axes.reduced

    @property
    def threads(self) -> int:
        return self.share * self.team

    @property
    def vectors(self) -> Index:
        """Of rows."""
        return self.axes.size(self.axes.kept) // (1 if self.lengthwise else self.width)

    @property
    def groups(self) -> Index:
        return ceil_div(self.vectors, self.share) * self.cluster

    @property
    def stride(self) -> int:
        return self.cluster * self.team * (self.width if self.lengthwise else 1)

    @property
    def values(self) -> int:
        return -(-example(self.axes.size(self.axes.reduced)) // self.stride) * self.width

    def seconds(self) -> float:
        return abs(self.values - 48) + self.threads / 64 + self.cluster

    def emit(self, k: Builder, tensors: Tensors) -> None:
        form_cluster(k, self.cluster, len(self.group.anchors))
        k.release()
        k.load_late()
        member, column = unflatten(k.thread, (self.team, self.share))
        row = k.group // self.cluster * self.share + column
        exists = () if self.vectors % self.share == 0 else (self.vectors - 1 - row,)
        row = k.opaque(minimum(row, self.vectors - 1)) if exists else row
        where = self.axes.locate(row if self.lengthwise else row * self.width + lane(self.width), self.axes.kept)
        member += k.group % self.cluster * self.team
        self.sweep(k, Access(tensors, self.group), [(where, exists)], member, self.width)

    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        offset = member * self.width + lane(self.width) if self.lengthwise else member
        for start, size in steps(k, self.axes.size(self.axes.reduced), self.stride, unroll=True):
            yield self.axes.locate(start + offset, self.axes.reduced), unproven([size - 1 - offset])

    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        (partial,) = partials
        total = across_threads(
            k, fn, across_lanes(k, fn, partial) if self.lengthwise else partial, self.team, self.share
        )
        return [across_groups(k, fn, total, self.share)]


def resident_schedules(group: Group, context: Context) -> Iterator[Resident]:
    hardware, axes = context.hardware, Axes.of(group, context)
    length, lengthwise = axes.size(axes.reduced), axes.innermost in axes.reduced
    if not (hardware.shares_memory and isinstance(length, int) and length >= (2048 if lengthwise else 32)):
        return
    if not any(x.shape == group.domain for x in group.stored) or any(
        arithmetic(x.dtype).itemsize != 4 for x in group.anchors
    ):
        return
    widest = min(8, hardware.lanes(context.stored_type(group.stored[-1])))
    width = next(n for n in (8, 4, 2, 1) if n <= widest and common_factor(axes.domain[axes.innermost or 0]) % n == 0)
    shares = (1,) if lengthwise else (2, 4, 8, 16, 32)
    for lanes, share, threads, cluster in cartesian(
        {width, max(1, width // 2)}, shares, (128, 256, 512, 1024), (1, 2, 4, 8)
    ):
        schedule = Resident(context, group, lanes, share, threads // share, cluster)
        legal = threads <= hardware.group_size and cluster <= min(hardware.cluster_groups, schedule.team)
        if legal and 16 <= schedule.values <= min(MOST_VALUES, 65536 // threads - 24):
            yield schedule
