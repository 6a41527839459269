"""From a flatbuffer to the structures of `structure`. Nothing else touches the file's bytes."""

import math
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from fusewright.dtypes import F32, I32, I64, Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.snapshot import Snapshot
from fusewright.frontends.tflite import tables
from fusewright.frontends.tflite.constants import Level, Sparsity, unpacked
from fusewright.frontends.tflite.structure import (
    OPEN,
    PACKED_BITS,
    Encoding,
    EntryPoint,
    Subgraph,
    TfliteFile,
    TfliteOperation,
    TfliteTensor,
)
from fusewright.frontends.tflite.tables import array, entries, entry, names_of, numbers, text

_ABSENT = -1  # This stands for an optional operand that is left out.
_DAMAGE = struct.error, IndexError, TypeError, ValueError, OverflowError, AttributeError
# What the schema has gained since the generated accessors were published.
_NEWER_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_BLOCKWISE = 2  # This is one of the schema's kinds of quantization.
_EXTERNAL_BUFFER = 10  # This is the number of a tensor's field.

Tensors = Callable[[int], TfliteTensor]  # This finds the tensors of one subgraph by number.


def parse(file: Snapshot) -> TfliteFile:
    data = file.content()
    if data[4:8].tobytes() != b"TFL3":
        raise ModelError("this is not a TFLite file: it lacks the identifier TFL3")
    try:
        return _Parser(file, data).parse()
    except _DAMAGE as error:
        raise ModelError(f"the TFLite file is truncated or damaged ({error})") from None


