"""Values are the nodes of a graph. Each is immutable and points to its operands, so a graph is just its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from fusewright.dtypes import (
    BOOL,
    F32,
    I64,
    DType,
    arithmetic,
    as_dtype,
    is_float,
    is_integer,
    limits,
    name_of,
    promote,
)
from fusewright.errors import ModelError
from fusewright.functions import COMPARISONS, ROUNDINGS, TRANSCENDENTALS, Fn
from fusewright.graph.primitives import Constant, Elementwise, Input, Iota, Primitive, View
from fusewright.graph.requests import TileSettings
from fusewright.index import (
    Expr,
    Index,
    Shape,
    axes_of,
    axis_of,
    bounds,
    equal,
    expect_at_most,
    maximum,
    minimum,
    variables,
)
from fusewright.index.guards import distance, is_open, needs_no_broadcast, stays_open


class Stage(IntEnum):
    """A stage says when a value's elements become known."""

    CONSTANT = 0
    SIZES = 1  # They are known once the symbolic sizes are.
    RUN = 2


@dataclass(frozen=True)
class Origin:
    """The operator in the user's model that a value came from."""

    op: str
    name: str
    kernel: str = ""  # Operators that name the same kernel here must become exactly one.
    tile: TileSettings | None = None
    merged: tuple[Origin, ...] = ()  # A pass has merged these operators into this one.

    def __str__(self) -> str:
        return f"{self.merged[0]} (merged with its siblings)" if self.merged else f"{self.op} {self.name!r}"

    @property
    def demands(self) -> bool:
        """Tell whether the user has a say in the operator's kernel, so that no pass may split or merge it."""
        return bool(self.kernel or self.tile)


_origin: ContextVar[Origin] = ContextVar("origin", default=Origin("", ""))  # noqa: B039 (it is immutable)


def current_origin() -> Origin:
    return _origin.get()


class originating:
    """Credit the values made inside the block to one source operator. Every pass enters one for every value, which a
    generator would make three times as slow."""

    def __init__(self, origin: Origin) -> None:
        outer = _origin.get()  # A demand on an operator holds for the operators that it is made of.
        self._origin = replace(origin, kernel=outer.kernel, tile=outer.tile) if outer.kernel else origin

    def __enter__(self) -> None:
        self._token = _origin.set(self._origin)

    def __exit__(self, *_: object) -> None:
        _origin.reset(self._token)


