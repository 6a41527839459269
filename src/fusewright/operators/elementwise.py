"""Elementwise operators that take more than one scalar function."""

import math
from collections.abc import Iterable

from fusewright.dtypes import BOOL, I32, I64, DType, as_dtype, is_float, is_integer, limits
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, as_value, bitcast, broadcast_to, cast, result_type, scalar
from fusewright.index import Expr, Shape

LONGEST_PRODUCT = 8  # A power up to this one is a few multiplications, which beats exp(y * log(x)).


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    return apply(Fn.WHERE, condition, a, b)


def full(shape: Shape, number: Operand, dtype: DType) -> Value:
    return broadcast_to(cast(as_value(number, dtype), dtype), shape)


def clip(x: Value, lo: Operand | None = None, hi: Operand | None = None) -> Value:
    """Where lo > hi the result is hi."""
    x = x if lo is None else apply(Fn.MAX, x, lo)
    return x if hi is None else apply(Fn.MIN, x, hi)


def is_nan(x: Value) -> Value:
    return apply(Fn.NE, x, x)


def is_infinite(x: Value) -> Value:
    return apply(Fn.EQ, apply(Fn.ABS, x), math.inf) if is_float(x.dtype) else full(x.shape, False, BOOL)


def is_finite(x: Value) -> Value:
    return apply(Fn.ABS, x) < math.inf if is_float(x.dtype) else full(x.shape, True, BOOL)


def inverse_root(x: Value) -> Value:
    return 1 / apply(Fn.SQRT, x)


def logarithm(x: Value, base: float) -> Value:
    return apply(Fn.LOG, x) / math.log(base)


def logical(fn: Fn, *operands: Operand) -> Value:
    """AND, OR, XOR or NOT of whether numbers differ from 0."""
    return apply(fn, *(cast(x, BOOL) if isinstance(x, Value) else bool(x) for x in operands))


def sign(x: Value) -> Value:
    """Return -1 or 1. Zeros and NaN stay as they are."""
    positive = where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def sign_bit(x: Value) -> Value:
    """Tell whether x is negative or a negative zero."""
    return (x < 0) | (1 / x < 0) if is_float(x.dtype) else x < 0


def _as_floats(a: Operand, b: Operand) -> tuple[Value, Value, DType]:
    dtype = result_type(a, b, 1.0)
    return as_value(a, dtype), as_value(b, dtype), dtype


def copy_sign(a: Operand, b: Operand) -> Value:
    x, y, dtype = _as_floats(a, b)
    magnitude = apply(Fn.ABS, x)
    return cast(where(sign_bit(y), -magnitude, magnitude), dtype)


def next_after(a: Operand, b: Operand) -> Value:
    """Return the float next to `a` toward `b`. Floats of one sign have the order of their bits."""
    x, y, dtype = _as_floats(a, b)
    bits, target = (bitcast(z, as_dtype(f"i{dtype.itemsize}")) for z in (x, y))
    sign, magnitude = limits(bits.dtype)
    outward = (apply(Fn.XOR, bits, target) >= 0) & ((bits & magnitude) < (target & magnitude))
    stepped = where(apply(Fn.EQ, bits & magnitude, 0), (target & sign) | 1, where(outward, bits + 1, bits - 1))
    arrived = apply(Fn.EQ, bits, target) | apply(Fn.EQ, (bits | target) & magnitude, 0)
    return where(is_nan(x) | is_nan(y), math.nan, bitcast(where(arrived, target, stepped), dtype))


def divide(a: Operand, b: Operand) -> Value:
    """This is true division, so integers give float32."""
    dtype = result_type(a, b, 1.0)
    return apply(
        Fn.DIV, *(cast(x, dtype) if isinstance(x, Value) else x if isinstance(x, Expr) else float(x) for x in (a, b))
    )


def round_away(x: Value) -> Value:
    """Return the nearest integer, with ties going away from zero."""
    whole = apply(Fn.TRUNC, x)
    rest = x - whole  # It is NaN for an infinity, which therefore stays as it is.
    return where(rest >= 0.5, whole + 1, where(rest <= -0.5, whole - 1, whole))


def _truncated_too_high(rest: Value, divisor: Operand) -> Value:
    """Tell whether a truncating division that left `rest` rounded up."""
    return apply(Fn.NE, rest, 0) & apply(Fn.XOR, rest < 0, as_value(divisor, rest.dtype) < 0)


