"""Where one thread cannot compact a whole row, a running sum of the mask tells where each element goes."""

from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast
from fusewright.graph.primitives import Compact
from fusewright.graph.views import section
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import positions, take
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import scatter_along_axis


def compact_by_scanning(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, Compact) or value.stage is Stage.CONSTANT:
        return None
    mask, values = value.operands
    (size,), numbers = mask.shape, positions(mask, 0)
    slots = where(mask, cumulative(Fn.ADD, cast(mask, numbers.dtype), 0) - 1, size)  # The others go to one spare slot.
    places = scatter_along_axis(full((size + 1,), 0, numbers.dtype), slots, numbers, 0)
    return take(values, section(places, 0, 0, size), 1)
