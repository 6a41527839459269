"""Transposed convolutions. Neither form inserts zeros between the pixels or the taps, since 0 times a NaN or an
infinity would reach results that do not depend on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from fusewright.dtypes import arithmetic, is_float
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, cast, known, result_type
from fusewright.graph.primitives import View
from fusewright.graph.views import copy, expand_dims, move_axis, pad, permute, reshape
from fusewright.index import Index, Mask, at_most, axes_of, inside, specialise, unproven, volume
from fusewright.operators.indexing import flip
from fusewright.operators.linear import convolve
from fusewright.operators.reductions import reduce

Cropping = Sequence[tuple[Index, Index]]


@dataclass(frozen=True)
class Overlaps(View):
    """The products of pixels and taps, seen as [N, *results, *terms of a result, C]."""

    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    cropped: tuple[Index, ...] = ()  # So many results are left out at the start of each axis.


def convolve_transposed(
    x: Value, w: Value, *, stride: Sequence[int], cropping: Cropping, dilation: Sequence[int], groups: int = 1
) -> Value:
    """Convolve [N, *spatial, C] with [C, *taps, O / groups]. A negative `cropping` adds zeros.

    Along each axis, x[i] * w[t] is added to y[i * stride + t * dilation].
    """
    if w.rank != x.rank or groups < 1 or specialise(w.shape[0]) % groups:
        raise ModelError(f"cannot convolve {x} with the transpose of {w} in {groups} group(s)")
    if min(*stride, *dilation) < 1:
        raise ModelError(f"stride {list(stride)} and dilation {list(dilation)} must be positive")
    channels, *taps, outputs = map(specialise, w.shape)
    w = reshape(w, (groups, channels // groups, *taps, outputs))
    even_phases = all(s == 1 or (n % s == 0 and d == 1) for n, s, d in zip(taps, stride, dilation))
    if even_phases and (taps == list(stride) or _keeps_zeros(w)):
        return _by_phases(x, w, stride, cropping, dilation)
    return cast(_overlap_added(_pixels_times_taps(x, w), stride, cropping, dilation), result_type(x, w))


def _keeps_zeros(w: Value) -> bool:
    """Tell whether it is sure to make zeros of the padding around an image."""
    return not is_float(w.dtype) or (w.stage is Stage.CONSTANT and bool(np.isfinite(known(w)).all()))


def _by_phases(x: Value, w: Value, stride: Sequence[int], cropping: Cropping, dilation: Sequence[int]) -> Value:
    """One ordinary convolution computes all phases of the stride as channels, if they have equally many taps:
    y[q * stride + r] is the sum over t of x[q - t * dilation] * w[t * stride + r]."""
    (groups, inputs, *spans, outputs), rank = map(specialise, w.shape), x.rank - 2
    taps = [span // s for span, s in zip(spans, stride)]
    w = reshape(w, (groups, inputs, *(n for pair in zip(taps, stride) for n in pair), outputs))
    tap_axes, phase_axes = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    w = permute(flip(w, tap_axes), (0, *phase_axes, w.rank - 1, *tap_axes, 1))
    w = reshape(w, (groups * volume(stride) * outputs, *taps, inputs))
    padding = [((n - 1) * d,) * 2 for n, d in zip(taps, dilation)]
    y = convolve(x, w, stride=[1] * rank, padding=padding, dilation=dilation, groups=groups)
    batch, *places, _ = y.shape
    y = reshape(y, (batch, *places, groups, *stride, outputs))
    y = permute(y, (0, *(a for axis in range(1, rank + 1) for a in (axis, axis + rank + 1)), rank + 1, y.rank - 1))
    y = reshape(y, (batch, *(n * s for n, s in zip(places, stride)), groups * outputs))
    return pad(y, [(0, 0), *((-before, -after) for before, after in cropping), (0, 0)])


def _pixels_times_taps(x: Value, w: Value) -> Value:
    """Each pixel's contribution through each tap: [N, *spatial, *taps, groups, outputs], not yet rounded to 16 bits."""
    (groups, inputs, *taps, outputs), rank, dtype = w.shape, x.rank - 2, arithmetic(result_type(x, w))
    if inputs == 1 and x.shape[-1] == groups:  # No channels are summed, so the reader can multiply.
        pixels = expand_dims(x, [*range(rank + 1, 2 * rank + 1), -1])
        return cast(pixels, dtype) * cast(move_axis(reshape(w, (groups, *taps, outputs)), 0, -2), dtype)
    filters = reshape(move_axis(w, 1, -1), (groups * volume(taps) * outputs, *[1] * rank, inputs))
    ones, zeros = [1] * rank, [(0, 0)] * rank
    products = convolve(x, filters, stride=ones, padding=zeros, dilation=ones, groups=specialise(groups), dtype=dtype)
    return move_axis(reshape(copy(products, partial=True), (*x.shape[:-1], groups, *taps, outputs)), rank + 1, -2)


def _overlap_added(products: Value, stride: Sequence[int], cropping: Cropping, dilation: Sequence[int]) -> Value:
    """This step is also known as col2im. Along an axis, the taps that reach one result lie a period apart."""
    rank = len(stride)
    batch, *sizes, groups, outputs = products.shape
    extents, taps, periods = sizes[:rank], sizes[rank:], [s // gcd(s, d) for s, d in zip(stride, dilation)]
    spans = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(extents, taps, stride, dilation)]
    results = [span - before - after for span, (before, after) in zip(spans, cropping)]
    if not all(at_most(0, extent) for extent in results):
        raise ModelError(f"padding {list(cropping)} removes more than all of a result of {spans}")
    shape = batch, *results, *(-(-k // period) for k, period in zip(taps, periods)), groups * outputs
    image, *point, channel = axes_of(shape)
    pixels, chosen, valid = list[Index](), list[Index](), Mask()
    for axis, (s, d, period) in enumerate(zip(stride, dilation, periods)):
        place, common = point[axis] + cropping[axis][0], s // period
        first = place // common * pow(d // common, -1, period) % period
        chosen.append(first + point[rank + axis] * period)
        pixels.append((place - first * d) // s - point[rank + axis] * (d // common))
        valid += (-(place % common),)
    source = image, *pixels, *chosen, channel // outputs, channel % outputs
    valid = unproven(valid + inside(source, products.shape))
    terms = Overlaps(source, valid, stride=(*stride,), dilation=(*dilation,), cropped=tuple(n for n, _ in cropping))
    return reduce(Fn.ADD, Value(terms, (products,), shape, products.dtype), range(rank + 1, 2 * rank + 1))
