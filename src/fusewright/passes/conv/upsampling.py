"""A 3 x 3 convolution of an image whose pixels were each repeated 2 x 2 times reads only 2 x 2 different ones. With the
weights of equal pixels added up, it is a transposed convolution of the small image, at 4 / 9 of the work."""

import numpy as np

from fusewright.dtypes import F32, is_float
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast, is_fn, known
from fusewright.graph import primitives as p
from fusewright.graph.views import composed, move_axis, pad, section, view
from fusewright.index import Index, Point, at, axes_in, axes_of, counter, inside, variables
from fusewright.operators.indexing import flip
from fusewright.operators.transposed import convolve_transposed


def fold_upsampling(value: Value, target: Target) -> Value | None:
    if value.op != p.Contract(0, 3, 3) or value.stage is not Stage.RUN or value.origin.demands:
        return None
    patches, filters = value.operands
    plain = isinstance(patches.op, p.Windows) and patches.op.stride == patches.op.dilation == (1, 1)
    if not (plain and filters.stage is Stage.CONSTANT and filters.shape[:2] == (3, 3) and is_float(filters.dtype)):
        return None
    (padded,) = patches.operands
    n, y, x, c = axes_of(padded.shape)
    source, shape = (n, y - 1, x - 1, c), (*value.shape[:3], padded.shape[3])
    same = padded.op == p.View(source, inside(source, shape)) and padded.operands[0].shape == shape
    if not (same and patches.dtype == value.dtype and (small := _halved(padded.operands[0]))):
        return None
    taps = flip(filters if filters.dtype.itemsize > 2 else cast(filters, F32), (0, 1))
    for axis in (0, 1):
        early, late = (pad(taps, [width if i == axis else (0, 0) for i in range(4)]) for width in ((0, 1), (1, 0)))
        taps = early + late
    taps = move_axis(cast(taps, filters.dtype), 2, 0)
    framed = convolve_transposed(small, taps, stride=(2, 2), cropping=[(0, 0)] * 2, dilation=(1, 1))
    return section(section(framed, 1, 1, shape[1]), 2, 1, shape[2])  # Sections can join the GEMM's epilogue.


def _halved(image: Value) -> Value | None:
    """Give the image of half the size, if this one only repeats its pixels."""
    images, height, width, channels = image.shape
    if height % 2 != 0 or width % 2 != 0:
        return None
    n, y, x, c = axes_of(shape := (images, height // 2, width // 2, channels))
    source = image
    point: Point = n, 2 * y + counter("down", 2), 2 * x + counter("across", 2), c
    while True:
        if isinstance(source.op, p.View) and not source.op.valid:
            point = at(source.op.source, point)
        elif isinstance(source.op, p.Gather) and (looked_up := _looked_up(source, point)):
            point = looked_up
        elif not (is_fn(source, Fn.CAST) and is_float(source.operands[0].dtype) and source.dtype in (F32, image.dtype)):
            break
        source = source.operands[0]
    if {"down", "across"} & {var.name for var in variables(*point)} or not {1, 2} <= axes_in(*point):
        return None
    return cast(view(source, shape, lambda i: at(point, i)), image.dtype)


def _looked_up(gather: Value, point: Point) -> Point | None:
    """Say where a lookup reads, if its tables are 0, 0, 1, 1, 2, 2 and so on."""
    assert isinstance(gather.op, p.Gather)
    found: list[Index] = []
    for table, where in map(composed, gather.operands[1:]):
        if table.stage is not Stage.CONSTANT or sum(extent != 1 for extent in table.shape) != 1:
            return None
        if not ((places := known(table).ravel()) == np.arange(len(places)) // 2).all():
            return None
        found.append(sum(at(where, point)) // 2)
    return tuple(found.pop(0) if index is None else at([index], point)[0] for index in gather.op.source)
