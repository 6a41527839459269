"""Reading images at positions that are data."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusewright.dtypes import BOOL, I32, I64, U16, U32, U64, is_integer, limits
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, apply, broadcast_shapes, cast, iota
from fusewright.graph.views import copy, expand_dims, gather, replaced, reshape, section
from fusewright.index import Index, Shape, axes_of, equal, flatten, size_hint, volume, volume_hint
from fusewright.index.guards import is_within
from fusewright.operators.elementwise import clip, full, modulo, sum_of_products, where
from fusewright.operators.indexing import select
from fusewright.operators.reductions import widened
from fusewright.operators.resize import Filter


class Tap(NamedTuple):
    """A pixel that contributes along one axis."""

    place: Value
    weight: Value | None
    inside: Value | None  # It is false where the pixel is to count as zero.
    further: int = 0  # The pixel lies this many behind its `place`.


def sample(
    x: Value,
    images: Value | None,
    point: Sequence[Value],
    kernel: Filter | None,
    fold: Callable[[Value, Index], Value] | None = None,
    combine: Fn = Fn.ADD,
) -> Value:
    """x[images, *point, :] for x of [N, *spatial, C], interpolated, or from the nearest pixel if there is no kernel.

    Without `images`, each is that of the point's first axis. `fold` maps a pixel outside an axis of some extent to
    one inside. Without it, such pixels are zero.
    """
    shape, extents = (*broadcast_shapes(*(position.shape for position in point)), x.shape[-1]), x.shape[1:-1]
    wide = x.stage is Stage.RUN and size_hint(x.shape[-1]) >= 8
    if wide and 4 * volume_hint(shape) >= volume_hint(x.shape):
        x = copy(x)  # With its channels side by side, a pixel is read in vectors.
    pixels = reshape(x, (x.shape[0], volume(extents), x.shape[-1]))
    positions = [expand_dims(position, -1) for position in point]
    if kernel and not (wide or fold) and all(isinstance(n, int) and n >= 2 * kernel.radius for n in extents):
        taps = [_adjacent_taps(own, n, kernel, is_integer(x.dtype)) for own, n in zip(positions, extents)]
    else:
        taps = [_taps(own, n, kernel, fold) for own, n in zip(positions, extents)]
    furthest = flatten([own[-1].further for own in taps], extents)

    def joint(fn: Fn, parts: Iterable[Value | None]) -> Value | None:
        """Combine the parts of all axes. What many channels share is worked out before any pixel is read."""
        given = [part for part in parts if part]
        whole = functools.reduce(functools.partial(apply, fn), given) if given else None
        return copy(whole) if whole and wide else whole

    def term(corner: Sequence[Tap]) -> tuple[Value, Value | None]:
        places, weights, insides, further = zip(*corner)
        unsigned = U32 if is_within(volume(extents), limits(U32)[1]) else U64  # Unsigned indices are quicker to check.
        place = joint(Fn.ADD, (cast(i, unsigned) * volume(extents[a + 1 :]) for a, i in enumerate(places)))
        table = section(pixels, 1, flatten(further, extents), pixels.shape[1] - furthest)
        pixel = gather(table, shape, lambda p: (expand_dims(images, -1) if images else p[0], place or 0, p[-1]))
        weight, inside = joint(Fn.MUL, weights), joint(Fn.AND, insides)
        if weight and not inside:
            return widened(pixel), weight
        pixel = widened(pixel) * weight if weight else pixel
        return where(inside, pixel, False) if inside else pixel, None

    terms = [term(corner) for corner in itertools.product(*taps)]
    if combine is Fn.ADD and (weighted := [(pixel, weight) for pixel, weight in terms if weight]):
        return sum_of_products(weighted)
    return functools.reduce(functools.partial(apply, combine), (x * weight if weight else x for x, weight in terms))


def sample_grid(x: Value, grid: Value, kernel: Filter | None, padding: str, align_corners: bool) -> Value:
    """Sample [N, *spatial, C] at the points of a grid, whose last axis holds (x, y, ...) from -1 to 1.

    `padding` says what lies outside: "zeros", the "border", or a "reflection".
    """
    extents = x.shape[1:-1]
    if grid.rank != x.rank or not equal(grid.shape[-1], len(extents)) or not equal(grid.shape[0], x.shape[0]):
        raise ModelError(f"the grid {grid} does not fit {x.shape[0]} images of {list(extents)}")

    def folded(position: Value, extent: Index) -> Value:
        if padding == "reflection":
            position = _reflected(position, 0, extent - 1) if align_corners else _reflected(position, -0.5, extent)
        return clip(position, 0, extent - 1)

    fold, point = None if padding == "zeros" else folded, []
    for axis, extent in enumerate(extents):
        unit = widened(select(grid, grid.rank - 1, len(extents) - 1 - axis)) + 1
        position = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        # A cubic folds each of its pixels, but not the point itself.
        point.append(fold(position, extent) if fold and (kernel is None or kernel.radius == 1) else position)
    return sample(x, None, point, kernel, fold)


def _reflected(position: Value, lo: float, span: Index) -> Value:
    """Mirror a position back and forth into [lo, lo + span]."""
    if equal(span, 0):
        return position * 0
    return lo + (span - apply(Fn.ABS, modulo(position - lo, 2 * span) - span))


def crop(x: Value, start: Value, size: Shape, axes: Sequence[int], fill: Value | None) -> Value:
    """Windows of x that begin at `start`, whose last axis has a place for each of `axes`. Its other axes come first in
    the result. Outside x lies `fill`, or without one the nearest element."""
    if not start.rank or start.shape[-1] != len(size) or len(size) != len(axes) or not is_integer(start.dtype):
        raise ModelError(f"a crop of {list(size)} along axes {list(axes)} needs as many integers, not {start}")
    sizes, leading = dict(zip(axes, size)), start.rank - 1
    shape = (*start.shape[:-1], *(sizes.get(axis, extent) for axis, extent in enumerate(x.shape)))
    places, inside = {}, full((), True, BOOL)
    for number, axis in enumerate(axes):
        line = replaced((1,) * x.rank, axis, sizes[axis])
        first = reshape(select(start, leading, number), start.shape[:-1] + (1,) * x.rank)
        place = cast(first, I64) + iota(line, axes_of(line)[axis])
        places[axis] = cast(clip(place, 0, x.shape[axis] - 1), U32)  # Unsigned indices are quicker to check.
        inside &= (place >= 0) & (place < x.shape[axis])
    window = gather(x, shape, lambda p: [places.get(axis, p[leading + axis]) for axis in range(x.rank)])
    return where(inside, window, fill) if fill else window


def _taps(
    position: Value, extent: Index, kernel: Filter | None, fold: Callable[[Value, Index], Value] | None
) -> list[Tap]:
    offsets = range(1 - kernel.radius, 1 + kernel.radius) if kernel else [0]
    base, taps = apply(Fn.FLOOR if kernel else Fn.RINT, position), []
    for pixel in (base + offset for offset in offsets):
        weight = kernel.weight(apply(Fn.ABS, position - pixel)) if kernel else None
        inside = None if fold else (pixel >= 0) & (pixel < extent)
        taps.append(Tap(cast(fold(pixel, extent) if fold else clip(pixel, 0, extent - 1), I32), weight, inside))
    return taps


def _adjacent_taps(position: Value, extent: Index, kernel: Filter, finite: bool) -> list[Tap]:
    """At an edge the taps all move into the image together, so one address serves them, and often one load. Those that
    are then too far get a weight of zero, which is enough to leave them out if the pixels are `finite`."""
    count, nearest = 2 * kernel.radius, apply(Fn.FLOOR, position)
    nearest = nearest if kernel.radius == 1 else nearest + (1 - kernel.radius)
    first, taps = clip(nearest, 0, extent - count), []
    place = cast(first, U16 if is_within(extent, limits(U16)[1]) else I32)  # A narrow type is quicker to convert to.
    for further in range(count):
        pixel = first + further if further else first
        inside = None if finite else (pixel >= nearest) & (pixel < nearest + count)
        taps.append(Tap(place, kernel.weight(apply(Fn.ABS, position - pixel)), inside, further))
    return taps
