"""Reading images at positions that are data."""

import functools
import itertools
from collections.abc import Callable, Sequence

from fusewright.dtypes import I32
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, apply, broadcast_shapes, cast
from fusewright.graph.views import copy, expand_dims, gather
from fusewright.index import Index, example, volume
from fusewright.operators.elementwise import clip, where
from fusewright.operators.reductions import widened
from fusewright.operators.resize import Filter


def sample(
    x: Value,
    images: Value,
    point: Sequence[Value],
    kernel: Filter | None,
    fold: Callable[[Value, Index], Value] | None = None,
    combine: Fn = Fn.ADD,
) -> Value:
    """x[images, *point, :] for x of [N, *spatial, C], interpolated, or from the nearest pixel if there is no kernel.

    `fold` maps a pixel outside an axis of some extent to one inside. Without it, such pixels are zero.
    """
    shape = (*broadcast_shapes(images.shape, *(position.shape for position in point)), x.shape[-1])
    if x.stage is Stage.RUN and example(x.shape[-1]) >= 8 and 4 * example(volume(shape)) >= example(volume(x.shape)):
        x = copy(x)  # with its channels side by side, a pixel is read in vectors
    taps = [_taps(expand_dims(position, -1), extent, kernel, fold) for position, extent in zip(point, x.shape[1:])]

    def term(corner: Sequence[tuple[Value, Value | None, Value | None]]) -> Value:
        pixel = gather(x, shape, lambda p: (expand_dims(images, -1), *(place for place, _, _ in corner), p[-1]))
        for _, weight, inside in corner:
            pixel = widened(pixel) * weight if weight else pixel
            pixel = where(inside, pixel, False) if inside else pixel
        return pixel

    return functools.reduce(functools.partial(apply, combine), map(term, itertools.product(*taps)))


def _taps(
    position: Value, extent: Index, kernel: Filter | None, fold: Callable[[Value, Index], Value] | None
) -> list[tuple[Value, Value | None, Value | None]]:
    """Each pixel that contributes along one axis: its place, its weight, and whether it lies in the image."""
    offsets = range(1 - kernel.radius, 1 + kernel.radius) if kernel else [0]
    base, taps = apply(Fn.FLOOR if kernel else Fn.RINT, position), []
    for pixel in (base + offset for offset in offsets):
        weight = kernel.weight(apply(Fn.ABS, position - pixel)) if kernel else None
        inside = None if fold else (pixel >= 0) & (pixel < extent)
        taps.append((cast(fold(pixel, extent) if fold else clip(pixel, 0, extent - 1), I32), weight, inside))
    return taps
