"""There is one way to cut a reduction in two: pieces of an axis are reduced on their own, and then their results."""

from collections.abc import Sequence

from fusewright.dtypes import arithmetic
from fusewright.functions import identity
from fusewright.fusion.layout import Layouts
from fusewright.graph import Value, cast
from fusewright.graph.primitives import Reduce
from fusewright.graph.views import copy_in_order, in_pieces, reshape
from fusewright.index import Index
from fusewright.operators.reductions import reduce


def reduce_in_two(
    whole: Value,
    x: Value,
    axes: Sequence[int],
    pieces: tuple[Index, Index],
    layouts: Layouts,
    later: Sequence[int] = (),
) -> Value:
    """Compute the reduction `whole` from x. The first step reduces `axes`, of which the first is cut into a number of
    `pieces` of some length. The second step reduces those pieces, and the `later` axes."""
    assert isinstance(whole.op, Reduce)
    fn, cut = whole.op.fn, axes[0]
    terms = cast(in_pieces(x, cut, *pieces, identity(fn, x.dtype)), arithmetic(x.dtype))
    parts = reduce(fn, terms, [axis + (axis >= cut) for axis in axes], keepdims=True)
    parts = copy_in_order(parts, layouts.order(parts), partial=True)
    total = reduce(fn, parts, [cut, *(axis + (axis >= cut) for axis in later)])
    return cast(reshape(total, whole.shape), whole.dtype)
