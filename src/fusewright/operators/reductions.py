"""Reductions, and the operators that are several reductions over the same axes."""

from collections.abc import Sequence
from typing import TypeAlias

from fusewright.dtypes import BOOL, arithmetic
from fusewright.functions import Fn
from fusewright.graph import Value, apply, as_value, cast, to_float
from fusewright.graph.primitives import Reduce
from fusewright.graph.views import normalize_axes, squeeze
from fusewright.index import volume
from fusewright.operators.elementwise import inverse_root

Axes: TypeAlias = int | Sequence[int] | None


def reduce(fn: Fn, x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Reduce by ADD, MUL, MAX or MIN, in the type of x."""
    axes = tuple(sorted(normalize_axes(axis, x.rank)))
    if x.dtype == BOOL:
        fn = {Fn.ADD: Fn.MAX, Fn.MUL: Fn.MIN}.get(fn, fn)
    if any(x.shape[a] != 1 for a in axes):
        x = Value(Reduce(fn, axes), (x,), [1 if a in axes else n for a, n in enumerate(x.shape)], x.dtype)
    return x if keepdims else squeeze(x, axes)


def widened(x: Value) -> Value:
    """Return x as a float of at least 32 bits, so that sums and squares of it do not overflow where they are stored."""
    x = to_float(x)
    return cast(x, arithmetic(x.dtype))


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    count = volume(x.shape[a] for a in normalize_axes(axis, x.rank))
    return cast(reduce(Fn.ADD, widened(x), axis, keepdims) / count, to_float(x).dtype)


def variance(x: Value, axis: Axes, correction: float, keepdims: bool) -> Value:
    """Return the sum of squared distances from the mean, over the count less `correction`, widened."""
    centred = widened(x) - mean(widened(x), axis, keepdims=True)
    count = as_value(volume(x.shape[a] for a in normalize_axes(axis, x.rank)), centred.dtype)
    return reduce(Fn.ADD, centred * centred, axis, keepdims) / apply(Fn.MAX, count - correction, 0)


def softmax(x: Value, axis: Axes = -1, *, beta: float = 1.0, log: bool = False) -> Value:
    scaled = widened(x) if beta == 1 else widened(x) * beta
    shifted = scaled - reduce(Fn.MAX, scaled, axis, keepdims=True)
    weights = apply(Fn.EXP, shifted)
    total = reduce(Fn.ADD, weights, axis, keepdims=True)
    return cast(shifted - log_of_sum(weights, axis) if log else weights * (1 / total), to_float(x).dtype)


def log_of_sum(weights: Value, axis: Axes) -> Value:
    """Weights of exactly 1, as a softmax's greatest is, are counted apart: added to one, a tiny rest would be lost."""
    is_one = apply(Fn.EQ, weights, 1)
    ones = reduce(Fn.ADD, cast(is_one, weights.dtype), axis, keepdims=True)
    rest = reduce(Fn.ADD, apply(Fn.WHERE, is_one, 0, weights), axis, keepdims=True)
    return apply(Fn.WHERE, ones > 0, apply(Fn.LOG1P, rest + (ones - 1)), apply(Fn.LOG, rest))


def standardize(x: Value, axis: Axes, epsilon: float) -> tuple[Value, Value, Value]:
    """Return x with zero mean and unit variance, its mean, and its reciprocal deviation, all widened.

    The variance is taken around the mean: as a difference of two large means it would cancel away.
    """
    wide = widened(x)
    centre = mean(wide, axis, keepdims=True)
    centred = wide - centre
    scale = inverse_rms(centred, axis, epsilon)
    return centred * scale, centre, scale


def unit_rms(x: Value, axis: Axes, epsilon: float) -> Value:
    """Return x over its root mean square, widened."""
    wide = widened(x)
    return wide * inverse_rms(wide, axis, epsilon)


def inverse_rms(x: Value, axis: Axes, epsilon: float) -> Value:
    return inverse_root(mean(x * x, axis, keepdims=True) + epsilon)


def affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    scaled = x * scale if scale else x
    return scaled + bias if bias else scaled


def gain_and_shift(
    scale: Value | None, bias: Value | None, centre: Value, variance: Value, epsilon: float
) -> tuple[Value, Value]:
    """Return a batch norm as one multiply-add."""
    gain = (widened(scale) if scale else 1) / apply(Fn.SQRT, widened(variance) + epsilon)
    return gain, affine(-centre, gain, bias)
