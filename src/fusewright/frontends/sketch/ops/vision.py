"""What goes before and after a network that looks at pictures."""

import math
from collections.abc import Sequence
from typing import Literal

from fusewright.dtypes import F32, I64, is_float
from fusewright.errors import ModelError
from fusewright.frontends.sketch.ops.layers import Layout, as_nhwc, in_layout, pair
from fusewright.frontends.sketch.tensor import public
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, as_value, cast, views
from fusewright.index import Index, at_most, equal, volume
from fusewright.operators import detection, sampling
from fusewright.operators import resize as resizing
from fusewright.operators.elementwise import full
from fusewright.operators.reductions import widened

__all__ = ["crop", "grid_sample", "non_max_suppression", "resize"]

_FILTERS = {"nearest": None, "bilinear": resizing.LINEAR, "bicubic": resizing.cubic()}


def _missing_axes(x: Value, layout: Layout) -> tuple[int, ...]:
    return (0, layout.index("C"))[: 4 - x.rank]


def _as_batch(x: Value, layout: Layout) -> Value:
    """Return a batch of pictures, one picture, or one without channels, as NHWC."""
    if x.rank not in (2, 3, 4):
        raise ModelError(f"a picture has 2 or 3 axes, and a batch of them 4, unlike {x}")
    return as_nhwc(views.expand_dims(x, _missing_axes(x, layout)), layout)


def _like(result: Value, x: Value, layout: Layout) -> Value:
    """Undo `_as_batch`. Integers are rounded to the nearest, and saturate."""
    result = result if is_float(x.dtype) or result.dtype == x.dtype else apply(Fn.RINT, result)
    return views.squeeze(in_layout(cast(result, x.dtype), layout), _missing_axes(x, layout))


@public
def resize(
    x: Value,
    size: Index | tuple[Index, Index],
    *,
    method: Literal["bilinear", "nearest", "bicubic", "area"] = "bilinear",
    sampling: Literal["center", "top_left", "corners"] = "center",
    layout: Layout = "NHWC",
) -> Value:
    """A picture, or a batch of them, at another (height, width). Integers keep their type, rounded to the nearest."""
    image, sizes = _as_batch(x, layout), pair(size)
    mode = {"center": "half_pixel", "top_left": "asymmetric", "corners": "align_corners"}[sampling]
    if method == "nearest":
        return _like(resizing.resize_image(image, sizes, mode, bilinear=False), x, layout)
    if method == "bilinear":
        return _like(resizing.resize_image(image, sizes, mode, bilinear=True), x, layout)
    if not all(at_most(1, extent) for extent in (*sizes, *image.shape[1:3])):
        raise ModelError(f"cannot resize {x} to {list(sizes)}: it takes sizes of at least 1")
    if method == "area" and sampling != "center":
        raise ModelError(f"areas are always centred, so method 'area' does not go with sampling {sampling!r}")
    image = widened(image)
    for axis, count in enumerate(sizes, 1):
        if method == "area":
            image = resizing.average_areas(image, axis, count)
        else:
            samples = resizing.sampling(mode, image.shape[axis], count)
            image = resizing.interpolate(image, axis, samples, resizing.cubic())
    return _like(image, x, layout)


@public
def grid_sample(
    x: Value,
    grid: Value,
    *,
    method: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    layout: Layout = "NHWC",
) -> Value:
    """Pictures at the points of a grid [N, H, W, 2] of (x, y) from -1 to 1. One picture takes a grid [H, W, 2]."""
    image, points = _as_batch(x, layout), grid if x.rank == 4 else views.expand_dims(grid, 0)
    return _like(sampling.sample_grid(image, points, _FILTERS[method], padding, align_corners), x, layout)


@public
def crop(
    x: Value,
    start: Value | Sequence[Operand],
    size: Index | Sequence[Index],
    *,
    axis: int | Sequence[int] | None = None,
    mode: Literal["constant", "edge"] = "constant",
    value: float = 0,
) -> Value:
    """A window of a fixed size, whose start may depend on the data. It applies to the first axes, or those in `axis`.

    Starts of shape [n, len(size)] give n windows. Where a window leaves x, it is padded as by `pad`.
    """
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    if not all(at_most(0, extent) for extent in sizes):
        raise ModelError(f"the size of a crop cannot be negative, as {list(sizes)} is")
    if isinstance(start, Sequence):
        start = views.stack([part if isinstance(part, Value) else as_value(part, I64) for part in start], -1)
    axes = views.normalize_axes(range(len(sizes)) if axis is None else axis, x.rank)
    fill = full((), value, x.dtype) if mode == "constant" else None
    return sampling.crop(x, start if start.rank else views.expand_dims(start, 0), sizes, axes, fill)


@public
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_boxes: Index,
    *,
    iou_threshold: Operand = 0.5,
    score_threshold: Operand = -math.inf,
    centered: bool = False,
) -> Value:
    """The numbers of the best boxes that overlap no better one too much, as [..., max_boxes], filled up with -1.

    `boxes` is [..., n, 4]: two opposite corners, or if `centered` a centre and a size. `scores` is [..., n], or
    [..., classes, n] to treat each class apart. Only scores above `score_threshold` count.
    """
    batch = boxes.shape[:-2]
    fits = boxes.rank >= 2 and scores.rank - len(batch) in (1, 2)
    if not fits or not all(map(equal, boxes.shape, (*scores.shape[: len(batch)], scores.shape[-1], 4))):
        raise ModelError(f"the boxes {boxes} and the scores {scores} are not [..., n, 4] and [..., n]")
    if not at_most(1, max_boxes):
        raise ModelError(f"max_boxes must be at least 1, not {max_boxes}")
    if volume(scores.shape) == 0:
        return full((*scores.shape[:-1], max_boxes), -1, I64)
    count, limit = scores.shape[-1], as_value(iou_threshold, F32)
    edges = detection.edges_of(views.reshape(cast(boxes, F32), (volume(batch), count, 4)), centred=centered)
    ranked = views.reshape(scores, (volume(batch), volume(scores.shape[len(batch) : -1]), count))
    kept = detection.suppress(edges, ranked, ranked > score_threshold, limit, max_boxes)
    padded = views.pad(kept, [(0, 0), (0, 0), (0, max_boxes - kept.shape[2])], -1)
    return cast(views.reshape(padded, (*scores.shape[:-1], max_boxes)), I64)
