"""Running on OpenCL: arguments are bound once, and native code enqueues the whole model."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from fusewright.devices.base import Argument, DeviceArray, Executor, Job, Program, Role
from fusewright.devices.opencl.device import OpenCLDevice
from fusewright.devices.opencl.driver import cl, reporting
from fusewright.devices.opencl.memory import Borrowing, Copying, Mapping, arenas, image_of
from fusewright.dtypes import Array
from fusewright.errors import DeviceError, InputError
from fusewright.targets.native import Library, Processor


@cache
def _native() -> tuple[Callable[[int, int], int], Library]:
    """(queue, table of launches) -> status. The OpenCL library is the one that pyopencl has loaded."""
    source = files(__package__).joinpath("enqueue.ll").read_text()
    library = Library(Processor.host().compile(source), "enqueue_all")
    enqueue_all = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(library.address("enqueue_all"))
    process = ctypes.CDLL(None)  # a preloaded implementation, such as Oclgrind, comes first for pyopencl too
    opencl = process if hasattr(process, "clEnqueueNDRangeKernel") else ctypes.CDLL(cl._cl.__file__)
    return lambda queue, table: enqueue_all(opencl.clEnqueueNDRangeKernel, queue, table), library


def _is_borrowed(buffer: Any) -> bool:
    """Whether holding on to a buffer would keep a caller's host array alive."""
    return getattr(buffer, "hostbuf", None) is not None


class OpenCLExecutor(Executor):
    """Runs share the workspace, so each is ordered after the one before, on whichever queue that was."""

    def __init__(self, device: OpenCLDevice) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.copying, traits = Copying(device), device.traits
        sharing = Borrowing if traits.core_vector_bytes else Mapping
        self.sharing = sharing(device) if traits.unified_memory else self.copying
        self.weight_images: dict[Any, Any] = {}
        self.last_queue: Any = None
        self.fault: str | None = None  # of the runs that nobody has checked yet
        self.faults = device.allocate(4)
        cl.enqueue_copy(device.queue, self.faults, np.zeros(1, np.int32))

    def weight_image(self, buffer: Any, dtype: str, width: int) -> Any:
        if buffer not in self.weight_images:
            self.weight_images[buffer] = image_of(self.device, buffer, dtype, width)
        return self.weight_images[buffer]

    def prepare(self, job: Job) -> Program:
        with reporting("prepare a run"):
            return _Program(self, job, self.sharing)

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        program = _Program(self, job, self.copying)  # whose buffers outlast the run
        program(inputs, None, None, None)
        queue = cl.CommandQueue(self.device.context, self.device.device, cl.command_queue_properties.PROFILING_ENABLE)
        rounds = []
        for _ in range(7):
            events = [
                cl.enqueue_nd_range_kernel(queue, kernel, (launch.groups * launch.threads,), (launch.threads,))
                for kernel, launch in zip(program.kernels, job.launches)
            ]
            queue.finish()
            rounds.append([(event.profile.end - event.profile.start) * 1e-9 for event in events])
        return [median(samples) for samples in zip(*rounds)]

    def synchronize(self) -> None:
        with self.lock, reporting("finish a run"):
            self.finish()

    def finish(self) -> None:
        message, self.fault = self.fault, None
        if message:
            word = np.zeros(1, np.int32)
            cl.enqueue_copy(self.last_queue, word, self.faults)
            if word[0]:
                cl.enqueue_copy(self.last_queue, self.faults, np.zeros(1, np.int32))
                raise InputError(message)
        elif self.last_queue:
            self.last_queue.finish()


class _Use(NamedTuple):
    """An argument that is bound when a run says which memory it means."""

    kernel: Any
    position: int
    piece: tuple[int, int] | None  # offset and size within an arena of the workspace
    image: tuple[str, int] | None


