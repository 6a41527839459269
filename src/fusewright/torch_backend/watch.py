"""Noticing that weights have changed, in far less time than it takes to read them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged and averages updated. So its
storage is marked copy-on-write instead: with no second owner nothing is ever copied, but any write access clears the
mark. Memory that PyTorch does not own, such as a mapped file's, cannot be marked. For that there is the counter, and on
the host a few of its elements.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from weakref import WeakSet

import torch

from fusewright.devices.dlpack import array_at
from fusewright.dtypes import U8

SAMPLES = 4

_version = attrgetter("_version")
_watches: "WeakSet[Watch]" = WeakSet()


class Watch:
    _aliases: list[torch.Tensor]

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        for other in list(_watches):  # they may share a storage with us, and must look before its mark is renewed
            other.holds(other._aliases)
        self._aliases = [tensor.detach() for tensor in tensors]  # these also keep the addresses from being reused
        self._marked = list(map(_mark, self._aliases))
        self._counted = [not (marked or x.is_inference()) for x, marked in zip(tensors, self._marked)]
        unmarked = (x for x, marked in zip(self._aliases, self._marked) if not marked)
        self._samples = [_samples(x) for x in unmarked if x.is_cpu and x.numel()]
        self._seen: object = self._state(tensors)
        _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the tensors that this was made for are as they were. Once they are not, it never holds again."""
        if self._state(tensors) != self._seen:
            self._seen = None
        return self._seen is not None

    def _state(self, tensors: Sequence[torch.Tensor]) -> object:
        return (
            list(map(torch._C._data_address, tensors)),
            all(map(torch._C._is_cow_tensor, compress(tensors, self._marked))),
            list(map(_version, compress(tensors, self._counted))),
            list(map(memoryview.tolist, self._samples)),
        )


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
