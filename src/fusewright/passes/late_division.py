"""softmax(x) @ v is (exp(x - max(x)) @ v) / sum: one division for each result instead of for each weight, and the
product no longer has to wait for the sum."""

from collections.abc import Sequence

from fusewright.dtypes import arithmetic
from fusewright.functions import Fn
from fusewright.fusion.goal import Goal
from fusewright.graph import Stage, Value, apply, cast, rewrite, scalar
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import (
    clears_nan,
    is_fn,
    path_to_weights,
    reduces_rows,
    repeated_along_rows,
    shift_of,
)
from fusewright.graph.views import reshape


def divide_late(outputs: Sequence[Value], goal: Goal) -> Sequence[Value]:
    return rewrite(outputs, _rule) if goal.fuse else outputs


def _rule(value: Value) -> Value | None:
    if not isinstance(value.op, p.Contract) or value.op.depth != 1 or value.stage is not Stage.RUN:
        return None
    lhs, rhs = value.operands
    *wrappers, weights = path_to_weights(lhs)
    if (parts := _normalized(weights)) is None:
        return None
    terms, scale = parts[0], 1 / parts[1]
    if any(map(clears_nan, wrappers)):  # a softmax row is NaN throughout or nowhere
        terms, scale = apply(Fn.WHERE, apply(Fn.NE, terms, terms), 0, terms), apply(Fn.WHERE, parts[1] > 0, scale, 0)
    product = Value(value.op, (cast(reshape(terms, lhs.shape), lhs.dtype), rhs), value.shape, arithmetic(value.dtype))
    per_row = (*lhs.shape[:-1], *[1] * (value.rank - lhs.rank + 1))
    return cast(product * cast(reshape(scale, per_row), product.dtype), value.dtype)


def _normalized(value: Value) -> tuple[Value, Value] | None:
    """The exponentials and their sum, if `value` is a softmax along the last axis."""
    if not (is_fn(value, Fn.MUL) or is_fn(value, Fn.DIV)) or shift_of(terms := value.operands[0]) is None:
        return None
    total = repeated_along_rows(value.operands[1])
    if total and is_fn(value, Fn.MUL):
        total = total.operands[1] if is_fn(total, Fn.DIV) and scalar(total.operands[0]) == 1 else None
    return (terms, total) if total and reduces_rows(total, Fn.ADD, terms) else None
