"""Sorting on a CPU. A task is one row, which it sorts in shared memory."""

from fusewright.dtypes import I32, U32, limits
from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.graph import primitives as p
from fusewright.index import Index, Mask, Point, Shape, ceil_div, maximum, minimum, predicate, size_hint, volume_hint
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lane, room_for
from fusewright.kernel.collective import across_lanes
from fusewright.kernel.extremes import extreme
from fusewright.kernel.ir import Reg, Variable, select
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.schedule import in_vectors, steps
from fusewright.schedules.cpu.compaction import picked
from fusewright.schedules.cpu.serial import CpuSerial

DIGIT_BITS = 8
SAMPLED = 8  # One part in this many of a long row is read ahead, to bound the keys that can be among the least.


class Sort(CpuSerial):
    @property
    def grid(self) -> Shape:
        return self.region.domain[:1]

    @property
    def lanes(self) -> int:
        return self.hardware.lanes(I32)

    @property
    def length(self) -> Index:
        return self.anchor.operands[0].shape[1]

    @property
    def count(self) -> Index:
        return self.anchor.shape[1]

    @property
    def elements(self) -> int:
        return (1 if self.sparse else 8) * volume_hint(self.anchor.operands[0].shape)

    @property
    def sparse(self) -> bool:
        return self.anchor.op == p.Sort(sparse=True)

    def finish(self, k: Builder, access: Access, row: Index, places: Buffer, count: Index, first: int = 0) -> None:
        for column, mask in in_vectors(k, count, self.lanes):
            found = memory.load(k, places, first + column, mask)
            access.store(access.results((row, column), {self.anchor: found}, mask))


