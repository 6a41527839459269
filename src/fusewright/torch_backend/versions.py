"""One graph of `torch.compile`, for all the sets of weights that it is called with.

PyTorch passes a module's parameters and buffers as arguments, and reuses a graph for every module of the same shape.
Here they become constants, packed for the kernels, and are packed again when they change.
"""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.tensors import snapshot
from fusewright.graph import Value
from fusewright.graph.primitives import Constant
from fusewright.torch_backend.launcher import Launcher
from fusewright.torch_backend.watch import Pick, Watch, picker

log = logging.getLogger(__name__)

# A weight that changes this many times running, each time within this many calls, is treated as an input from then on.
RESTLESS_CHANGES, RESTLESS_CALLS = 3, 16

Key = tuple[int, ...]

_snapshots = weakref.WeakValueDictionary[str, Constant]()  # by digest: PyTorch traces a module into several graphs
_in_cuda_graphs = WeakIdKeyDictionary()  # by weight: the launchers whose kernels and packed weights have been captured


@dataclass
class _Usage:
    digests: dict[Node, str]  # of the weights
    calls: int = 0


@dataclass(frozen=True)
class _Version:
    """The graph with one set of values for its weights."""

    launch: Launcher
    usage: _Usage
    watch: Watch
    owners: list[Any]  # weak references, which drop this when one of the weights is freed


class Versions:
    def __init__(
        self, weights: Mapping[Node, int], launcher: Callable[[Mapping[Node, Value]], Launcher], on_gpu: bool
    ) -> None:
        """`weights` has their places among the arguments, and `launcher` compiles the graph for their values."""
        self._weights, self._launcher, self._on_gpu = dict(weights), launcher, on_gpu
        self._pick: Pick = picker(list(weights.values()))
        self._versions: dict[Key, _Version] = {}
        self._retired: list[_Usage] = []  # of the version that was dropped last, until a successor is made
        self._changes: Counter[Node] = Counter()
        self._lock = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return _captured(self._current(arguments), self._pick(arguments), arguments)
        guess = self._guess(arguments) if self._on_gpu else None
        early = guess.launch(arguments) if guess else []  # the GPU works while the weights are checked
        if (version := self._current(arguments)) is None:
            with self._lock:
                version = self._renewed(arguments)
        return early if version is guess else version.launch(arguments)

    def _guess(self, arguments: Sequence[Any]) -> _Version | None:
        """Another module's weights do no harm, unless they can put an index out of range."""
        known = list(self._versions.values())
        if len(known) == 1 and not known[0].launch.checks_indices:
            return known[0]
        return self._versions.get(tuple(map(id, self._pick(arguments))))

    def _current(self, arguments: Sequence[Any]) -> _Version | None:
        weights = self._pick(arguments)
        if not ((version := self._versions.get(tuple(map(id, weights)))) and version.watch.holds(weights)):
            return None
        version.usage.calls += 1
        return version

    def _renewed(self, arguments: Sequence[Any]) -> _Version:
        stale = self._versions.pop(tuple(map(id, self._pick(arguments))), None)
        values = {node: _constant(arguments[place]) for node, place in self._weights.items()}
        usage = _Usage({node: repr(value.op) for node, value in values.items()})
        if stale and stale.usage.digests == usage.digests:  # the weights were open to writing, but not written
            launch, usage = stale.launch, stale.usage
        else:
            if stale or self._retired:
                self._demote_restless(stale.usage if stale else self._retired.pop(), usage)
            usage.digests = {node: usage.digests[node] for node in self._weights}
            launch = self._launcher({node: values[node] for node in self._weights})
        weights = self._pick(arguments)
        key = tuple(map(id, weights))
        retire = partial(_retire, self._versions, self._retired, key)
        self._versions[key] = _Version(launch, usage, Watch(weights), [weakref.ref(x, retire) for x in weights])
        return self._versions[key]

    def _demote_restless(self, old: _Usage, new: _Usage) -> None:
        soon = old.calls < RESTLESS_CALLS
        changed = (node for node, digest in new.digests.items() if old.digests.get(node) != digest)
        self._changes = Counter({node: self._changes[node] * soon + 1 for node in changed})
        if restless := {node for node, count in self._changes.items() if count >= RESTLESS_CHANGES}:
            log.info("%d weights keep changing, and are read at run time from now on", len(restless))
            self._weights = {node: place for node, place in self._weights.items() if node not in restless}
            self._pick = picker(list(self._weights.values()))
            self._versions.clear()


def _constant(weight: torch.Tensor) -> Value:
    copy = Constant(snapshot(weight))
    return Value(_snapshots.setdefault(copy.digest, copy), (), copy.array.shape, copy.array.dtype)


def _captured(version: _Version | None, weights: Sequence[torch.Tensor], arguments: Sequence[Any]) -> list[Any]:
    """Like any that PyTorch captures, the CUDA graph is good for as long as the module's weights exist."""
    if version is None:
        raise UnsupportedError(
            "weights cannot be packed while a CUDA graph is being captured; call the module once before the capture, "
            "and after any update"
        )
    for owner in weights or [torch]:
        _in_cuda_graphs.setdefault(owner, set()).add(version.launch)
    return version.launch(arguments, captured=True)


def _retire(versions: dict[Key, _Version], retired: list[_Usage], key: Key, _: object) -> None:
    if version := versions.pop(key, None):
        retired[:] = [version.usage]
