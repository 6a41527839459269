"""Reading facts about hundreds of tensors at once, straight from PyTorch's C++ objects.

Asking for them takes two calls for each tensor, which would add 2% to a MobileNet's time. No layout is assumed: where
each fact lies is found on a tensor made for the purpose.
"""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from fusewright.devices.dlpack import array_at
from fusewright.dtypes import DType

WORD = 8
_TENSOR_WORDS, _STORAGE_WORDS = 21, 8  # either object is longer


class _Offsets(NamedTuple):
    storage: int  # in a tensor: the pointer to its storage
    layout: range  # and its sizes, strides and start in that storage
    data: int  # in a storage: the pointer to its memory
    mark: int  # and a word that is another while it is copy-on-write


def reader(addresses: Iterable[int], dtype: DType) -> Callable[[], bytes]:
    """A quick function that gives what is at these addresses. It must not be called once they are freed."""
    listed = list(addresses)
    if not listed:
        return bytes
    places = (np.array(listed) - min(listed)) // dtype.itemsize
    memory = array_at(min(listed), (int(places.max()) + 1,), dtype, None)
    return lambda: memory.take(places).tobytes()


def of_tensor(tensor: torch.Tensor) -> list[int]:
    """The addresses of the words that say where in which storage a tensor's elements are. A weak reference to the
    tensor keeps `swap_tensors` from taking them away."""
    start, offsets = tensor._cdata, _offsets()
    return [start + offset for offset in (offsets.storage, *offsets.layout)]


def of_storage(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the words that say where a tensor's storage is, and whether it is copy-on-write."""
    storage = tensor.untyped_storage()._cdata
    return storage + _offsets().data, storage + _offsets().mark


@cache
def _offsets() -> _Offsets:
    def words(address: int, count: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    tensor = torch.empty(1000, device="cpu")[777:]  # of 223 elements
    storage, data = tensor.untyped_storage()._cdata, tensor.untyped_storage().data_ptr()
    own, plain = words(tensor._cdata, _TENSOR_WORDS), words(storage, _STORAGE_WORDS)
    torch._lazy_clone(tensor)
    changed = [a != b for a, b in zip(plain, words(storage, _STORAGE_WORDS))]
    layout = range(WORD * own.index(223), WORD * own.index(777) + 1, WORD)
    return _Offsets(WORD * own.index(storage), layout, WORD * plain.index(data), WORD * changed.index(True))
