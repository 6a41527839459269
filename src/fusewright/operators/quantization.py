"""real = scale * (stored - zero_point). `passes.quantize.integers` recognises the graphs made here."""

from fusewright.dtypes import I32, DType, is_float, is_integer
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, iota, scalar
from fusewright.graph.views import expand_dims, normalize_axis, replaced, reshape, view
from fusewright.index import axes_of, ceil_div, equal, volume
from fusewright.operators.elementwise import round_away
from fusewright.operators.reductions import widened


def spread(parameter: Value, x: Value, axis: int | None, block: int = 0) -> Value:
    """Return a scale or zero point, shaped to broadcast against x: one in all, one per position along `axis`, or one
    for each `block` positions along it."""
    if volume(parameter.shape) == 1:
        return reshape(parameter, ())
    if axis is None:
        raise ModelError(f"{parameter} holds several quantization parameters; say which axis of {x} they belong to")
    along = normalize_axis(axis, x.rank)
    expected = replaced(x.shape, along, ceil_div(x.shape[along], block)) if block else (x.shape[along],)
    if parameter.rank != len(expected) or not all(map(equal, parameter.shape, expected)):
        raise ModelError(f"axis {axis} of {x} needs quantization parameters of shape {list(expected)}, not {parameter}")
    if block:
        return view(parameter, x.shape, lambda point: replaced(point, along, point[along] // block))
    return reshape(parameter, expected + (1,) * (x.rank - along - 1))


def unpacked(packed: Value, bits: int) -> Value:
    """Return rows of bytes as rows of the codes that they hold, lowest bits first. Those of int8 bytes are signed."""
    shape, wide = (8 // bits,), expand_dims(packed, -1)
    lowest = cast(iota(shape, axes_of(shape)[0] * bits), packed.dtype)
    if packed.dtype.kind == "i":
        codes = apply(Fn.SHR, apply(Fn.SHL, wide, 8 - bits - lowest), 8 - bits)
    else:
        codes = apply(Fn.SHR, wide, lowest) & (1 << bits) - 1
    return reshape(codes, (*packed.shape[:-1], packed.shape[-1] * shape[0]))


def minus_zero_point(q: Value, zero_point: Value | None, axis: int | None = None, block: int = 0) -> Value:
    """The result has a type that holds the difference exactly."""
    wide = cast(q, I32) if is_integer(q.dtype) and q.dtype.itemsize < 4 else q
    if zero_point is None or scalar(zero_point) == 0:
        return wide
    return wide - cast(spread(zero_point, q, axis, block), wide.dtype)


def dequantize(q: Value, scale: Value, zero_point: Value | None, *, axis: int | None = None, block: int = 0) -> Value:
    """The result has the scale's type."""
    factor = widened(spread(scale, q, axis, block))
    return cast(cast(minus_zero_point(q, zero_point, axis, block), factor.dtype) * factor, scale.dtype)


def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None,
    dtype: DType,
    *,
    axis: int | None = None,
    block: int = 0,
    ties_away: bool = False,
) -> Value:
    """Ties go to even, unless `ties_away`."""
    if not is_integer(dtype):
        raise ModelError(f"cannot quantize to {dtype}; use an integer type such as int8 or uint8")
    if not is_float(scale.dtype):
        raise ModelError(f"a scale must be a float, not {scale}")
    steps = widened(x) / widened(spread(scale, x, axis, block))
    steps = round_away(steps) if ties_away else apply(Fn.RINT, steps)
    if zero_point is not None and scalar(zero_point) != 0:
        steps = steps + cast(spread(zero_point, x, axis, block), steps.dtype)
    return cast(steps, dtype)
