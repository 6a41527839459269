"""Reductions, running results, sorting and differences."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.dtypes import F64, arithmetic, is_float
from fusewright.errors import ModelError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.numpy_api.dispatch import floating, implements, only, promoted, tensor
from fusewright.functions import Fn, identity
from fusewright.graph.views import normalize_axes


def _kept(a: Any, where: Any, fill: Any) -> Any:
    return a if where is True else ops.where(tensor(where), a, tensor(fill, a.dtype))


def _total(fn: Fn, reduce: Callable[..., Any], combine: Callable[..., Any]) -> Callable[..., Any]:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        a = tensor(a)
        result = reduce(_kept(a, where, identity(fn, a.dtype)), axis, dtype=dtype, keepdims=keepdims)
        return result if initial is None else combine(result, tensor(initial, result.dtype))

    return total


def _extreme(fn: Fn, reduce: Callable[..., Any], combine: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Any:
        a = tensor(a)
        result = reduce(_kept(a, where, identity(fn, a.dtype)), axis, keepdims=keepdims)
        return result if initial is None else combine(result, tensor(initial, a.dtype))

    return extreme


total = implements(np.sum, np.ndarray.sum)(_total(Fn.ADD, ops.sum, ops.add))
product = implements(np.prod, np.ndarray.prod)(_total(Fn.MUL, ops.prod, ops.multiply))
greatest = implements(np.max, np.amax, np.ndarray.max)(_extreme(Fn.MAX, ops.max, ops.maximum))
least = implements(np.min, np.amin, np.ndarray.min)(_extreme(Fn.MIN, ops.min, ops.minimum))


@implements(np.any, np.ndarray.any)
def any_of(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return ops.any(_kept(tensor(a), where, False), axis, keepdims=keepdims)


@implements(np.all, np.ndarray.all)
def all_of(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return ops.all(_kept(tensor(a), where, True), axis, keepdims=keepdims)


def _along(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: operator(a, axis, keepdims=keepdims)


implements(np.count_nonzero)(_along(ops.count_nonzero))
implements(np.argmax, np.ndarray.argmax)(_along(ops.argmax))
implements(np.argmin, np.ndarray.argmin)(_along(ops.argmin))


@implements(np.ptp)
def peak_to_peak(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ops.max(a, axis, keepdims=keepdims) - ops.min(a, axis, keepdims=keepdims)


def _divided(a: Any, axis: Any, keepdims: bool, where: Any, less: float = 0) -> Any:
    """Return the sum of the chosen elements over their count less something, in at least float32."""
    count = ops.count_nonzero(ops.broadcast_to(tensor(where), a.shape), axis, keepdims=keepdims)
    wide = arithmetic(a.dtype)
    return total(a, axis, wide, keepdims=keepdims, where=where) / ops.maximum(tensor(count, wide) - less, 0)


@implements(np.mean, np.ndarray.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    a = floating(a, dtype)
    result = ops.mean(a, axis, keepdims=keepdims) if where is True else _divided(a, axis, keepdims, where)
    return tensor(result, a.dtype if dtype is None else dtype)


@implements(np.var, np.ndarray.var)
def variance(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float = 0,
) -> Any:
    a, less = floating(a, dtype), ddof or correction
    if where is True:
        result = ops.var(a, axis, correction=less, keepdims=keepdims)
    else:
        result = _divided(ops.square(a - _divided(a, axis, True, where)), axis, keepdims, where, less)
    return tensor(result, a.dtype if dtype is None else dtype)


@implements(np.std, np.ndarray.std)
def deviation(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return ops.sqrt(np.var(a, axis, dtype, **options))


def _skipping_nan(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def skipping(a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
        return reduce(a, *args, where=(a == a) & where, **options)

    return skipping


def _extreme_skipping_nan(extreme: Callable[..., Any]) -> Callable[..., Any]:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        result = extreme(a, axis, keepdims=keepdims, where=a == a)
        return ops.where(ops.any(a == a, axis, keepdims=keepdims), result, np.nan) if is_float(a.dtype) else result

    return skipping


def _place_skipping_nan(fn: Fn, find: Callable[..., Any]) -> Callable[..., Any]:
    return _along(lambda a, axis, keepdims: find(_kept(a, a == a, identity(fn, a.dtype)), axis, keepdims=keepdims))


for _name in ("sum", "prod", "mean", "var", "std"):
    implements(getattr(np, f"nan{_name}"))(_skipping_nan(getattr(np, _name)))
implements(np.nanargmax)(_place_skipping_nan(Fn.MAX, ops.argmax))
implements(np.nanargmin)(_place_skipping_nan(Fn.MIN, ops.argmin))
implements(np.nanmax)(_extreme_skipping_nan(greatest))
implements(np.nanmin)(_extreme_skipping_nan(least))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = promoted(floating(a), tensor(weights))
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise ModelError(f"the weights {weights} must have the shape of {a}, or lie along its one `axis`")
        weights = ops.broadcast_to(weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))], a.shape)
    return ops.sum(a * weights, axis, keepdims=keepdims) / ops.sum(weights, axis, keepdims=keepdims)


def _flat_unless(a: Any, axis: int | None) -> tuple[Any, int]:
    return (ops.reshape(a, -1), 0) if axis is None else (a, axis)


@implements(np.cumsum, np.ndarray.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return ops.cumulative_sum(*_flat_unless(a, axis), dtype=dtype)


@implements(np.cumprod, np.ndarray.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return ops.cumulative_prod(*_flat_unless(a, axis), dtype=dtype)


implements(np.cumulative_sum)(ops.cumulative_sum)
implements(np.cumulative_prod)(ops.cumulative_prod)


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return ops.sort(*_flat_unless(a, axis))


@implements(np.argsort, np.ndarray.argsort)
def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return ops.argsort(*_flat_unless(a, axis))


@implements(np.ndarray.sort)
def sort_in_place(a: Any, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = ops.sort(a, axis)


# NumPy leaves the order on each side of the kth element open, so a full sort is a partition too.
implements(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
implements(np.argpartition, np.ndarray.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@implements(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    only("method", method, "linear")
    shares, axes = np.asarray(q), normalize_axes(axis, a.ndim)
    if not np.all((shares >= 0) & (shares <= 1)):
        raise ModelError(f"quantiles lie from 0 to 1, which {q} does not")
    moved, count = ops.moveaxis(floating(a), axes, range(len(axes))), math.prod(a.shape[n] for n in axes)
    ordered = ops.sort(ops.reshape(moved, (count, *moved.shape[len(axes) :])), 0)
    ordered = ops.where(ordered[-1] != ordered[-1], np.nan, ordered)
    places = shares * (int(count) - 1)
    below, above = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    part = (places % 1).reshape(shares.shape + (1,) * (ordered.ndim - 1))
    part = part.item() if type(q) in (int, float) else part
    gap = above - below  # Interpolating from the nearer end keeps the result from passing the other.
    between = np.where(part < 0.5, np.add(below, np.multiply(gap, part)), np.add(above, np.multiply(gap, part - 1)))
    result = ops.where(below == above, below, between)
    return ops.expand_dims(result, [shares.ndim + n for n in axes]) if keepdims else result


@implements(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return quantile(
        a, q / 100 if type(q) in (int, float) else np.divide(q, 100), axis, method=method, keepdims=keepdims
    )


implements(np.median)(lambda a, axis=None, *, keepdims=False: quantile(a, 0.5, axis, keepdims=keepdims))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    edge = list(tensor(a).shape)
    edge[axis] = 1
    parts = promoted(*(tensor(part) for part in (prepend, a, append) if part is not None))
    return ops.diff(ops.concat([x if x.ndim else ops.broadcast_to(x, edge) for x in parts], axis), axis, n)


@implements(np.gradient)
def gradient(f: Any, *spacings: float, axis: Any = None) -> Any:
    axes, results = normalize_axes(axis, f.ndim), []
    steps = spacings * len(axes) if len(spacings) == 1 else spacings or (1,) * len(axes)
    for along, step in zip(axes, steps, strict=True):
        only("the rank of a spacing", np.ndim(step), 0)
        x = ops.moveaxis(floating(f), along, 0)
        slopes = ops.concat([x[1:2] - x[:1], (x[2:] - x[:-2]) / 2, x[-1:] - x[-2:-1]]) / float(step)
        results.append(ops.moveaxis(slopes, 0, along))
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1) -> Any:
    y = ops.moveaxis(tensor(y), axis, -1)
    if x is not None:
        dx = ops.diff(tensor(x) if np.ndim(x) == 1 else ops.moveaxis(tensor(x), axis, -1))
    return ops.sum(np.divide(np.multiply(y[..., 1:] + y[..., :-1], dx), 2.0), -1)


@implements(np.cov)
def covariance(m: Any, y: Any = None, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    parts = (tensor(x, F64) for x in (m, y) if x is not None)
    rows = np.vstack([x if rowvar else x.T for x in parts])
    centred = rows - ops.mean(rows, 1, keepdims=True)
    return np.squeeze(centred @ centred.T / (rows.shape[1] - (int(not bias) if ddof is None else ddof)))


@implements(np.corrcoef)
def correlation(x: Any, y: Any = None, *, rowvar: bool = True) -> Any:
    matrix = covariance(x, y, rowvar=rowvar)
    spread = ops.sqrt(np.diagonal(matrix) if matrix.ndim else matrix)
    return ops.clip(matrix / np.multiply.outer(spread, spread), -1, 1)
