"""Resampling, one axis at a time.

Where positions are exact fractions, pixels are reached through index maps alone. A scale such as 0.6 is no such
fraction, and the libraries that define resizing round its positions to float32. So those are computed, and gathered at.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TypeAlias

import numpy as np

from fusewright.dtypes import F32, I32, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, apply, as_value, cast, iota, known, to_float
from fusewright.graph.views import copy, expand_dims, replaced, reshape, section, squeeze, view
from fusewright.index import Index, Shape, at_most, axes_of, bounds, ceil_div, equal, maximum, minimum, specialise
from fusewright.operators.elementwise import clip, full, round_away, sum_of_products, where
from fusewright.operators.indexing import take
from fusewright.operators.reductions import reduce, widened

MOST_UNROLLED_TAPS = 4  # More taps than a cubic's are summed in a loop.
SHORT_DENOMINATOR = 64  # With a scale such as 2.5 or 0.125, float32 computes as exactly as fractions do.
FLOAT32_DIGITS = 24
TIE = 1e-6  # A position this close to the middle between two pixels is a tie, as in onnxruntime.

Ratio: TypeAlias = tuple[Index, Index]  # A ratio is the size after resizing, and the size before.


@dataclass(frozen=True)
class Sampling:
    """`count` samples of an axis, of which the ith lies at input position (step*i + start) / unit."""

    count: Index
    step: Index
    start: Index
    unit: Index
    ratio: Ratio  # This decides how much antialiasing blurs.

    def position(self, i: Index) -> Index:
        """Return the position in units of 1/unit of a pixel."""
        return self.step * i + self.start

    def taps(self, x: Value, axis: int, radius: int, dtype: DType) -> tuple[Value, Value, Value]:
        """Return the pixels around each sample, along a new axis after `axis`. Their places and their distances from
        the sample come as tables of [count, 2 * radius]."""

        def pixel(i: Index, tap: Index) -> Index:
            return self.position(i) // self.unit + tap + 1 - radius

        i, tap = axes_of(table := (self.count, 2 * radius))
        offsets = iota(table, (tap + 1 - radius) * self.unit - self.position(i) % self.unit)
        pixels = view(
            x,
            x.shape[:axis] + table + x.shape[axis + 1 :],
            lambda p: (*p[:axis], _clamped(pixel(p[axis], p[axis + 1]), x.shape[axis]), *p[axis + 2 :]),
        )
        return pixels, iota(table, pixel(i, tap), I32), apply(Fn.ABS, cast(offsets, dtype)) / self.unit


@dataclass(frozen=True)
class FloatSampling:
    """Samples of an axis at a vector of float32 positions."""

    positions: Value
    ratio: Ratio

    def taps(self, x: Value, axis: int, radius: int, dtype: DType) -> tuple[Value, Value, Value]:
        centres = expand_dims(self.positions, 1)
        places = apply(Fn.FLOOR, centres) + (_counted(2 * radius) + (1 - radius))
        return _picked(x, axis, places), places, _tabled(cast(apply(Fn.ABS, places - centres), dtype))


def _counted(count: Index) -> Value:
    return cast(iota((count,), axes_of((count,))[0], I32), F32)


def _tabled(table: Value) -> Value:
    """A table that depends on sizes is computed once in a run, instead of once for every pixel that uses it."""
    return table if table.stage is Stage.CONSTANT else copy(table)


def _clamped(pixel: Index, extent: Index) -> Index:
    return minimum(maximum(pixel, 0), extent - 1)


def _picked(x: Value, axis: int, places: Value) -> Value:
    return take(x, _tabled(clip(cast(places, I32), 0, x.shape[axis] - 1)), axis)


def scaled_size(extent: Index, scale: float) -> Index:
    """floor(extent * scale) as float32 computes it, in which a product just below a whole number is rounded up to it.

    The result is an index expression, so the extent may be open."""
    if not 0 < scale < math.inf:
        raise ModelError(f"the scale {scale} must be positive")
    top, bottom = float(np.float32(scale)).as_integer_ratio()
    if bottom <= SHORT_DENOMINATOR:
        return extent * top // bottom
    # Rounding adds at most half of the product's last digit, which doubles where the product reaches a power of two.
    half: Index = 1
    for power in (1 << digit for digit in range(1, FLOAT32_DIGITS)):
        if (reached := -(-power * bottom // top)) <= bounds(extent)[1]:
            half = maximum(half, minimum((extent + 1 - reached) * power, power))
    finest = max(bottom, 1 << FLOAT32_DIGITS)
    return (extent * top * (finest // bottom) + half * (finest >> FLOAT32_DIGITS)) // finest


def _ratio(extent: Index, count: Index, scale: float | Ratio | None) -> Ratio:
    """`scale` is the factor that was asked for, where count / extent only approximates it."""
    new, old = float(np.float32(scale)).as_integer_ratio() if isinstance(scale, float) else scale or (count, extent)
    if isinstance(new, int) and isinstance(old, int) and new and old:
        return Fraction(new, old).as_integer_ratio()
    if old != 0 and isinstance(whole := new // old, int) and whole * old == new:
        return whole, 1
    return new, old


def _is_short(above: Index, below: Index) -> bool:
    """Tell whether the fraction is a float32 of so few digits that rounding moves no position across a pixel's edge."""
    return isinstance(above, int) and isinstance(below, int) and below.bit_count() == 1 and below <= SHORT_DENOMINATOR


