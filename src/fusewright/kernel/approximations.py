"""Float32 functions from plain arithmetic, so that they run on whole vectors.

They are good to 6e-7 relative, and the sigmoid to 1e-6. The coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from fusewright.dtypes import F32, I32, U32
from fusewright.functions import Fn
from fusewright.kernel.extremes import clamp, extreme
from fusewright.kernel.ir import Reg, Variable, fma, select
from fusewright.kernel.ops import Op
from fusewright.machines.hardware import Hardware

_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # This has few bits, so its multiples are exact.
_PI_PARTS = 3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14  # All are positive, so -0 stays -0.
_ROUNDER = 1.5 * 2**23  # Adding it rounds to a whole number, and leaves that number in the low bits.
_NEAR_ANGLES = 2.0**16  # Up to here, three parts of pi leave enough of an angle's digits.


def approximation(fn: Fn, hardware: Hardware, coarse: bool, never_positive: bool) -> Callable[..., Reg] | None:
    """Return None where the device's own library should compute the function."""
    found: dict[Fn, Callable[..., Reg]] = {Fn.TANH: _tanh}
    if coarse or not hardware.math_library:  # A GELU adds 1 to it, which lays bare a quick reciprocal's error.
        found[Fn.ERF] = _erf
    if not hardware.math_library:
        found |= {Fn.EXPM1: _expm1, Fn.SIGMOID: _sigmoid, Fn.LOG: _log, Fn.LOG1P: _log1p}
        found |= {Fn.EXP: partial(_exp, never_positive=never_positive), Fn.ATAN: _atan}
        found |= {Fn.ASIN: _asin, Fn.ACOS: _acos}
        if hardware.has_fma:
            found |= {Fn.SIN: partial(_wave, Fn.SIN), Fn.COS: partial(_wave, Fn.COS), Fn.REM: _remainder}
    return found.get(fn)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """A polynomial whose last coefficient is 1 starts with an addition, for which some cores have separate units."""
    *rest, second, last = coefficients
    total = x + second if last == 1 else fma(x.k.const(last, F32, x.lanes), x, second)
    for coefficient in reversed(rest):
        total = fma(total, x, coefficient)
    return total


def _octaves(x: Reg, sign: int = 1, offset: int = 0) -> tuple[Reg, Reg]:
    """Return 2^(n + offset) and r, for x = sign * n * ln(2) + r with |r| <= ln(2) / 2. The power 2^-127 gives 0."""
    shifted = fma(x, sign / _LN2, _ROUNDER + 127 + offset)
    n = shifted - (_ROUNDER + 127 + offset)
    for part in (_LN2,) if x.k.hardware.has_fma else (_LN2_HIGH, _LN2 - _LN2_HIGH):
        x = fma(n, -sign * part, x)
    return (shifted.bitcast(U32) << 23).bitcast(F32), x


def _exp(x: Reg, never_positive: bool) -> Reg:
    """This is 2^(n - 1) times twice e^r, since 2^128 is no float32 although results just below it are. That also
    makes 0 of the results that would be subnormal, which are slow on many CPUs."""
    x = extreme(Fn.MAX, x, x.k.const(-87.3, F32)) if never_positive else clamp(x, -87.3, 89)
    power, r = _octaves(x, offset=-1)
    return _polynomial(r, [2 * c for c in (1, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290284)]) * power


def _expm1(x: Reg) -> Reg:
    """This is 2^n * (e^r - 1) + (2^n - 1), by halves as in `_exp`."""
    power, r = _octaves(clamp(x, -87.3, 89), offset=-1)
    series = _polynomial(r, (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518))
    half = fma(fma(series, r * r, r), power, power - 0.5)
    return select(abs(x) < 1e-8, x, half + half)


def _sigmoid(x: Reg) -> Reg:
    """e^-r is (c - r) / (c + r) for c = r * coth(r / 2), which is nearly a parabola. That division is free, as it
    merges with the one in 1 / (1 + e^-x)."""
    power, r = _octaves(clamp(x, -89, 87), sign=-1)
    c = _polynomial(r * r, (2.0000126, 0.1662502))
    above = c + r
    return above / fma(power, c - r, above)


def _log(x: Reg, subnormals: bool = True) -> Reg:
    """This is n * ln(2) + 2 * atanh((m - 1) / (m + 1)), for x = 2^n * m with m between sqrt(1/2) and sqrt(2)."""
    tiny, root_half = x < 2.0**-126, 0x3F3504F3
    bits = (select(tiny, x * 2.0**23, x) if subnormals else x).bitcast(U32) - root_half
    m = ((bits & 2**23 - 1) + root_half).bitcast(F32)
    n = (bits.bitcast(I32) >> 23).cast(F32)
    n = n - select(tiny, x.k.const(23, F32), 0) if subnormals else n
    s = (m - 1) / (m + 1)
    result = fma(s, _polynomial(s * s, (2, 0.6665561, 0.41202384)), n * _LN2)
    result = select(x < math.inf, result, x)
    return select(x == 0, -math.inf, select(x < 0, math.nan, result))


def _log1p(x: Reg) -> Reg:
    """This is log(u) for the rounded u = 1 + x, plus what the rounding took away times the slope there."""
    u = x + 1
    lost = (x - (u - 1)) / u  # It is NaN where the result is infinite.
    result = _log(u, subnormals=False) + select(lost < 1, lost, 1)
    return select(u == 1, x, result)


