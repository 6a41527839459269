"""Operators with complex operands or results, which are pairs of real values. In memory the two lie side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusewright.dtypes import BOOL, DType
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.internals import tree_map_only
from fusewright.frontends.torch.ops import arithmetic, lookups, movement, reductions  # noqa: F401 (their operators come first)
from fusewright.frontends.torch.registry import OPERATORS, Implementation, call, complex_operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, as_value, broadcast_shapes, broadcast_to, cast
from fusewright.graph.views import expand_dims, stack
from fusewright.index import Index, volume
from fusewright.operators import fourier
from fusewright.operators.elementwise import full, hypotenuse, where
from fusewright.operators.indexing import select
from fusewright.operators.linear import matmul


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of_pairs(x: Value) -> "Complex":
        return Complex(select(x, x.rank - 1, 0), select(x, x.rank - 1, 1))

    @property
    def pairs(self) -> Value:
        """The two parts lie along a last axis."""
        return stack([self.real, self.imag], -1)

    def __mul__(self, other: "Complex") -> "Complex":
        return _product(Value.__mul__, self, other)


def _product(times: Implementation, a: Complex, b: Complex) -> Complex:
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


@complex_operator("complex")
def joined(real: Value, imag: Value) -> Complex:
    shape = broadcast_shapes(real.shape, imag.shape)
    return Complex(broadcast_to(real, shape), broadcast_to(imag, shape))


def _promoted(x: Any, dtype: DType) -> Complex:
    if isinstance(x, Complex):
        return Complex(cast(x.real, dtype), cast(x.imag, dtype))
    real, imag = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return joined(as_value(real, dtype), full((), imag, dtype))


@complex_operator("polar")
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * apply(Fn.COS, angle), size * apply(Fn.SIN, angle))


def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


complex_operator("view_as_complex")(Complex.of_pairs)
complex_operator("view_as_real")(lambda x: x.pairs)
complex_operator("_conj", "_conj_physical", "prims.conj_physical")(_conjugate)
complex_operator("abs")(lambda x: hypotenuse(x.real, x.imag))
complex_operator("angle")(lambda x: apply(Fn.ATAN2, x.imag, x.real))
complex_operator("exp")(lambda x: polar(apply(Fn.EXP, x.real), x.imag))
complex_operator("log")(lambda x: Complex(apply(Fn.LOG, hypotenuse(x.real, x.imag)), apply(Fn.ATAN2, x.imag, x.real)))
complex_operator("mm", "bmm", "mv", "dot")(partial(_product, matmul))
complex_operator("mul")(lambda a, b, *, dtype: _promoted(a, dtype) * _promoted(b, dtype))
complex_operator("sym_size")(lambda x, dim: x.real.shape[dim])


@complex_operator("add")
def add(a: Any, b: Any, alpha: Any = 1, *, dtype: DType) -> Complex:
    x, y = _promoted(a, dtype), _promoted(b, dtype)
    y = y if alpha == 1 else y * _promoted(alpha, dtype)
    return Complex(x.real + y.real, x.imag + y.imag)


@complex_operator("sub")
def subtract(a: Any, b: Any, alpha: Any = 1, *, dtype: DType) -> Complex:
    y = _promoted(b, dtype)
    return add(a, Complex(-y.real, -y.imag), alpha, dtype=dtype)


@complex_operator("div.Tensor", "div.Scalar")
def divide(a: Any, b: Any, *, dtype: DType) -> Complex:
    """The divisor is first brought to a size of 1, so that its square cannot overflow."""
    x, y = _promoted(a, dtype), _promoted(b, dtype)
    size = hypotenuse(y.real, y.imag)
    rotated = x * Complex(where(size > 0, y.real / size, 1), where(size > 0, -y.imag / size, 0))
    return joined(rotated.real / size, rotated.imag / size)


@complex_operator("_to_copy", "prims.convert_element_type")
def converted(x: Any, *_: Any, non_blocking: bool = False, dtype: DType) -> Complex | Value:
    """Where the result is real, the real part is taken afterwards."""
    if dtype == BOOL:
        return cast(x.real, BOOL) | cast(x.imag, BOOL)
    return _promoted(x, dtype)


@complex_operator("copy")
def overwritten(x: Any, source: Any, non_blocking: bool = False, *, dtype: DType) -> Complex:
    shape, y = (x.real if isinstance(x, Complex) else x).shape, _promoted(source, dtype)
    return Complex(broadcast_to(y.real, shape), broadcast_to(y.imag, shape))


@complex_operator("cat")
def concatenated(parts: Sequence[Any], dim: int = 0, *, dtype: DType) -> Any:
    return _on_each_part(movement.concatenate, [_promoted(x, dtype) for x in parts], dim, dtype=dtype)


@complex_operator("where")
def chosen(condition: Value, a: Any, b: Any, *, dtype: DType) -> Any:
    return _on_each_part(arithmetic.choose, condition, _promoted(a, dtype), _promoted(b, dtype), dtype=dtype)


@complex_operator("constant_pad_nd")
def padded(x: Complex, widths: Sequence[Index], fill: complex = 0, *, dtype: DType) -> Complex:
    pad = OPERATORS["constant_pad_nd"]
    return Complex(pad(x.real, widths, fill.real), pad(x.imag, widths, fill.imag))


@complex_operator("full")
def filled(size: Sequence[Index], number: Any, *, dtype: DType) -> Complex:
    x = _promoted(number, dtype)
    return Complex(broadcast_to(x.real, size), broadcast_to(x.imag, size))


complex_operator("scalar_tensor")(lambda number, *, dtype: filled((), number, dtype=dtype))
complex_operator("empty", "empty_strided", "empty_permuted")(lambda size, *_, dtype: filled(size, 0, dtype=dtype))


def _on_each_part(implementation: Implementation, *arguments: Any, dtype: DType, **options: Any) -> Any:
    def part(name: str) -> Any:
        return call(implementation, tree_map_only(Complex, lambda x: getattr(x, name), arguments), options, dtype)

    if not any(isinstance(x, Complex | list) for x in arguments[:2]):
        raise UnsupportedError("a complex result of real operands is not implemented")
    real, imag = part("real"), part("imag")
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


# These are linear, with real coefficients.
for _name in [
    "view", "_unsafe_view", "permute", "unsqueeze", "squeeze", "expand", "select", "slice", "split_with_sizes", "flip",
    "diagonal", "unfold", "repeat", "triu", "tril", "clone", "alias", "detach", "lift_fresh", "lift_fresh_copy",
    "index", "index_select", "gather", "slice_scatter", "select_scatter", "neg", "sum", "mean", "cumsum",
]:  # fmt: skip
    complex_operator(_name)(partial(_on_each_part, OPERATORS[_name]))


def _normalized(x: Value, lengths: Sequence[Index], mode: int, inverse: bool) -> Value:
    """The modes divide by 1, by the root of the length and by the length. Inverse transforms have done the last."""
    exponent = inverse - mode / 2
    return x * apply(Fn.POW, as_value(volume(lengths), x.dtype), exponent) if exponent else x


def _transformed(x: Value, axes: Sequence[int], inverse: bool) -> Value:
    for axis in axes:
        x = fourier.fft(x, axis, inverse=inverse)
    return x


@complex_operator("_fft_c2c")
def transform(x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    lengths = [x.real.shape[axis] for axis in axes]
    return Complex.of_pairs(_normalized(_transformed(x.pairs, axes, not forward), lengths, mode, not forward))


@complex_operator("_fft_r2c")
def transform_of_real(x: Value, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    last = (fourier.rfft if onesided else fourier.fft)(expand_dims(x, -1), axes[-1])
    return Complex.of_pairs(_normalized(_transformed(last, axes[:-1], False), [x.shape[a] for a in axes], mode, False))


@complex_operator("_fft_c2r")
def transform_to_real(x: Complex, axes: Sequence[int], mode: int, length: Index) -> Value:
    y = fourier.irfft(_transformed(x.pairs, axes[:-1], True), axes[-1], length)
    return _normalized(select(y, y.rank - 1, 0), [y.shape[axis] for axis in axes], mode, True)
