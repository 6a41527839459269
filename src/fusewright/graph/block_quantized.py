"""Block-quantized weights are codes of 4 or 8 bits. A kernel that decodes them itself reads as little as an eighth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from fusewright.dtypes import F32, I16, I32, U8, U32, DType, is_float, is_integer, limits
from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.known import scalar
from fusewright.graph.value import Value, apply, bitcast, broadcast_to, cast, constant, is_fn
from fusewright.graph.views import concat, repeats, reshape, section
from fusewright.index import Index, specialise

BLOCKS = 128, 64, 32, 16  # This many steps of K may share a scale and a zero point.
DEEPEST = 12  # A weight is followed back to its codes through at most this many values.


class BlockFormat(NamedTuple):
    """K is cut into blocks. For each column a block has a word with its scale, if the weights are floats, and
    one with its zero point, if it needs one. Words of codes follow, first code lowest. Without a zero
    point they are signed."""

    dtype: DType  # The weights are float32, or int16 with two side by side in a word.
    bits: int
    block: int
    has_zeros: bool
    scale_type: DType = F32  # On a GPU, the scales and zero points lie apart from the codes, in this type.

    @property
    def word_codes(self) -> int:
        return 32 // self.bits

    @property
    def lane_type(self) -> DType:
        return I32 if is_float(self.dtype) else I16

    @property
    def run(self) -> int:
        """Count the lanes in a word."""
        return 4 // self.dtype.itemsize

    @property
    def fields(self) -> int:
        """Count the codes in a lane."""
        return 8 * self.dtype.itemsize // self.bits

    @property
    def steps(self) -> int:
        """Count the multiply-adds that a block takes."""
        return self.block // self.run

    @property
    def heading(self) -> int:
        """Count the words before a block's codes."""
        return is_float(self.dtype) + self.has_zeros

    @property
    def block_words(self) -> int:
        return self.heading + self.block * self.bits // 32

    def scale_word(self, step: Index) -> Index:
        """Tell which of a column's words has the scale for this step of the sum."""
        return step // self.steps * self.block_words

    def zero_word(self, step: Index) -> Index:
        return self.scale_word(step) + self.heading - 1

    def code_word(self, step: Index) -> Index:
        return self.scale_word(step) + self.heading + step % self.steps // self.fields


