"""Relative attention shifts each row of its scores by padding, reshaping and slicing them. Taken together, these views
read along a diagonal. One by one they divide, and a kernel would fetch each lane of a vector on its own."""

from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.index import Mask, Point, Var, at, axes_of, unproven
from fusewright.index.expr import terms_of

MOST_VIEWS = 6


def read_diagonals(value: Value, target: Target) -> Value | None:
    views, source = list[tuple[p.View, Value]](), value
    while len(views) < MOST_VIEWS and isinstance(op := source.op, p.View) and not isinstance(op, p.Windows):
        views.append((op, source := source.operands[0]))
    while views and not views[-1][0].valid:
        views.pop()
    if value.stage is not Stage.RUN or all(_is_linear(step.source) for step, _ in views):
        return None
    point, valid = axes_of(value.shape), Mask()
    for step, _ in views:
        if valid:  # Only padding that the later views never reach can be passed through.
            return None
        point, valid = at(step.source, point), unproven(at(step.valid, point))
    together = Value(p.View(point, valid, views[-1][0].fill), (views[-1][1],), value.shape, value.dtype)
    return together if _is_linear(point + valid) else None


def _is_linear(point: Point) -> bool:
    return all(isinstance(atom, Var) for index in point for monomial in terms_of(index) for atom in monomial)
