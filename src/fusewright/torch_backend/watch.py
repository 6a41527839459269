"""Noticing that weights have changed, in far less time than it takes to read them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged and averages updated. So its
storage is marked copy-on-write instead: with no second owner nothing is ever copied, but any write access clears the
mark. Memory that PyTorch does not own, such as a mapped file's, cannot be marked. For that there is the counter, and on
the host a few of its elements.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias
from weakref import WeakSet

import torch

from fusewright.devices.dlpack import array_at
from fusewright.dtypes import U8

SAMPLES = 4

Pick: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]

_version = attrgetter("_version")
_watches: "WeakSet[Watch]" = WeakSet()


def picker(places: Sequence[int]) -> Pick:
    """A quick function that gives the items at these places."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


class Watch:
    _aliases: list[torch.Tensor]

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        for other in list(_watches):  # they may share a storage with us, and must look before its mark is renewed
            other.holds(other._aliases)
        self._aliases = [tensor.detach() for tensor in tensors]  # these also keep the addresses from being reused
        marks = list(map(_mark, self._aliases))
        self._marked = _picker(marks)
        self._counted = _picker(not (marked or x.is_inference()) for x, marked in zip(tensors, marks))
        self._parts = _picker(x.nbytes != x.untyped_storage().nbytes() for x in tensors)
        self._samples = [
            _samples(x) for x, marked in zip(self._aliases, marks) if x.is_cpu and x.numel() and not marked
        ]
        self._seen: object = self._state(tensors)
        _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the tensors that this was made for are as they were. Once they are not, it never holds again."""
        if self._state(tensors) != self._seen:
            self._seen = None
        return self._seen is not None

    def _state(self, tensors: Sequence[torch.Tensor]) -> object:
        """PyTorch's guards see to shapes, strides and types. `data_ptr` would count as a write access."""
        return (
            list(map(torch._C._data_address, tensors)),
            list(map(torch.Tensor.storage_offset, self._parts(tensors))),
            all(map(torch._C._is_cow_tensor, self._marked(tensors))),
            list(map(_version, self._counted(tensors))),
            list(map(memoryview.tolist, self._samples)),
        )


def _picker(wanted: Iterable[bool]) -> Pick:
    return picker([place for place, chosen in enumerate(wanted) if chosen])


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
