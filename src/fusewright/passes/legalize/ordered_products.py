"""A reduction shares its terms out among lanes and threads. One share of a long product of floats can overflow while
another has a zero or underflows, which makes NaN of a finite result. So such a product is the end of a running one."""

from fusewright.dtypes import arithmetic, is_float
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast
from fusewright.graph.primitives import Reduce
from fusewright.graph.views import pad, permute, reshape, section
from fusewright.index import bounds, volume
from fusewright.operators.scans import cumulative

FEW_FACTORS = 16  # So few, as the sides of a box, stay a reduction and fuse.


def multiply_in_order(value: Value, target: Target) -> Value | None:
    if not isinstance(op := value.op, Reduce) or op.fn is not Fn.MUL or not is_float(value.dtype):
        return None
    (x,), count = value.operands, volume(value.operands[0].shape[axis] for axis in op.axes)
    if bounds(count)[1] <= FEW_FACTORS or value.stage is not Stage.RUN or value.origin.demands:
        return None
    first = op.axes[0]
    order = *range(first), *op.axes, *(axis for axis in range(first, x.rank) if axis not in op.axes)
    shape = volume(value.shape[:first]), count, volume(value.shape[first:])
    factors = reshape(permute(cast(x, arithmetic(x.dtype)), order), shape)
    running = cumulative(Fn.MUL, pad(factors, [(0, 0), (1, 0), (0, 0)], 1), 1)  # The 1 is the product of no factors.
    return cast(reshape(section(running, 1, count, 1), value.shape), value.dtype)
