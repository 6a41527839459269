"""Schedules with the vector lanes on an axis that is kept: maps, pools and depthwise convolutions.

The last few kept axes are taken as one, the columns, and the others are the rows. A tile is computed in registers:
a vector in each of a few neighbouring rows. A strip is the tiles that one thread takes from left to right.

              <------------ strip_columns ------------>
              <-- width -->
            [ . . . . . . . ] . . . . . . .   . . . . . . .      If the region reduces, each lane goes through a window
   height   [ . . tile  . . ] . . . . . . .   . . . . . . .      of its own. Windows that overlap within a tile share
            [ . . . . . . . ] . . . . . . .   . . . . . . .      their loads.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusewright.functions import Fn
from fusewright.index import Index, Mask, Point, Shape, ceil_div, minimum, predicate, unflatten, volume
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.reduction import Axes, Coordinates, Masked, RegisterReductions
from fusewright.schedules.common.schedule import nest

WINDOW_UNROLL = 32


@dataclass(frozen=True)
class Pointwise(RegisterReductions):
    column_axes: int  # This many of the last kept axes make up the columns.
    width: int  # A tile has this many lanes in a row.
    height: int  # A tile has this many rows.
    strips: Index  # A workgroup takes this many.
    transposed: bool = False  # The lanes follow the inputs' order, and the rows of a tile the result's.

    @property
    @abstractmethod
    def strip_columns(self) -> Index:
        """How long a strip is."""

    @cached_property
    def axes(self) -> Axes:
        axes = Axes.of(self.region, self.context)
        return (self.transposed and axes.transposed(self.region, self.context)) or axes

    @cached_property
    def row_axes(self) -> tuple[int, ...]:
        return self.axes.kept[: len(self.axes.kept) - self.column_axes]

    @cached_property
    def columns(self) -> Index:
        return self.axes.size(self.axes.kept[len(self.row_axes) :])

    @cached_property
    def grid(self) -> Shape:
        """How many strips there are along each row axis, and along the columns."""
        rows = list(self.axes.shape(self.row_axes))
        if rows:
            rows[-1] = ceil_div(rows[-1], self.height)
        return *rows, 1 if self.strip_columns == self.columns else ceil_div(self.columns, self.strip_columns)

    @property
    def workgroups(self) -> Index:
        return ceil_div(volume(self.grid), self.strips) if self.columns != 0 else 0

    def place(self, number: Index, down: int = 1, across: int = 1) -> Point:
        """Find a strip in the grid. Transposed ones go down the rows first, which is along the result, in patches of
        `down` by `across`."""
        if not self.transposed:
            return unflatten(number, self.grid)
        *outer, rows, strips = self.grid
        *outer, strip, row, right, lower = unflatten(number, (*outer, strips // across, rows // down, across, down))
        return *outer, row * down + lower, strip * across + right

    def emit_tile(
        self,
        k: Builder,
        access: Access,
        rows: Sequence[Index],
        first: Index,
        width: int,
        exists: Mask,
        member: Index = 0,
    ) -> None:
        """`rows` are its place in the grid, `first` is its first column, and `exists` says which lanes are real."""
        where = self.locate(rows, first + lane(width))
        tile = [(where, exists)]
        if self.height > 1:
            # The last tile moves back to end at the edge, and does not store the rows it shares with the one before.
            axis, own = self.row_axes[-1], rows[-1] * self.height
            extent = self.axes.domain[axis]
            whole = extent % self.height == 0 or not predicate(own + self.height <= extent)
            start = own if whole else k.opaque(minimum(own, extent - self.height))
            tile = [(where | {axis: start + i}, predicate(exists, start + i >= own)) for i in range(self.height)]
        self.prefetch(access, where, rows, width)
        self.emit_rows(k, access, self.vectors(tile), member, width)

    def vectors(self, rows: Sequence[Masked]) -> Sequence[Masked]:
        """List the vectors of a tile that has these rows."""
        return rows

    def locate(self, rows: Sequence[Index], column: Index) -> Coordinates:
        return dict(zip(self.row_axes, rows)) | self.axes.locate(column, self.axes.kept[len(self.row_axes) :])

    def prefetch(self, access: Access, where: Coordinates, rows: Sequence[Index], width: int) -> None:
        """Ask the cache for what later tiles need, where the hardware would not."""

    def along_row(self, k: Builder, member: Index) -> Iterator[Masked]:
        for point in nest(k, self.axes.shape(self.axes.reduced), WINDOW_UNROLL):
            yield dict(zip(self.axes.reduced, point)), ()

    def combine(self, k: Builder, fn: Fn, partial: Reg) -> Reg:
        return partial
