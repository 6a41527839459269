"""Elementwise operators and activations."""

import functools
import math
from collections.abc import Callable

from fusewright.dtypes import BOOL, F32, F64, is_float, limits
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Like, choose, moot, operator
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.frontends.onnx.tensors import element_type
from fusewright.functions import Fn
from fusewright.graph import Value, apply, bitcast, cast
from fusewright.graph.primitives import Elementwise, Reduce
from fusewright.operators import activations, elementwise
from fusewright.operators.elementwise import full, where
from fusewright.operators.reductions import log_of_sum, widened


def _same_type(*operands: Value) -> None:
    if len({x.dtype for x in operands}) > 1:
        raise ModelError(f"its inputs {list(operands)} must have one element type")


def _unary(name: str, function: Callable[[Value], Value]) -> None:
    @operator(name)
    def unary(x: Value) -> Value:
        result = function(x)
        return result if result.dtype == BOOL else cast(result, x.dtype)


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(name, since=7)
    def binary(a: Value, b: Value) -> Value:
        _same_type(a, b)
        return function(a, b)


def _variadic(name: str, fn: Fn) -> None:
    @operator(name)
    def variadic(first: Value, *others: Value) -> Value:
        _same_type(first, *others)
        return functools.reduce(functools.partial(apply, fn), others, first)


for _name, _fn in {
    "Abs": Fn.ABS, "Acos": Fn.ACOS, "Acosh": Fn.ACOSH, "Asin": Fn.ASIN, "Asinh": Fn.ASINH, "Atan": Fn.ATAN,
    "Atanh": Fn.ATANH, "BitwiseNot": Fn.NOT, "Ceil": Fn.CEIL, "Cos": Fn.COS, "Cosh": Fn.COSH, "Erf": Fn.ERF,
    "Exp": Fn.EXP, "Expm1": Fn.EXPM1, "Floor": Fn.FLOOR, "Log1p": Fn.LOG1P, "Neg": Fn.NEG,
    "Not": Fn.NOT, "Round": Fn.RINT, "Sin": Fn.SIN, "Sinh": Fn.SINH, "Sqrt": Fn.SQRT, "Tan": Fn.TAN, "Tanh": Fn.TANH,
}.items():  # fmt: skip
    _unary(_name, functools.partial(apply, _fn))
for _name, _fn in {
    "Add": Fn.ADD, "And": Fn.AND, "BitwiseAnd": Fn.AND, "BitwiseOr": Fn.OR, "BitwiseXor": Fn.XOR, "Div": Fn.DIV,
    "Equal": Fn.EQ, "Less": Fn.LT, "LessOrEqual": Fn.LE, "Mul": Fn.MUL, "Or": Fn.OR, "Sub": Fn.SUB, "Xor": Fn.XOR,
}.items():  # fmt: skip
    _binary(_name, functools.partial(apply, _fn))

_unary("HardSwish", activations.hard_swish)
_unary("IsNaN", elementwise.is_nan)
_unary("Mish", activations.mish)
_unary("Reciprocal", lambda x: 1 / x)
_unary("Relu", activations.relu)
_unary("Sigmoid", activations.sigmoid)
_unary("Sign", elementwise.sign)
_unary("Softplus", activations.softplus)
_unary("Softsign", activations.softsign)
_binary("Greater", Value.__gt__)
_binary("GreaterOrEqual", Value.__ge__)
_binary("PRelu", activations.leaky_relu)
_variadic("Max", Fn.MAX)
_variadic("Min", Fn.MIN)
_variadic("Sum", Fn.ADD)


@operator("Log")
def log(x: Value) -> Value:
    match x.op:
        case Reduce(Fn.ADD, axes) if x.operands[0].op == Elementwise(Fn.EXP):  # This is a log-softmax, spelled out.
            return cast(log_of_sum(widened(x.operands[0]), axes), x.dtype)
    return apply(Fn.LOG, x)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@operator("Pow", since=7)
def power(base: Value, exponent: Value) -> Value:
    if not is_float(base.dtype):
        return cast(
            elementwise.power(base, cast(exponent, F64 if is_float(exponent.dtype) else base.dtype)), base.dtype
        )
    return cast(elementwise.power(base, exponent), base.dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: bool = False) -> Value:
    if fmod:
        return apply(Fn.REM, a, b)
    rest = elementwise.modulo(a, b)
    return elementwise.copy_sign(rest, b) if is_float(rest.dtype) else rest


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    return elementwise.shift(choose("direction", direction, {"LEFT": Fn.SHL, "RIGHT": Fn.SHR}), x, count)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    wanted = [apply(Fn.EQ, x, end) for end, on in ((-math.inf, detect_negative), (math.inf, detect_positive)) if on]
    return functools.reduce(Value.__or__, wanted) if wanted else full(x.shape, False, BOOL)


@operator("Where")
def select(condition: Value, a: Value, b: Value) -> Value:
    _same_type(a, b)
    return where(condition, a, b)


@operator("Clip")
def clip_by_attributes(x: Value, *, min: float = limits(F32)[0], max: float = limits(F32)[1]) -> Value:
    return cast(elementwise.clip(x, min, max), x.dtype)


@operator("Clip", since=11)
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    return cast(elementwise.clip(x, min, max), x.dtype)


_FLOAT8 = "it concerns only the 8-bit floats, which are refused"


@operator("Cast")
@moot(saturate=_FLOAT8, round_mode=_FLOAT8)
def convert(x: Value, *, to: int) -> Value:
    return cast(x, element_type(to))


@operator("CastLike")
@moot(saturate=_FLOAT8, round_mode=_FLOAT8)
def convert_like(x: Value, target: Like) -> Value:
    return cast(x, target.dtype)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"cannot reinterpret {x} as {dtype}, which has another width")
    return cast(x, dtype) if BOOL in (dtype, x.dtype) else bitcast(x, dtype)


@operator("Dropout")
@moot(seed="nothing is drawn outside training", is_test="a model for inference is never trained")
def dropout(x: Value, ratio: float = 0.5, training_mode: bool = False, *, node: OnnxNode) -> tuple[Value, Value]:
    if training_mode and ratio:
        raise UnsupportedError("training mode is not implemented; export the model for inference")
    return x, full(x.shape, True, BOOL if node.version >= 10 else x.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return activations.selu(x, alpha, gamma)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha)


@operator("Shrink")
def shrink(x: Value, *, lambd: float = 0.5, bias: float = 0.0) -> Value:
    return cast(where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)), x.dtype)


@operator("Gelu", "com.microsoft.Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, choose("approximation", approximate, {"none": False, "tanh": True}))
