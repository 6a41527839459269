"""The scalar functions that graphs and kernels have in common."""

import math
from enum import StrEnum, auto

from fusewright.dtypes import BOOL, DType, is_float, limits


class Fn(StrEnum):
    """All operands have one type, except WHERE's condition. Math functions carry their C names."""

    ADD = auto()  # Integers wrap, here and in SUB, MUL and NEG.
    SUB = auto()
    MUL = auto()
    DIV = auto()  # Integers truncate, and give 0 for a zero divisor.
    REM = auto()  # The result has the sign of the dividend. Integers give 0 for a zero divisor.
    FMA = auto()  # This is a * b + c, rounded once or twice.
    MAX = auto()  # NaN wins, here and in MIN.
    MIN = auto()
    NEG = auto()
    ABS = auto()

    AND = auto()  # This is logical on booleans and bitwise on integers, as are OR, XOR and NOT.
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # Counts must be below the type's width.
    SHR = auto()

    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()

    CAST = auto()  # An integer wraps into another. A float truncates and saturates into an integer, and NaN gives 0.
    BITCAST = auto()

    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()  # Ties go to even.
    SQRT = auto()

    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    POW = auto()
    ERF = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()


COMPARISONS = frozenset({Fn.LT, Fn.LE, Fn.EQ, Fn.NE})
ROUNDINGS = frozenset({Fn.FLOOR, Fn.CEIL, Fn.TRUNC, Fn.RINT})
TRANSCENDENTALS = frozenset(list(Fn)[list(Fn).index(Fn.EXP) :])


def identity(fn: Fn, dtype: DType) -> float:
    """Return the result of reducing nothing with ADD, MUL, MAX or MIN."""
    if fn in (Fn.ADD, Fn.MUL):
        return bool(fn is Fn.MUL) if dtype == BOOL else int(fn is Fn.MUL)
    least, greatest = (-math.inf, math.inf) if is_float(dtype) else limits(dtype)
    return least if fn is Fn.MAX else greatest
