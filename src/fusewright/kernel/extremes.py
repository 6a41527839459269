"""Maxima and minima that NaN passes through."""

import math

from fusewright.dtypes import BOOL, F32, U32, U64, is_float, limits
from fusewright.functions import Fn
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Op, Reg


def extreme(k: Builder, fn: Fn, a: Reg, b: Reg) -> Reg:
    if a.dtype == BOOL:
        return k.apply(Fn.OR if fn is Fn.MAX else Fn.AND, a, b)
    if a.dtype == F32 and k.hardware.quick_math:
        return k.apply(fn, a, b)
    if b.op is Op.CONST:
        a, b = b, a
    best = k.apply(Fn.WHERE, k.apply(Fn.LT, *((b, a) if fn is Fn.MAX else (a, b))), a, b)  # b if either is NaN
    if not is_float(a.dtype) or (a.op is Op.CONST and not math.isnan(a.detail)):
        return best
    if k.hardware.threaded:
        return k.apply(Fn.WHERE, k.apply(Fn.NE, a, a), a, best)
    bits = U32 if a.dtype == F32 else U64  # all ones are a NaN, and setting them costs a core less than choosing
    ones = k.apply(Fn.WHERE, k.apply(Fn.NE, a, a), k.const(limits(bits)[1], bits), 0)
    return k.bitcast(k.apply(Fn.OR, k.bitcast(best, bits), ones), a.dtype)


def clamp(k: Builder, x: Reg, lo: float, hi: float) -> Reg:
    return extreme(k, Fn.MIN, extreme(k, Fn.MAX, x, k.const(lo, x.dtype)), k.const(hi, x.dtype))
