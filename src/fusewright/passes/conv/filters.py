"""Filters that are known only at run time, as PyTorch's parameters are, have their taps innermost. Kernels that want
the channels there would fetch each element alone, and again for every block of pixels, so one more kernel repacks them.

A CPU's matrix product of float32 needs none: it transposes its panels on the way into the cache.
"""

from collections.abc import Sequence

from fusewright.functions import Fn
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, is_fn, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import copy, move_axis
from fusewright.graph.walk import with_operands


def repack_filters(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    layouts = Layouts(topological(outputs))

    def is_scattered(filters: Value, channel_axes: int) -> bool:
        innermost = layouts.innermost(filters)
        return filters.stage is Stage.RUN and innermost is not None and innermost < filters.rank - channel_axes

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if len(value.operands) != 2 or value.origin.demands or not _is_windows(value.operands[0]):
            return None
        patches, filters = value.operands
        in_words = target.hardware.instruction(target.operand_type(patches), target.operand_type(filters))
        if isinstance(value.op, p.Contract) and (target.hardware.simt or in_words) and is_scattered(filters, 2):
            along_depth = copy(move_axis(filters, -1, value.op.batch))
            return with_operands(value, (patches, move_axis(along_depth, value.op.batch, -1)))
        if is_fn(value, Fn.MUL) and not target.hardware.simt and isinstance(filters.op, p.View):
            own = filters.operands[0]  # These are a depthwise convolution's, before they are repeated for each pixel.
            if own.rank < filters.rank and is_scattered(own, 1):
                return with_operands(value, (patches, with_operands(filters, [copy(own)])))
        return None

    return rewrite(outputs, rule)


def _is_windows(x: Value) -> bool:
    while (isinstance(x.op, p.View) and type(x.op) is not p.Windows) or is_fn(x, Fn.CAST):
        x = x.operands[0]
    return isinstance(x.op, p.Windows)
