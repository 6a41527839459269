"""The structure of a TFLite file: subgraphs of operations on tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.dtypes import I8, SUPPORTED, U8, U64, Array, DType, as_dtype
from fusewright.errors import UnsupportedError

OPEN = -1  # A shape has this for an extent that may change.
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}

# Packed integers become bytes. A complex number is carried as its 64 bits, which all operators that only move
# elements can take.
_DTYPES = {str(dtype).upper(): dtype for dtype in SUPPORTED} | {"INT4": I8, "UINT4": U8, "INT2": I8, "COMPLEX64": U64}


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = scale * (stored - zero_point), with one pair in all, one for each position along `axis`, or one for each
    `block` positions along it."""

    scale: Array
    zero_point: Array
    axis: int = 0
    block: int = 0


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    number: int  # Each subgraph numbers its own tensors.
    name: str
    shape: tuple[int, ...]  # This holds until an input is resized.
    signature: tuple[int, ...] | None  # This is the shape with OPEN for what may change, or None if even the rank may.
    type_name: str
    encoding: Encoding | None = None
    data: Callable[[], Array] | None = None  # This reads the elements of a constant.
    is_variable: bool = False

    @property
    def dtype(self) -> DType:
        if self.type_name not in _DTYPES:
            raise UnsupportedError(f"tensor {self.name!r} is of type {self.type_name}, which is not implemented")
        return as_dtype(_DTYPES[self.type_name])

    @property
    def is_complex(self) -> bool:
        return self.type_name == "COMPLEX64"


@dataclass(frozen=True, eq=False)
class TfliteOperation:
    """One use of an operator."""

    op: str  # This is the name of a built-in operator, or the code of a custom one.
    is_custom: bool
    inputs: tuple[TfliteTensor | None, ...]  # One that is left out is None.
    outputs: tuple[TfliteTensor, ...]
    intermediates: tuple[TfliteTensor, ...]  # These hold the encodings of what an integer LSTM computes on the way.
    options: Mapping[str, Any]  # The names are the schema's. A built-in operator lists only those not at the default.
    idiom: str = ""  # An operation that is not to be taken literally has been recognised as this.


@dataclass(frozen=True, eq=False)
class Subgraph:
    operations: Sequence[TfliteOperation]
    inputs: Sequence[TfliteTensor]
    outputs: Sequence[TfliteTensor]


@dataclass(frozen=True)
class EntryPoint:
    """A subgraph with names for its inputs and outputs, as a signature states them."""

    subgraph: Subgraph
    inputs: Mapping[str, TfliteTensor]
    outputs: Mapping[str, TfliteTensor]


@dataclass(frozen=True)
class TfliteFile:
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, EntryPoint]
