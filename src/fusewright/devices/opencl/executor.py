"""Running on OpenCL: ordering runs, and moving their inputs and outputs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any
from weakref import WeakSet

import numpy as np

from fusewright.devices.base import DeviceArray, Executor, Job, Program, Role, Spec, fault_error
from fusewright.devices.opencl.context import DeviceContext
from fusewright.devices.opencl.driver import cl, flush_others, reporting
from fusewright.devices.opencl.launches import Launches
from fusewright.devices.opencl.memory import Borrowing, Copying, Mapping, Staging, Store, pinned
from fusewright.dtypes import Array
from fusewright.errors import InputError

TIMED_ROUNDS = 7
MOST_RESIZES = 8
_RUNNING = reporting("run the model")


class OpenCLExecutor(Executor):
    """Runs share the workspace, so each is ordered after the one before, on whichever queue that was."""

    def __init__(self, device: DeviceContext) -> None:
        self.device, self.store, self.lock = device, Store(device), threading.Lock()
        self.copying = Copying(self.store)
        sharing = Borrowing if device.traits.core_vector_bytes else Mapping
        self.sharing = (sharing if device.traits.unified_memory else Staging)(self.store)
        self.stages: dict[int, list[Array]] = defaultdict(list)  # These are not in use, and are listed by size.
        self.launches: WeakSet[Launches] = WeakSet()
        self.last_queue: Any = None
        self.followed: list[Any] = []  # The last queue need not wait for these events again.
        self.messages: dict[int, str] = {}  # They are for the faults of runs that nobody has checked yet.

    def give_back(self) -> None:
        """The driver keeps a buffer until the kernels that were enqueued with it have ended."""
        with self.lock:
            self.store.buffers.clear()
            if isinstance(self.sharing, Staging):
                self.sharing.pinned.clear()
            for launches in self.launches:
                launches.bound, launches.memory = {}, None

    def prepare(self, job: Job) -> Program:
        return _Program(self, job, self.sharing)

    def prepare_like(self, job: Job, earlier: Any) -> Program:
        return _Program(self, job, self.sharing, earlier.launches if earlier.launches.resizable else None)

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        program = _Program(self, job, self.copying)  # Its buffers outlast the run.
        program(inputs, None, None, None)
        rounds, profiling = [], cl.command_queue_properties.PROFILING_ENABLE
        with self.lock, reporting("time the kernels"):
            queue = cl.CommandQueue(self.device.context, self.device.device, profiling)
            for _ in range(TIMED_ROUNDS):
                events = [
                    cl.enqueue_nd_range_kernel(queue, kernel, (total,), (threads,))
                    for kernel, (total, threads) in zip(program.launches.kernels, program.launches.sizes)
                ]
                queue.finish()
                rounds.append([(event.profile.end - event.profile.start) * 1e-9 for event in events])
        return [median(samples) for samples in zip(*rounds)]

    def new_launches(self, job: Job) -> Launches:
        self.launches.add(launches := Launches(job, self.store))
        return launches

    def synchronize(self) -> None:
        with self.lock, reporting("finish a run"):
            self.finish()

    def download_later(self, array: DeviceArray) -> Callable[[], Array]:
        """The word for faults comes along, behind the elements. Only a copy to pinned memory is sure not to wait."""
        size = Spec(array.shape, array.dtype).nbytes
        with self.lock, _RUNNING:
            queue, stages = self.last_queue or self.device.queue, self.stages[size]
            stage = stages.pop() if stages else pinned(self.store, queue, size + 4)
            parts = (stage[:size], array.original.base_data), (stage[size:], self.store.faults)
            copies = [cl.enqueue_copy(queue, *part, is_blocking=False) for part in parts]
            queue.flush()

        def finish() -> Array:
            with _RUNNING:
                cl.wait_for_events(copies)
            found = stage.copy()
            stages.append(stage)
            if found[size:].any():
                self.synchronize()
            return found[:size].view(array.dtype).reshape(array.shape)

        return finish

    def follow(self, queue: Any, events: list[Any]) -> None:
        """Have the queue wait for these events, and for the run before."""
        awaited = [*events]
        if queue is not self.last_queue:
            if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
                raise InputError("the queue executes out of order; pass an in-order queue as stream")
            if self.last_queue not in (None, queue):
                awaited.append(cl.enqueue_marker(self.last_queue))
        if awaited := flush_others(queue, awaited):
            cl.enqueue_barrier(queue, awaited)
        self.last_queue, self.followed = queue, events

    def finish(self) -> None:
        messages, self.messages = self.messages, {}
        if messages:
            word = np.zeros(1, np.int32)
            cl.enqueue_copy(self.last_queue, word, self.store.faults)
            if word[0]:
                cl.enqueue_copy(self.last_queue, self.store.faults, np.zeros(1, np.int32))
                raise fault_error(int(word[0]), messages)
        elif self.last_queue:
            self.last_queue.finish()


class _Program:
    def __init__(self, executor: OpenCLExecutor, job: Job, sharing: Copying, borrowed: Launches | None = None) -> None:
        self.executor, self.job, self.sharing = executor, job, sharing
        self.fresh = [None] * len(job.outputs)
        self.resizes, self.total_bytes = 0, job.total_bytes
        with executor.lock, reporting("prepare a run"):
            self.launches = borrowed or executor.new_launches(job)

    def claim_launches(self) -> None:
        """Jobs that resemble each other share their kernels, unless they keep taking turns with them."""
        self.resizes += 1
        if self.resizes > MOST_RESIZES:
            self.launches = self.executor.new_launches(self.job)
        else:
            self.launches.resize(self.job)

    def __call__(
        self, inputs: Sequence[Any], out: Sequence[Any] | None, workspace: DeviceArray | None, stream: Any
    ) -> Sequence[Any]:
        """An array is a host array, a `DeviceArray`, or pyopencl's own from `OpenCLDevice.fast_path_key`."""
        executor, count, queue = self.executor, len(inputs), stream
        arrays: list[Any] = [*inputs, *(out or self.fresh), workspace]
        memory, events = [], []
        for position, array in enumerate(arrays):
            if type(array) is DeviceArray:
                array = arrays[position] = array.original
            if isinstance(array, cl.array.Array):
                queue = queue or array.queue
                events += array.events
                memory.append(array.base_data)
        queue, outputs = queue or executor.device.queue, arrays[count:-1]
        all_on_device = workspace is None and len(memory) == count + len(outputs)
        executor.begin(self.total_bytes)
        with executor.lock, _RUNNING:
            if queue is not executor.last_queue or events != executor.followed:
                executor.follow(queue, events)
            if self.launches.job is not self.job:
                self.claim_launches()
            executor.messages = self.job.faults or executor.messages
            if count and all_on_device and memory == self.launches.memory:
                self.start(queue, outputs)
                executor.followed = [event for array in arrays[:-1] for event in array.events]
                return outputs
            try:
                self.launches.memory = None
                outputs = self.run(queue, arrays[:count], outputs, arrays[-1])
                self.launches.memory = memory if all_on_device else None
                return outputs
            except BaseException:
                queue.finish()  # Kernels may be at work on host arrays that are about to be freed.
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
        on_host = [(number, output) for number, output in enumerate(outputs) if isinstance(output, np.ndarray)]
        if stays and not on_host:
            self.start(queue, outputs)
            return outputs
        launches.enqueue(queue)
        for number, y in on_host:
            if y.size:
                self.way(y).fetch(queue, launches.bound[Role.OUTPUT, number].buffer, y)
        self.executor.finish()
        del transfers  # The queue has finished with them.
        return outputs

    def start(self, queue: Any, outputs: Sequence[Any]) -> None:
        """Run without waiting."""
        done = self.launches.enqueue(queue)
        queue.flush()
        for output in outputs:
            output.events[:] = [done]  # This event follows those that were there.

    def way(self, array: Array) -> Copying:
        return self.sharing if self.sharing.suits(array) else self.executor.copying

    def feed(self, queue: Any, number: int, x: Any, stays: bool) -> Any:
        slot = Role.INPUT, number
        if not isinstance(x, np.ndarray):
            return self.launches.bind(slot, x.base_data)
        way = self.executor.copying if stays else self.way(x)  # The caller may change x as soon as the call returns.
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
