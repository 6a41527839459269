"""A mask of padding is often spelled out for every query. Computed for one, it is a row that attention can scan."""

from collections.abc import Sequence

from fusewright.dtypes import BOOL
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, broadcast_to, is_fn, known, rewrite
from fusewright.graph import primitives as p
from fusewright.graph.views import beneath_views, composed, replaced, varying_axes, view
from fusewright.index import at, bounds


def broadcast_masks_late(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    moved: set[Value] = set()

    def rule(value: Value) -> Value | None:
        if value.stage is not Stage.RUN or value.rank < 2 or value.origin.demands:
            return None
        if is_fn(value, Fn.AND) and value.dtype == BOOL:
            for mask, other in (value.operands, value.operands[::-1]):
                if (table := beneath_views(other)).stage is Stage.CONSTANT and known(table).all():
                    return mask
        rows = value.rank - 2
        by_row = isinstance(value.op, p.Elementwise) or value.op == p.Reduce(Fn.MAX, (rows + 1,))
        of_masks = any(x.dtype == BOOL or beneath_views(x) in moved for x in value.operands)
        if not (by_row and of_masks) or value.shape[rows] == 1 or bounds(value.shape[rows])[0] == 0:
            return None
        if any(rows in varying_axes(x) for x in value.operands):
            return None
        one = Value(value.op, list(map(_first_row, value.operands)), replaced(value.shape, rows, 1), value.dtype)
        moved.add(one)
        return broadcast_to(one, value.shape)

    return rewrite(outputs, rule)


def _first_row(x: Value) -> Value:
    source, point = composed(x)
    return view(source, replaced(x.shape, x.rank - 2, 1), lambda i: at(point, i))
