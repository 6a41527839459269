"""Non-maximum suppression, alone and as the last step of an SSD detector. Results have a fixed size, and zeros
follow what was found."""

from collections.abc import Sequence

from fusewright.dtypes import F32, I32, limits
from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import Size
from fusewright.frontends.tflite.registry import CUSTOM_OPERATORS, Real, builtin
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, loops
from fusewright.graph import views as v
from fusewright.index import Index, at_most, equal, specialise
from fusewright.index.guards import is_empty
from fusewright.operators import detection
from fusewright.operators.elementwise import full, where
from fusewright.operators.indexing import arg_reduce, positions, select, take, take_along_axis
from fusewright.operators.reductions import reduce
from fusewright.operators.sorting import top_k


def _kept(edges: Value, scores: Value, wanted: Value, overlap: Value | float, most: Index) -> Value:
    """Return the numbers of one image's kept boxes as [classes, most], filled up with -1."""
    if is_empty((most, *scores.shape)):
        return full((scores.shape[0], most), -1, I32)
    edges, scores, wanted = (v.expand_dims(x, 0) for x in (edges, scores, wanted))
    kept = detection.suppress(edges, scores, wanted, overlap, most)
    return v.pad(v.squeeze(kept, 0), [(0, 0), (0, most - kept.shape[2])], -1)


def _picked(x: Value, numbers: Value) -> Value:
    """Return rows of x, and zeros for -1."""
    return take(v.pad(x, [(1, 0)] + [(0, 0)] * (x.rank - 1)), numbers + 1)


def _count(numbers: Value) -> Value:
    return reduce(Fn.ADD, cast(numbers >= 0, I32))


@builtin()
def non_max_suppression_v4(
    boxes: Value, scores: Value, most: Size, overlap: Value, least_score: Value
) -> tuple[Value, Value]:
    numbers, _, count = non_max_suppression_v5(boxes, scores, most, overlap, least_score, 0.0)
    return numbers, count


@builtin()
def non_max_suppression_v5(
    boxes: Value, scores: Value, most: Size, overlap: Value, least_score: Value, sigma: float
) -> tuple[Value, Value, Value]:
    if (boxes.rank, scores.rank) != (2, 1) or not all(map(equal, boxes.shape, (*scores.shape, 4))) or sigma < 0:
        raise ModelError(f"its boxes {boxes}, scores {scores} and sigma {sigma} do not fit together")
    edges, overlap, least_score = detection.edges_of(boxes), v.reshape(overlap, ()), v.reshape(least_score, ())
    if sigma and not is_empty((most, *scores.shape)):
        numbers, found = _softly_kept(edges, scores, most, overlap, least_score, sigma)
    else:
        # An overlap that equals the threshold is already too much here, so at 0 only one box is kept.
        just_below, row = overlap * (1 - 2**-22), v.expand_dims(scores, 0)
        numbers = v.flattened(_kept(edges, row, row > least_score, just_below, most))
        numbers = where((overlap > 0) | (positions(numbers, 0) < 1), numbers, -1)
        found = _picked(scores, numbers)
    return apply(Fn.MAX, numbers, 0), found, _count(numbers)


def _softly_kept(
    edges: Value, scores: Value, most: Index, overlap: Value, least_score: Value, sigma: float
) -> list[Value]:
    """Each box that is kept lowers the scores of the others by a Gaussian of their overlap with it."""
    lowest = limits(F32)[0]

    def keep_one(_: Index, states: Sequence[Value]) -> list[Value]:
        (scores,) = states
        best, score = arg_reduce(Fn.MAX, scores, 0), reduce(Fn.MAX, scores)
        part = _overlaps(edges, take(edges, best))
        lowered = scores * apply(Fn.EXP, part * part * (-0.5 / sigma))
        stays = (scores > least_score) & (part < overlap) & apply(Fn.NE, positions(scores, 0), best)
        is_found = (score > least_score) & (score > lowest)
        return [where(stays, lowered, lowest), where(is_found, cast(best, I32), -1), where(is_found, score, 0)]

    return loops.repeat(most, [where(scores > least_score, scores, lowest)], keep_one)[1:]


