"""Noticing that weights have changed, in far less time than it takes to read them.

A tensor's version counter misses writes through `.data`, which is how adapters are merged and averages updated. So its
storage is marked copy-on-write instead: with no second owner nothing is ever copied, but any write access clears the
mark. Memory that PyTorch does not own, such as a mapped file's, cannot be marked. For that there is the counter, and on
the host a few of its elements.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias
from weakref import WeakSet

import torch

from fusewright.torch_backend import peek

SAMPLES = 4

Pick: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]

_version = attrgetter("_version")
_watches: "WeakSet[Watch]" = WeakSet()


def picker(places: Sequence[int]) -> Pick:
    """A quick function that gives the items at these places."""
    return itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


class Watch:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        for other in list(_watches):  # they may share a storage with us, and must look before its mark is renewed
            other._storages_hold()
        self._aliases = [tensor.detach() for tensor in tensors]  # these keep the storages
        unmarked = [place for place, alias in enumerate(self._aliases) if not _mark(alias)]
        self._storages, self._layouts = peek.storages(tensors), peek.layouts(tensors)
        self._samples = peek.bytes_at([byte for place in unmarked for byte in _samples(tensors[place])], 1)
        self._counted = picker([place for place in unmarked if not tensors[place].is_inference()])
        self._storages_seen: bytes | None = self._storages()
        self._seen = self._state(tensors)
        _watches.add(self)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the tensors that this was made for are as they were. They must be given, and so be alive."""
        return self._storages_hold() and self._state(tensors) == self._seen

    def _storages_hold(self) -> bool:
        """Once they do not, they never do again, and the samples may be gone."""
        if self._storages() != self._storages_seen:
            self._storages_seen = None
        return self._storages_seen is not None

    def _state(self, tensors: Sequence[torch.Tensor]) -> object:
        return self._layouts(), self._samples(), list(map(_version, self._counted(tensors)))


def _mark(tensor: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def _samples(tensor: torch.Tensor) -> range:
    """The addresses of the lowest byte of some elements on the host: any arithmetic is likely to change it."""
    if not (tensor.is_cpu and tensor.numel()):
        return range(0)
    span = 1 + sum(stride * (extent - 1) for stride, extent in zip(tensor.stride(), tensor.shape))
    return range(first := tensor.data_ptr(), first + span * tensor.itemsize, (span // SAMPLES | 1) * tensor.itemsize)
