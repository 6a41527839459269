"""The attention of onnxruntime's decoders, which rotates the new tokens, adds them to a cache and attends over that."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from fusewright.dtypes import BOOL, F32, I8, I32, I64, U8
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.ops.rotary import rotated
from fusewright.frontends.onnx.ops.shapes import split_by
from fusewright.frontends.onnx.registry import Size, choose, operator, together
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast, constant, iota
from fusewright.graph import views as v
from fusewright.index import Index, at_most, axes_of, equal, expect_equal, maximum, minimum, volume
from fusewright.operators.attention import join_heads, product_by_heads, scores_of, split_heads
from fusewright.operators.caches import Extension, declared_as
from fusewright.operators.elementwise import clip, full, where
from fusewright.operators.indexing import positions, select, take, take_along_axis
from fusewright.operators.quantization import unpacked
from fusewright.operators.reductions import reduce, softmax, unit_rms, widened
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import scatter_along_axis


def _heads(q: Value, k: Value | None, values: Value | None, heads: int, kv_heads: int) -> list[Value]:
    """Without keys and values, the queries hold them too."""
    together(key=k, value=values)
    if not (k and values):
        width = q.shape[2] // (heads + 2 * kv_heads)
        q, k, values = split_by(q, 2, [heads * width, kv_heads * width, kv_heads * width])
    return [split_heads(q, heads), split_heads(k, kv_heads), split_heads(values, kv_heads)]


def _per_sequence(numbers: Value) -> Value:
    return v.reshape(cast(numbers, I64), (volume(numbers.shape), 1, 1, 1))


@dataclass(frozen=True)
class _Step:
    """The tokens of one run take the places from `first` up to `end` in each sequence. Any after them are padding."""

    first: Value
    end: Value

    def appended(self, past: Value, new: Value, total: Index) -> Value:
        """The cache grows to `total` places, unless it has that many already."""
        if new.shape[2] == 0:
            return past
        shape = v.replaced(new.shape, 2, maximum(total, past.shape[2]))
        if past.shape[2] == 0:  # It may then have any width, as a stream that has yet to learn that gives it.
            old = full(shape, 0, past.dtype)
        elif past.rank == 4 and all(map(expect_equal, v.replaced(past.shape, 2, shape[2]), shape)):
            old = v.pad(past, [(0, 0), (0, 0), (0, shape[2] - past.shape[2]), (0, 0)])
        else:
            raise ModelError(f"the cache {past} cannot take the new rows {new}")
        offset = positions(old, 2) - self.first
        fresh = v.gather(new, shape, lambda p: (p[0], p[1], clip(offset, 0, new.shape[2] - 1), p[3]))
        cache = where(offset < 0, old, where(offset < new.shape[2], fresh, 0))
        return declared_as(cache, Extension(past, 2, new, self.first))

    def slid(self, past: Value, new: Value, window: int) -> tuple[Value, Value, Value]:
        """Return all that this step can see of a cache that holds only the latest tokens, the place of the first of
        those, and the next cache. A full cache drops as many tokens at once as leaves a window of them."""
        room, stride = past.shape[2], past.shape[2] - window + 1
        if window < 1 or not at_most(window, room):
            raise ModelError(f"a sliding cache {past} must have room for a positive local_window_size, not {window}")
        before, after = (
            apply(Fn.DIV, apply(Fn.MAX, n - room, 0) + (stride - 1), stride) * stride for n in (self.first, self.end)
        )
        seen = _Step(self.first - before, self.end - before).appended(past, new, room + new.shape[2])
        rows = apply(Fn.MIN, positions(past, 2) + (after - before), seen.shape[2] - 1)
        return seen, before, take_along_axis(seen, broadcast_to(rows, past.shape), 2)


@dataclass(frozen=True)
class _Coding:
    """How a cache holds its numbers: as they are, or as multiples of a scale in 8 or 4 bits."""

    scale: Value | None
    bits: int

    @staticmethod
    def of(kind: str, scale: Value | None, bits: int, new: Value, past: Value | None) -> "_Coding":
        per_channel = choose("quantization", kind, {"NONE": None, "PER_TENSOR": False, "PER_CHANNEL": True})
        if (per_channel is None) != (scale is None):
            raise ModelError(f"a cache has a scale if and only if it is quantized, but its quantization is {kind}")
        if scale and bits not in (0, 4, 8):
            raise UnsupportedError(f"a cache of {bits} bits is not implemented; use 4 or 8")
        shape = (1, new.shape[1], 1, new.shape[3]) if per_channel else ()
        return _Coding(scale and v.reshape(scale, shape), bits or (4 if past and past.dtype == U8 else 8))

    def encoded(self, x: Value) -> Value:
        if not self.scale:
            return x
        half = 1 << self.bits - 1
        codes = cast(clip(apply(Fn.RINT, widened(x) / self.scale), -half, half - 1), I8)
        if self.bits == 8:
            return codes
        low, high = (cast(v.section(codes, 3, side, x.shape[3] // 2, 2) + half, U8) for side in range(2))
        return low | apply(Fn.SHL, high, 4)

    def decoded(self, cache: Value, like: Value) -> Value:
        if not self.scale:
            return cache
        codes = cast(cache, F32) if self.bits == 8 else cast(unpacked(cache, 4), F32) - 8
        return cast(codes * self.scale, like.dtype)


def _softmax_with_sink(scores: Value, sink: Value) -> Value:
    """Take a softmax over the scores and one more for each head, whose weight goes to no value."""
    sink = v.reshape(cast(sink, scores.dtype), (volume(sink.shape), 1, 1))
    greatest = apply(Fn.MAX, reduce(Fn.MAX, scores, 3, keepdims=True), sink)
    weights = apply(Fn.EXP, scores - greatest)
    return weights * (1 / (reduce(Fn.ADD, weights, 3, keepdims=True) + apply(Fn.EXP, sink - greatest)))


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    values: Value | None,
    past_k: Value | None,
    past_values: Value | None,
    last: Value,
    total: Size,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    sliding_window_cache: bool = False,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Value, ...]:
    """`last` holds the place of each sequence's last token, and `counts` how many of its new tokens are no padding.
    A layer that is given no new keys attends over the cache of another."""
    together(past_key=past_k, past_value=past_values)
    together(q_norm_weight=q_gain, k_norm_weight=k_gain)
    q, k, values = _heads(q, k, values, num_heads, kv_num_heads)
    batch, _, new, _ = q.shape
    end = _per_sequence(last) + 1
    step = _Step(end - _per_sequence(counts) if counts else apply(Fn.MAX, end - new, 0), end)
    places = step.first + positions(q, 2)
    if q_gain and k_gain:
        q = cast(unit_rms(q, 3, q_norm_epsilon or qk_norm_epsilon) * q_gain, q.dtype)
        k = cast(unit_rms(k, 3, k_norm_epsilon or qk_norm_epsilon) * k_gain, k.dtype)
    if do_rotary:
        if not (cosines and sines):
            raise ModelError("do_rotary needs the inputs 'cos_cache' and 'sin_cache'")
        rows = v.reshape(apply(Fn.MIN, places, end - 1) if counts else places, (batch, new))
        rows = _given_places(position_ids, q, None if counts else total) if position_ids else rows
        q, k = (
            x if x.shape[2] == 0 else rotated(x, take(cosines, rows), take(sines, rows), rotary_interleaved)
            for x in (q, k)
        )

    seen, presents, oldest = list[Value](), list[Value](), constant(0, I64)
    for x, past, kind, own_scale in (k, past_k, k_quant_type, k_scale), (values, past_values, v_quant_type, v_scale):
        coding = _Coding.of(kind, own_scale, kv_cache_bit_width, x, past)
        held = present = coding.encoded(x)
        if past and sliding_window_cache:
            held, oldest, present = step.slid(past, held, local_window_size)
        elif past:
            held = present = step.appended(past, held, total)
        seen.append(coding.decoded(held, x))
        presents.append(present)

    scores = scores_of(q, seen[0], scale or None)
    scores = apply(Fn.TANH, scores / softcap) * softcap if softcap else scores
    keys = positions(scores, 3) + oldest if sliding_window_cache else positions(scores, 3)
    if score_bias:
        scores = scores + _at_keys(score_bias, keys, sliding_window_cache)
    age = apply(Fn.MIN, places, end - 1) - keys  # Padding sees what the last token does, and so stays finite.
    visible = age >= 0 if causal else keys < end
    masked = where(visible & (age < local_window_size) if local_window_size > 0 else visible, scores, -math.inf)
    sink = sink or (constant(0, F32) if smooth_softmax == 1 else None)
    weights = _softmax_with_sink(masked, sink) if sink else softmax(masked)
    y = join_heads(product_by_heads(cast(weights, q.dtype), seen[1]))
    shown = choose("qk_output", qk_output, {0: [], 1: [where(visible, scores, 0)], 2: [weights]})
    return y, *presents, *(cast(_at_keys_up_to(x, total), q.dtype) for x in shown)


def _at_keys_up_to(scores: Value, count: Index) -> Value:
    return v.pad(scores, [(0, 0), (0, 0), (0, 0), (0, count - scores.shape[3])])


def _given_places(position_ids: Value, q: Value, total: Index | None) -> Value:
    """The first prompt counts on from the first of them."""
    batch, _, new, _ = q.shape
    counted = select(v.flattened(position_ids), 0, 0) + v.reshape(positions(q, 2), (1, new))
    if not equal(volume(position_ids.shape), batch * new):
        return counted
    given = v.reshape(position_ids, (batch, new))
    return given if total is None else where(iota((), total - new) > 0, given, counted)


def _at_keys(bias: Value, keys: Value, slides: bool) -> Value:
    """A bias has a column for each place in the sequences, which a cache may have more or fewer of."""
    if not slides:
        return _at_keys_up_to(bias, keys.shape[3])
    shape = (keys.shape[0], *bias.shape[1:3], keys.shape[3])
    columns = apply(Fn.MIN, keys, bias.shape[3] - 1)
    return v.gather(bias, shape, lambda p: (minimum(p[0], bias.shape[0] - 1), p[1], p[2], columns))


@operator("com.microsoft.SparseAttention")
def sparse_attention(
    q: Value,
    k: Value | None,
    values: Value | None,
    past_k: Value,
    past_values: Value,
    row_starts: Value,
    columns: Value,
    total: Size,
    lengths: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *,
    num_heads: int,
    sparse_block_size: int,
    **attributes: Annotated[Any, group_query_attention],
) -> tuple[Value, ...]:
    """A block of queries sees only some blocks of keys. The heads take turns at several such layouts."""
    layouts, (batch, new) = _dense_layouts(row_starts, columns), q.shape[:2]
    shape = (batch, num_heads, new, total)
    places = apply(Fn.MAX, _per_sequence(lengths) - new, 0) + iota((1, 1, new, 1), axes_of((1, 1, new, 1))[2])
    rows = apply(Fn.DIV, apply(Fn.MIN, places, _per_sequence(lengths) - 1), sparse_block_size)
    visible = v.gather(layouts, shape, lambda p: (p[1] % layouts.shape[0], rows, p[3] // sparse_block_size))
    bias = where(visible, 0.0, -math.inf)
    operands = q, k, values, past_k, past_values, lengths - 1, total, cosines, sines, None, bias
    return group_query_attention(*operands, num_heads=num_heads, **attributes)


def _dense_layouts(row_starts: Value, columns: Value) -> Value:
    """Square masks from their compressed sparse rows. The columns after a layout's last row are padding."""
    (count, listed), blocks = columns.shape, row_starts.shape[1] - 1
    ends = v.section(row_starts, 1, 1, blocks)
    ended = scatter_along_axis(full((count, listed + 1), 0, I32), ends, full(ends.shape, 1, I32), 1, Fn.ADD)
    rows = v.section(cumulative(Fn.ADD, ended, 1), 1, 0, listed)
    places = where(rows < blocks, rows * blocks + columns, blocks * blocks)
    flat = scatter_along_axis(
        full((count, blocks * blocks + 1), False, BOOL), places, full(places.shape, True, BOOL), 1
    )
    return v.reshape(v.section(flat, 1, 0, blocks * blocks), (count, blocks, blocks))
