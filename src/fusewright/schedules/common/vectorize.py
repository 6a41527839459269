"""Choosing the axes that the vector lanes of a pointwise region or a reduction lie on."""

from collections.abc import Callable, Iterable, Sequence

from fusewright.dtypes import F32
from fusewright.fusion.region import Region
from fusewright.graph.primitives import Concat, Gather, View
from fusewright.index import Index, at, axes_of, counter, size_hint, variables
from fusewright.schedules.common.arguments import Context
from fusewright.schedules.common.reduction import Axes
from fusewright.schedules.common.schedule import Schedule

Family = Sequence[Schedule]  # These schedules have their lanes on the same axes, and the likeliest comes first.


def families(
    axes: Axes,
    context: Context,
    spans: Callable[[tuple[int, ...]], Iterable[int]],
    row_reductions: Callable[[int], Family],
    pointwise: Callable[[int], Family],
) -> list[Family]:
    """List a family for each plausible span of the reduced axes and, if rows are short, of the kept ones."""
    found = [row_reductions(span) for span in spans(axes.reduced)] if axes.innermost in axes.reduced else []
    lanes, fixed = context.hardware.lanes(F32), isinstance(axes.size(axes.kept), int)
    # Lanes across rows have to be gathered, which takes long to write and to run where the addresses are open.
    short = size_hint(axes.size(axes.reduced)) < (max(16, 4 * lanes) if fixed else max(8, lanes))
    return found + [pointwise(span) for span in spans(axes.kept)] if not found or (axes.kept and short) else found


def fastest(families: Sequence[Family]) -> Family:
    """Where it is open which axes the lanes should lie on, that is settled by writing each kernel and counting."""
    return families[0] if len(families) == 1 else min(families, key=lambda family: family[0].seconds())


def plausible_spans(region: Region, axes: Axes, among: tuple[int, ...], context: Context) -> list[int]:
    """Taking a position apart by open sizes would cost a division in each lane, so no span needs that."""
    spans = sorted({min(count, len(among)) for count in (1, 2, len(among))}, reverse=True)
    divides = [n for n in spans if n > 1 and not isinstance(axes.size(among[1 - n :]), int)]
    return [n for n in spans if n not in divides or is_contiguous(region, axes, among[-n:], context)]


def is_contiguous(region: Region, axes: Axes, span: tuple[int, ...], context: Context) -> bool:
    """Tell whether these axes act as one: along them, each address counts up or stays, and no condition changes."""
    position = counter("@position", axes.size(span))
    point = axes.point(dict(enumerate(axes_of(axes.domain))) | axes.locate(position, span))

    def moves(*indices: Index) -> bool:
        return not variables(*indices).isdisjoint(variables(position))

    pending = [(x, at(place.point, point)) for x, place in region.places.items()]
    pending += [(anchor.operands[0], point) for anchor in region.anchors]
    seen = set(pending)
    for value, where in pending:
        if value in region.inputs or value in region.stored:
            address = context.layouts.address(value, where)
            if moves(address) and moves(address - position):
                return False
        if value in region.inputs or value in region.anchors:
            continue
        points = [where] * len(value.operands)
        match value.op:
            case View(source, valid):
                if moves(*at(valid, where)):
                    return False
                points = [at(source, where)]
            case Gather(source):
                points[0] = at([coordinate or 0 for coordinate in source], where)
            case Concat(axis) if moves(where[axis]):
                return False
        pending += (reads := [read for read in zip(value.operands, points) if read not in seen])
        seen.update(reads)
    return True
