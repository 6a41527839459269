"""Filters and colour matrices on images of a few channels become sums of shifted images.

Such an image has too few channels for a GEMM or a stencil to put their lanes on. As elementwise work, the lanes run
along its rows, and one kernel takes pixels from bytes through several steps and back.
"""

import numpy as np

from fusewright.dtypes import F32, F64, Array
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, constant, known
from fusewright.graph import primitives as p
from fusewright.graph.views import reshape, section, windows
from fusewright.index import bounds, specialise, volume
from fusewright.machines.hardware import MOST_CHANNELS
from fusewright.operators.elementwise import sum_of_products
from fusewright.passes.conv.convolutions import Convolution, depthwise_operands

LEAST_PIXELS = 4096
MOST_TAPS = 49  # Fusion inlines a sum of this many terms whole.


def unroll_image_filters(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, p.Contract | p.Reduce) or value.origin.demands or value.stage is not Stage.RUN:
        return None
    if value.dtype != F32 or bounds(volume(value.shape))[1] < LEAST_PIXELS:
        return None
    result = _filtered(*found) if (found := _common_filter(value)) else _mixed(value)
    return result and reshape(result, value.shape)


def _mixed(value: Value) -> Value | None:
    """Each pixel's channels are multiplied by one small matrix."""
    if not isinstance(value.op, p.Contract) or (value.op.batch, value.op.depth) != (0, 1):
        return None
    pixels, matrix = value.operands
    small = matrix.rank == 2 and all(extent in range(1, MOST_CHANNELS + 1) for extent in matrix.shape)
    if not small or matrix.stage is not Stage.CONSTANT or {pixels.dtype, matrix.dtype} != {F32}:
        return None
    return sum_of_products(
        (section(pixels, pixels.rank - 1, i, 1), constant(row)) for i, row in enumerate(known(matrix))
    )


def _common_filter(value: Value) -> tuple[Value, Array] | None:
    """If a convolution of an image gives each of a few channels the same filter, return the image and that filter."""
    if (convolution := Convolution.of(value)) and convolution.filters.shape[-2:] == (1, 1):
        patches, filters = convolution.patches, convolution.filters
    elif found := depthwise_operands(value):
        patches, filters = found
    else:
        return None
    assert isinstance(patches.op, p.Windows)
    if (patches.op.stride, patches.op.dilation) != ((1, 1), (1, 1)):
        return None
    if patches.shape[-1] not in range(1, MOST_CHANNELS + 1) or volume(filters.shape[:2]) not in range(1, MOST_TAPS + 1):
        return None
    weights = known(filters).reshape(*map(specialise, filters.shape[:2]), -1)
    return (patches.operands[0], weights[..., 0]) if (weights == weights[..., :1]).all() else None


def _filtered(image: Value, weights: Array) -> Value:
    """Only the taps along a row are windows, for which fusion would store a costly image. Those down a column cost
    nothing more, since a tile of several rows shares them."""
    height, width = weights.shape
    taps, rows = windows(image, (1, width), (1, 1), (1, 1)), image.shape[1] - height + 1
    shifted = [section(taps, 4, j, 1) for j in range(width)]
    if (factors := _separated(weights)) is None:
        return sum_of_products((section(shifted[j], 1, i, rows), float(w)) for (i, j), w in np.ndenumerate(weights))
    down, across = (factor.tolist() for factor in factors)
    lines = sum_of_products(zip(shifted, across))
    return sum_of_products((section(lines, 1, i, rows), weight) for i, weight in enumerate(down))


def _separated(weights: Array) -> tuple[Array, Array] | None:
    """Find a column and a row whose product the filter is. Weights of few digits give exact sums of pixels, so their
    factors must be exact too. Others may differ by a rounding."""
    sizes = np.abs(weights)
    if min(weights.shape) == 1 or not 2.0**-60 < sizes[sizes > 0].min(initial=np.inf) <= sizes.max() < 2.0**60:
        return None
    i, j = np.unravel_index(np.where(sizes > 0, sizes, np.inf).argmin(), weights.shape)
    scale = 2.0 ** np.floor(np.log2(sizes[:, j].max() / sizes[i, j]))  # This keeps the column's largest near 1.
    down, across = (weights[:, j] / weights[i, j] / scale).astype(F32), (weights[i] * scale).astype(F32)
    short = (np.frexp(weights)[0] * 4096 % 1 == 0).all()
    error = np.abs(np.outer(down.astype(F64), across) - weights)
    return (down, across) if (error <= (0 if short else 2.0**-22) * sizes).all() else None
