"""Evenly spaced numbers, whose ends are values that tracing can read."""

import math
from typing import Any

from fusewright.dtypes import F64, DType, is_float
from fusewright.errors import ModelError
from fusewright.functions import Fn
from fusewright.graph import Stage, Value, cast, iota, known, known_numbers
from fusewright.graph import primitives as p
from fusewright.index import Expr, Index, at_most, axes_of, ceil_div, specialise


def arange(start: Value, limit: Value, delta: Value, float_type: DType, count_type: DType = F64) -> Value:
    """start, start + delta, ... up to but not including `limit`. Fractions are computed in `float_type`, and how
    many there are in `count_type`."""
    first, end, step = map(_whole_number, (start, limit, delta))
    if step == 0:
        raise ModelError("its step is 0")
    if first is None or end is None or step is None:
        a, b, d = (float(known_numbers(x).item()) for x in (start, limit, delta))
        number = count_type.type
        shape: tuple[Index, ...] = (max(math.ceil((number(b) - number(a)) / number(d)), 0),)
        return cast(cast(iota(shape, axes_of(shape)[0]), float_type) * d + a, start.dtype)
    stride = specialise(step)
    distance = end - first if stride > 0 else first - end
    shape = (ceil_div(distance, abs(stride)) if at_most(0, distance) else 0,)
    return cast(iota(shape, first + axes_of(shape)[0] * stride), start.dtype)


def _whole_number(x: Value) -> Index | None:
    """Return a scalar as an integer, if it is one. A size that was only converted to float stays symbolic."""
    while x.op == p.Elementwise(Fn.CAST) and is_float(x.dtype) and x.stage is not Stage.CONSTANT:
        x = x.operands[0]
    number: Any = known(x).item()
    return number if isinstance(number, Expr) else int(number) if number % 1 == 0 and abs(number) <= 2**63 else None
