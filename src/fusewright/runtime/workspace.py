"""Packing intermediate tensors into one workspace, where those that are never alive together share their bytes."""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fusewright.devices.base import Role
from fusewright.runtime.plan import Step
from fusewright.runtime.signature import Sizes

ALIGNMENT = 512  # No OpenCL device asks more of a sub-buffer.
CACHED_BYTES = 8 << 20


Lives = dict[int, int]  # For each tensor, a bit for each moment at which it is alive.


def rounded_up(sizes: Sizes) -> Sizes:
    """Sizes grow by at most a quarter, so that close ones share a layout."""
    steps = {name: 1 << size.bit_length() - 3 if size > 16 else 1 for name, size in sizes.items()}
    return {name: -(-size // steps[name]) * steps[name] for name, size in sizes.items()}


def lives_in(steps: Sequence[Step]) -> Lives:
    lives, time = Lives(), 0
    for earlier, step in zip([None, *steps], steps):
        # A loop is one moment, since its next iteration needs again what the last one did.
        time += not (earlier and step.loops and earlier.loops and earlier.loops[0].number == step.loops[0].number)
        for number in (number for role, number in step.buffers if role is Role.WORKSPACE):
            lives[number] = _span(lives.get(number, 0) | 1 << time)
    return lives


def pack(lives: Lives, sizes: Sequence[int]) -> tuple[dict[int, int], int]:
    """Return each tensor's offset, and the total."""
    offsets, slots = {}, slots_for(lives, sizes)
    for slot in slots:
        for number in slot.tensors:
            offsets[number] = slot.start + (slot.size - sizes[number]) // (2 * ALIGNMENT) * ALIGNMENT
    return offsets, max((slot.start + slot.size for slot in slots), default=0)


def slots_for(lives: Lives, sizes: Sequence[int]) -> list["Slot"]:
    """Pieces of the workspace, each with the tensors that lie there.

    Tensors that fit the caches take turns in a few slots, each in the middle of its slot. Cores deal a tensor's rows
    out in order, so the lower half of a slot then always belongs to the same cores, whatever its tensor's size. Writing
    to a line that a distant core has had is several times slower.
    """
    slots: list[Slot] = []
    for number in sorted(lives, key=sizes.__getitem__, reverse=True):
        life = lives[number]
        for slot in slots:
            if not slot.busy & life and slot.size <= CACHED_BYTES:
                break
        else:
            slots.append(slot := Slot(-(-sizes[number] // ALIGNMENT) * ALIGNMENT))
        slot.busy |= life
        slot.tensors.append(number)
    return list(_placed(slots))


@dataclass
class Slot:
    size: int
    start: int = 0
    busy: int = 0  # Each step has a bit.
    tensors: list[int] = field(default_factory=list)


def _span(bits: int) -> int:
    """Return all bits from the lowest one that is set to the highest."""
    return (1 << bits.bit_length()) - (bits & -bits)


def _placed(slots: Sequence[Slot]) -> Iterator[Slot]:
    """Each takes the first gap that is free whenever it is busy."""
    earlier: list[Slot] = []
    for slot in slots:
        for other in (other for other in earlier if other.busy & slot.busy):
            if slot.start + slot.size <= other.start:
                break
            slot.start = max(slot.start, other.start + other.size)
        insort(earlier, slot, key=lambda slot: slot.start)
        yield slot
