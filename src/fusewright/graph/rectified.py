"""The result of a ReLU is likely to hold many zeros."""

from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.known import scalar
from fusewright.graph.value import Stage, Value

DEEPEST = 12  # A GEMM's operand is followed back to its activation through at most this many values.


def is_rectified(value: Value) -> bool:
    """Tell whether it is a ReLU's result, perhaps rearranged, capped or scaled since. Only speed may rest on this."""
    for _ in range(DEEPEST):
        match value.op:
            case p.Elementwise(Fn.MAX):
                return any(scalar(x) == 0 for x in value.operands)
            case p.View() | p.Copy() | p.Concat() | p.Elementwise(Fn.MIN | Fn.MUL):
                value = next((x for x in value.operands if x.stage is Stage.RUN), value)
            case _:
                break
    return False