def _quotient(above: Index, below: Index) -> Value:
    return as_value(above, F32) / as_value(below, F32)


def _exact_sampling(mode: str, extent: Index, count: Index, ratio: Ratio) -> Sampling:
    new, old = ratio
    match mode:
        case "asymmetric":
            return Sampling(count, old, 0, new, ratio)
        case "pytorch_half_pixel" | "align_corners" if equal(count, 1):
            return Sampling(count, 0, 0, 1, ratio)
        case "half_pixel" | "pytorch_half_pixel":
            return Sampling(count, 2 * old, old - new, 2 * new, ratio)
        case "half_pixel_symmetric":
            return Sampling(count, 2 * old, old - new + extent * new - count * old, 2 * new, ratio)
        case "tf_half_pixel_for_nn":
            return Sampling(count, 2 * old, old, 2 * new, ratio)
        case "align_corners":
            return Sampling(count, extent - 1, 0, count - 1, ratio)
    raise UnsupportedError(f"coordinate mode {mode!r} is not implemented; use half_pixel, asymmetric or align_corners")


def _float_sampling(mode: str, extent: Index, exact: Sampling) -> Sampling | FloatSampling:
    """Return the same samples as float32 places them, in the modes that divide by the scale."""
    if _is_short(*exact.ratio) or mode == "align_corners" or exact.step == 0:
        return exact
    i, scale = _counted(exact.count), _quotient(*exact.ratio)
    positions = i / scale if mode == "asymmetric" else (i + 0.5) / scale
    if mode == "half_pixel_symmetric":
        positions += (1 - exact.count / (scale * extent)) * _quotient(extent, 2)
    return FloatSampling(positions if mode in ("asymmetric", "tf_half_pixel_for_nn") else positions - 0.5, exact.ratio)


def sampling(mode: str, extent: Index, count: Index, scale: float | Ratio | None = None) -> Sampling | FloatSampling:
    """Return the samples to interpolate at, in one of ONNX's coordinate modes."""
    exact = _exact_sampling(mode, extent, count, _ratio(extent, count, scale))
    return _float_sampling(mode, extent, exact) if isinstance(scale, float) else exact


