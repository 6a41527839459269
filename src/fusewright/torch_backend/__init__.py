"""`torch.compile(module, backend="fusewright")`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fusewright.errors import InputError
from fusewright.frontends.torch import internals
from fusewright.frontends.torch.decompositions import decompositions, keep_eager_memory
from fusewright.frontends.torch.tensors import is_fixed
from fusewright.runtime.options import Options
from fusewright.torch_backend.gradients import Gradients
from fusewright.torch_backend.graph import CompiledGraph
from fusewright.torch_backend.inference_mode import InferenceModes
from fusewright.torch_backend.overlaps import Overlaps, written_arguments

# The device is no option, since the tensors say where the work is done.
_OPTIONS = ["freezing", *(field.name for field in fields(Options) if field.name != "device")]


def compile_graph(
    module: GraphModule, examples: Sequence[Any], *, mode: str = "default", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """PyTorch calls this. `options` takes `freezing` and those of `fw.load`, and the mode "max-autotune" tunes."""
    chosen = {"tune": mode.startswith("max-autotune"), **(options or {})}
    if unknown := sorted(chosen.keys() - _OPTIONS):
        raise InputError(f"there is no option {unknown[0]!r}; the options are {_OPTIONS}")
    if (freezing := chosen.pop("freezing", False)) not in (False, True):
        raise InputError(f"freezing must be True or False, not {freezing!r}")
    written = written_arguments(module)
    placeholders = list(enumerate(module.graph.find_nodes(op="placeholder")))
    weights = {place for place, node in placeholders if internals.is_module_state(node)} - set(written)
    tensors = [(place, node) for place, node in placeholders if torch.is_tensor(examples[place])]
    kept = [(place, internals.after_tracing(node)) for place, node in tensors if not internals.is_passed_anew(node)]
    # Frozen weights are checked once, when they are packed, which spares each call hundreds of guards.
    internals.guard_kept_tensors(not all(freezing and place in weights and is_fixed(x) for place, x in kept))
    gradients, modes = Gradients(module, examples, written), InferenceModes(module)
    keep_eager_memory(module)
    lower = partial(_lower, module, weights, freezing, Options(**chosen))
    forward = Overlaps(module, lower, examples).run if written else lower(examples)
    return gradients.around(modes.around(forward))


def _lower(
    module: GraphModule, weights: set[int], freezing: bool, options: Options, examples: Sequence[Any]
) -> Callable[..., Any]:
    graphs: list[CompiledGraph] = []

    def compiler(aten: GraphModule) -> CompiledGraph:
        own = [x for x in aten.graph.find_nodes(op="placeholder") if internals.argument_behind(x) in weights]
        graphs.append(CompiledGraph(aten, own, freezing, options))
        return graphs[0]

    with torch.no_grad():
        forward = internals.lowered(module, list(examples), compiler, decompositions())
    return graphs[0].unwrapped if graphs and _needs_no_wrappers(module, examples, graphs[0]) else forward


def _needs_no_wrappers(module: GraphModule, examples: Sequence[Any], lowered: CompiledGraph) -> bool:
    """PyTorch's wrappers of a lowered graph take tens of microseconds. They unpack tensor subclasses, make views of
    the arguments, and write to those that were changed, each of which is a further result."""
    return (
        lowered.counts == (len(examples), len(module.graph.output_node().args[0]))
        and not lowered.returns_arguments
        and all(type(x) in (torch.Tensor, torch.nn.Parameter, torch.SymInt, int) for x in examples)
    )
