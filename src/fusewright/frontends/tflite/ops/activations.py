"""The activations that other operators have fused into them."""

from collections.abc import Callable
from functools import partial

from fusewright.errors import ModelError
from fusewright.frontends.tflite.quantization import stored
from fusewright.frontends.tflite.structure import TfliteTensor
from fusewright.frontends.tflite.tables import names_of
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.operators.elementwise import clip, sign_bit

_RANGES = {"NONE": (None, None), "RELU": (0, None), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6)}
_OTHERS: dict[str, Callable[[Value], Value]] = {
    "TANH": partial(apply, Fn.TANH),
    "SIGN_BIT": lambda x: cast(sign_bit(x), x.dtype),
}


def _name(activation: int) -> str:
    if activation not in names_of("ActivationFunctionType"):
        raise ModelError(f"{activation} is not the number of a fused activation")
    return names_of("ActivationFunctionType")[activation]


def clamped(x: Value, activation: int) -> Value:
    """Most of LiteRT's kernels know an activation only as a range, so TANH and SIGN_BIT do nothing in them."""
    return clip(x, *_RANGES.get(_name(activation), ()))


def clamped_as_stored(x: Value, activation: int, tensor: TfliteTensor) -> Value:
    ends = _RANGES.get(_name(activation), ())
    return clip(x, *(None if end is None else stored(constant(end), tensor, ties_away=True) for end in ends))


def activated(x: Value, activation: int) -> Value:
    """This serves LiteRT's kernels that apply the function itself."""
    return _OTHERS[name](x) if (name := _name(activation)) in _OTHERS else clamped(x, activation)
