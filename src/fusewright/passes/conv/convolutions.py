"""The passes that compute convolutions otherwise must first recognise what `operators.linear.convolve` made."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.dtypes import F32, HALVES, I64, is_float
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, broadcast_to, is_fn, known, topological
from fusewright.graph import primitives as p
from fusewright.graph.broadcasts import compact_constant, varies
from fusewright.graph.views import composed, move_axis, reshape
from fusewright.index import Index, axes_of, specialise, volume


@dataclass(frozen=True)
class Convolution:
    """It has constant filters, float32 or bytes less their zero points, and a kernel that the user has no say in."""

    result: Value  # It is [N, *positions, outputs], behind an axis of groups if there are several.
    patches: Value  # They are [N, *positions, *taps, groups * inputs].
    windows: p.Windows
    groups: int
    taps: tuple[int, ...]
    inputs: int  # This counts the channels of one group, as the next does.
    outputs: int

    @staticmethod
    def of(value: Value) -> "Convolution | None":
        if not isinstance(op := value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        lhs, filters = value.operands
        plain = op.zero_point_subtracted or {value.dtype, lhs.dtype, filters.dtype} == {F32}
        if not plain or filters.stage is not Stage.CONSTANT:
            return None
        if op.batch > 1 or op.depth != op.rows or filters.rank != op.batch + op.depth + 1:
            return None
        patches, source = composed(lhs)
        if not isinstance(patches.op, p.Windows):
            return None
        groups, *taps, inputs, outputs = map(
            specialise, (volume(filters.shape[: op.batch]), *filters.shape[op.batch :])
        )
        group, *point, channel = (0,) * (1 - op.batch) + axes_of(lhs.shape)
        whole = patches.shape == (*lhs.shape[op.batch : -1], groups * inputs)
        if not whole or source != (*point, group * inputs + channel):
            return None
        return Convolution(value, patches, patches.op, groups, tuple(taps), inputs, outputs)

    @property
    def positions(self) -> tuple[Index, ...]:
        return self.patches.shape[: len(self.taps) + 1]

    @property
    def filters(self) -> Value:
        """Return the filters as [*taps, inputs, groups * outputs]."""
        given = self.result.operands[1]
        merged = *self.taps, self.inputs, self.groups * self.outputs
        return given if given.shape == merged else reshape(move_axis(given, 0, -2), merged)

    @cached_property
    def largest_sum(self) -> int:
        """Bound the sums of a quantized convolution."""
        return 255 * int(abs(known(self.filters)).sum(tuple(range(len(self.taps) + 1)), I64).max(initial=0))

    def like_result(self, image: Value) -> Value:
        """Give an image of [N, *positions, groups * outputs] the result's shape."""
        if self.result.rank == image.rank:
            return image
        return move_axis(reshape(image, (*self.positions, self.groups, self.outputs)), -2, 0)


def depthwise_operands(value: Value) -> tuple[Value, Value] | None:
    """If it is a depthwise convolution with constant filters, give its windows, and those as [*taps, channels]."""
    if not isinstance(value.op, p.Reduce) or value.op.fn is not Fn.ADD or not is_fn(terms := value.operands[0], Fn.MUL):
        return None
    patches, first_tap = terms.operands[0], terms.rank // 2
    over_taps = value.op.axes == tuple(range(first_tap, terms.rank - 1))
    if value.origin.demands or type(patches.op) is not p.Windows or not over_taps:
        return None
    if (filters := compact_constant(terms.operands[1])) is None or varies(filters, range(first_tap)):
        return None
    return patches, broadcast_to(reshape(filters, filters.shape[first_tap:]), terms.shape[first_tap:])


def is_plain(filters: Value) -> bool:
    """Whether new filters may be computed from these. Quantized ones must keep their form, to stay small in memory."""
    wide = filters.stage is Stage.CONSTANT and filters.dtype not in HALVES
    return wide and all(is_float(x.dtype) for x in topological([filters])) and bool(np.isfinite(known(filters)).all())
