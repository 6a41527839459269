"""Special functions, of float64 values.

They are rare in networks, so they are written for brevity: from series and from integrals that converge to about 14
digits, with no tables of fitted coefficients. The formulas are those of NIST's Digital Library of Mathematical
Functions, by whose section numbers they go.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold

import numpy as np

from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, constant
from fusewright.graph.views import copy, expand_dims
from fusewright.operators.elementwise import clip, is_infinite, is_nan, where
from fusewright.operators.reductions import reduce

NODES = 96  # Gauss-Legendre quadrature takes this many.
NEGLIGIBLE = 38  # An integral ends where its integrand has fallen by a factor of e to this power.
SHIFT = 10  # A recurrence takes an argument this far up, where the asymptotic series in BERNOULLI are accurate.
BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # These are B2, B4 and so on.
HANKEL_FROM, HANKEL_TERMS = 25, 16


def _unary(fn: Fn) -> Callable[[Value], Value]:
    return lambda x: apply(fn, x)


exp, expm1, log, sqrt, sin, cos, absolute = map(_unary, (Fn.EXP, Fn.EXPM1, Fn.LOG, Fn.SQRT, Fn.SIN, Fn.COS, Fn.ABS))


def _is(x: Value, number: Operand) -> Value:
    return apply(Fn.EQ, x, number)


def _is_whole(x: Value) -> Value:
    return _is(x, apply(Fn.FLOOR, x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    return fold(lambda total, own: total * x + own, coefficients[-3::-1], x * coefficients[-1] + coefficients[-2])


def _integral(integrand: Callable[..., Value], end: Value, *parameters: Value) -> Value:
    """Integrate `integrand(t, *parameters)` from 0 to `end`, for each element."""
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    span, *rest = (expand_dims(copy(x), -1) for x in (end, *parameters))
    return reduce(Fn.ADD, integrand(span * constant((nodes + 1) / 2), *rest) * constant(weights / 2), -1) * end


def _reduced_angle(x: Value) -> Value:
    """Return pi times x, less the nearest multiple of pi."""
    return (x - apply(Fn.RINT, x)) * math.pi


def log_gamma(x: Value) -> Value:
    """Return the logarithm of the gamma function's magnitude, by Stirling's series (5.11) and reflection (5.5)."""
    positive = where(x < 0, 1 - x, x)
    z, small = positive + SHIFT, clip(positive, hi=SHIFT)
    z, steps = where(positive < SHIFT, z, positive), fold(Value.__mul__, (small + k for k in range(SHIFT)))
    series = _polynomial(1 / (z * z), [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI)]) / z
    y = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + series - where(positive < SHIFT, log(steps), 0)
    y = where(x < 0, log(math.pi / absolute(sin(_reduced_angle(x)))) - y, y)
    return where(is_infinite(x), math.inf, where(_is(x, 1) | _is(x, 2), 0, y))


def digamma(x: Value) -> Value:
    positive = where(x < 0, 1 - x, x)
    z = positive + SHIFT
    series = _polynomial(1 / (z * z), [0, *(b / (2 * k + 2) for k, b in enumerate(BERNOULLI))])
    y = log(z) - 0.5 / z - series - sum(1 / (positive + k) for k in range(SHIFT))
    return where(x < 0, where(_is_whole(x), math.nan, y - math.pi / apply(Fn.TAN, _reduced_angle(x))), y)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's function. For a negative q, which takes a whole s, the terms before the first positive one are the
    difference of two more such sums."""
    rest, sign = q - apply(Fn.FLOOR, q), apply(Fn.POW, -1.0, s)
    y = _zeta_of_positive(s, where(q > 0, q, rest))
    y = where(q > 0, y, y + sign * (_zeta_of_positive(s, 1 - rest) - _zeta_of_positive(s, 1 - q)))
    return where(s < 1, math.nan, where(_is(s, 1) | ((q <= 0) & _is_whole(q)), math.inf, y))


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """This uses the Euler-Maclaurin formula (25.11)."""
    z, term = q + SHIFT, s / (q + SHIFT)
    tail = z / (s - 1) + 0.5
    for k, number in enumerate(BERNOULLI, 1):
        tail, term = tail + term * (number / math.factorial(2 * k)), term * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    first = apply(Fn.POW, expand_dims(q, -1) + constant(np.arange(float(SHIFT))), -expand_dims(s, -1))
    return reduce(Fn.ADD, first, -1) + apply(Fn.POW, z, -s) * tail


def incomplete_gamma(a: Value, x: Value) -> tuple[Value, Value]:
    """Return the regularised lower and upper functions (8.2). The smaller is integrated over the logarithm of its
    variable, for a + 1, where the integrand is short, and the recurrence (8.8) then takes one step down."""
    b = a + 1
    lower = x <= b
    width = sqrt(2 * NEGLIGIBLE / x) + where(lower, NEGLIGIBLE / x, 0)
    end = apply(Fn.MIN, NEGLIGIBLE / absolute(b - x), width)
    area = _integral(lambda t, b, x, way: exp(b * way * t - x * expm1(way * t)), end, b, x, where(lower, -1.0, b / b))
    step = exp(a * log(x) - x - log_gamma(b))
    smaller = where(is_infinite(x) | is_infinite(a), 0, step * where(lower, x * area + 1, x * area - 1))
    invalid = (a < 0) | (x < 0) | (_is(a, x) & (_is(a, 0) | is_infinite(a))) | is_nan(a) | is_nan(x)
    smaller = where(invalid, math.nan, smaller)
    return where(lower, smaller, 1 - smaller), where(lower, 1 - smaller, smaller)


