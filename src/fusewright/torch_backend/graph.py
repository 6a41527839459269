"""One ATen graph of `torch.compile`: kernels compute the tensors that own memory, and PyTorch makes the views."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.errors import InputError, UnsupportedError
from fusewright.frontends.torch.aliases import base_of, owners
from fusewright.frontends.torch.internals import ASSERTIONS
from fusewright.frontends.torch.source import TorchSource, ancestry
from fusewright.frontends.torch.strided import given_in, memory_offsets
from fusewright.frontends.torch.tensors import example, hints, is_dense, is_fixed
from fusewright.graph import Value
from fusewright.runtime.options import Options
from fusewright.torch_backend.freezing import Frozen
from fusewright.torch_backend.launcher import Launcher

_DIVISIONS = torch.ops.aten.div, torch.ops.aten.floor_divide, torch.ops.aten.remainder, torch.ops.aten.fmod


class CompiledGraph:
    _boxed_call = True  # PyTorch then passes the arguments as one list.

    def __init__(self, module: GraphModule, weights: Sequence[Node], freezing: bool, options: Options) -> None:
        placeholders, self._results = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        nodes = [x for x in self._results if isinstance(x, Node)]
        self.counts = len(placeholders), len(self._results)
        self.returns_arguments = any(base_of(x).op == "placeholder" for x in nodes)
        self._assertions = [x for x in module.graph.nodes if x.target in ASSERTIONS]
        self._divisions = list(filter(_may_divide_by_zero, module.graph.nodes))
        divisors = [x.args[1] for x in self._divisions if isinstance(x.args[1], Node)]
        self._computed = computed = owners([*nodes, *divisors, *(x.args[0] for x in self._assertions)])
        memory_offsets(module)  # PyTorch takes guards only now.
        used = set(ancestry(module, computed))
        # Views that only PyTorch can make follow the arguments.
        self._views = [x for x in given_in(module) if x.op != "placeholder" and x in used]
        self._places = {node: place for place, node in enumerate((*placeholders, *self._views))}
        self._frozen = {x: self._places[x] for x in weights if freezing and x in used and is_fixed(example(x))}
        self._module, self._weights, self._options = module, weights, options
        self._gapped = [x for x in computed if _has_gaps(example(x))]
        further_work = self._views or self._assertions or self._divisions or self._gapped
        self._is_plain = bool(computed) and computed == list(self._results) and not further_work

    @cached_property
    def _launch(self) -> Callable[[Sequence[Any]], list[Any]]:
        """It is made by the first call, since PyTorch would wrap an error from its compilation in one of its own."""
        options = replace(self._options, device=_device_of(self._module))

        def launcher(constants: Mapping[Node, Value]) -> Launcher:
            source = TorchSource(self._module, self._computed, self._weights, constants)
            return Launcher(source, self._places, self._computed, options)

        return Frozen(self._frozen, launcher, options.device != "cpu").run if self._frozen else launcher({}).run

    def unwrapped(self, *arguments: Any) -> list[Any]:
        return self._launch(arguments) if self._is_plain else self([*arguments])

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values: dict[Node, Any] = {}
        value_of = partial(self._value_of, arguments, values)
        if self._computed:
            values.update(zip(self._computed, self._launch([*arguments, *map(value_of, self._views)])))
        for node in self._gapped:
            values[node] = _spread(values[node], example(node).stride())
        for assertion in self._assertions:
            value_of(assertion)
        for division in self._divisions:
            if not torch.as_tensor(map_arg(division.args[1], value_of)).all():
                raise InputError(f"{division.target} divides an integer by zero")
        return [value_of(x) if isinstance(x, Node) else x for x in self._results]

    def _value_of(self, arguments: Sequence[Any], values: dict[Node, Any], node: Node) -> Any:
        if node.op == "placeholder":
            return arguments[self._places[node]]
        if node not in values:
            operands, keywords = map_arg((node.args, node.kwargs), partial(self._value_of, arguments, values))
            values[node] = node.target(*operands, **keywords)
        return values[node]


def _has_gaps(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and is_fixed(x) and x.numel() > 0 and not is_dense(x)


def _spread(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Kernels write results without gaps, and a tensor from `empty_strided` may have some."""
    room = x.new_empty_strided(x.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    room[distinct] = x[distinct]
    return room


def _may_divide_by_zero(node: Node) -> bool:
    """Eager PyTorch reports that for integers, and only on the CPU."""
    if getattr(node.target, "overloadpacket", None) not in _DIVISIONS:
        return False
    result, divisor = example(node), map_arg(node.args[1], example)
    whole = not (result.is_floating_point() or result.is_complex())
    may_be_zero = torch.is_tensor(divisor) or not statically_known_true(divisor != 0)
    return whole and result.is_cpu and may_be_zero and 0 not in hints(result.shape)


def _device_of(module: GraphModule) -> str:
    """Return the GPU, if any tensor is on one: PyTorch lets tensors without axes stay on the host beside it."""
    tensors = (x for x in map(example, module.graph.nodes) if isinstance(x, torch.Tensor))
    accelerators = sorted({str(tensor.device) for tensor in tensors} - {"cpu"})
    if len(accelerators) > 1 or not all(name.startswith("cuda") for name in accelerators):
        raise UnsupportedError(f"the tensors are on {accelerators}; use the CPU or one CUDA device")
    return accelerators[0] if accelerators else "cpu"
