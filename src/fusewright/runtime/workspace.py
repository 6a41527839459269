"""Packing intermediate tensors into one workspace, where those that are never alive together share their bytes."""

from collections.abc import Sequence

from fusewright.devices.base import Role
from fusewright.runtime.plan import Sizes, Step, Tensor

ALIGNMENT = 512  # the most that an OpenCL device asks of a sub-buffer


def rooms_for(tensors: Sequence[Tensor], sizes: Sizes) -> list[int]:
    """The bytes to set aside for each. Sizes are rounded up by at most a quarter, so that close ones share a layout."""
    steps = {name: 1 << size.bit_length() - 3 if size > 16 else 1 for name, size in sizes.items()}
    rounded = {name: -(-size // steps[name]) * steps[name] for name, size in sizes.items()}
    return [max(tensor.spec(sizes).nbytes, tensor.spec(rounded).nbytes) for tensor in tensors]


def pack(steps: Sequence[Step], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each tensor's offset, and the total. A tensor takes the first gap that it fits in when it is written, so the
    same few addresses come round again and stay in the caches."""
    uses = [[number for role, number in step.buffers if role is Role.WORKSPACE] for step in steps]
    last_use = {number: time for time, numbers in enumerate(uses) for number in numbers}
    offsets, total = [0] * len(sizes), 0
    alive: dict[int, tuple[int, int]] = {}
    for time, numbers in enumerate(uses):
        for number in (number for number in numbers if number not in alive):
            size, start = -(-sizes[number] // ALIGNMENT) * ALIGNMENT, 0
            for first, end in sorted(alive.values()):
                if start + size <= first:
                    break
                start = max(start, end)
            offsets[number], alive[number], total = start, (start, start + size), max(total, start + size)
        for number in numbers:
            if last_use[number] == time:
                alive.pop(number, None)
    return offsets, total
