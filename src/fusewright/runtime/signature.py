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


class SizeClass(NamedTuple):
    lo: int
    hi: int
    typical: int  # the size that its kernels are planned for


WIDE_CLASS = SizeClass(17, 1024, 200)


class Symbol(NamedTuple):
    name: str
    lo: int
    hi: int
    typical: int


def size_class(size: int, on_gpu: bool) -> SizeClass:
    """2 to 16, 16 to 64, 64 to 256, and so on.

    A GPU's grid is planned to fill it once, and one group more doubles a kernel's time. So there a class is planned for
    its largest size: 32 to 128, and then factors of two. Sizes up to 32 take little longer than reading the weights.
    """
    if on_gpu and size <= 32:
        return SizeClass(2, 32, 16)
    lo, hi = (32, 128) if on_gpu else (2, 16)
    while hi < size:
        lo, hi = hi, hi * (2 if on_gpu else 4)
    return SizeClass(lo, hi, hi if on_gpu else hi * 3 // 4)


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

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.first: dict[object, tuple[int, ...]] = {}
        self.changing: dict[object, set[int]] = {}

    def signature(self, call: Call) -> Signature:
        kind = call.ranks, len(call.numbers)
        changing = self.changing.setdefault(kind, set())
        changing |= {
            i for i, (a, b) in enumerate(zip(self.first.setdefault(kind, call.numbers), call.numbers)) if a != b
        }
        # Equal sizes share a symbol, so the graph knows that they are equal. 0 and 1 broadcast, so stay fixed.
        places = {i for i in (*changing, *call.volatile) if 2 <= call.numbers[i] < 2**31}
        sizes, volatile = (
            dict.fromkeys(call.numbers[i] for i in sorted(places)),
            {call.numbers[i] for i in call.volatile},
        )

        def class_of(size: int) -> SizeClass:
            if size in volatile and WIDE_CLASS.lo <= size <= WIDE_CLASS.hi:
                return WIDE_CLASS
            return size_class(size + (size + 1 in sizes), self.on_gpu)  # a cache and its mask change class together

        symbols = {size: Symbol(f"s{number}", *class_of(size)) for number, size in enumerate(sizes)}
        numbers = tuple(symbols[n] if i in places else n for i, n in enumerate(call.numbers))
        return Signature(call.form, numbers)


def trace_inputs(types: Mapping[str, DType], signature: Signature, call: Call) -> tuple[list[Value], dict[str, Value]]:
    """A placeholder for each input, and what the source is given: those, except where the elements are known."""
    numbers = iter([
        variable(n.name, n.lo, n.hi, example=found, typical=n.typical) if isinstance(n, Symbol) else n
        for n, found in zip(signature.numbers, call.numbers)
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
