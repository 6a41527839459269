"""`precision="float8"`: large products with weights take both operands as 8-bit floats (E4M3).

Each column of the weights has a scale, and each row of the activations gets one at run time, so nothing is calibrated.
A norm's kernel finds the greatest element of a row on its way. A GEMM's never sees a whole row, but the length of its
own operand's row times that of the longest column bounds the results. That will do for a scale, since a float keeps its
relative precision over many octaves.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from fusewright.dtypes import F8, F32, FLOAT8_GREATEST, as_dtype
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast, is_fn, scalar, topological
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import renumbers_rows
from fusewright.graph.value import is_weight
from fusewright.graph.views import beneath_views, copy, move_axis, reshape
from fusewright.graph.walk import replace_each
from fusewright.index import size_hint, volume
from fusewright.operators.reductions import reduce

LEAST_SIDE = 512  # A product with fewer rows, columns or terms gains little.
WORTH_A_KERNEL = 1024  # So many columns save more time than a kernel takes that only rounds their operand.
VECTOR = 16  # Rows are whole vectors of so many bytes.
ROUNDING_GAIN = (1 + 1 / 16) ** 2  # Rounding both operands can enlarge a product so much.
LEAST_MAGNITUDE = 1e-30  # It keeps the scale of a row of zeros finite.
MOST_STEPS = 12  # An activation has no more operators than this on the way from its GEMM.

Bound = Value | float  # It holds for a row, or for all elements.


def use_float8(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values = topological(outputs)
    # What a product adds to a model's outputs meets no later layer that would average its errors away.
    inner = set(topological(x for value in values if isinstance(value.op, p.Contract) for x in value.operands))
    columns: dict[Value, int] = defaultdict(int)
    for value in (layers := {x: None for x in values if x in inner and _is_large_layer(x, target)}):
        columns[value.operands[0]] += size_hint(value.shape[-1])
    made: dict[Value, tuple[Value, Value]] = {}  # These are the new products, with their operands before rounding.

    @cache
    def rounded_rows(x: Value) -> tuple[Value, Value]:
        bound = _bound(x, made, MOST_STEPS)
        if not isinstance(bound, Value):
            return _rounded(x, _greatest(x))
        return _rounded(x.operands[0] if is_fn(x, Fn.CAST) else x, bound)  # The epilogue need not round twice.

    def rule(old: Value, value: Value) -> Value | None:
        if old not in layers:
            return None
        lhs, rhs = value.operands
        if columns[old.operands[0]] < WORTH_A_KERNEL and not isinstance(_bound(lhs, made, MOST_STEPS), Value):
            return None
        (rows, row_scales), by_column = rounded_rows(lhs), move_axis(rhs, 0, 1)
        weights, column_scales = _rounded(by_column, _greatest(by_column))
        sums = Value(value.op, (rows, move_axis(weights, 0, 1)), value.shape, F32)
        made[result := cast(sums * row_scales * reshape(column_scales, (-1,)), value.dtype)] = lhs, by_column
        return result

    return replace_each(outputs, rule)


def _is_large_layer(value: Value, target: Target) -> bool:
    if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
        return False
    lhs, rhs = value.operands
    if value.op.batch or value.op.depth != 1 or rhs.rank != 2 or not _is_fixed(rhs) or rhs.shape[0] % VECTOR != 0:
        return False
    sides = volume(lhs.shape[:-1]), *rhs.shape
    return target.hardware.multiplies_halves(target.operand_type(rhs)) and min(map(size_hint, sides)) >= LEAST_SIDE


def _is_fixed(x: Value) -> bool:
    return x.stage is Stage.CONSTANT or is_weight(beneath_views(x))


def _greatest(x: Value) -> Value:
    return reduce(Fn.MAX, apply(Fn.ABS, cast(x, F32)), -1, keepdims=True)


def _lengths(x: Value) -> Value:
    return apply(Fn.SQRT, reduce(Fn.ADD, (wide := cast(x, F32)) * wide, -1, keepdims=True))


def _rounded(x: Value, bound: Value) -> tuple[Value, Value]:
    """Give rows in 8 bits, and the factors that restore them."""
    scales = apply(Fn.MAX, bound, LEAST_MAGNITUDE) * (1 / FLOAT8_GREATEST)
    rows = cast(cast(x, F32) * (1 / scales), as_dtype(F8, internal=True))
    return rows if x.stage is Stage.CONSTANT else copy(rows), scales


def _bound(x: Value, made: dict[Value, tuple[Value, Value]], steps: int) -> Bound | None:
    """Bound the magnitudes of an activation, without looking at its elements."""
    if (number := scalar(x)) is not None:
        return abs(float(number))
    if x in made:
        rows, columns = map(_lengths, made[x])
        return rows * (reduce(Fn.MAX, columns) * ROUNDING_GAIN)
    if _is_fixed(table := beneath_views(x)):
        return reduce(Fn.MAX, apply(Fn.ABS, cast(table, F32)))
    fn = x.op.fn if isinstance(x.op, p.Elementwise) else None
    if fn in (Fn.ERF, Fn.SIGMOID, Fn.TANH):
        return 1.0
    if not (steps and (renumbers_rows(x) or fn in (Fn.CAST, Fn.ADD, Fn.MAX, Fn.MUL))):
        return None
    parts = [part for operand in x.operands if (part := _bound(operand, made, steps - 1)) is not None]
    by_row = [part for part in parts if isinstance(part, Value) and part.rank]
    if len(parts) < len(x.operands) or len(by_row) > 1:  # The product of two loose bounds would be too loose.
        return None
    if renumbers_rows(x):
        return reshape(by_row[0], (*x.shape[:-1], 1)) if by_row else parts[0]
    first, *rest = parts
    return first if not rest else first * rest[0] if fn is Fn.MUL else first + rest[0]
