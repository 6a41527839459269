"""`options={"freezing": True}`: parameters and buffers become constants, packed for the kernels.

PyTorch passes them as arguments, and reuses a graph for every module of the same shape. So each set of tensors gets a
launcher of its own, with the values that it had at its first call.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusewright.errors import InputError, UnsupportedError
from fusewright.frontends.torch.tensors import example, snapshot
from fusewright.graph import Value
from fusewright.graph.primitives import Constant
from fusewright.torch_backend.launcher import Launcher, address_of, picker

# PyTorch traces a module into several graphs, which share these by digest.
_snapshots = weakref.WeakValueDictionary[str, Constant]()


class _Version(NamedTuple):
    launcher: Launcher
    # Weak references that drop this version with the weights. They are to the storages, since one to a tensor would
    # make `torch.utils.swap_tensors` refuse it.
    storages: list[Any]


class Frozen:
    def __init__(
        self, weights: Mapping[Node, int], launcher: Callable[[Mapping[Node, Value]], Launcher], on_gpu: bool
    ) -> None:
        """`weights` has their places among the arguments, and `launcher` compiles the graph for their values."""
        self._nodes, self._pick, self._launcher = list(weights), picker(list(weights.values())), launcher
        self._versions: dict[tuple[int, ...], _Version] = {}
        self._on_gpu, self._lock = on_gpu, threading.Lock()

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        weights = self._pick(arguments)
        # Either half alone could come back for another module: a storage may outlive its tensor, or give up its memory.
        key = *map(id, weights), *map(address_of, weights)
        return (self._versions.get(key) or self._freeze(key, weights)).launcher.run(arguments, weights)

    def _freeze(self, key: tuple[int, ...], weights: Sequence[torch.Tensor]) -> _Version:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("weights cannot be packed while a CUDA graph is captured; call the module before")
        for like, weight in zip(map(example, self._nodes), weights):
            if (like.shape, like.dtype, like.device) != (weight.shape, weight.dtype, weight.device):
                raise InputError("a frozen weight has a new type, shape or device; call torch.compiler.reset() first")
        with self._lock:
            if key not in self._versions:
                launcher = self._launcher(dict(zip(self._nodes, map(_constant, weights))))
                drop = partial(self._versions.pop, key)
                self._versions[key] = _Version(launcher, [weakref.ref(x.untyped_storage(), drop) for x in weights])
            return self._versions[key]


def _constant(weight: torch.Tensor) -> Value:
    copy = Constant(snapshot(weight))
    return Value(_snapshots.setdefault(copy.digest, copy), (), copy.array.shape, copy.array.dtype)
