"""Every private name of PyTorch that Fusewright uses. A new release of PyTorch may need changes here, and only here."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.compiler.config
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._ops import OperatorBase, OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "OperatorBase", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
_SKIPS_GUARDS = getattr(torch.compiler.config, "skip_tensor_guards_with_matching_dict_tags", False)
set_grad_enabled = _C._set_grad_enabled  # Nodes have it as their target.
INFERENCE_SWITCHES = torch.autograd.grad_mode._enter_inference_mode, torch.autograd.grad_mode._exit_inference_mode
native_pad = _C._nn.pad  # Dynamo may have followed `functional.pad` to this.
assert_elements = torch.ops.aten._assert_async.msg
ASSERTIONS = torch.ops.aten._assert_async.default, assert_elements
TRANSFORMS = torch.ops.aten._fft_r2c.default, torch.ops.aten._fft_c2c.default, torch.ops.aten._fft_c2r.default
UNDECLARED_VIEW = torch.ops.aten._unsafe_view.default
storage_of: Callable[[torch.Tensor], int] = _C._storage_id
# These are Inductor's allocators, which take half the time of `torch.empty_strided`.
empty_on_host, empty_on_gpu = _C._dynamo.guards._empty_strided_cpu, _C._dynamo.guards._empty_strided_cuda


def guard_kept_tensors(needed: bool) -> None:
    """Kernels are given only addresses, and rely on PyTorch's guards for sizes, strides and types. Older releases skip
    those of a tensor in a module or a dict while it is the same object, as it is after `module.half()`. The setting
    takes effect when the guards are built, which is right after each graph is compiled."""
    if torch.__version__ < "2.13":
        torch.compiler.config.skip_tensor_guards_with_matching_dict_tags = _SKIPS_GUARDS and not needed


def current_stream(gpu: int) -> int:
    return int(_C._cuda_getCurrentRawStream(gpu))


def definitions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own definitions of operators by simpler ones."""
    return {**decomposition_table, **core_aten_decompositions()}


def is_impure(target: OpOverload) -> bool:
    """Tell whether an operator writes to an argument or draws random numbers."""
    return target._schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags


def lowered(
    module: GraphModule,
    examples: list[Any],
    compiler: Callable[[GraphModule], Any],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Trace Dynamo's graph into ATen operators that write to nothing, and wrap what `compiler` makes of those."""
    lower = aot_autograd(fw_compiler=lambda graph, _: compiler(graph), decompositions=decompositions)
    forward: Callable[..., Any] = lower(module, examples)
    return forward


def views_from_strides() -> Any:
    """Use this to lower a graph whose arguments overlap. PyTorch would otherwise make a result that is a view of one by
    repeating the view's operators on their common storage, which gives other elements."""
    return aot_config.patch(view_replay_for_aliased_outputs=False)


def argument_behind(placeholder: Node) -> int | None:
    """Find this ATen argument among those of Dynamo's graph, unless it stands for a part of one or for several."""
    origin = placeholder.meta["desc"]
    return origin.idx if type(origin) is PlainAOTInput else None


def final_values(module: GraphModule) -> dict[Node, Node]:
    """Map each argument of an ATen graph that the traced code writes to, to the result that PyTorch copies over it."""
    arguments = {node.meta["desc"]: node for node in module.graph.find_nodes(op="placeholder")}
    results = zip(module.graph.output_node().meta["desc"], module.graph.output_node().args[0])
    written = ((what.mutated_input, result) for what, result in results if type(what) is InputMutationAOTOutput)
    return {arguments[what]: result for what, result in written if what in arguments}


def is_module_state(placeholder: Node) -> bool:
    """Tell whether an argument of Dynamo's graph is a parameter or a buffer of a module."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and source.name.rpartition("[")[0].endswith(("._parameters", "._buffers"))


def is_passed_anew(placeholder: Node) -> bool:
    """Tell whether an argument of Dynamo's graph is the call's own, and not found in something that outlives it."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    return bool(re.fullmatch(r"L\['\w+'\](\[\d+\])*|L\['kwargs'\]\['\w+'\]", name))


def after_tracing(node: Any) -> Any:
    """Put a fake tensor in the state in which eager PyTorch would leave the result of a node of Dynamo's graph."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def was_written(fake: torch.Tensor) -> bool:
    return not fake.is_inference() and bool(fake._version)


def hint_of(number: Any) -> Any:
    """Return a symbolic number's value when it was traced. `int` would make PyTorch compile again for any other."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


@contextmanager
def untraced() -> Iterator[None]:
    """While PyTorch traces, tensors inside this block are real and go to PyTorch's kernels, and nothing is recorded."""
    with unset_fake_temporarily(), _disable_current_modes(), no_python_dispatcher():
        yield
