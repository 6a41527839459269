"""Running on CUDA: one graph launch for the whole model, unless it has loops."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusewright.devices.base import DeviceArray, Executor, Job, Launch, Program, Spec
from fusewright.devices.cuda.context import PrimaryContext
from fusewright.devices.cuda.driver import check, cu, is_capturing, stream_handle
from fusewright.devices.cuda.graphs import WORKSPACE, Graphs, add_to_capture
from fusewright.devices.cuda.loops import LoopLaunches, parts_of
from fusewright.devices.cuda.memory import CudaArray, Download
from fusewright.devices.cuda.stopwatch import Stopwatch
from fusewright.devices.cuda.streams import StreamState
from fusewright.dtypes import Array
from fusewright.errors import UnsupportedError
from fusewright.machines.hardware import Hardware

STREAMS_PER_MODEL = 8


def _address_and_owner(x: Any) -> tuple[int, Any]:
    return (x.memory, x.original) if type(x) is DeviceArray else x


class CudaExecutor(Executor):
    def __init__(self, context: PrimaryContext, hardware: Hardware) -> None:
        self.context, self.hardware, self.lock = context, hardware, threading.Lock()
        self.states: dict[int, StreamState] = {}
        self.downloads: list[Download] = []  # These are not in use.
        # Callers' graphs use the kernels, weights and faults of these, and a replay may be under way at any time.
        self.captured: dict[int, tuple[Job, StreamState]] = {}

    def state(self, stream: Any) -> StreamState:
        if (state := self.states.get(handle := stream_handle(stream))) is None:
            with self.lock:
                state = self.states.setdefault(handle, StreamState(self.context, stream))
                oldest = self.states.pop(next(iter(self.states))) if len(self.states) > STREAMS_PER_MODEL else None
            if oldest:
                with oldest.lock:
                    oldest.wait()
        return state

    def give_back(self) -> None:
        """The allocations go back to the pool in their streams' order."""
        for state in list(self.states.values()):
            with state.lock:
                state.allocations.clear()
                state.spare.clear()

    def prepare(self, job: Job) -> Program:
        return self._program(job, parts_of(job, self.hardware))

    def prepare_like(self, job: Job, earlier: Any) -> Program:
        return self._program(job, parts_of(job, self.hardware, earlier.parts))

    def _program(self, job: Job, parts: Sequence[Graphs | LoopLaunches]) -> Program:
        context, total_bytes = self.context, job.total_bytes
        specs = [(number, *spec, spec.nbytes) for number, spec in enumerate(job.outputs)]

        def program(inputs: Sequence[Any], out: Sequence[Any] | None, workspace: Any, stream: Any) -> list[Any]:
            """An array is a host array, a `DeviceArray`, or an address and its owner, as `arrays_at` gives."""
            with context:
                if is_capturing(stream):
                    return self._capture(job, inputs, out, workspace, stream)
                self.begin(total_bytes)
                with (state := self.state(stream)).lock:
                    return run(state, inputs, out, workspace)

        def run(state: StreamState, inputs: Sequence[Any], out: Sequence[Any] | None, workspace: Any) -> list[Any]:
            scratch = state.address(WORKSPACE, job.workspace_bytes) if workspace is None else workspace.span[1]
            addresses, uploads, outputs, downloads = [state.faults_address, scratch], 0, list[Any](), []
            copied = False
            for x in inputs:
                if isinstance(x, np.ndarray):
                    addresses.append(state.address(len(addresses), x.nbytes))
                    if x.size:
                        check(cu.cuMemcpyHtoDAsync(addresses[-1], x.ctypes.data, x.nbytes, state.handle))
                        copied = True
                    uploads += 1
                else:
                    addresses.append(_address_and_owner(x)[0])
            stays = uploads < len(inputs)
            if stays and copied:  # Pinned memory is read later, and its owner may refill it once we return.
                check(cu.cuEventSynchronize(state.mark()))
            for number, shape, dtype, size in specs:
                if isinstance(own := out[number] if out else None, tuple):
                    address, output = _address_and_owner(own)
                elif own is None and stays:
                    address = (allocation := state.result(number, size)).address
                    output = CudaArray(allocation, shape, dtype, context.number, state.spare[number])
                else:
                    address, output = (
                        state.address(len(addresses), size),
                        np.empty(shape, dtype) if own is None else own,
                    )
                    downloads.append((output.ctypes.data, address, size))
                addresses.append(address)
                outputs.append(output)
            for part in parts:
                part.launch(tuple(addresses), state.handle)
            state.messages = job.faults or state.messages
            for download in downloads:
                check(cu.cuMemcpyDtoHAsync(*download, state.handle))
            if downloads or not stays:
                state.wait()
            else:
                state.hold((job, inputs, out, workspace))
            return outputs

        program.parts = parts  # type: ignore[attr-defined]
        return program

    def _capture(
        self, job: Job, inputs: Sequence[Any], out: Sequence[Any] | None, workspace: DeviceArray | None, stream: Any
    ) -> list[Any]:
        """A replay can neither allocate nor copy for us. It reports its faults along with an earlier run's."""
        arrays, states = [*inputs, *(out or [None])], list(self.states.values())
        if not states or workspace is None or not all(isinstance(x, tuple) for x in arrays):
            raise UnsupportedError(
                "a call can be captured in a CUDA graph only after an ordinary one, and with every input, output and "
                "the workspace given on the GPU"
            )
        if not self.captured:
            weakref.finalize(self, self.context.defer, self.captured.clear).atexit = False
        _, state = self.captured.setdefault(id(job), (job, states[-1]))
        state.messages = job.faults or state.messages
        addresses = state.faults_address, workspace.span[1], *(_address_and_owner(x)[0] for x in arrays)
        if any(launch.loops for launch in job.launches):
            LoopLaunches(job).launch(addresses, stream_handle(stream))
        else:
            add_to_capture(job, addresses, self.hardware, stream_handle(stream))
        return [_address_and_owner(x)[1] for x in arrays[len(inputs) :]]

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        """Each launch is repeated back to back in a graph. Alone, it would take less time than the events around it."""
        with self.stopwatch(job, inputs) as watch:

            def seconds(launch: Launch) -> float:
                more = max(1, min(24, int(2e-4 / (few := watch.seconds([[launch] * 2], 3)[0]))))
                return (watch.seconds([[launch] * (2 + more)], 3)[0] - few) / more

            return list(map(seconds, job.launches))

    def compare(self, jobs: Sequence[Job], inputs: Sequence[Array]) -> list[float]:
        """Jobs are timed as whole graphs, since a kernel overlaps with its neighbours."""
        with self.stopwatch(jobs[0], inputs) as watch:
            return watch.seconds([job.launches for job in jobs], 15)

    @contextmanager
    def stopwatch(self, job: Job, inputs: Sequence[Array]) -> Iterator[Stopwatch]:
        """Yield a stopwatch for launches on the tensors that a run of this job leaves on the device."""
        self.prepare(job)(inputs, None, None, None)
        with self.context, (state := self.state(None)).lock:
            slots = range(WORKSPACE, WORKSPACE + 1 + len(job.inputs) + len(job.outputs))
            addresses = state.faults_address, *(state.allocations[slot].address for slot in slots)
            yield Stopwatch(len(job.inputs), addresses, self.hardware)
            state.faults.value = 0

    def raise_fault(self) -> None:
        for state in list(self.states.values()):
            with state.lock:
                state.raise_fault()

    def download_later(self, array: DeviceArray) -> Callable[[], Array]:
        with self.context, (state := self.state(None)).lock:
            size = Spec(array.shape, array.dtype).nbytes
            download = self.downloads.pop() if self.downloads else None
            download = download if download and download.size == size else Download(self.context, size)
            download.start(array.memory, state.handle)

        def finish() -> Array:
            with self.context:
                found = download.finish().view(array.dtype).reshape(array.shape)
            self.downloads.append(download)
            self.raise_fault()
            return found

        return finish

    def synchronize(self) -> None:
        with self.context:
            for state in list(self.states.values()):
                with state.lock:
                    state.wait()
