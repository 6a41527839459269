"""Non-maximum suppression: each class's candidates are sorted, thinned out, and listed."""

import math
from collections.abc import Sequence

from fusewright.dtypes import F32, I64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.expansion import Stages, expansion, first
from fusewright.frontends.onnx.registry import Size
from fusewright.graph import Value, cast, constant, iota
from fusewright.graph import views as v
from fusewright.index import axes_of, equal, volume
from fusewright.index.guards import is_empty
from fusewright.operators import detection
from fusewright.operators.elementwise import full
from fusewright.operators.scatter import compact, count_true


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
    """Return rows of (image, class, box), and how many of them are real."""
    if boxes.rank != 3 or scores.rank != 3 or not all(map(equal, boxes.shape, (*scores.shape[::2], 4))):
        raise ModelError(f"its boxes {boxes} and scores {scores} do not fit together")
    if is_empty((*scores.shape, most)):
        return full((0, 3), 0, I64), constant(0, I64)
    wanted = scores > v.reshape(least_score, ()) if least_score else scores >= -math.inf
    edges = detection.edges_of(cast(boxes, F32), centred=center_point_box)
    numbers = detection.suppress(edges, scores, wanted, overlap or 0.0, most)
    columns = [*(iota(numbers.shape, axis) for axis in axes_of(numbers.shape)[:2]), cast(numbers, I64)]
    listed, real = v.concat([v.reshape(x, (1, volume(x.shape))) for x in columns]), v.flattened(numbers) >= 0
    return v.move_axis(compact(listed, real, 1), 0, 1), count_true(real)
