"""Arithmetic, comparisons and conversions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fusewright.dtypes import BOOL, DType, is_integer, limits
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import Verbatim
from fusewright.frontends.sketch.tensor import public
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, bitcast, cast, scalar
from fusewright.operators import elementwise as e

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clamp", "clip", "copysign",
    "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal",
    "hypot", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "reciprocal", "remainder", "round", "rsqrt", "sign", "signbit", "sin",
    "sinh", "sqrt", "square", "subtract", "tan", "trunc", "where",
]  # fmt: skip


def _named(name: str, operator: Callable[..., Value]) -> Callable[..., Any]:
    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = f"Elementwise {name}."
    return public(operator)


def unary(name: str, function: Fn | Callable[[Value], Value]) -> Callable[..., Any]:
    def operator(x: Value) -> Value:
        return apply(function, x) if isinstance(function, Fn) else function(x)

    return _named(name, operator)


def _binary(name: str, function: Fn | Callable[[Any, Any], Value]) -> Callable[..., Any]:
    def operator(x1: Operand, x2: Operand) -> Value:
        return apply(function, x1, x2) if isinstance(function, Fn) else function(x1, x2)

    return _named(name, operator)


def _arithmetic(name: str, fn: Fn) -> Callable[..., Any]:
    """Integers wrap, or with `saturate` stop at the ends of their range."""

    def operator(x1: Operand, x2: Operand, *, saturate: bool = False) -> Value:
        return e.saturating(fn, x1, x2) if saturate else apply(fn, x1, x2)

    return _named(name, operator)


abs = unary("abs", Fn.ABS)
acos = unary("acos", Fn.ACOS)
acosh = unary("acosh", Fn.ACOSH)
asin = unary("asin", Fn.ASIN)
asinh = unary("asinh", Fn.ASINH)
atan = unary("atan", Fn.ATAN)
atanh = unary("atanh", Fn.ATANH)
bitwise_invert = unary("bitwise_invert", Fn.NOT)
ceil = unary("ceil", Fn.CEIL)
cos = unary("cos", Fn.COS)
cosh = unary("cosh", Fn.COSH)
erf = unary("erf", Fn.ERF)
exp = unary("exp", Fn.EXP)
expm1 = unary("expm1", Fn.EXPM1)
floor = unary("floor", Fn.FLOOR)
isfinite = unary("isfinite", e.is_finite)
isinf = unary("isinf", e.is_infinite)
isnan = unary("isnan", e.is_nan)
log = unary("log", Fn.LOG)
log1p = unary("log1p", Fn.LOG1P)
log2 = unary("log2", partial(e.logarithm, base=2))
log10 = unary("log10", partial(e.logarithm, base=10))
logical_not = unary("logical_not", partial(e.logical, Fn.NOT))
negative = unary("negative", Fn.NEG)
positive = unary("positive", lambda x: x)
reciprocal = unary("reciprocal", lambda x: 1 / x)
round = unary("round", Fn.RINT)
rsqrt = unary("rsqrt", e.inverse_root)
sign = unary("sign", e.sign)
signbit = unary("signbit", e.sign_bit)
sin = unary("sin", Fn.SIN)
sinh = unary("sinh", Fn.SINH)
sqrt = unary("sqrt", Fn.SQRT)
square = unary("square", lambda x: x * x)
tan = unary("tan", Fn.TAN)
trunc = unary("trunc", Fn.TRUNC)

add = _arithmetic("add", Fn.ADD)
multiply = _arithmetic("multiply", Fn.MUL)
subtract = _arithmetic("subtract", Fn.SUB)

atan2 = _binary("atan2", Fn.ATAN2)
bitwise_and = _binary("bitwise_and", Fn.AND)
bitwise_left_shift = _binary("bitwise_left_shift", partial(e.shift, Fn.SHL))
bitwise_or = _binary("bitwise_or", Fn.OR)
bitwise_right_shift = _binary("bitwise_right_shift", partial(e.shift, Fn.SHR))
bitwise_xor = _binary("bitwise_xor", Fn.XOR)
copysign = _binary("copysign", e.copy_sign)
divide = _binary("divide", e.divide)
equal = _binary("equal", Fn.EQ)
floor_divide = _binary("floor_divide", e.floor_divide)
fmod = _binary("fmod", Fn.REM)
greater = _binary("greater", lambda a, b: apply(Fn.LT, b, a))
greater_equal = _binary("greater_equal", lambda a, b: apply(Fn.LE, b, a))
hypot = _binary("hypot", e.hypotenuse)
less = _binary("less", Fn.LT)
less_equal = _binary("less_equal", Fn.LE)
logaddexp = _binary("logaddexp", e.log_add_exp)
logical_and = _binary("logical_and", partial(e.logical, Fn.AND))
logical_or = _binary("logical_or", partial(e.logical, Fn.OR))
logical_xor = _binary("logical_xor", partial(e.logical, Fn.XOR))
maximum = _binary("maximum", Fn.MAX)
minimum = _binary("minimum", Fn.MIN)
nextafter = _binary("nextafter", e.next_after)
not_equal = _binary("not_equal", Fn.NE)
pow = _binary("pow", e.power)
remainder = _binary("remainder", e.modulo)


@public
def where(condition: Value, x1: Operand, x2: Operand) -> Value:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return e.where(condition, x1, x2)


@public
def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """x, but at least `min` and at most `max`. NaN passes through."""
    lo, hi = (scalar(bound) if isinstance(bound, Value) else bound for bound in (min, max))
    if isinstance(lo, int | float) and isinstance(hi, int | float) and hi < lo:
        raise ModelError(f"the upper bound {hi} is below the lower bound {lo}")
    if is_integer(x.dtype):  # A bound that the type cannot reach is no bound.
        least, greatest = limits(x.dtype)
        min = None if isinstance(min, int) and min < least else min
        max = None if isinstance(max, int) and max > greatest else max
    return e.clip(x, min, max)


clamp = clip


@public
def astype(x: Verbatim, dtype: DType, *, saturate: bool = True, copy: bool = True) -> Value:
    """Convert the elements. To an integer type that is no wider, integers clip if `saturate` and wrap otherwise.

    Floats become integers by truncating and always saturate; NaN gives 0.
    """
    narrows = is_integer(x.dtype) and is_integer(dtype) and dtype.itemsize <= x.dtype.itemsize
    return e.saturating_cast(x, dtype) if saturate and narrows else cast(x, dtype)


@public
def reinterpret(x: Value, dtype: DType) -> Value:
    """The same bits as another type."""
    if dtype.itemsize != x.dtype.itemsize or BOOL in (dtype, x.dtype):
        raise UnsupportedError(f"{x} can be viewed only as numbers of the same width, not as {dtype}; use astype")
    return bitcast(x, dtype)
