"""A CPU pools a whole image in bands, so that each core reads the lines that it has just written."""

from collections.abc import Sequence

from fusewright.dtypes import F32
from fusewright.fusion.goal import Goal
from fusewright.fusion.layout import Layouts
from fusewright.graph import Stage, Value, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import reshape
from fusewright.index import example, volume
from fusewright.operators.reductions import reduce

LEAST_BYTES = 64 << 10  # for each core


def pool_in_bands(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    layouts, cores = Layouts(topological(outputs)), goal.hardware.units

    def rule(value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(op := value.op, p.Reduce) or len(op.axes) < 2 or value.dtype != F32 or value.origin.demands:
            return None
        (x,) = value.operands
        if x.stage is not Stage.RUN or example(volume(x.shape)) * x.dtype.itemsize < LEAST_BYTES * cores:
            return None
        axis = next(axis for axis in layouts.order(x) if x.shape[axis] != 1)
        if axis not in op.axes or layouts.innermost(x) in op.axes or not isinstance(lines := x.shape[axis], int):
            return None
        bands = next((n for n in range(cores, 2 * cores + 1) if lines % n == 0), None)
        if bands is None:
            return None
        banded = reshape(x, (*x.shape[:axis], bands, lines // bands, *x.shape[axis + 1 :]))
        parts = reduce(op.fn, banded, [a + (a >= axis) for a in op.axes], keepdims=True)
        return reshape(reduce(op.fn, parts, axis), value.shape)

    return (
        outputs if goal.hardware.threaded or goal.precision or cores == 1 or not goal.fuse else rewrite(outputs, rule)
    )