def _erfcx_of_positive(x: Value) -> Value:
    end = NEGLIGIBLE / (x + sqrt(x * x + NEGLIGIBLE))
    area = _integral(lambda t, x: exp(-t * (t + 2 * x)), end, x)
    return where(x > 1e8, 1 / x, 2 * area) / math.sqrt(math.pi)


def erfcx(x: Value) -> Value:
    """exp(x * x) * erfc(x), from 7.7."""
    y = _erfcx_of_positive(absolute(x))
    return where(x < 0, 2 * exp(x * x) - y, y)


def erfc(x: Value) -> Value:
    y = _erfcx_of_positive(absolute(x)) * exp(-x * x)
    return where(x < 0, 2 - y, y)


def inverse_erfc(q: Value) -> Value:
    """This uses Newton's method on the logarithm, starting from Winitzki's approximation."""
    tail = apply(Fn.MIN, q, 2 - q)
    logarithm, shape = log(tail * (2 - tail)), 0.147
    middle = logarithm / 2 + 2 / (math.pi * shape)
    x = sqrt(sqrt(middle * middle - logarithm / shape) - middle)
    for _ in range(3):
        scaled = _erfcx_of_positive(x)
        x = x + (log(scaled) - x * x - log(tail)) * scaled * (math.sqrt(math.pi) / 2)
    x = where(_is(tail, 0), math.inf, where(_is(tail, 1), 0, x))
    return where(q > 1, -x, x)


def inverse_erf(y: Value) -> Value:
    """Near 0, where 1 - y has lost digits, one more of Newton's steps restores them."""
    x = inverse_erfc(1 - absolute(y))
    x = where(x < 0.5, x - (apply(Fn.ERF, x) - absolute(y)) * exp(x * x) * (math.sqrt(math.pi) / 2), x)
    return where(y < 0, -x, x)


def scaled_bessel_i(order: int, x: Value) -> Value:
    """I(x) * exp(-|x|), of order 0 or 1 (10.32)."""
    size = absolute(x)
    end = 2 * apply(Fn.ASIN, sqrt(clip(NEGLIGIBLE / 2 / size, hi=1)))

    def integrand(t: Value, size: Value) -> Value:
        half, whole = sin(t / 2), sin(t)
        return exp(-2 * size * half * half) * (whole * whole if order else 1)

    return where(is_infinite(x), 0, _integral(integrand, end, size) * (x if order else 1) / math.pi)


def scaled_bessel_k(order: float, x: Value) -> Value:
    """K(x) * exp(x), of an order up to 1 (10.32)."""

    def integrand(t: Value, x: Value) -> Value:
        half = apply(Fn.SINH, t / 2)
        return exp(-2 * x * half * half) * apply(Fn.COSH, t * order)

    area = _integral(integrand, 2 * apply(Fn.ASINH, sqrt(NEGLIGIBLE / 2 / x)), x)
    return where(_is(x, 0), math.inf, where(_is(x, math.inf), 0, area))


def bessel(order: float, x: Value) -> tuple[Value, Value]:
    """J and Y of an order up to 1, of which J needs an x that is not negative, by Schläfli's integrals (10.9) and, far
    out, Hankel's expansions (10.17)."""
    near, angle = clip(x, hi=HANKEL_FROM), order * math.pi
    pi, end = near * 0 + math.pi, apply(Fn.ASINH, NEGLIGIBLE / near)

    def decay(t: Value, x: Value, rate: float) -> Value:
        return exp(t * rate - x * apply(Fn.SINH, t))

    j = _integral(lambda t, x: cos(x * sin(t) - t * order), pi, near)
    if order % 1:
        j -= _integral(lambda t, x: decay(t, x, -order), end, near) * math.sin(angle)
    y = _integral(lambda t, x: sin(x * sin(t) - t * order), pi, near)
    y -= _integral(lambda t, x: decay(t, x, order) + decay(t, x, -order) * math.cos(angle), end, near)
    terms = np.cumprod([1, *((4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, HANKEL_TERMS))]).tolist()
    even, odd = _polynomial(-1 / (x * x), terms[::2]), _polynomial(-1 / (x * x), terms[1::2]) / x
    phase, size = x - (angle / 2 + math.pi / 4), sqrt(2 / math.pi / x)
    j = where(x < HANKEL_FROM, j / math.pi, size * (even * cos(phase) - odd * sin(phase)))
    y = where(x < HANKEL_FROM, y / math.pi, size * (even * sin(phase) + odd * cos(phase)))
    series = apply(Fn.POW, x / 2, order) * (1 - x * x / (4 * order + 4)) / math.gamma(order + 1)
    return where(x < 1e-3, series, j), where(x > 0, y, log(x))


def airy(x: Value) -> Value:
    """Ai, from Bessel functions of order 1/3 (9.6). They are singular at 0, where two terms of its series serve."""
    root = sqrt(absolute(x))
    z = absolute(x) * root * (2 / 3)
    j, y = bessel(1 / 3, z)
    decaying = scaled_bessel_k(1 / 3, z) * exp(-z) / (math.pi * math.sqrt(3))
    series = 3 ** (-2 / 3) / math.gamma(2 / 3) - x * (3 ** (-1 / 3) / math.gamma(1 / 3))
    return where(absolute(x) < 1e-5, series, root * where(x > 0, decaying, (j - y / math.sqrt(3)) / 2))
