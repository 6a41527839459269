"""What a model's runs on one stream share. They follow one another, so one workspace serves them all."""

import ctypes
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fusewright.devices.base import fault_error
from fusewright.devices.cuda.context import PrimaryContext, beside_captures, touches_capture
from fusewright.devices.cuda.driver import check, cu, stream_handle
from fusewright.devices.cuda.memory import Allocation
from fusewright.errors import DeviceError


class StreamState:
    """The context must be current, and the lock held, for all methods."""

    def __init__(self, context: PrimaryContext, stream: Any) -> None:
        self.context, self.stream, self.handle, self.lock = context, stream, stream_handle(stream), threading.Lock()
        self.allocations: dict[int, Allocation] = {}  # The workspace and the copies of host arrays each have a slot.
        # An output reuses its earlier results.
        self.spare: dict[int, deque[Allocation]] = defaultdict(lambda: deque(maxlen=2))
        self.held: list[Any] = []  # Jobs and callers' arrays stay here until the runs that use them have ended.
        self.marked: deque[tuple[Any, list[Any]]] = deque()  # Older ones wait here, with an event that follows them.
        # Host memory that kernels can write, so that checking it needs no copy.
        self.faults_address = int(check(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.faults = ctypes.c_int32.from_address(self.faults_address)
        self.faults.value = 0
        self.messages: Mapping[int, str] = {}  # They are those of the latest job that can set it.
        weakref.finalize(self, _retire, context, stream, self.held, self.marked, self.faults_address).atexit = False

    def address(self, slot: int, size: int) -> int:
        if slot not in self.allocations or self.allocations[slot].size < size:
            self.allocations[slot] = Allocation(self.context, size, self.stream)
        return self.allocations[slot].address

    def result(self, number: int, size: int) -> Allocation:
        allocation = spare.pop() if (spare := self.spare[number]) else None
        return allocation if allocation and allocation.size == size else Allocation(self.context, size, self.stream)

    def mark(self) -> Any:
        """Return an event after all that is queued so far. It is destroyed some time after it has happened."""
        while self.marked and not cu.cuEventQuery(self.marked[0][0])[0]:
            cu.cuEventDestroy(self.marked.popleft()[0])
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(cu.cuEventRecord(event, self.handle))
        self.marked.append((event, self.held.copy()))
        self.held.clear()
        return event

    def hold(self, arrays: Any) -> None:
        self.held.append(arrays)
        if len(self.held) > 1:  # A caller who synchronizes after each run never pays for an event.
            self.mark()

    def wait(self) -> None:
        """Wait for all runs, and raise what their kernels recorded."""
        check(cu.cuStreamSynchronize(self.handle))
        self.held.clear()
        while self.marked:
            cu.cuEventDestroy(self.marked.popleft()[0])
        self.raise_fault()

    def raise_fault(self) -> None:
        if number := self.faults.value:
            self.faults.value = 0
            if self.messages:
                raise fault_error(number, self.messages)


def _retire(
    context: PrimaryContext, stream: Any, held: list[Any], marked: deque[tuple[Any, list[Any]]], faults_address: int
) -> None:
    """Let go of what the last runs held, at once if they are known to have ended."""
    with suppress(DeviceError), context, beside_captures():  # After a fork there is nothing to free.
        handle = stream_handle(stream)
        if (held or marked) and (touches_capture(handle) or cu.cuStreamQuery(handle)[0]):
            context.defer(list.clear, [stream, *held, *marked])
        for event, _ in marked:
            cu.cuEventDestroy(event)
    context.defer(cu.cuMemFreeHost, faults_address)
