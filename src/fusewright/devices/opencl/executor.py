"""Running on OpenCL: ordering runs, and moving their inputs and outputs."""

import threading
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from fusewright.devices.base import DeviceArray, Executor, Job, Program, Role
from fusewright.devices.opencl.device import OpenCLDevice
from fusewright.devices.opencl.driver import cl, reporting
from fusewright.devices.opencl.launches import Launches
from fusewright.devices.opencl.memory import Borrowing, Copying, Mapping, Store
from fusewright.dtypes import Array
from fusewright.errors import InputError

TIMED_ROUNDS = 7


class OpenCLExecutor(Executor):
    """Runs share the workspace, so each is ordered after the one before, on whichever queue that was."""

    def __init__(self, device: OpenCLDevice) -> None:
        self.device, self.store, self.lock = device, Store(device), threading.Lock()
        self.copying = Copying(self.store)
        sharing = Borrowing if device.traits.core_vector_bytes else Mapping
        self.sharing = sharing(self.store) if device.traits.unified_memory else self.copying
        self.last_queue: Any = None
        self.fault: str | None = None  # of the runs that nobody has checked yet

    def prepare(self, job: Job) -> Program:
        return _Program(self, job, self.sharing)

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        program = _Program(self, job, self.copying)  # whose buffers outlast the run
        program(inputs, None, None, None)
        rounds, profiling = [], cl.command_queue_properties.PROFILING_ENABLE
        with self.lock, reporting("time the kernels"):
            queue = cl.CommandQueue(self.device.context, self.device.device, profiling)
            for _ in range(TIMED_ROUNDS):
                events = [
                    cl.enqueue_nd_range_kernel(queue, kernel, (total,), (group,))
                    for kernel, (total, group) in zip(program.launches.kernels, program.launches.sizes)
                ]
                queue.finish()
                rounds.append([(event.profile.end - event.profile.start) * 1e-9 for event in events])
        return [median(samples) for samples in zip(*rounds)]

    def synchronize(self) -> None:
        with self.lock, reporting("finish a run"):
            self.finish()

    def follow(self, queue: Any, events: list[Any]) -> None:
        """Have the queue wait for these events, and for the run before."""
        if queue is not self.last_queue:
            if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                raise InputError("the queue executes out of order; pass an in-order queue as stream")
            if self.last_queue not in (None, queue):
                events.append(cl.enqueue_marker(self.last_queue))
                self.last_queue.flush()
        if events := [event for event in events if event.command_queue != queue]:
            cl.enqueue_barrier(queue, events)
        self.last_queue = queue

    def finish(self) -> None:
        message, self.fault = self.fault, None
        if message:
            word = np.zeros(1, np.int32)
            cl.enqueue_copy(self.last_queue, word, self.store.faults)
            if word[0]:
                cl.enqueue_copy(self.last_queue, self.store.faults, np.zeros(1, np.int32))
                raise InputError(message)
        elif self.last_queue:
            self.last_queue.finish()


class _Program:
    def __init__(self, executor: OpenCLExecutor, job: Job, sharing: Copying) -> None:
        self.executor, self.job, self.sharing = executor, job, sharing
        with executor.lock, reporting("prepare a run"):
            self.launches = Launches(job, executor.store)

    def __call__(
        self, inputs: Sequence[Any], out: Sequence[Any] | None, workspace: DeviceArray | None, stream: Any
    ) -> list[Any]:
        """An array is a host array, a `DeviceArray`, or pyopencl's own from `OpenCLDevice.glance`."""
        executor, count = self.executor, len(inputs)
        arrays = [*inputs, *(out or [None] * len(self.job.outputs)), workspace]
        arrays = [x.original if type(x) is DeviceArray else x for x in arrays]
        queue, events = stream, []
        for array in arrays:
            if isinstance(array, cl.array.Array):
                queue = queue or array.queue
                events += array.events
        queue = queue or executor.device.queue
        with executor.lock, reporting("run the model"):
            executor.follow(queue, events)
            executor.fault = self.job.fault or executor.fault
            try:
                return self.run(queue, arrays[:count], arrays[count:-1], arrays[-1])
            except BaseException:
                queue.finish()  # kernels may be at work on host arrays that are about to be freed
                raise
            finally:
                if type(self.sharing) is Borrowing:
                    self.launches.release_host_arrays()

    def run(self, queue: Any, inputs: Sequence[Any], out: Sequence[Any], workspace: Any) -> list[Any]:
        launches, stays = self.launches, not {np.ndarray}.issuperset(map(type, inputs))
        for slot, size in launches.scratch.items():
            if workspace is None:
                launches.bind(slot, self.executor.store.buffer(slot, size))
            else:
                launches.bind(slot, workspace.base_data, workspace.offset)
        transfers = [self.feed(queue, number, x, stays) for number, x in enumerate(inputs)]
        outputs = [self.place(queue, number, own, stays) for number, own in enumerate(out)]
        launches.enqueue(queue)
        on_host = [(number, output) for number, output in enumerate(outputs) if isinstance(output, np.ndarray)]
        if on_host or not stays:
            transfers += [self.way(y).fetch(queue, launches.bound[Role.OUTPUT, n][0], y) for n, y in on_host if y.size]
            self.executor.finish()
            return outputs
        done = cl.enqueue_marker(queue)
        queue.flush()
        for output in outputs:
            output.events[:] = [done]  # which follows those that were there
        return outputs

    def way(self, array: Array) -> Copying:
        return self.sharing if self.sharing.suits(array) else self.executor.copying

    def feed(self, queue: Any, number: int, x: Any, stays: bool) -> Any:
        slot = Role.INPUT, number
        if not isinstance(x, np.ndarray):
            return self.launches.bind(slot, x.base_data)
        way = self.executor.copying if stays else self.way(x)  # the caller may change x as soon as the call returns
        buffer = way.buffer_for(slot, x, cl.mem_flags.READ_ONLY)
        self.launches.bind(slot, buffer)
        transfer = way.send(queue, buffer, x) if x.size else None
        return transfer.wait() if stays and transfer else transfer

    def place(self, queue: Any, number: int, own: Any, stays: bool) -> Any:
        slot, spec = (Role.OUTPUT, number), self.job.outputs[number]
        if isinstance(own, cl.array.Array) or (own is None and stays):
            array = cl.array.empty(queue, *spec) if own is None else own
            self.launches.bind(slot, array.base_data)
            return array
        array = np.empty(*spec) if own is None else own
        self.launches.bind(slot, self.way(array).buffer_for(slot, array, cl.mem_flags.READ_WRITE))
        return array
