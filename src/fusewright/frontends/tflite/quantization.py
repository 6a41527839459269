"""This converts between stored integers and the numbers that they stand for. `passes.quantize` turns the float
arithmetic that this gives back into integer arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from fusewright.dtypes import F32, I8, I32, U8, is_float, is_integer
from fusewright.frontends.tflite.structure import Encoding, TfliteTensor
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.operators.elementwise import clip, round_away, where
from fusewright.operators.quantization import dequantize, quantize
from fusewright.operators.reductions import Axes, reduce


@dataclass(frozen=True)
class Encoded:
    """An operand as it is stored, with what says how to read it."""

    stored: Value
    encoding: Encoding | None

    @property
    def real(self) -> Value:
        if (encoding := self.encoding) is None:
            return self.stored
        axis = encoding.axis if self.stored.rank > 1 else 0  # Converters give a bias the axis of its weights.
        scale, zero_point = constant(encoding.scale), constant(encoding.zero_point)
        return dequantize(self.stored, scale, zero_point, axis=axis, block=encoding.block)


def stored(x: Value, tensor: TfliteTensor, *, ties_away: bool = False) -> Value:
    """Numbers as the elements of a tensor. Where ties are common LiteRT rounds them away from zero, and elsewhere its
    fast kernels go to even."""
    if (encoding := tensor.encoding) is None:
        return cast(x, tensor.dtype)
    scale, zero_point = constant(encoding.scale), constant(encoding.zero_point)
    return quantize(x, scale, zero_point, tensor.dtype, axis=encoding.axis, ties_away=ties_away)


def rounded(x: Value, tensor: TfliteTensor) -> Value:
    """Return the nearest numbers that a tensor can stand for."""
    return Encoded(stored(x, tensor), tensor.encoding).real


def as_bias(bias: Encoded | None, *factors: Encoding | None) -> Value | None:
    """LiteRT adds an integer bias to the sums of integer products, whatever scale the file states for it, if any."""
    if bias is None or not is_integer(bias.stored.dtype):
        return bias.stored if bias else None
    first, second = factors
    return Encoded(bias.stored, first and second and Encoding(first.scale * second.scale, np.zeros(1, I32), -1)).real


def is_hybrid(x: Encoded, weights: Encoded) -> bool:
    """Tell whether float activations meet quantized weights."""
    return is_float(x.stored.dtype) and weights.encoding is not None


def factors(x: Encoded, weights: Encoded, axes: Axes, *, asymmetric: bool) -> tuple[Value, Value]:
    """Return the numbers that a product multiplies. A hybrid one rounds its activations to 8 bits as it runs, with one
    scale for all elements along `axes`."""
    if not is_hybrid(x, weights):
        return x.real, weights.real
    return (_asymmetric if asymmetric else _symmetric)(x.stored, axes), signed(weights).real


def signed(weights: Encoded) -> Encoded:
    """Old converters gave the type UINT8 to the signed bytes of hybrid weights."""
    return replace(weights, stored=cast(weights.stored, I8)) if weights.stored.dtype == U8 else weights


def _symmetric(x: Value, axes: Axes) -> Value:
    largest = reduce(Fn.MAX, apply(Fn.ABS, x), axes, keepdims=True)
    steps = cast(round_away(x * where(largest > 0, 127 / largest, 0)), I8)
    return cast(cast(steps, I32), F32) * (largest / 127)


def _asymmetric(x: Value, axes: Axes) -> Value:
    least, greatest = (apply(fn, reduce(fn, x, axes, keepdims=True), 0) for fn in (Fn.MIN, Fn.MAX))
    scale = (greatest - least) / 255
    inverse = where(scale > 0, 1 / scale, 0)
    zero_point = clip(round_away(-128 - least * inverse), -128, 127)
    steps = cast(round_away(x * inverse + zero_point), I8)
    return cast(cast(steps, I32) - cast(cast(zero_point, I8), I32), F32) * scale
