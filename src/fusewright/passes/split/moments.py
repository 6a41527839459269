"""A large group norm of a channels-last image takes its mean and its variance from one pass over the image.

A group's channels are too few to fill a line of memory, so the pass keeps all channels apart. It takes a few pixels
together, and sums their distances from the first of them, which cannot cancel as sums of the values would.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, is_fn, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import composed, copy, permute, reshape, section, varying_axes, view
from fusewright.graph.walk import replace_each
from fusewright.index import Shape, at, size_hint, volume, volume_hint
from fusewright.operators.reductions import mean, reduce

PIXELS = range(64, 31, -1)  # A piece has the first of these numbers that divides the image.
LEAST_ELEMENTS = 5 << 19  # On an H200, a smaller norm is quicker as one kernel that holds the image in a cluster.


class _Image(NamedTuple):
    order: tuple[int, ...]  # In this order of its axes, it reshapes to `shape`.
    shape: Shape  # This is [images, pieces, pixels, groups, channels].


def take_moments_in_pieces(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values = topological(outputs)
    layouts, moments = Layouts(values), dict[tuple[Value, _Image], tuple[Value, Value]]()
    variances = {x: image for x in values if (centred := _centred(x)) and (image := _as_image(centred, x, layouts))}
    summed = {(x.op, x.operands[0].operands[0].operands[0]): image for x, image in variances.items()}

    def moments_of(x: Value, image: _Image) -> tuple[Value, Value]:
        """Give each piece's means, and its variances."""
        if (x, image) not in moments:
            images, pieces, pixels, groups, channels = image.shape
            rows = reshape(permute(x, image.order), (images, pieces, pixels, groups * channels))
            distances = rows - (first := section(rows, 2, 0, 1))
            offset, squares = (mean(terms, 2, keepdims=True) for terms in (distances, distances * distances))
            parts = (copy(part, partial=True) for part in (first + offset, squares - offset * offset))
            means, spreads = (reshape(part, (images, pieces, groups, channels)) for part in parts)
            moments[x, image] = means, spreads
        return moments[x, image]

    def rule(old: Value, value: Value) -> Value | None:
        if image := variances.get(old):
            x, centre = value.operands[0].operands[0].operands
            (means, spreads), (source, point) = moments_of(x, image), composed(centre)
            centre = reshape(view(source, value.shape, lambda i: at(point, i)), (image.shape[0], 1, image.shape[3], 1))
            terms = spreads + (distances := means - centre) * distances
        elif isinstance(old.op, p.Reduce) and (image := summed.get((old.op, old.operands[0]))):
            terms = moments_of(value.operands[0], image)[0]
        else:
            return None
        return reshape(reduce(Fn.ADD, terms, (1, 3), keepdims=True) * float(size_hint(image.shape[2])), value.shape)

    return replace_each(outputs, rule)


def _centred(value: Value) -> Value | None:
    """Return x, if this is a sum of the squared distances of x from something that is the same for all its terms."""
    if not (isinstance(value.op, p.Reduce) and value.op.fn is Fn.ADD and value.dtype == F32) or value.origin.demands:
        return None
    (square,) = value.operands
    if not (is_fn(square, Fn.MUL) and len(set(square.operands)) == 1 and is_fn(square.operands[0], Fn.SUB)):
        return None
    x, centre = square.operands[0].operands
    return x if x.stage is Stage.RUN and varying_axes(centre).isdisjoint(value.op.axes) else None


def _as_image(x: Value, total: Value, layouts: Layouts) -> _Image | None:
    assert isinstance(total.op, p.Reduce)
    order, reduced = layouts.order(x), total.op.axes
    runs: list[list[int]] = [[], [], [], []]  # These are the axes of the images, pixels, groups and channels.
    run = 0
    for axis in (axis for axis in order if x.shape[axis] != 1):
        run += (axis in reduced) != run % 2
        if run == len(runs):
            return None
        runs[run].append(axis)
    images, pixels, groups, channels = (volume(x.shape[axis] for axis in axes) for axes in runs)
    piece = next((n for n in PIXELS if pixels % n == 0), 0)
    in_order = (kept := runs[0] + runs[2]) == sorted(kept)
    large = groups != 1 and volume_hint(x.shape) >= LEAST_ELEMENTS
    return _Image(order, (images, pixels // piece, piece, groups, channels)) if piece and in_order and large else None
