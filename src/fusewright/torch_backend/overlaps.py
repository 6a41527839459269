"""Graphs that write to an argument which shares memory with another.

PyTorch traces the write for the way in which the first call's arguments overlap, and does not guard on that. So each
call is checked here, and the graph is lowered again for every other way.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.internals import after_tracing, storage_of, views_from_strides, was_written
from fusewright.runtime.recent import Recent

MOST_LOWERINGS = 32  # This many lowerings of one graph are kept.


def written_arguments(module: GraphModule) -> list[int]:
    """Return the places of the arguments whose memory a graph of Dynamo's writes to."""
    fakes = filter(_has_memory, map(after_tracing, module.graph.nodes))
    return _arguments_beneath(module, filter(was_written, fakes))


def _addressed_arguments(module: GraphModule) -> list[int]:
    """Return the places of those that `as_strided` is given an offset into."""
    views = (node for node in module.graph.nodes if getattr(node.target, "__name__", node.target) == "as_strided")
    with_offset = (node for node in views if len(node.args) > 3 or "storage_offset" in node.kwargs)
    return _arguments_beneath(module, map(after_tracing, with_offset))


def _arguments_beneath(module: GraphModule, fakes: Iterable[torch.Tensor]) -> list[int]:
    storages = set(map(storage_of, fakes))
    arguments = enumerate(map(after_tracing, module.graph.find_nodes(op="placeholder")))
    return [place for place, x in arguments if _has_memory(x) and storage_of(x) in storages]


def _has_memory(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


class Overlaps:
    def __init__(
        self, module: GraphModule, lower: Callable[[Sequence[Any]], Callable[..., Any]], examples: Sequence[Any]
    ) -> None:
        self._lower, self._written = lower, written_arguments(module)
        self._addressed = [place for place in _addressed_arguments(module) if place in self._written]
        self._tensors = [place for place, x in enumerate(examples) if _has_memory(x)]
        self._apart = None if self._overlapping(examples) else lower(examples)  # Only this one keeps sizes symbolic.
        self._others: Recent[object, Callable[..., Any]] = Recent(MOST_LOWERINGS)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, *arguments: Any) -> Any:
        overlapping = self._overlapping(arguments)
        if any(arguments[place].storage_offset() and place not in overlapping for place in self._addressed):
            raise UnsupportedError(
                "as_strided gives an offset into a written argument that does not start its storage, which PyTorch "
                "traces as if it did; pass the whole tensor, and slice it inside"
            )
        if not overlapping and self._apart:
            return self._apart(*arguments)
        # Once detached, tensors are views of nothing but their storage, from which PyTorch then makes them again.
        plain = [x.detach() if place in overlapping else x for place, x in enumerate(arguments)]
        layouts = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in plain)
        key = layouts, tuple(overlapping.items())
        if (forward := self._others.get(key)) is None:
            with views_from_strides():
                forward = self._others.put(key, self._lower(plain))
        return forward(*plain)

    def _overlapping(self, arguments: Sequence[Any]) -> dict[int, tuple[int, ...]]:
        """Find where each argument lies, if a write reaches another argument in its storage: the storage's number and
        size, and the offset."""
        storages = [storage_of(arguments[place]) for place in self._tensors]
        if len(set(storages)) == len(storages):
            return {}
        found: dict[int, tuple[int, ...]] = {}
        for place in self._written:
            x, number = arguments[place], storages.index(storage_of(arguments[place]))
            sharers = {n: arguments[n] for n, storage in zip(self._tensors, storages) if storage == storages[number]}
            if any(n != place and _meet(x, other) for n, other in sharers.items()):
                found |= {n: (number, y.untyped_storage().nbytes(), y.storage_offset()) for n, y in sharers.items()}
        return found


def _meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    (a_first, a_end), (b_first, b_end) = _span(a), _span(b)
    return a_first < b_end and b_first < a_end


def _span(x: torch.Tensor) -> tuple[int, int]:
    """Return the first byte that it covers in its storage, and the end."""
    reach = 1 + sum(stride * (extent - 1) for stride, extent in zip(x.stride(), x.shape)) if x.numel() else 0
    return x.storage_offset() * x.itemsize, (x.storage_offset() + reach) * x.itemsize
