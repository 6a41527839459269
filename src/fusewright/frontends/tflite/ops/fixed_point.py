"""Where LiteRT's fixed-point arithmetic gives other results than floats would, it is followed step by step."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fusewright.dtypes import F32, I16, I32, I64
from fusewright.frontends.tflite.quantization import Encoded
from fusewright.frontends.tflite.structure import TfliteTensor
from fusewright.functions import Fn
from fusewright.graph import Value, apply, bitcast, cast, constant, iota
from fusewright.graph import views as v
from fusewright.index import Index, Shape, at_most, axes_of
from fusewright.operators.elementwise import clip, is_finite, round_away, saturating_cast, where
from fusewright.operators.indexing import take
from fusewright.operators.quantization import minus_zero_point
from fusewright.operators.reductions import reduce

MULTIPLIER_BITS = 20  # With 8-bit terms, a sum stays within int32.
RATIOS = 2**-10, 2**8  # If a term's scale over the sum's lies outside these, the multipliers lose too much.
POSITION_BITS = 10  # Resizing keeps this many bits of the fraction of a pixel.
FLOAT_EXPONENT = 0x7F800000  # Masking a float32 with this leaves the power of two below it.
SEGMENT_BITS = 7  # A table for 16-bit operands has an entry for every 128 of them.


def byte_sum(x: Encoded, y: Encoded, sign: int, target: TfliteTensor) -> Value | None:
    """x + sign * y, if all three are quantized bytes.

    The scales of a sum's terms are often simple multiples of one another, so exact ties are common. Float arithmetic
    would break them at random, and networks amplify such differences.
    """
    sides = (x.stored.dtype, x.encoding), (y.stored.dtype, y.encoding), (target.dtype, target.encoding)
    encodings = [own for dtype, own in sides if dtype.itemsize == 1 and own and own.scale.size == 1]
    if len(encodings) != len(sides):
        return None
    *sources, result = encodings
    ratios = [(source.scale / result.scale).item() for source in sources]
    if not RATIOS[0] <= min(ratios) <= max(ratios) < RATIOS[1]:
        return None
    shift = MULTIPLIER_BITS + 1 - math.frexp(max(ratios))[1]
    first, second = (round(math.ldexp(ratio, shift)) for ratio in ratios)
    second *= sign
    offset = (1 << shift - 1) - first * sources[0].zero_point.item() - second * sources[1].zero_point.item()
    total = cast(x.stored, I32) * first + (cast(y.stored, I32) * second + offset)
    return saturating_cast(apply(Fn.SHR, total, shift) + result.zero_point.item(), target.dtype)


def resize_bilinear(x: Value, size: Shape, mode: str) -> Value:
    """The ratio of the sizes is rounded to 1/1024, so the samples drift from their exact places."""
    total = cast(x, I32 if x.dtype.itemsize == 1 else I64)
    for axis, count in enumerate(size, 1):
        total = _interpolated(total, axis, count, mode)
    half = 1 << 2 * POSITION_BITS - 1
    return apply(Fn.DIV, total + where(total > 0, half, -half), 2 * half)


def drifts(extents: Shape, size: Shape, mode: str) -> bool:
    """Tell whether `resize_bilinear` may sample at other places than the exact ones."""
    pairs = (_span_and_steps(extent, count, mode) for extent, count in zip(extents, size))
    return any((span * (1 << POSITION_BITS - 1)) % steps != 0 for span, steps in pairs)


def _span_and_steps(extent: Index, count: Index, mode: str) -> tuple[Index, Index]:
    return (extent - 1, count - 1) if mode == "align_corners" and at_most(2, count) else (extent, count)


def _interpolated(x: Value, axis: int, count: Index, mode: str) -> Value:
    """Interpolate along one axis. The result is 1024 times too large."""
    one, extent = 1 << POSITION_BITS, x.shape[axis]
    span, steps = _span_and_steps(extent, count, mode)
    step = (one * span + steps // 2) // steps
    position = iota((count,), axes_of((count,))[0] * step + ((step - one) // 2 if mode == "half_pixel" else 0))
    below, above = (clip(apply(Fn.SHR, position + more, POSITION_BITS), 0, extent - 1) for more in (0, one - 1))
    weight = v.reshape(cast(position & one - 1, x.dtype), (count,) + (1,) * (x.rank - axis - 1))
    return take(x, below, axis) * (one - weight) + take(x, above, axis) * weight


def rescaled(x: Value, factor: float) -> Value:
    """Multiply integers by a factor that is a fraction of 31 bits and a power of two. Both steps round."""
    fraction, exponent = math.frexp(factor)
    product = _shifted(cast(x, I64) * (round(fraction * 2**31) << max(exponent, 0)), 31)
    return product if exponent >= 0 else where(product < 0, -1, 1) * _shifted(apply(Fn.ABS, product), -exponent)


def _shifted(x: Value, bits: int) -> Value:
    """Return x / 2**bits, with ties going up."""
    return apply(Fn.SHR, x + (1 << bits >> 1), bits)


def comparable(x: Encoded) -> Value:
    """Quantized numbers are compared in steps of 1/256."""
    assert x.encoding
    return rescaled(minus_zero_point(x.stored, constant(x.encoding.zero_point)) * 256, x.encoding.scale.item())


def scale_of_words(x: Encoded, target: TfliteTensor) -> float | None:
    """Return the scale of an operand, if it and the result are quantized to 16 bits."""
    are_words = x.stored.dtype == target.dtype == I16 and target.encoding
    return x.encoding.scale.item() if are_words and x.encoding else None


def looked_up(
    function: Callable[[Value], Value], x: Value, ends: tuple[float, float], step: float, undefined: int = 32767
) -> Value:
    """Interpolate between 513 points a function of 16-bit integers that span `ends`, in units of `step`. Each point is
    moved to halve the error in the middle of its segment."""
    segments = 1 << 16 - SEGMENT_BITS
    exact = function(constant(np.linspace(*ends, 2 * segments + 1))) * (65536 / (65535 * step))
    exact = where(is_finite(exact), exact, undefined)
    start, middle, end = (v.section(exact, 0, first, segments, 2) for first in range(3))
    error = round_away((end + round_away(start)) / 2) - round_away(middle)
    points = round_away(v.section(exact, 0, 0, segments + 1, 2)) - v.pad(round_away(error / 2), [(0, 1)])
    table, wide = cast(cast(points, I16), I32), cast(x, I32)
    base, following = (take(table, apply(Fn.SHR, wide, SEGMENT_BITS) + (segments // 2 + more)) for more in (0, 1))
    return base + _shifted((following - base) * (wide & (1 << SEGMENT_BITS) - 1), SEGMENT_BITS)


def sigmoid_or_tanh(x: Value, scale: float, *, tanh: bool) -> Value:
    """The results are 16-bit, in steps of 2**-15. Both interpolate a table of the sigmoid at multiples of 1/24."""
    fraction, exponent = math.frexp(scale * 3 * 4096)
    place = _shifted(cast(x, I64) * int(fraction * 2**15), max(15 - exponent, 0))
    bits, distance = 8 if tanh else 9, cast(apply(Fn.MIN, apply(Fn.ABS, place), 2**20), I32)
    table = constant(np.minimum(np.round(65536 / (1 + np.exp(-np.arange(257) / 24))), 65535), F32)
    entry = apply(Fn.MIN, apply(Fn.SHR, distance, bits), 255)
    below, above = take(table, entry), take(table, entry + 1)
    rise = where(entry < 255, below + (above - below) * cast(distance & (1 << bits) - 1, F32) / (1 << bits), 65535)
    signed = where(place < 0, 32768 - rise, rise - 32768)
    return cast(round_away(signed if tanh else signed / 2 + 16384), I16)


def softmax(x: Value, scale: float) -> Value:
    """The results are 16-bit integers, in steps of 2**-15. Exponents below -10 count as -10."""
    gaps = rescaled(cast(x, I32) - reduce(Fn.MAX, x, -1, keepdims=True), scale * 65535 / 10)
    weights = looked_up(partial(apply, Fn.EXP), apply(Fn.MAX, gaps + 32767, -32768), (-10, 0), 2 / 65535)
    total = cast(reduce(Fn.ADD, weights, -1, keepdims=True), F32)
    power = bitcast(bitcast(total, I32) & FLOAT_EXPONENT, F32)
    excess = cast(apply(Fn.FLOOR, total / power * 65536 + 0.5) - 1.5 * 65536, I16)
    reciprocal = looked_up(lambda y: 1 / (1 + y), excess, (0, 1), 2 / 65535)
    return cast(apply(Fn.FLOOR, cast(weights * reciprocal, F32) / power + 0.5), I16)
