"""Computing each distinct value once."""

from collections.abc import Sequence

from fusewright.fusion.goal import Goal
from fusewright.graph import Value, rewrite


def share_repeats(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    first: dict[object, Value] = {}

    def rule(value: Value) -> Value:
        demands = value.origin.kernel, value.origin.tile
        return first.setdefault((value.op, value.operands, value.shape, value.dtype, demands), value)

    return rewrite(outputs, rule)