class InsertionSort(Sort):
    """It holds the least keys so far in order. Few in a long row belong there, so most vectors are only compared."""

    def seconds(self) -> float:
        length, count = size_hint(self.length), max(1, size_hint(self.count))
        insertions = count * (0.3 + (length // count).bit_length() * 0.7)
        return (length / self.lanes + insertions * (20 + 1.5 * count / self.lanes)) * 1e-9

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        lanes, (least, greatest) = self.lanes, limits(I32)
        room = (ceil_div(room_for(self.count, self.hardware), lanes) + 1) * lanes  # One vector precedes the list.
        keys, places, arrivals = k.shared(I32, room), k.shared(I32, room), k.shared(I32, lanes)
        memory.store(k, keys, lane(lanes), k.const(least, I32))

        # Without a bound, keys that fall along the row would each be inserted. With one, the list starts out full of
        # keys just above it.
        taken: Index = 0
        if size_hint(self.length) >= SAMPLED * size_hint(self.count):
            bound = self.bound(k, access, task[0])
            for i in k.loop(ceil_div(self.count, lanes)):
                memory.store(k, keys, (i + 1) * lanes + lane(lanes), (bound + 1).splat(lanes))
            taken = k.symbol((bound < greatest).cast(k.index_type), 2) * self.count

        def belongs(key: Reg, position: Index) -> Reg:
            return (key < memory.load(k, keys, lanes + self.count - 1)) | k.holds(position + taken < self.count)

        for start, size in steps(k, self.length, lanes):
            point, mask = (*task, start + lane(lanes)), predicate(lane(lanes) < size)
            vector = access.load_or(greatest, self.anchor.operands[0], point, mask)
            with k.when_any(belongs(vector, start)):
                memory.store(k, arrivals, lane(lanes), vector)
                for number in k.loop(size):
                    with k.when_any(belongs(key := memory.load(k, arrivals, number), start + number)):
                        self.insert(k, keys, places, key, start + number, minimum(start + number + taken, self.count))
        self.finish(k, access, task[0], places, self.count, lanes)

    def bound(self, k: Builder, access: Access, row: Index) -> Reg:
        """Find a key that at least `count` others do not exceed: the greatest of the minima of so many sets of keys."""
        lanes, (least, greatest), vectors = self.lanes, limits(I32), ceil_div(self.count, self.lanes)
        bound, width = Variable(k.const(least, I32).splat(lanes)), vectors * lanes
        for vector in k.loop(vectors):
            minimum_so_far = Variable(k.const(greatest, I32).splat(lanes))
            for step in k.loop(ceil_div(self.length // maximum(width, 1), SAMPLED)):
                column = self.length - (step * SAMPLED + 1) * width + vector * lanes + lane(lanes)
                key = access.load(self.anchor.operands[0], (row, column))
                minimum_so_far.value = extreme(Fn.MIN, minimum_so_far.value, key.splat(lanes))
            bound.value = extreme(Fn.MAX, bound.value, minimum_so_far.value)
        return across_lanes(Fn.MAX, bound.value)

    def insert(self, k: Builder, keys: Buffer, places: Buffer, key: Reg, position: Index, filled: Index) -> None:
        """Greater keys move up by one, from the top down. The slots from `filled` on are still empty."""
        lanes, place, end = self.lanes, k.index(position).cast(I32), k.index(filled).cast(I32)
        top = minimum(filled, self.count - 1) // lanes
        for first in ((top - step) * lanes for step in k.repeat(top + 1)):
            address, slots = first + lanes + lane(lanes), k.index(first).cast(I32) + k.index(lane(lanes), I32)
            moves, moves_below = ((key < memory.load(k, keys, address - i)) | (end + (i - 1) < slots) for i in (0, 1))
            for buffer, new in ((keys, key), (places, place)):
                arriving = select(moves_below, memory.load(k, buffer, address - 1), new)
                memory.store(k, buffer, address, select(moves, arriving, memory.load(k, buffer, address)))
            k.break_if(~moves_below.slice(0))


class RadixSort(Sort):
    """It distributes the keys by one digit after another, lowest first, back and forth between two arrays."""

    def seconds(self) -> float:
        return (10 * size_hint(self.length) + (3 << DIGIT_BITS)) * 1e-9

    def emit_task(self, k: Builder, access: Access, task: Point) -> None:
        room = room_for(self.length, self.hardware) + self.lanes
        source, target = ([k.shared(I32, room) for _ in ("keys", "places")] for _ in range(2))
        length = self.load_keys(k, access, task[0], *source)
        ends = k.shared(I32, 2 << DIGIT_BITS)
        differing, any_falls, all_fall = self.survey(k, source[0], length)
        with k.when_any(all_fall):
            for i in k.loop(length // 2):
                first, last = (memory.load(k, source[1], at) for at in (i, length - 1 - i))
                memory.store(k, source[1], i, last)
                memory.store(k, source[1], length - 1 - i, first)
        # Two passes end in the array that they started from, so two at a time can be left out.
        for shift in (0, 2 * DIGIT_BITS):
            with k.when_any(any_falls & ~all_fall & (differing >> shift & (1 << 2 * DIGIT_BITS) - 1 != 0)):
                self.two_passes(k, source, target, ends, length, shift)
        memory.store(k, source[1], length, k.const(-1, I32))
        self.finish(k, access, task[0], source[1], minimum(length + 1, self.count) if self.sparse else self.count)

    def survey(self, k: Builder, keys: Buffer, length: Index) -> tuple[Reg, Reg, Reg]:
        """Find the bits in which keys differ, whether any key is less than the one before, and whether all are."""
        lanes, least = self.lanes, limits(I32)[0]
        differing, falls, others = (Variable(k.const(0, I32).splat(lanes)) for _ in range(3))
        for start, size in steps(k, maximum(length - 1, 0), lanes):
            this, following = (memory.load(k, keys, start + i + lane(lanes)) ^ least for i in (0, 1))
            real = k.holds(lane(lanes) < size)
            differing.value |= select(real, this ^ following, 0)
            falls.value |= (real & (following < this)).cast(I32)
            others.value |= (real & (this <= following)).cast(I32)
        bits, fall, other = (across_lanes(Fn.OR, x.value) for x in (differing, falls, others))
        return bits, fall != 0, other < 1

    def two_passes(
        self, k: Builder, source: list[Buffer], target: list[Buffer], ends: Buffer, length: Index, shift: int
    ) -> None:
        lanes, bins = self.lanes, 2**DIGIT_BITS

        def next_slot(key: Reg, number: int) -> Index:
            digit = key.bitcast(U32) >> shift + number * DIGIT_BITS & bins - 1
            address = number * bins + k.symbol(digit.cast(k.index_type), bins)
            memory.store(k, ends, address, (slot := memory.load(k, ends, address)) + 1)
            return k.symbol(slot.cast(k.index_type), self.length)

        for vector in k.loop(2 * bins // lanes):
            memory.store(k, ends, vector * lanes + lane(lanes), k.const(0, I32))
        for i in k.loop(length):
            key = memory.load(k, source[0], i)
            for number in range(2):
                next_slot(key, number)
        before = [Variable(k.const(0, I32)) for _ in range(2)]
        for digit in k.loop(bins):
            for number, total in enumerate(before):
                so_far, more = total.value, memory.load(k, ends, number * bins + digit)
                memory.store(k, ends, number * bins + digit, so_far)
                total.value = so_far + more
        for number, (old, new) in enumerate([(source, target), (target, source)]):
            for i in k.loop(length):
                pair = [memory.load(k, buffer, i) for buffer in old]
                slot = next_slot(pair[0], number)
                for buffer, element in zip(new, pair):
                    memory.store(k, buffer, slot, element)

    def load_keys(self, k: Builder, access: Access, row: Index, keys: Buffer, places: Buffer) -> Index:
        """Store the keys, in the order of unsigned numbers, and their places. Return how many there are."""
        operand, (least, greatest) = self.anchor.operands[0], limits(I32)

        def take(source: Index, target: Index, mask: Mask = ()) -> None:
            memory.store(k, keys, target, access.load(operand, (row, source), mask) ^ least)
            memory.store(k, places, target, k.index(source).cast(I32))

        if not self.sparse:
            for column, mask in in_vectors(k, self.length, self.lanes):
                take(column, column, mask)
            return self.length
        count = Variable(k.const(0, k.index_type))
        for pair in picked(k, self.length, lambda at, mask: access.load(operand, (row, at), mask) != greatest, count):
            take(*pair)
        return k.symbol(count.value, self.length + 1)


def sorts(region: Region, context: Context) -> list[Sort]:
    insertion = InsertionSort(context, region)
    fits = not isinstance(insertion.length, int) or context.hardware.sorts(insertion.length)
    return [*[insertion] * (not insertion.sparse), *[RadixSort(context, region)] * fits]
