"""Compiled code may switch `torch.inference_mode` on or off for a block, and tensors that it makes there say so."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fusewright.frontends.torch import internals


class InferenceModes:
    """It takes the switches out of a graph of Dynamo's, since PyTorch cannot lower a view between them."""

    def __init__(self, module: GraphModule) -> None:
        self._results: list[bool | None] = []  # None stands for the caller's mode.
        switches = [node for node in module.graph.nodes if node.target in internals.INFERENCE_SWITCHES]
        if not switches:
            return
        modes, made_in = [None], dict[int, bool | None]()  # A view has the mode of the memory that it shows.
        for node in module.graph.nodes:
            if node in switches:
                modes = [*modes, node.args[0]] if node.target is internals.INFERENCE_SWITCHES[0] else modes[:-1]
            for x in filter(torch.is_tensor, internals.tree_leaves(internals.after_tracing(node))):
                made_in.setdefault(internals.storage_of(x), modes[-1])
        results = map(internals.after_tracing, module.graph.output_node().args[0])
        self._results = [made_in[internals.storage_of(x)] if torch.is_tensor(x) else None for x in results]
        for node in reversed(switches):
            module.graph.erase_node(node)
        module.recompile()

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call, forward) if any(mode is not None for mode in self._results) else forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, forward: Callable[..., Any], *arguments: Any) -> list[Any]:
        return list(map(_in_mode, forward(*arguments), self._results))


def _in_mode(x: Any, mode: bool | None) -> Any:
    """Return a tensor on the same memory."""
    if mode is None or mode == x.is_inference():
        return x
    with torch.inference_mode(mode):
        x = x.resolve_conj().resolve_neg()
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
