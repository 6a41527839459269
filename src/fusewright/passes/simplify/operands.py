"""An operand is copied into the layout that its GEMM reads fast, where that is worth a kernel."""

from collections.abc import Sequence

from fusewright.dtypes import is_float
from fusewright.fusion.layout import Layouts
from fusewright.fusion.region import LIGHT
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, broadcast_to, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import beneath_views, composed, copy, copy_in_order, move_axis, pad, reshape, windows
from fusewright.graph.walk import replace_each, with_operands
from fusewright.index import Expr, axes_in, size_hint, volume, volume_hint
from fusewright.operators.linear import contract

SCATTERED_READ = 60  # Fetching one element on its own costs this many floating-point operations at the peak rate.
GPU_LAUNCHES, CPU_LAUNCHES = 0.05, 20  # A copy pays if the scattered reads that it saves take this many launches' time.
ROWS_PER_READ = 64  # A GEMM reads its right side again for about this many rows.
FEW_ROWS = FEW_COLUMNS = 256
SHORT_K, SHORT_K_IF_RAGGED = 32, 128  # The second applies if a copy's rows would not be whole vectors.
LEAST_PLANE = 256  # A plane of fewer pixels is too short a row for a GEMM.
MANY_CHANNELS = 32  # With more, it matters little that the last vector is cut short.
FEW_CHANNELS = 16  # A core reads fewer one at a time, so they may stay in whatever order they come in.


