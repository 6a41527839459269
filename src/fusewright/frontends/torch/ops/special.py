"""Special functions and orthogonal polynomials, which are computed in float64."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fusewright.dtypes import F64
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, as_value, broadcast_shapes, broadcast_to, known_numbers
from fusewright.operators import special
from fusewright.operators.elementwise import full, is_finite, where
from fusewright.operators.special import absolute, exp

HIGHEST_DEGREE = 1000  # There is a limit because a polynomial's recurrence is written out.


def _in_float64(function: Callable[..., Value], *operands: Operand) -> Value:
    values = [as_value(x, F64) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in values))
    return function(*(broadcast_to(x, shape) for x in values))


def _bessel_j(order: int, x: Value) -> Value:
    j = special.bessel(order, absolute(x))[0]
    return where(x < 0, -j, j) if order else j


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "lgamma": special.log_gamma,
    "digamma": special.digamma,
    "special_zeta": special.zeta,
    "igamma": lambda a, x: special.incomplete_gamma(a, x)[0],
    "igammac": lambda a, x: special.incomplete_gamma(a, x)[1],
    "erfc": special.erfc,
    "special_erfcx": special.erfcx,
    "erfinv": special.inverse_erf,
    "special_ndtri": lambda p: special.inverse_erfc(2 * p) * -math.sqrt(2),
    "special_airy_ai": special.airy,
    "special_spherical_bessel_j0": lambda x: where(absolute(x) <= 0, 1, where(is_finite(x), special.sin(x) / x, 1 / x)),
}
for _order in (0, 1):
    _scaled_i, _scaled_k = partial(special.scaled_bessel_i, _order), partial(special.scaled_bessel_k, _order)
    for _name in (("i0", "special_i1")[_order], f"special_modified_bessel_i{_order}"):
        _FUNCTIONS[_name] = lambda x, scaled=_scaled_i: scaled(x) * exp(absolute(x))
    _FUNCTIONS |= {
        f"special_i{_order}e": _scaled_i,
        f"special_scaled_modified_bessel_k{_order}": _scaled_k,
        f"special_modified_bessel_k{_order}": lambda x, scaled=_scaled_k: scaled(x) * exp(-x),
        f"special_bessel_j{_order}": partial(_bessel_j, _order),
        f"special_bessel_y{_order}": lambda x, order=_order: special.bessel(order, x)[1],
    }
for _name, _function in _FUNCTIONS.items():
    operator(_name)(partial(_in_float64, _function))


@operator("polygamma")
def polygamma(order: int, x: Value) -> Value:
    if not order:
        return _in_float64(special.digamma, x)
    return _in_float64(special.zeta, order + 1, x) * ((-1.0) ** (order + 1) * math.factorial(order))


# A recurrence gives the next polynomial from x, k, the kth polynomial and the one before it.
Recurrence = Callable[[Value, int, Value, Any], Value]


def _polynomial(first: Callable[[Value], Value], following: Recurrence, x: Operand, degree: Operand) -> Value:
    """The degrees are read while compiling, since the highest says how many steps there are."""
    x, degrees = as_value(x, F64), apply(Fn.TRUNC, as_value(degree, F64))
    if not (highest := known_numbers(degrees).max(initial=0)) <= HIGHEST_DEGREE:
        raise UnsupportedError(f"degrees above {HIGHEST_DEGREE} are not implemented")
    before, own = full(x.shape, 1, F64), first(x)
    result = where(degrees < 0, 0, before)
    for k in range(1, int(highest) + 1):
        result, before, own = where(degrees < k, result, own), own, following(x, k, own, before)
    return result


def _chebyshev(slope: int, offset: int, shifted: bool, x: Operand, degree: Operand) -> Value:
    x = 2 * as_value(x, F64) - 1 if shifted else x
    return _polynomial(lambda x: slope * x + offset, lambda x, _, p, q: 2 * x * p - q, x, degree)


for _kind, _first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    operator(f"special_chebyshev_polynomial_{_kind}")(partial(_chebyshev, *_first, False))
    operator(f"special_shifted_chebyshev_polynomial_{_kind}")(partial(_chebyshev, *_first, True))
_POLYNOMIALS: dict[str, tuple[Callable[[Value], Value], Recurrence]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}
for _name, _definition in _POLYNOMIALS.items():
    operator(f"special_{_name}")(partial(_polynomial, *_definition))