def cropping(extent: Index, count: Index, scale: float | Ratio | None, start: Value, end: Value) -> FloatSampling:
    """Return samples from `start` to `end`, where 0 is the first pixel and 1 the last."""
    start, end = cast(start, F32), cast(end, F32)
    if equal(count, 1):
        positions = reshape((start + end) * 0.5 * (extent - 1), (1,))
    else:
        positions = start * (extent - 1) + _counted(count) * (end - start) * (extent - 1) / (count - 1)
    return FloatSampling(_tabled(positions), _ratio(extent, count, scale))


def is_outside(x: Value, axis: int, samples: FloatSampling) -> Value:
    """Mark the samples before the first pixel of x or behind the last, shaped to broadcast against the result."""
    outside = (samples.positions < 0) | (samples.positions > x.shape[axis] - 1)
    return reshape(outside, outside.shape + (1,) * (x.rank - axis - 1))


def _nearest_pixel(samples: Sampling, rounding: str, i: Index) -> Index:
    unit = samples.unit
    nudges = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_floor": unit - 1, "round_prefer_ceil": unit}
    return (2 * samples.position(i) + nudges[rounding]) // (2 * unit)


ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": partial(apply, Fn.FLOOR),
    "ceil": partial(apply, Fn.CEIL),
    "round_prefer_floor": lambda x: (below := apply(Fn.FLOOR, x)) + cast(x - below > 0.5 + TIE, F32),
    "round_prefer_ceil": lambda x: (below := apply(Fn.FLOOR, x)) + cast(x - below >= 0.5 - TIE, F32),
}


def _nearest(x: Value, axis: int, exact: Sampling, rounding: str, rounded: Value | None) -> Value:
    """Take the pixels at the `rounded` places. A view reaches them if the exact samples are known to pick the same."""
    shape = replaced(x.shape, axis, exact.count)

    def pixel(i: Index) -> Index:
        return _clamped(_nearest_pixel(exact, rounding, i), x.shape[axis])

    if rounded:
        places = iota(rounded.shape, pixel(axes_of(rounded.shape)[0]), I32)
        agree = apply(Fn.EQ, places, clip(cast(rounded, I32), 0, x.shape[axis] - 1))
        if agree.stage is not Stage.CONSTANT or not known(agree).all():
            return _picked(x, axis, rounded)
    if shape == x.shape and pixel(axes_of(shape)[axis]) == axes_of(shape)[axis]:
        return x
    return view(x, shape, lambda point: replaced(point, axis, pixel(point[axis])))


def nearest(x: Value, axis: int, count: Index, scale: float | Ratio | None, mode: str, rounding: str) -> Value:
    """ONNX's nearest pixels, in one of its coordinate modes and `ROUNDINGS`."""
    extent = x.shape[axis]
    exact = _exact_sampling(mode, extent, count, _ratio(extent, count, scale))
    samples = _float_sampling(mode, extent, exact)
    rounded = ROUNDINGS[rounding](samples.positions) if isinstance(samples, FloatSampling) else None
    return _nearest(x, axis, exact, rounding, rounded)


def nearest_at(x: Value, axis: int, samples: FloatSampling, rounding: str) -> Value:
    return _picked(x, axis, ROUNDINGS[rounding](samples.positions))


@dataclass(frozen=True)
class Filter:
    radius: int
    weight: Callable[[Value], Value]  # It gives the weight of a pixel at some distance.
    has_spare_taps: bool = False  # Some samples cover fewer pixels than the radius allows for.


def _keys(a: float, d: Value) -> Value:
    return where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


