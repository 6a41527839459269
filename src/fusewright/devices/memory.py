"""Host memory."""

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import DeviceError

CACHE_LINE = 64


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
