"""Schedules with the vector lanes on an axis that is reduced: softmax and the norms."""

from dataclasses import dataclass
from functools import cached_property

from fusewright.graph import primitives as p
from fusewright.index import Shape
from fusewright.schedules.common.reduction import RegisterReductions
from fusewright.schedules.common.schedule import BlockSchedule


@dataclass(frozen=True)
class RowReduction(RegisterReductions, BlockSchedule):
    span: int  # The lanes run over this many of the last reduced axes, taken as one.
    width: int

    @cached_property
    def row_axes(self) -> list[int]:
        assert isinstance(self.region.kind, p.Reduce)
        return [axis for axis in range(len(self.region.domain)) if axis not in self.region.kind.axes]

    @property
    def row_space(self) -> tuple[Shape, Shape]:
        return (), self.axes.shape(self.row_axes)

    @property
    def loops(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The reduced axes that have loops of their own, and those that the lanes run over."""
        outer = len(self.axes.reduced) - self.span
        return self.axes.reduced[:outer], self.axes.reduced[outer:]
