"""A CPU reduces over the pixels of a channels-last image in bands, with the channels in the vector lanes.

Each core then reads the lines that it has just written, and no sum is so long that it needs compensating. Channels that
are reduced too, as in a group norm, are left to the second step, with the bands.
"""

from collections.abc import Sequence

from fusewright.dtypes import F32
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.index import ceil_div, volume_hint
from fusewright.passes.split.pieces import reduce_in_two

LEAST_BYTES_PER_CORE = 64 << 10
MOST_BAND_PIXELS = 8192
MOST_CHANNELS = 512  # If a sequence has more, the cores share out its channels instead.
LONG_RUN = 64  # This many neighbours in memory are reduced well as a row.


def pool_in_bands(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    layouts, cores = Layouts(topological(outputs)), target.hardware.cores

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(op := value.op, p.Reduce) or value.dtype != F32 or value.origin.demands:
            return None
        (x,) = value.operands
        if x.stage is not Stage.RUN or F32.itemsize * volume_hint(x.shape) < LEAST_BYTES_PER_CORE * cores:
            return None
        order = [axis for axis in layouts.order(x) if x.shape[axis] != 1]

        def size(axes: Sequence[int]) -> int:
            return volume_hint(x.shape[axis] for axis in axes)

        # Of the reduced axes, the pixels come before the last kept one in memory, and the run comes after it.
        last_kept = max((place for place, axis in enumerate(order) if axis not in op.axes), default=0)
        pixels, run = [axis for axis in order[:last_kept] if axis in op.axes], order[last_kept + 1 :]
        if not pixels or size(run) >= LONG_RUN:
            return None
        place = order.index(pixels[0])
        images, lines, channels = size(order[:place]), size(pixels[:1]), size(order[place + 1 :])
        if len(pixels) == 1 and channels > min(MOST_CHANNELS, lines):
            return None
        least = min(lines, max(-(-cores // images), -(-size(pixels) // MOST_BAND_PIXELS)))
        if least == 1 and not run:
            return None
        # Up to twice as many bands are better if they need no padding.
        bands = next((n for n in range(least, 2 * least + 1) if x.shape[pixels[0]] % n == 0), least)
        return reduce_in_two(value, x, pixels, (bands, ceil_div(x.shape[pixels[0]], bands)), layouts, later=run)

    return rewrite(outputs, rule)
