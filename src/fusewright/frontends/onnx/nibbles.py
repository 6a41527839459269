"""Tensors of 4-bit integers. A graph holds each element in a byte, so only some operators can be trusted with them."""

from dataclasses import replace

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.ops.microsoft_quantized import gather_nibbles
from fusewright.frontends.onnx.ops.quantization import quantize_to_nibbles
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode, with_subgraphs
from fusewright.frontends.onnx.tensors import NIBBLES, StoredTensor

_MOVING = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
_WIDENING = {"DequantizeLinear", "Cast", "Shape", "Size"}


def with_nibbles(graph: OnnxGraph, outer: dict[str, StoredTensor | None] | None = None) -> OnnxGraph:
    """Switch to the forms of operators that mind the width, once it is clear that no others see such tensors.

    `outer` has those of the graphs around it, each with its stored form if there is one."""
    narrow = dict(outer or {})

    def fitted(node: OnnxNode) -> OnnxNode:
        op, given = node.op.removeprefix("com.microsoft."), [name for name in node.inputs if name in narrow]
        stored = next((x for x in node.attributes.values() if isinstance(x, StoredTensor) and x.is_packed), None)
        if stored or (given and op in _MOVING):
            narrow[node.outputs[0]] = stored if op == "Constant" else None
        elif op == "QuantizeLinear" and (given or node.attributes.get("output_dtype") in NIBBLES):
            narrow[node.outputs[0]] = None
            return replace(node, function=quantize_to_nibbles)
        elif given and op == "GatherBlockQuantized" and (table := narrow.get(node.inputs[0])):
            attributes = {**node.attributes, "table": table}
            return replace(node, inputs=node.inputs[1:], attributes=attributes, function=gather_nibbles)
        elif given and op not in _WIDENING:
            raise _refusal(given[0])
        return with_subgraphs(node, lambda subgraph: with_nibbles(subgraph, narrow))

    nodes = list(map(fitted, graph.nodes))
    if returned := [name for name in graph.outputs if name in narrow]:
        raise _refusal(returned[0])
    return replace(graph, nodes=nodes)


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name!r} has 4-bit elements, which can only be rearranged, looked up and dequantized")
