"""Convolutions that sum over few channels become window reductions, as depthwise ones are from the start.

As a matrix product, such a convolution spends much of its time gathering windows, and a group has too few columns to
fill a register tile. See `schedules.stencil`.
"""

from collections.abc import Sequence

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.fusion.goal import Goal
from fusewright.fusion.layout import Layouts
from fusewright.graph import Stage, Value, broadcast_to, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import move_axis, reshape, view
from fusewright.index import at, axes_of, fixed, volume
from fusewright.operators.reductions import reduce

MOST_IN_A_GROUP = 32  # input channels
MOST_ON_A_GPU = 4
MOST_TERMS = 48  # for each result, without groups


def slide_narrow_convolutions(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    layouts, lanes = Layouts(topological(outputs)), goal.hardware.lanes(F32)

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(op := value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        lhs, filters = value.operands
        if {value.dtype, filters.dtype} != {F32} or filters.stage is not Stage.CONSTANT:
            return None
        patches, source = lhs, axes_of(lhs.shape)
        while isinstance(step := patches.op, p.View) and not step.valid and type(step) is not p.Windows:
            patches, source = patches.operands[0], at(step.source, source)
        if not isinstance(patches.op, p.Windows) or op.batch > 1 or not 2 <= op.depth == filters.rank - op.batch - 1:
            return None
        *_, taps, inputs, outputs = map(fixed, filters.shape)
        groups, rows = fixed(volume(filters.shape[: op.batch])), value.shape[op.batch : -1]
        overlap = taps > patches.op.stride[-1] and patches.op.dilation[-1] == 1
        fills_vectors = outputs % lanes == 0 or (lanes % outputs == 0 and 4 * outputs >= lanes and groups > 1)
        narrow = inputs <= MOST_IN_A_GROUP if op.batch else fixed(volume(filters.shape[:-1])) <= MOST_TERMS
        if goal.hardware.threaded:
            narrow = op.batch > 0 and inputs <= MOST_ON_A_GPU
        if not (overlap and fills_vectors and narrow and rows and isinstance(rows[-1], int) and rows[-1] >= 4):
            return None
        shape = *lhs.shape[op.batch :], groups * outputs
        pixels = view(patches, shape, lambda i: at(source, (i[-1] // outputs,) * op.batch + i[:-1]))
        weights = reshape(move_axis(filters, 0, -2), shape[op.rows :]) if op.batch else filters
        terms = pixels * broadcast_to(weights, shape)
        if layouts.innermost(terms) != terms.rank - 1:
            return None
        sums = reduce(Fn.ADD, terms, range(op.rows, terms.rank - 1))
        return move_axis(reshape(sums, (*rows, groups, outputs)), -2, 0) if op.batch else sums

    return rewrite(outputs, rule) if goal.fuse and (goal.hardware.threaded or not goal.precision) else outputs
