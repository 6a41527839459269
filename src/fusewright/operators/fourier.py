"""Discrete Fourier transforms at any length. A complex number is a last axis of 2; a real one is a last axis of 1.

This is Stockham's FFT with large radices. Each pass is a product with a small table of roots of unity, so it runs at
the speed of a GEMM and fuses like one. A length with a large prime factor, or one that is open, becomes a convolution
of a convenient length by Bluestein's algorithm.
"""

import math

from fusewright.dtypes import F64, DType, arithmetic
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, apply, cast, iota, to_float
from fusewright.graph import views as v
from fusewright.index import Index, Shape, at_most, axes_of, ceil_div, maximum, minimum, specialise, volume
from fusewright.operators.elementwise import where
from fusewright.operators.linear import contract

ONE_PASS = 128  # Up to this length a single product is as quick as two passes.
RADIX = 32  # No pass takes much more, unless the length has a larger prime factor.
WIDE_PASS = 64  # From this many finished points on, they fill a product's vectors and the data need no transposing.
LARGEST_PRIME = 256  # A pass of a larger radix takes longer than Bluestein's two transforms.


def fft(x: Value, axis: int, length: Index | None = None, *, inverse: bool = False) -> Value:
    """Transform along an axis, which is first cut or padded to `length`. The inverse divides by the length."""
    length = x.shape[axis] if length is None else length
    return _along(x, axis, length, length, 2, inverse)


