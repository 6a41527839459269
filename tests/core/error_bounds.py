"""The float64 reference, with a bound on how far from it a correct kernel can be.

A random graph may cancel, overflow or round at a tie, so no fixed tolerance suits it. Instead each element carries a
radius: what rounding may have done to it so far. An infinite radius says that any result is right.
"""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusewright.dtypes import BOOL, F16, F32, F64, HALVES, arithmetic, is_float, limits
from fusewright.functions import TRANSCENDENTALS, Fn
from fusewright.graph import Value, topological
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import compute

FUNCTION_ULPS = 16  # what OpenCL allows its worst function
LONGEST_SUM = 65536  # A product with a longer K is no less accurate.
WINOGRAD_CHANNELS, WINOGRAD_ERROR = 16, 1e-5  # The error is a share of the window's norm times the filter's.


class Ball(NamedTuple):
    centre: np.ndarray
    radius: np.ndarray

    def excludes(self, found):
        with np.errstate(all="ignore"):
            wide = found.astype(F64)
            same = (wide if is_float(found.dtype) else found) == self.centre
            near = (np.abs(wide - self.centre) <= self.radius) & (self.radius > 0)
            return ~(same | near | (np.isnan(wide) & np.isnan(self.centre)) | np.isinf(self.radius))

    def may_be_zero(self):
        return (np.abs(self.centre) <= self.radius) & (self.radius > 0)


def may_overflow_float16(roots, inputs):
    """Tell whether the compiler may refuse to run a graph with that precision."""
    floats = [value for value in topological(roots) if value.dtype == F32]
    sizes = (np.nan_to_num(np.abs(x.centre), posinf=0) + x.radius for x in reference(floats, inputs, F16))
    return any((size >= limits(F16)[1]).any() for size in sizes)


def reference(roots, inputs, precision=None):
    """A ball for each root. `inputs` maps placeholders to arrays."""
    balls = {}
    with np.errstate(all="ignore"):
        for value in topological(roots):
            operands = [balls[operand] for operand in value.operands]
            centre = inputs[value] if value in inputs else compute(value, [ball.centre for ball in operands])
            centre = centre.astype(F64) if is_float(value.dtype) else centre
            ball = Ball(centre, np.broadcast_to(_radius(value, centre, operands), centre.shape))
            # Rounding twice to one type changes nothing, so moving elements about is free.
            if is_float(value.dtype) and not isinstance(value.op, p.View | p.Concat | p.Gather | p.Copy):
                if precision and value.dtype == F32:
                    ball = _rounded(ball, precision)
                elif value.dtype in HALVES and operands:
                    twice = value.operands[0].dtype.itemsize >= 4 and value.operands[0].dtype != F32
                    ball = _rounded(ball, value.dtype, 1.01 if twice else 0.51)  # wide types go by way of float32
            balls[value] = Ball(centre, np.where(np.isnan(ball.radius), np.inf, ball.radius))
    return [balls[root] for root in roots]


def _rounded(ball, dtype, ulps=0.51, size=None):
    """After roundings of numbers up to `size`. Results may be flushed to zero, and overflow may or may not happen."""
    info, finite = ml_dtypes.finfo(dtype), np.isfinite(ball.centre)
    size = np.where(finite, np.abs(ball.centre), 0) if size is None else size
    size = size + ball.radius
    tiny = max(float(info.smallest_subnormal), 4 * float(np.finfo(arithmetic(dtype)).tiny))
    radius = ball.radius + size * float(info.eps) * ulps + tiny
    return Ball(ball.centre, np.where(size >= float(info.max) * 0.99, np.inf, np.where(finite, radius, ball.radius)))


