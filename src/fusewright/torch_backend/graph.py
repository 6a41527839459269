"""One graph of `torch.compile`, for all the sets of weights that it is called with.

PyTorch passes a module's parameters and buffers as arguments, and reuses a graph for every module of the same shape.
Here they become constants, packed for the kernels, and are packed again when they change.
"""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.source import TorchSource, ancestry, example
from fusewright.frontends.torch.tensors import snapshot
from fusewright.graph import constant
from fusewright.runtime.options import Options
from fusewright.torch_backend.launcher import Launcher
from fusewright.torch_backend.watch import Pick, Watch, picker

log = logging.getLogger(__name__)

# A weight that changes this many times running, each time within this many calls, is treated as an input from then on.
RESTLESS_CHANGES, RESTLESS_CALLS = 3, 16

Key = tuple[int, ...]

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


class CompiledGraph:
    _boxed_call = True  # PyTorch then passes the arguments as one list

    def __init__(self, module: GraphModule, static: Sequence[int], options: Options) -> None:
        self._module, self._options = module, options
        self._on_gpu = any(x.is_cuda for x in _tensors_in(module))
        self._places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._results = module.graph.output_node().args[0]
        self._computed = list(dict.fromkeys(x for x in self._results if isinstance(x, Node) and not _is_free(x)))
        self.counts = len(self._places), len(self._results)  # of arguments and results
        self.computes_all_results = bool(self._computed) and self._computed == list(self._results)
        used = set(ancestry(module, self._computed))
        self._weights = [x for x, place in self._places.items() if place in static and x in used and _is_fixed(x)]
        self._pick = self._picker()
        self._versions: dict[Key, _Version] = {}
        self._retired: list[_Usage] = []  # of the version that was dropped last, until a successor is made
        self._changes: Counter[Node] = Counter()
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._computed, self.run(*arguments))) if self._computed else {}
        return [self._result(x, values, arguments) if isinstance(x, Node) else x for x in self._results]

    def _result(self, node: Node, values: dict[Node, Any], arguments: Sequence[Any]) -> Any:
        if node in values:
            return values[node]
        if node in self._places:
            return arguments[self._places[node]]
        operands, keywords = map_arg((node.args, node.kwargs), lambda x: self._result(x, values, arguments))
        return node.target(*operands, **keywords)

    def run(self, *arguments: Any) -> list[Any]:
        """The results that take kernels."""
        weights = self._pick(arguments)
        version = self._versions.get(tuple(map(id, weights)))
        current = version if version and version.watch.holds(weights) else None
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return _captured(current, weights, arguments)
        if current:
            current.usage.calls += 1
            return current.launch(arguments)
        with self._lock:
            version = self._renewed(arguments)
        return version.launch(arguments)

    def _renewed(self, arguments: Sequence[Any]) -> _Version:
        stale = self._versions.pop(tuple(map(id, self._pick(arguments))), None)
        values = {node: constant(snapshot(x)) for node, x in zip(self._weights, self._pick(arguments))}
        usage = _Usage({node: repr(value.op) for node, value in values.items()})
        if stale and stale.usage.digests == usage.digests:  # the weights were open to writing, but not written
            launch, usage = stale.launch, stale.usage
        else:
            if stale or self._retired:
                self._demote_restless(stale.usage if stale else self._retired.pop(), usage)
            usage.digests = {node: usage.digests[node] for node in self._weights}
            source = TorchSource(self._module, self._computed, {node: values[node] for node in self._weights})
            launch = Launcher(
                source, self._places, self._computed, replace(self._options, device=_device_of(self._module))
            )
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
            self._weights = [node for node in self._weights if node not in restless]
            self._pick = self._picker()
            self._versions.clear()

    def _picker(self) -> Pick:
        return picker([self._places[node] for node in self._weights])


def _tensors_in(module: GraphModule) -> list[torch.Tensor]:
    return [x for x in map(example, module.graph.nodes) if isinstance(x, torch.Tensor)]


def _device_of(module: GraphModule) -> str:
    """The GPU, if any tensor is on one: PyTorch lets tensors without axes stay on the host beside it."""
    devices = {str(tensor.device) for tensor in _tensors_in(module)} - {"cpu"}
    if len(devices) > 1 or not all(name.startswith("cuda") for name in devices):
        raise UnsupportedError(f"the tensors are on {sorted(devices)}; use the CPU or one CUDA device")
    return devices.pop() if devices else "cpu"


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


def _is_free(node: Node) -> bool:
    """Whether a result is an argument, a view of one, or a number that follows from them. PyTorch makes those."""
    if node.op != "call_function":
        return bool(node.op == "placeholder")
    cheap = getattr(node.target, "is_view", not isinstance(node.target, torch._ops.OperatorBase))
    return cheap and all(map(_is_free, node.all_input_nodes))


def _is_fixed(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and all(isinstance(extent, int) for extent in example(node).shape)
