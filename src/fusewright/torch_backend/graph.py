"""One graph of `torch.compile`: which of its results take kernels, and which of its arguments are weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.source import TorchSource, ancestry, example
from fusewright.graph import Value
from fusewright.runtime.options import Options
from fusewright.torch_backend.launcher import Launcher
from fusewright.torch_backend.versions import Versions


class CompiledGraph:
    _boxed_call = True  # PyTorch then passes the arguments as one list

    def __init__(self, module: GraphModule, static: Sequence[int], options: Options) -> None:
        self._places = places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._results = results = module.graph.output_node().args[0]
        self._computed = computed = list(dict.fromkeys(x for x in results if isinstance(x, Node) and not _is_free(x)))
        self.counts = len(places), len(results)  # of arguments and results
        self.computes_all_results = bool(computed) and computed == list(results)
        used, gpus = set(ancestry(module, computed)), _accelerators_in(module)

        def launcher(weights: Mapping[Node, Value]) -> Launcher:
            source = TorchSource(module, computed, weights)
            return Launcher(source, places, computed, replace(options, device=_device_among(gpus)))

        weights = {x: place for x, place in places.items() if place in static and x in used and _is_fixed(x)}
        self.run = Versions(weights, launcher, any(map(_is_cuda, gpus))).run  # gives the results that take kernels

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


def _accelerators_in(module: GraphModule) -> list[str]:
    tensors = (x for x in map(example, module.graph.nodes) if isinstance(x, torch.Tensor))
    return sorted({str(tensor.device) for tensor in tensors} - {"cpu"})


def _is_cuda(device: str) -> bool:
    return device.startswith("cuda")


def _device_among(accelerators: Sequence[str]) -> str:
    """The GPU, if any tensor is on one: PyTorch lets tensors without axes stay on the host beside it."""
    if len(accelerators) > 1 or not all(map(_is_cuda, accelerators)):
        raise UnsupportedError(f"the tensors are on {accelerators}; use the CPU or one CUDA device")
    return accelerators[0] if accelerators else "cpu"


def _is_free(node: Node) -> bool:
    """Whether a result is an argument, a view of one, or a number that follows from them. PyTorch makes those."""
    if node.op != "call_function":
        return bool(node.op == "placeholder")
    cheap = getattr(node.target, "is_view", not isinstance(node.target, torch._ops.OperatorBase))
    return cheap and all(map(_is_free, node.all_input_nodes))


def _is_fixed(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and all(isinstance(extent, int) for extent in example(node).shape)