@dataclass(frozen=True)
class BlockQuantized:
    """A constant matrix that is (codes - zeros) * scales. All three have its shape."""

    format: BlockFormat
    codes: Value
    zeros: Value
    scales: Value
    least: int  # This is taken off the codes and the zero points.

    @staticmethod
    def of(weights: Value, depth: int, columns: int) -> "BlockQuantized | None":
        if weights.dtype != I16 and (not is_float(weights.dtype) or weights.dtype.itemsize > 4):
            return None
        differences, scales = _operands(reshape(weights, (depth, columns)), Fn.MUL, weights.dtype)
        if not (whole := _range(differences)) or (weights.dtype == I16 and _range(scales) != (1, 1)):
            return None
        codes, zeros = _operands(differences, Fn.SUB, weights.dtype)
        block = next((n for n in BLOCKS if depth % n == 0 and repeats(scales, 0, n) and repeats(zeros, 0, n)), None)
        if not block or not (span := _range(codes)) or span[1] - span[0] > 255:
            return None
        least, most = span
        bits = 4 if most - least < 16 else 8
        half, dtype = 2 ** (bits - 1), I16 if weights.dtype == I16 else F32
        has_zeros = whole[0] < -half or whole[1] >= half  # Otherwise the differences themselves fit, as signed codes.
        scale_type = weights.dtype if _uncast(scales).dtype == weights.dtype else F32
        form = BlockFormat(dtype, bits, block, has_zeros, scale_type)
        return BlockQuantized(form, _uncast(codes), zeros, scales, least if has_zeros else 0)

    def _by_block(self, parameter: Value) -> Value:
        return section(parameter, 0, 0, parameter.shape[0] // self.format.block, self.format.block)

    def part(self, name: str) -> Value:
        """Return the "codes", "scales" or "zeros" as a GPU reads them: see `schedules.gpu.quantized`."""
        form, columns = self.format, self.codes.shape[1]
        if name != "codes":
            return cast(self._by_block(self.scales), F32) if name == "scales" else self._zero_points
        # Bytes wrap around to the right result, and NumPy is quickest with them.
        codes = cast(self.codes if is_integer(self.codes.dtype) else cast(self.codes, I32), U8)
        half = 1 << form.bits - 1
        if form.has_zeros:
            codes -= self.least % 256
        elif _range(self.zeros) != (half, half):
            zeros = cast(cast(self._zero_points - half, I32), U8)
            codes = reshape(codes, (-1, form.block, columns)) - reshape(zeros, (-1, 1, columns))
        codes = reshape(codes, (-1, form.word_codes, columns))
        fields = (
            apply(Fn.SHL, cast(section(codes, 1, i, 1), U32), i % 2 * 16 + i // 2 * form.bits)
            for i in range(form.word_codes)
        )
        return reshape(reduce(Value.__or__, fields), (-1, columns))

    @property
    def _zero_points(self) -> Value:
        return cast(self._by_block(self.zeros), F32) - self.least

    @property
    def lanes(self) -> Value:
        """Return the matrix in its format, with a row for each lane of a word."""
        form, (depth, columns) = self.format, map(specialise, self.codes.shape)
        blocks = depth // form.block

        def heading(parameter: Value, dtype: DType) -> Value:
            firsts = reshape(self._by_block(parameter), (blocks, 1, columns))
            return cast(broadcast_to(firsts, (blocks, form.run, columns)), dtype)

        def field(number: int) -> Value:
            codes = cast(section(by_field, 1, number, 1), form.lane_type) - self.least
            return apply(Fn.SHL, codes & (1 << form.bits) - 1, form.bits * number)

        codes = self.codes if form.has_zeros else cast(self.codes, form.lane_type) - cast(self.zeros, form.lane_type)
        by_field = reshape(codes, (-1, form.fields, form.run, columns))
        words = reshape(reduce(Value.__or__, map(field, range(form.fields))), (blocks, -1, columns))
        scales = [bitcast(heading(self.scales, F32), I32)] if is_float(form.dtype) else []
        zeros = [heading(self.zeros, form.lane_type) - self.least] if form.has_zeros else []
        return reshape(concat([*scales, *zeros, words], 1), (-1, columns))


def _operands(value: Value, fn: Fn, dtype: DType, steps: int = DEEPEST) -> tuple[Value, Value]:
    """Find two values of which this one is the product, or the difference, whatever views lie between."""

    def further(x: Value) -> tuple[Value, Value]:
        return _operands(x, fn, dtype, steps - 1)

    match value.op if steps else None:
        case p.Elementwise(own) if own is fn and (fn is Fn.SUB or is_float(value.dtype)):
            left, right = value.operands
        case p.Elementwise(Fn.CAST) if fn is Fn.SUB or (value.dtype == dtype and is_float(dtype)):
            left, right = further(value.operands[0])
        case p.View(valid=()) as view:
            left, right = (Value(view, (x,), value.shape, x.dtype) for x in further(value.operands[0]))
        case p.Concat(axis):
            left, right = (_joined(parts, axis) for parts in zip(*map(further, value.operands)))
        case _:
            left, right = value, broadcast_to(constant(int(fn is Fn.MUL), value.dtype), value.shape)
    return left, right


def _uncast(value: Value, steps: int = DEEPEST) -> Value:
    """Return the same numbers in the type that they were widened from."""
    match value.op if steps else None:
        case p.Elementwise(Fn.CAST) if value.operands[0].dtype.itemsize < value.dtype.itemsize:
            if is_float(value.dtype) == is_float(value.operands[0].dtype) or _range(value):
                return _uncast(value.operands[0], steps - 1)
        case p.View(valid=()) as view:
            return Value(view, (x := _uncast(value.operands[0], steps - 1),), value.shape, x.dtype)
        case p.Concat(axis):
            return _joined([_uncast(x, steps - 1) for x in value.operands], axis)
    return value


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Without their casts, parts may differ in type. float32 holds any code, and is what scales become anyway."""
    alike = len({part.dtype for part in parts}) == 1
    return concat(parts if alike else [cast(part, F32) for part in parts], axis)


def _range(value: Value, steps: int = DEEPEST) -> tuple[int, int] | None:
    """Return the least and the greatest that its elements can be, if they are small integers and nothing wraps
    around."""
    looks_behind = steps and not is_fn(value, Fn.AND)  # That would read all the packed bytes.
    ranges = [_range(x, steps - 1) if looks_behind else None for x in value.operands]
    found: tuple[int, int] | None = None
    match value.op, ranges:
        case p.Constant(array), _ if array.size == 1 and float(array.item()).is_integer():
            found = int(array.item()), int(array.item())
        case p.Constant(array), _ if array.size and is_integer(value.dtype):
            found = int(array.min()), int(array.max())
        case p.View(valid=()) | p.Concat() | p.Elementwise(Fn.CAST), _ if all(ranges):
            ends = [end for own in ranges if own for end in own]
            found = min(ends), max(ends)
        case p.Elementwise(Fn.SUB), [(least, most), (least_zero, most_zero)]:
            found = least - most_zero, most - least_zero
        case p.Elementwise(Fn.AND), _ if is_integer(value.dtype) and (scalar(value.operands[1]) or 0) > 0:
            found = 0, scalar(value.operands[1])
    lowest, highest = limits(value.dtype) if is_integer(value.dtype) else (-256, 256)  # Even bfloat16 has all these.
    fits = found and max(lowest, -256) <= found[0] and found[1] <= min(highest, 256)
    return found if fits and (is_integer(value.dtype) or is_float(value.dtype)) else None
