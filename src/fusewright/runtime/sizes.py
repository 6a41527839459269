"""The sizes that a model leaves open: their names, their ranges, and the values to plan for."""

from collections.abc import Mapping, Sequence
from math import prod
from numbers import Integral
from typing import Any, TypeAlias

from fusewright.dtypes import BOOL, DType
from fusewright.errors import InputError
from fusewright.index import Expr, Index, Shape, variable, volume
from fusewright.runtime.signature import LARGEST_SIZE, SymbolicArray, holds_sizes
from fusewright.runtime.source import Source, TensorInfo

Ranges: TypeAlias = Mapping[str, tuple[int, int]]  # Both ends are inclusive.

# Nothing says what a file's sizes mean, so these go by where a size stands. They only steer estimates.
TYPICAL_LENGTH = 128
TYPICAL_SIDE = 320  # This is for an input with several open axes behind its first, as an image has.
LARGE_SAMPLE = 4096  # Samples of this many elements or more typically come in batches of one.


def as_ranges(sizes: Any) -> Ranges:
    """Return the option `sizes` in one form, in which "any" names no size."""
    if isinstance(sizes, str) and sizes == "any":
        return {}
    if not isinstance(sizes, Mapping):
        raise InputError(f'sizes must be "any" or a dict such as {{"batch": (1, 32), "length": 128}}, not {sizes!r}')
    return {name: _as_range(name, given) for name, given in sizes.items()}


def _as_range(name: str, given: Any) -> tuple[int, int]:
    ends = (0, LARGEST_SIZE) if isinstance(given, str) and given == "any" else given
    ends = ends if isinstance(ends, tuple | list) else (ends, ends)
    whole = len(ends) == 2 and all(isinstance(n, Integral) and not isinstance(n, bool) for n in ends)
    if not (whole and 0 <= ends[0] <= ends[1] <= LARGEST_SIZE):
        raise InputError(
            f"sizes gives {name!r} as {given!r}; write a whole number, or the least and the greatest as in (1, 32), "
            f"from 0 to {LARGEST_SIZE}"
        )
    return int(ends[0]), int(ends[1])


def by_own_names(ranges: Ranges, inputs: Mapping[str, TensorInfo]) -> Ranges:
    """Any open size can also be called INPUT:AXIS."""
    places = {f"{name}:{axis}": n for name, info in inputs.items() for axis, n in enumerate(info.shape or ())}
    names = {place: n for place, n in places.items() if isinstance(n, str)}
    names |= {n: n for n in names.values()}
    found: dict[str, tuple[int, int]] = {}
    for name, (lo, hi) in ranges.items():
        if name not in names:
            raise InputError(f"sizes names {name!r}, but the model's open sizes are {sorted({*names.values()})}")
        if found.setdefault(names[name], (lo, hi)) != (lo, hi):
            raise InputError(f"sizes gives two ranges for {names[name]!r}, which {name!r} is another name for")
    return found


def check_ranges(shapes: Sequence[tuple[int, ...]], inputs: Mapping[str, TensorInfo], ranges: Ranges) -> None:
    for shape, (name, info) in zip(shapes, inputs.items()):
        for symbol, size in zip(info.shape or (), shape):
            if (
                isinstance(symbol, str)
                and symbol in ranges
                and not (lo := ranges[symbol][0]) <= size <= ranges[symbol][1]
            ):
                allowed = f"{lo} to {ranges[symbol][1]}"
                raise InputError(f"size {symbol!r} is {size} in input {name!r}, but sizes= gave the range {allowed}")


def open_inputs(source: Source, ranges: Ranges, call: Sequence[Shape] | None = None) -> list[SymbolicArray]:
    """Return all that a source's inputs may be. A call gives the ranks that it leaves open, and tells apart the axes
    that it calls by one name though they differ."""
    symbols: dict[tuple[str, Index | None], Index] = {}
    arrays = []
    for position, (name, info) in enumerate(source.inputs.items()):
        found: Sequence[Index | None] = call[position] if call else [None] * len(info.shape or ())
        stated = [f"{name}:{axis}" for axis in range(len(found))] if info.shape is None else info.shape
        shape: list[Index] = []
        for axis, (n, size) in enumerate(zip(stated, found)):
            if isinstance(n, str) and (n, size) not in symbols:
                lo, hi = ranges.get(n, (source.least_size, LARGEST_SIZE))
                example = min(max(source.typical.get(n) or _typical(stated, axis), lo), hi)
                symbols[n, size] = lo if lo == hi else variable(f"size{len(symbols)}", lo, hi, example=example)
            shape.append(symbols[n, size] if isinstance(n, str) else n)
        arrays.append(with_a_number(tuple(shape), info.dtype, f"input{position}"))
    return arrays


def with_a_number(shape: Shape, dtype: DType, name: str) -> SymbolicArray:
    """Return an input whose element, if it has one alone, may be any count or flag."""
    single = volume(shape) == 1 and holds_sizes(dtype, 1)
    return SymbolicArray(shape, dtype, (any_number(name, dtype, -LARGEST_SIZE),) if single else None)


def any_number(name: str, dtype: DType, least: int = 0, example: int = TYPICAL_LENGTH) -> Expr:
    if dtype == BOOL:
        return variable(name, 0, 1, example=1)
    return variable(name, least, LARGEST_SIZE, example=example)


def _typical(shape: Sequence[int | str], axis: int) -> int:
    behind = [n for n in shape[1:] if isinstance(n, str)]
    if axis:
        return TYPICAL_SIDE if len(behind) > 1 else TYPICAL_LENGTH
    return 1 if behind or prod(map(int, shape[1:])) >= LARGE_SAMPLE else TYPICAL_LENGTH
