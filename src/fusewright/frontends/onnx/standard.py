"""What the `onnx` package knows: the function bodies that define many operators in terms of others, and types.

It takes longer to import than most models take to load, so only those that need it do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.dtypes import U8
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.expansion import expanded
from fusewright.frontends.onnx.files import Files
from fusewright.frontends.onnx.linking import instantiate
from fusewright.frontends.onnx.parsing import Parser
from fusewright.frontends.onnx.registry import Item, check_attributes, operator_for
from fusewright.frontends.onnx.structure import LocalFunction, OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import ELEMENT_TYPES
from fusewright.frontends.onnx.wire import Message
from fusewright.frontends.snapshot import Snapshot
from fusewright.graph import Value

NEWEST_OPSET = 29


def _schema(node: OnnxNode) -> Any:
    from onnx import defs

    domain, _, op = node.op.rpartition(".")
    version = min(node.version, NEWEST_OPSET)
    return defs.get_schema(op, version, domain) if version > 0 and defs.has(op, version, domain) else None


def is_implemented(node: OnnxNode) -> bool:
    """Either an operator of ours or a function body of ONNX's may implement a node."""
    if operator_for(node):
        return True
    schema = _schema(node)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_body(node: OnnxNode, inputs: Sequence[Item]) -> OnnxGraph:
    """Return the graph that ONNX defines a node to mean, for inputs of these types."""
    from onnx import helper

    def type_of(item: Item) -> bytes:
        if not isinstance(item, Value):
            return b""
        code = next(code for code, dtype in ELEMENT_TYPES.items() if dtype == item.dtype)
        shape = [n if isinstance(n, int) else None for n in item.shape]
        return bytes(helper.make_tensor_type_proto(code, shape).SerializeToString())

    if not is_implemented(node):
        raise UnsupportedError("this operator is not implemented")
    schema = _schema(node)
    check_attributes(node.attributes, schema.attributes)
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(_version_for(schema.function_opset_versions, node))
    else:
        names = (node.op.rpartition(".")[2], node.inputs, node.outputs)
        described = helper.make_node(*names, **{k: a for k, a in node.attributes.items() if a != ()})
        version = _version_for(schema.context_dependent_function_opset_versions, node)
        build = schema.get_context_dependent_function_with_opset_version
        try:
            encoded = build(version, described.SerializeToString(), [type_of(item) for item in inputs])
        except Exception as error:  # Its exceptions have no common base.
            raise ModelError(str(error)) from None
    if not encoded:
        raise UnsupportedError("it is not implemented for these attributes and input types")
    parser = Parser({"": node.version}, Files(Snapshot(np.frombuffer(encoded, U8)), _no_external_data))
    function = parser.function(Message(memoryview(encoded)))
    stated = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    defaults = {a.name: parser.attribute(Message(memoryview(a.SerializeToString()))) for a in stated}
    return expanded(instantiate(LocalFunction(function.body, {**defaults, **function.defaults}), node, f"<{node.op}>"))


def _version_for(versions: Sequence[int], node: OnnxNode) -> int:
    return max((version for version in versions if version <= node.version), default=min(versions))


def _no_external_data(location: str) -> Any:
    raise AssertionError(f"a standard function refers to the file {location!r}")


def inferred_types(model: memoryview) -> dict[str, int]:
    """Return the element types of a model's intermediate values, as far as ONNX can infer them."""
    from onnx import shape_inference

    try:
        graph = shape_inference.infer_shapes(bytes(model)).graph
    except Exception:  # They have no common base, and tracing will say what is wrong.
        return {}
    types, graphs = dict[str, int](), [graph]
    for graph in graphs:  # The list grows as subgraphs are found.
        types |= {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return types
