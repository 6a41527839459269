"""Recognising the WHILE loops that only count, as those of recurrent layers do, so that they stay within one plan.

The converter gives such a loop counters that go up by one, and a condition that compares them with fixed limits. It
collects the result of each step in a list.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.frontends.tflite.idioms import SET_ITEM, Producers
from fusewright.frontends.tflite.structure import Subgraph, TfliteTensor


@dataclass(frozen=True)
class Counting:
    """States are named by their positions among the loop's operands."""

    counters: Sequence[int]
    limits: Sequence[tuple[int, TfliteTensor]]  # Each counter stays below a tensor of the condition.
    # Each list has a counter that indexes it, and an item that an iteration writes.
    lists: dict[int, tuple[int, TfliteTensor]]


def counting(condition: Subgraph, body: Subgraph) -> Counting | None:
    """Return None unless the number of iterations is known before the first."""
    steps, states = Producers(body), list(zip(body.inputs, body.outputs))
    counters = {old: n for n, (old, new) in enumerate(states) if steps.is_successor(new, old)}
    if (limits := _limits(condition, body, list(counters.values()))) is None:
        return None
    lists = {}
    for n, (old, new) in enumerate(states):
        match steps.operands(new, SET_ITEM, 3):
            case [items, place, item] if items is old and place in counters and steps.uses[old] == steps.uses[new] == 1:
                lists[n] = counters[place], item
    return Counting(list(counters.values()), limits, lists)


def _limits(condition: Subgraph, body: Subgraph, counters: Sequence[int]) -> list[tuple[int, TfliteTensor]] | None:
    if any(operation.op in ("ASSIGN_VARIABLE", "READ_VARIABLE", "WHILE", "IF") for operation in condition.operations):
        return None
    changing = {x for x, old, new in zip(condition.inputs, body.inputs, body.outputs) if old is not new}
    for operation in condition.operations:
        if not changing.isdisjoint(operation.inputs):
            changing.update(operation.outputs)
    tests, places = Producers(condition), {condition.inputs[n]: n for n in counters}
    limits, pending = [], list(condition.outputs)
    while pending:
        if both := tests.operands(test := pending.pop(), "LOGICAL_AND", 2):
            pending += both
        elif (pair := tests.operands(test, "LESS", 2)) and pair[0] in places and pair[1] not in changing:
            limits.append((places[pair[0]], pair[1]))
        else:
            return None
    return limits
