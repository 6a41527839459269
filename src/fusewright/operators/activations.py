"""Activation functions. Each stays finite for large inputs and passes NaN on."""

import math

from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, cast, to_float
from fusewright.operators.elementwise import clip, where
from fusewright.operators.reductions import widened


def relu(x: Value) -> Value:
    return apply(Fn.MAX, x, 0)


def relu6(x: Value) -> Value:
    return clip(x, 0, 6)


def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    """With a value for `slope`, this is PReLU."""
    return where(x > 0, x, x * slope)


def sigmoid(x: Value) -> Value:
    return cast(apply(Fn.SIGMOID, widened(x)), to_float(x).dtype)


def swish(x: Value, beta: float = 1.0) -> Value:
    """x * sigmoid(beta * x); SiLU when beta is 1."""
    wide = widened(x)
    return cast(wide * sigmoid(wide if beta == 1 else wide * beta), to_float(x).dtype)


def hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return clip(x * float(slope) + offset, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def softplus(x: Value) -> Value:
    x = to_float(x)
    return relu(x) + apply(Fn.LOG1P, apply(Fn.EXP, -apply(Fn.ABS, x)))


def softsign(x: Value) -> Value:
    x = to_float(x)
    return x / (1 + apply(Fn.ABS, x))


def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x > 0, x, apply(Fn.EXPM1, x) * alpha)


def selu(x: Value, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Value:
    return elu(x, alpha) * scale


def celu(x: Value, alpha: float = 1.0) -> Value:
    return where(x > 0, x, apply(Fn.EXPM1, x / alpha) * alpha)


def mish(x: Value) -> Value:
    """x * tanh(softplus(x)), which is x * n / (n + 2) for n = exp(x) * (exp(x) + 2)."""
    wide = widened(x)
    grown = apply(Fn.EXP, apply(Fn.MIN, wide, 20))  # From there on the ratio is 1, even in float64.
    n = grown * (grown + 2)
    return cast(wide * (n / (n + 2)), to_float(x).dtype)


def gelu(x: Value, approximate: bool = False) -> Value:
    """The approximation is the usual one with tanh, written as (1 + tanh(u)) / 2 = sigmoid(2u)."""
    wide = widened(x)
    if approximate:
        gain = 2 * math.sqrt(2 / math.pi)
        result = wide * sigmoid(wide * (wide * wide * (0.044715 * gain) + gain))
    else:
        result = wide * (apply(Fn.ERF, wide * math.sqrt(0.5)) * 0.5 + 0.5)
    return cast(result, to_float(x).dtype)
