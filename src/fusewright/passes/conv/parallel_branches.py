"""Convolutions of one image whose results are only added up become one, with the sum of their filters.

RepVGG, MobileOne and their kin are trained with such branches, and are often exported with them. A smaller window must
lie within the larger, so each result still depends on the same pixels.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import permutations
from operator import add

from fusewright.dtypes import F32
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Value, broadcast_to, is_fn
from fusewright.graph import primitives as p
from fusewright.graph.broadcasts import compact_constant
from fusewright.graph.views import pad
from fusewright.graph.walk import rewrite_unshared, with_operands
from fusewright.index import Point, axes_of, inside, specialise
from fusewright.passes.conv.convolutions import Convolution, depthwise_operands, is_plain

MOST_STEPS = 8  # At most so many sums and views may lie between a convolution and the sum of all.


def merge_parallel_branches(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    return rewrite_unshared(outputs, _merged)


@dataclass(frozen=True, eq=False)
class _Term:
    value: Value
    views: tuple[Value, ...]  # These rearrange it on its way to the sum, innermost first.

    @property
    def arranged(self) -> Value:
        return reduce(lambda x, view: with_operands(view, [x]), self.views, self.value)


def _terms(x: Value, shared: Container[Value], views: tuple[Value, ...], steps: int) -> Iterator[_Term]:
    private = steps and x not in shared and not x.origin.demands
    if private and is_fn(x, Fn.ADD):
        for operand in x.operands:
            yield from _terms(operand, shared, views, steps - 1)
    elif private and isinstance(x.op, p.View) and x.op.inverse and not x.op.valid:
        yield from _terms(x.operands[0], shared, (x, *views), steps - 1)
    else:
        yield _Term(x, views)


def _merged(total: Value, shared: Container[Value]) -> Value | None:
    """Sums are visited from the inside out, so each brings at most one more branch."""
    if not is_fn(total, Fn.ADD) or total.dtype != F32:
        return None
    terms = list(_terms(total, shared, (), MOST_STEPS))
    heavy = [x for x in terms if isinstance(x.value.op, p.Contract | p.Reduce) and x.value not in shared]
    for large, small in permutations(heavy, 2):
        alike = [(x.op, x.shape) for x in large.views] == [(x.op, x.shape) for x in small.views]
        if alike and (both := _sum_of(large.value, small.value)):
            others = [term.arranged for term in terms if term not in (large, small)]
            biases = [bias for x in others if (bias := compact_constant(x))]
            rest = [x for x in others if not compact_constant(x)]
            return reduce(add, [*([reduce(add, biases)] if biases else []), *rest], _Term(both, large.views).arranged)
    return None


def _sum_of(large: Value, small: Value) -> Value | None:
    """Return one convolution for two, if the second's window lies within the first's."""
    if (one := _operands(large)) is None or (other := _operands(small)) is None or large.op != small.op:
        return None
    (patches, filters, first_tap), (own_patches, own_filters, _) = one, other
    (image, corner), (own_image, own_corner) = _unpadded(patches), _unpadded(own_patches)
    windows, own = patches.op, own_patches.op
    assert isinstance(windows, p.Windows) and isinstance(own, p.Windows)
    if image is not own_image or (large.shape, windows.stride) != (small.shape, own.stride):
        return None
    widths = [(0, 0)] * filters.rank
    for number, (step, own_step) in enumerate(zip(windows.dilation, own.dilation)):
        taps, own_taps = (specialise(x.shape[first_tap + number]) for x in (filters, own_filters))
        distance = own_corner[number] - corner[number]
        if distance not in range(0, (taps - own_taps) * step + 1, step) or (own_taps > 1 and own_step != step):
            return None
        widths[first_tap + number] = (before := specialise(distance) // step, taps - own_taps - before)
    if (spread := pad(own_filters, widths)).shape != filters.shape or not all(map(is_plain, (filters, own_filters))):
        return None
    if isinstance(large.op, p.Contract):
        return with_operands(large, [large.operands[0], filters + spread])
    products = large.operands[0]
    return with_operands(large, [with_operands(products, [patches, broadcast_to(filters + spread, products.shape)])])


def _operands(value: Value) -> tuple[Value, Value, int] | None:
    """Give a convolution's windows, its filters, and the axis at which their taps begin."""
    if convolution := Convolution.of(value):
        return convolution.patches, value.operands[1], value.operands[1].rank - len(convolution.taps) - 2
    return (found := depthwise_operands(value)) and (*found, 0)


def _unpadded(patches: Value) -> tuple[Value, Point]:
    """Give the image without its zeros, and where in it the first window starts."""
    image = patches.operands[0]
    if isinstance(op := image.op, p.View) and op.fill == 0 and (source := image.operands[0]).rank == image.rank:
        shifts = tuple(old - new for old, new in zip(op.source, axes_of(image.shape)))
        by_constants = all(isinstance(shift, int) for shift in shifts) and shifts[0] == shifts[-1] == 0
        if by_constants and op.valid == inside(op.source, source.shape):
            return source, shifts[1:-1]
    return image, (0,) * (image.rank - 2)
