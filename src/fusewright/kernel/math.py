"""The defined meaning of each `Fn`, built from what machines have."""

import math
from itertools import permutations

from fusewright.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    HALVES,
    I32,
    U8,
    U16,
    U32,
    U64,
    DType,
    is_float,
    is_float8,
    is_integer,
    limits,
)
from fusewright.functions import Fn
from fusewright.kernel.approximations import approximation
from fusewright.kernel.extremes import clamp, extreme
from fusewright.kernel.ir import Reg, fma, join, select
from fusewright.kernel.ops import Op


def call(fn: Fn, *args: Reg, coarse: bool = False, never_positive: bool = False) -> Reg:
    """`coarse` says that the result ends up rounded to 16 bits, so it may lose a few more of its 24. `never_positive`
    is a promise about the argument."""
    x, k, dtype = args[0], args[0].k, args[-1].dtype
    if fn in (Fn.MAX, Fn.MIN):
        return extreme(fn, *args)
    if dtype == BOOL and fn in (Fn.LT, Fn.LE):
        return ~x & args[1] if fn is Fn.LT else ~x | args[1]
    if is_integer(dtype):
        return _on_integers(fn, *args)
    quick = dtype == F32 and k.hardware.quick_math and coarse
    if quick and fn is Fn.EXP:  # This is good to 4e-6.
        return k.emit(Op.EXP2, [x * (1 / math.log(2))], F32, x.lanes)
    if dtype == F32 and (approximate := approximation(fn, k.hardware, coarse, never_positive)):
        return approximate(*args)
    if fn is Fn.SIGMOID:
        total = call(Fn.EXP, -x, coarse=coarse) + 1
        return k.emit(Op.RECIPROCAL, [total], F32, x.lanes) if quick else 1 / total
    if fn is Fn.DIV and (divisor := args[1].constant) is not None:
        significand = abs(math.frexp(divisor)[0])
        if significand == 0.5 and abs(divisor) > 1e-30:
            return x * (1 / divisor)
        if dtype == F32 and k.hardware.quick_math and 1e-18 < abs(divisor) < 1e18 and significand <= 0.9999999:
            return _divide_by(x, divisor)
    return k.apply(fn, *args)


def _divide_by(x: Reg, divisor: float) -> Reg:
    """This is for devices on which division is a subroutine. Correcting a product with the reciprocal by its exact
    remainder gives the correctly rounded quotient (Markstein), unless the divisor's significand is all ones."""
    estimate = x * (1 / divisor)
    remainder = fma(estimate, -divisor, x)
    return select((remainder != 0) & (abs(estimate) < math.inf), fma(remainder, 1 / divisor, estimate), estimate)


def contracted(x: Reg) -> Reg:
    """If a value is a product plus something, compute it in one instruction, with one rounding fewer."""
    for first, second in permutations(x.args) if x.op is Fn.ADD else ():
        if first.op is Fn.MUL:
            return fma(first.args[0], first.args[1], second)
    return x


def _on_integers(fn: Fn, *args: Reg) -> Reg:
    k, dtype = args[0].k, args[-1].dtype
    if fn in (Fn.ADD, Fn.SUB, Fn.MUL, Fn.NEG, Fn.FMA, Fn.SHL):
        # C leaves signed overflow undefined, and promotes narrow unsigned types to signed ones.
        first, *rest = (arg.cast(U64 if dtype.itemsize == 8 else U32) for arg in args)
        if fn is Fn.FMA:
            return (first * rest[0] + rest[1]).cast(dtype)
        return (0 - first if fn is Fn.NEG else k.apply(fn, first, *rest)).cast(dtype)
    if fn is Fn.ABS:
        return select(args[0] < 0, call(Fn.NEG, args[0]), args[0])
    if fn in (Fn.DIV, Fn.REM) and (args[1].constant or 0) <= 0:
        # Dividing by 0, or the least integer by -1, would trap. For those divisors the quotient is a * b.
        a, b = args
        special = (b == 0) | (b == (-1 if dtype.kind == "i" else 0))
        result = k.apply(fn, a, select(special, 1, b))
        return select(special, call(Fn.MUL, a, b), result) if fn is Fn.DIV else result
    return k.apply(fn, *args)


def convert(x: Reg, dtype: DType) -> Reg:
    """Convert as `Fn.CAST` is defined to."""
    if x.dtype == dtype:
        return x
    if unwidened(x).dtype == dtype:
        return unwidened(x)
    if (wide := x.k.narrowed_from.get(x)) is not None and (is_float(dtype) or is_integer(wide.dtype)):
        return convert(wide, dtype)
    if x.dtype in HALVES:
        return convert(_widen(x), dtype)
    if is_float8(x.dtype):
        return convert(_widen_float8(x), dtype)
    if is_float8(dtype):
        return _round_to_float8(convert(x, F32), dtype)
    if dtype in HALVES:
        return _round_to_half(_round_to_odd(x), dtype)
    if dtype == BOOL:
        return x != 0
    if x.constant is not None and dtype == F32 and x.dtype != F64 and abs(x.constant) < 2**24:
        return x.k.const(x.constant, dtype, x.lanes)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.cast(dtype)
    least, greatest = limits(dtype)
    if not x.k.hardware.simt and x.dtype == F32 and dtype.itemsize < 4 and least == 0:
        return _to_unsigned(x, dtype)
    ceiling = float(greatest + 1)
    below = ceiling * (1 - 2.0 ** -(24 if x.dtype == F32 else 53))
    safe = clamp(select(x == x, x, 0), least, min(below, greatest))
    return safe.cast(I32).cast(dtype) if dtype.itemsize < 4 else select(x >= ceiling, greatest, safe.cast(dtype))


