"""Host memory."""

import os

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import DeviceError

CACHE_LINE = 64
HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_room(size: int, purpose: str) -> None:
    """The system would grant more memory than it has, and then kill the process for using it."""
    if size > HOST_BYTES:
        raise DeviceError(f"{purpose} would take {size:,} bytes, but the host has {HOST_BYTES:,}; use smaller sizes")


def aligned_bytes(size: int) -> Array:
    """Uninitialised bytes that start on a cache line, so that no vector straddles two."""
    try:
        raw = np.empty(size + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"the host has no room for {size} bytes; use a smaller batch") from None
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size]


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
