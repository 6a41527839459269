"""From a flatbuffer to plain structures. Nothing else touches the file's bytes."""

import math
import struct
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite

from fusewright.dtypes import F32, I32, SUPPORTED, Array, DType, as_dtype
from fusewright.errors import ModelError, UnsupportedError

ABSENT = -1  # an optional operand that is left out


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = scale * (stored - zero_point), with one pair in all or one for each position along `axis`."""

    scale: Array
    zero_point: Array
    axis: int

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Encoding)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # -1 where the size is open
    dtype: DType
    encoding: Encoding | None
    data: Array | None


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]  # by the schema's accessor names; one that the file leaves out is 0


@dataclass(frozen=True)
class Graph:
    tensors: Mapping[int, Tensor]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@cache
def names_of(enumeration: str) -> dict[int, str]:
    """The members of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(getattr(tflite, enumeration)).items() if isinstance(number, int)}


def parse(data: Array, implemented: Mapping[str, object]) -> Graph:
    """The first subgraph. Any others are further signatures, or serve control flow, which is refused."""
    if data[4:8].tobytes() != b"TFL3":
        raise ModelError("this is not a TFLite file: it lacks the identifier TFL3")
    try:
        model = tflite.Model.GetRootAs(data.data)
        if not model.SubgraphsLength():
            raise ModelError("the TFLite file holds no graph")
        graph = model.Subgraphs(0)
        nodes = tuple(_node(model, graph.Operators(n)) for n in range(graph.OperatorsLength()))
        _check_implemented(nodes, implemented)
        inputs, outputs = _numbers(graph, "Inputs"), _numbers(graph, "Outputs")
        operands = {n for node in nodes for n in node.inputs if n != ABSENT}
        used = {*inputs, *outputs, *operands, *(n for node in nodes for n in node.outputs)}
        tensors = {n: _tensor(model, _entry(graph, "Tensors", n), data) for n in sorted(used)}
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the TFLite file is truncated or damaged ({error})") from None
    return Graph(tensors, nodes, inputs, outputs)


def _check_implemented(nodes: tuple[Node, ...], implemented: Mapping[str, object]) -> None:
    places = defaultdict(list)
    for place, node in enumerate(nodes):
        if node.op not in implemented:
            places[node.op].append(place)
    if places:
        lines = (
            f"\n  {op}: {len(found)} in all, for example operator {found[0]}" for op, found in sorted(places.items())
        )
        raise UnsupportedError(f"the model uses TFLite operators that are not implemented:{''.join(lines)}")


def _entry(table: Any, vector: str, position: int) -> Any:
    """The generated accessors check no bounds."""
    if not 0 <= position < getattr(table, f"{vector}Length")():
        raise IndexError(f"{vector} has no entry {position}")
    return getattr(table, vector)(position)


def _array(table: Any, vector: str) -> Array:
    """The generated accessors give the number 0 for a vector that is absent."""
    return np.asarray(getattr(table, f"{vector}AsNumpy")() if getattr(table, f"{vector}Length")() else [])


def _numbers(table: Any, vector: str) -> tuple[int, ...]:
    return tuple(_array(table, vector).tolist())


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _node(model: Any, operator: Any) -> Node:
    code = _entry(model, "OperatorCodes", operator.OpcodeIndex())
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    op = names_of("BuiltinOperator").get(number, f"built-in operator {number}")
    op = f"custom operator {_text(code.CustomCode())!r}" if op == "CUSTOM" else op
    return Node(op, _numbers(operator, "Inputs"), _numbers(operator, "Outputs"), _options(operator))


def _options(operator: Any) -> dict[str, Any]:
    """Every field of an operator's table of options, read through the accessors that take no argument."""
    options: dict[str, Any] = defaultdict(int)
    kind = getattr(tflite, names_of("BuiltinOptions").get(operator.BuiltinOptionsType(), ""), None)
    if kind and (raw := operator.BuiltinOptions()):
        table = kind()
        table.Init(raw.Bytes, raw.Pos)
        for name, accessor in vars(kind).items():
            if name.endswith("AsNumpy"):
                options[name.removesuffix("AsNumpy")] = _numbers(table, name.removesuffix("AsNumpy"))
            elif hasattr(accessor, "__code__") and accessor.__code__.co_argcount == 1:
                options[name] = accessor(table)
    return options


def _tensor(model: Any, tensor: Any, file: Array) -> Tensor:
    name, shape = _text(tensor.Name()), _numbers(tensor, "Shape")
    type_name = names_of("TensorType").get(tensor.Type(), str(tensor.Type()))
    dtype = as_dtype(type_name.lower()) if type_name.lower() in map(str, SUPPORTED) else None
    if dtype is None or tensor.Sparsity() or tensor.IsVariable():
        what = f"of type {type_name}" if dtype is None else "sparse" if tensor.Sparsity() else "a variable"
        raise UnsupportedError(f"tensor {name!r} is {what}; use a dense float32, float16 or int8 model without state")
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor {name!r} has the negative shape {list(shape)}")
    buffer = _entry(model, "Buffers", tensor.Buffer())
    # A file over 2 GB keeps its data behind the flatbuffer.
    raw = file[buffer.Offset() :][: buffer.Size()] if buffer.Offset() > 1 else _array(buffer, "Data")
    data = None
    if raw.size or 0 in shape:
        if raw.size != math.prod(shape) * dtype.itemsize:
            raise ModelError(f"tensor {name!r} is {dtype}{list(shape)}, but has {raw.size} bytes of data")
        data = np.require(raw.view(dtype) if dtype.kind != "b" else raw != 0, requirements="A").reshape(shape)
    elif len(signature := _numbers(tensor, "ShapeSignature")) == len(shape):
        shape = tuple(-1 if stated < 0 else size for size, stated in zip(shape, signature))
    return Tensor(name, shape, dtype, _encoding(name, tensor.Quantization(), dtype), data)


def _encoding(name: str, table: Any, dtype: DType) -> Encoding | None:
    if not table or dtype.kind not in "iu":
        return None
    if table.DetailsType():
        raise UnsupportedError(f"tensor {name!r} is quantized in blocks or in a custom way; use per-channel scales")
    scale, zero_point = _array(table, "Scale").astype(F32), _array(table, "ZeroPoint")
    if not scale.any():
        return None
    zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
    limits = np.iinfo(dtype)
    if not (np.isfinite(scale) & (scale >= 0) & (limits.min <= zero_point) & (zero_point <= limits.max)).all():
        raise ModelError(f"tensor {name!r} has a scale that is not positive, or a zero point that {dtype} cannot hold")
    same = (zero_point == zero_point[0]).all()
    return Encoding(scale, (zero_point[:1] if same else zero_point).astype(I32), table.QuantizedDimension())
