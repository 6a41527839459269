"""The defined meaning of each `Fn`, built from what machines have."""

import math

from fusewright.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    HALVES,
    I32,
    U16,
    U32,
    U64,
    DType,
    is_float,
    is_integer,
    limits,
)
from fusewright.functions import Fn
from fusewright.kernel.approximations import approximation
from fusewright.kernel.builder import Builder
from fusewright.kernel.extremes import clamp, extreme
from fusewright.kernel.ir import Op, Reg


def call(k: Builder, fn: Fn, *args: Reg, coarse: bool = False, never_positive: bool = False) -> Reg:
    """`coarse` says that the result ends up rounded to 16 bits, so it may lose a few more of its 24. `never_positive`
    is a promise about the argument."""
    dtype = args[-1].dtype
    if fn in (Fn.MAX, Fn.MIN):
        return extreme(k, fn, *args)
    if dtype == BOOL and fn in (Fn.LT, Fn.LE):
        return k.apply(Fn.AND if fn is Fn.LT else Fn.OR, k.apply(Fn.NOT, args[0]), args[1])
    if is_integer(dtype):
        return _on_integers(k, fn, *args)
    if dtype == F32 and fn is Fn.EXP and k.hardware.quick_math and coarse:  # good to 4e-6
        return k.emit(Op.EXP2, [k.apply(Fn.MUL, args[0], 1 / math.log(2))], F32, args[0].lanes)
    if dtype == F32 and (approximate := approximation(fn, k.hardware, coarse, never_positive)):
        return approximate(k, *args)
    if fn is Fn.SIGMOID:
        return k.apply(Fn.DIV, 1, k.apply(Fn.ADD, call(k, Fn.EXP, k.apply(Fn.NEG, *args), coarse=coarse), 1))
    if fn is Fn.DIV and args[1].op is Op.CONST and abs(math.frexp(args[1].detail)[0]) == 0.5:
        return k.apply(Fn.MUL, args[0], 1 / args[1].detail) if abs(args[1].detail) > 1e-30 else k.apply(fn, *args)
    if fn is Fn.DIV and dtype == F32 and k.hardware.quick_math and args[1].op is Op.CONST:
        return _divide_by(k, *args)
    return k.apply(fn, *args)


def _divide_by(k: Builder, x: Reg, divisor: Reg) -> Reg:
    """Where dividing is a subroutine. Correcting a product with the reciprocal by its exact remainder gives the
    correctly rounded quotient (Markstein), unless the divisor's significand is all ones."""
    if not 1e-18 < abs(divisor.detail) < 1e18 or abs(math.frexp(divisor.detail)[0]) > 0.9999999:
        return k.apply(Fn.DIV, x, divisor)
    estimate = k.apply(Fn.MUL, x, 1 / divisor.detail)
    remainder = k.apply(Fn.FMA, estimate, -divisor.detail, x)
    inexact = k.apply(Fn.AND, k.apply(Fn.NE, remainder, 0), k.apply(Fn.LT, k.apply(Fn.ABS, estimate), math.inf))
    return k.apply(Fn.WHERE, inexact, k.apply(Fn.FMA, remainder, 1 / divisor.detail, estimate), estimate)


def add_compensated(k: Builder, total: Reg, excess: Reg, x: Reg) -> None:
    """Kahan's step, on two variables: what rounding adds to the total is taken off the next term."""
    before, term = k.read(total), k.apply(Fn.SUB, x, k.read(excess))
    after = k.apply(Fn.ADD, before, term)
    error = k.apply(Fn.SUB, k.apply(Fn.SUB, after, before), term)
    k.assign(total, after)
    k.assign(excess, k.apply(Fn.WHERE, k.apply(Fn.LT, k.apply(Fn.ABS, error), math.inf), error, 0))


def _on_integers(k: Builder, fn: Fn, *args: Reg) -> Reg:
    dtype = args[-1].dtype
    if fn in (Fn.ADD, Fn.SUB, Fn.MUL, Fn.NEG, Fn.FMA, Fn.SHL):
        # C leaves signed overflow undefined, and promotes narrow unsigned types to signed ones.
        first, *rest = (k.cast(arg, U64 if dtype.itemsize == 8 else U32) for arg in args)
        if fn is Fn.FMA:
            return k.cast(k.apply(Fn.ADD, k.apply(Fn.MUL, first, rest[0]), rest[1]), dtype)
        return k.cast(k.apply(Fn.SUB, 0, first) if fn is Fn.NEG else k.apply(fn, first, *rest), dtype)
    if fn is Fn.ABS:
        return k.apply(Fn.WHERE, k.apply(Fn.LT, args[0], 0), call(k, Fn.NEG, args[0]), args[0])
    if fn in (Fn.DIV, Fn.REM) and not (args[1].op is Op.CONST and args[1].detail > 0):
        # Dividing by 0, or the least integer by -1, would trap. For those divisors the quotient is a * b.
        a, b = args
        special = k.apply(Fn.OR, k.apply(Fn.EQ, b, 0), k.apply(Fn.EQ, b, -1 if dtype.kind == "i" else 0))
        result = k.apply(fn, a, k.apply(Fn.WHERE, special, 1, b))
        return k.apply(Fn.WHERE, special, call(k, Fn.MUL, a, b), result) if fn is Fn.DIV else result
    return k.apply(fn, *args)


