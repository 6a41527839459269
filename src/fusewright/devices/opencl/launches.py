"""A job's kernels with their arguments bound once, and the native loop that enqueues them all."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from fusewright.codegen.native import Library
from fusewright.devices.base import Job, Operand, Role, launch_order
from fusewright.devices.drivers import load_driver
from fusewright.devices.opencl.driver import cl, entry_point
from fusewright.devices.opencl.memory import Store, image_of, sharers
from fusewright.errors import DeviceError

Slot = tuple[Role, int]  # A slot is an input, an output or a group of the workspace's pieces.


@cache
def _native() -> tuple[Callable[[int, int], int], Library]:
    """The function maps a table of launches and a queue to a status. Its code lasts as long as its library."""
    source = files(__package__).joinpath("enqueue.ll").read_text()
    library = load_driver(source, "enqueue_all")
    enqueue_all = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(library.address("enqueue_all"))
    return partial(enqueue_all, entry_point("clEnqueueNDRangeKernel")), library


class _Use(NamedTuple):
    """An argument that is set when a run says which memory its slot means."""

    kernel: Any
    position: int
    piece: tuple[int, int] | None  # These are its offset and size within the workspace.
    image: tuple[str, int] | None


class _Bound(NamedTuple):
    buffer: Any
    start: int | None
    views: list[Any]  # These sub-buffers and images were made of it.


class Launches:
    def __init__(self, job: Job, store: Store) -> None:
        self.device, self.store = store.device, store
        # A kernel object holds its arguments, so each launch needs its own.
        self.kernels = [cl.Kernel(program, x.function_name) for program, x in (own.function for own in job.launches)]
        self.job: Job | None = None
        self.repeats = any(launch.loops for launch in job.launches)
        self.resize(job)
        self.uses: dict[Slot, list[_Use]] = {}
        self.bound: dict[Slot, _Bound] = {}
        self.held: list[Any] = []  # A kernel does not keep its arguments alive.

        # Not every driver lays an image over a sub-buffer, so a tensor that is read as one has a buffer to itself.
        pieces = {x for launch in job.launches for x in launch.buffers if x.role is Role.WORKSPACE}
        imaged = pieces & {launch.buffers[position] for launch in job.launches for position, *_ in launch.images}
        self.apart = {x: store.buffer(("image", number), x.size) for number, x in enumerate(sorted(imaged))}
        groups = sharers((x.where, x.size) for x in pieces - imaged if x.size)
        self.scratch = {(Role.WORKSPACE, number): group[0][1] for number, group in enumerate(groups)}
        self.slots = {piece: slot for slot, group in zip(self.scratch, groups) for piece in group}

        # A kernel whose shared memory lies in a buffer also takes that buffer and each workgroup's share of it.
        spills = [
            max(1, x.workgroups * x.shared_bytes) * (kernel.num_args > len(x.buffers) + len(x.sizes))
            for kernel, x in zip(self.kernels, job.launches)
        ]
        self.resizable = not any(spills)  # The buffer for spills grows with the number of workgroups.
        for kernel, launch, spill in zip(self.kernels, job.launches, spills):
            images = {position: (dtype, width) for position, dtype, width in launch.images}
            for position, operand in enumerate(launch.buffers):
                self._connect(kernel, position, operand, images.get(position))
            if spill:
                self._set(kernel, kernel.num_args - 2, store.buffer("spilled", max(spills)))
                kernel.set_arg(kernel.num_args - 1, np.int64(launch.shared_bytes))

    def resize(self, job: Job) -> None:
        """Take the sizes of a job that resembles the first."""
        before, self.job = self.job, None  # It has no job until the arguments are all set.
        # The kernels still have the last run's buffers, if those were all the caller's.
        self.memory: list[Any] | None = None
        for number, (kernel, launch) in enumerate(zip(self.kernels, job.launches)):
            if not before or launch.sizes != before.launches[number].sizes:
                for position, size in enumerate(launch.sizes, len(launch.buffers)):
                    kernel.set_arg(position, np.int64(size))
        self.sizes = [(launch.workgroups * launch.threads, launch.threads) for launch in job.launches]
        rows = [(kernel.int_ptr, *own) for kernel, own in zip(self.kernels, self.sizes)]
        self.table = np.array([*rows[:-1], (0, 0, 0)], np.uint64)
        self.all_but_last = partial(_native()[0], self.table.ctypes.data) if len(rows) > 1 else None
        self.last = (self.kernels[-1], *zip(self.sizes[-1])) if rows else None
        self.job = job

    def _connect(self, kernel: Any, position: int, operand: Operand, image: tuple[str, int] | None) -> None:
        role, where, size = operand
        if role is Role.WEIGHT:
            self._set(kernel, position, self.store.weight_image(where, *image) if image else where)
        elif role is Role.FAULTS or (role is Role.WORKSPACE and not size):
            self._set(kernel, position, self.store.faults)  # For an empty tensor, any buffer will do.
        elif operand in self.apart:
            buffer = self.apart[operand]
            self._set(kernel, position, image_of(self.device, buffer, *image) if image else buffer)
        elif role is Role.WORKSPACE:
            self.uses.setdefault(self.slots[where, size], []).append(_Use(kernel, position, (where, size), None))
        else:
            self.uses.setdefault((role, where), []).append(_Use(kernel, position, None, image))

    def _set(self, kernel: Any, position: int, memory: Any) -> None:
        kernel.set_arg(position, memory)
        self.held.append(memory)

    def bind(self, slot: Slot, buffer: Any, start: int | None = None) -> None:
        """With `start`, the buffer holds a caller's workspace from that byte on."""
        if (bound := self.bound.get(slot)) and bound.buffer is buffer and bound.start == start:
            return
        views: dict[object, Any] = {(None, None): buffer}
        for kernel, position, piece, image in self.uses.get(slot, ()):
            if piece and (piece, image) not in views:
                views[piece, image] = buffer if start is None else buffer.get_sub_region(start + piece[0], piece[1])
            elif image and (piece, image) not in views:
                views[piece, image] = image_of(self.device, buffer, *image)
            kernel.set_arg(position, views[piece, image])
        self.bound[slot] = _Bound(buffer, start, list(views.values()))

    def release_host_arrays(self) -> None:
        self.bound = {slot: own for slot, own in self.bound.items() if getattr(own.buffer, "hostbuf", None) is None}

    def enqueue(self, queue: Any) -> Any:
        """Return the last kernel's event, which costs the driver less than a marker after it."""
        if self.repeats and self.job:
            for number, iterations in launch_order(self.job.launches):
                for position, iteration in iterations:
                    self.kernels[number].set_arg(position, np.int64(iteration))
                event = cl.enqueue_nd_range_kernel(queue, self.kernels[number], *zip(self.sizes[number]))
            return event
        if self.all_but_last and (status := self.all_but_last(queue.int_ptr)):
            raise DeviceError(f"OpenCL failed to launch a kernel: {cl.status_code.to_string(status, '%d')}")
        return cl.enqueue_nd_range_kernel(queue, *self.last) if self.last else cl.enqueue_marker(queue)
