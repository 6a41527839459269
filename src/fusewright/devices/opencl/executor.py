"""Running on OpenCL: arguments are bound once, and native code enqueues the whole model."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from statistics import median
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from fusewright.devices.base import Argument, DeviceArray, Executor, Job, Program, Role
from fusewright.devices.memory import as_bytes
from fusewright.devices.opencl.device import OpenCLDevice, reporting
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


class OpenCLExecutor(Executor):
    """Runs share the workspace, so each is ordered after the one before, on whichever queue that was."""

    def __init__(self, device: OpenCLDevice) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.buffers: dict[object, Any] = {}
        self.last_queue: Any = None
        self.fault: str | None = None  # of the runs that nobody has checked yet
        self.faults = device.allocate(4)
        cl.enqueue_copy(device.queue, self.faults, np.zeros(1, np.int32))

    def buffer(self, purpose: object, size: int) -> Any:
        if purpose not in self.buffers or self.buffers[purpose].size < size:
            self.buffers[purpose] = self.device.allocate(size)
        return self.buffers[purpose]

    def prepare(self, job: Job) -> Program:
        with reporting("prepare a run"):
            return _Program(self, job)

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        program = _Program(self, job)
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


class _Program:
    def __init__(self, executor: OpenCLExecutor, job: Job) -> None:
        self.executor, self.job = executor, job
        self.kernels = [cl.Kernel(*launch.function) for launch in job.launches]
        self.uses: dict[tuple[Role, int], list[tuple[Any, int, int, int]]] = {}
        for kernel, launch in zip(self.kernels, job.launches):
            for position, (role, where, size) in enumerate(launch.buffers):
                if role in (Role.WEIGHT, Role.FAULTS):
                    kernel.set_arg(position, executor.faults if role is Role.FAULTS else where)
                else:
                    slot = role, 0 if role is Role.WORKSPACE else where
                    self.uses.setdefault(slot, []).append((kernel, position, where, size))
            for position, size in enumerate(launch.sizes, len(launch.buffers)):
                kernel.set_arg(position, np.int64(size))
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
        pieces: dict[tuple[int, int], Any] = {}
        for kernel, position, offset, size in self.uses.get(slot, ()):
            if role is Role.WORKSPACE and size and (offset, size) not in pieces:
                pieces[offset, size] = buffer.get_sub_region(start + offset, size)
            kernel.set_arg(position, pieces.get((offset, size), buffer))
        self.bound[slot] = buffer, start, list(pieces.values())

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
            if workspace is None:
                self.bind(Role.WORKSPACE, 0, executor.buffer(Role.WORKSPACE, job.workspace_bytes))
            else:
                self.bind(Role.WORKSPACE, 0, workspace.memory, workspace.span[1])
            uploads = [self.feed(queue, number, x, wait=stays) for number, x in enumerate(inputs)]
            outputs = [self.place(queue, number, own, stays) for number, own in enumerate(out)]
            if status := _native()[0](queue.int_ptr, self.table_address):
                raise DeviceError(f"OpenCL failed to launch a kernel: {cl.status_code.to_string(status, '%d')}")
            for number, output in enumerate(outputs):
                if isinstance(output, np.ndarray) and output.size:
                    source = self.bound[Role.OUTPUT, number][0]
                    uploads.append(cl.enqueue_copy(queue, as_bytes(output), source, is_blocking=False))
            if not stays or any(isinstance(output, np.ndarray) for output in outputs):
                executor.finish()
            else:
                done = cl.enqueue_marker(queue)
                queue.flush()
                for output in outputs:
                    output.add_event(done)
        return outputs

    def feed(self, queue: Any, number: int, x: Argument, wait: bool) -> Any:
        if isinstance(x, DeviceArray):
            return self.bind(Role.INPUT, number, x.memory)
        buffer = self.executor.buffer((Role.INPUT, number), x.nbytes)
        self.bind(Role.INPUT, number, buffer)
        return cl.enqueue_copy(queue, buffer, as_bytes(x), is_blocking=wait) if x.size else None

    def place(self, queue: Any, number: int, own: Argument | None, stays: bool) -> Any:
        spec = self.job.outputs[number]
        if isinstance(own, DeviceArray) or (own is None and stays):
            array = pyopencl.array.empty(queue, *spec) if own is None else own.original
            self.bind(Role.OUTPUT, number, array.base_data)
            return array
        self.bind(Role.OUTPUT, number, self.executor.buffer((Role.OUTPUT, number), spec.nbytes))
        return np.empty(*spec) if own is None else own
