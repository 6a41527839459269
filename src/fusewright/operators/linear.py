"""Matrix products and convolutions: all are one contraction over views of their operands."""

from collections.abc import Sequence

from fusewright.dtypes import BOOL, I32, DType, is_float, is_integer
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, broadcast_shapes, broadcast_to, cast, result_type
from fusewright.graph.primitives import Contract
from fusewright.graph.value import current_origin
from fusewright.graph.views import expand_dims, move_axis, pad, permute, reshape, squeeze, view, windows
from fusewright.index import Index, expect_equal, specialise
from fusewright.operators.reductions import reduce


def contract(a: Value, b: Value, batch: int, depth: int, dtype: DType | None = None) -> Value:
    """[*batch, *rows, *depth] x [*batch, *depth, *columns], with sums of type `dtype`.

    8- and 16-bit integers stay as they are, so that a kernel can use dot-product instructions on them.
    """
    narrow = dtype or result_type(a, b)
    if is_integer(narrow) and narrow.itemsize < 4:  # Wrapping commutes with sums and products.
        return cast(contract(cast(a, narrow), cast(b, narrow), batch, depth, I32), narrow)
    if not (dtype == I32 and all(is_integer(x.dtype) for x in (a, b)) and a.dtype.itemsize == b.dtype.itemsize < 4):
        common = result_type(a, b)
        if common == BOOL:
            raise ModelError("cannot multiply matrices of booleans; convert them to a number type first")
        dtype = dtype or common
        common = common if is_float(common) and is_float(dtype) else dtype
        a, b = cast(a, common), cast(b, common)
    rows = a.rank - batch - depth
    return Value(Contract(batch, rows, depth), (a, b), a.shape[: batch + rows] + b.shape[batch + depth :], dtype)


def matmul(a: Value, b: Value, dtype: DType | None = None) -> Value:
    """This follows NumPy's rules."""
    if not a.rank or not b.rank or not expect_equal(a.shape[-1], b.shape[-min(2, b.rank)]):
        raise ModelError(f"cannot multiply {a} by {b}: the inner sizes differ")
    if b.rank == 1:
        return squeeze(matmul(a, expand_dims(b, 1), dtype), -1)
    if a.rank == 1:
        return squeeze(matmul(expand_dims(a, 0), b, dtype), -2)
    if a.stage is Stage.CONSTANT and b.stage is Stage.RUN and not current_origin().tile:
        # Only the right-hand side is packed.
        return move_axis(matmul(move_axis(b, -1, -2), move_axis(a, -1, -2), dtype), -1, -2)
    leading = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # Trailing batch axes that share one right-hand side are just more rows.
    own = (1,) * (len(leading) + 2 - b.rank) + b.shape[:-2]
    batch = max((axis + 1 for axis, extent in enumerate(own) if extent != 1), default=0)
    if batch and own[batch:] == leading[batch:]:
        batch = len(leading)
    b = broadcast_to(reshape(b, own[:batch] + b.shape[-2:]), leading[:batch] + b.shape[-2:])
    return contract(broadcast_to(a, leading + a.shape[-2:]), b, batch, 1, dtype)


def scaled_sum(product: Value, c: Value | None, alpha: float, beta: float) -> Value:
    """GEMM's alpha * product + beta * c. With a beta of 0, not even a NaN in c counts."""
    scaled = product if alpha == 1 else product * alpha
    return scaled + broadcast_to(c if beta == 1 else c * beta, scaled.shape) if c and beta else scaled


def convolve(
    x: Value,
    w: Value,
    *,
    stride: Sequence[int],
    padding: Sequence[tuple[Index, Index]],
    dilation: Sequence[int],
    groups: int = 1,
    fill: float = 0,
    dtype: DType | None = None,
) -> Value:
    """Channels-last convolution over any number of axes: [N, *spatial, C] with [O, *taps, C / groups]."""
    spatial = x.rank - 2
    if spatial < 1 or w.rank != x.rank or not len(stride) == len(padding) == len(dilation) == spatial:
        raise ModelError(f"cannot convolve {x} with {w}: ranks, strides, padding and dilations must agree")
    if min(*stride, *dilation, groups) < 1:
        raise ModelError(f"stride {list(stride)}, dilation {list(dilation)} and groups {groups} must be positive")
    outputs, *taps, inputs = map(specialise, w.shape)
    if not expect_equal(x.shape[-1], inputs * groups) or outputs % groups:
        raise ModelError(f"cannot convolve {x} with {w} in {groups} group(s): the channel counts disagree")
    patches = windows(pad(x, [(0, 0), *padding, (0, 0)], fill), taps, stride, dilation)
    if inputs == 1 and groups > 1:
        return _depthwise(patches, move_axis(squeeze(w, -1), 0, -1), dtype or result_type(x, w))
    if groups == 1:
        return contract(patches, move_axis(w, 0, -1), 0, spatial + 1, dtype)
    patches = move_axis(reshape(patches, (*patches.shape[:-1], groups, inputs)), -2, 0)
    filters = move_axis(reshape(w, (groups, outputs // groups, *taps, inputs)), 1, -1)
    grouped = move_axis(contract(patches, filters, 1, spatial + 1, dtype), 0, -2)
    return reshape(grouped, (*grouped.shape[:-2], outputs))


def _depthwise(patches: Value, filters: Value, dtype: DType) -> Value:
    """No channel is summed, so this is a window reduction with channels in the vector lanes."""
    multiplier = filters.shape[-1] // patches.shape[-1]
    if multiplier != 1:
        patches = view(patches, (*patches.shape[:-1], filters.shape[-1]), lambda i: (*i[:-1], i[-1] // multiplier))
    return reduce(Fn.ADD, cast(patches, dtype) * cast(filters, dtype), range(-filters.rank, -1))


def channels_last(x: Value) -> Value:
    return permute(x, (0, *range(2, x.rank), 1))


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)
