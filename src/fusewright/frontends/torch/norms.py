"""A batch norm's gain goes into the constant filters before it, as exporters do for the other front ends. Without that,
MobileNetV2 is 2% slower."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node, map_arg

from fusewright.frontends.torch.ops.layers import batch_norm, convolution
from fusewright.frontends.torch.registry import implementation_of
from fusewright.graph import Stage, Value, cast
from fusewright.graph.views import expand_dims
from fusewright.operators.reductions import gain_and_shift


def folded_norm(node: Node, values: Mapping[Node, Any]) -> tuple[Value] | None:
    """The node's result, or None if it is no such batch norm."""
    if implementation_of(node.target) is not batch_norm:
        return None
    before = node.args[0]
    if implementation_of(before.target) is not convolution or len(before.users) > 1:
        return None
    x, w, bias, *geometry = map_arg(before.args, values.__getitem__)
    _, scale, offset, centre, variance, _, epsilon = map_arg(node.args, values.__getitem__)
    gain, shift = gain_and_shift(scale, offset, centre, variance, epsilon)
    if geometry[3] or Stage.RUN in (w.stage, gain.stage):  # transposed filters do not start with the output channels
        return None
    scaled = cast(w * expand_dims(gain, range(1, w.rank)), w.dtype)
    return (convolution(x, scaled, bias * gain + shift if bias else shift, *geometry),)
