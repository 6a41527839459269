"""Resizing, and reading an image at computed positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright.dtypes import F32, is_float
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.linear import taps_of, with_bias
from fusewright.frontends.onnx.ops.pooling import window_of
from fusewright.frontends.onnx.registry import Floats, Ints, Known, Sizes, choose, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant, iota, scalar
from fusewright.graph import views as v
from fusewright.index import at_most, axes_of, equal, maximum, volume
from fusewright.operators import resize
from fusewright.operators.elementwise import where
from fusewright.operators.indexing import select
from fusewright.operators.linear import channels_first, channels_last, matmul
from fusewright.operators.reductions import widened
from fusewright.operators.sampling import sample, sample_grid


@operator("Upsample", "Resize")
def upsample(x: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    resize_by = partial(resized, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode != "nearest":
        return resize_by(x, None, scales)
    shrunk = resize_by(x, None, [min(scale, 1.0) for scale in scales], nearest_mode="ceil")
    return resize_by(shrunk, None, [max(scale, 1.0) for scale in scales], nearest_mode="floor")


def _keeping_aspect(sizes: Sizes, extents: Sizes, larger: bool) -> resize.Ratio:
    """Return the least of the ratios of sizes to extents, or the greatest."""
    (new, old), *others = zip(sizes, extents)
    for size, extent in others:
        if at_most(new * extent, size * old) == larger:
            new, old = size, extent
    return new, old


@operator("Resize", since=11)
def resized(
    x: Value,
    roi: Known | None = None,
    scales: Floats | None = None,
    sizes: Sizes | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    antialias: bool = False,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    chosen = v.normalize_axes(axes, x.rank)
    extents = [x.shape[axis] for axis in chosen]
    if len(sizes or scales or ()) != len(chosen) or not all(at_most(0, n) for n in sizes or ()):
        raise ModelError(f"it needs one scale or one size for each of {len(chosen)} axes")
    larger = choose("policy", keep_aspect_ratio_policy, {"stretch": None, "not_larger": False, "not_smaller": True})
    factors: Sequence[float | resize.Ratio | None] = [None] * len(chosen)
    if not sizes:
        sizes, factors = list(map(resize.scaled_size, extents, scales or ())), scales or ()
    elif larger is not None:
        new, old = _keeping_aspect(sizes, extents, larger)
        sizes, factors = [(2 * extent * new + old) // (2 * old) for extent in extents], [(new, old)] * len(chosen)
    choose("nearest_mode", nearest_mode, resize.ROUNDINGS)
    kernels = {
        "nearest": None,
        "linear": resize.LINEAR,
        "bilinear": resize.LINEAR,
        "cubic": resize.cubic(cubic_coeff_a),
    }
    kernel, crops = choose("mode", mode, kernels), coordinate_transformation_mode == "tf_crop_and_resize"
    options: dict[str, Any] = {"antialias": antialias, "exclude_outside": exclude_outside}
    ends = v.reshape(roi, (2, len(chosen))) if roi and crops else constant([[0] * len(chosen), [1] * len(chosen)], F32)
    result, outside = x, list[Value]()
    for number, (axis, extent, size, factor) in enumerate(zip(chosen, extents, sizes, factors)):
        start, end = (select(select(ends, 0, side), 0, number) for side in range(2))
        if factor in (None, 1) and (scalar(start), scalar(end)) == (0, 1) and equal(size, extent):
            continue
        if crops:
            crop = resize.cropping(extent, size, factor, start, end)
            outside.append(resize.is_outside(x, axis, crop))
            if kernel:
                result = resize.interpolate(result, axis, crop, kernel, **options)
            else:
                result = resize.nearest_at(result, axis, crop, nearest_mode)
        elif kernel:
            samples = resize.sampling(coordinate_transformation_mode, extent, size, factor)
            result = resize.interpolate(result, axis, samples, kernel, **options)
        else:
            result = resize.nearest(result, axis, size, factor, coordinate_transformation_mode, nearest_mode)
    for mask in outside:
        result = where(mask, cast(constant(extrapolation_value, F32), result.dtype), result)
    return cast(result if is_float(x.dtype) else apply(Fn.RINT, result), x.dtype)


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False
) -> Value:
    cubic = resize.cubic()
    kernels = {"nearest": None, "linear": resize.LINEAR, "bilinear": resize.LINEAR, "cubic": cubic, "bicubic": cubic}
    padding = choose("padding_mode", padding_mode, {name: name for name in ("zeros", "border", "reflection")})
    sampled = sample_grid(channels_last(x), grid, choose("mode", mode, kernels), padding, align_corners)
    return cast(channels_first(sampled), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Value, size: Sizes, *, align_corners: bool = False) -> Value:
    """ONNX's function body fails on a batch of one. A lone pixel lies at 0, whether or not corners are aligned."""
    extents, rank = tuple(size[2:]), len(size) - 2
    if theta.rank != 3 or not all(map(equal, theta.shape, (size[0], rank, rank + 1))):
        raise ModelError(f"its matrices {theta} do not fit the size {list(size)}")
    matrices = v.expand_dims(widened(theta), range(1, rank + 1))
    grid = select(matrices, rank + 2, rank)
    for axis, extent in enumerate(extents):
        shape = v.replaced((1,) * (rank + 1), axis, extent)
        doubled = cast(iota(shape, 2 * axes_of(shape)[axis] + 1 - extent), grid.dtype)
        position = doubled / (maximum(extent - 1, 1) if align_corners else extent)
        grid += position * select(matrices, rank + 2, rank - 1 - axis)
    return cast(grid, theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    (batch, channels, *extents), (outputs, _, *taps), places = x.shape, w.shape, offset.shape[2:]
    window, rank = window_of(x.shape[2:], taps_of(w, kernel_shape), strides, dilations, pads), len(taps)
    shape = (batch * offset_group, *taps, *places)
    offsets, (_, *axes) = v.reshape(offset, (shape[0], *taps, rank, *places)), axes_of(shape)
    point = [
        widened(select(offsets, 1 + rank, a)) + iota(shape, axes[rank + a] * s + axes[a] * d - before)
        for a, (s, d, (before, _)) in enumerate(zip(window.stride, window.dilation, window.padding))
    ]
    images = channels_last(v.reshape(x, (shape[0], channels // offset_group, *extents)))
    patches = sample(images, None, point, resize.LINEAR)
    patches = patches * v.reshape(mask, (*shape, 1)) if mask else patches
    depth = channels // group * volume(taps)
    columns = v.reshape(channels_first(cast(patches, x.dtype)), (batch, group, depth, volume(places)))
    y = matmul(v.reshape(w, (group, outputs // group, depth)), columns)
    return with_bias(channels_last(v.reshape(y, (batch, outputs, *places))), bias)
