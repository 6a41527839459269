"""onnxruntime's multi-head attention in its several forms, and FlexAttention. ONNX's own Attention is expanded from
its function body."""

from typing import Annotated, Any

from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.rotary import rotated_from
from fusewright.frontends.onnx.ops.shapes import split_by
from fusewright.frontends.onnx.registry import Ints, Size, moot, operator, together
from fusewright.frontends.onnx.structure import OnnxGraph
from fusewright.frontends.onnx.tensors import element_type
from fusewright.frontends.onnx.tracing import NameScope
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast
from fusewright.graph import views as v
from fusewright.index import Index, at_most, equal, maximum
from fusewright.operators.attention import attended, causal, join_heads, product_by_heads, scores_of, split_heads
from fusewright.operators.elementwise import where
from fusewright.operators.indexing import positions, select
from fusewright.operators.linear import matmul
from fusewright.operators.reductions import softmax


def _separate(q: Value, k: Value | None, values: Value | None) -> list[Value]:
    """Queries, keys and values, of which the first or the second may hold those after it as [.., heads, n, width]."""
    if k and values:
        return [q, k, values]
    packed, count = (k, 2) if k else (q, 3)
    if values or packed.rank != 5 or not equal(packed.shape[3], count):
        raise ModelError(f"without a key or a value, {packed} must hold {count} vectors for each head")
    batch, time, heads, _, width = packed.shape
    return [q] * (3 - count) + [v.reshape(select(packed, 3, n), (batch, time, heads * width)) for n in range(count)]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_values: Value | None = None,
    filled: Size | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, Value, Value, Value]:
    """Return the result, both caches and the scores. A cache of which only `filled` places count keeps its size."""
    together(past_key=past_k, past_value=past_values)
    q, k, values = _separate(q, k, values)
    if bias:  # Keys and values that come in heads are from a cache, and have had their bias.
        parts = split_by(bias, 0, [q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]])
        q, k, values = (x + part if x.rank == 3 else x for x, part in zip((q, k, values), parts))
    q, k, values = (x if x.rank == 4 else split_heads(x, num_heads) for x in (q, k, values))
    past: Index = 0
    presents, new = (k, values), k.shape[2]
    if past_k and past_values:
        past = past_k.shape[2] if filled is None else filled
        room = past + new if filled is None else past_k.shape[2]
        if not (at_most(0, past) and at_most(past + new, room)):
            raise ModelError(f"its cache {past_k} has no room for {new} tokens after {past}")
        presents = _inserted(past_k, k, past, room), _inserted(past_values, values, past, room)
        k, values = (v.section(_along_beams(x, beams, past) if beams else x, 2, 0, past + new) for x in presents)
    scores = scores_of(q, k, scale or None)
    if mask:
        scores = where(_visible(mask, scores, past), scores, scores + mask_filter_value)
    if unidirectional:  # A lone query sees every key, however many are new.
        scores = causal(scores, past if new == q.shape[2] else past + maximum(2 - q.shape[2], 0) * new)
    scores = scores + score_bias if score_bias else scores
    return join_heads(attended(scores, values)), *presents, cast(scores, q.dtype)


def _inserted(cache: Value, new: Value, past: Index, room: Index) -> Value:
    end = past + new.shape[2]
    return v.concat([v.section(cache, 2, 0, past), new, *[v.section(cache, 2, end, room - end)] * (room != end)], 2)


def _along_beams(cache: Value, beams: Value, past: Index) -> Value:
    """`beams` is [batch, beam, time]: which beam of the same batch holds each earlier token of this one."""
    rows, time, width = positions(cache, 0), positions(cache, 2), beams.shape[1]
    chosen = v.reshape(beams, (cache.shape[0], 1, cache.shape[2], 1))
    source = where(time < past, rows - apply(Fn.REM, rows, width) + chosen, rows)
    return v.gather(cache, cache.shape, lambda p: (source, *p[1:]))


