"""Maxima and minima that NaN passes through."""

import math
from functools import partial, reduce

from fusewright.dtypes import BOOL, F32, U32, U64, is_float, limits
from fusewright.functions import Fn
from fusewright.kernel.ir import Reg, select


def extreme(fn: Fn, *operands: Reg) -> Reg:
    """x86's own instruction passes on a NaN only from its second operand, so the others are tested apart.
    On a GPU there are just two operands."""
    k, dtype = operands[0].k, operands[0].dtype
    if dtype == BOOL:
        return reduce(partial(k.apply, Fn.OR if fn is Fn.MAX else Fn.AND), operands)
    if dtype == F32 and k.hardware.extremes_pass_nan:
        return reduce(partial(k.apply, fn), operands)
    *others, best = sorted(operands, key=lambda x: x.constant is None)
    for x in reversed(others):
        best = select(best < x if fn is Fn.MAX else x < best, x, best)
    nans = [x != x for x in others if is_float(dtype) and (x.constant is None or math.isnan(x.constant))]
    if not nans:
        return best
    if k.hardware.simt:
        return select(nans[0], others[0], best)
    while len(nans) > 1:  # A pair takes only one comparison.
        nans.append(nans.pop(0) | nans.pop(0))
    bits = U32 if dtype == F32 else U64  # All ones are a NaN, and setting them costs a CPU less than choosing.
    ones = select(nans[0], k.const(limits(bits)[1], bits), 0)
    return (best.bitcast(bits) | ones).bitcast(dtype)


def clamp(x: Reg, lo: float, hi: float) -> Reg:
    return extreme(Fn.MIN, extreme(Fn.MAX, x, x.k.const(lo, x.dtype)), x.k.const(hi, x.dtype))
