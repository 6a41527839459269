"""The operators of recurrent decoders, such as gated delta networks, as onnxruntime-genai's builder writes them."""

from collections.abc import Sequence

from fusewright.errors import ModelError
from fusewright.frontends.onnx.registry import choose, moot, only_at, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, loops
from fusewright.graph import views as v
from fusewright.index import Index, at_most, specialise
from fusewright.operators import activations, linear
from fusewright.operators.elementwise import full
from fusewright.operators.indexing import repeat
from fusewright.operators.reductions import reduce, unit_rms, widened

_GATES = {"none": lambda x: x, "silu": activations.swish, "swish": activations.swish, "sigmoid": activations.sigmoid}
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@operator("com.microsoft.LinearAttention")
@moot(chunk_size="it only tunes an algorithm that takes several steps at once")
@only_at(state_window=0)
def linear_attention(
    q: Value,
    k: Value,
    values: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value]:
    """Each head's state is a matrix of keys by values. It decays, takes in a token, and answers that token's query."""
    if choose("update_rule", update_rule, _RULES) != (decay is not None, beta is not None):
        raise ModelError(f"the inputs 'decay' and 'beta' do not fit the update_rule {update_rule!r}")
    (batch, time, _), depth, heads = q.shape, q.shape[2] // q_num_heads, max(q_num_heads, kv_num_heads)

    def by_time(x: Value, count: Index, wanted: Index) -> Value:
        """Return [time, batch, heads, width], with each head repeated for all that share it."""
        split = v.reshape(widened(x), (batch, time, count, x.shape[2] // count))
        return v.move_axis(repeat(split, 2, wanted // count), 1, 0)

    queries = by_time(q, q_num_heads, heads) * (scale or specialise(depth) ** -0.5)
    keys, news = by_time(k, k.shape[2] // depth, kv_num_heads), by_time(values, kv_num_heads, kv_num_heads)
    kept = decay and apply(Fn.EXP, by_time(decay, kv_num_heads, kv_num_heads))
    rates = beta and by_time(beta, beta.shape[2], kv_num_heads)

    def step(now: Index, states: Sequence[Value]) -> list[Value]:
        state = states[0] * v.expand_dims(loops.row(kept, now), 3) if kept else states[0]
        key, new = v.expand_dims(loops.row(keys, now), 3), loops.row(news, now)
        if rates:
            new = (new - reduce(Fn.ADD, state * key, 2)) * loops.row(rates, now)
        state += key * v.expand_dims(new, 2)
        query = v.reshape(loops.row(queries, now), (batch, kv_num_heads, heads // kv_num_heads, depth, 1))
        return [state, reduce(Fn.ADD, v.expand_dims(state, 2) * query, 3)]

    first = widened(past) if past else full((batch, kv_num_heads, depth, news.shape[3]), 0, news.dtype)
    if not at_most(1, time):
        raise ModelError(f"its queries {q} hold no token")
    last, y = loops.repeat(time, [first], step)
    y = v.reshape(v.move_axis(y, 0, 1), (batch, time, heads * news.shape[3]))
    return cast(y, q.dtype), cast(last, (past or q).dtype)


@operator("com.microsoft.CausalConvWithState")
@only_at(
    ndim=1, state_window=0, state_length=0, state_channels_last=-1, state_update_capacity=0, input_channels=0,
    input_channel_offset=0,
)  # fmt: skip
def causal_conv_with_state(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: bool = False,
    dilation: int = 1,
) -> tuple[Value, Value]:
    """This is a depthwise convolution over the state and then the input. The next state is the end of the two."""

    def by_time(signal: Value) -> Value:
        return v.reshape(signal, (*signal.shape[:2], w.shape[0])) if channels_last else linear.channels_last(signal)

    def restored(signal: Value) -> Value:
        return v.reshape(signal, signal.shape[:2] + x.shape[2:]) if channels_last else linear.channels_first(signal)

    new, reach = by_time(x), (w.shape[2] - 1) * dilation
    whole = v.concat([by_time(past), new], 1) if past else v.pad(new, [(0, 0), (reach, 0), (0, 0)])
    taps, groups = linear.channels_last(w), specialise(w.shape[0])
    y = linear.convolve(whole, taps, stride=[1], padding=[(0, 0)], dilation=[dilation], groups=groups)
    y = choose("activation", activation, _GATES)(y + bias if bias else y)
    return restored(y), restored(v.section(whole, 1, new.shape[1], reach))


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(a: Value, shift: Value, scale: Value, b: Value | None = None) -> tuple[Value, ...]:
    decay = cast(activations.softplus(widened(a) + shift) * scale, a.dtype)
    return (decay, activations.sigmoid(b)) if b else (decay,)


@operator("com.microsoft.GatedRMSNorm")
def gated_rms_norm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    heads = v.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.shape[0], scale.shape[0]))
    normal = v.reshape(unit_rms(heads, -1, epsilon) * scale, x.shape)
    return cast(normal * choose("activation", activation, _GATES)(widened(gate)), x.dtype)


@operator("com.microsoft.GatedAdd")
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    return x + y * (activations.sigmoid(linear.matmul(gate, gate_weight)) if gate_weight else gate)
