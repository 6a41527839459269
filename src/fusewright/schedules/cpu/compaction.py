"""Keeping what a mask picks, on a CPU. The mask is read as words of bits, and only the set ones cost any more."""

from collections.abc import Callable, Iterator
from functools import cached_property

from fusewright.dtypes import U64
from fusewright.index import Index, Mask, Point, Shape, ceil_div, predicate, size_hint
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable
from fusewright.kernel.ops import Op
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.schedule import in_vectors, steps
from fusewright.schedules.cpu.serial import SERIAL_ELEMENTS, CpuSerial

FEW_ROWS = 8  # This many, such as one of coordinates for each axis, share one pass over the mask.
WIDE = 64  # If this many elements go with a place, moving them outweighs that each task reads all of the mask.


def picked(
    k: Builder, length: Index, test: Callable[[Index, Mask], Reg], count: Variable
) -> Iterator[tuple[Index, Index]]:
    """Loop over the positions that pass a test. Each comes with how many came before, which `count` keeps."""
    width = min(32, k.hardware.max_lanes)
    for start, size in steps(k, length, width):
        mask = predicate(lane(width) < size)
        flags = test(start + lane(width), mask).splat(width) & k.holds(mask)
        for bit in k.set_bits(k.emit(Op.BITMASK, [flags], U64)):
            before = count.value
            count.value = before + 1
            yield k.symbol(k.index(start + bit, k.index_type), length), k.symbol(before, length)


class Compaction(CpuSerial):
    @cached_property
    def rows(self) -> int:
        outer = self.region.domain[0]
        return outer if isinstance(outer, int) and outer <= FEW_ROWS else 1

    @property
    def grid(self) -> Shape:
        outer, length, inner = self.region.domain
        shared = size_hint(inner) >= WIDE and size_hint(length * inner) > 8 * SERIAL_ELEMENTS
        return outer // self.rows, self.hardware.cores if shared else 1

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        (flags, values), (_, length, inner) = self.anchor.operands, self.region.domain
        count, part = Variable(k.const(0, k.index_type)), ceil_div(length, self.grid[1])
        width = min(self.lanes * (4 if size_hint(inner) >= WIDE else 1), self.hardware.max_lanes)
        for source, target in picked(k, length, lambda at, mask: access.load(flags, (at,), mask), count):
            with k.when(source >= task[1] * part, source < (task[1] + 1) * part):
                for column, mask in in_vectors(k, inner, width):
                    for row in (task[0] * self.rows + i for i in range(self.rows)):
                        element = access.load(values, (row, source, column), mask)
                        access.store(access.results((row, target, column), {self.anchor: element}, mask))
