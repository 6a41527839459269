"""Noticing that weights have changed, in far less time than it takes to read them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged and averages updated. So its
storage is also marked copy-on-write: with no second owner nothing is ever copied, but any write access clears the mark.
Memory that PyTorch does not own, such as a mapped file's, cannot be marked, and a few of its elements are read instead.
"""

from collections.abc import Sequence
from operator import attrgetter
from weakref import WeakSet

import torch

from fusewright.devices.dlpack import array_at
from fusewright.dtypes import U8

SAMPLES = 8

_data_address, _is_cow_tensor = torch._C._data_address, torch._C._is_cow_tensor
_version = attrgetter("_version")
_watches: "WeakSet[Watch]" = WeakSet()


class Watch:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        for other in list(_watches):  # they may share a storage with us, and must look before its mark is renewed
            other.is_stale()
        self._aliases = [tensor.detach() for tensor in tensors]  # these also keep the addresses from being reused
        self._counted = [alias for alias in self._aliases if not alias.is_inference()]
        marks = [(alias, _mark(alias)) for alias in self._aliases]
        self._marked = [alias for alias, marked in marks if marked]
        self._samples = [_samples(alias) for alias, marked in marks if not marked and alias.is_cpu and alias.numel()]
        self._addresses = list(map(_data_address, tensors))
        self._seen: object = self._state()
        _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the tensors that this was made for are as they were."""
        return not self.is_stale() and list(map(_data_address, tensors)) == self._addresses

    def is_stale(self) -> bool:
        if not all(map(_is_cow_tensor, self._marked)) or self._state() != self._seen:
            self._seen = None
        return self._seen is None

    def _state(self) -> object:
        return list(map(_version, self._counted)), list(map(memoryview.tolist, self._samples))


def _mark(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def _samples(tensor: torch.Tensor) -> memoryview:
    """The lowest byte of some elements: any arithmetic is likely to change it."""
    span = 1 + sum(stride * (extent - 1) for stride, extent in zip(tensor.stride(), tensor.shape))
    memory = array_at(tensor.data_ptr(), (span * tensor.itemsize,), U8, tensor)
    return memory.data[:: (span // SAMPLES | 1) * tensor.itemsize]
