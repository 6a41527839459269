"""Non-maximum suppression. Candidates come in order, and each is compared with all boxes kept so far at once: by the
lanes of a vector on a CPU, and by the threads of a workgroup on a GPU. A thread reads only the slots that it wrote."""

from collections.abc import Iterator, Sequence

from fusewright.dtypes import BOOL, F32, I32
from fusewright.functions import Fn
from fusewright.index import Index, Mask, Point, Shape, ceil_div, minimum, predicate, volume_hint
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_threads
from fusewright.kernel.ir import Reg, Variable, select
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.serial import Serial


class Suppression(Serial):
    """A task is one class of one image."""

    @property
    def grid(self) -> Shape:
        return self.region.domain[:2]

    @property
    def elements(self) -> int:
        return volume_hint(self.anchor.operands[0].shape)

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        (order, boxes, overlap), most = self.anchor.operands, self.region.domain[3]
        (result,), kept = access.destinations(self.anchor), Variable(k.const(0, k.index_type))
        for slot, mask in self.slots(k, most):
            memory.store(k, result.buffer, result.address((*task, 0, slot)), k.const(-1, I32), mask)
        for i in k.repeat(order.shape[2]):
            number, count = access.load(order, (*task, i)), kept.value
            k.break_if((number < 0) | (count == k.index(most, count.dtype)))
            free, place = k.symbol(count, most), k.symbol(number.cast(k.index_type), 2**31 - 1)
            place = minimum(place, order.shape[2] - 1)  # The tuner makes its inputs up.
            box = [access.load(boxes, (task[0], place, side)) for side in range(4)]
            suppressed = Variable(k.const(False, BOOL))
            for slot, mask in self.slots(k, free):
                edges = [memory.load(k, result.buffer, result.address((*task, 1 + j, slot)), mask) for j in range(4)]
                ratio = _intersection_over_union(box, [edge.bitcast(F32) for edge in edges])
                with k.when_any((ratio > access.load(overlap, ())) & k.holds(mask)):
                    suppressed.value = k.const(True, BOOL)
                k.break_if(suppressed.value)
            with k.when_any(~across_threads(k, Fn.MAX, suppressed.value, self.threads)):
                kept.value = count + 1
                ours = predicate(k.thread <= free % self.threads, k.thread >= free % self.threads)
                for row, word in enumerate([number, *(edge.bitcast(I32) for edge in box)]):
                    memory.store(k, result.buffer, result.address((*task, row, free)), word, ours)

    def slots(self, k: Builder, count: Index) -> Iterator[tuple[Index, Mask]]:
        """Loop over this thread's share of the first so many slots."""
        for step in k.repeat(ceil_div(count, self.threads * self.lanes)):
            slot = (step * self.threads + k.thread) * self.lanes + lane(self.lanes)
            yield slot, predicate(slot < count)


def _intersection_over_union(a: Sequence[Reg], b: Sequence[Reg]) -> Reg:
    """An edge that is NaN comes through in its box's area."""

    def common(low: int) -> Reg:
        start, high = select(b[low] < a[low], a[low], b[low]), low + 2
        length = select(a[high] < b[high], a[high], b[high]) - start
        return select(length > 0, length, 0)

    a_area, b_area = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b))
    intersection = common(0) * common(1)
    return intersection / (a_area + b_area - intersection)
