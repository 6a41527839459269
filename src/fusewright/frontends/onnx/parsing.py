"""From the messages of onnx.proto to a model's structure. The numbers are that file's field numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusewright.dtypes import F32
from fusewright.errors import ModelError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.structure import Declared, Function, Graph, Node, Reference, constant_node
from fusewright.frontends.onnx.tensors import Fetch, SparseTensor, Tensor
from fusewright.frontends.onnx.wire import Message

_KINDS = {1: "tensor", 4: "sequence", 5: "map", 7: "opaque", 8: "sparse tensor", 9: "optional"}


def parse_model(data: memoryview, fetch: Fetch) -> tuple[Graph, dict[str, Function]]:
    """The main graph, and the local functions by the name that calls them."""
    if not data:
        raise ModelError("the file is empty")
    model = Message(data)
    if 7 not in model:
        raise ModelError("the file is truncated or is not an ONNX model: it holds no graph")
    parser = Parser(_versions(model, 8), fetch)
    functions = {_qualified(f.text(10), f.text(1), f.text(13)): parser.function(f) for f in model.messages(25)}
    return parser.graph(model.message(7)), functions


def _versions(message: Message, number: int) -> dict[str, int]:
    return {_domain(entry.text(1)): entry.integer(2) for entry in message.messages(number)}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, name: str, overload: str) -> str:
    return (f"{domain}." if _domain(domain) else "") + name + (f":{overload}" if overload else "")


@dataclass(frozen=True)
class Parser:
    versions: Mapping[str, int]
    fetch: Fetch
    depth: int = 0

    def function(self, message: Message) -> Function:
        inner = replace(self, versions={**self.versions, **_versions(message, 9)})
        body = Graph(inner._nodes(message, 7), tuple(message.texts(4)), tuple(message.texts(5)), {})
        return Function(body, {a.text(1): inner.attribute(a) for a in message.messages(11)})

    def graph(self, message: Message) -> Graph:
        limits.check_limit("the nesting of subgraphs", self.depth, limits.NESTING)
        stored = [Tensor(tensor, self.fetch) for tensor in message.messages(5)]
        stored += [SparseTensor(tensor, self.fetch) for tensor in message.messages(15)]
        inputs, outputs = message.messages(11), message.messages(12)
        declared = {info.text(1): _declared(info.message(2)) for info in (*outputs, *inputs)}
        # Old exporters list every weight as an input too.
        weights = {tensor.name for tensor in stored}
        return Graph(
            [*map(constant_node, stored), *self._nodes(message, 1)],
            tuple(name for info in inputs if (name := info.text(1)) not in weights),
            tuple(info.text(1) for info in outputs),
            declared,
        )

    def _nodes(self, message: Message, number: int) -> list[Node]:
        limits.check_limit("the number of nodes", len(message.blobs(number)), limits.NODES)
        return [self._node(node) for node in map(Message, message.blobs(number))]

    def _node(self, node: Message) -> Node:
        domain, outputs = _domain(node.text(7)), tuple(node.texts(2))
        op, name = _qualified(domain, node.text(4), node.text(8)), node.text(3) or next(filter(None, outputs), "")
        if not domain and domain not in self.versions:
            raise ModelError("the file is truncated or incomplete: it does not state its ONNX operator set (opset)")
        attributes = {attribute.text(1): self.attribute(attribute) for attribute in node.messages(5)}
        return Node(op, self.versions.get(domain, 1), name, tuple(node.texts(1)), outputs, attributes)

    def attribute(self, message: Message) -> Any:
        if reference := message.text(21):
            return Reference(reference)
        match message.integer(20):
            case 1:
                return float(message.floats(2, F32)[-1:].sum())
            case 2:
                return message.integer(3)
            case 3:
                return message.text(4)
            case 4:
                return Tensor(message.message(5), self.fetch)
            case 5:
                return replace(self, depth=self.depth + 1).graph(message.message(6))
            case 6:
                return tuple(message.floats(7, F32).tolist())
            case 7:
                return tuple(message.integers(8).tolist())
            case 8:
                return tuple(message.texts(9))
            case 11:
                return SparseTensor(message.message(22), self.fetch)
            case 13:
                return _declared(message.message(14))
        return None  # no implemented operator takes the other kinds


def _declared(message: Message) -> Declared:
    kind = next((kind for number, kind in _KINDS.items() if number in message), "")
    tensor = message.message(1)
    extents = (dim.integer(1) if 1 in dim else dim.text(2) or None for dim in tensor.message(2).messages(1))
    return Declared(kind, tensor.integer(1), tuple(extents) if 2 in tensor else None)
