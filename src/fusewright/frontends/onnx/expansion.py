"""Operators that stand for several nodes, because the host has to act between their stages.

NonZero, say, is one stage that lists the coordinates and counts them, and another that cuts the result to that count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import Size, check_attributes, stage
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode, blaming, with_subgraphs
from fusewright.graph import Value
from fusewright.graph.views import normalize_axis, section


@dataclass
class Stages:
    """Collects the nodes that replace one node. They keep its name, for errors and reports."""

    node: OnnxNode
    is_last: bool = False  # No other node uses the results of a last one.
    nodes: list[OnnxNode] = field(default_factory=list)
    numbers: "count[int]" = field(default_factory=count)
    understood: set[str] = field(default_factory=set)

    def names(self, how_many: int) -> list[str]:
        return [f"<{''.join(self.node.outputs)} {next(self.numbers)}>" for _ in range(how_many)]

    def inputs(self, how_many: int) -> list[str]:
        """Return the node's inputs, with "" for those left out."""
        if len(self.node.inputs) > how_many:
            raise ModelError(f"it has {len(self.node.inputs)} inputs, but takes at most {how_many}")
        return [*self.node.inputs, *[""] * (how_many - len(self.node.inputs))]

    def attribute(self, name: str, default: Any) -> Any:
        self.understood.add(name)
        if type(found := self.node.attributes.get(name, default)) is not type(default):
            raise ModelError(f"its attribute {name!r} has the wrong type")
        return found

    def add(self, function: Callable[..., Any], *inputs: str, results: int = 1, **attributes: Any) -> list[str]:
        """A stage is written like an operator. It also receives those of the node's attributes that it names."""
        own = {name: a for name, a in self.node.attributes.items() if name in stage(function).parameters}
        self.understood.update(own)
        outputs = self.names(results)
        self.nodes.append(
            replace(self.node, inputs=inputs, outputs=tuple(outputs), attributes=own | attributes, function=function)
        )
        return outputs

    def inner(self) -> "Stages":
        return replace(self, nodes=[])


def first(x: Value, count: Size, *, along: int = 0) -> Value:
    """This is the last stage of an operator whose result's size depends on data."""
    axis = normalize_axis(along, x.rank)
    return x if x.shape[axis] == 0 else section(x, axis, 0, count)


Expansion: TypeAlias = Callable[[Stages], Sequence[str]]  # An expansion returns the names of the results.

EXPANSIONS: dict[str, Expansion] = {}


def expansion(*names: str) -> Callable[[Expansion], Expansion]:
    def register(function: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(names, function))
        return function

    return register


def expanded(graph: OnnxGraph) -> OnnxGraph:
    nodes, used = [], {name for node in graph.nodes for name in node.uses}
    for node in graph.nodes:
        node = with_subgraphs(node, expanded)
        nodes += _stages_of(node, used.isdisjoint(node.outputs)) if node.op in EXPANSIONS else [node]
    return replace(graph, nodes=nodes)


def _stages_of(node: OnnxNode, is_last: bool) -> list[OnnxNode]:
    with blaming(node):
        results = EXPANSIONS[node.op](stages := Stages(node, is_last))
        check_attributes(node.attributes, stages.understood)
        if any(node.outputs[len(results) :]):
            raise ModelError(f"it lists {len(node.outputs)} outputs, but has only {len(results)}")
    final = {result: output for result, output in zip(results, node.outputs) if output}

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(final.get(name, name) for name in names)

    return [replace(stage, inputs=renamed(stage.inputs), outputs=renamed(stage.outputs)) for stage in stages.nodes]
