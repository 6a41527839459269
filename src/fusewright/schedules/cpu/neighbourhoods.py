"""What a region reads around each point of its domain: where that is clear of the edges, and how it repeats."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import lcm

from fusewright.fusion.region import LIGHT, Region, operand_points
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.views import replaced
from fusewright.index import Index, Operation, Point, at, axes_in, axes_of, specialise, substitute, unproven, variable
from fusewright.index.expr import terms_of

MOST_READS = 1000  # The answers serve only speed, so the search may stop early.


@dataclass(frozen=True)
class Neighbourhood:
    region: Region
    kept: tuple[int, ...]

    @cached_property
    def reads(self) -> list[tuple[Value, Point]]:
        """The elements that go into one point of the domain, except those that data picks."""
        region, whole = self.region, axes_of(self.region.domain)
        found = [(x, place.point) for x, place in region.places.items()]
        found += [(anchor.operands[0], whole) for anchor in region.anchors]
        seen = set(found)
        for value, point in found:
            if isinstance(value.op, LIGHT) and value not in region.inputs and len(found) < MOST_READS:
                for operand, where in _operand_points(value, point):
                    if where is not None and operand.stage is Stage.RUN and (operand, where) not in seen:
                        seen.add((operand, where))
                        found.append((operand, where))
        return found

    @property
    def loads(self) -> list[tuple[Value, Point]]:
        return [(x, point) for x, point in self.reads if x in self.region.inputs]

    @cached_property
    def interiors(self) -> dict[int, range | None]:
        return {axis: self._interior(axis) for axis in self.kept}

    def _interior(self, axis: int) -> range | None:
        """Find the positions along an axis at which nothing is padding, and no index is clamped or mirrored."""
        if not isinstance(extent := self.region.domain[axis], int):
            return None
        views = [(x.op, point) for x, point in self.reads if isinstance(x.op, p.View) and x not in self.region.inputs]
        margins = {margin for op, point in views for margin in at(op.valid, point)}
        clamped = {x for _, point in self.reads for x in point if _is_clamped(x)}
        margins, clamped = ({x for x in own if axes_in(x) & {*self.kept} == {axis}} for own in (margins, clamped))

        def is_clear(first: int, last: int) -> bool:
            within = {f"#{axis}": variable("@within", first, last) if first < last else first}
            if unproven(substitute(margins, within)):
                return False
            return not any(map(_is_clamped, substitute(clamped, within)))

        if is_clear(0, extent - 1):
            return range(extent)
        if (seed := next((i for i in (extent // 2, 0, extent - 1) if is_clear(i, i)), None)) is None:
            return None
        first = bisect_left(range(seed), True, key=lambda i: is_clear(i, seed))
        return range(first, bisect_left(range(extent), True, seed, key=lambda i: not is_clear(seed, i)))

    def is_shared_along(self, axis: int) -> bool:
        """Tell whether neighbours along an axis read much the same elements, as those of a sum of shifted images do."""
        own = [(x, point) for x, point in self.loads if axis in axes_in(*point)]
        even = 2 * variable("@pair", 1, 2)
        one, other = ({(x, substitute(point, {f"#{axis}": i})) for x, point in own} for i in (even, even + 1))
        return 2 * len(one & other) >= len(one) > 0

    def period(self, axis: int) -> int:
        """Say after how many steps along an axis all addresses have moved alike, as in a resize by a fraction."""
        (step,) = terms_of(axes_of(self.region.domain)[axis])
        indices = {x for _, point in self.loads for x in point}
        divisions = (x for x in _operations(*indices) if x.kind in ("//", "%") and isinstance(x.right, int))
        return lcm(*(Fraction(terms_of(x.left).get(step, 0), specialise(x.right)).denominator for x in divisions))


def _operand_points(value: Value, point: Point) -> Iterable[tuple[Value, Point | None]]:
    if isinstance(value.op, p.Concat) and value.shape[value.op.axis] == len(value.operands):  # It is a stack.
        return ((x, replaced(point, value.op.axis, 0)) for x in value.operands)
    return operand_points(value, point)


def _operations(*indices: Index) -> Iterator[Operation]:
    for atom in (atom for x in indices for monomial in terms_of(x) for atom in monomial):
        if isinstance(atom, Operation):
            yield atom
            yield from _operations(atom.left, atom.right)


def _is_clamped(x: Index) -> bool:
    return any(operation.kind in ("min", "max") for operation in _operations(x))


def around(interior: range, size: int, count: int) -> tuple[range, list[range]]:
    """Of `count` tiles of a size, give those that lie in the interior, and the others in runs. A tile that straddles
    an edge is a run of its own, so that all is known about it."""
    first, end = -(-interior.start // size), interior.stop // size
    if first >= end:
        return range(0), [range(i, i + 1) for i in range(count)] if count <= 4 else [range(count)]
    runs = range(first - 1), range(max(first - 1, 0), first), range(end, min(end + 1, count)), range(end + 1, count)
    return range(first, end), [run for run in runs if run]
