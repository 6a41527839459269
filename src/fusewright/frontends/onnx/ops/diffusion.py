"""The operators that onnxruntime's optimiser for Stable Diffusion writes. Their images are channels-last."""

from typing import Annotated, Any

from fusewright.frontends.onnx.ops.linear import conv
from fusewright.frontends.onnx.ops.normalization import group_normalization
from fusewright.frontends.onnx.registry import choose, operator
from fusewright.graph import Value, cast
from fusewright.graph import views as v
from fusewright.operators import activations, linear


@operator("com.microsoft.NhwcConv")
def channels_last_conv(x: Value, w: Value, bias: Value | None = None, **attributes: Annotated[Any, conv]) -> Value:
    return linear.channels_last(conv(linear.channels_first(x), linear.channels_first(w), bias, **attributes))


@operator("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """Return the result, and the sum that was normalised."""
    arrange = linear.channels_first if channels_last else lambda image: image
    total = arrange(x)
    if skip:
        total += v.expand_dims(skip, (2, 3)) if skip.rank == 2 else arrange(skip)
    if bias:
        total += v.expand_dims(bias, (1, 2))
    normal = group_normalization(total, scale, shift, num_groups=groups, epsilon=epsilon)
    y = cast(activations.swish(normal) if choose("activation", activation, {0: False, 1: True}) else normal, x.dtype)
    return (linear.channels_last(y), linear.channels_last(total)) if channels_last else (y, total)


@operator("com.microsoft.BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    left, right = v.split(x + bias, -1, [x.shape[-1] // 2] * 2)
    return left * activations.gelu(right)
