"""Finding the shapes and types inside a graph before it has run, whatever its control flow.

Nodes are traced with sizes that have no values. Where a size depends on data, or differs between branches or between
the iterations of a loop, a new such size stands for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fusewright.dtypes import BOOL, I64, is_integer
from fusewright.errors import Error
from fusewright.frontends.onnx.linking import ordered
from fusewright.frontends.onnx.ops.control import branches_of, loop_body
from fusewright.frontends.onnx.registry import Item, operator_for
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tracing import NameScope
from fusewright.frontends.sketch.sizes import named_size
from fusewright.graph import Stage, Value, constant, iota, placeholder
from fusewright.graph.views import concat, reshape
from fusewright.index import Index, specialise, volume


@dataclass(frozen=True)
class Survey(NameScope):
    """It visits only what leads to a node that is `wanted`."""

    wanted: Callable[[OnnxNode], bool]
    serials: Iterator[int]

    def visit(self, graph: OnnxGraph, arguments: Sequence[Item]) -> None:
        outputs = [name for node in graph.nodes if self._holds_wanted(node) for name in node.outputs if name]
        self.call(ordered(replace(graph, outputs=tuple(outputs))), arguments)

    def _holds_wanted(self, node: OnnxNode) -> bool:
        return self.wanted(node) or any(self.wanted(inner) for graph in node.subgraphs for inner in graph.walk())

    def _add(self, node: OnnxNode, inputs: list[Item]) -> None:
        if node.op in ("If", "Loop"):
            self.items.update(zip(node.outputs, self._branches(node) if node.op == "If" else self._loop(node, inputs)))
        elif implementation := operator_for(node):
            super()._add(node, [self._readable(x) if implementation.reads(n) else x for n, x in enumerate(inputs)])
        else:
            super()._add(node, inputs)

    def _size(self) -> Index:
        return named_size(f"<size {next(self.serials)}>")

    def _readable(self, x: Item) -> Item:
        if not isinstance(x, Value) or x.stage is not Stage.RUN or not is_integer(x.dtype):
            return x
        sizes = [iota((1,), self._size(), x.dtype) for _ in range(specialise(volume(x.shape)))]
        return reshape(concat(sizes), x.shape) if sizes else x

    def _either(self, first: Any, second: Any) -> Any:
        """Return a value whose shape is both of theirs."""
        if not isinstance(first, Value) or not isinstance(second, Value) or first.rank != second.rank:
            return second
        shape = tuple(a if a == b else self._size() for a, b in zip(first.shape, second.shape))
        return placeholder("", shape, first.dtype)

    def _branches(self, node: OnnxNode) -> list[Item]:
        """A branch may be invalid for the inputs that take the other one."""
        found = []
        for branch in branches_of(node):
            with suppress(*[Error] * (not any(map(self.wanted, branch.walk())))):
                found.append(self.call(branch, []))
        return list(map(self._either, found[0], found[-1])) if found else self.call(branch, [])

    def _loop(self, node: OnnxNode, inputs: list[Item]) -> list[Item]:
        def once(states: Sequence[Item]) -> list[Any]:
            return self.call(loop_body(node), [placeholder("", (), I64), constant(True, BOOL), *states])[1:]

        def fixed_sizes(states: Sequence[Item]) -> list[Index]:
            return [n for x in states if isinstance(x, Value) for n in x.shape if isinstance(n, int)]

        states = list(map(self._either, inputs[2:], inputs[2:]))
        while fixed_sizes(wider := list(map(self._either, states, results := once(states)))) != fixed_sizes(states):
            states = wider
        return [*wider, *(placeholder("", (self._size(), *x.shape), x.dtype) for x in results[len(states) :])]
