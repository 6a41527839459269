"""A concatenation of more parts than one kernel can take becomes a tree of smaller ones."""

from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.views import concat

ARGUMENTS_PER_PART = 8  # This leaves room for the tensors that each part is computed from.


def nest_concats(value: Value, target: Target) -> Value | None:
    most = max(2, target.hardware.max_arguments // ARGUMENTS_PER_PART)
    if not isinstance(value.op, p.Concat) or value.stage is Stage.CONSTANT or len(value.operands) <= most:
        return None
    parts = list(value.operands)
    while len(parts) > 1:
        parts = [concat(parts[first : first + most], value.op.axis) for first in range(0, len(parts), most)]
    return parts[0]
