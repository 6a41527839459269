"""`quantize(op(dequantize(x), dequantize(w)))` becomes integer arithmetic.

1. A sum of products of scaled integers is the scaled sum of the integers' products.
2. Those products take the narrow types that the device's dot-product instruction multiplies.
3. A bias at the sum's own scale is added to the integers.
4. Quantizing such a sum takes one multiplication, with any clip before it folded into the saturation.
5. Quantizing what was only dequantized and rearranged is rearranging the stored integers.

Scales and zero points are handled in the compact form of `graph.broadcasts`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from fusewright.dtypes import F32, I8, I16, I32, U8, DType, as_dtype, is_integer, limits
from fusewright.functions import Fn
from fusewright.fusion.target import Target, suits_small_byte_dot
from fusewright.graph import Stage, Value, apply, bitcast, cast, constant, is_fn, known, scalar
from fusewright.graph import primitives as p
from fusewright.graph.broadcasts import compact, compact_constant, pads, peel, varies
from fusewright.graph.views import reshape
from fusewright.index import bounds, volume
from fusewright.machines.hardware import Hardware
from fusewright.operators.elementwise import clip
from fusewright.operators.reductions import reduce

LARGEST_PRODUCT = 255 * 255  # Each factor is a byte less its zero point.
# Adding this rounds a float32 below 2^22 to an integer, ties to even, and leaves that integer in the low bits.
ROUNDER, ROUNDER_BITS, ROUNDER_RANGE = 1.5 * 2**23, 0x4B400000, 2**22
SAME_SCALE = 1e-6  # Converters round the product of two scales in their own ways.


def use_integers(value: Value, target: Target) -> Value | None:
    if value.stage is not Stage.RUN:
        return None
    match value.op:
        case p.Contract() if value.dtype == I32:
            return _integer_product(target.hardware, value.op, *value.operands)
        case p.Contract() if value.dtype == F32:
            return _scaled_product(target.hardware, value.op, *value.operands)
        case p.Reduce(Fn.ADD, axes) if is_fn(value.operands[0], Fn.MUL):
            return _window_sum(target.hardware, axes, *value.operands[0].operands)
        case p.Elementwise(Fn.ADD) if value.dtype == F32:
            return _biased(*value.operands) or _biased(*value.operands[::-1])
        case p.Elementwise(Fn.CAST) if is_integer(value.dtype) and value.dtype.itemsize == 1:
            return _quantized(value.operands[0], value.dtype)
    return None


def _seen_through(x: Value, views: Sequence[Value], fill: int = 0) -> Value:
    for view in views:
        assert isinstance(view.op, p.View)
        x = Value(replace(view.op, fill=fill), (x,), view.shape, x.dtype)
    return x


@dataclass(frozen=True)
class Scaled:
    """A float32 value that is integers times a scale."""

    integers: Value
    scale: Value

    @staticmethod
    def of(value: Value) -> "Scaled | None":
        x, views = peel(value)
        if x.dtype != F32 or not is_fn(x, Fn.MUL) or not is_fn(x.operands[0], Fn.CAST):
            return None
        (integers,), scale = x.operands[0].operands, compact(x.operands[1], views)
        return Scaled(_seen_through(integers, views), scale) if scale and integers.dtype == I32 else None

    @property
    def value(self) -> Value:
        return cast(self.integers, F32) * self.scale


@dataclass(frozen=True)
class ZeroPointSubtracted:
    """An integer value that is views of 8-bit values less their zero point."""

    stored: Value
    zero: Value  # It is in compact form.
    views: list[Value]

    @staticmethod
    def of(value: Value) -> "ZeroPointSubtracted | None":
        x, views = peel(value)
        zero: Value | None = constant(np.zeros((1,) * x.rank, I32))
        if x.dtype == I32 and is_fn(x, Fn.SUB):
            x, zero = x.operands[0], compact(x.operands[1])
        x = x.operands[0] if x.dtype == I32 and is_fn(x, Fn.CAST) else x
        if not zero or not is_integer(x.dtype) or x.dtype.itemsize != 1 or not _within(zero, x.dtype):
            return None
        return ZeroPointSubtracted(x, zero, views)

    def widened(self, dtype: DType) -> Value:
        """The kernel that computes the stored values subtracts the zero point, in as few bits as possible. Masked
        loads then give the padding, and only the widening is left to the reader."""
        zero, stored = self.zero_point(self.stored.dtype), self.stored
        narrow = stored.dtype if zero == 0 else U8 if zero == limits(stored.dtype)[0] else I16
        narrow = dtype if dtype == I16 or stored.stage is Stage.CONSTANT else narrow
        given, spread = peel(self.zero)
        difference = _unshifted(stored, zero) or cast(stored, I16) - _seen_through(cast(given, I16), spread)
        return cast(_seen_through(cast(stored if zero == 0 else difference, narrow), self.views), dtype)

    def shift(self, dtype: DType) -> int:
        """Return what flipping the top bit adds, if that is how the stored values become `dtype`."""
        return limits(dtype)[0] - limits(self.stored.dtype)[0] if dtype.itemsize == 1 else 0

    def zero_point(self, dtype: DType) -> int | None:
        """Return the zero point of the stored values once they are `dtype`, if it is one known number."""
        numbers = np.unique(known(self.zero)) if self.zero.stage is Stage.CONSTANT else np.empty(0)
        return int(numbers[0]) + self.shift(dtype) if len(numbers) == 1 else None

    def as_bytes(self, dtype: DType) -> Value:
        """Return the stored values with nothing subtracted, so padding holds the zero point."""
        x = cast(apply(Fn.XOR, cast(self.stored, U8), 0x80), dtype) if self.shift(dtype) else self.stored
        return _seen_through(x, self.views, self.zero_point(dtype) or 0)


def _within(zero: Value, dtype: DType) -> bool:
    """Tell whether an int32 zero point is one that `dtype` can hold."""
    if zero.stage is Stage.CONSTANT:
        return bool(np.all((limits(dtype)[0] <= known(zero)) & (known(zero) <= limits(dtype)[1])))
    x = peel(zero)[0]
    return is_fn(x, Fn.CAST) and x.operands[0].dtype == dtype


def _plus(sums: Value, offset: Value) -> Value:
    """Constant offsets merge, so that a kernel adds only one."""
    x, views = peel(sums)
    earlier = compact(x.operands[1], views) if is_fn(x, Fn.ADD) and not pads(views) else None
    if earlier and earlier.stage is offset.stage is Stage.CONSTANT:
        return _seen_through(x.operands[0], views) + (earlier + offset)
    return sums + offset


def _rounded_bits(x: Value) -> Value:
    """Return ROUNDER_BITS plus the nearest integer. A conversion to 8 or 16 bits drops the former."""
    return bitcast(x + ROUNDER, I32)


def _unshifted(stored: Value, zero_point: int | None) -> Value | None:
    """Return what `_requantized` had before it added this zero point, if that is where a value comes from."""
    if not is_fn(stored, Fn.CAST) or not is_fn(total := stored.operands[0], Fn.ADD):
        return None
    bits, offset = total.operands
    rounded = (
        is_fn(bits, Fn.BITCAST) and is_fn(bits.operands[0], Fn.ADD) and scalar(bits.operands[0].operands[1]) == ROUNDER
    )
    return bits if rounded and zero_point is not None and scalar(offset) == zero_point else None


def _scaled_sum(value: Value) -> Scaled | None:
    """Only sums are rescaled. Dequantized values often meet exact ties, which another order of rounding would break."""
    scaled = Scaled.of(value)
    x = scaled and peel(scaled.integers)[0]
    while x and (is_fn(x, Fn.ADD) or is_fn(x, Fn.BITCAST)):
        x = peel(x.operands[0])[0]
    return scaled if x and isinstance(x.op, p.Contract | p.Reduce) else None


def _scaled_product(hardware: Hardware, op: p.Contract, lhs: Value, rhs: Value) -> Value | None:
    a, b, rows = Scaled.of(lhs), Scaled.of(rhs), op.batch + op.rows
    if not (a and b) or varies(a.scale, range(rows, lhs.rank)) or varies(b.scale, range(op.batch, op.batch + op.depth)):
        return None
    may_overflow = bounds(volume(lhs.shape[rows:]))[1] * LARGEST_PRODUCT > limits(I32)[1]
    sums = None if may_overflow else _integer_product(hardware, op, a.integers, b.integers)
    return sums and Scaled(sums, _per_row(op, a.scale, sums.rank) * _per_column(op, b.scale)).value


def _integer_product(hardware: Hardware, op: p.Contract, lhs: Value, rhs: Value) -> Value | None:
    """sum((a - zero) * b) = sum(a * b) - zero * sum(b), which keeps both operands in 8 bits.

    It needs a `b` with no zero point of its own, whose sums are constants. Otherwise the zero points are subtracted
    from the operands, which then take 16 bits.
    """
    a, b = ZeroPointSubtracted.of(lhs), ZeroPointSubtracted.of(rhs)
    if not a or not b:
        return None
    shape = lhs.shape[: op.batch + op.rows] + rhs.shape[op.batch + op.depth :]
    byte_dot = next(((as_dtype(x.lhs), as_dtype(x.rhs)) for x in hardware.dots if x.shape[2] == 4), None)
    if not byte_dot and suits_small_byte_dot(b.as_bytes(I8), hardware):
        byte_dot = U8, I8
    if byte_dot and b.zero_point(byte_dot[1]) == 0:
        number, zero = a.zero_point(byte_dot[0]), compact(a.zero, a.views)
        x, w = a.as_bytes(byte_dot[0]), b.as_bytes(byte_dot[1])
        if number == 0:
            return Value(op, (x, w), shape, I32)
        paddable = number is not None or not pads(a.views)
        if zero and paddable and w.stage is Stage.CONSTANT and not varies(zero, range(op.batch + op.rows, x.rank)):
            totals = reduce(Fn.ADD, cast(w, I32), range(op.batch, op.batch + op.depth), keepdims=True)
            offset = _per_row(op, -a.shift(byte_dot[0]) - zero, len(shape)) * _per_column(op, totals)
            return Value(op, (x, w), shape, I32) + offset
    return Value(replace(op, zero_point_subtracted=True), (a.widened(I16), b.widened(I16)), shape, I32)


def _window_sum(hardware: Hardware, axes: tuple[int, ...], lhs: Value, rhs: Value) -> Value | None:
    """Rewrite a depthwise convolution. Small sums are exact in float32, whose multiply-add a device does fastest
    unless it has one for 16-bit integers, which need no conversion."""
    a, b = Scaled.of(lhs), Scaled.of(rhs)
    if not a or not b or varies(a.scale, axes) or varies(b.scale, axes):
        return None
    x, w = ZeroPointSubtracted.of(a.integers), ZeroPointSubtracted.of(b.integers)
    largest = bounds(volume(lhs.shape[axis] for axis in axes))[1] * LARGEST_PRODUCT
    if not x or not w or largest > limits(I32)[1]:
        return None
    dtype = F32 if largest < ROUNDER_RANGE and not hardware.multiplies_long else I32
    sums = reduce(Fn.ADD, x.widened(dtype) * w.widened(dtype), axes, keepdims=True)
    return Scaled(sums if dtype == I32 else _rounded_bits(sums) + -ROUNDER_BITS, a.scale * b.scale).value


def _biased(product: Value, addend: Value) -> Value | None:
    sums, bias = _scaled_sum(product), Scaled.of(addend)
    if not sums or not bias or max(sums.scale.stage, bias.scale.stage) is not Stage.CONSTANT:
        return None
    offset = compact(bias.integers)
    if not offset or not np.allclose(known(sums.scale), known(bias.scale), rtol=SAME_SCALE, atol=0):
        return None
    if max(map(abs, _range(biased := _plus(sums.integers, offset)))) > limits(I32)[1]:
        return None  # A channel whose weights have nearly died has a tiny scale, and so a huge bias.
    return Scaled(biased, sums.scale).value


def _range(sums: Value) -> tuple[float, float]:
    """Return the least and the greatest that integer sums could be if they did not wrap around."""
    x = peel(sums)[0]
    if x.stage is Stage.CONSTANT:
        return int(known(x).min(initial=0)), int(known(x).max(initial=0))
    match x.op:
        case p.Elementwise(Fn.ADD):
            (least, most), (less, more) = map(_range, x.operands)
            return least + less, most + more
        case p.Elementwise(Fn.BITCAST):  # This comes from `_rounded_bits`.
            return ROUNDER_BITS - ROUNDER_RANGE, ROUNDER_BITS + ROUNDER_RANGE
        case p.Contract(batch, rows, zero_point_subtracted=subtracted) if (
            subtracted or x.operands[0].dtype.itemsize == 1
        ):
            largest = bounds(volume(x.operands[0].shape[batch + rows :]))[1] * LARGEST_PRODUCT
            return -largest, largest
    return -inf, inf


def _quantized(steps: Value, dtype: DType) -> Value | None:
    """`steps` is round(x / scale) + zero_point."""
    zero_point = 0.0
    if is_fn(steps, Fn.ADD):
        steps, zero_point = steps.operands[0], scalar(steps.operands[1])
    if zero_point is None or zero_point % 1 or not is_fn(steps, Fn.RINT) or not is_fn(steps.operands[0], Fn.DIV):
        return None
    real, divisor = steps.operands[0].operands
    scale = compact_constant(divisor)
    if not scale or not np.all(known(scale) > 0) or not limits(dtype)[0] <= zero_point <= limits(dtype)[1]:
        return None
    return _requantized(real, scale, int(zero_point), dtype) or _rearranged(real, scale, int(zero_point), dtype)


def _requantized(real: Value, scale: Value, zero_point: int, dtype: DType) -> Value | None:
    lo, hi = (constant(end - zero_point, F32) for end in limits(dtype))
    while (is_fn(real, Fn.MAX) or is_fn(real, Fn.MIN)) and (bound := scalar(real.operands[1])) is not None:
        edge = clip(bound / scale, lo, hi)
        real, lo, hi = real.operands[0], *((edge, hi) if is_fn(real, Fn.MAX) else (lo, edge))
    sums = _scaled_sum(real)
    if not sums:
        return None
    steps = clip(Scaled(sums.integers, sums.scale / scale).value, lo, hi)
    return cast(_rounded_bits(steps) + zero_point, dtype)


def _rearranged(real: Value, scale: Value, zero_point: int, dtype: DType) -> Value | None:
    scaled = Scaled.of(real)
    q = scaled and ZeroPointSubtracted.of(scaled.integers)
    if not scaled or not q or scaled.scale.stage is not Stage.CONSTANT:
        return None
    same = q.stored.dtype == dtype and q.zero_point(dtype) == zero_point and np.all(known(scaled.scale) == known(scale))
    return q.as_bytes(dtype) if same else None


def _per_row(op: p.Contract, parameter: Value, rank: int) -> Value:
    """Shape a compact parameter of a GEMM's left side to broadcast against its result."""
    rows = parameter.shape[: op.batch + op.rows]
    return reshape(parameter, rows + (1,) * (rank - len(rows)))


def _per_column(op: p.Contract, parameter: Value) -> Value:
    return reshape(parameter, parameter.shape[: op.batch] + (1,) * op.rows + parameter.shape[op.batch + op.depth :])
