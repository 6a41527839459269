"""In what order each value's axes lie in memory.

A value inherits the order of what it is computed from. A convolution's result is channels-last, so everything after
it is too, whatever order the file lists the axes in, and the transposes between them cost nothing.
"""

from collections.abc import Iterable, Sequence

from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.views import composed
from fusewright.index import Index, Point, Strides, axes_in, flatten, size_hint
from fusewright.index.expr import recombine

Order = tuple[int, ...]  # The outermost axis comes first.

_NO_PREFERENCE, _GIVEN, _COMPUTED = range(3)
MOST_VIEWS = 6  # So many are searched for an earlier reshape.


class Layouts:
    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._orders: dict[Value, tuple[int, Order]] = {}
        for value in values:
            self.order(value)

    def order(self, value: Value) -> Order:
        return self._entry(value)[1]

    def innermost(self, value: Value) -> int | None:
        return next((axis for axis in reversed(self.order(value)) if value.shape[axis] != 1), None)

    def address(self, value: Value, point: Point) -> Index:
        if isinstance(value.op, p.Input | p.Copy) and (strides := value.op.strides):
            return recombine(strides.offset + sum(step * i for step, i in zip(strides.steps, point)))
        order = self.order(value)
        return flatten([point[axis] for axis in order], [value.shape[axis] for axis in order])

    def _entry(self, value: Value) -> tuple[int, Order]:
        if value not in self._orders:
            self._orders[value] = self._choose(value)
        return self._orders[value]

    def _choose(self, value: Value) -> tuple[int, Order]:
        row_major = tuple(range(value.rank))
        if value.stage is not Stage.RUN:
            return _NO_PREFERENCE, row_major
        match value.op:
            case p.Input(strides=Strides(steps=steps)):
                return _GIVEN, tuple(sorted(row_major, key=lambda axis: -abs(steps[axis])))
            case p.Input():
                return _GIVEN, row_major
            case p.Reduce():  # Even a sum of repeated elements, as in a first layer, is computed in a definite order.
                strength, order = self._entry(value.operands[0])
                return max(strength, _GIVEN), order
            case p.Elementwise():
                return max(map(self._entry, value.operands), key=lambda entry: entry[0])
            case p.Concat(axis):  # The largest part is the one that should not have to be transposed.
                parts = sorted(value.operands, key=lambda part: -size_hint(part.shape[axis]))
                strength, order = max(map(self._entry, parts), key=lambda entry: entry[0])
                if axis == value.rank - 1 and parts[0].shape[axis] == 1:  # The parts have no say about such an axis.
                    order = *(other for other in order if other != axis), axis
                return strength, order
            case p.View(source) | p.Gather(source):
                strength, order = self._entry(value.operands[0])
                depth = _depths(source, order)
                if any(extent != 1 and axis not in depth for axis, extent in enumerate(value.shape)):  # It repeats.
                    return _NO_PREFERENCE, row_major
                inherited = tuple(sorted(row_major, key=lambda axis: depth.get(axis, -1)))
                if _reshapes_again(value):  # The first reshape may have merged axes that this one takes apart.
                    base, point = composed(value)
                    in_base = _depths(point, self.order(base))
                    inherited = tuple(sorted(inherited, key=lambda axis: in_base.get(axis, -1)))
                return strength, inherited
        return _COMPUTED, row_major


def _depths(source: Sequence[Index | None], order: Order) -> dict[int, int]:
    """For each axis of a view, give the place in `order` of the innermost axis that it moves along."""
    return {own: rank for rank, axis in enumerate(order) for own in axes_in(source[axis] or 0)}


def _reshapes_again(value: Value) -> bool:
    if not isinstance(value.op, p.Reshape):
        return False
    for _ in range(MOST_VIEWS):
        if not isinstance((value := value.operands[0]).op, p.View) or isinstance(value.op, p.Reshape):
            break
    return isinstance(value.op, p.Reshape)
