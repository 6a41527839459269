"""Rows that are too few and too long to fill the device are reduced in pieces."""

from collections.abc import Sequence
from math import ceil

from fusewright.dtypes import F32
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import permute, reshape
from fusewright.index import Index, at_most, ceil_div, size_hint, variables, volume, volume_hint
from fusewright.passes.split.pieces import reduce_in_two

COLUMNS_TOGETHER = 32  # One core takes this many neighbouring columns at once.
PIECES_PER_CORE = 4
PIECE_MULTIPLE = 64  # A piece starts on a whole vector, and on a cache line.
GPU_LAUNCHES, CPU_LAUNCHES = 24, 200  # A row is cut if it takes a core as long as this many launches.
MOST_SHORT = 1 << 19  # The search for sizes that need another plan must reach beyond this.
FEW_VALUES = 50


def split_long_rows(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values = topological(outputs)
    hardware, layouts = target.hardware, Layouts(values)
    worthwhile = (GPU_LAUNCHES if hardware.simt else CPU_LAUNCHES) * hardware.launch_seconds
    watched: list[Index] = []
    is_small = len(values) <= FEW_VALUES and not any(isinstance(x.op, p.Contract) for x in values)

    def grows_long(length: Index, least: int) -> bool:
        """A graph that is quick to compile gets a second plan for when one open length is far beyond its typical."""
        if is_small and not watched and variables(length):
            watched.append(length)
        return length in watched and not at_most(length, least - 1)

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(value.op, p.Reduce) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        (x,), axes, first = value.operands, value.op.axes, value.op.axes[0]
        after = [axis for axis in range(first, x.rank) if axis not in axes]
        outer, length, inner = x.shape[:first], volume(x.shape[a] for a in axes), [x.shape[a] for a in after]
        rows = volume_hint(outer) * -(-volume_hint(inner) // COLUMNS_TOGETHER)
        if not 0 < 2 * rows <= hardware.cores:
            return None
        pitch = min(volume_hint(inner), COLUMNS_TOGETHER) * F32.itemsize
        least = ceil(worthwhile * hardware.bandwidth / hardware.cores / pitch)
        if size_hint(length) < least and (variables(*outer, *inner) or not grows_long(length, min(least, MOST_SHORT))):
            return None
        count = PIECES_PER_CORE * hardware.cores // rows
        x = permute(x, (*range(first), *sorted(axes, key=layouts.order(x).index), *after))
        pieces = count, ceil_div(length, count * PIECE_MULTIPLE) * PIECE_MULTIPLE
        return reduce_in_two(value, reshape(x, (*outer, length, *inner)), [first], pieces, layouts)

    return rewrite(outputs, rule)