def _radius(value, centre, operands):
    def on(arrays, op=value.op):
        return compute(Value(op, value.operands, value.shape, F64), list(arrays))

    radii = [ball.radius for ball in operands]
    sizes = [np.nan_to_num(np.abs(ball.centre.astype(F64)), posinf=0) for ball in operands]
    match value.op:
        case p.Input() | p.Constant() | p.Iota():
            return 0.0
        case p.View():
            return on(radii, replace(value.op, fill=0))
        case p.Concat() | p.Copy():
            return on(radii)
        case p.Gather():
            return np.where(sum(radii[1:]) > 0, np.inf, on([radii[0], *(ball.centre for ball in operands[1:])]))
        case p.Elementwise(fn):
            return _elementwise(value, fn, centre, operands)
        case p.Reduce(Fn.MAX | Fn.MIN, axes):
            return radii[0].max(axes, keepdims=True, initial=0)
        case p.Reduce(Fn.MUL, axes) if is_float(value.dtype):
            size, largest = on([sizes[0] + radii[0]]), on([np.maximum(1, sizes[0] + radii[0])])
            # Some order of the factors may overflow or underflow on the way.
            radius = np.where((largest > 1e30) | ~np.isfinite(centre), np.inf, size - on(sizes) + largest * 1e-37)
            factors = math.prod(sizes[0].shape[axis] for axis in axes)
            return _rounded(Ball(centre, radius), arithmetic(value.dtype), factors, size).radius
        case p.Reduce(Fn.MUL, axes):
            return radii[0].max(axes, keepdims=True, initial=0)
        case p.Sort():
            return np.where(radii[0].any(1, keepdims=True), np.inf, 0)
        case p.Compact():
            return np.inf if radii[0].any() else on([operands[0].centre, radii[1]])
        case p.Suppress():
            return np.inf if any(radius.any() for radius in radii) else 0.0
        case p.Scatter(fn):
            places, op = operands[1].centre, p.Scatter(Fn.ADD)
            radius, size = (on([x[0].copy(), places, x[2]], op) for x in (radii, sizes))
            if radii[1].any():
                return np.inf
            if fn is not Fn.ADD:
                return radius
            # Each partial sum goes through memory, where it may have only 16 bits.
            terms = on([np.zeros(centre.shape), places, np.ones(places.shape)], op)
            if is_float(value.dtype):
                radius = _rounded(Ball(centre, radius), value.dtype, terms, size).radius
            terms = 1
        case p.Reduce() | p.Scan():
            radius, size, terms = on(radii), on(sizes), on([np.ones(sizes[0].shape)])
        case p.Transform(matrix, axes):
            magnitudes = p.Transform(tuple(tuple(map(abs, row)) for row in matrix), axes)
            radius, size, terms = on(radii, magnitudes), on(sizes, magnitudes), len(matrix[0]) ** len(axes)
        case p.Contract(batch, rows):
            terms = min(math.prod(sizes[0].shape[batch + rows :]), LONGEST_SUM)
            radius, size = on([radii[0], sizes[1] + radii[1]]) + on([sizes[0], radii[1]]), on(sizes)
            if value.dtype == F32 and value.op.depth > 1 and sizes[0].shape[-1] >= WINOGRAD_CHANNELS:
                window, weights = (on([x**2 if i == side else x**0 for i, x in enumerate(sizes)]) for side in (0, 1))
                radius = radius + WINOGRAD_ERROR * np.sqrt(window * weights)
            if not np.isfinite(centre).all():  # infinity times what may be zero
                for side in (0, 1):
                    flags = [np.isinf(b.centre) if i == side else b.may_be_zero() for i, b in enumerate(operands)]
                    radius = np.where(on(flag.astype(F64) for flag in flags) > 0, np.inf, radius)
    if not is_float(value.dtype):
        return np.where(radius == 0, 0.0, np.inf)
    # The errors of a long sum mostly cancel.
    return _rounded(Ball(centre, radius), arithmetic(value.dtype), 2 + 2 * np.sqrt(terms), size).radius


def _distance(a, b):
    a, b = a.astype(F64), b.astype(F64)
    gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def _elementwise(value, fn, centre, operands):
    if fn is Fn.WHERE:
        condition, a, b = operands
        either = _distance(a.centre, b.centre) * 1.001 + a.radius + b.radius + (a.centre != b.centre) * 1e-300
        either = either if is_float(value.dtype) else np.inf
        return np.where(condition.radius > 0, either, np.where(condition.centre, a.radius, b.radius))
    inexact = sum(ball.radius for ball in operands)
    radius = np.zeros(centre.shape)
    if not is_float(value.operands[0].dtype) or fn is Fn.BITCAST:
        radius = np.where((inexact > 0) | (np.isnan(operands[0].centre) if fn is Fn.BITCAST else False), np.inf, 0)
    elif np.any(inexact):
        ends = [(b.centre - b.radius, b.centre + b.radius) if b.radius.any() else (b.centre,) for b in operands]
        for corner in product(*ends):
            result = compute(value, corner)
            radius = np.maximum(radius, _distance(result, centre) if is_float(value.dtype) else result != centre)
        radius = np.where(np.isinf(inexact) | (_jumps(value, fn, *operands) & (inexact > 0)), np.inf, radius)
        radius = radius if is_float(value.dtype) else np.where(radius > 0, np.inf, 0)
        radius = np.maximum(radius, inexact) if fn in (Fn.SIN, Fn.COS) else radius
    if not is_float(value.dtype):
        return radius
    if np.isinf(centre).any() and fn is Fn.MUL:
        radius = np.where(np.isinf(centre) & (operands[0].may_be_zero() | operands[1].may_be_zero()), np.inf, radius)
    if fn is Fn.FMA:  # The product may be rounded, or not.
        exact = Ball(operands[0].centre * operands[1].centre, np.zeros(centre.shape))
        radius = radius + _rounded(exact, arithmetic(value.dtype), 2.02).radius
    ulps = FUNCTION_ULPS if fn in TRANSCENDENTALS else 3 if fn in (Fn.DIV, Fn.SQRT) else 1.01
    return _rounded(Ball(centre, radius), arithmetic(value.dtype), ulps).radius


def _jumps(value, fn, a, b=None, *_):
    """Where the function may have a pole or a step inside the ball that its corners do not show."""
    match fn:
        case Fn.DIV:
            return b.may_be_zero()
        case Fn.REM:
            slack = a.radius + b.radius * (np.abs(a.centre / b.centre) + 1)
            rest = np.abs(np.fmod(a.centre, b.centre))
            return (np.minimum(rest, np.abs(b.centre) - rest) <= 2 * slack) | b.may_be_zero()
        case Fn.TAN:
            return np.abs(np.cos(a.centre)) <= a.radius
        case Fn.POW:
            return a.centre <= a.radius
        case Fn.ATAN2:
            return a.may_be_zero()
        case Fn.LOG | Fn.SQRT | Fn.ASIN | Fn.ACOS | Fn.ATANH:
            return np.abs(a.centre) <= a.radius
        case Fn.EQ | Fn.NE:
            return np.abs(a.centre - b.centre) <= a.radius + b.radius
        case Fn.CAST if value.dtype == BOOL:
            return a.may_be_zero()
    return False
