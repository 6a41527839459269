"""Pointwise work and reductions as passes over a region's rows: one for each reduction, and one for the results.

A row is all the points of the domain that share their kept coordinates.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.fusion.region import Region
from fusewright.graph import Stage, Value, topological
from fusewright.graph import primitives as p
from fusewright.index import Index, Mask, Point, Shape, axes_in, bounds, predicate, substitute, unflatten, volume
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder, lanes_of
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Write
from fusewright.schedules.common.access import Access, Known, Location
from fusewright.schedules.common.accumulator import Accumulator, in_blocks
from fusewright.schedules.common.arguments import Arguments, Context
from fusewright.schedules.common.masks import per_lane
from fusewright.schedules.common.schedule import Schedule

Coordinates = dict[int, Index]  # They are those of some axes of the domain.
Masked = tuple[Coordinates, Mask]  # The mask says whether there is anything at these coordinates.
Aside = dict[Value, Location]  # One pass keeps these operands for later ones.


@dataclass(frozen=True)
class Axes:
    """The axes of a region's domain that are longer than 1, by role, each in memory order."""

    domain: Shape
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    innermost: int | None

    @staticmethod
    def of(region: Region, context: Context) -> "Axes":
        kind = region.kind
        whole = (x for x in region.places if x.shape == region.domain and x in region.stored)
        model = region.anchors[0].operands[0] if isinstance(kind, p.Reduce) else next(whole, next(iter(region.places)))
        order = [axis for axis in context.layouts.order(model) if region.domain[axis] != 1]
        reduced = tuple(axis for axis in order if axis in kind.axes) if isinstance(kind, p.Reduce) else ()
        kept = tuple(axis for axis in order if axis not in reduced)
        return Axes(region.domain, kept, reduced, order[-1] if order else None)

    def transposed(self, region: Region, context: Context) -> "Axes | None":
        """Put last the axis along which a map's inputs lie, if that is another one than for its result."""
        operands = (x for member in region.places for x in member.operands if x.shape == region.domain)
        inner = next((context.layouts.innermost(x) for x in operands if x.stage is Stage.RUN), None)
        if region.anchors or inner is None or inner == self.innermost:
            return None
        return replace(self, kept=(*(axis for axis in self.kept if axis != inner), inner), innermost=inner)

    def shape(self, axes: Sequence[int]) -> Shape:
        return tuple(self.domain[axis] for axis in axes)

    def size(self, axes: Sequence[int]) -> Index:
        return volume(self.shape(axes))

    def locate(self, position: Index, axes: Sequence[int]) -> Coordinates:
        return dict(zip(axes, unflatten(position, self.shape(axes))))

    def point(self, coordinates: Coordinates) -> Point:
        return tuple(coordinates.get(axis, 0) for axis in range(len(self.domain)))


