"""The structure of an ONNX model: graphs of nodes that refer to values by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fusewright.errors import Error, ModelError
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.graph import Value

SEED = "<seed>"  # Every scope has this value, an int64 scalar that is drawn anew each time a graph runs.


@dataclass(frozen=True)
class Reference:
    """Inside a function, this stands for an attribute that the call supplies."""

    name: str


@dataclass(frozen=True, eq=False)
class OnnxNode:
    op: str  # The domain stands in front, unless it is the standard one.
    version: int  # This is the version of that domain's operator set.
    name: str
    inputs: tuple[str, ...]  # One that is left out is "", here and in `outputs`.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    function: Callable[..., Any] | None = None  # A stage of an expanded operator computes this.

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"

    @cached_property
    def subgraphs(self) -> list[OnnxGraph]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, OnnxGraph)]

    @cached_property
    def uses(self) -> list[str]:
        """A node uses its inputs, and what its subgraphs take from the scope around them."""
        return [name for name in self.inputs if name] + [name for graph in self.subgraphs for name in graph.captures]


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    """Stored tensors are Constant nodes like any other, so every value is an input, a capture or a node's output."""

    nodes: Sequence[OnnxNode]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    declared: Mapping[str, Declared]
    unused: Sequence[OnnxNode] = ()  # No output needs these, so they were dropped.

    @cached_property
    def captures(self) -> list[str]:
        """The names that it uses but does not define."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = dict.fromkeys([*(name for node in self.nodes for name in node.uses), *self.outputs])
        return [name for name in used if name not in defined]

    def walk(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


@dataclass(frozen=True)
class Declared:
    """What a file says about a value's type."""

    kind: str  # This is "tensor", "sequence" and so on, or "" if the file says nothing.
    element_type: int
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class LocalFunction:
    body: OnnxGraph
    defaults: Mapping[str, Any]


def constant_node(tensor: StoredTensor) -> OnnxNode:
    return OnnxNode("Constant", 13, tensor.name, (), (tensor.name,), {"value": tensor})


def with_subgraphs(node: OnnxNode, change: Callable[[OnnxGraph], OnnxGraph]) -> OnnxNode:
    if not node.subgraphs:
        return node
    return replace(
        node, attributes={k: change(a) if isinstance(a, OnnxGraph) else a for k, a in node.attributes.items()}
    )


@contextmanager
def blaming(node: OnnxNode, inputs: Sequence[object] = ()) -> Iterator[None]:
    """Name the node in errors. An operator need not check each rank and length that it relies on: where a file breaks
    the specification, taking its operands apart fails here."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{node}: {error}") from error.__cause__
    except (ValueError, LookupError, TypeError, ArithmeticError, MemoryError) as error:
        operands = [item for item in inputs if isinstance(item, Value)]
        raise ModelError(f"{node}: its attributes or its inputs {operands} are not valid for it ({error})") from error
