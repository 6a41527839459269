"""Workspaces in pieces, images over buffers, and the ways that host arrays reach kernels."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fusewright.devices.memory import as_bytes
from fusewright.devices.opencl.context import DeviceContext
from fusewright.devices.opencl.driver import cl
from fusewright.dtypes import F16, U8, Array, as_dtype
from fusewright.kernel.memory import BUFFER_ALIGNMENT
from fusewright.kernel.ops import PIXEL

LEAST_SHARED_BYTES = 64 * 1024  # Less is copied sooner than the driver can map it.
MOST_PINNED_BYTES = 8 * 2**20  # For more, the driver's own staging overlaps its two copies.


def sharers(pieces: Iterable[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Return a workspace's pieces (offset, size) in groups that can each take turns in one buffer, the largest first.

    The pieces of a group have a byte in common, so no two are in use at once. Whole buffers stay below a device's
    limit on one allocation, and launch faster than overlapping sub-buffers: NVIDIA's driver takes up to 30 us on those.
    """
    groups: list[list[tuple[int, int]]] = []
    for offset, size in sorted(pieces, key=lambda piece: (-piece[1], piece[0])):
        group = next((g for g in groups if all(offset < at + n and at < offset + size for at, n in g)), None)
        if group is None:
            groups.append(group := [])
        group.append((offset, size))
    return groups


def image_of(device: DeviceContext, buffer: Any, dtype: str, width: int) -> Any:
    """Return a buffer's floats as rows of `width` pixels or, if that is 0, as one line of them."""
    element = as_dtype(dtype)
    channel = cl.channel_type.HALF_FLOAT if element == F16 else cl.channel_type.FLOAT
    made_as = device.context, cl.mem_flags.READ_ONLY, cl.ImageFormat(cl.channel_order.RGBA, channel)
    pixel_bytes, alignment = PIXEL * element.itemsize, device.actual.pitch_alignment
    pixels, description = buffer.size // pixel_bytes, cl.ImageDescriptor()
    if not width:
        description.image_type = cl.mem_object_type.IMAGE1D_BUFFER
        description.shape = (min(pixels, device.actual.image_buffer_pixels),)
    elif alignment and width % alignment == 0:
        description.image_type = cl.mem_object_type.IMAGE2D
        description.shape, description.pitches = (width, pixels // width), (width * pixel_bytes,)
    else:  # Only weights come in rows, so one copy serves every run.
        image = cl.create_image(*made_as, (width, pixels // width))
        cl.enqueue_copy(device.queue, image, buffer, offset=0, origin=(0, 0), region=image.shape).wait()
        return image
    description.buffer = buffer
    return cl.Image(*made_as, desc=description)


class Store:
    """The memory that all runs of one model take turns in."""

    def __init__(self, device: DeviceContext) -> None:
        self.device = device
        self.buffers: dict[object, Any] = {}
        self.images: dict[Any, Any] = {}
        self.faults = device.allocate(4, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, np.zeros(1, np.int32))

    def buffer(self, purpose: object, size: int, flags: int = cl.mem_flags.READ_WRITE) -> Any:
        """It grows by half at least, since programs for smaller sizes hold on to the buffer that they last ran in."""
        old = self.buffers.get((purpose, flags))
        if old is None or old.size < size:
            roomy = 0 if old is None else min(old.size * 3 // 2, self.device.traits.max_allocation)
            self.buffers[purpose, flags] = self.device.allocate(max(size, roomy), flags)
        return self.buffers[purpose, flags]

    def weight_image(self, buffer: Any, dtype: str, width: int) -> Any:
        if buffer not in self.images:
            self.images[buffer] = image_of(self.device, buffer, dtype, width)
        return self.images[buffer]


class Copying:
    """Host arrays are copied to and from buffers that serve run after run."""

    flags = cl.mem_flags.READ_WRITE

    def __init__(self, store: Store) -> None:
        self.store = store

    def buffer_for(self, purpose: object, array: Array, access: int) -> Any:
        return self.store.buffer(purpose, array.nbytes, self.flags)

    def send(self, queue: Any, buffer: Any, array: Array) -> Any:
        """Return an object to hold until the queue has finished; letting it go may wait."""
        return cl.enqueue_copy(queue, buffer, as_bytes(array), is_blocking=False)

    def fetch(self, queue: Any, buffer: Any, array: Array) -> None:
        cl.enqueue_copy(queue, as_bytes(array), buffer)  # On NVIDIA, blocking here is 15 us faster than waiting later.

    def suits(self, array: Array) -> bool:
        return array.nbytes >= LEAST_SHARED_BYTES


def pinned(store: Store, queue: Any, size: int) -> Array:
    memory, access = store.device.allocate(size, Mapping.flags), cl.map_flags.READ | cl.map_flags.WRITE
    array: Array = cl.enqueue_map_buffer(queue, memory, access, 0, size, U8)[0]
    return array


class Staging(Copying):
    """For a GPU with memory of its own, copies pass through pinned memory, which it reads and writes by itself."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.pinned: dict[Any, Array] = {}  # Each buffer has its own.

    def buffer_for(self, purpose: object, array: Array, access: int) -> Any:
        # It must not be one that has grown beyond the limit.
        return super().buffer_for(("staged", purpose), array, access)

    def stage(self, queue: Any, buffer: Any, size: int) -> Array:
        if buffer not in self.pinned:
            self.pinned[buffer] = pinned(self.store, queue, buffer.size)
        return self.pinned[buffer][:size]

    def send(self, queue: Any, buffer: Any, array: Array) -> Any:
        np.copyto(stage := self.stage(queue, buffer, array.nbytes), as_bytes(array))
        return super().send(queue, buffer, stage)

    def fetch(self, queue: Any, buffer: Any, array: Array) -> None:
        super().fetch(queue, buffer, stage := self.stage(queue, buffer, array.nbytes))
        np.copyto(as_bytes(array), stage)

    def suits(self, array: Array) -> bool:
        return super().suits(array) and array.nbytes <= MOST_PINNED_BYTES


class Mapping(Copying):
    """Where a GPU shares the host's memory, the host writes and reads the buffers in place."""

    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR

    def send(self, queue: Any, buffer: Any, array: Array) -> None:
        view, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.WRITE_INVALIDATE_REGION, 0, array.nbytes, U8)
        np.copyto(view, as_bytes(array))
        view.base.release(queue)

    def fetch(self, queue: Any, buffer: Any, array: Array) -> None:
        view, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, array.nbytes, U8)
        np.copyto(as_bytes(array), view)  # This costs nothing if they are the same memory.
        view.base.release(queue)


class Borrowing(Mapping):
    """Where the device is the host's own processor, kernels work on the caller's arrays."""

    def buffer_for(self, purpose: object, array: Array, access: int) -> Any:
        return cl.Buffer(self.store.device.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=as_bytes(array))

    def send(self, queue: Any, buffer: Any, array: Array) -> None:
        """It is there already."""

    def suits(self, array: Array) -> bool:
        return super().suits(array) and array.ctypes.data % BUFFER_ALIGNMENT == 0
