"""Rows that are too few and too long to fill the device are reduced in pieces."""

from collections.abc import Sequence

from fusewright.dtypes import F32
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import permute, reshape
from fusewright.index import ceil_div, size_hint, volume
from fusewright.passes.split.pieces import reduce_in_two

COLUMNS_TOGETHER = 32  # One core takes this many neighbouring columns at once.
PIECES_PER_CORE = 4
PIECE_MULTIPLE = 64  # A piece starts on a whole vector, and on a cache line.
GPU_LAUNCHES, CPU_LAUNCHES = 24, 200  # A row is cut if it takes a core as long as this many launches.


def split_long_rows(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    hardware, layouts = target.hardware, Layouts(topological(outputs))
    worthwhile = (GPU_LAUNCHES if hardware.simt else CPU_LAUNCHES) * hardware.launch_seconds

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(value.op, p.Reduce) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        (x,), axes, first = value.operands, value.op.axes, value.op.axes[0]
        after = [axis for axis in range(first, x.rank) if axis not in axes]
        outer, length, inner = x.shape[:first], volume(x.shape[a] for a in axes), [x.shape[a] for a in after]
        rows = size_hint(volume(outer)) * -(-size_hint(volume(inner)) // COLUMNS_TOGETHER)
        row_bytes = size_hint(length) * min(size_hint(volume(inner)), COLUMNS_TOGETHER) * F32.itemsize
        if not 0 < 2 * rows <= hardware.cores or row_bytes * hardware.cores / hardware.bandwidth < worthwhile:
            return None
        count = PIECES_PER_CORE * hardware.cores // rows
        x = permute(x, (*range(first), *sorted(axes, key=layouts.order(x).index), *after))
        pieces = count, ceil_div(length, count * PIECE_MULTIPLE) * PIECE_MULTIPLE
        return reduce_in_two(value, reshape(x, (*outer, length, *inner)), [first], pieces, layouts)

    return rewrite(outputs, rule)