LINEAR = Filter(1, lambda distance: apply(Fn.MAX, 1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    return Filter(2, partial(_keys, a))


def interpolate(
    x: Value,
    axis: int,
    samples: Sampling | FloatSampling,
    kernel: Filter,
    *,
    antialias: bool = False,
    exclude_outside: bool = False,
    rounded: Callable[[Value], Value] | None = None,
) -> Value:
    """Return a weighted sum of the pixels around each sample; integers give float32. The edge pixels repeat outside the
    image, unless `exclude_outside`. With `antialias`, shrinking widens the filter. `rounded` changes the weights."""
    extent, (new, old), wide = x.shape[axis], samples.ratio, widened(x)
    if isinstance(samples, Sampling) and (samples.count, samples.step, samples.start) == (extent, samples.unit, 0):
        return to_float(x)
    widens = antialias and not at_most(old, new)
    radius = specialise(ceil_div(kernel.radius * old, new)) if widens else kernel.radius
    taps, places, distances = samples.taps(wide, axis, radius, wide.dtype)
    weights = kernel.weight(distances * new / old if widens else distances)
    if exclude_outside:
        weights = where((places >= 0) & (places < extent), weights, 0)
    if exclude_outside or widens:
        weights = weights / reduce(Fn.ADD, weights, 1, keepdims=True)
    weights = reshape(rounded(weights) if rounded else weights, weights.shape + (1,) * (x.rank - axis - 1))
    if widens or kernel.has_spare_taps:  # A NaN outside the filter would survive a weight of 0.
        taps = where(apply(Fn.NE, weights, 0), taps, 0)
    return cast(_weighted_sum(taps, weights, axis + 1), to_float(x).dtype)


def _weighted_sum(taps: Value, weights: Value, axis: int) -> Value:
    count = specialise(taps.shape[axis])
    if count > MOST_UNROLLED_TAPS:
        return reduce(Fn.ADD, taps * weights, axis)
    return sum_of_products(
        (squeeze(section(taps, axis, k, 1), axis), squeeze(section(weights, 1, k, 1), 1)) for k in range(count)
    )


def average_areas(x: Value, axis: int, count: Index) -> Value:
    """Return the mean over the stretch of pixels that each of `count` samples covers; integers give float32."""
    new, old = ratio = _ratio(x.shape[axis], count, None)
    if new == 1:
        blocks = reshape(x, (*x.shape[:axis], count, old, *x.shape[axis + 1 :]))
        share = full((1, old) + (1,) * (x.rank - axis - 1), 1, widened(x).dtype) / old
        return cast(_weighted_sum(widened(blocks), share, axis + 1), to_float(x).dtype)

    def covered(distance: Value) -> Value:
        width = as_value(old, distance.dtype) / new
        reach = as_value(old + new, distance.dtype) / (2 * new)  # It is rounded once, as the distance is.
        return clip(reach - distance, 0, apply(Fn.MIN, width, 1)) / width

    box = Filter(specialise(ceil_div(old + new, 2 * new)), covered, has_spare_taps=True)
    return interpolate(x, axis, _exact_sampling("half_pixel", x.shape[axis], count, ratio), box)


def resize_image(x: Value, size: Shape, mode: str, *, bilinear: bool) -> Value:
    """Return [N, H, W, C] at another height and width, as ACL and TFLite define it."""
    if x.rank != 4 or not all(at_most(1, extent) for extent in (*size, *x.shape[1:3])):
        raise ModelError(f"cannot resize {x} to {list(size)}: it takes a 4-D image, and sizes of at least 1")
    y = widened(x) if bilinear else x
    for axis, count in enumerate(size, 1):
        samples = _exact_sampling(mode, x.shape[axis], count, _ratio(x.shape[axis], count, None))
        y = interpolate(y, axis, samples, LINEAR) if bilinear else _nearest_by_steps(y, axis, samples, mode)
    return cast(y, to_float(x).dtype) if bilinear else y


def _nearest_by_steps(x: Value, axis: int, exact: Sampling, mode: str) -> Value:
    """Those libraries multiply by a step that is rounded to float32, which can move a sample over a pixel's edge."""
    places = (_counted(exact.count) + 0.5 * (mode == "half_pixel")) * _quotient(exact.step, exact.unit)
    rounded = round_away(places) if mode == "align_corners" else apply(Fn.FLOOR, places)
    rounding = "floor" if mode == "asymmetric" else "round_prefer_ceil"
    return _nearest(x, axis, exact, rounding, None if _is_short(exact.step, exact.unit) else rounded)
