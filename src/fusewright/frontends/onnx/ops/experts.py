"""onnxruntime's mixtures of experts, with weights of floats or of integer codes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fusewright.dtypes import I32, U8, U32
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import choose, moot, only_at, operator, together
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast
from fusewright.graph import views as v
from fusewright.index import equal, volume
from fusewright.operators import activations
from fusewright.operators.elementwise import clip, where
from fusewright.operators.experts import mixture
from fusewright.operators.indexing import positions, take, take_along_axis
from fusewright.operators.linear import matmul
from fusewright.operators.quantization import unpacked
from fusewright.operators.reductions import reduce, softmax, widened
from fusewright.operators.sorting import top_k

SPARSE_MIXER_MARGIN = 0.02  # An expert gets no share if its score is further below the best than this fraction.

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": activations.relu,
    "relu2": lambda x: activations.relu(x) * x,
    "gelu": partial(activations.gelu, approximate=True),
    "geglu": partial(activations.gelu, approximate=True),
    "silu": activations.swish,
    "swiglu": activations.swish,
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class _Layer:
    """One linear layer of every expert. The weights are [experts, outputs, inputs], and codes if there are scales."""

    weights: Value
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    bits: int = 8

    def __call__(self, rows: Value, numbers: Value) -> Value:
        product = matmul(rows, v.move_axis(self._matrices(numbers, rows), 1, 2))
        return product + v.expand_dims(take(self.bias, numbers), 1) if self.bias else product

    def _matrices(self, numbers: Value, rows: Value) -> Value:
        """Older files declare the last two axes the other way round, for the same bytes."""
        (experts, *_), (blocks, _, depth) = self.weights.shape, rows.shape
        if not self.scales:
            return take(v.reshape(self.weights, (experts, -1, depth)), numbers)
        if self.bits not in (2, 4, 8):
            raise UnsupportedError(f"codes of {self.bits} bits are not implemented; use 2, 4 or 8")
        stored = take(v.reshape(self.weights, (experts, -1, depth * self.bits // 8)), numbers)
        # Processors shift each lane by its own amount only if the lanes are wide.
        codes = cast(unpacked(cast(stored, U32) if stored.dtype == U8 else stored, self.bits), I32)
        shape = (blocks, codes.shape[1], volume(self.scales.shape[2:]), 1)
        zeros = self.zeros and unpacked(take(self.zeros, numbers), self.bits)
        zeros = zeros and v.reshape(v.section(zeros, zeros.rank - 1, 0, self.scales.shape[-1]), shape)
        levels = cast(v.reshape(codes, (*shape[:3], depth // shape[2])), rows.dtype) - (zeros or 1 << self.bits - 1)
        return v.reshape(cast(levels * v.reshape(take(self.scales, numbers), shape), rows.dtype), codes.shape)


def _sparse_mixer(scores: Value, chosen: Value) -> Value:
    """Each of two experts has its share of a softmax over those that score nearly as well, less any chosen before."""
    if not equal(chosen.shape[1], 2):
        raise ModelError(f"the sparse mixer chooses 2 experts, not {chosen.shape[1]}")
    best, everyone = v.expand_dims(take_along_axis(scores, chosen), 2), v.expand_dims(scores, 1)
    far = (best - everyone) / apply(Fn.MAX, apply(Fn.ABS, everyone), best) > SPARSE_MIXER_MARGIN
    taken = apply(Fn.EQ, positions(far, 2), v.expand_dims(v.section(chosen, 1, 0, 1), 2)) & (positions(far, 1) > 0)
    return 1 / reduce(Fn.ADD, where(far | taken, 0, apply(Fn.EXP, everyone - best)), 2)


def _routed(
    x: Value,
    logits: Value,
    given_shares: Value | None,
    first: _Layer,
    second: _Layer,
    third: _Layer | None,
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: bool = False,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: bool = False,
) -> Value:
    """A gated activation takes its second operand from the third layer, or from half of the first one's results."""
    activation = choose("activation", activation_type, _ACTIVATIONS)

    def experts(rows: Value, numbers: Value) -> Value:
        gate, linear = first(rows, numbers), third and third(rows, numbers)
        if not linear and activation_type in ("swiglu", "geglu"):
            half, halves = gate.shape[2] // 2, swiglu_fusion == 2
            gate, linear = (
                v.section(gate, 2, n * half, half) if halves else v.section(gate, 2, n, half, 2) for n in (0, 1)
            )
        if not linear:
            return second(activation(gate), numbers)
        if activation_type != "swiglu":
            return second(activation(gate) * linear, numbers)
        before, after = (None, swiglu_limit) if swiglu_limit_after_activation else (swiglu_limit, None)
        opened = clip(activations.swish(clip(gate, None, before), activation_alpha), None, after)
        return second(opened * (clip(linear, -swiglu_limit, swiglu_limit) + activation_beta), numbers)

    scores = widened(logits)
    _, chosen = top_k(scores, k)
    if use_sparse_mixer:
        shares = _sparse_mixer(scores, chosen)
    else:
        shares = take_along_axis(widened(given_shares) if given_shares else softmax(scores), chosen)
    if normalize_routing_weights:
        shares = shares / reduce(Fn.ADD, shares, 1, keepdims=True)
    tokens = v.reshape(x, (volume(x.shape[:-1]), x.shape[-1]))
    return v.reshape(mixture(tokens, chosen, shares, scores.shape[1], experts), x.shape)


@operator("com.microsoft.MoE")
def mixture_of_experts(
    x: Value,
    logits: Value,
    w1: Value,
    bias1: Value | None,
    w2: Value,
    bias2: Value | None = None,
    w3: Value | None = None,
    bias3: Value | None = None,
    **attributes: Annotated[Any, _routed],
) -> Value:
    third = _Layer(w3, bias3) if w3 else None
    return _routed(x, logits, None, _Layer(w1, bias1), _Layer(w2, bias2), third, **attributes)


@operator("com.microsoft.QMoE")
@moot(accuracy_level="it allows the activations to be rounded", block_size="the shapes of the scales say the same")
@only_at(quant_type="int")
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    w1: Value,
    scales1: Value,
    bias1: Value | None,
    w2: Value,
    scales2: Value,
    bias2: Value | None = None,
    w3: Value | None = None,
    scales3: Value | None = None,
    bias3: Value | None = None,
    zeros1: Value | None = None,
    zeros2: Value | None = None,
    zeros3: Value | None = None,
    shares: Value | None = None,
    *float_scales: Value | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    weights_prepacked: int = -1,
    **attributes: Annotated[Any, _routed],
) -> Value:
    if any(float_scales) or weights_prepacked > 0:
        raise UnsupportedError("weights of 4-bit or 8-bit floats, and those packed for CUDA, are not implemented")
    together(fc3_experts_weights=w3, fc3_scales=scales3)
    first = _Layer(w1, bias1, scales1, zeros1, fc1_expert_weight_bits or expert_weight_bits)
    second = _Layer(w2, bias2, scales2, zeros2, fc2_expert_weight_bits or expert_weight_bits)
    third = _Layer(w3, bias3, scales3, zeros3, fc3_expert_weight_bits or expert_weight_bits) if w3 else None
    return _routed(x, logits, shares, first, second, third, **attributes)
