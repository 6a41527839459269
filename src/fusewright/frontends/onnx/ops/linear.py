"""Matrix products and convolutions."""

from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.pooling import window_of
from fusewright.frontends.onnx.registry import Ints, operator
from fusewright.graph import Value, broadcast_to, cast
from fusewright.graph.views import move_axis
from fusewright.index import equal
from fusewright.operators.linear import channels_first, channels_last, convolve, matmul


@operator("MatMul")
def matrix_product(a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    broadcast: bool = True,
) -> Value:
    y = matmul(move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, -1, -2) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c and beta:
        y += broadcast_to(c if beta == 1 else c * beta, y.shape)
    return cast(y, a.dtype)


def with_bias(y: Value, bias: Value | None) -> Value:
    """A channels-last result, finished and in ONNX's layout."""
    if bias and not (bias.rank == 1 and equal(bias.shape[0], y.shape[-1])):
        raise ModelError(f"its bias {bias} must hold one number for each of {y.shape[-1]} output channels")
    return channels_first(y + bias if bias else y)


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Value:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ModelError(f"its kernel_shape {list(kernel_shape)} disagrees with its weights {w}")
    window = window_of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    y = convolve(
        channels_last(x),
        channels_last(w),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        groups=group,
    )
    return with_bias(y, bias)
