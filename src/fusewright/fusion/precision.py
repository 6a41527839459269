"""What stays float32 when `precision` narrows the stored tensors."""

from collections.abc import Sequence

from fusewright.fusion.selections import compared_selections
from fusewright.graph import Value, users_of
from fusewright.graph import primitives as p
from fusewright.index import axes_in


def wide_values(values: Sequence[Value]) -> frozenset[Value]:
    """Parts of sums, and what is broadcast into arithmetic: a row's sum or its reciprocal, a scale, a mask. Those are
    few, and their range is not that of activations. Also what is compared with elements picked from it."""
    users, wide = users_of(values), set[Value]()

    def needs_it(user: Value) -> bool:
        if not isinstance(user.op, p.View):
            return False
        used = axes_in(*user.op.source)
        repeats = any(extent != 1 and axis not in used for axis, extent in enumerate(user.shape))
        return user in wide or (repeats and any(isinstance(x.op, p.Elementwise) for x in users[user]))

    for value in reversed(values):
        if (isinstance(value.op, p.Copy) and value.op.partial) or any(map(needs_it, users[value])):
            wide.add(value)
    compared = compared_selections(values)
    return frozenset(wide.union(compared, *compared.values()))
