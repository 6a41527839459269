"""Reading facts about hundreds of tensors at once, straight from PyTorch's C++ objects.

Asking for them takes several calls for each tensor, which would add 2% to a MobileNet's time. No layout is assumed:
where the facts lie is found on a tensor made for the purpose.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.devices.dlpack import array_at
from fusewright.dtypes import U8

Reader: TypeAlias = Callable[[], bytes]  # it must not be called once what it reads is freed

WORD = 8
_TENSOR_WORDS, _STORAGE_WORDS = 21, 8  # either object is longer


def layouts(tensors: Sequence[torch.Tensor]) -> Reader:
    """Each one's storage, sizes, strides and offset. A weak reference to a tensor keeps `swap_tensors` from them."""
    span = _spans()[0]
    return bytes_at([x._cdata + span.start for x in tensors], len(span))


def storages(tensors: Sequence[torch.Tensor]) -> Reader:
    """Where each one's storage has its memory, and whether that is copy-on-write."""
    span = _spans()[1]
    return bytes_at([x.untyped_storage()._cdata + span.start for x in tensors], len(span))


def bytes_at(addresses: Sequence[int], count: int) -> Reader:
    if not addresses:
        return bytes
    places = np.array(addresses) - min(addresses)
    runs = sliding_window_view(array_at(min(addresses), (int(places.max()) + count,), U8, None), count)
    return lambda: runs[places].tobytes()


@cache
def _spans() -> tuple[range, range]:
    """The bytes of a tensor and of a storage that hold those facts."""

    def words(address: int, count: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    def span(*numbers: int) -> range:
        return range(WORD * min(numbers), WORD * (max(numbers) + 1))

    tensor = torch.empty(1000, device="cpu")[777::13]
    storage, data = tensor.untyped_storage()._cdata, tensor.untyped_storage().data_ptr()
    own, plain = words(tensor._cdata, _TENSOR_WORDS), words(storage, _STORAGE_WORDS)
    torch._lazy_clone(tensor)
    marked = [a != b for a, b in zip(plain, words(storage, _STORAGE_WORDS))].index(True)
    return span(*map(own.index, (storage, len(tensor), 13, 777))), span(plain.index(data), marked)
