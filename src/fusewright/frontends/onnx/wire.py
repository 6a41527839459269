"""Protocol Buffers' wire format, read in place.

The protobuf library would copy every weight twice, stop at 2 GB, and take longer to import than a model takes to load.
"""

from typing import Any, TypeAlias

import numpy as np

from fusewright.dtypes import I64, U64, Array, DType
from fusewright.errors import ModelError
from fusewright.frontends.onnx.fields import GraphProto, ModelProto

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}
_LONG_LIST = 256  # NumPy reads the rest of a list this long. The lists of a forest have millions of numbers.

Field: TypeAlias = int | memoryview


def _damaged(what: str) -> ModelError:
    return ModelError(f"the file is damaged or is not an ONNX model: {what}")


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Return the signed 64-bit number at a position, and the position after it."""
    number = 0
    for shift, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return (number + (1 << 63)) % (1 << 64) - (1 << 63), position + shift + 1
    raise _damaged("it is truncated in the middle of a number")


def _repacked(data: memoryview, position: int, tag: int) -> tuple[memoryview, int]:
    """Return the numbers that follow under the same one-byte tag, as one packed field, and the position after them."""
    rest = np.frombuffer(data, np.uint8)[position:]
    if size := _FIXED_SIZES.get(tag & 7):
        ends = np.arange(size, len(rest), size + 1)
    else:
        ends = np.flatnonzero(rest < 0x80)[1::2]
    starts = np.concatenate([[0], ends + 1])
    count = int(np.argmin(np.append(rest[starts[:-1]] == tag, False)))
    return np.delete(rest[: starts[count]], starts[:count]).data, position + int(starts[count])


class Message:
    """The fields of one message, by number. A field that is absent reads as zero or empty."""

    def __init__(self, data: memoryview) -> None:
        self.fields: dict[int, list[Field]] = {}
        position, end = 0, len(data)
        while position < end:  # Most varints are one byte, and reading those here saves a call.
            tag, position = (data[position], position + 1) if data[position] < 0x80 else _varint(data, position)
            kind = tag & 7
            if tag < 8 or kind not in (_VARINT, _SIZED, _FIXED32, _FIXED64):
                raise _damaged(f"it holds an unknown field tag {tag}")
            if kind in _FIXED_SIZES:
                number = _FIXED_SIZES[kind]
            elif position < end and data[position] < 0x80:
                number, position = data[position], position + 1
            else:
                number, position = _varint(data, position)
            field: Field = number
            if kind != _VARINT:
                if not 0 <= number <= end - position:
                    raise _damaged(f"it is truncated, with {end - position} bytes left of a field of {number}")
                field, position = data[position : position + number], position + number
            (fields := self.fields.setdefault(tag >> 3, [])).append(field)
            if len(fields) == _LONG_LIST and tag < 0x80 and kind != _SIZED:
                packed, position = _repacked(data, position, tag)
                fields.append(packed)

    def __contains__(self, number: int) -> bool:
        return number in self.fields

    def _all(self, number: int, kind: type) -> list[Any]:
        fields = self.fields.get(number, [])
        for field in fields:
            if type(field) is not kind:
                raise _damaged(f"field {number} of a message has the wrong type")
        return fields

    def integer(self, number: int) -> int:
        return int(self._all(number, int)[-1]) if number in self.fields else 0

    def blobs(self, number: int) -> list[memoryview]:
        return self._all(number, memoryview)

    def blob(self, number: int) -> memoryview:
        """Joining the parts of a message that is stored in several is the same as merging them."""
        parts = self.blobs(number)
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def texts(self, number: int) -> list[str]:
        return [str(field, "utf-8", "backslashreplace") for field in self.blobs(number)]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if number in self.fields else ""

    def message(self, number: int) -> "Message":
        return Message(self.blob(number))

    def messages(self, number: int) -> list["Message"]:
        return [Message(field) for field in self.blobs(number)]

    def integers(self, number: int) -> Array:
        """Read a repeated integer field, packed or not."""
        fields = self.fields.get(number, [])
        if all(type(field) is int for field in fields):
            return np.array(fields, I64)
        return np.concatenate([np.array([f], I64) if isinstance(f, int) else _unpack(f) for f in fields])

    def floats(self, number: int, dtype: DType) -> Array:
        """Read a repeated floating-point field, packed or not."""
        data = self.blob(number)
        if len(data) % dtype.itemsize:
            raise _damaged("a list of floats is truncated")
        return np.frombuffer(data, dtype)


def _unpack(packed: memoryview) -> Array:
    """Many varints at once: each is a run of 7-bit digits, lowest first, ended by a byte whose top bit is clear."""
    data = np.frombuffer(packed, np.uint8)
    if data.size and data[-1] >= 0x80:
        raise _damaged("a list of integers is truncated")
    ends = np.flatnonzero(data < 0x80)
    lengths = np.diff(ends, prepend=-1)
    numbers = np.zeros(ends.size, U64)
    for digit in range(min(int(lengths.max(initial=0)), 10)):
        longer = lengths > digit
        numbers[longer] |= (data[(ends - lengths + 1 + digit)[longer]] & 0x7F).astype(U64) << np.uint64(7 * digit)
    return numbers.view(I64)


def serialized(model: Any) -> bytes:
    """A ModelProto may have any size. The library refuses over 2 GB at once, so it gets one initializer at a time."""

    def sized(number: int, parts: list[bytes]) -> list[bytes]:
        """Return a field that holds the parts: its tag, their length as a varint, and the parts themselves."""
        length = sum(map(len, parts))
        *low, top = (length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7))
        return [bytes([number << 3 | _SIZED, *(digit | 0x80 for digit in low), top]), *parts]

    def without(message: Any, name: str) -> bytes:
        fields = {field.name: value for field, value in message.ListFields() if field.name != name}
        return bytes(type(message)(**fields).SerializeToString())

    graph = [without(model.graph, "initializer")]
    for tensor in model.graph.initializer:
        graph += sized(GraphProto.initializer, [tensor.SerializeToString()])
    return b"".join([without(model, "graph"), *sized(ModelProto.graph, graph)])
