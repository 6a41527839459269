"""RoiAlign, which pools each region of interest into a grid of bins by interpolating at samples within them."""

from collections.abc import Sequence
from typing import Annotated, Any

from fusewright.dtypes import I32, I64
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.registry import Size, choose
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, broadcast_to, cast, iota
from fusewright.graph import views as v
from fusewright.index import axes_of, maximum, volume
from fusewright.operators import resize
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.indexing import positions, select, take
from fusewright.operators.linear import channels_first, channels_last
from fusewright.operators.reductions import reduce, widened
from fusewright.operators.sampling import sample
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import scatter_along_axis

_MODES = {"avg": Fn.ADD, "max": Fn.MAX}


@expansion("RoiAlign")
def roi_align(stages: Stages) -> Sequence[str]:
    """Without a sampling ratio, a region takes samples in proportion to its area. So that one large region does not
    slow down the rest, the samples of each are then dealt into chunks, whose length and number depend on the data."""
    x, regions, images = stages.inputs(3)
    starts, bins, counts = stages.add(_bins, regions, results=3)
    if stages.attribute("sampling_ratio", 0) > 0:
        return stages.add(_pooled_evenly, x, images, starts, bins)
    return stages.add(_pooled_in_chunks, x, images, starts, bins, counts, *stages.add(_chunks, counts, results=3))


def _bins(
    regions: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
    node: OnnxNode,
) -> tuple[Value, Value, Value]:
    """Return each region's start, bin size and, unless a ratio is given, samples in a bin, all as (y, x)."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0, "": 0.5 if node.version >= 16 else 0.0}
    shift = choose("coordinate mode", coordinate_transformation_mode, shifts)
    corners = widened(regions) * spatial_scale - shift
    starts, ends = v.section(corners, 1, 1, 2, -1), v.section(corners, 1, 3, 2, -1)
    grid = iota((2,), output_height + axes_of((2,))[0] * (output_width - output_height))
    bins = (ends - starts if shift else apply(Fn.MAX, ends - starts, 1)) / grid
    return starts, bins, apply(Fn.MAX, cast(apply(Fn.CEIL, bins), I32), 0)


def _chunks(counts: Value) -> tuple[Value, Value, Value]:
    """Return each region's count of chunks, their total, and their length. With that at half the mean number of
    samples, there are at most a few chunks for each region, and at most a third of the work is for padding."""
    samples = reduce(Fn.MUL, cast(counts, I64), 1)
    length = apply(Fn.MAX, apply(Fn.DIV, reduce(Fn.ADD, samples), 2 * maximum(counts.shape[0], 1)), 2)
    own = apply(Fn.MAX, apply(Fn.DIV, samples + length - 1, length), 1)
    return own, reduce(Fn.ADD, own), length


def _pooled(
    x: Value,
    images: Value,
    starts: Value,
    bins: Value,
    fractions: Sequence[Value],
    taken: Value | None,
    *,
    output_height: int = 1,
    output_width: int = 1,
    mode: str = "avg",
) -> Value:
    """Return the sum or the maximum over each bin, channels-last. `fractions` say, as [regions, samples] for y and for
    x, how far into a bin the samples lie."""

    def spread(table: Value) -> Value:
        return v.reshape(table, (table.shape[0], 1, 1, volume(table.shape[1:])))

    point, inside, fn = [], [], choose("mode", mode, _MODES)
    for axis, (extent, cells) in enumerate(zip(x.shape[2:], (output_height, output_width), strict=True)):
        shape, size = v.replaced((1, 1, 1, 1), 1 + axis, cells), spread(select(bins, 1, axis))
        position = spread(select(starts, 1, axis)) + iota(shape, axes_of(shape)[1 + axis]) * size
        position += spread(fractions[axis]) * size
        point.append(clip(position, 0, extent - 1))
        inside.append(v.expand_dims((position >= -1) & (position <= extent), -1))
    samples = where(
        inside[0] & inside[1], sample(channels_last(x), spread(images), point, resize.LINEAR, combine=fn), 0
    )
    return reduce(
        fn, where(v.expand_dims(spread(taken), -1), samples, identity(fn, samples.dtype)) if taken else samples, 3
    )


def _pooled_evenly(
    x: Value, images: Value, starts: Value, bins: Value, *, sampling_ratio: int, **attributes: Annotated[Any, _pooled]
) -> Value:
    number = axes_of(shape := (1, sampling_ratio**2))[1]
    fractions = [
        (cast(iota(shape, n), bins.dtype) + 0.5) / sampling_ratio
        for n in (number // sampling_ratio, number % sampling_ratio)
    ]
    pooled = _pooled(x, images, starts, bins, fractions, None, **attributes)
    return cast(channels_first(pooled if attributes.get("mode") == "max" else pooled / shape[1]), x.dtype)


def _pooled_in_chunks(
    x: Value,
    images: Value,
    starts: Value,
    bins: Value,
    counts: Value,
    own: Value,
    total: Size,
    length: Size,
    **attributes: Annotated[Any, _pooled],
) -> Value:
    firsts = cumulative(Fn.ADD, own, 0, exclusive=True)
    opened = scatter_along_axis(full((total,), 0, I32), firsts, full(firsts.shape, 1, I32), 0)
    regions = v.copy(cumulative(Fn.ADD, opened, 0) - 1)
    numbers = v.expand_dims(positions(regions, 0) - take(firsts, regions), 1) * length
    numbers += iota((length,), axes_of((length,))[0])
    rows, columns = v.split(cast(take(counts, regions), I64), 1, [1, 1])
    steps = (apply(Fn.DIV, numbers, columns), rows), (apply(Fn.REM, numbers, columns), columns)
    fractions = [v.copy((cast(n, bins.dtype) + 0.5) / apply(Fn.MAX, count, 1)) for n, count in steps]
    own_images, own_starts, own_bins = (v.copy(take(table, regions)) for table in (images, starts, bins))
    parts = _pooled(x, own_images, own_starts, own_bins, fractions, v.copy(numbers < rows * columns), **attributes)
    fn = _MODES[attributes.get("mode", "avg")]
    places = broadcast_to(v.reshape(regions, (total, 1, 1, 1)), parts.shape)
    empty = full((starts.shape[0], *parts.shape[1:]), identity(fn, parts.dtype), parts.dtype)
    pooled, samples = scatter_along_axis(empty, places, parts, 0, fn), reduce(Fn.MUL, cast(counts, bins.dtype), 1)
    samples = v.expand_dims(samples, (1, 2, 3))
    return cast(channels_first(where(samples > 0, pooled / samples if fn is Fn.ADD else pooled, 0)), x.dtype)