def _visible(mask: Value, scores: Value, past: Index) -> Value:
    """A vector holds where each sequence ends, and then where each starts or offsets that say no more."""
    batch, _, queries, keys = scores.shape
    if mask.rank == 4:  # The mask has a row and a column for every place that there could be.
        return v.section(v.section(mask, 2, past, queries), 3, 0, keys) > 0
    spread = v.expand_dims(mask, range(1, 5 - mask.rank))
    if mask.rank > 1:
        return spread > 0
    before_end = positions(scores, 3) < v.section(spread, 0, 0, batch)
    if equal(mask.shape[0], batch) or equal(mask.shape[0], 3 * batch + 2):
        return before_end
    if not equal(mask.shape[0], 2 * batch):
        raise ModelError(f"a mask vector for {batch} sequences holds one or two numbers for each, unlike {mask}")
    return before_end & (positions(scores, 3) >= v.section(spread, 0, batch, batch))


@operator("com.microsoft.DecoderMaskedMultiHeadAttention")
@moot(output_qk="it only says whether anything reads the fourth output")
def decoder_masked_multi_head_attention(
    q: Value,
    k: Value | None = None,
    values: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_values: Value | None = None,
    filled: Size | None = None,
    beam_width: Size = 1,
    beams: Value | None = None,
    bias: Value | None = None,
    *,
    past_present_share_buffer: bool = False,
    **attributes: Annotated[Any, multi_head_attention],
) -> tuple[Value, ...]:
    if not (k or values):
        q, k, values = split_by(q, 2, [q.shape[2] // 3] * 3)
    filled, beams = filled if past_present_share_buffer else None, None if equal(beam_width, 1) else beams
    return multi_head_attention(q, k, values, bias, mask, score_bias, past_k, past_values, filled, beams, **attributes)


def attention_over(
    projected: Value,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    filled: Index | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: bool = False,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: bool = False,
    **attributes: Annotated[Any, multi_head_attention],
) -> tuple[Value, Value | None]:
    """Attention over queries, keys and values that lie side by side, with both caches in one tensor."""
    if past_present_share_buffer and past and filled is None:
        raise ModelError("past_present_share_buffer needs the input 'past_sequence_length'")
    filled = filled if past_present_share_buffer else None
    parts = split_by(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    q, k, values = (split_heads(x, num_heads) for x in parts)
    if do_rotary:
        first = 0 if not past else past.shape[3] if filled is None else filled
        q, k = (rotated_from(x, first, rotary_embedding_dim or x.shape[3]) for x in (q, k))
    past_k, past_values = (select(past, 0, side) if past else None for side in range(2))
    y, k, values, _ = multi_head_attention(
        join_heads(q), k, values, None, mask, score_bias, past_k, past_values, filled, beams,
        num_heads=num_heads, **attributes,
    )  # fmt: skip
    return y, v.stack([k, values], 0) if k.shape == values.shape else None


def projected_by(x: Value, w: Value, bias: Value | None) -> Value:
    return matmul(x, w) + bias if bias else matmul(x, w)


@operator("com.microsoft.Attention", "com.microsoft.DecoderMaskedSelfAttention")
def attention(
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    filled: Size | None = None,
    beam_width: Size = 1,
    beams: Value | None = None,
    **attributes: Annotated[Any, attention_over],
) -> tuple[Value, Value | None]:
    beams = None if equal(beam_width, 1) else beams
    return attention_over(projected_by(x, w, bias), mask, past, score_bias, filled, beams, **attributes)


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Value,
    k: Value,
    values: Value,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: OnnxGraph | None = None,
    prob_mod: OnnxGraph | None = None,
    scope: NameScope,
) -> Value:
    def modified(x: Value, how: OnnxGraph | None) -> Any:
        return scope.call(how, [x])[0] if how else x

    scores = scores_of(q, k, scale)
    scores = cast(scores, element_type(softmax_precision)) if softmax_precision else scores
    return cast(product_by_heads(modified(softmax(modified(scores, score_mod)), prob_mod), values), q.dtype)
