"""Memory on an NVIDIA GPU."""

import ctypes
import weakref
from collections import deque
from typing import Any

import numpy as np

from fusewright.devices import dlpack
from fusewright.devices.cuda.context import PrimaryContext, beside_captures, touches_capture
from fusewright.devices.cuda.driver import LEGACY_STREAM, check, cu, stream_handle
from fusewright.dtypes import Array, DType


class Allocation:
    """Device memory whose use is ordered on one stream. The context must be current to make it."""

    __slots__ = ("address", "context", "owner", "shared", "size", "stream")

    def __init__(self, context: PrimaryContext, size: int, stream: Any) -> None:
        self.context, self.size, self.stream = context, size, stream_handle(stream)
        self.owner = stream  # The stream must stay alive until the allocation is freed on it.
        self.shared = False  # Once shared, it may be in use by another library on another stream.
        self.address = context.allocate(size, self.stream)

    def __del__(self) -> None:
        try:
            with self.context, beside_captures():
                if self.shared or touches_capture(self.stream):
                    self.context.defer(cu.cuMemFreeAsync, self.address, LEGACY_STREAM)
                else:
                    cu.cuMemFreeAsync(self.address, self.stream)
        except Exception:  # At exit or after a fork there is nothing left to free, and no `suppress`.
            pass


class Download:
    """Pinned memory, into which a copy runs while the host goes on. The context must be current."""

    def __init__(self, context: PrimaryContext, size: int) -> None:
        self.size, self._address = size, int(check(cu.cuMemHostAlloc(size or 1, 0)))
        self._event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, context.defer, cu.cuMemFreeHost, self._address).atexit = False
        weakref.finalize(self, context.defer, cu.cuEventDestroy, self._event).atexit = False

    def start(self, source: int, stream: int) -> None:
        check(cu.cuMemcpyDtoHAsync(self._address, source, self.size, stream))
        check(cu.cuEventRecord(self._event, stream))

    def finish(self) -> Array:
        check(cu.cuEventSynchronize(self._event))
        return np.frombuffer(bytearray(ctypes.string_at(self._address, self.size)), np.uint8)


class CudaArray:
    """A result that stays on the GPU. Take it with `from_dlpack` of any array library, or copy it with `numpy()`."""

    __slots__ = ("_allocation", "_device", "_spare", "dtype", "shape")

    def __init__(
        self,
        allocation: Allocation,
        shape: tuple[int, ...],
        dtype: DType,
        device: int,
        spare: deque[Allocation] | None = None,
    ) -> None:
        self._allocation, self.shape, self.dtype, self._device = allocation, shape, dtype, device
        self._spare = spare  # The allocation goes there afterwards, for another run on the same stream.

    def __del__(self) -> None:
        if self._spare is not None and not self._allocation.shared:
            self._spare.append(self._allocation)

    def __repr__(self) -> str:
        return f"CudaArray({self.dtype}{list(self.shape)} on cuda:{self._device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a CudaArray is only shared, on its own device; use numpy() for a copy on the host")
        allocation, consumer = self._allocation, stream or LEGACY_STREAM
        if consumer != allocation.stream:
            allocation.shared = True
        if consumer not in (allocation.stream, -1):
            with allocation.context:
                written = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                check(cu.cuEventRecord(written, allocation.stream))
                check(cu.cuStreamWaitEvent(consumer, written, 0))
                check(cu.cuEventDestroy(written))
        return dlpack.capsule_for(allocation.address, self.shape, self.dtype, self.__dlpack_device__(), self)

    def numpy(self) -> Array:
        array, allocation = np.empty(self.shape, self.dtype), self._allocation
        with allocation.context:
            check(cu.cuMemcpyDtoHAsync(array.ctypes.data, allocation.address, array.nbytes, allocation.stream))
            check(cu.cuStreamSynchronize(allocation.stream))
        return array
