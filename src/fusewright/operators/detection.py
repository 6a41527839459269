"""Non-maximum suppression."""

from fusewright.dtypes import F32, I32
from fusewright.functions import Fn
from fusewright.graph import Value, apply, as_value
from fusewright.graph import views as v
from fusewright.graph.primitives import Suppress
from fusewright.index import Index, at_most
from fusewright.operators.indexing import select
from fusewright.operators.sorting import ranking


def edges_of(boxes: Value, *, centred: bool = False) -> Value:
    """Return each box's least two coordinates and then its greatest, from opposite corners or a centre and a size."""
    a, b = (v.section(boxes, boxes.rank - 1, start, 2) for start in (0, 2))
    return v.concat([a - b / 2, a + b / 2] if centred else [apply(Fn.MIN, a, b), apply(Fn.MAX, a, b)], -1)


def suppress(edges: Value, scores: Value, wanted: Value, overlap: Value | float, most: Index) -> Value:
    """Number each class's best wanted boxes that overlap no better one by more than a fraction of the union.

    `edges` is float32 [images, boxes, 4], and `scores` and `wanted` are [images, classes, boxes]. The result is int32
    [images, classes, min(most, boxes)], filled up with -1.
    """
    images, classes, count = scores.shape
    operands = ranking(scores, wanted), edges, v.reshape(as_value(overlap, F32), ())
    return select(Value(Suppress(), operands, (images, classes, 5, most if at_most(most, count) else count), I32), 2, 0)