def rfft(x: Value, axis: int, length: Index | None = None) -> Value:
    """Return the bins of `fft` up to the middle one, which say everything about a real signal."""
    length = x.shape[axis] if length is None else length
    return _along(x, axis, length, length // 2 + 1, 2, False)


def irfft(x: Value, axis: int, length: Index | None = None) -> Value:
    axis = v.normalize_axis(axis, x.rank)
    length = 2 * (x.shape[axis] - 1) if length is None else length
    x = _fitted(to_float(x), axis, minimum(x.shape[axis], length // 2 + 1))
    shape = v.replaced((1,) * x.rank, axis, x.shape[axis])
    mirrored = iota(shape, 2 * axes_of(shape)[axis] % maximum(length, 1)) > 0  # It stands for its mirror image too.
    return _along(where(mirrored, 2 * x, x), axis, length, length, 1, True)


def _fitted(x: Value, axis: int, length: Index) -> Value:
    return v.pad(x, [(0, length - n if a == axis else 0) for a, n in enumerate(x.shape)])


def _along(x: Value, axis: int, length: Index, bins: Index, parts: int, inverse: bool) -> Value:
    """Return the first `bins` results, with both their parts or only the real one."""
    axis, x = v.normalize_axis(axis, x.rank), to_float(x)
    if not at_most(1, length) or axis == x.rank - 1 or specialise(x.shape[-1]) not in (1, 2):
        raise ModelError(f"cannot transform axis {axis} of {x} at length {length}: the last must hold 1 or 2 numbers")
    moved = v.move_axis(_fitted(cast(x, arithmetic(x.dtype)), axis, length), axis, -1)
    rows = v.reshape(moved, (volume(moved.shape[:-2]), specialise(x.shape[-1]), length))
    sign = 1 if inverse else -1
    if isinstance(length, int) and (radices := _radices(length)):
        rows = _stockham(rows, radices, sign, specialise(bins), parts)
    else:
        rows = v.section(_bluestein(rows, sign, bins), 1, 0, parts)
    result = v.reshape(rows / length if inverse else rows, (*moved.shape[:-2], parts, bins))
    return cast(v.move_axis(result, -1, axis), x.dtype)


def _radices(length: int) -> list[int] | None:
    """Factors of about equal size, or None if a prime one is too large."""
    if length <= ONE_PASS:
        return [length]
    primes, rest = [], length
    for divisor in range(2, LARGEST_PRIME):
        while rest % divisor == 0:
            primes.append(divisor)
            rest //= divisor
    if rest > 1:
        return None
    radices = [1] * max(2, math.ceil(math.log(length, RADIX) - 1e-9))
    for prime in reversed(primes):
        radices[radices.index(min(radices))] *= prime
    return sorted((radix for radix in radices if radix > 1), key=lambda radix: (radix % 8 > 0, -radix))


def _cosine(shape: Shape, steps: Index, quarters: Index, period: Index, dtype: DType) -> Value:
    """Return the cosine of steps / period + quarters / 4 cycles. Reducing whole numbers first makes zeros exact."""
    folded = apply(Fn.ABS, iota(shape, (4 * steps + quarters * period) % (4 * period) - 2 * period)) - period
    angles = cast(folded, F64 if folded.stage is Stage.CONSTANT else dtype) / period * (math.pi / 2)
    return cast(apply(Fn.SIN, angles), dtype)


def _times(x: Value, re: Value, im: Value) -> Value:
    """x[:, part] times complex numbers: `re` is their real part twice, and `im` is minus and plus the imaginary one."""
    x = _fitted(x, 1, 2)
    return x * re + v.section(x, 1, 1, 2, -1) * im


def _stockham(rows: Value, radices: list[int], sign: int, bins: int, parts: int) -> Value:
    """Transform [batch, part, length]. A pass joins transforms of `done` points into ones a radix times as long."""
    batch, dtype, done = rows.shape[0], rows.dtype, 1
    for number, radix in enumerate(radices, 1):
        given, last = rows.shape[1], number == len(radices)
        x = v.reshape(rows, (batch, given, radix, math.prod(radices[number:]), done))
        if done > 1:
            _, j, _, k = axes_of(twiddles := (1, radix, 1, done))
            cos, sin = (_cosine(twiddles, sign * j * k, quarters, radix * done, dtype) for quarters in (0, -1))
            x = _times(x, cos, v.concat([-sin, sin]))
        wanted = (parts, ceil_div(bins, done)) if last else (2, radix)
        part, j, result_part, k = axes_of(shape := (given, radix, *wanted))
        table = _cosine(shape, sign * j * k, part - result_part, radix, dtype)
        if done < WIDE_PASS:
            y = v.permute(contract(v.permute(x, (0, 3, 4, 1, 2)), table, 0, 2), (0, 3, 1, 4, 2))
        else:
            y = contract(v.permute(table, (2, 3, 0, 1)), v.permute(x, (1, 2, 0, 3, 4)), 0, 2)
            y = v.permute(y, (2, 0, 3, 1, 4))
        rows, done = v.reshape(y, (batch, wanted[0], volume(y.shape[2:]))), done * radix
    return v.section(rows, 2, 0, bins)


def _bluestein(rows: Value, sign: int, bins: Index) -> Value:
    """Since 2nk = n^2 + k^2 - (k - n)^2, a transform is a convolution with a chirp between two products with it."""
    length, dtype = rows.shape[2], rows.dtype
    size = _convenient(length + bins - 1)
    radices = _radices(size) or []

    def chirp(count: Index, place: Index, sign: int, dtype: DType) -> list[Value]:
        return [_cosine((1, count), sign * place * place, quarters, 2 * length, dtype) for quarters in (0, -1)]

    def chirped(x: Value) -> Value:
        cos, sin = chirp(x.shape[2], axes_of((1, x.shape[2]))[1], sign, dtype)
        return _times(x, cos, v.concat([-sin, sin]))

    # Differences from 1 - length to bins - 1 occur. The negative ones wrap around to the end.
    differences = (axes_of((1, size))[1] + size - bins) % size - (size - bins)
    kernel = v.concat(chirp(size, differences, -sign, F64 if isinstance(length + bins, int) else dtype))
    spectrum = cast(_stockham(v.expand_dims(kernel, 0), radices, -1, size, 2) / size, dtype)
    re, im = v.split(spectrum, 1, [1, 1])
    product = _times(_stockham(_fitted(chirped(rows), 2, size), radices, -1, size, 2), re, v.concat([-im, im], 1))
    return chirped(v.section(_stockham(product, radices, 1, size, 2), 2, 0, bins))


def _convenient(least: Index) -> int:
    """Find a length of small factors. An open size gets a power of two, so that one variant serves many lengths."""
    size = ONE_PASS
    while not at_most(least, size):
        size *= 2
    shorter = [size * eighths // 8 for eighths in (5, 6, 7)]
    return min([size, *(n for n in shorter if isinstance(least, int) and least <= n)])
