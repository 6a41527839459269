"""Elementwise work and reductions: sweeps over the domain, one for each reduction and one for the results."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.dtypes import F32, arithmetic, is_float
from fusewright.functions import Fn, identity
from fusewright.fusion.group import Group
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.index import (
    Index,
    Mask,
    Point,
    Shape,
    bounds,
    example,
    unflatten,
    unproven,
    variables,
    volume,
)
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Result
from fusewright.schedules.access import Access, tail_of
from fusewright.schedules.base import Schedule
from fusewright.schedules.tensors import Context, Location

Coordinates = dict[int, Index]  # of some axes of the domain
Cell = tuple[Coordinates, Mask]  # one row: the kept coordinates, and whether it is to be stored

PLAIN_SUM_TERMS = 16384  # for one thread; more could lose a float32 sum its fourth digit


@dataclass(frozen=True)
class Axes:
    """The axes of a group's domain that are longer than 1, by role, each in memory order."""

    domain: Shape
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    mixed: tuple[int, ...]  # by a Transform
    innermost: int | None

    @staticmethod
    def of(group: Group, context: Context) -> "Axes":
        kind = group.kind
        whole = (x for x, place in group.places.items() if x.shape == group.domain and x in group.stored)
        model = group.anchors[0].operands[0] if isinstance(kind, p.Reduce) else next(whole, next(iter(group.places)))
        layout = context.layouts.order(group.anchors[0] if isinstance(kind, p.Transform) else model)
        order = [axis for axis in layout if group.domain[axis] != 1]
        special = kind.axes if isinstance(kind, p.Reduce | p.Transform) else ()
        kept = tuple(axis for axis in order if axis not in special)
        reduced = tuple(axis for axis in order if axis in special) if isinstance(kind, p.Reduce) else ()
        return Axes(
            group.domain, kept, reduced, special if isinstance(kind, p.Transform) else (), order[-1] if order else None
        )

    def turned(self, group: Group, context: Context) -> "Axes | None":
        """With the axis along which a map's inputs lie last, if that is another one than for its result."""
        operands = (x for member in group.places for x in member.operands if x.shape == group.domain)
        inner = next((context.layouts.innermost(x) for x in operands if x.stage is Stage.RUN), None)
        if group.anchors or inner is None or inner == self.innermost:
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


class Sweep:
    """The passes over a set of rows, whichever way the lanes lie."""

    context: Context
    group: Group

    @cached_property
    def axes(self) -> Axes:
        return Axes.of(self.group, self.context)

    @abstractmethod
    def along_row(self, k: Builder, member: Index) -> Iterator[Cell]:
        """Loops over one team member's share of the reduced axes."""

    @abstractmethod
    def combine(self, k: Builder, fn: Fn, partials: Sequence[Reg]) -> list[Reg]:
        """The result of each row, from one thread's partial results."""

    def keep(self, k: Builder, value: Value) -> Location | None:
        """Somewhere to keep a reduction's operand for later passes, if computing it again would cost more."""
        return None

    def look_ahead(self, k: Builder, access: Access, point: Point) -> None:
        """Called in the last reduction, which tends to compute the most and to leave the memory idle."""

    def sweep(self, k: Builder, access: Access, cells: Sequence[Cell], member: Index, lanes: int) -> None:
        axes, group = self.axes, self.group
        known: list[dict[Value, Reg]] = [{} for _ in cells]
        left = list(group.stored)
        for anchor in group.anchors:
            assert isinstance(anchor.op, p.Reduce)
            fn, operand, dtype = anchor.op.fn, anchor.operands[0], arithmetic(anchor.dtype)
            totals = [k.variable(k.const(identity(fn, dtype), dtype, lanes)) for _ in cells]
            lengthy = example(axes.size(axes.reduced)) > PLAIN_SUM_TERMS * (bounds(member)[1] + 1)
            excess = {total: k.variable(k.read(total)) for total in totals if lengthy and fn is Fn.ADD and dtype == F32}
            kept = self.keep(k, operand) if operand not in access.set_aside else None
            for inner, present in self.along_row(k, member):
                for (outer, exists), total, results in zip(cells, totals, known):
                    point = axes.point(outer | inner)
                    x = access.load(operand, point, unproven(tail_of(exists) + present), results)
                    if anchor is group.anchors[-1]:
                        self.look_ahead(k, access, point)
                    if operand in left:
                        access.store(access.results(point, results, exists + present, [operand], present))
                    if kept:
                        memory.store(k, kept.buffer, kept.address(point), x, present)
                    x = k.apply(Fn.WHERE, k.holds(present), x, identity(fn, dtype)) if present else x
                    if excess:
                        math.add_compensated(k, total, excess[total], x)
                        continue
                    fused = fn is Fn.ADD and x.op is Fn.MUL and is_float(dtype)
                    so_far = k.read(total)
                    k.assign(total, k.apply(Fn.FMA, *x.args, so_far) if fused else math.call(k, fn, so_far, x))
            left = [x for x in left if x is not operand]
            if kept:
                access.set_aside[operand] = kept
            for result, results in zip(self.combine(k, fn, [k.read(total) for total in totals]), known):
                results[anchor] = result
        names = {f"#{axis}" for axis in axes.reduced}
        wide = [x for x in left if any(var.name in names for var in variables(*group.places[x].point))]
        per_row = [x for x in left if x not in wide]
        ready: list[Result] = []
        for (outer, exists), results in zip(cells, known):
            ready += access.results(axes.point(outer), results, unproven((*exists, -member)), per_row)
        access.store(ready)
        for inner, present in self.along_row(k, member) if wide else ():
            for (outer, exists), results in zip(cells, known):
                access.store(access.results(axes.point(outer | inner), results, exists + present, wide, present))
        access.set_aside.clear()

    def instructions(self) -> float:
        """What one thread executes, found by writing the kernel."""
        assert isinstance(self, Schedule)
        return self.trace()[0].finish("probe").body.cost(one_branch=not self.hardware.threaded)
