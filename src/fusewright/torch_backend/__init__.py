"""`torch.compile(module, backend="fusewright")`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from fusewright.errors import InputError, UnsupportedError
from fusewright.frontends.torch.registry import decompositions
from fusewright.runtime.options import Options
from fusewright.torch_backend.graph import CompiledGraph

_OPTIONS = [field.name for field in fields(Options) if field.name != "device"]  # that is where the tensors are


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, mode: str = "default", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point. `options` takes `precision`, `fuse`, `tune` and `threads`; the mode "max-autotune" tunes."""
    if unknown := sorted((options or {}).keys() - _OPTIONS):
        raise InputError(f"there is no option {unknown[0]!r}; the options are {_OPTIONS}")
    settings = Options(**{"tune": mode.startswith("max-autotune"), **(options or {})})
    tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    if tracked:  # the end of a `no_grad` block inside the graph must not turn gradients on again
        for node in _switches_gradients(module):
            module.graph.erase_node(node)
        module.recompile()
    graphs: list[CompiledGraph] = []
    lower = aot_autograd(fw_compiler=partial(_compile_aten, settings, graphs), decompositions=decompositions())
    with torch.no_grad():
        forward: Callable[..., Any] = lower(module, examples)
    if graphs and _needs_no_wrappers(module, examples, graphs[0]):
        forward = graphs[0].run
    return partial(_tracked_call, forward) if tracked else forward


def _compile_aten(
    options: Options, graphs: list[CompiledGraph], module: GraphModule, _: Sequence[Any]
) -> CompiledGraph:
    facts = TracingContext.get().fw_metadata
    weights = [n for n in facts.static_input_indices if not facts.input_info[n].mutates_data]
    graphs.append(CompiledGraph(module, weights, options))
    return graphs[0]


def _switches_gradients(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))


def _needs_no_wrappers(module: GraphModule, examples: Sequence[Any], lowered: CompiledGraph) -> bool:
    """PyTorch's wrappers of a lowered graph take tens of microseconds. They unpack tensor subclasses, set the gradient
    mode, make views, and write to the arguments that were changed, each of which is a further result."""
    return (
        lowered.counts == (len(examples), len(module.graph.output_node().args[0]))
        and lowered.computes_all_results
        and all(type(x) in (torch.Tensor, torch.nn.Parameter, torch.SymInt, int) for x in examples)
        and not _switches_gradients(module)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tracked_call(forward: Callable[..., Any], *arguments: Any) -> Any:
    """People run models without `no_grad`. That works, but the results must not pass for ones with no gradient."""
    with torch.no_grad():
        results = forward(*arguments)
    anchor = torch.empty(0, requires_grad=True)
    return [
        _NoGradient.apply(anchor, [x]) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in results
    ]


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise UnsupportedError(
            "Fusewright compiles for inference and computes no gradients; train with another back end of torch.compile"
        )
