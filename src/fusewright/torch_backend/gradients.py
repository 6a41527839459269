"""People run models without `no_grad`. No gradients are computed, but a tensor says that it has one exactly where eager
PyTorch's would, so that `backward` raises instead of passing over the compiled part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.internals import after_tracing, set_grad_enabled


class Gradients:
    """What a graph of Dynamo's does to autograd. It takes the switches of the gradient mode out of the graph."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], written: Sequence[int]) -> None:
        switches = module.graph.find_nodes(op="call_function", target=set_grad_enabled)
        self._final_mode: bool = switches[-1].args[0] if switches else torch.is_grad_enabled()
        ever_on = torch.is_grad_enabled() or any(node.args[0] for node in switches)
        for node in switches:
            module.graph.erase_node(node)
        module.recompile()
        arguments = list(map(after_tracing, module.graph.find_nodes(op="placeholder")))
        self._written = [place for place in written if ever_on and arguments[place].grad_fn]
        self._results = list(map(_state_of, map(after_tracing, module.graph.output_node().args[0])))
        given = ever_on and any(getattr(x, "requires_grad", False) for x in examples)
        self._matters = given or any(self._results) or self._final_mode != torch.is_grad_enabled()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call, forward) if self._matters else forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, forward: Callable[..., Any], *arguments: Any) -> Any:
        with torch.no_grad():
            results = forward(*arguments)
        with torch.enable_grad():
            for place in self._written:
                _WrittenWithoutGradient.apply(arguments[place], _anchor())
            results = [(restore or _untracked)(x) for restore, x in zip(self._results, results)]
        torch.set_grad_enabled(self._final_mode)
        return results


def _state_of(expected: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Find how to make a result require gradients as the expected one does, if that does."""
    if not getattr(expected, "requires_grad", False):
        return None
    return _computed if expected.grad_fn else _leaf


def _computed(x: torch.Tensor) -> torch.Tensor:
    return _WithoutGradient.apply([x], _anchor())


def _leaf(x: torch.Tensor) -> torch.Tensor:
    return x if x.requires_grad else x.requires_grad_()


def _untracked(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x


def _anchor() -> torch.Tensor:
    return torch.empty(0, requires_grad=True)


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(_: Any, hidden: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        """Inside a list, the tensor is no input to autograd, which would forbid writes to an alias of one."""
        return hidden[0].detach()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise UnsupportedError(
            "Fusewright compiles for inference and computes no gradients; train with another back end of torch.compile"
        )


class _WrittenWithoutGradient(_WithoutGradient):
    @staticmethod
    def forward(context: Any, written: Any, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(written)
        return written
