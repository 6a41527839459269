"""Help with the accessors that are generated from TFLite's schema."""

import re
import sys
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
import tflite

from fusewright.dtypes import Array

_FIRST_SLOT = 4  # A table's list of offsets opens with two sizes, and then takes two bytes for each field.


@cache
def names_of(enumeration: str) -> dict[int, str]:
    """Return the members of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(getattr(tflite, enumeration)).items() if isinstance(number, int)}


def entry(table: Any, vector: str, position: int) -> Any:
    """The generated accessors check no bounds."""
    if not 0 <= position < getattr(table, f"{vector}Length")():
        raise IndexError(f"{vector} has no entry {position}")
    return getattr(table, vector)(position)


def entries(table: Any, vector: str) -> list[Any]:
    return list(map(getattr(table, vector), range(getattr(table, f"{vector}Length")())))


def array(table: Any, vector: str) -> Array:
    """The generated accessors give the number 0 for a vector that is absent."""
    found = getattr(table, f"{vector}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.empty(0, np.uint8)


def numbers(table: Any, vector: str) -> tuple[Any, ...]:
    return tuple(array(table, vector).tolist())


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def member(kind: str, raw: Any) -> Any:
    """Return the member of a union, as the table of that name."""
    table = getattr(tflite, kind)()
    table.Init(raw.Bytes, raw.Pos)
    return table


def integer_field(raw: Any, number: int) -> int:
    """Read a field that is newer than the generated accessors."""
    return int(raw.GetSlot(_FIRST_SLOT + 2 * number, 0, flatbuffers.number_types.Int32Flags))


def unknown_fields(raw: Any, known: int) -> list[int]:
    """Return the numbers of those fields, beyond the first so many, that a table has."""
    offsets = raw.Pos - raw.Get(flatbuffers.number_types.SOffsetTFlags, raw.Pos)
    count = (raw.Get(flatbuffers.number_types.VOffsetTFlags, offsets) - _FIRST_SLOT) // 2
    return [number for number in range(known, count) if raw.Offset(_FIRST_SLOT + 2 * number)]


def changed_fields(kind: str, raw: Any) -> dict[str, Any]:
    """Return every field that is not at its default. One newer than the generated accessors is named by its number."""
    count, defaults = _blank(kind)
    changed = {name: found for name, found in _fields(member(kind, raw)).items() if found != defaults[name]}
    return changed | {f"field {number} of {kind}": True for number in unknown_fields(raw, count)}


@cache
def _blank(kind: str) -> tuple[int, dict[str, Any]]:
    """Return how many fields a table has, and their defaults, which are what an empty one reads as."""
    builder, module = flatbuffers.Builder(), sys.modules[getattr(tflite, kind).__module__]
    module.Start(builder)
    count = len(builder.current_vtable)
    builder.Finish(module.End(builder))
    return count, _fields(getattr(tflite, kind).GetRootAs(builder.Output()))


def _fields(table: Any) -> dict[str, Any]:
    found = {
        name: numbers(table, accessor) if is_vector else getattr(table, accessor)()
        for name, accessor, is_vector in _accessors(type(table).__name__)
    }
    return {name: text(x) if x is None or isinstance(x, bytes) else x for name, x in found.items()}


@cache
def _accessors(kind: str) -> list[tuple[str, str, bool]]:
    """Return each field's name in the schema, its accessor's, and whether it is a vector."""
    table = getattr(tflite, kind)
    adders = (re.fullmatch(f"{kind}Add(.+)", name) for name in vars(sys.modules[table.__module__]))
    return [
        (re.sub("(?<=.)(?=[A-Z])", "_", adder[1]).lower(), adder[1], hasattr(table, f"{adder[1]}AsNumpy"))
        for adder in filter(None, adders)
    ]
