"""The defined meaning of each `Fn`, built from what machines have."""

import math
from collections.abc import Callable, Sequence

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
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Op, Reg


def call(k: Builder, fn: Fn, *args: Reg, coarse: bool = False) -> Reg:
    """`coarse` says that the result ends up rounded to 16 bits, so it may lose a few more of its 24."""
    dtype = args[-1].dtype
    if fn in (Fn.MAX, Fn.MIN):
        return _extreme(k, fn, *args)
    if dtype == BOOL and fn in (Fn.LT, Fn.LE):
        return k.apply(Fn.AND if fn is Fn.LT else Fn.OR, k.apply(Fn.NOT, args[0]), args[1])
    if is_integer(dtype):
        return _on_integers(k, fn, *args)
    if dtype == F32 and fn is Fn.EXP and k.hardware.quick_math and coarse:  # good to 4e-6
        return k.emit(Op.EXP2, [k.apply(Fn.MUL, args[0], 1 / math.log(2))], F32, args[0].lanes)
    if dtype == F32 and fn in _APPROXIMATIONS and not (k.hardware.math_library and fn in (Fn.EXP, Fn.LOG)):
        return _APPROXIMATIONS[fn](k, *args)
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


def _extreme(k: Builder, fn: Fn, a: Reg, b: Reg) -> Reg:
    if a.dtype == BOOL:
        return k.apply(Fn.OR if fn is Fn.MAX else Fn.AND, a, b)
    if a.dtype == F32 and k.hardware.quick_math:
        return k.apply(fn, a, b)
    if b.op is Op.CONST:
        a, b = b, a
    best = k.apply(Fn.WHERE, k.apply(Fn.LT, *((b, a) if fn is Fn.MAX else (a, b))), a, b)  # b if either is NaN
    if not is_float(a.dtype) or (a.op is Op.CONST and not math.isnan(a.detail)):
        return best
    return k.apply(Fn.WHERE, k.apply(Fn.NE, a, a), a, best)


def clamp(k: Builder, x: Reg, lo: float, hi: float) -> Reg:
    return _extreme(k, Fn.MIN, _extreme(k, Fn.MAX, x, k.const(lo, x.dtype)), k.const(hi, x.dtype))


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
    if fn in (Fn.DIV, Fn.REM):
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


# Float32 approximations, good to 6e-7 relative. The coefficients are minimax fits, lowest power first.


def _polynomial(k: Builder, x: Reg, coefficients: Sequence[float]) -> Reg:
    total = k.const(coefficients[-1], F32)
    for coefficient in reversed(coefficients[:-1]):
        total = k.apply(Fn.FMA, total, x, coefficient)
    return total


_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number and leaves that number in the low bits


def _exp(k: Builder, x: Reg) -> Reg:
    """2^n * e^r with |r| <= ln(2) / 2. Results below 2e-38 are 0: subnormal numbers are slow on many CPUs."""
    bounded = clamp(k, x, -86.8, 89)
    shifted = k.apply(Fn.FMA, bounded, 1 / math.log(2), _ROUNDER + 126)
    n = k.apply(Fn.SUB, shifted, _ROUNDER + 126)
    r = k.apply(Fn.FMA, n, -_LN2_LOW, k.apply(Fn.FMA, n, -_LN2_HIGH, bounded))
    # 2^(n - 1) times twice the series, since 2^128 is no float32 although results just below it are.
    # It is summed in pairs of terms, which need not wait for one another.
    pairs = [
        k.apply(Fn.FMA, r, 2 * b, 2 * a)
        for a, b in ((1, 0.9999997), (0.4999915, 0.16667637), (0.041897967, 0.008290308))
    ]
    square = k.apply(Fn.MUL, r, r)
    series = k.apply(Fn.FMA, k.apply(Fn.FMA, pairs[2], square, pairs[1]), square, pairs[0])
    power = k.bitcast(k.apply(Fn.SHL, k.bitcast(shifted, U32), 23), F32)
    return k.apply(Fn.WHERE, k.apply(Fn.LT, x, -86.8), 0, k.apply(Fn.MUL, series, power))


def _log(k: Builder, x: Reg) -> Reg:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), for x = 2^n * m with m between sqrt(1/2) and sqrt(2)."""
    tiny = k.apply(Fn.LT, x, 2.0**-126)
    bits = k.bitcast(k.apply(Fn.WHERE, tiny, k.apply(Fn.MUL, x, 2.0**23), x), I32)
    exponent = k.apply(Fn.SHR, call(k, Fn.SUB, bits, k.const(0x3F3504F3, I32)), 23)
    m = k.bitcast(call(k, Fn.SUB, bits, call(k, Fn.SHL, exponent, k.const(23, I32))), F32)
    n = k.apply(Fn.SUB, k.cast(exponent, F32), k.apply(Fn.WHERE, tiny, k.const(23, F32), 0))
    s = k.apply(Fn.DIV, k.apply(Fn.SUB, m, 1), k.apply(Fn.ADD, m, 1))
    series = k.apply(Fn.MUL, s, _polynomial(k, k.apply(Fn.MUL, s, s), [2 / odd for odd in (1, 3, 5, 7, 9)]))
    result = k.apply(Fn.FMA, n, _LN2_HIGH, k.apply(Fn.FMA, n, _LN2_LOW, series))
    result = k.apply(Fn.WHERE, k.apply(Fn.LT, x, math.inf), result, x)
    return k.apply(Fn.WHERE, k.apply(Fn.EQ, x, 0), -math.inf, k.apply(Fn.WHERE, k.apply(Fn.LT, x, 0), math.nan, result))


def _sigmoid_shaped(edge: float, above: Sequence[float], below: Sequence[float]) -> Callable[[Builder, Reg], Reg]:
    """An odd function that is x * P(x^2) / Q(x^2) up to `edge`, and exactly 1 from there on."""

    def approximate(k: Builder, x: Reg) -> Reg:
        square = _extreme(k, Fn.MIN, k.apply(Fn.MUL, x, x), k.const(edge**2, F32))
        p, q = _polynomial(k, square, above), _polynomial(k, square, below)
        quick = k.hardware.quick_math
        ratio = k.apply(Fn.MUL, p, k.emit(Op.RECIPROCAL, [q], F32, q.lanes)) if quick else k.apply(Fn.DIV, p, q)
        return clamp(k, k.apply(Fn.MUL, x, ratio), -1, 1)  # past the edge the ratio is fixed, so the product passes 1

    return approximate


_APPROXIMATIONS: dict[Fn, Callable[..., Reg]] = {
    Fn.EXP: _exp,
    Fn.LOG: _log,
    Fn.TANH: _sigmoid_shaped(
        8.7,
        (1.0, 0.13400471, 0.0035187493, 2.0993915e-05, 1.3897741e-08),
        (1.0, 0.4673379, 0.025964914, 0.00033236563, 7.9965736e-07),
    ),
    Fn.ERF: _sigmoid_shaped(
        3.85,
        (1.1283789, 0.2994275, 0.065291636, 0.007908232, 0.00028507167),
        (1.0, 0.59868693, 0.15746142, 0.0233661, 0.001992297, 1.6852306e-05),
    ),
}
