"""Graphs are visited and rebuilt without recursion, since real ones are deeper than Python's stack."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import xxhash

from fusewright.graph.value import Value, originating


def topological(roots: Iterable[Value], enter: Callable[[Value], bool] | None = None) -> list[Value]:
    """List values with operands before users. Those for which `enter` is false are listed, but not their operands."""
    order: dict[Value, None] = {}
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value in order:
                continue
            if value.operands and (enter is None or enter(value)):
                stack.append((value, iter(value.operands)))
                break
            order[value] = None
        else:
            if (user := stack.pop()[0]) is not None:
                order[user] = None
    return list(order)


def users_of(values: Iterable[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in values:
        for operand in dict.fromkeys(value.operands):
            users[operand].append(value)
    return users


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    if all(map(operator.is_, operands, value.operands)):
        return value
    with originating(value.origin):
        return Value(value.op, operands, value.shape, value.dtype)


def rewrite(roots: Sequence[Value], rule: Callable[[Value], Value | None]) -> list[Value]:
    """Rebuild a graph from its inputs up. `rule` sees each value with rewritten operands and may replace it."""
    return replace_each(roots, lambda _, value: rule(value))


def replace_each(roots: Sequence[Value], rule: Callable[[Value, Value], Value | None]) -> list[Value]:
    """Do the same for a rule that looks things up in the old graph. It sees each value as it was, and as it is."""
    new: dict[Value, Value] = {}
    for old in topological(roots):
        value = with_operands(old, [new[operand] for operand in old.operands])
        with originating(value.origin):
            new[old] = rule(old, value) or value
    return [new[root] for root in roots]


def rewrite_unshared(roots: Sequence[Value], rule: Callable[[Value, Container[Value]], Value | None]) -> list[Value]:
    """Do the same for a rule that absorbs values. It is also given the new ones that have other readers too."""
    users, shared = users_of(topological(roots)), set[Value]()

    def noting(old: Value, value: Value) -> Value:
        result = rule(value, shared) or value
        if len(users[old]) > 1 or old in roots:
            shared.add(result)
        return result

    return replace_each(roots, noting)


def substituted(roots: Sequence[Value], substitutes: Mapping[Value, Value]) -> list[Value]:
    """Rebuild a graph with some values in place of others. A substitute may depend on values that have one too."""
    new: dict[Value, Value] = {}
    for old in topological(roots):
        for value in topological([substitutes.get(old, old)], lambda x: x not in new):
            if value not in new:
                new[value] = with_operands(value, [new[operand] for operand in value.operands])
        new[old] = new[substitutes.get(old, old)]
    return [new[root] for root in roots]


def digest(root: Value, salt: str = "") -> str:
    """Return a name for what a value computes: equal for equal graphs over equal constants, in any process."""
    numbers: dict[Value, int] = {}
    state = xxhash.xxh3_128(salt.encode())
    for value in topological([root]):
        numbers[value] = len(numbers)
        state.update(repr((value.op, [numbers[operand] for operand in value.operands], value)).encode())
    return state.hexdigest()
