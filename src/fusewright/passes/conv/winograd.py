"""Winograd's method gives convolutions fewer multiplications, after Lavin and Gray.

Along one or two axes, patches and filters are transformed as `minimal_filters` says. The convolution is then one
matrix product for each point of a transformed patch, whose results are transformed back into a tile of pixels.
A filter that is longer than the transform takes is cut into pieces. These, and the taps along other axes, are summed
by the products like further channels.

Float convolutions are checked tile by tile as they run: see `graph.winograd.CheckedTransform`.
Quantized ones stay exact: their transforms have room in 16 bits, and their sums wrap around harmlessly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from math import prod

import numpy as np

from fusewright.dtypes import F32, I32
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Value, apply, known
from fusewright.graph import primitives as p
from fusewright.graph.rectified import is_rectified
from fusewright.graph.views import copy, move_axis, pad, permute, reshape, section, view
from fusewright.graph.winograd import Axis, CheckedTransform
from fusewright.index import Point, Shape, size_hint, volume_hint
from fusewright.machines.hardware import Hardware
from fusewright.operators.linear import contract
from fusewright.passes.conv.convolutions import Convolution
from fusewright.passes.conv.minimal_filters import MOST_WHOLE_POINTS, Matrix, minimal_filter

MOST_POINTS = {1: 8, 2: 6}  # This goes by the number of axes. More would cost float32 another digit.
LEAST_CHANNELS = 16  # With fewer in a group, `narrow_convolutions` is as fast.
LARGEST_WEIGHT = 2.0**32  # The check keeps pixels below 2^64, so no sum of products overflows.
LEAST_DENSITY = 0.75  # A causal mask leaves 5 of 9 taps, and a block-diagonal filter at most half.
LEAST_PRODUCTS = 1e7  # Below this the gain is small, and the convolution stays one kernel.

INTEGER_OPERATIONS = 1.35  # A multiply-add of 16-bit integers takes as long as this many floating-point operations.
GATHERING = 0.2  # Gathering its windows adds this share to a direct convolution without a stride.
SPARSE_VECTORS, SPARSE_TILES, SPARSE_SHARE = 8, 128, 0.7  # This many tiles this wide take this share of the time.
UNHIDDEN = 0.25  # Arithmetic and the fetching of weights overlap, except for this share of the shorter.


def use_winograd(value: Value, target: Target) -> Value | None:
    axes = (convolution := Convolution.of(value)) and best_tiling(convolution, target.hardware)
    return _convolve(convolution, axes) if convolution and axes else None


def best_tiling(convolution: Convolution, hardware: Hardware) -> list[Axis] | None:
    """Give None if the convolution had better stay direct."""
    if not _is_large(convolution):
        return None
    best = min(_tilings(convolution), key=lambda axes: _seconds(convolution, axes, hardware))
    return best if any(axis.m > 1 for axis in best) and _looks_trained(convolution) else None


def _is_large(convolution: Convolution) -> bool:
    channels = convolution.inputs, convolution.outputs
    products = volume_hint(convolution.positions) * prod((*convolution.taps, *channels, convolution.groups))
    return products >= LEAST_PRODUCTS and min(channels) >= LEAST_CHANNELS


def _looks_trained(convolution: Convolution) -> bool:
    """Filters that were made by hand tend to have one sign, whole numbers or many zeros. Their users may count on
    sums that are never negative or are exact, and on pixels that have no effect. Only a direct sum gives those."""
    if convolution.result.dtype != F32:
        return True
    weights = known(convolution.result.operands[1])
    has_both_signs = -LARGEST_WEIGHT < weights.min() < 0 < weights.max() < LARGEST_WEIGHT
    is_dense = np.count_nonzero(weights) > LEAST_DENSITY * weights.size
    return bool(has_both_signs and is_dense and (weights != np.rint(weights)).any())


def _tilings(convolution: Convolution) -> Iterator[list[Axis]]:
    """Yield the direct convolution, then tilings of the last one or two transformable axes, which must be alike."""
    windows = convolution.windows
    direct = [Axis(*own) for own in zip(convolution.positions[1:], convolution.taps, windows.stride, windows.dilation)]
    yield direct
    able = [number for number, axis in enumerate(direct) if axis.transformable]
    for count, m, r in product((1, 2)[: len(able)], (2, 4), range(2, 6)):
        mixed = able[-count:]
        stride, *other_strides = {direct[number].stride for number in mixed}
        if other_strides or m + r - 1 > MOST_POINTS[count] or (stride == 2 and r != 3):
            continue
        # The check needs each core to lie under real taps, and not under the zeros that fill up the last piece.
        checkable = all((direct[number].taps - 1) % r >= min(r - 1, 2) for number in mixed)
        if checkable if convolution.result.dtype == F32 else _is_exact(convolution, count, m, r, stride):
            yield [replace(axis, m=m, r=r) if number in mixed else axis for number, axis in enumerate(direct)]


def _is_exact(convolution: Convolution, count: int, m: int, r: int, stride: int) -> bool:
    """Tell whether integers survive the transforms along `count` axes. Operands must fit in 16 bits. Sums may wrap
    around, except that the gain's factors of two shift their top bits out for good."""
    if m + r - 1 > MOST_WHOLE_POINTS:
        return False
    of_patches, of_filters, _, gain = minimal_filter(m, r, stride, whole=True)
    growth = max(sum(map(abs, row)) for row in of_patches + of_filters)
    return 255 * growth**count < 2**15 and convolution.largest_sum * _twos(gain) ** count < 2**31


