"""A device's primary context, and releasing things in it from finalizers.

A finalizer can run at any moment, also while some stream is being captured into a graph, and no call tells whether one
is. Waiting for the device would then ruin that capture. So finalizers never wait: what they cannot release at once is
put aside until the next allocation.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusewright.devices.cuda.driver import check, cu
from fusewright.errors import DeviceError

POOL_BYTES = 1 << 30  # Freed arrays of up to this many bytes are kept for the next run.


class PrimaryContext:
    """PyTorch and CuPy use it too. It is current only inside `with`."""

    def __init__(self, number: int) -> None:
        self.number, self.handle = number, check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(number))))
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, number
        with self:
            self._pool = check(cu.cuMemPoolCreate(properties))
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            check(cu.cuMemPoolSetAttribute(self._pool, threshold, cu.cuuint64_t(POOL_BYTES)))
        self._deferred: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()

    def __enter__(self) -> None:
        if cu.cuCtxPushCurrent(self.handle)[0]:
            raise DeviceError("CUDA cannot be used in a process forked after it was started; use the 'spawn' method")

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def defer(self, release: Callable[..., object], *arguments: Any) -> None:
        """Make this call once all the work that is queued now has ended."""
        self._deferred.append((release, arguments))

    def allocate(self, size: int, stream: int) -> int:
        """The context must be current."""
        if self._deferred:
            self._release_deferred()
        return int(check(cu.cuMemAllocFromPoolAsync(size or 1, self._pool, stream)))

    def _release_deferred(self) -> None:
        due, self._deferred = self._deferred, deque()
        check(cu.cuCtxSynchronize())
        while due:
            release, arguments = due.popleft()
            release(*arguments)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Allow calls that touch no stream under capture. By default the driver refuses most of them during any capture."""
    status, mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        if not status:
            cu.cuThreadExchangeStreamCaptureMode(mode)


def touches_capture(stream: int) -> bool:
    """The default stream also does while a blocking stream is being captured, which the driver reports as an error."""
    return any(cu.cuStreamIsCapturing(stream))
