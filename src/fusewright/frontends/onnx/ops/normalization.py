"""Softmax and the norms."""

from typing import Annotated, Any

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Ints, moot, operator
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.frontends.onnx.tensors import element_type, stash_of
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast
from fusewright.graph.views import normalize_axis, reshape
from fusewright.index import equal, volume
from fusewright.operators import reductions
from fusewright.operators.elementwise import power, where
from fusewright.operators.indexing import arg_reduce, positions, repeat
from fusewright.operators.pooling import normalize_locally
from fusewright.operators.reductions import (
    affine,
    gain_and_shift,
    inverse_rms,
    mean,
    reduce,
    softmax,
    standardize,
    widened,
)


def _from(axis: int, x: Value) -> range:
    return range(normalize_axis(axis, x.rank), x.rank)


@operator("Softmax", "LogSoftmax")
def softmax_from_axis(x: Value, *, axis: int = 1, node: OnnxNode) -> Value:
    return softmax(x, _from(axis, x), log=node.op == "LogSoftmax")


@operator("Softmax", "LogSoftmax", since=13)
def softmax_along_axis(x: Value, *, axis: int = -1, node: OnnxNode) -> Value:
    return softmax(x, axis, log=node.op == "LogSoftmax")


@operator("Hardmax")
def hardmax_from_axis(x: Value, *, axis: int = 1) -> Value:
    axis = normalize_axis(axis, x.rank)
    return reshape(hardmax(reshape(x, (*x.shape[:axis], volume(x.shape[axis:])))), x.shape)


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = normalize_axis(axis, x.rank)
    if equal(x.shape[axis], 0):
        return x
    return cast(apply(Fn.EQ, positions(x, axis), arg_reduce(Fn.MAX, x, axis, keepdims=True)), x.dtype)


def per_channel(parameter: Value, x: Value) -> Value:
    """Return a vector, shaped to broadcast along axis 1 of x."""
    if x.rank > 1 and not equal(parameter.shape[0], x.shape[1]):
        raise ModelError(f"{parameter} must hold one number for each channel of {x}")
    return reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


@operator("BatchNormalization")
@moot(spatial="the shapes of the statistics say the same", is_test="the number of outputs says the same")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    node: OnnxNode,
) -> tuple[Value, ...]:
    running: list[Value] = []
    if training_mode:
        axes = [0, *range(2, x.rank)]
        measured = mean(widened(x), axes), reductions.variance(x, axes, 0, keepdims=False)
        running = [
            cast(old * momentum + new * (1 - momentum), old.dtype) for old, new in zip((centre, variance), measured)
        ]
        centre, variance = measured
    elif any(node.outputs[1:]):
        raise UnsupportedError("statistics for training are implemented from opset 14; export the model for inference")
    gain, shift = gain_and_shift(scale, bias, centre, variance, epsilon)
    return cast(x * per_channel(gain, x) + per_channel(shift, x), x.dtype), *running


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    normal = standardize(x, range(2, x.rank), epsilon)[0]
    return cast(normal * per_channel(scale, x) + per_channel(bias, x), x.dtype)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = cast(x, stash_of(x, stash_type))
    grouped = reshape(wide, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    normal = reshape(standardize(grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    return cast(normal * per_channel(scale, normal) + per_channel(bias, normal), x.dtype)


@operator("GroupNormalization")
def group_normalization_by_groups(
    x: Value, scale: Value, bias: Value, **attributes: Annotated[Any, group_normalization]
) -> Value:
    """Before opset 21, a scale and a bias serve a whole group."""
    scale, bias = (repeat(own, 0, x.shape[1] // attributes["num_groups"]) for own in (scale, bias))
    return group_normalization(x, scale, bias, **attributes)


@operator("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value, Value]:
    normal, centre, inverse_deviation = standardize(cast(x, stash_of(x, stash_type)), _from(axis, x), epsilon)
    result, stash = affine(normal, scale, bias), element_type(stash_type)
    return cast(result, x.dtype), cast(centre, stash), cast(inverse_deviation, stash)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    inverse = inverse_rms(wide := cast(x, stash_of(x, stash_type)), _from(axis, x), epsilon)
    return cast(wide * inverse * scale, scale.dtype), cast(inverse, element_type(stash_type))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """ONNX's function body in older opsets takes a difference of squares, which a large mean cancels away."""
    over = axes or range(x.rank)
    centred = widened(x) - mean(widened(x), over, keepdims=True)
    return cast(centred / (apply(Fn.SQRT, mean(centred * centred, over, keepdims=True)) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = power(reduce(Fn.ADD, power(apply(Fn.ABS, widened(x)), p), axis, keepdims=True), 1 / p)
    return cast(where(apply(Fn.EQ, norm, 0), 0, x / norm), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return normalize_locally(x, 1, size, alpha / size, beta, bias)
