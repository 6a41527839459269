"""Recognising exp(x - max(x)) along the last axis. A factor common to a row can be taken out of it or put in later,
which is what lets attention see each row only once."""

from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.value import Value
from fusewright.index import axes_of


def is_fn(value: Value, fn: Fn) -> bool:
    return isinstance(value.op, p.Elementwise) and value.op.fn is fn


def repeated_along_rows(value: Value) -> Value | None:
    """The one element per row that `value` is a broadcast of."""
    repeats = value.rank and value.op == p.View((*axes_of(value.shape)[:-1], 0))
    return value.operands[0] if repeats and value.operands[0].shape == (*value.shape[:-1], 1) else None


def reduces_rows(value: Value | None, fn: Fn, operand: Value) -> bool:
    return value is not None and value.op == p.Reduce(fn, (operand.rank - 1,)) and value.operands[0] is operand


def shift_of(value: Value) -> Value | None:
    """The max(x), if `value` is exp(x - max(x))."""
    if not (is_fn(value, Fn.EXP) and is_fn(value.operands[0], Fn.SUB)):
        return None
    x, shift = value.operands[0].operands
    greatest = repeated_along_rows(shift)
    return greatest if reduces_rows(greatest, Fn.MAX, x) else None


def keeps_rows(value: Value) -> bool:
    """Whether a value is its operand in another float type, or with the rows numbered another way."""
    if isinstance(value.op, p.Reshape):
        return value.shape[-1:] == value.operands[0].shape[-1:]
    return is_fn(value, Fn.CAST) and value.dtype.kind not in "iub" and value.operands[0].dtype.kind not in "iub"
