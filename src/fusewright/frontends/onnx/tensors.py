"""The tensors stored in a model, and the files that hold the large ones."""

import math
import re
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from fusewright import dtypes as t
from fusewright.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.fields import SparseTensorProto, StringStringEntryProto, TensorProto
from fusewright.frontends.onnx.files import Files
from fusewright.frontends.onnx.wire import Message
from fusewright.graph import Value, constant

ELEMENT_TYPES: dict[int, DType | str] = {
    1: t.F32, 2: t.U8, 3: t.I8, 4: t.U16, 5: t.I16, 6: t.I32, 7: t.I64, 9: t.BOOL, 10: t.F16, 11: t.F64, 12: t.U32,
    13: t.U64, 16: t.BF16,
}  # fmt: skip
_OTHER_TYPES = {
    8: "string", 14: "complex64", 15: "complex128", 17: "float8e4m3fn", 18: "float8e4m3fnuz", 19: "float8e5m2",
    20: "float8e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4e2m1", 24: "float8e8m0", 25: "uint2", 26: "int2",
    27: "float6e2m3", 28: "float6e3m2",
}  # fmt: skip
STRING = 8
NIBBLES = {21: t.U8, 22: t.I8}  # 4-bit weights become bytes, which is right as long as they are only dequantized.
_LISTS = {  # The elements of any other type are listed in int32_data.
    t.F32: TensorProto.float_data,
    t.F64: TensorProto.double_data,
    t.I64: TensorProto.int64_data,
    t.U32: TensorProto.uint64_data,
    t.U64: TensorProto.uint64_data,
}


def element_type(code: int) -> DType:
    if code in _OTHER_TYPES:
        names = sorted(map(str, ELEMENT_TYPES.values()))
        raise UnsupportedError(f"element type {_OTHER_TYPES[code]} is not implemented; use one of {names}")
    if code not in ELEMENT_TYPES:
        raise ModelError(f"{code} is not the number of an ONNX element type")
    return t.as_dtype(ELEMENT_TYPES[code])


def stash_of(x: Value, stash_type: int) -> DType:
    """A node's intermediate values have the type that it asks for, but never one less precise than arithmetic."""
    return t.promote(t.promote(x.dtype, t.F32), element_type(stash_type))


def _checked_shape(dims: Array, name: str) -> tuple[int, ...]:
    limits.check_limit(f"the rank of tensor {name!r}", dims.size, limits.RANK)
    shape = tuple(dims.tolist())
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor {name!r} has a negative size in its shape {list(shape)}")
    limits.check_limit(f"the size of tensor {name!r}", math.prod(max(n, 1) for n in shape), limits.ELEMENTS)
    return shape


class StoredTensor:
    """A TensorProto. Its elements stay where the file has them, and become a graph value when traced."""

    _value: weakref.ref[Value] | None = None
    texts: Sequence[str] = ()  # A tensor of strings has its elements here.

    def __init__(self, message: Message, files: Files) -> None:
        self.name, self._code = message.text(TensorProto.name), message.integer(TensorProto.data_type)
        self.shape = _checked_shape(message.integers(TensorProto.dims), self.name)
        self.is_packed = self._code in NIBBLES
        count = math.prod(self.shape)
        if self._code == STRING:
            self.texts = message.texts(TensorProto.string_data)
            if len(self.texts) != count:
                raise ModelError(
                    f"tensor {self.name!r} holds {len(self.texts)} strings, but its shape is {list(self.shape)}"
                )
        if self._code in _OTHER_TYPES and not self.is_packed:
            return  # It is an error only if something uses the tensor.
        self._size = -(-count // 2) if self.is_packed else count * self._dtype.itemsize
        if message.integer(TensorProto.data_location):
            self._data, size = self._external(message.messages(TensorProto.external_data), files)
        else:
            inline = self._inline(message, self._dtype)
            self._data, size = files.model.part(inline), inline.size
        if size != self._size:
            raise ModelError(
                f"tensor {self.name!r} holds {size} bytes, but shape {list(self.shape)} takes {self._size}"
            )

    @property
    def _dtype(self) -> DType:
        return NIBBLES[self._code] if self.is_packed else element_type(self._code)

    def _inline(self, message: Message, dtype: DType) -> Array:
        """Read the raw data, or else the list of numbers that the element type uses."""
        if TensorProto.raw_data in message:
            return np.frombuffer(message.blob(TensorProto.raw_data), t.U8)
        field = _LISTS.get(dtype, TensorProto.int32_data)
        if dtype in (t.F32, t.F64):
            return message.floats(field, dtype).view(t.U8)
        return message.integers(field).astype(f"u{dtype.itemsize}").view(t.U8)

    def _external(self, pairs: list[Message], files: Files) -> tuple[Callable[[], Array], int]:
        entries = {pair.text(StringStringEntryProto.key): pair.text(StringStringEntryProto.value) for pair in pairs}
        location, offset, length = (entries.get(key, "") for key in ("location", "offset", "length"))
        if not re.fullmatch("[0-9]{,19} [0-9]{,19}", f"{offset} {length}"):
            raise ModelError(f"the offset {offset!r} and length {length!r} of tensor {self.name!r} must be counts")
        file, start = files.external(location), int(offset or 0)
        end = start + (int(length or 0) or self._size)  # onnx and onnxruntime read a length of 0 as none.
        if end > file.size:
            raise ModelError(
                f"external data {location!r} is too short: tensor {self.name!r} ends at byte {end} of {file.size}"
            )
        return lambda: file.content()[start:end], end - start

    def array(self) -> Array:
        dtype, data = self._dtype, self._data()
        if self.is_packed:  # Shifting down from the top of a byte extends the sign.
            pairs = np.stack([data << 4, data], axis=-1).view(dtype) >> 4
            return pairs.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)
        return (data != 0 if dtype == t.BOOL else data.view(dtype)).reshape(self.shape)

    def pairs(self) -> Value | None:
        """Return a tensor of 4-bit elements as it is stored, two to a byte, if its rows end with their bytes."""
        if not self.shape or self.shape[-1] % 2:
            return None
        return constant(self._data().view(self._dtype).reshape(*self.shape[:-1], self.shape[-1] // 2))

    @property
    def value(self) -> Value:
        """It is remembered weakly, since it keeps its whole file in memory."""
        if (value := self._value() if self._value else None) is None:
            self._value = weakref.ref(value := constant(self.array()))
        return value


class SparseTensor(StoredTensor):
    """A SparseTensorProto: values, with their row-major positions or their coordinates."""

    def __init__(self, message: Message, files: Files) -> None:
        self._values = StoredTensor(message.message(SparseTensorProto.values), files)
        self._indices = StoredTensor(message.message(SparseTensorProto.indices), files)
        self.name, self.is_packed = self._values.name, self._values.is_packed
        self.shape = _checked_shape(message.integers(SparseTensorProto.dims), self.name)

    def pairs(self) -> None:
        return None

    def array(self) -> Array:
        values, indices = self._values.array(), self._indices.array()
        dense = np.zeros(self.shape, values.dtype)
        indexed = dense.reshape(-1) if indices.ndim == 1 else dense
        if values.shape != indices.shape[:1] or indices.shape[1:] not in ((), (dense.ndim,)):
            raise ModelError(f"its values of shape {list(values.shape)} do not fit indices of {list(indices.shape)}")
        if not np.all((indices >= 0) & (indices < indexed.shape)):
            raise ModelError(f"an index of its values lies outside its shape {list(self.shape)}")
        indexed[tuple(np.atleast_2d(indices.T))] = values
        return dense
