"""Non-maximum suppression: each class's candidates are sorted, thinned out, and listed."""

import math
from collections.abc import Sequence

from fusewright.dtypes import F32, I32, I64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.expansion import Stages, expansion, first
from fusewright.frontends.onnx.registry import Size
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant, iota
from fusewright.graph import views as v
from fusewright.graph.primitives import Suppress
from fusewright.index import at_most, axes_of, equal, volume
from fusewright.index.guards import is_empty
from fusewright.operators.elementwise import full
from fusewright.operators.indexing import select
from fusewright.operators.scatter import compact, count_true
from fusewright.operators.sorting import ranking


@expansion("NonMaxSuppression")
def non_max_suppression(stages: Stages) -> Sequence[str]:
    return stages.add(first, *stages.add(_selected, *stages.inputs(5), results=2))


def _selected(
    boxes: Value,
    scores: Value,
    most: Size = 0,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: bool = False,
) -> tuple[Value, Value]:
    """Rows of (image, class, box), and how many of them are real."""
    if boxes.rank != 3 or scores.rank != 3 or not all(map(equal, boxes.shape, (*scores.shape[::2], 4))):
        raise ModelError(f"its boxes {boxes} and scores {scores} do not fit together")
    if is_empty((*scores.shape, most)):
        return full((0, 3), 0, I64), constant(0, I64)
    images, classes, count = scores.shape
    order = ranking(scores, scores > v.reshape(least_score, ()) if least_score else scores >= -math.inf)
    limit = cast(v.reshape(overlap, ()), F32) if overlap else constant(0, F32)
    shape = images, classes, 5, most if at_most(most, count) else count
    numbers = select(Value(Suppress(), (order, _edges(boxes, center_point_box), limit), shape, I32), 2, 0)
    columns = [*(iota(numbers.shape, axis) for axis in axes_of(numbers.shape)[:2]), cast(numbers, I64)]
    listed, real = v.concat([v.reshape(x, (1, volume(x.shape))) for x in columns]), v.flattened(numbers) >= 0
    return v.move_axis(compact(listed, real, 1), 0, 1), count_true(real)


def _edges(boxes: Value, centred: bool) -> Value:
    """The least coordinates of each box, and then the greatest."""
    a, b = (v.section(cast(boxes, F32), 2, start, 2) for start in (0, 2))
    return v.concat([a - b / 2, a + b / 2] if centred else [apply(Fn.MIN, a, b), apply(Fn.MAX, a, b)], 2)