@dataclass(frozen=True)
class Reductions(Schedule):
    """What a region's passes over its rows compute, whichever way a schedule walks them."""

    region: Region

    @cached_property
    def axes(self) -> Axes:
        return Axes.of(self.region, self.context)

    @cached_property
    def passes(self) -> list[list[Value]]:
        """The anchors of each pass. A CPU would read the row again, so there those that need not wait share one."""
        found: list[list[Value]] = []
        computed = self.region.places.keys() | self.region.inlined.keys()
        for anchor in self.region.anchors:
            alone = self.hardware.simt or not found
            if alone or not set(found[-1]).isdisjoint(topological(anchor.operands, computed.__contains__)):
                found.append([])
            found[-1].append(anchor)
        return found

    @cached_property
    def results(self) -> tuple[list[Value], list[Value]]:
        """What is left to store after the reductions: once for each row, and all along it."""
        region, reduced = self.region, self.axes.reduced
        left = [x for x in region.stored if all(x is not anchor.operands[0] for anchor in region.anchors)]
        wide = [x for x in left if not axes_in(*region.places[x].point).isdisjoint(reduced)]
        return [x for x in left if x not in wide], wide

    def worth_keeping(self, access: Access, anchors: Sequence[Value]) -> list[Value]:
        """List the operands that a later pass would have to compute again."""
        region, operands = self.region, dict.fromkeys(anchor.operands[0] for anchor in anchors)
        others = [x for x in (*region.places, *region.inlined) if x not in anchors]
        computed = (x for x in operands if x in region.places and x.dtype == F32 and x not in access.set_aside)
        return [x for x in computed if any(x in other.operands for other in others)]

    def look_ahead(self, access: Access, point: Point, distance: Index) -> None:
        """The last of several passes tends to compute the most and to leave the memory idle. A CPU's own prefetcher
        stops between passes, so ask for the inputs that come next, and for the results here."""
        if not self.hardware.simt and len(self.passes) > 1:
            for number in range(0, lanes_of(*point), 16):
                access.prefetch(substitute(point, {"@lane": number}), distance)

    def accumulate(
        self,
        access: Access,
        totals: Mapping[Value, Accumulator],
        point: Point,
        exists: Mask,
        present: Mask,
        known: Known,
        kept: Aside,
    ) -> None:
        """Take one step of a pass, at a point whose row `exists` and which is `present` in it."""
        k, mask = access.k, predicate(per_lane(exists), present)
        for anchor, total in totals.items():
            operand = anchor.operands[0]
            x = access.load(operand, point, mask, known)
            first = anchor is next(other for other in self.region.anchors if other.operands[0] is operand)
            if stored := first and operand in self.region.stored:
                access.store(access.results(point, known, exists + present, [operand], present))
            if first and operand in kept:
                memory.store(k, kept[operand].buffer, kept[operand].address(point), x, present)
            if lanes_of(*point) > total.lanes:  # Even a repeated element counts once for each lane.
                x = x.splat(lanes_of(*point))
            total.add(x, present, stored=not k.hardware.simt and (stored or operand in kept))

    @cached_property
    def _traced(self) -> Arguments:
        return super().trace()

    def trace(self) -> Arguments:
        """A kernel that was written for its estimate is not written again."""
        return self._traced

    def block_seconds(self) -> float:
        """Estimate one workgroup's time by writing the kernel and counting a nanosecond for each instruction."""
        k = self.trace().k
        return k.finish("probe").body.cost(one_branch=not k.hardware.simt) * max(1, k.threads // 128) * 1e-9

    def seconds(self) -> float:
        return self.waves * self.block_seconds()


class RegisterReductions(Reductions):
    """The passes over a few rows, with their accumulators in registers. A team of threads may share each row."""

    @abstractmethod
    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        """Loop over one team member's share of the reduced axes."""

    @abstractmethod
    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        """Compute the result of a row from one thread's partial result."""

    def keep(self, k: Builder, access: Access, value: Value) -> Location | None:
        """Find somewhere to keep one row of a reduction's operand for later passes."""
        return None

    def emit_rows(
        self,
        k: Builder,
        access: Access,
        rows: Sequence[Masked],
        member: Index,
        lanes: int,
        combine: Callable[[Fn, Reg], Reg] | None = None,
    ) -> None:
        combine = combine or (lambda fn, partial: self.combine(k, fn, partial))
        axes, (per_row, wide) = self.axes, self.results
        terms = bounds(axes.size(axes.reduced))[1] / (bounds(member)[1] + 1)
        known: list[dict[Value, Reg]] = [{} for _ in rows]
        aside: list[Aside] = [{} for _ in rows]
        for anchors in self.passes:
            totals = [{anchor: Accumulator(k, anchor, lanes, terms) for anchor in anchors} for _ in rows]
            wanted = self.worth_keeping(access, anchors)
            kept = [{x: place for x in wanted if (place := self.keep(k, access, x))} for _ in rows]
            accumulators = [total for own in totals for total in own.values()]
            for inner, present in in_blocks(k, accumulators, self.along_row(k, member)):
                for i, (outer, exists) in enumerate(rows):
                    point, access.set_aside = axes.point(outer | inner), aside[i]
                    if anchors is self.passes[-1] and axes.innermost in axes.reduced:
                        self.look_ahead(access, point, axes.size(axes.reduced))
                    self.accumulate(access, totals[i], point, exists, present, known[i], kept[i])
            for earlier, more in zip(aside, kept):
                earlier |= more
            for anchor, total in totals[0].items():
                for results, partial in zip(known, [own[anchor].result for own in totals]):
                    results[anchor] = combine(total.fn, partial)
        ready: list[Write] = []
        for (outer, exists), results, access.set_aside in zip(rows, known, aside):
            ready += access.results(axes.point(outer), results, predicate(exists, member <= 0), per_row)
        access.store(ready)
        for inner, present in self.along_row(k, member) if wide else ():
            for (outer, exists), results, access.set_aside in zip(rows, known, aside):
                access.store(access.results(axes.point(outer | inner), results, exists + present, wide, present))
        access.set_aside = {}
