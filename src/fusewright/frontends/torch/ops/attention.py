"""The fused operators that PyTorch has no decomposition for."""

import math
from typing import Any

from fusewright.dtypes import BOOL
from fusewright.frontends.torch.ops.layers import dropout, layer_norm
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, cast, is_fn, known
from fusewright.graph import views as v
from fusewright.graph.primitives import View
from fusewright.index import at
from fusewright.operators.activations import gelu, relu
from fusewright.operators.attention import attended, causal, join_heads, scores_of, split_heads
from fusewright.operators.elementwise import where
from fusewright.operators.linear import matmul
from fusewright.operators.reductions import mean, reduce, softmax

PADDING_MASK = 1  # A mask of this `mask_type` is [batch, keys].


def _is_zero(mask: Value) -> bool:
    """While it is traced, transformers makes a mask even where nothing is masked."""
    while isinstance(mask.op, View) and mask.op.fill == 0:
        mask = mask.operands[0]
    return mask.stage is Stage.CONSTANT and not known(mask).any()


def _unrepeated(mask: Value) -> Value:
    """Some of PyTorch's kernels have it expanded to all heads and queries, and it would be converted at that size."""
    varying, (source, point) = v.varying_axes(mask), v.composed(mask)
    shape = [extent if axis in varying or axis == mask.rank - 1 else 1 for axis, extent in enumerate(mask.shape)]
    return mask if shape == list(mask.shape) or 0 in mask.shape else v.view(source, shape, lambda i: at(point, i))


@operator("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def attention(
    q: Value,
    k: Value,
    values: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value]:
    """Several heads of `q` may share one of `k` and `values`. A query whose keys are all masked gives zeros."""
    if dropout_p:
        dropout()
    attn_mask = _unrepeated(attn_mask) if attn_mask and not _is_zero(attn_mask) else None
    scores = causal(scores_of(q, k, scale)) if is_causal else scores_of(q, k, scale)
    y = attended(scores + attn_mask if attn_mask else scores, values)
    return (where(reduce(Fn.MAX, attn_mask, -1, keepdims=True) <= -math.inf, 0, y) if attn_mask else y,)


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(
    q: Value, k: Value, values: Value, bias: Value | None, _: bool, *rest: Any, scale: float | None = None
) -> tuple[Value]:
    return attention(q, k, values, *rest, attn_mask=bias, scale=scale)


@operator("_safe_softmax")
def safe_softmax(x: Value, dim: int, _: Any = None) -> Value:
    """Attention comes to this where PyTorch's fused kernels refuse the operands. A row all masked gives zeros."""
    if is_fn(x, Fn.ADD) and _is_zero(x.operands[1]):
        x = x.operands[0]
    return where(reduce(Fn.MAX, x, dim, keepdims=True) <= -math.inf, 0, softmax(x, dim))


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    return matmul(x, v.move_axis(weight, 0, 1)) + bias


@operator("_native_multi_head_attention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Value, Value | None]:
    def project(number: int, x: Value) -> Value:
        weight, bias = (v.section(packed, 0, number * width, width) for packed in (qkv_weight, qkv_bias))
        return split_heads(_linear(x, weight, bias), heads)

    q, k, values = (project(*item) for item in enumerate((query, key, value)))
    scores = scores_of(q, k)
    if mask:  # These operators take any mask for a boolean one.
        hidden = cast(mask, BOOL)
        scores = where(v.expand_dims(hidden, (1, 2)) if mask_type == PADDING_MASK else hidden, -math.inf, scores)
    y, weights = _linear(join_heads(attended(scores, values)), out_weight, out_bias), softmax(scores)
    return y, (mean(weights, 1) if average_weights else weights) if need_weights else None


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(x: Value, width: int, heads: int, *arguments: Any) -> Value:
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, expansion, contraction = (arguments[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(y: Value) -> Value:
        return multi_head_attention(y, y, y, width, heads, *projections, mask=mask, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed_forward(y: Value) -> Value:
        return _linear((gelu if use_gelu else relu)(_linear(y, *expansion)), *contraction)

    def normalized(y: Value, norm: Any) -> Value:
        return cast(layer_norm(y, (width,), norm[0], norm[1], eps)[0], y.dtype)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        x = x + block(normalized(x, norm)) if norm_first else normalized(x + block(x), norm)
    return x
