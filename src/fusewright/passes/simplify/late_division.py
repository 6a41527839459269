"""softmax(x) @ v is (exp(x - max(x)) @ v) / sum: one division for each result instead of for each weight, and the
product no longer has to wait for the sum."""

from fusewright.dtypes import F16, HALVES, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast, is_fn, scalar
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import clears_nan, path_to_weights, reduces_rows, repeated_along_rows, shift_of
from fusewright.graph.views import reshape, section
from fusewright.graph.walk import with_operands
from fusewright.index import Index, at_most, axes_in, bounds, minimum, volume
from fusewright.index.guards import is_within
from fusewright.operators.reductions import reduce

USUAL_ROW = 1 << 20


def divide_late(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, p.Contract) or value.op.depth != 1 or value.stage is not Stage.RUN:
        return None
    lhs, rhs = value.operands
    per_row = (*lhs.shape[:-1], *[1] * (value.rank - lhs.rank + 1))
    if cleared := _cleared_rows(lhs):
        whole = divide_late(with_operands(value, [lhs.operands[2], rhs]), target)
        return whole and apply(Fn.WHERE, reshape(cleared, per_row), 0, whole)
    *wrappers, weights = path_to_weights(lhs)
    if (parts := _normalized(weights)) is None:
        return None
    terms, total = parts
    # Each of n terms can be 1, so the sum could overflow where the result does not. One side is therefore divided by a
    # power of two above n, which is exact. On a CPU it is not the terms, which would often become slow subnormals.
    headroom = 1 if target.operand_type(rhs) == F16 else _power_above(lhs.shape[-1])
    if headroom > 1 and target.hardware.simt:
        terms, headroom = terms * (1 / headroom), 1
    if lhs.dtype in HALVES:  # Summed as the product sees them, the weights still add up to one.
        terms = cast(terms, lhs.dtype)
    if terms is not parts[0]:
        total = reduce(Fn.ADD, cast(terms, total.dtype), -1, keepdims=True)
    # The greatest term is 1, so only a row that open sizes have left empty sums to less. Its result is 0.
    divisor = total if bounds(lhs.shape[-1])[0] > 0 or target.hardware.simt else apply(Fn.MAX, total, 0.5)
    scale, rhs = headroom / divisor, rhs if headroom == 1 else rhs * (1 / headroom)
    if any(map(clears_nan, wrappers)):  # A softmax row is NaN throughout or nowhere.
        terms, scale = apply(Fn.WHERE, apply(Fn.NE, terms, terms), 0, terms), apply(Fn.WHERE, total > 0, scale, 0)
    product = Value(value.op, (cast(reshape(terms, lhs.shape), lhs.dtype), rhs), value.shape, arithmetic(value.dtype))
    return cast(product * cast(reshape(scale, per_row), product.dtype), value.dtype)


def _power_above(count: Index) -> int:
    """An open count could be so large that dividing by its bound would make small values underflow."""
    most = bounds(count)[1]
    return 1 << min((min(most, USUAL_ROW) if is_within(count, USUAL_ROW) else most).bit_length(), 31)


def _cleared_rows(value: Value) -> Value | None:
    """Return the condition for each row, if `value` zeroes whole rows, as attention does if all keys are masked."""
    if not is_fn(value, Fn.WHERE) or scalar(value.operands[1]) != 0:
        return None
    condition, last = value.operands[0], value.rank - 1
    if not isinstance(condition.op, p.View) or last in axes_in(*condition.op.indices):
        return None
    return (
        section(condition, last, 0, 1) if at_most(minimum(1, volume(value.shape[:last])), value.shape[last]) else None
    )


def _normalized(value: Value) -> tuple[Value, Value] | None:
    """Return the exponentials and their sum, if `value` is a softmax along the last axis."""
    if not (is_fn(value, Fn.MUL) or is_fn(value, Fn.DIV)) or shift_of(terms := value.operands[0]) is None:
        return None
    total = repeated_along_rows(value.operands[1])
    if total and is_fn(value, Fn.MUL):
        total = total.operands[1] if is_fn(total, Fn.DIV) and scalar(total.operands[0]) == 1 else None
    return (terms, total) if total and reduces_rows(total, Fn.ADD, terms) else None
