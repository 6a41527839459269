"""Which calls one compiled variant serves.

The first sizes that a model sees get kernels of their own. A size that has changed since becomes a symbol, within a
class of sizes that are alike. The same goes for the elements of an input that tracing had to read.

A model that is cut into pieces would compile each of them again for every class, and for every pair of classes. So the
sizes that a piece expects to change are symbols from the first run, in a class that is much wider.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.dtypes import I32, I64, Array, DType
from fusewright.graph import Value, constant, iota
from fusewright.graph.primitives import Input
from fusewright.graph.views import concat, reshape
from fusewright.index import Index, Strides, variable

MAX_SYMBOLIC_ELEMENTS = 16  # more than a shape has
WIDE_CLASS = 17, 1024


class Symbol(NamedTuple):
    name: str
    lo: int
    hi: int


def size_class(size: int, wide: bool) -> tuple[int, int]:
    """2 to 16, 17 to 64, 65 to 256, and so on."""
    if wide and WIDE_CLASS[0] <= size <= WIDE_CLASS[1]:
        return WIDE_CLASS
    hi = max(16, 4 ** (((size - 1).bit_length() + 1) // 2))
    return 2 if hi == 16 else hi // 4 + 1, hi


@dataclass(frozen=True)
class Call:
    """What a call looks like: `numbers` holds each input's extents, then the elements of the integer ones read."""

    ranks: tuple[int, ...]
    numbers: tuple[int, ...]
    strides: tuple[Strides | None, ...]  # of the inputs, then of the outputs
    elements: tuple[tuple[int, bytes | None], ...]  # the inputs that are read; None for those in `numbers`
    volatile: tuple[int, ...] = ()  # where `numbers` are expected to change from run to run

    @staticmethod
    def of(shapes: Sequence[tuple[int, ...]], strides: Sequence[Strides | None], read: Mapping[int, Array]) -> "Call":
        sized = {n: x for n, x in read.items() if x.dtype in (I32, I64) and 0 < x.size <= MAX_SYMBOLIC_ELEMENTS}
        numbers = [extent for shape in shapes for extent in shape] + [int(e) for x in sized.values() for e in x.flat]
        elements = tuple((n, None if n in sized else x.tobytes()) for n, x in read.items())
        return Call(tuple(map(len, shapes)), tuple(numbers), tuple(strides) if any(strides) else (), elements)

    def expecting(self, lengths: Collection[int]) -> "Call":
        """The same call, in which these lengths and all counts are volatile."""
        return replace(self, volatile=(*(i for i, n in enumerate(self.numbers) if n in lengths), *self.counts))

    @property
    def counts(self) -> Iterator[int]:
        """Where `numbers` holds an input that is a single integer."""
        place = sum(self.ranks)
        for position in (n for n, data in self.elements if data is None):
            size = math.prod(self.numbers[sum(self.ranks[:position]) : sum(self.ranks[: position + 1])])
            yield from [place] if size == 1 else []
            place += size

    @property
    def form(self) -> object:
        """Calls of one form have numbers that correspond."""
        return self.ranks, len(self.numbers), self.strides, self.elements


def encode_calls(calls: Sequence[Call]) -> bytes:
    return json.dumps([astuple(call) for call in calls], default=bytes.hex).encode()


def decode_calls(data: bytes) -> list[Call]:
    def call(
        ranks: list[int], numbers: list[int], strides: list[Any], elements: list[Any], volatile: list[int]
    ) -> Call:
        steps = tuple(own and Strides(own[0], tuple(own[1])) for own in strides)
        read = tuple((number, None if text is None else bytes.fromhex(text)) for number, text in elements)
        return Call(tuple(ranks), tuple(numbers), steps, read, tuple(volatile))

    return [call(*fields) for fields in json.loads(data)]


@dataclass(frozen=True)
class Signature:
    form: object
    numbers: tuple[int | Symbol, ...]

    def match(self, call: Call) -> dict[str, int] | None:
        """The value of each symbol, if the call is one of ours."""
        if call.form != self.form:
            return None
        sizes: dict[str, int] = {}
        for expected, found in zip(self.numbers, call.numbers):
            if not isinstance(expected, Symbol):
                if expected != found:
                    return None
            elif not expected.lo <= found <= expected.hi or sizes.setdefault(expected.name, found) != found:
                return None
        return sizes


class History:
    """Remembers which of a model's numbers have been seen to change."""

    def __init__(self) -> None:
        self.first: dict[object, tuple[int, ...]] = {}
        self.changing: dict[object, set[int]] = {}

    def signature(self, call: Call) -> Signature:
        kind = call.ranks, len(call.numbers)
        changing = self.changing.setdefault(kind, set())
        changing |= {
            i for i, (a, b) in enumerate(zip(self.first.setdefault(kind, call.numbers), call.numbers)) if a != b
        }
        # Equal sizes share a symbol, so the graph knows that they are equal. 0 and 1 broadcast, so stay fixed.
        symbols: dict[int, Symbol] = {}
        volatile = {call.numbers[i] for i in call.volatile}
        numbers = tuple(
            symbols.setdefault(n, Symbol(f"s{len(symbols)}", *size_class(n, n in volatile)))
            if (i in changing or i in call.volatile) and 2 <= n < 2**31
            else n
            for i, n in enumerate(call.numbers)
        )
        return Signature(call.form, numbers)


def trace_inputs(types: Mapping[str, DType], signature: Signature, call: Call) -> tuple[list[Value], dict[str, Value]]:
    """A placeholder for each input, and what the source is given: those, except where the elements are known."""
    numbers = iter([
        variable(*n, example=found) if isinstance(n, Symbol) else n for n, found in zip(signature.numbers, call.numbers)
    ])  # fmt: skip
    placeholders = [
        Value(Input(name, call.strides[i] if call.strides else None), (), [next(numbers) for _ in range(rank)], dtype)
        for i, ((name, dtype), rank) in enumerate(zip(types.items(), call.ranks))
    ]
    given = dict(zip(types, placeholders))
    for position, data in call.elements:
        name, dtype = list(types.items())[position]
        start = sum(call.ranks[:position])
        shape = call.numbers[start : start + call.ranks[position]]
        if data is not None:
            given[name] = constant(np.frombuffer(data, dtype).reshape(shape))
        else:
            elements: list[Index] = [next(numbers) for _ in range(int(np.prod(shape)))]
            given[name] = reshape(concat([iota((1,), element, dtype) for element in elements]), shape)
    return placeholders, given