class _Program:
    def __init__(self, executor: OpenCLExecutor, job: Job, sharing: Copying) -> None:
        self.executor, self.job, self.sharing, traits = executor, job, sharing, executor.device.traits
        # A kernel object holds its arguments, so each launch needs its own.
        self.kernels = [cl.Kernel(launch.function.program, launch.function.function_name) for launch in job.launches]
        pieces = {(x.where, x.size) for launch in job.launches for x in launch.buffers if x.role is Role.WORKSPACE}
        self.arenas = arenas(pieces, traits.max_allocation)
        self.uses: dict[tuple[Role, int], list[_Use]] = {}
        for kernel, launch in zip(self.kernels, job.launches):
            images = {position: (dtype, width) for position, dtype, width in launch.images}
            for position, (role, where, size) in enumerate(launch.buffers):
                image = images.get(position)
                if role is Role.FAULTS or (role is Role.WORKSPACE and not size):
                    kernel.set_arg(position, executor.faults)  # for an empty tensor, any buffer will do
                elif role is Role.WEIGHT:
                    kernel.set_arg(position, executor.weight_image(where, *image) if image else where)
                elif role is Role.WORKSPACE:
                    number = next(n for n, a in enumerate(self.arenas) if a.start <= where <= a.stop - size)
                    piece = where - self.arenas[number].start, size
                    self.uses.setdefault((role, number), []).append(_Use(kernel, position, piece, image))
                else:
                    self.uses.setdefault((role, where), []).append(_Use(kernel, position, None, image))
            for position, size in enumerate(launch.sizes, len(launch.buffers)):
                kernel.set_arg(position, np.int64(size))
        spilling = [(k, launch) for k, launch in zip(self.kernels, job.launches) if traits.spills(launch.fast_bytes)]
        self.spilled = executor.copying.buffer(
            "spilled", max((x.groups * x.fast_bytes for _, x in spilling), default=0)
        )
        for kernel, launch in spilling:
            kernel.set_arg(len(launch.buffers) + len(launch.sizes), self.spilled)
        rows = [
            (k.int_ptr, launch.groups * launch.threads, launch.threads) for k, launch in zip(self.kernels, job.launches)
        ]
        self.table = np.array([*rows, (0, 0, 0)], np.uint64)
        self.table_address = self.table.ctypes.data
        self.bound: dict[tuple[Role, int], tuple[Any, int, list[Any]]] = {}

    def bind(self, role: Role, number: int, buffer: Any, start: int = 0) -> None:
        slot = role, number
        if slot in self.bound and self.bound[slot][0] is buffer and self.bound[slot][1] == start:
            return
        pieces: dict[tuple[int, int] | None, Any] = {None: buffer}
        views = []
        for kernel, position, piece, image in self.uses.get(slot, ()):
            if piece and piece not in pieces:
                pieces[piece] = buffer.get_sub_region(start + piece[0], piece[1])
            views.append(image_of(self.executor.device, pieces[piece], *image) if image else pieces[piece])
            kernel.set_arg(position, views[-1])
        self.bound[slot] = buffer, start, [*views, *pieces.values()]

    def __call__(
        self,
        inputs: Sequence[Argument],
        out: Sequence[Argument | None] | None,
        workspace: DeviceArray | None,
        stream: Any,
    ) -> list[Any]:
        executor, job = self.executor, self.job
        out = out or [None] * len(job.outputs)
        given = [x.original for x in (*inputs, *out, workspace) if isinstance(x, DeviceArray)]
        queue = stream or next((array.queue for array in given if array.queue), executor.device.queue)
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise InputError("the queue executes out of order; pass an in-order queue as stream")
        stays = any(isinstance(x, DeviceArray) for x in inputs)
        with executor.lock, reporting("run the model"):
            earlier = [event for array in given for event in array.events]
            if executor.last_queue not in (None, queue):
                earlier.append(cl.enqueue_marker(executor.last_queue))
                executor.last_queue.flush()
            if earlier:
                cl.enqueue_barrier(queue, earlier)
            executor.last_queue, executor.fault = queue, job.fault or executor.fault
            for number, arena in enumerate(self.arenas):
                if workspace is None:
                    self.bind(Role.WORKSPACE, number, executor.copying.buffer((Role.WORKSPACE, number), len(arena)))
                else:
                    self.bind(Role.WORKSPACE, number, workspace.memory, workspace.span[1] + arena.start)
            transfers = [self.feed(queue, number, x, stays) for number, x in enumerate(inputs)]
            outputs = [self.place(queue, number, own, stays) for number, own in enumerate(out)]
            if status := _native()[0](queue.int_ptr, self.table_address):
                raise DeviceError(f"OpenCL failed to launch a kernel: {cl.status_code.to_string(status, '%d')}")
            for number, output in enumerate(outputs):
                if isinstance(output, np.ndarray) and output.size:
                    transfers.append(self.way(output).fetch(queue, self.bound[Role.OUTPUT, number][0], output))
            if not stays or any(isinstance(output, np.ndarray) for output in outputs):
                executor.finish()
            else:
                done = cl.enqueue_marker(queue)
                queue.flush()
                for output in outputs:
                    output.add_event(done)
            self.bound = {slot: bound for slot, bound in self.bound.items() if not _is_borrowed(bound[0])}
        return outputs

    def way(self, array: Array) -> Copying:
        return self.sharing if self.sharing.suits(array) else self.executor.copying

    def feed(self, queue: Any, number: int, x: Argument, stays: bool) -> Any:
        if isinstance(x, DeviceArray):
            return self.bind(Role.INPUT, number, x.memory)
        way = self.executor.copying if stays else self.way(x)  # the caller may change x as soon as the call returns
        buffer = way.buffer_for((Role.INPUT, number), x, cl.mem_flags.READ_ONLY)
        self.bind(Role.INPUT, number, buffer)
        transfer = way.send(queue, buffer, x) if x.size else None
        return transfer.wait() if stays and transfer else transfer

    def place(self, queue: Any, number: int, own: Argument | None, stays: bool) -> Any:
        spec = self.job.outputs[number]
        if isinstance(own, DeviceArray) or (own is None and stays):
            array = cl.array.empty(queue, *spec) if own is None else own.original
            self.bind(Role.OUTPUT, number, array.base_data)
            return array
        array = np.empty(*spec) if own is None else own
        self.bind(
            Role.OUTPUT, number, self.way(array).buffer_for((Role.OUTPUT, number), array, cl.mem_flags.READ_WRITE)
        )
        return array