def _overlaps(edges: Value, box: Value) -> Value:
    """Compute the intersection over union."""

    def area(least: Value, greatest: Value) -> Value:
        sides = apply(Fn.MAX, greatest - least, 0)
        return select(sides, sides.rank - 1, 0) * select(sides, sides.rank - 1, 1)

    own, other = v.split(edges, -1, [2, 2]), v.split(box, -1, [2, 2])
    shared = area(apply(Fn.MAX, own[0], other[0]), apply(Fn.MIN, own[1], other[1]))
    return where(shared > 0, shared / (area(*own) + area(*other) - shared), 0)


@builtin("TFLite_Detection_PostProcess", table=CUSTOM_OPERATORS)
def detection_post_process(
    offsets: Real,
    scores: Real,
    anchors: Real,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    use_regular_nms: bool = False,
    detections_per_class: int = 100,
) -> tuple[Value, ...]:
    """Boxes, their classes, their scores and their number. Classes are counted without the background."""
    background = specialise(scores.shape[-1]) - num_classes
    if background not in (0, 1) or min(num_classes, max_classes_per_detection, detections_per_class) < 1:
        raise ModelError(f"its scores {scores} do not fit its options, such as {num_classes} classes")
    scores = v.section(v.squeeze(scores, 0), 1, background, num_classes)
    edges = _decoded(v.squeeze(offsets, 0), anchors, [y_scale, x_scale, h_scale, w_scale])

    def kept(rows: Value, most: int) -> Value:
        return _kept(edges, rows, rows >= float(nms_score_threshold), float(nms_iou_threshold), most)

    if use_regular_nms:
        by_class = v.move_axis(scores, 0, 1)
        numbers, classes, found = _best_of(
            kept(by_class, min(detections_per_class, max_detections)), by_class, max_detections
        )
        boxes = _picked(edges, numbers)
    else:
        numbers = v.flattened(kept(v.expand_dims(reduce(Fn.MAX, scores, 1), 0), max_detections))
        # Only the boxes that are kept have their classes ranked.
        found, classes = top_k(_picked(scores, numbers), ranked := min(max_classes_per_detection, num_classes))
        classes = where(v.expand_dims(numbers >= 0, 1), classes, 0)
        spare = [(0, 0), (0, max_classes_per_detection - ranked)]
        slots = v.pad(v.expand_dims(numbers, 1) + full((ranked,), 0, I32), spare, -1)
        boxes, classes, found = (
            _picked(edges, v.flattened(slots)),
            *(v.flattened(v.pad(x, spare)) for x in (classes, found)),
        )
    room = max_detections * max_classes_per_detection
    lists = (v.pad(x, [(0, room - x.shape[0])] + [(0, 0)] * (x.rank - 1)) for x in (boxes, classes, found))
    return *(v.expand_dims(x, 0) for x in lists), v.reshape(_count(numbers), (1,))


def _decoded(offsets: Value, anchors: Value, scales: Sequence[float]) -> Value:
    """Each row of offsets moves and stretches an anchor, which is its centre and its size. Keypoints may follow."""
    moves, middles = ([v.section(x, 1, column, 1) for column in range(4)] for x in (offsets, anchors))
    centres = [moves[k] / float(scales[k]) * middles[k + 2] + middles[k] for k in (0, 1)]
    halves = [0.5 * apply(Fn.EXP, moves[k] / float(scales[k])) * middles[k] for k in (2, 3)]
    return v.concat([*map(Value.__sub__, centres, halves), *map(Value.__add__, centres, halves)], 1)


def _best_of(numbers: Value, scores: Value, most: int) -> tuple[Value, Value, Value]:
    """Pick the best of the boxes that the classes have kept, and return their numbers, classes and scores."""
    own = where(numbers >= 0, take_along_axis(scores, apply(Fn.MAX, numbers, 0)), limits(F32)[0])
    listed = v.flattened(own)
    found, places = top_k(listed, most if at_most(most, listed.shape[0]) else listed.shape[0])
    best = take(v.flattened(numbers), places)
    return best, where(best >= 0, apply(Fn.DIV, places, numbers.shape[1]), 0), where(best >= 0, found, 0)
