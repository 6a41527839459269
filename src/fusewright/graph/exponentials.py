"""These functions recognise exp(x - max(x)) along the last axis. A factor common to a row can be taken out of it or put
in later, which is what lets attention see each row only once."""

from fusewright.dtypes import is_float
from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.known import scalar
from fusewright.graph.value import Value, is_fn
from fusewright.index import axes_of


def repeated_along_rows(value: Value) -> Value | None:
    """Return the one element per row that `value` is a broadcast of."""
    repeats = value.rank and value.op == p.View((*axes_of(value.shape)[:-1], 0))
    return value.operands[0] if repeats and value.operands[0].shape == (*value.shape[:-1], 1) else None


def renumbers_rows(value: Value) -> bool:
    return isinstance(value.op, p.Reshape) and value.shape[-1:] == value.operands[0].shape[-1:]


def reduces_rows(value: Value | None, fn: Fn, operand: Value) -> bool:
    return value is not None and value.op == p.Reduce(fn, (operand.rank - 1,)) and value.operands[0] is operand


def subtracted_maximum(value: Value) -> Value | None:
    """Return the max(x), if `value` is x - max(x) over any axes."""
    if not is_fn(value, Fn.SUB) or not isinstance((shift := value.operands[1]).op, p.View):
        return None
    greatest = shift.operands[0]
    if not isinstance(greatest.op, p.Reduce) or greatest.op.fn is not Fn.MAX:
        return None
    in_row = tuple(0 if axis in greatest.op.axes else i for axis, i in enumerate(axes_of(value.shape)))
    return greatest if greatest.operands[0] is value.operands[0] and shift.op == p.View(in_row) else None


def shift_of(value: Value) -> Value | None:
    """Return the max(x), if `value` is exp(x - max(x))."""
    greatest = subtracted_maximum(value.operands[0]) if is_fn(value, Fn.EXP) else None
    return greatest if greatest and greatest.op == p.Reduce(Fn.MAX, (value.rank - 1,)) else None


def clears_nan(value: Value) -> bool:
    """PyTorch's exporter follows a softmax with where(isnan(x), 0, x)."""
    if not is_fn(value, Fn.WHERE):
        return False
    test, zero, x = value.operands
    return is_fn(test, Fn.NE) and test.operands[0] is x and test.operands[1] is x and scalar(zero) == 0


def path_to_weights(value: Value) -> list[Value]:
    """Walk from a GEMM's left side back through what only renumbers its rows, changes its float type, clears NaN or
    scales the exponentials."""
    path = [value]
    while True:
        converts = is_fn(value, Fn.CAST) and is_float(value.dtype) and is_float(value.operands[0].dtype)
        scales = is_fn(value, Fn.MUL) and shift_of(value.operands[0]) and scalar(value.operands[1])
        if not (renumbers_rows(value) or converts or scales or clears_nan(value)):
            return path
        path.append(value := value.operands[0 if scales else -1])