def _wave(fn: Fn, x: Reg) -> Reg:
    """A sine or cosine is the sine of the distance to its nearest zero. Huge angles are left to the library."""
    shifted = fma(x, 1 / math.pi, _ROUNDER) if fn is Fn.SIN else fma(x, 1 / math.pi, 0.5) + _ROUNDER
    half_turns, r = shifted - _ROUNDER if fn is Fn.SIN else shifted - _ROUNDER - 0.5, x
    for part in _PI_PARTS:
        r = fma(half_turns, -part, r)
    series = _polynomial(r * r, (1, -0.16666658, 0.008333011, -0.00019805404, 2.5962695e-06))
    sign = shifted.bitcast(U32) << 31
    signed = ((r * series).bitcast(U32) ^ sign).bitcast(F32)
    return _or_from_library(clamp(signed, -1, 1), abs(x) > _NEAR_ANGLES, fn, x)


def _remainder(x: Reg, y: Reg) -> Reg:
    """This is exact: a quotient with room for a fraction is at most one too large, and the fma loses nothing."""
    size, step = abs(x), abs(y)
    count = x.k.apply(Fn.TRUNC, size / step)
    rest = fma(-count, step, size)
    rest = select(rest < 0, rest + step, rest)
    plain = (count < 2**23) & (step < math.inf)
    return _or_from_library(_signed(rest, x.splat(rest.lanes)), ~plain, Fn.REM, x, y)


def _or_from_library(usual: Reg, unusual: Reg, fn: Fn, *args: Reg) -> Reg:
    k, result, operands = usual.k, Variable(usual), [x.splat(usual.lanes) for x in args]
    with k.when_any(unusual):
        # The library is called for every lane, and answers soonest for a tiny number.
        tiny, depth = k.const(2.0**-20, F32).splat(usual.lanes), k.scope.depth
        operands = [
            k.emit(Fn.WHERE, [unusual.splat(usual.lanes), x, tiny], F32, usual.lanes, outermost=depth) for x in operands
        ]
        result.value = select(unusual, k.emit(fn, operands, F32, usual.lanes, outermost=depth), result.value)
    return result.value


def _atan(x: Reg) -> Reg:
    """Beyond 1, the angle is a right one less that of the reciprocal."""
    steep = abs(x) > 1
    t = select(steep, -1 / x, x)
    series = (1, -0.33332393, 0.19974214, -0.1404133, 0.09968479, -0.06020323, 0.02473414, -0.0048225573)
    angle = t * _polynomial(t * t, series)
    return select(steep, select(x < 0, x.k.const(-math.pi / 2, F32), math.pi / 2) + angle, angle)


def _half_arc(x: Reg) -> tuple[Reg, Reg]:
    """Return whether |x| > 1/2 and, if so, half the arc cosine of |x|; otherwise its arc sine."""
    size = abs(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), x * x)
    sine = select(steep, x.k.apply(Fn.SQRT, square), size)
    return steep, sine * _polynomial(square, (1, 0.1666558, 0.07540536, 0.04003462, 0.04995399))


def _asin(x: Reg) -> Reg:
    steep, arc = _half_arc(x)
    return _signed(select(steep, fma(arc, -2, math.pi / 2), arc), x)


def _acos(x: Reg) -> Reg:
    steep, arc = _half_arc(x)
    arc, start = _signed(arc, x), select(x < 0, x.k.const(math.pi, F32), 0)
    return select(steep, fma(arc, 2, start), math.pi / 2 - arc)


def _signed(size: Reg, like: Reg) -> Reg:
    return (size.bitcast(U32) | (like.bitcast(U32) & 1 << 31)).bitcast(F32)


def shifted_erf(x: Reg, scale: float) -> Reg:
    """Give scale * (1 + erf(x)), a GELU's factor, to 3e-5 in half the instructions: erfc is 2 to a polynomial."""
    exponent = _polynomial(abs(x), (math.log2(scale), -1.6272833, -0.92158516, -0.14387103, 0.026684872, -0.0023462017))
    tail = x.k.emit(Op.EXP2, [exponent], F32, x.lanes)
    return select(x < 0, tail, 2 * scale - tail)


def _saturating(edge: float, above: Sequence[float], below: Sequence[float]) -> Callable[[Reg], Reg]:
    """Make an odd function that is x * P(x^2) / Q(x^2) up to `edge`, and exactly 1 from there on."""

    def approximate(x: Reg) -> Reg:
        k = x.k
        square = extreme(Fn.MIN, x * x, k.const(edge**2, F32))
        p, q = _polynomial(square, above), _polynomial(square, below)
        # Where the division is a real one, the product comes first so that it need not wait.
        result = x * (p * k.emit(Op.RECIPROCAL, [q], F32, q.lanes)) if k.hardware.quick_math else x * p / q
        return clamp(result, -1, 1)  # Past the edge the ratio is fixed, so the product passes 1.

    return approximate


_tanh = _saturating(
    8.7,
    (1.0, 0.13400471, 0.0035187493, 2.0993915e-05, 1.3897741e-08),
    (1.0, 0.4673379, 0.025964914, 0.00033236563, 7.9965736e-07),
)
_ERF_LAST = 1.6852306e-05  # Both polynomials are scaled to make this coefficient 1.
_erf = _saturating(
    3.85,
    [c / _ERF_LAST for c in (1.1283789, 0.2994275, 0.065291636, 0.007908232, 0.00028507167)],
    [c / _ERF_LAST for c in (1.0, 0.59868693, 0.15746142, 0.0233661, 0.001992297, _ERF_LAST)],
)
