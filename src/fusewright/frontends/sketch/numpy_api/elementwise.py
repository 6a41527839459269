"""NumPy's elementwise functions that are not ufuncs, and those that look each element up in a table."""

from typing import Any

import numpy as np

from fusewright.dtypes import F64, is_float, is_integer, limits
from fusewright.errors import UnsupportedError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.numpy_api.dispatch import floating, implements, only, promoted, tensor
from fusewright.frontends.sketch.refusals import refuse
from fusewright.frontends.sketch.tensor import Tensor


@implements(np.where)
def where(condition: Any, *branches: Any) -> Any:
    return ops.where(tensor(condition), *promoted(*branches)) if branches else refuse(np.nonzero)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ops.where(tensor(condition), choice, result)
    return result


@implements(np.clip, np.ndarray.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a, low, high = tensor(a), min if a_min is None else a_min, max if a_max is None else a_max
    if is_integer(a.dtype):  # A bound that the type cannot reach is no bound.
        low = None if type(low) is int and low < limits(a.dtype)[0] else low
        high = None if type(high) is int and high > limits(a.dtype)[1] else high
    a, *bounds = promoted(a, *(bound for bound in (low, high) if bound is not None))
    a = a.copy("K") if low is None else ops.maximum(a, bounds[0])
    return a if high is None else ops.minimum(a, bounds[-1])


@implements(np.round, np.around, np.ndarray.round)
def round(a: Any, decimals: int = 0) -> Any:
    if not is_float(a.dtype) and decimals >= 0:
        return a.copy("K")
    if decimals == 0:
        return ops.round(a)
    x, scale = floating(a), 10.0 ** abs(decimals)
    return tensor(ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale, a.dtype)


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = floating(x) * np.pi
    return ops.where(angle == 0, 1, ops.sin(angle) / angle)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = x.copy("K") if copy else x
    if is_float(x.dtype):
        least, greatest = limits(x.dtype)
        fills = [nan, greatest if posinf is None else posinf, least if neginf is None else neginf]
        result[...] = select([x != x, x == np.inf, x == -np.inf], fills, x)
    return result


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = map(floating, promoted(a, b))
    close = (abs(a - b) <= abs(b) * rtol + atol) & ops.isfinite(b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return ops.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    a, b = promoted(tensor(a1), tensor(a2))
    return ops.all(a == b) if a.shape == b.shape else tensor(False)


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    x, listed = promoted(tensor(element), tensor(test_elements))
    return ops.any(x[..., None] == ops.reshape(listed, -1), -1) ^ invert


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    coefficients, x = promoted(tensor(p), tensor(x))
    total = ops.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@implements(np.searchsorted, np.ndarray.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """This binary search finds one bit of each place in each round. NaN is the greatest."""
    only("side", side, "left", "right")
    table, v = promoted(tensor(a), tensor(v))
    place, length = ops.zeros_like(v, "int64"), len(table)
    for bit in reversed(range(length.bit_length())):
        further = place + (1 << bit)
        entry = table[ops.minimum(further, length) - 1]
        before = (entry < v) | (v != v) & (entry == entry) if side == "left" else (entry <= v) | (v != v)
        place = ops.where(before & (further <= length), further, place)
    return place


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    if isinstance(bins, Tensor) or np.any(np.diff(np.asarray(bins, F64)) < 0):
        raise UnsupportedError("it needs constant bins that rise; use np.searchsorted")
    return searchsorted(bins, x, "left" if right else "right")


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (tensor(part, F64) for part in (x, xp, fp))
    start = ops.maximum(searchsorted(xp, x, "right") - 1, 0)
    end = ops.minimum(start + 1, len(xp) - 1)
    between = fp[start] + (fp[end] - fp[start]) / (xp[end] - xp[start]) * (x - xp[start])
    ends = fp[0] if left is None else left, fp[-1] if right is None else right
    return select([x < xp[0], x > xp[-1], x == xp[start]], [*ends, fp[start]], between)