def modulo(a: Operand, b: Operand) -> Value:
    """Return the remainder with the sign of the divisor."""
    rest = apply(Fn.REM, a, b)
    return rest if rest.dtype.kind == "u" else where(_truncated_too_high(rest, b), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    rest, quotient = apply(Fn.REM, a, b), apply(Fn.DIV, a, b)
    if is_float(quotient.dtype):
        # floor(a / b) would be one too high where the quotient rounds up to an integer, as in 1 // 0.1.
        quotient = where(apply(Fn.EQ, b, 0), quotient, apply(Fn.RINT, (a - rest) / b))
    return quotient if rest.dtype.kind == "u" else where(_truncated_too_high(rest, b), quotient - 1, quotient)


def power(base: Operand, exponent: Operand) -> Value:
    """Integer powers of integers are exact and wrap; with a negative exponent they truncate toward zero."""
    dtype = result_type(base, exponent)
    x, y = cast(as_value(base, dtype), dtype), as_value(exponent, dtype)
    general = apply(Fn.POW, x, cast(y, dtype) if isinstance(exponent, Value) else exponent)
    number = scalar(y)
    if number in range(1, LONGEST_PRODUCT + 1):
        return broadcast_to(_product(x, int(number)), general.shape)
    if not is_float(dtype):
        return _integer_power(x, y)
    if number in (0.5, -0.5, -1, -2):
        positive = apply(Fn.SQRT, x) if abs(number) == 0.5 else _product(x, int(-number))
        return broadcast_to(positive if number > 0 else 1 / positive, general.shape)
    return general


def _product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Value, y: Value) -> Value:
    """Square and multiply. Modulo 2^n, an exponent's bits from the nth up only turn an even base into 0."""
    bits = 8 * x.dtype.itemsize
    result, square = full((), 1, x.dtype), x
    for bit in range(bits - (x.dtype.kind == "i")):
        result = where(apply(Fn.NE, y & (1 << bit), 0), result * square, result)
        square = square * square
    return where((y < 0) & apply(Fn.NE, apply(Fn.ABS, x), 1), 0, result)


def shift(fn: Fn, x: Operand, count: Operand) -> Value:
    """SHL or SHR. A count outside the type's width shifts everything out, as in NumPy."""
    dtype = result_type(x, count)
    last, count = 8 * dtype.itemsize - 1, as_value(count, dtype)
    fits = (count >= 0) & (count <= last)
    shifted = apply(fn, x, where(fits, count, last))
    return shifted if fn is Fn.SHR and dtype.kind == "i" else where(fits, shifted, 0)


def saturating_cast(x: Value, dtype: DType) -> Value:
    """Convert, replacing a finite value that the type cannot hold by the nearest one that it can."""
    if BOOL in (x.dtype, dtype) or (is_float(x.dtype) and is_integer(dtype)):
        return cast(x, dtype)
    (least, greatest), (lo, hi) = limits(x.dtype), limits(dtype)
    if is_integer(x.dtype):
        lo, hi = int(lo), int(hi)
    clipped = clip(x, lo if lo > least else None, hi if hi < greatest else None)
    return cast(where(is_infinite(x), x, clipped) if is_float(x.dtype) and clipped is not x else clipped, dtype)


def saturating(fn: Fn, a: Operand, b: Operand) -> Value:
    """ADD, SUB or MUL in which integers stop at the ends of their range instead of wrapping."""
    wrapped = apply(fn, a, b)
    dtype = wrapped.dtype
    if not is_integer(dtype):
        return wrapped
    x, y = as_value(a, dtype), as_value(b, dtype)
    if dtype.itemsize == 1 or (dtype.itemsize == 2 and fn is not Fn.MUL):
        return saturating_cast(apply(fn, cast(x, I32), cast(y, I32)), dtype)
    if dtype.itemsize == 2 or (dtype.itemsize == 4 and fn is not Fn.MUL):
        return saturating_cast(apply(fn, cast(x, I64), cast(y, I64)), dtype)
    least, greatest = (full((), end, dtype) for end in limits(dtype))
    if fn is Fn.MUL:
        too_low = apply(Fn.XOR, x < 0, y < 0)
        overflowed = apply(Fn.NE, x, 0) & apply(Fn.NE, apply(Fn.DIV, wrapped, x), y)
        overflowed |= (x < 0) & (y < 0) & (wrapped < 0)  # The product -1 * least survives the division.
    else:
        too_low = y < 0 if fn is Fn.ADD else y > 0
        overflowed = where(too_low, wrapped > x, wrapped < x)
    return where(overflowed, where(too_low, least, greatest), wrapped)


def log_add_exp(a: Operand, b: Operand) -> Value:
    """Compute log(exp(a) + exp(b)) without overflow."""
    gap = where(apply(Fn.EQ, a, b), 0, apply(Fn.MIN, a, b) - apply(Fn.MAX, a, b))  # Equal infinities have no gap.
    return apply(Fn.MAX, a, b) + apply(Fn.LOG1P, apply(Fn.EXP, gap))


def hypotenuse(a: Operand, b: Operand) -> Value:
    """Compute sqrt(a*a + b*b) without overflow."""
    x, y, dtype = _as_floats(a, b)
    x, y = apply(Fn.ABS, x), apply(Fn.ABS, y)
    long, short = apply(Fn.MAX, x, y), apply(Fn.MIN, x, y)
    ratio = where(apply(Fn.EQ, short, long), 1, short / long)
    return cast(where(is_infinite(x) | is_infinite(y), math.inf, long * apply(Fn.SQRT, 1 + ratio * ratio)), dtype)


def sum_of_products(pairs: Iterable[tuple[Value, Operand]]) -> Value:
    """Each product joins the sum in one instruction."""
    (x, weight), *others = pairs
    total = x * weight
    for x, weight in others:
        total = apply(Fn.FMA, x, weight, total)
    return total
