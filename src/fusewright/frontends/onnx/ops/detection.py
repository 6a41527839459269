"""Non-maximum suppression. Each step of a loop takes the best remaining box of every image and class at once, and
strikes out the boxes that overlap it."""

import math
from collections.abc import Sequence

from fusewright.dtypes import I32, I64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.ops.selection import first
from fusewright.frontends.onnx.registry import Size
from fusewright.frontends.onnx.structure import Graph
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.graph import views as v
from fusewright.index import equal
from fusewright.operators.elementwise import clip, where
from fusewright.operators.indexing import arg_reduce, positions, select, take, take_along_axis
from fusewright.operators.reductions import reduce
from fusewright.operators.scatter import coordinates_of, true_places
from fusewright.operators.sorting import argsort

PICKS_PER_TURN = 4  # enough to hide the host's share of a turn
SHORTEST_LIST = 32  # of candidates; most images have fewer, and so share one compilation


@expansion("NonMaxSuppression")
def non_max_suppression(stages: Stages) -> Sequence[str]:
    boxes, scores, most, overlap, least_score = stages.inputs(5)
    count, most, turns = stages.add(_counted, boxes, scores, most, least_score, results=3)
    edges, candidates, numbers = stages.add(_candidates, boxes, scores, count, least_score, results=3)
    inner, (turn, going, remaining) = stages.inner(), stages.names(3)
    results = inner.add(_turn, edges, remaining, overlap, results=3)
    _, picks = stages.loop(turns, [candidates], Graph(inner.nodes, (turn, going, remaining), tuple(results), {}))
    return stages.add(first, *stages.add(_listed, picks, numbers, most, results=2))


def _eligible(scores: Value, least_score: Value | None) -> Value:
    """Minus infinity for a box that is out. One is added that always is, so that there is something to pick from."""
    scores = where(scores > (v.reshape(least_score, ()) if least_score else -math.inf), scores, -math.inf)
    return v.pad(scores, [(0, 0), (0, 0), (0, 1)], -math.inf)


def _counted(
    boxes: Value, scores: Value, most: Value | None = None, least_score: Value | None = None
) -> tuple[Value, Value, Value]:
    """How many candidates each class needs room for, how many picks it may have, and how many turns those take."""
    if boxes.rank != 3 or scores.rank != 3 or not all(map(equal, boxes.shape, (*scores.shape[::2], 4))):
        raise ModelError(f"its boxes {boxes} and scores {scores} do not fit together")
    counts = reduce(Fn.ADD, cast(_eligible(scores, least_score) > -math.inf, I32), 2)
    count = clip(cast(reduce(Fn.MAX, counts), I64), SHORTEST_LIST, scores.shape[2] + 1)
    most = clip(v.reshape(most, ()), 0, scores.shape[2]) if most else constant(0, I64)
    return count, most, apply(Fn.MAX, apply(Fn.DIV, most + (PICKS_PER_TURN - 1), PICKS_PER_TURN), 1)


def _candidates(
    boxes: Value, scores: Value, count: Size, least_score: Value | None = None, *, center_point_box: bool = False
) -> tuple[Value, Value, Value]:
    """The best boxes of each class: their edges as [4, image, class, candidate], their scores and their numbers."""
    scores = _eligible(scores, least_score)
    numbers = argsort(scores, 2, descending=True, count=count)
    boxes = v.move_axis(take(v.pad(boxes, [(0, 0), (0, 1), (0, 0)]), numbers, 1, batch=1), 3, 0)
    a, b = v.section(boxes, 0, 0, 2), v.section(boxes, 0, 2, 2)
    edges = [a - b / 2, a + b / 2] if center_point_box else [apply(Fn.MIN, a, b), apply(Fn.MAX, a, b)]
    return v.concat(edges), take_along_axis(scores, numbers), numbers


def _turn(edges: Value, scores: Value, overlap: Value | None = None) -> tuple[Value, Value, Value]:
    """Whether any box remains, the scores of those that do, and the picks as [image, class, pick]; -1 for none."""
    top, left, bottom, right = boxes = [select(edges, 0, side) for side in range(4)]
    picks = []
    for _ in range(PICKS_PER_TURN):
        best = v.copy(arg_reduce(Fn.MAX, scores, 2, keepdims=True))
        picks.append(where(take_along_axis(scores, best) > -math.inf, best, -1))
        t, l, b, r = (v.copy(take_along_axis(side, best)) for side in boxes)  # noqa: E741
        height, width = (
            apply(Fn.MIN, bottom, b) - apply(Fn.MAX, top, t),
            apply(Fn.MIN, right, r) - apply(Fn.MAX, left, l),
        )
        shared = clip(height, 0) * clip(width, 0)
        ratio = shared / ((bottom - top) * (right - left) + (b - t) * (r - l) - shared)
        struck = (ratio > (v.reshape(overlap, ()) if overlap else 0)) | apply(Fn.EQ, positions(scores, 2), best)
        scores = v.copy(where(struck, -math.inf, scores))
    return reduce(Fn.MAX, scores) > -math.inf, scores, v.concat(picks, 2)


def _listed(turns: Value, numbers: Value, most: Value) -> tuple[Value, Value]:
    """Rows of (image, class, box), and how many of them are real."""
    count, images, classes, each = turns.shape
    picks = v.reshape(v.move_axis(turns, 0, 2), (images, classes, count * each))
    places, found = true_places((picks >= 0) & (positions(picks, 2) < most))
    boxes = v.expand_dims(take(v.flattened(take_along_axis(numbers, apply(Fn.MAX, picks, 0))), places), 0)
    return v.move_axis(v.concat([*coordinates_of(places, picks.shape)[:2], cast(boxes, I64)]), 0, 1), found
