"""Host memory."""

import math
import os
import weakref
from collections import deque

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import DeviceError

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_room(size: int, purpose: str) -> None:
    """The system would grant more memory than it has, and then kill the process for using it."""
    if size > HOST_BYTES:
        raise DeviceError(f"{purpose} would take {size:,} bytes, but the host has {HOST_BYTES:,}; use smaller sizes")


def aligned_bytes(size: int) -> Array:
    """Uninitialised bytes that start on a cache line, so that no vector straddles two. Large blocks start on a huge
    page, which NumPy asks Linux for: they then need fewer translations, and spread evenly over the caches' sets."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE else CACHE_LINE
    try:
        raw = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"the host has no room for {size} bytes; use a smaller batch") from None
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


class Recycler:
    """Memory for one large result. Fresh pages cost more to map than to fill, so those of a result that nobody holds
    any longer are used again."""

    KEPT = 2  # the caller usually has the last result still when asking for the next

    def __init__(self) -> None:
        self.free: deque[Array] = deque(maxlen=self.KEPT)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self.free.pop()
        except IndexError:
            block = np.empty(0)
        if not size <= block.size <= 2 * size:
            block = aligned_bytes(size)
        # Every view of the result keeps this array alive, as it does not take its memory from another one.
        lease = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lease, self.free.append, block).atexit = False
        return lease.view(dtype).reshape(shape)


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
