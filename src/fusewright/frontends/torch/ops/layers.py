"""Products, convolutions, resizing and norms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright.dtypes import F64, is_float
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, known_numbers
from fusewright.graph.views import reshape
from fusewright.index import Index, Shape, equal, specialise, volume
from fusewright.operators import resize
from fusewright.operators.elementwise import clip, inverse_root, round_away
from fusewright.operators.linear import channels_first, channels_last, convolve, matmul, scaled_sum
from fusewright.operators.reductions import affine, gain_and_shift, standardize, widened
from fusewright.operators.sampling import sample_grid
from fusewright.operators.transposed import convolve_transposed

operator("mm", "bmm", "mv", "dot")(matmul)


@operator("addmm", "baddbmm", "addmv")
def product_and_sum(c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if not is_float(a.dtype):
        alpha, beta = int(alpha), int(beta)
    return scaled_sum(matmul(a, b), c, alpha, beta)


def for_each_axis(sizes: Index | Sequence[Index], axes: int) -> list[int]:
    """One number may stand for all spatial axes."""
    listed = list(map(specialise, sizes if isinstance(sizes, Sequence) else [sizes]))
    return listed * axes if len(listed) == 1 else listed


@operator("convolution")
def convolution(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Index,
) -> Value:
    steps, borders, spacing, extras = (
        for_each_axis(own, x.rank - 2) for own in (stride, padding, dilation, output_padding)
    )
    operands = channels_last(x), channels_last(w)
    if transposed:
        cropping = [(border, border - extra) for border, extra in zip(borders, extras)]
        y = convolve_transposed(*operands, stride=steps, cropping=cropping, dilation=spacing, groups=specialise(groups))
    else:
        y = convolve(
            *operands, stride=steps, padding=[(n, n) for n in borders], dilation=spacing, groups=specialise(groups)
        )
    return channels_first(y + bias if bias else y)


def _antialiased(kernel: resize.Filter, x: Value, size: Shape, corners: bool, *scales: float | None) -> Value:
    """The width goes first. Bytes are rounded after each axis, and their weights are 16-bit fixed-point numbers."""
    whole = not is_float(x.dtype)
    y = cast(x, F64) if whole else widened(x)
    for axis, (count, scale) in reversed(list(enumerate(zip(size, scales + (None,) * len(size)), 2))):
        if equal(extent := x.shape[axis], count):
            continue
        ratio = (1, 0) if equal(count, 1) else (count - 1, extent - 1)
        samples = resize.sampling("half_pixel", extent, count, ratio if corners else scale)
        rounded = _in_fixed_point if whole else None
        y = resize.interpolate(y, axis, samples, kernel, antialias=True, exclude_outside=True, rounded=rounded)
        y = clip(apply(Fn.FLOOR, y + 0.5), 0, 255) if whole else y
    return y


def _in_fixed_point(weights: Value) -> Value:
    """Round the weights to as many digits as the greatest leaves in an int16."""
    greatest = float(known_numbers(weights).max())
    unit = 2.0 ** next((digits for digits in range(22) if 0.5 + greatest * 2 ** (digits + 1) >= 2**15), 22)
    return round_away(weights * unit) / unit


operator("_upsample_bilinear2d_aa.default")(partial(_antialiased, resize.LINEAR))
operator("_upsample_bicubic2d_aa.default")(partial(_antialiased, resize.cubic(-0.5)))


@operator("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    kernel, outside = (resize.LINEAR, None, resize.cubic())[mode], ("zeros", "border", "reflection")[padding]
    return channels_first(sample_grid(channels_last(x), grid, kernel, outside, corners))


def _per_channel(parameter: Value | None, x: Value) -> Value | None:
    return parameter and reshape(parameter, parameter.shape + (1,) * (x.rank - 2))


@operator("native_layer_norm")
def layer_norm(x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: float) -> tuple[Value, ...]:
    normal, *statistics = standardize(x, range(x.rank - len(shape), x.rank), eps)
    return affine(normal, weight, bias), *statistics


@operator("native_group_norm")
def group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: Index, channels: Index, _: Index, groups: int, eps: float
) -> tuple[Value, ...]:
    normal, *statistics = standardize(reshape(x, (batch, groups, channels // groups, volume(x.shape[2:]))), (2, 3), eps)
    y = affine(reshape(normal, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return y, *(reshape(own, (batch, groups)) for own in statistics)


@operator("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Value, weight: Value | None, bias: Value | None, centre: Value, variance: Value, momentum: float, eps: float
) -> tuple[Value, Value, Value]:
    gain, shift = gain_and_shift(weight, bias, centre, variance, eps)
    return affine(x, _per_channel(gain, x), _per_channel(shift, x)), centre, inverse_root(widened(variance) + eps)


@operator("native_dropout", "bernoulli")
def dropout(*_: Any, **__: Any) -> Value:
    raise UnsupportedError("random numbers are not implemented; if this is dropout, call .eval() on the module")
