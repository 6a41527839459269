"""Writing the part of an exported library that differs from model to model, as LLVM IR."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib.resources import files
from string import Template
from typing import Any, TypeAlias

from fusewright.index import Index, fold


@dataclass(frozen=True)
class Register:
    """An integer that follows from a run's sizes. Arithmetic on it adds calls of library.ll's to its function."""

    writer: TableWriter
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Number) -> Number:
        return self if other == 0 else self.writer.call("plus", self, other)

    def __mul__(self, other: Number) -> Number:
        return self if other == 1 else 0 if other == 0 else self.writer.call("times", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Number) -> Number:
        return self + -1 * other

    def __rsub__(self, other: Number) -> Number:
        return -1 * self + other

    def __floordiv__(self, other: Number) -> Number:
        return self.writer.call("quotient", self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return self.writer.call("quotient", other, self)


Number: TypeAlias = int | Register
Word: TypeAlias = Number | str  # A string is a function's name, and stands for its address.


def _extreme(function: str, plain: Any, numbers: Iterable[Number]) -> Number:
    def pair(a: Number, b: Number) -> Number:
        register = a if isinstance(a, Register) else b
        return register.writer.call(function, a, b) if isinstance(register, Register) else int(plain(a, b))

    return reduce(pair, dict.fromkeys(numbers))


def least(*numbers: Number) -> Number:
    return _extreme("least", min, numbers)


def greatest(*numbers: Number) -> Number:
    return _extreme("greatest", max, numbers)


def rounded_up(number: Number, step: int) -> Number:
    return (number + step - 1) // step * step


_OPERATIONS: dict[str, Any] = {
    "//": lambda a, b: a // (b or 1),
    "%": lambda a, b: a - a // (b or 1) * greatest(b, 1),
    "min": least,
    "max": greatest,
}


def evaluated(x: Index, variables: Mapping[str, Number]) -> Number:
    number: Number = fold(x, lambda var: variables[var.name], _OPERATIONS)
    return number


class TableWriter:
    """Writes `i1 NAME(ptr sizes, ptr table)`, which fills in a table and says whether it is right for those sizes."""

    def __init__(self, name: str) -> None:
        self.name, self._registers = name, dict[str, Register]()

    def _register(self, instruction: str) -> Register:
        return self._registers.setdefault(instruction, Register(self, f"%n{len(self._registers)}"))

    def size(self, position: int) -> Register:
        return self._register(f"load i64, ptr {self._register(f'getelementptr i64, ptr %sizes, i64 {position}')}")

    def call(self, function: str, a: Number, b: Number) -> Register:
        return self._register(f"call i64 @{function}(i64 {a}, i64 {b}, ptr %overflow)")

    def source(self, words: Sequence[Word], conditions: Iterable[Number]) -> str:
        """The table is right if no condition is negative. Its fixed words are copied, and the others stored."""
        worst = least(0, *conditions)
        stores = [
            f"store i64 {word}, ptr {self._register(f'getelementptr i64, ptr %table, i64 {position}')}"
            for position, word in enumerate(words)
            if isinstance(word, Register)
        ]
        lines = [
            "%overflow = alloca i1",
            "store i1 false, ptr %overflow",
            f"call ptr @memcpy(ptr %table, ptr @{self.name}.fixed, i64 {8 * len(words)})",
            *(f"{register} = {instruction}" for instruction, register in self._registers.items()),
            *stores,
            "%overflowed = load i1, ptr %overflow",
            f"%holds = icmp sge i64 {worst}, 0",
            "%right = select i1 %overflowed, i1 false, i1 %holds",
            "ret i1 %right",
        ]
        fixed = listed(0 if isinstance(word, Register) else word for word in words)
        return (
            f"@{self.name}.fixed = internal constant [{len(words)} x i64] [{fixed}]\n"
            f"define internal i1 @{self.name}(ptr %sizes, ptr %table) {{\n" + "\n".join(lines) + "\n}\n"
        )


def listed(words: Iterable[Word]) -> str:
    return ", ".join(f"i64 ptrtoint (ptr @{x} to i64)" if isinstance(x, str) else f"i64 {x}" for x in words)


class Module:
    """IR, and the strings that it refers to."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._strings: dict[str, str] = {}

    def string(self, text: str) -> str:
        return self._strings.setdefault(text, f"@string.{len(self._strings)}")

    def include(self, file: str, **values: object) -> None:
        """Include one of the files beside this one. In those, `@"text"` is short for the address of that string."""
        text = re.sub(r'@"(.*?)"', lambda found: self.string(found[1]), files(__package__).joinpath(file).read_text())
        self.parts.append(Template(text).substitute(values))

    def __str__(self) -> str:
        encoded = {name: text.encode("utf-8", "backslashreplace") + b"\0" for text, name in self._strings.items()}
        strings = [
            f'{name} = private constant [{len(data)} x i8] c"\\{data.hex(chr(92))}"' for name, data in encoded.items()
        ]
        return "\n".join([*self.parts, *strings])
