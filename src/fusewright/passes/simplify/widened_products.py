"""Where PyTorch has no fused attention, it widens 16-bit operands and multiplies in float32. Tensor cores can do that.

Products of 16-bit floats are exact in float32, so the scores lose nothing. The weights are rounded, as in every fused
attention, but only if the result is rounded to the same type anyway.
"""

from collections.abc import Sequence

from fusewright.dtypes import F32, HALVES
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast, is_fn, scalar, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import shift_of
from fusewright.graph.views import beneath_views
from fusewright.graph.walk import replace_each, with_operands

MOST_STEPS = 12  # So many views and factors may lie between a cast and its product.
MODERATE = 2.0**20  # A factor beyond this could decide whether a product overflows.


def narrow_widened_products(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    users = users_of(topological(outputs))

    def is_rounded(value: Value, like: Value) -> bool:
        return value not in outputs and all(
            is_rounded(x, like) if isinstance(x.op, p.View) else is_fn(x, Fn.CAST) and x.dtype == like.dtype
            for x in users[value]
        )

    def rule(old: Value, value: Value) -> Value | None:
        if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        (lhs, left), (rhs, right) = (_unwidened(x, MOST_STEPS) for x in value.operands)
        if value.dtype != F32 or not target.hardware.multiplies_halves(rhs.dtype):
            return None
        if lhs.dtype == F32 and _is_softmax(lhs) and is_rounded(old, rhs):
            lhs = _rounded(lhs, rhs)
        if lhs.dtype != rhs.dtype or not 1 / MODERATE < abs(left * right) < MODERATE:
            return None
        product = with_operands(value, (lhs, rhs))
        return product if left * right == 1 else product * (left * right)

    return replace_each(outputs, rule)


def _unwidened(x: Value, steps: int) -> tuple[Value, float]:
    """Give 16-bit floats and a factor whose product is x, or else x and 1."""
    if is_fn(x, Fn.CAST) and x.dtype == F32 and x.operands[0].dtype in HALVES:
        return x.operands[0], 1
    scales = is_fn(x, Fn.MUL) and scalar(x.operands[1]) is not None
    if steps and x.dtype == F32 and (scales or (isinstance(x.op, p.View) and x.op.fill == 0)):
        narrow, factor = _unwidened(x.operands[0], steps - 1)
        if narrow.dtype in HALVES and scales:
            return narrow, factor * float(scalar(x.operands[1]))
        if narrow.dtype in HALVES:
            return Value(x.op, [narrow], x.shape, narrow.dtype), factor
    return x, 1


def _clears_rows(x: Value) -> bool:
    return is_fn(x, Fn.WHERE) and scalar(x.operands[1]) == 0


def _is_softmax(x: Value) -> bool:
    x = beneath_views(x.operands[2] if _clears_rows(x) else x)
    return (is_fn(x, Fn.MUL) or is_fn(x, Fn.DIV)) and shift_of(x.operands[0]) is not None


def _rounded(weights: Value, like: Value) -> Value:
    """Rows are cleared last, where `divide_late` looks for that."""
    if _clears_rows(weights):
        return apply(Fn.WHERE, weights.operands[0], 0, cast(weights.operands[2], like.dtype))
    return cast(weights, like.dtype)