def convert(k: Builder, x: Reg, dtype: DType) -> Reg:
    """`Fn.CAST`."""
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return convert(k, _widen(k, x), dtype)
    if dtype in HALVES:
        return _round_to_half(k, convert(k, x, F32), dtype)
    if dtype == BOOL:
        return k.apply(Fn.NE, x, 0)
    if x.op is Op.CONST and dtype == F32 and x.dtype != F64 and abs(x.detail) < 2**24:
        return k.const(x.detail, dtype, x.lanes)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return k.cast(x, dtype)
    least, greatest = limits(dtype)
    ceiling = float(greatest + 1)
    below = ceiling * (1 - 2.0 ** -(24 if x.dtype == F32 else 53))
    safe = clamp(k, k.apply(Fn.WHERE, k.apply(Fn.EQ, x, x), x, 0), least, min(below, greatest))
    if dtype.itemsize < 4:
        return k.cast(k.cast(safe, I32), dtype)
    return k.apply(Fn.WHERE, k.apply(Fn.LE, ceiling, x), greatest, k.cast(safe, dtype))


def narrow(k: Builder, x: Reg, dtype: DType) -> Reg:
    """A value in the type it is kept in. Finite floats saturate."""
    if dtype not in HALVES or x.dtype == dtype or _widened_from(x, dtype):
        return convert(k, x, dtype)
    x = convert(k, x, F32)
    # What is added is lost in the rounding, unless x is infinite.
    return convert(k, k.apply(Fn.FMA, x, 2.0**-126, clamp(k, x, *limits(dtype))), dtype)


def _widen(k: Builder, x: Reg) -> Reg:
    if x.dtype == F16 and k.hardware.converts_half:
        wide = k.cast(x, F32)
    else:
        bits = k.apply(Fn.SHL, k.cast(k.bitcast(x, U16), U32), 16)
        if x.dtype == F16:
            # Put the fields where float32 has them; the product then mends the exponent's bias, subnormals included.
            fields = k.apply(Fn.SHR, k.apply(Fn.AND, bits, 0x7FFF0000), 3)
            size = k.bitcast(k.apply(Fn.MUL, k.bitcast(fields, F32), 2.0**112), U32)
            size = k.apply(Fn.WHERE, k.apply(Fn.LE, 0x0F800000, fields), k.apply(Fn.OR, fields, 0x7F800000), size)
            bits = k.apply(Fn.OR, size, k.apply(Fn.AND, bits, 0x80000000))
        wide = k.bitcast(bits, F32)
    wide.detail = x
    return wide


def _widened_from(x: Reg, dtype: DType) -> bool:
    """`_widen` leaves its operand in `detail`, so that narrowing again costs nothing."""
    return isinstance(x.detail, Reg) and x.detail.dtype == dtype


def _round_to_half(k: Builder, x: Reg, dtype: DType) -> Reg:
    if _widened_from(x, dtype):
        original: Reg = x.detail
        return original
    if dtype == F16 and k.hardware.converts_half:
        return k.cast(x, F16)

    def drop_bits(bits: Reg, count: int) -> Reg:
        odd = k.apply(Fn.AND, k.apply(Fn.SHR, bits, count), 1)
        return k.apply(Fn.SHR, k.apply(Fn.ADD, k.apply(Fn.ADD, bits, odd), (1 << count - 1) - 1), count)

    bits = k.bitcast(x, U32)
    if dtype == BF16:
        result = drop_bits(bits, 16)
    else:
        size = k.apply(Fn.ABS, x)
        normal = drop_bits(k.apply(Fn.SUB, k.bitcast(clamp(k, size, 0, 65536), U32), 112 << 23), 13)
        subnormal = k.apply(Fn.AND, k.bitcast(k.apply(Fn.ADD, size, 0.5), U32), 0x7FF)  # in units of 2^-24
        result = k.apply(Fn.WHERE, k.apply(Fn.LT, size, 2.0**-14), subnormal, normal)
        result = k.apply(Fn.OR, result, k.apply(Fn.AND, k.apply(Fn.SHR, bits, 16), 0x8000))
    return k.bitcast(k.cast(k.apply(Fn.WHERE, k.apply(Fn.NE, x, x), 0x7FFF, result), U16), dtype)
