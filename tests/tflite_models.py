"""TFLite files of one operator, written with LiteRT's own schema classes and run by its interpreter."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
import pytest

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
interpreter = pytest.importorskip("ai_edge_litert.interpreter")


@dataclass
class Tensor:
    array: np.ndarray  # of a result, only the type counts
    given: bool = False  # an input of the model, not a constant
    scale: object = None
    zero_point: object = 0
    axis: int = 0


def build(op, operands, results, options_name=None, **options):
    model, graph, node, code = schema.ModelT(), schema.SubGraphT(), schema.OperatorT(), schema.OperatorCodeT()
    model.version, model.subgraphs, model.operatorCodes, model.buffers = 3, [graph], [code], [schema.BufferT()]
    code.builtinCode = getattr(schema.BuiltinOperator, op)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if op == "BROADCAST_TO" else 1  # the oldest that LiteRT has
    graph.operators, graph.tensors = [node], []
    for number, tensor in enumerate([*operands, *results]):
        entry = schema.TensorT()
        entry.name, entry.shape = f"t{number}", list(tensor.array.shape)
        entry.type = getattr(schema.TensorType, tensor.array.dtype.name.upper())
        if number < len(operands) and not tensor.given:
            entry.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(tensor.array.tobytes(), np.uint8)
        if tensor.scale is not None:
            entry.quantization = encoding = schema.QuantizationParametersT()
            encoding.scale, encoding.quantizedDimension = np.ravel(tensor.scale).tolist(), tensor.axis
            encoding.zeroPoint = [tensor.zero_point] * len(encoding.scale)
        graph.tensors.append(entry)
    node.inputs, graph.inputs = list(range(len(operands))), [n for n, x in enumerate(operands) if x.given]
    node.outputs = graph.outputs = list(range(len(operands), len(graph.tensors)))
    if options_name:
        node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options_name}Options")
        node.builtinOptions = getattr(schema, f"{options_name}OptionsT")()
        assert options.keys() <= vars(node.builtinOptions).keys()
        vars(node.builtinOptions).update(options)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run_litert(content, arrays, resolver="BUILTIN_REF"):
    kind = interpreter.OpResolverType[resolver]
    session = interpreter.Interpreter(model_content=content, experimental_op_resolver_type=kind)
    session.allocate_tensors()
    for detail, array in zip(session.get_input_details(), arrays):
        session.set_tensor(detail["index"], array)
    session.invoke()
    return [session.get_tensor(detail["index"]) for detail in session.get_output_details()]
