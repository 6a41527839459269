"""3x3 convolutions with fewer multiplications: F(m x m, 3 x 3) of Lavin and Gray.

Each (m + 2)^2 patch and each filter is transformed; the convolution is then (m + 2)^2 independent matrix products,
whose results are transformed back into m^2 pixels. With stride 2, a patch has (2m + 1)^2 pixels and as many products.
"""

from collections.abc import Sequence

from fusewright.dtypes import F32
from fusewright.fusion.goal import Goal
from fusewright.graph import Value, rewrite
from fusewright.graph import primitives as p
from fusewright.graph.rectified import is_rectified
from fusewright.graph.views import copy, move_axis, pad, permute, reshape, section, windows
from fusewright.hardware import Hardware
from fusewright.index import ceil_div, example
from fusewright.operators.linear import contract
from fusewright.passes.convolutions import Convolution

Matrix = tuple[tuple[float, ...], ...]

Transforms = tuple[Matrix, Matrix, Matrix]  # of patches, of filters and of results

THREE_TAPS: dict[int, Transforms] = {  # by m
    2: (
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: (
        (
            (4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1),
        ),
        (
            (1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1),
        ),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}  # fmt: skip
TWO_TAPS: dict[int, Transforms] = {
    2: (((1, -1, 0), (0, 1, 0), (0, -1, 1)), ((1, 0), (1, 1), (0, 1)), ((1, 1, 0), (0, 1, 1))),
    4: (
        ((2, -1, -2, 1, 0), (0, -2, -1, 1, 0), (0, 2, -3, 1, 0), (0, -1, 0, 1, 0), (0, 2, -1, -2, 1)),
        ((1 / 2, 0), (-1 / 2, -1 / 2), (-1 / 6, 1 / 6), (1 / 6, 1 / 3), (0, 1)),
        ((1, 1, 1, 1, 0), (0, 1, -1, 2, 0), (0, 1, 1, 4, 0), (0, 1, -1, 8, 1)),
    ),
}
LEAST_IN_A_GROUP = 33  # channels; `passes.narrow_convolutions` is as fast with fewer
LEAST_PRODUCTS = 3e7  # below this the gain is small, and the convolution stays one kernel


def _with_stride_two(m: int) -> Transforms:
    """The outer taps make a filter of two over the even pixels. The middle one just multiplies the odd ones."""
    of_patches, of_filters, of_results = TWO_TAPS[m]
    identity = [tuple(int(i == j) for j in range(m)) for i in range(m)]
    even = [tuple(row[i // 2] * (1 - i % 2) for i in range(2 * m + 1)) for row in of_patches]
    odd = [tuple(int(i == 2 * j + 1) for i in range(2 * m + 1)) for j in range(m)]
    filters = [(left, 0, right) for left, right in of_filters] + [(0, 1, 0)] * m
    return (*even, *odd), tuple(filters), tuple(row + own for row, own in zip(of_results, identity))


TRANSFORMS = {1: THREE_TAPS, 2: {m: _with_stride_two(m) for m in TWO_TAPS}}  # by stride


def use_winograd(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    def rule(value: Value) -> Value | None:
        if (convolution := Convolution.of(value)) is None or convolution.taps != (3, 3):
            return None
        if convolution.windows.dilation != (1, 1) or convolution.windows.stride not in ((1, 1), (2, 2)):
            return None
        m = _best_tile(convolution, goal.hardware)
        return _convolve(convolution, m) if m else None

    # Rounding to 16 bits would ruin the transforms, and a GPU gains less than the two further launches cost.
    return outputs if goal.precision or goal.hardware.threaded or not goal.fuse else rewrite(outputs, rule)


def _best_tile(convolution: Convolution, hardware: Hardware) -> int:
    """The fastest m, or 0 for the direct convolution. Larger tiles need less arithmetic but more weights."""
    images, height, width = map(example, convolution.positions)
    inputs, outputs, stride = convolution.inputs, convolution.outputs, convolution.windows.stride[0]
    # The transforms fill in a ReLU's zeros. A direct convolution leaves them out, if each core has many wide tiles.
    wide_tiles = images * height * width * (outputs // (8 * hardware.lanes(F32)))
    skipping = 0.7 if wide_tiles >= 128 * hardware.units and is_rectified(convolution.patches) else 1

    def seconds(m: int) -> float:
        points = (stride * (m - 1) + 3) ** 2 if m else 9
        rows = images * -(-height // (m or 1)) * -(-width // (m or 1))
        gathering = 1 if m else 1 + 0.2 / stride**2  # windows, which overlap less with a stride
        multiplying = 2 * points * rows * inputs * outputs / hardware.flops * gathering * (1 if m else skipping)
        fetching = 4 * points * inputs * outputs / hardware.bandwidth
        transforming = bool(m) * 6 * points * rows * (inputs + outputs) / hardware.bandwidth
        return max(multiplying, fetching) + 0.25 * min(multiplying, fetching) + transforming

    products = 9 * images * height * width * convolution.groups * inputs * outputs
    if products < LEAST_PRODUCTS or min(inputs, outputs) < (16 if convolution.groups == 1 else LEAST_IN_A_GROUP):
        return 0
    return min((0, *TRANSFORMS[stride]), key=seconds)


def _transform(x: Value, matrix: Matrix, axes: tuple[int, int]) -> Value:
    shape = [len(matrix) if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return Value(p.Transform(matrix, axes), (x,), shape, x.dtype)


def _convolve(convolution: Convolution, m: int) -> Value:
    (images, height, width), stride = convolution.positions, convolution.windows.stride[0]
    of_patches, of_filters, of_results = TRANSFORMS[stride][m]
    down, across = ceil_div(height, m) * m, ceil_div(width, m) * m
    more = [(0, 0), (0, stride * (down - height)), (0, stride * (across - width)), (0, 0)]
    x = pad(convolution.patches.operands[0], more)
    patches = windows(x, (len(of_patches),) * 2, (stride * m,) * 2, (1, 1))

    def by_group(x: Value) -> Value:
        return reshape(x, (*x.shape[:-1], convolution.groups, x.shape[-1] // convolution.groups))

    # A tile's points stay together in memory. As planes, they would all compete for the same few cache sets.
    lhs = permute(by_group(_transform(patches, of_patches, (3, 4))), (3, 4, 5, 0, 1, 2, 6))
    rhs = move_axis(by_group(_transform(convolution.filters, of_filters, (0, 1))), 3, 2)
    products = permute(contract(lhs, rhs, 3, 1), (3, 4, 5, 0, 1, 2, 6))
    products = copy(reshape(products, (*patches.shape[:-1], convolution.groups * convolution.outputs)))
    tiles = permute(_transform(products, of_results, (3, 4)), (0, 1, 3, 2, 4, 5))
    image = reshape(tiles, (images, down, across, products.shape[-1]))
    return convolution.like_result(section(section(image, 1, 0, height), 2, 0, width))
