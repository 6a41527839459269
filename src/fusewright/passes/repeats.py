"""Computing each distinct value once."""

from collections.abc import Sequence

from fusewright.fusion.goal import Goal
from fusewright.graph import Value, rewrite


def share_repeats(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    first: dict[object, Value] = {}
    return rewrite(outputs, lambda value: first.setdefault((value.op, value.operands, value.shape, value.dtype), value))