def _to_unsigned(x: Reg, dtype: DType) -> Reg:
    """This is how pixels end. One comparison turns both NaN and negative numbers to 0."""
    rounds, greatest = x.op is Fn.RINT, limits(dtype)[1]
    x = x.args[0] if rounds else x
    positive = select(x > 0, x, 0)
    clipped = select(positive < greatest, positive, greatest)
    if not rounds:
        return clipped.cast(I32).cast(dtype)
    # Adding 2^23 rounds, and leaves the whole number in the last bits. Integer units are then free to cap it.
    bits = (positive + 2.0**23).bitcast(I32)
    narrow = select(bits < 0x4B000000 + greatest, bits, 0x4B000000 + greatest).cast(dtype)
    x.k.narrowed_from[narrow] = x.k.apply(Fn.RINT, clipped)
    return narrow


def saturate(x: Reg, dtype: DType) -> Reg:
    """Round a float32 to 16 bits, keeping it finite if it was. A subnormal float32 may give 0."""
    finite = fma(x, 2.0**-126, clamp(x, *limits(dtype)))  # Rounding loses the product, unless x is inf.
    native = dtype == BF16 and x.k.hardware.converts_bfloat16 and x.lanes % 4 == 0 and x.lanes.bit_count() == 1
    return finite.cast(dtype) if native else convert(finite, dtype)


def _round_to_odd(x: Reg) -> Reg:
    """Convert to float32, and set the last bit if that is inexact. Rounding again, to 16 bits, is then like rounding
    once: a number just beside a tie cannot have become one."""
    nearest = convert(x, F32)
    if x.dtype == F32 or x.dtype.itemsize < 4:
        return nearest
    back, bits = convert(nearest, x.dtype), nearest.bitcast(U32)
    away = ((back > x) & (x > 0)) | ((back < x) & (x < 0))
    return select(back == x, bits, select(away, bits - 1, bits) | 1).bitcast(F32)


def unwidened(x: Reg) -> Reg:
    """Return the 16-bit float that a value was widened from, or else the value."""
    return x.k.widened_from.get(x, x)


def _widen(x: Reg) -> Reg:
    if x.dtype == F16 and x.k.hardware.converts_half:
        wide = x.cast(F32)
    else:
        bits = x.bitcast(U16).cast(U32) << 16
        if x.dtype == F16:
            # Put the fields where float32 has them; the product then mends the exponent's bias, subnormals included.
            fields = (bits & 0x7FFF0000) >> 3
            size = (fields.bitcast(F32) * 2.0**112).bitcast(U32)
            bits = select(fields >= 0x0F800000, fields | 0x7F800000, size) | (bits & 0x80000000)
        wide = bits.bitcast(F32)
    x.k.widened_from[wide] = x
    return wide


def _widen_float8(x: Reg) -> Reg:
    """Its fields are put where float16 has them, and a product mends the exponent's bias."""
    bits = x.bitcast(U8).cast(U32)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).cast(U16).bitcast(F16)
    wide = select((bits & 0x7F) == 0x7F, math.nan, _widen(half) * 256)
    x.k.widened_from[wide] = x
    return wide


def _round_to_float8(x: Reg, dtype: DType) -> Reg:
    words = join([x, *[x.k.const(0, F32)] * (-x.lanes % 4)])
    return x.k.emit(Op.PACK, [words], dtype, words.lanes).slice(0, x.lanes)


def _round_to_half(x: Reg, dtype: DType) -> Reg:
    if x.k.hardware.quick_math and x.lanes % 2 == 0:
        return x.k.emit(Op.PACK, [x], dtype, x.lanes)
    if dtype == F16 and x.k.hardware.converts_half:
        return x.cast(F16)

    def drop_bits(bits: Reg, count: int) -> Reg:
        odd = (bits >> count) & 1
        return (bits + odd + ((1 << count - 1) - 1)) >> count

    bits = x.bitcast(U32)
    if dtype == BF16:
        result = drop_bits(bits, 16)
    else:
        size = abs(x)
        normal = drop_bits(clamp(size, 0, 65536).bitcast(U32) - (112 << 23), 13)
        subnormal = (size + 0.5).bitcast(U32) & 0x7FF  # The sum's last bit is worth 2^-24.
        result = select(size < 2.0**-14, subnormal, normal) | ((bits >> 16) & 0x8000)
    return select(x != x, 0x7FFF, result).cast(U16).bitcast(dtype)