def arrange_operands(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values, hardware = topological(outputs), target.hardware
    layouts = Layouts(values)
    inner = set(topological(x for value in values if not isinstance(value.op, LIGHT) for x in value.operands))

    def pays(reads: int) -> bool:
        launches = GPU_LAUNCHES if hardware.simt else CPU_LAUNCHES
        return reads * SCATTERED_READ / hardware.flops > launches * hardware.launch_seconds

    def rule(old: Value, value: Value) -> Value | None:
        layouts.order(value)
        if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        lhs, rhs = value.operands
        if isinstance(lhs.op, p.Windows):
            if not hardware.simt and old not in inner and (planes := _mix_planes(value, layouts)):
                return planes
            return _arrange_image(value, layouts, target) if pays(volume_hint(lhs.shape)) else None
        if not hardware.simt and (transposed := _transpose_gemv(value, layouts)):
            return transposed
        batch, innermost = value.op.batch, layouts.innermost(rhs)
        m = volume_hint(lhs.shape[batch : batch + value.op.rows])
        if hardware.warp_specialization and m > FEW_ROWS and _joins_heads(lhs, layouts):
            return with_operands(value, (copy(lhs), rhs))  # The TMA unit wants a matrix, which attention can store.
        if rhs.stage is not Stage.RUN or m <= FEW_ROWS or not pays(volume_hint(rhs.shape) * m // ROWS_PER_READ):
            return None
        along_n, along_k = innermost == rhs.rank - 1, value.op.depth == 1 and innermost == batch
        if hardware.mma(target.operand_type(rhs)):
            # Tensor cores want K contiguous. A narrow operand, as in attention, is transposed in registers.
            source, point = composed(rhs)  # Heads that share their keys hide the order of those.
            along_n &= source.rank == 0 or batch not in axes_in(point[layouts.innermost(source) or 0])
            if not along_n or size_hint(rhs.shape[-1]) <= FEW_COLUMNS:
                return None
            return with_operands(value, (lhs, move_axis(copy(move_axis(rhs, -1, batch)), batch, -1)))
        # Vector units want N contiguous. A CPU's kernel transposes the operand itself. So does a GPU's, on the way to
        # shared memory, which beats a copy if K is short.
        short = size_hint(lhs.shape[-1]) <= (SHORT_K if rhs.shape[-1] % 4 == 0 else SHORT_K_IF_RAGGED)
        transposes = not hardware.simt or (hardware.has_shared_memory and short)
        return None if along_n or (along_k and transposes) else with_operands(value, (lhs, copy(rhs)))

    return replace_each(outputs, rule)


def _joins_heads(x: Value, layouts: Layouts) -> bool:
    """Whether the last axis is made of two that lie apart in the result of another kernel."""
    heads = x
    while isinstance(heads.op, p.Reshape):
        heads = heads.operands[0]
    apart = heads.rank > 2 and layouts.order(heads)[-2:] == (heads.rank - 3, heads.rank - 1)
    return apart and volume(heads.shape[-2:]) == x.shape[-1] and not isinstance(beneath_views(heads).op, p.Input)


def _transpose_gemv(value: Value, layouts: Layouts) -> Value | None:
    """A transposed matrix times one column is one row times that matrix, which a core can read in order."""
    assert isinstance(value.op, p.Contract)
    (lhs, rhs), batch = value.operands, value.op.batch
    if not (lhs.rank == rhs.rank == batch + 2 and value.op.depth == 1 and rhs.shape[-1] == 1):
        return None
    if layouts.innermost(lhs) != batch:
        return None
    return reshape(contract(move_axis(rhs, -1, -2), move_axis(lhs, -1, -2), batch, 1, value.dtype), value.shape)


def _mix_planes(value: Value, layouts: Layouts) -> Value | None:
    """A pointwise convolution of a channels-first image, if no later layer wants it channels-last, is the filters times
    the image's planes. Neither the image nor the result is then transposed."""
    patches, filters = value.operands
    assert isinstance(patches.op, p.Windows)
    image, (*taps, channels, count) = patches.operands[0], filters.shape
    pointwise = set(taps) == set(patches.op.stride) == {1} and is_float(value.dtype) and image.dtype == filters.dtype
    images, *sizes, _ = image.shape
    if not pointwise or layouts.innermost(image) != image.rank - 2 or volume_hint(sizes) < LEAST_PLANE:
        return None
    planes = reshape(move_axis(image, -1, 1), (images, channels, volume(sizes)))
    weights = broadcast_to(move_axis(reshape(filters, (channels, count)), 0, 1), (images, count, channels))
    return move_axis(reshape(contract(weights, planes, 1, 1, value.dtype), (images, count, *sizes)), 1, -1)


def _arrange_image(value: Value, layouts: Layouts, target: Target) -> Value | None:
    """An image whose channels are few or not innermost is copied with its padding, so windows need no checks."""
    patches, filters = value.operands
    assert isinstance(patches.op, p.Windows)
    image, stride, dilation = patches.operands[0], patches.op.stride, patches.op.dilation
    *taps, channels, _ = filters.shape
    vector = 16 // target.operand_type(image).itemsize if target.hardware.mma(target.operand_type(image)) else 4
    last = image.rank - 1
    if isinstance(channels, Expr):
        return None
    if layouts.innermost(image) == last and (channels % vector == 0 or channels > MANY_CHANNELS):
        return None
    if not target.hardware.simt:
        in_words = target.hardware.instruction(target.operand_type(image), target.operand_type(filters))
        order = layouts.order(image) if channels < FEW_CHANNELS and not in_words else tuple(range(image.rank))
        image = copy_in_order(image, order)
        return contract(windows(image, taps, stride, dilation), filters, 0, len(taps) + 1, value.dtype)
    if channels <= vector // 2 and dilation[-1] == 1 and stride[-1] > 1:
        # A vector holds several such pixels. Each window gets its own copy of a row's, as channels: read in place, a
        # vector would end in a pixel outside the window, and a NaN there would survive a weight of zero.
        ones, channels = (1,) * (len(taps) - 1), taps[-1] * channels
        rows = windows(image, (*ones, taps[-1]), (*ones, stride[-1]), (*ones, 1))
        image, stride = reshape(rows, (*rows.shape[:last], channels)), (*stride[:-1], 1)
        filters = reshape(filters, (*taps[:-1], 1, channels, filters.shape[-1]))
    spare = 0, -channels % vector  # Channels of zeros on both sides make every load a whole vector.
    image = copy(pad(image, [*[(0, 0)] * last, spare]))
    filters = pad(filters, [*[(0, 0)] * len(taps), spare, (0, 0)])
    return contract(windows(image, filters.shape[:-2], stride, dilation), filters, 0, len(taps) + 1, value.dtype)