class Value:
    """A typed, shaped result of one primitive. It hashes by identity; arithmetic on it builds more values."""

    __slots__ = ("__weakref__", "dtype", "op", "operands", "origin", "shape", "stage")
    __array_ufunc__ = None

    def __init__(self, op: Primitive, operands: Sequence[Value], shape: Sequence[Index], dtype: DType) -> None:
        self.op, self.operands, self.shape, self.dtype = op, tuple(operands), tuple(shape), dtype
        self.origin = _origin.get()
        self.stage: Stage = max((operand.stage for operand in operands), default=Stage.CONSTANT)
        if isinstance(op, Input):
            self.stage = Stage.RUN
        elif self.stage is Stage.CONSTANT and None in map(axis_of, variables(*self.shape, *op.indices)):
            self.stage = Stage.SIZES

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{name_of(self.dtype)}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return apply(Fn.ADD, self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply(Fn.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply(Fn.SUB, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply(Fn.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply(Fn.MUL, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply(Fn.MUL, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply(Fn.DIV, to_float(self, other), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply(Fn.DIV, other, to_float(self, other))

    def __neg__(self) -> Value:
        return apply(Fn.NEG, self)

    def __and__(self, other: Operand) -> Value:
        return apply(Fn.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return apply(Fn.OR, self, other)

    def __invert__(self) -> Value:
        return apply(Fn.NOT, self)

    def __lt__(self, other: Operand) -> Value:
        return apply(Fn.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return apply(Fn.LE, self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply(Fn.LT, other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply(Fn.LE, other, self)


Operand: TypeAlias = Value | float | Expr


def is_fn(value: Value, fn: Fn) -> bool:
    return isinstance(value.op, Elementwise) and value.op.fn is fn


def is_weight(value: Value) -> bool:
    """Tell whether it is a parameter of the model that comes as an input."""
    return isinstance(value.op, Input) and value.op.weight


def placeholder(name: str, shape: Shape, dtype: DType) -> Value:
    return Value(Input(name), (), shape, dtype)


def constant(data: Any, dtype: DType | None = None) -> Value:
    """Wrap known data as a value. The array is not copied, and must not change afterwards."""
    with np.errstate(over="ignore"):
        array = np.asarray(data, dtype)
    return Value(Constant(array), (), array.shape, as_dtype(array.dtype))


def iota(shape: Shape, expression: Index, dtype: DType = I64) -> Value:
    """Return an integer value whose elements are `expression`, written over `axes_of(shape)`."""
    return Value(Iota(expression), (), shape, dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    """Return the same bits, as another type of the same size."""
    return Value(Elementwise(Fn.BITCAST), (x,), x.shape, dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value(Elementwise(Fn.CAST), (x,), x.shape, dtype)


def to_float(x: Value, partner: Operand = 0) -> Value:
    """An integer becomes the float type of its partner, or float32."""
    if is_float(x.dtype):
        return x
    return cast(x, partner.dtype if isinstance(partner, Value) and is_float(partner.dtype) else F32)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Index] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if (common := _broadcast_extent(result[axis], extent)) is None:
                raise ModelError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast together")
            result[axis] = common
    return tuple(result)


def _broadcast_extent(a: Index, b: Index) -> Index | None:
    if b in (1, a) or a == 1:
        return b if a == 1 else a
    if not expect_at_most(minimum(distance(a, b), minimum(distance(a, 1), distance(b, 1))), 0):
        return None
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if is_open(a - b):
        return maximum(a, b)
    if stays_open(a - b):  # It is the larger, unless the smaller is 0.
        return minimum(maximum(a, b), minimum(a, b) * min(bounds(maximum(a, b))[1], 2**31))
    return a if needs_no_broadcast(a, b) or not equal(a, 1) else b


def broadcast_to(x: Value, shape: Sequence[Index]) -> Value:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if x.rank > len(shape):
        raise ModelError(f"cannot broadcast {x} to the lower rank of {list(shape)}")
    source: list[Index] = []
    for have, want, coordinate in zip(x.shape[::-1], shape[::-1], axes_of(shape)[::-1]):
        if have in (1, want):
            source.insert(0, 0 if have == 1 else coordinate)
        elif not expect_at_most(minimum(distance(have, want), distance(have, 1)), 0):
            raise ModelError(f"cannot broadcast {x} to {list(shape)}")
        elif stays_open(have):
            source.insert(0, minimum(coordinate, have - 1))
        else:
            source.insert(0, coordinate if needs_no_broadcast(have, want) else 0)
    added = len(shape) - x.rank
    only_adds_units = shape == (1,) * added + x.shape
    inverse = (0,) * added + axes_of(x.shape) if only_adds_units else None
    return Value(View(tuple(source), inverse=inverse), (x,), shape, x.dtype)


def result_type(*operands: Operand) -> DType:
    """Return the common type of operands. Python numbers and sizes adopt the type of the values they meet."""
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    dtype = dtypes[0] if dtypes else BOOL
    for other in dtypes[1:]:
        dtype = promote(dtype, other)
    numbers = [x for x in operands if not isinstance(x, Value | bool)]
    if not is_float(dtype) and any(isinstance(x, float) for x in numbers):
        return F32
    return I64 if dtype == BOOL and numbers else dtype


def as_value(x: Operand, dtype: DType) -> Value:
    """Convert an operand to a value for arithmetic of type `dtype`. A number keeps that arithmetic's precision."""
    if isinstance(x, Value):
        return cast(x, dtype)
    if isinstance(x, Expr):
        return cast(iota((), x), arithmetic(dtype))
    if is_integer(dtype) and not limits(dtype)[0] <= x <= limits(dtype)[1]:
        raise ModelError(f"the number {x} does not fit {dtype}; convert the value to a wider type first")
    return constant(x, arithmetic(dtype))


_ON_BOOLEANS = {Fn.ADD: Fn.OR, Fn.MAX: Fn.OR, Fn.MUL: Fn.AND, Fn.MIN: Fn.AND}
_BITWISE = frozenset({Fn.AND, Fn.OR, Fn.XOR, Fn.NOT, Fn.SHL, Fn.SHR})


def apply(fn: Fn, *operands: Operand) -> Value:
    """Apply an elementwise function, with promotion and broadcasting."""
    conditions = [as_value(operands[0], BOOL)] if fn is Fn.WHERE else []
    operands = operands[len(conditions) :]
    dtype = result_type(*operands)
    if not is_float(dtype):
        if fn in ROUNDINGS:
            return as_value(operands[0], dtype)
        if fn in TRANSCENDENTALS or fn is Fn.SQRT:
            dtype = F32
    elif fn in _BITWISE:
        raise ModelError(f"bitwise {fn} needs integers or booleans, not {dtype}")
    if dtype == BOOL:
        fn = _ON_BOOLEANS.get(fn, fn)
        if fn not in COMPARISONS | {Fn.AND, Fn.OR, Fn.XOR, Fn.NOT, Fn.WHERE}:
            raise ModelError(f"{fn} is not defined on booleans; convert them to a number type first")
    values = conditions + [as_value(x, dtype) for x in operands]
    shape = broadcast_shapes(*(value.shape for value in values))
    return Value(Elementwise(fn), [broadcast_to(v, shape) for v in values], shape, BOOL if fn in COMPARISONS else dtype)
