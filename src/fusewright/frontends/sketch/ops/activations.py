"""Activation functions, under their usual names and under ACL's."""

from fusewright.frontends.sketch.ops.elementwise import clip, unary
from fusewright.frontends.sketch.tensor import Tensor, public
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply
from fusewright.operators import activations

__all__ = [
    "bounded_relu", "elu", "gelu", "hard_sigmoid", "hard_swish", "identity", "leaky_relu", "linear", "logistic",
    "lu_bounded_relu", "mish", "relu", "relu6", "sigmoid", "silu", "soft_relu", "softplus", "swish", "tanh",
]  # fmt: skip

hard_swish = unary("hard_swish", activations.hard_swish)
identity = unary("identity", lambda x: x)
mish = unary("mish", activations.mish)
relu = unary("relu", activations.relu)
relu6 = unary("relu6", activations.relu6)
sigmoid = logistic = unary("sigmoid", activations.sigmoid)
softplus = soft_relu = unary("softplus", activations.softplus)


@public
def linear(x: Value, a: float = 1.0, b: float = 0.0) -> Value:
    """a*x + b"""
    return x * a + b


def bounded_relu(x: Tensor, a: float = 6) -> Tensor:
    """min(a, max(x, 0))"""
    return lu_bounded_relu(x, a, 0)


def lu_bounded_relu(x: Tensor, a: float, b: float = 0) -> Tensor:
    """min(a, max(x, b)): as in ACL, the upper bound comes first."""
    result: Tensor = clip(x, b, a)
    return result


@public
def leaky_relu(x: Value, a: Operand = 0.01) -> Value:
    """x where it is positive, and a*x elsewhere. With an array for `a`, this is PReLU."""
    return activations.leaky_relu(x, a)


@public
def elu(x: Value, a: float = 1.0) -> Value:
    """x where it is positive, and a * (exp(x) - 1) elsewhere."""
    return activations.elu(x, a)


@public
def tanh(x: Value, a: float = 1.0, b: float = 1.0) -> Value:
    """a * tanh(b*x)"""
    result = apply(Fn.TANH, x if b == 1 else x * float(b))
    return result if a == 1 else result * a


@public
def swish(x: Value, a: float = 1.0) -> Value:
    """x * sigmoid(a*x)"""
    return activations.swish(x, a)


silu = swish


@public
def hard_sigmoid(x: Value, a: float = 1 / 6, b: float = 0.5) -> Value:
    """clip(a*x + b, 0, 1)"""
    return activations.hard_sigmoid(x, a, b)


@public
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """x/2 * (1 + erf(x / sqrt(2))), or its usual approximation with tanh."""
    return activations.gelu(x, approximate)
