"""A slice of a concatenation that lies within one part reads that part, so the whole may never have to be made.

Detectors end so: they put boxes and scores side by side, and whatever follows takes them apart again.
"""

from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.views import replaced
from fusewright.index import at, axes_of, inside, volume

MOST_VIEWS = 6  # Composing more could make the indices grow without bound.


def read_concat_parts(value: Value, target: Target) -> Value | None:
    if type(value.op) is not p.View or value.stage is not Stage.RUN or value.origin.demands:
        return None
    if volume(value.shape) in (0, volume(value.operands[0].shape)):  # It is no slice.
        return None
    views, whole = list[p.View](), value
    while isinstance(whole.op, p.View) and not whole.op.valid and len(views) < MOST_VIEWS:
        views.append(whole.op)
        whole = whole.operands[0]
    if not isinstance(whole.op, p.Concat) or whole.origin.demands:
        return None
    point, axis = axes_of(value.shape), whole.op.axis
    for view in views:
        point = at(view.source, point)
    for part in whole.operands:
        if not inside(point[axis : axis + 1], part.shape[axis : axis + 1]):  # No condition is left to check.
            return Value(p.View(point), (part,), value.shape, value.dtype)
        point = replaced(point, axis, point[axis] - part.shape[axis])
    return None
