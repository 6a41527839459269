"""From the messages of onnx.proto to a model's structure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusewright.dtypes import F32
from fusewright.errors import ModelError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.fields import (
    AttributeProto,
    AttributeType,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from fusewright.frontends.onnx.files import Files
from fusewright.frontends.onnx.structure import Declared, LocalFunction, OnnxGraph, OnnxNode, Reference, constant_node
from fusewright.frontends.onnx.tensors import SparseTensor, StoredTensor
from fusewright.frontends.onnx.wire import Message

_KINDS = {
    TypeProto.tensor_type: "tensor",
    TypeProto.sequence_type: "sequence",
    TypeProto.map_type: "map",
    TypeProto.opaque_type: "opaque",
    TypeProto.sparse_tensor_type: "sparse tensor",
    TypeProto.optional_type: "optional",
}


def parse_model(files: Files) -> tuple[OnnxGraph, dict[str, LocalFunction]]:
    """Return the main graph, and the local functions by the name that calls them."""
    if not files.model.size:
        raise ModelError("the file is empty")
    model = Message(files.model.content().data)
    if ModelProto.graph not in model:
        raise ModelError("the file is truncated or is not an ONNX model: it holds no graph")
    parser = Parser(_versions(model.messages(ModelProto.opset_import)), files)
    functions = {}
    for function in model.messages(ModelProto.functions):
        names = map(function.text, (FunctionProto.domain, FunctionProto.name, FunctionProto.overload))
        functions[_qualified(*names)] = parser.function(function)
    return parser.graph(model.message(ModelProto.graph)), functions


def _versions(imports: list[Message]) -> dict[str, int]:
    return {_domain(x.text(OperatorSetIdProto.domain)): x.integer(OperatorSetIdProto.version) for x in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, name: str, overload: str) -> str:
    return (f"{domain}." if _domain(domain) else "") + name + (f":{overload}" if overload else "")


@dataclass(frozen=True)
class Parser:
    versions: Mapping[str, int]  # Each domain has the version of its operator set here.
    files: Files
    depth: int = 0  # This counts the subgraphs that are open.

    def function(self, message: Message) -> LocalFunction:
        inner = replace(self, versions={**self.versions, **_versions(message.messages(FunctionProto.opset_import))})
        inputs, outputs = tuple(message.texts(FunctionProto.input)), tuple(message.texts(FunctionProto.output))
        body = OnnxGraph(inner._nodes(message.blobs(FunctionProto.node)), inputs, outputs, {})
        return LocalFunction(body, inner._attributes(message.messages(FunctionProto.attribute_proto)))

    def graph(self, message: Message) -> OnnxGraph:
        limits.check_limit("the nesting of subgraphs", self.depth, limits.NESTING)
        stored = [StoredTensor(tensor, self.files) for tensor in message.messages(GraphProto.initializer)]
        stored += [SparseTensor(tensor, self.files) for tensor in message.messages(GraphProto.sparse_initializer)]
        inputs, outputs = message.messages(GraphProto.input), message.messages(GraphProto.output)
        declared = {x.text(ValueInfoProto.name): _declared(x.message(ValueInfoProto.type)) for x in (*outputs, *inputs)}
        # Old exporters list every weight as an input too.
        weights = {tensor.name for tensor in stored}
        return OnnxGraph(
            [*map(constant_node, stored), *self._nodes(message.blobs(GraphProto.node))],
            tuple(name for info in inputs if (name := info.text(ValueInfoProto.name)) not in weights),
            tuple(info.text(ValueInfoProto.name) for info in outputs),
            declared,
        )

    def _nodes(self, encoded: list[memoryview]) -> list[OnnxNode]:
        limits.check_limit("the number of nodes", len(encoded), limits.NODES)
        return [self._node(node) for node in map(Message, encoded)]

    def _node(self, node: Message) -> OnnxNode:
        domain = _domain(node.text(NodeProto.domain))
        if not domain and domain not in self.versions:
            raise ModelError("the file is truncated or incomplete: it does not state its ONNX operator set (opset)")
        op = _qualified(domain, node.text(NodeProto.op_type), node.text(NodeProto.overload))
        inputs, outputs = tuple(node.texts(NodeProto.input)), tuple(node.texts(NodeProto.output))
        name = node.text(NodeProto.name) or next(filter(None, outputs), "")
        attributes = self._attributes(node.messages(NodeProto.attribute))
        return OnnxNode(op, self.versions.get(domain, 1), name, inputs, outputs, attributes)

    def _attributes(self, messages: list[Message]) -> dict[str, Any]:
        return {message.text(AttributeProto.name): self.attribute(message) for message in messages}

    def attribute(self, message: Message) -> Any:
        if reference := message.text(AttributeProto.ref_attr_name):
            return Reference(reference)
        match message.integer(AttributeProto.type):
            case AttributeType.FLOAT:
                return float(message.floats(AttributeProto.f, F32)[-1]) if message.blob(AttributeProto.f) else 0.0
            case AttributeType.INT:
                return message.integer(AttributeProto.i)
            case AttributeType.STRING:
                return message.text(AttributeProto.s)
            case AttributeType.TENSOR:
                return StoredTensor(message.message(AttributeProto.t), self.files)
            case AttributeType.GRAPH:
                return replace(self, depth=self.depth + 1).graph(message.message(AttributeProto.g))
            case AttributeType.FLOATS:
                return tuple(message.floats(AttributeProto.floats, F32).tolist())
            case AttributeType.INTS:
                return tuple(message.integers(AttributeProto.ints).tolist())
            case AttributeType.STRINGS:
                return tuple(message.texts(AttributeProto.strings))
            case AttributeType.SPARSE_TENSOR:
                return SparseTensor(message.message(AttributeProto.sparse_tensor), self.files)
            case AttributeType.TYPE_PROTO:
                return _declared(message.message(AttributeProto.tp))
        return None  # No implemented operator takes the other kinds.


def _declared(message: Message) -> Declared:
    kind = next((kind for number, kind in _KINDS.items() if number in message), "")
    tensor = message.message(TypeProto.tensor_type)
    dims = tensor.message(TypeProto.TensorType.shape).messages(TensorShapeProto.dim)
    shape = tuple(map(_extent, dims)) if TypeProto.TensorType.shape in tensor else None
    return Declared(kind, tensor.integer(TypeProto.TensorType.elem_type), shape)


def _extent(dim: Message) -> int | str | None:
    if TensorShapeProto.Dimension.dim_value in dim:
        return dim.integer(TensorShapeProto.Dimension.dim_value)
    return dim.text(TensorShapeProto.Dimension.dim_param) or None
