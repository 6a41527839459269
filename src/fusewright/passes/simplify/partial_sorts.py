"""Sorting no more than is read. The first hundred of an argsort are a top-k, and so are the last hundred."""

from collections.abc import Mapping, Sequence

from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.views import MAX_COMPLEXITY, pad
from fusewright.graph.walk import replace_each
from fusewright.index import Index, at, axes_of, bounds
from fusewright.index.expr import complexity
from fusewright.operators.indexing import flip


def shorten_sorts(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    users = users_of(topological(outputs))

    def rule(old: Value, value: Value) -> Value | None:
        if value.op != p.Sort() or value.stage is Stage.CONSTANT:
            return None
        (keys,), (rows, count) = value.operands, value.shape
        read = _columns_read(old, users, outputs)
        first = max(bounds(column)[1] for column in read) + 1
        last = max(bounds(count - column)[1] for column in read)
        if 0 < first <= bounds(count)[0] // 2:
            return pad(Value(p.Sort(), (keys,), (rows, first), value.dtype), [(0, 0), (0, count - first)])
        if 0 < last <= bounds(count)[0] // 2 and count == keys.shape[1]:
            # Among equal keys the latest place comes last, so the row is searched from its end.
            backward = Value(p.Sort(), (~flip(keys, 1),), (rows, last), value.dtype)
            return pad(flip(count - 1 - backward, 1), [(0, 0), (count - last, 0)])
        return None

    return replace_each(outputs, rule)


def _columns_read(order: Value, users: Mapping[Value, Sequence[Value]], outputs: Sequence[Value]) -> set[Index]:
    """Return the columns of a sort's result that reach anything but views, casts and the places of gathers. Those may
    be given place 0 in all other columns without harm."""
    read: set[Index] = set()
    pending, seen = [(order, axes_of(order.shape)[1])], set[tuple[Value, Index]]()
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        value, column = entry
        if value in outputs:
            read.add(column)
        for user in users.get(value, ()):
            is_place = isinstance(user.op, p.Gather) and user.operands[1:] == (value,) != user.operands[:1]
            if isinstance(user.op, p.View) and complexity(column) <= MAX_COMPLEXITY:
                pending.append((user, at([column], user.op.source)[0]))
            elif is_place or user.op == p.Elementwise(Fn.CAST):
                pending.append((user, column))
            else:
                read.add(column)
    return read