def _seconds(convolution: Convolution, axes: Sequence[Axis], hardware: Hardware) -> float:
    """Larger tiles need less arithmetic but more weights."""
    points, outputs = prod(axis.points for axis in axes), convolution.outputs
    rows = size_hint(convolution.positions[0]) * prod(size_hint(axis.tiles) * axis.phases for axis in axes)
    depth = convolution.inputs * prod(axis.pieces for axis in axes)
    whole = convolution.result.dtype != F32
    operations, weight_bytes = (INTEGER_OPERATIONS, min(points, 2)) if whole else (2, F32.itemsize)
    multiplying = operations * points * rows * depth * outputs / hardware.flops
    fetching = weight_bytes * points * depth * outputs / hardware.bandwidth
    per_element = sum(1 + axis.stride for axis in axes if axis.m > 1)  # Moving this many bytes takes as long.
    transforming = per_element * points * rows * (depth + outputs) / hardware.bandwidth
    if points == 1:  # This is the direct convolution.
        multiplying *= 1 + GATHERING / prod(axis.stride for axis in axes)
        # The transforms fill in a ReLU's zeros. A direct convolution leaves them out, if each core has many wide tiles.
        wide_tiles = rows * (outputs // (SPARSE_VECTORS * hardware.lanes(F32)))
        if wide_tiles >= SPARSE_TILES * hardware.cores and not whole and is_rectified(convolution.patches):
            multiplying *= SPARSE_SHARE
    return max(multiplying, fetching) + UNHIDDEN * min(multiplying, fetching) + transforming


def _convolve(convolution: Convolution, axes: Sequence[Axis]) -> Value:
    """Shapes list each spatial axis, even where an extent is 1, and the rows are the images and each axis's tiles and
    phases. A tile's points stay together in memory: as planes, they would all compete for the same few cache sets."""
    rank, groups, dtype = len(axes), convolution.groups, convolution.result.dtype
    mixed = [number for number, axis in enumerate(axes) if axis.m > 1]
    lead = axes[mixed[0]]
    of_patches, of_filters, of_results, gain = minimal_filter(lead.m, lead.r, lead.stride, whole=dtype != F32)
    rows = convolution.positions[0], *(n for axis in axes for n in (axis.tiles, axis.phases))
    row_axes, point_axes = range(len(rows)), range(len(rows), len(rows) + rank)

    def transformed(x: Value, matrix: Matrix, first: int, opens: bool = False) -> Value:
        own = tuple(first + number for number in mixed)
        shape = [len(matrix) if axis in own else extent for axis, extent in enumerate(x.shape)]
        return Value(p.Transform(matrix, own, opens), (x,), shape, x.dtype)

    def by_group(x: Value) -> Value:
        return move_axis(reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), -2, 0)

    image = pad(convolution.patches.operands[0], [(0, 0), *((0, axis.padding) for axis in axes), (0, 0)])
    patches = transformed(_patches(image, rows, axes), of_patches, len(rows), opens=True)
    lhs = by_group(permute(patches, (*point_axes, *row_axes, *range(point_axes.stop, patches.rank))))
    rhs = by_group(transformed(_pieces(convolution.filters, axes), of_filters, 0))
    products = contract(lhs, rhs, rank + 1, rank + 1, dtype)  # They are [groups, *points, *rows, outputs].
    products = permute(products, (*(rank + 1 + axis for axis in row_axes), *range(1, rank + 1), 0, -1))
    products = reshape(products, (*rows, *(axis.points for axis in axes), groups * convolution.outputs))
    tiles = transformed(copy(products), of_results, len(rows))
    if dtype == F32:
        checked = CheckedTransform(of_results, tuple(len(rows) + n for n in mixed), tiling=tuple(axes), groups=groups)
        tiles = Value(checked, (*tiles.operands, image, convolution.filters), tiles.shape, dtype)
    tiles = tiles if gain == 1 else _divided(tiles, gain ** len(mixed))
    return convolution.like_result(_image(tiles, axes))


