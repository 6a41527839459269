"""Host memory."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import DeviceError
from fusewright.machines.hardware import CACHE_LINE
from fusewright.system import memory_bytes

HUGE_PAGE = 2 << 20
HOST_BYTES = memory_bytes()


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


def aligned_copy(array: Array) -> Array:
    """Return the bytes of its elements, in row-major order."""
    data = aligned_bytes(array.nbytes)
    data.view(array.dtype).reshape(array.shape)[...] = array
    return data


def zero_bytes(size: int) -> Array:
    """Return zeros of which only the pages that are written take memory. NumPy would ask for huge ones."""
    try:
        return np.frombuffer(mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY), np.uint8, size)
    except (OSError, OverflowError):
        raise DeviceError(f"the host has no room for {size:,} bytes; use a smaller capacity") from None


class Recycler:
    """Memory for one large result. Fresh pages cost more to map than to fill, so those of a result that nobody holds
    any longer are used again."""

    KEPT = 2  # The caller usually still has the last result when asking for the next.

    def __init__(self) -> None:
        self.free: deque[Any] = deque(maxlen=self.KEPT)
        self.lent: dict[int, tuple[weakref.ref[Array], Any]] = {}  # `weakref.finalize` would take twice as long.

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self.free.pop()
        except IndexError:
            block = b""
        if not size <= len(block) <= 2 * size:
            block = (ctypes.c_char * size).from_buffer(aligned_bytes(size).data)
        # Every view of the result keeps it alive, as it does not take its memory from another array.
        result = np.ndarray(shape, dtype, block)
        holder = weakref.ref(result, self.take_back)
        self.lent[id(holder)] = holder, block
        return result

    def take_back(self, holder: weakref.ref[Array]) -> None:
        if loan := self.lent.pop(id(holder), None):
            self.free.append(loan[1])

    def forget(self) -> None:
        """The results that are still held keep their memory, and free it when they go."""
        self.lent.clear()
        self.free.clear()


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