class _Parser:
    def __init__(self, file: Snapshot, data: Array) -> None:
        self._file, self._data, self._model = file, data, tflite.Model.GetRootAs(data.data)
        self._operators = list(map(_operator, entries(self._model, "OperatorCodes")))

    def parse(self) -> TfliteFile:
        if not (graphs := entries(self._model, "Subgraphs")):
            raise ModelError("the TFLite file holds no graph")
        tensors = [cache(partial(self._tensor, graph)) for graph in graphs]
        subgraphs = list(map(self._subgraph, graphs, tensors))
        signatures = {}
        for signature in entries(self._model, "SignatureDefs"):
            number = signature.SubgraphIndex()
            inputs, outputs = (
                {text(pair.Name()): tensors[number](pair.TensorIndex()) for pair in entries(signature, side)}
                for side in ("Inputs", "Outputs")
            )
            signatures[text(signature.SignatureKey())] = EntryPoint(subgraphs[number], inputs, outputs)
        return TfliteFile(subgraphs, signatures)

    def _subgraph(self, graph: Any, tensors: Tensors) -> Subgraph:
        operations = [self._operation(operator, tensors) for operator in entries(graph, "Operators")]
        return Subgraph(operations, *(list(map(tensors, numbers(graph, side))) for side in ("Inputs", "Outputs")))

    def _operation(self, operator: Any, tensors: Tensors) -> TfliteOperation:
        op, is_custom = self._operators[operator.OpcodeIndex()]
        inputs = tuple(None if number == _ABSENT else tensors(number) for number in numbers(operator, "Inputs"))
        outputs, intermediates = (tuple(map(tensors, numbers(operator, own))) for own in ("Outputs", "Intermediates"))
        options = self._custom_options(operator) if is_custom else _builtin_options(operator)
        return TfliteOperation(op, is_custom, inputs, outputs, intermediates, options)

    def _custom_options(self, operator: Any) -> dict[str, Any]:
        """Converters write a FlexBuffer map. Anything else stays as the bytes that it is, under the name `options`."""
        start, size = operator.LargeCustomOptionsOffset(), operator.LargeCustomOptionsSize()
        raw = (self._data[start:][:size] if start > 1 else array(operator, "CustomOptions")).tobytes()
        try:
            return dict(flexbuffers.GetRoot(raw).AsMap.Value) if raw else {}
        except (*_DAMAGE, KeyError, RecursionError):
            return {"options": raw}

    def _tensor(self, graph: Any, number: int) -> TfliteTensor:
        table = entry(graph, "Tensors", number)
        name, shape, signature = text(table.Name()), numbers(table, "Shape"), numbers(table, "ShapeSignature")
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {name!r} has the negative shape {list(shape)}")
        limits.check_limit(f"the rank of tensor {name!r}", len(shape), limits.RANK)
        if tables.integer_field(table._tab, _EXTERNAL_BUFFER):
            raise UnsupportedError(f"tensor {name!r} is stored in another file; convert the model to a single file")
        marked = signature if len(signature) == len(shape) else shape
        # Files from before `has_rank` write a scalar and a tensor of unknown rank alike.
        sizes = tuple(OPEN if mark < 0 else n for n, mark in zip(shape, marked)) if shape or table.HasRank() else None
        type_name = (names_of("TensorType") | _NEWER_TYPES).get(table.Type(), str(table.Type()))
        plain = TfliteTensor(number, name, shape, sizes, type_name)
        encoding, data = self._encoding(graph, table.Quantization(), plain), self._elements(table, plain)
        return TfliteTensor(number, name, shape, sizes, type_name, encoding, data, bool(table.IsVariable()))

    def _elements(self, table: Any, tensor: TfliteTensor) -> Callable[[], Array] | None:
        """They are read only when they are traced, which a warm start never does."""
        buffer, count = entry(self._model, "Buffers", table.Buffer()), math.prod(tensor.shape)
        # A file over 2 GB keeps its data behind the flatbuffer.
        raw = self._data[buffer.Offset() :][: buffer.Size()] if buffer.Offset() > 1 else array(buffer, "Data")
        sparsity = _sparsity(table.Sparsity())
        if count and not raw.size and not sparsity:
            return None
        limits.check_limit(f"the size of tensor {tensor.name!r}", count, limits.FOLDED_ELEMENTS)
        content, bits = self._file.part(raw), PACKED_BITS.get(tensor.type_name)

        def read() -> Array:
            stored = content()
            if not sparsity and stored.size != (-(-count * bits // 8) if bits else count * tensor.dtype.itemsize):
                raise ModelError(f"it is {tensor.type_name}{list(tensor.shape)}, but has {stored.size} bytes of data")
            flat = unpacked(stored, tensor.dtype, bits)
            return sparsity.densified(flat, tensor.shape) if sparsity else flat[:count].reshape(tensor.shape)

        return read

    def _encoding(self, graph: Any, table: Any, tensor: TfliteTensor) -> Encoding | None:
        if not table or "INT" not in tensor.type_name:
            return None
        if table.DetailsType() == _BLOCKWISE:
            return self._blockwise(graph, table.Details(), tensor)
        if table.DetailsType():
            raise UnsupportedError(f"tensor {tensor.name!r} is quantized in a custom way; use per-channel scales")
        scale, zero_point = array(table, "Scale").astype(F32), array(table, "ZeroPoint")
        if not scale.any():
            return None
        zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
        ends = np.iinfo(tensor.dtype)
        if not (np.isfinite(scale) & (scale >= 0) & (ends.min <= zero_point) & (zero_point <= ends.max)).all():
            raise ModelError(
                f"tensor {tensor.name!r} has a scale that is not positive, or a zero point outside {ends.dtype}"
            )
        same = (zero_point == zero_point[0]).all()
        return Encoding(scale, (zero_point[:1] if same else zero_point).astype(I32), table.QuantizedDimension())

    def _blockwise(self, graph: Any, details: Any, tensor: TfliteTensor) -> Encoding:
        """The blocks lie along the last axis, and their scales and zero points are other tensors."""

        def parameter(number: int) -> Array:
            table = entry(graph, "Tensors", number)
            own = TfliteTensor(
                number, tensor.name, numbers(table, "Shape"), None, names_of("TensorType").get(table.Type(), "")
            )
            if not (read := self._elements(table, own)):
                raise ModelError(f"the scales and zero points of tensor {tensor.name!r} are not constants")
            return read().reshape(*tensor.shape[:-1], -1)

        scales, zero_points, block = (tables.integer_field(details, number) for number in range(3))
        if block < 1 or tables.unknown_fields(details, 3):
            raise UnsupportedError(f"tensor {tensor.name!r} is quantized in blocks that are not along its last axis")
        zero_point = np.zeros(1, I32) if zero_points == _ABSENT else parameter(zero_points).astype(I32)
        return Encoding(parameter(scales).astype(F32), zero_point, -1, block)


def _operator(code: Any) -> tuple[str, bool]:
    """Return an operator's name, and whether it is a custom one."""
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = names_of("BuiltinOperator").get(number, f"built-in operator {number}")
    return (text(code.CustomCode()), True) if name == "CUSTOM" else (name, False)


def _builtin_options(operator: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        if (number := getattr(operator, f"{union}Type")()) and (raw := getattr(operator, union)()):
            kind = names_of(union).get(number)
            options |= tables.changed_fields(kind, raw) if kind else {f"table {number} of {union}": True}
    return options


def _sparsity(table: Any) -> Sparsity | None:
    def vector(level: Any, field: str) -> Array:
        kind = names_of("SparseIndexVector").get(getattr(level, f"{field}Type")(), "")
        return array(tables.member(kind, getattr(level, field)()), "Values").astype(I64)

    def parsed(level: Any) -> Level:
        if level.Format() == tflite.DimensionType.DENSE:
            return Level(level.DenseSize())
        return Level(level.DenseSize(), vector(level, "ArraySegments"), vector(level, "ArrayIndices"))

    if not table:
        return None
    levels = list(map(parsed, entries(table, "DimMetadata")))
    return Sparsity(numbers(table, "TraversalOrder"), numbers(table, "BlockMap"), levels)