def _patches(image: Value, rows: Shape, axes: Sequence[Axis]) -> Value:
    """See [N, *pixels, channels] as [*rows, *points, *pieces, channels]"""

    def source(i: Point) -> Point:
        tiles, phases = i[1 : len(rows) : 2], i[2 : len(rows) : 2]
        points, pieces = i[len(rows) : -1 - len(axes)], i[-1 - len(axes) : -1]
        return i[0], *map(Axis.pixel, axes, tiles, phases, points, pieces), i[-1]

    shape = *rows, *(axis.points for axis in axes), *(axis.pieces for axis in axes), image.shape[-1]
    return view(image, shape, source)


def _pieces(filters: Value, axes: Sequence[Axis]) -> Value:
    """See [*taps, inputs, outputs] as [*taps of a piece, *pieces, inputs, outputs]"""
    padded = pad(filters, [*((0, -axis.taps % axis.r) for axis in axes), (0, 0), (0, 0)])
    cut = reshape(padded, (*(n for axis in axes for n in (axis.pieces, axis.r)), *filters.shape[-2:]))
    return permute(cut, (*range(1, 2 * len(axes), 2), *range(0, 2 * len(axes), 2), -2, -1))


def _image(tiles: Value, axes: Sequence[Axis]) -> Value:
    """See [*rows, *results of a tile, channels] as [N, *positions, channels]"""
    rank = len(axes)
    tile_result_phase = ((1 + 2 * number, 1 + 2 * rank + number, 2 + 2 * number) for number in range(rank))
    in_order = permute(tiles, (0, *chain(*tile_result_phase), -1))
    image = reshape(in_order, (tiles.shape[0], *(axis.tiles * axis.m * axis.phases for axis in axes), tiles.shape[-1]))
    for number, axis in enumerate(axes, 1):
        image = section(image, number, 0, axis.results)
    return image


def _divided(x: Value, divisor: int) -> Value:
    """Divide a multiple of the divisor, which may have wrapped around. Modulo 2^32, an odd factor has an inverse."""
    inverse = np.uint32(pow(divisor // _twos(divisor), -1, 2**32)).astype(I32)
    return apply(Fn.SHR, x * int(inverse), _twos(divisor).bit_length() - 1)


def _twos(number: int) -> int:
    """Return the greatest power of two that divides it."""
    return number & -number
