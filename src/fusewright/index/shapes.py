"""Shapes, and positions within them."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import NamedTuple, TypeAlias

from fusewright.collecting import memoised
from fusewright.index.expr import Condition, Index, Var, counter, never_negative, recombine, substitute, variables
from fusewright.index.guards import size_hint

Shape: TypeAlias = tuple[Index, ...]
Point: TypeAlias = tuple[Index, ...]
Mask: TypeAlias = tuple[Index, ...]  # A mask holds where every entry is >= 0.
Test: TypeAlias = Condition | bool | Mask


class Strides(NamedTuple):
    """Where the elements of an array that is not packed in row-major order lie, counted in elements."""

    offset: int
    steps: tuple[int, ...]


def volume(shape: Iterable[Index]) -> Index:
    total: Index = 1
    for extent in shape:
        total = total * extent
    return total


def volume_hint(shape: Iterable[Index]) -> int:
    """Return a representative number of elements, for estimating costs."""
    return size_hint(volume(shape))


def axes_of(shape: Shape) -> Point:
    """Return a point that stands for any position in `shape`. Index maps are written in terms of it."""
    return _axes_of(tuple(shape))


@memoised
def _axes_of(shape: Shape) -> Point:
    return tuple(counter(f"#{axis}", extent) for axis, extent in enumerate(shape))


def axis_of(var: Var) -> int | None:
    """Tell which coordinate of `axes_of` a variable is, if any."""
    return int(var.name[1:]) if var.name[0] == "#" else None


def axes_in(*indices: Index) -> set[int]:
    """Return the coordinates of `axes_of` that expressions depend on."""
    return {axis for var in variables(*indices) if (axis := axis_of(var)) is not None}


def at(indices: Iterable[Index], point: Point) -> Point:
    """Expressions over `axes_of(shape)`, at one point of that shape."""
    return _at(tuple(indices), tuple(point))


@memoised
def _at(indices: Point, point: Point) -> Point:
    return substitute(indices, {f"#{axis}": coordinate for axis, coordinate in enumerate(point)})


def flatten(point: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Return the row-major position of a point."""
    position: Index = 0
    for coordinate, extent in zip(point, shape, strict=True):
        position = _appended(position, extent, coordinate)
    return position


@memoised
def _appended(position: Index, extent: Index, coordinate: Index) -> Index:
    return recombine(position * extent + coordinate)


def unflatten(position: Index, shape: Sequence[Index]) -> Point:
    """Return the point at a row-major position, which must lie within the shape."""
    point: list[Index] = [0] * len(shape)
    wide = [axis for axis, extent in enumerate(shape) if extent not in (0, 1)]
    for axis in reversed(wide[1:]):
        position, point[axis] = position // shape[axis], position % shape[axis]
    if wide:
        point[wide[0]] = position
    return tuple(point)


def unproven(conditions: Iterable[Index]) -> Mask:
    """Return the conditions that still have to be checked at run time."""
    return tuple(dict.fromkeys(filterfalse(never_negative, conditions)))


def predicate(*tests: Test) -> Mask:
    """Make a mask of comparisons and other masks, as in `predicate(exists, column < n)`."""
    masks = (x if isinstance(x, tuple) else (x.margin,) if isinstance(x, Condition) else (int(x) - 1,) for x in tests)
    return unproven(margin for mask in masks for margin in mask)


def impossible(mask: Mask) -> bool:
    return any(never_negative(-1 - condition) for condition in mask)


def inside(point: Point, shape: Shape) -> Mask:
    return unproven(c for coordinate, extent in zip(point, shape) for c in (coordinate, extent - 1 - coordinate))
