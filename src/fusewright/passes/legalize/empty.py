"""Nothing is computed for tensors without elements, so schedules never plan for an extent of 0.

An open size may still be 0 in a run. A kernel with nothing to store is then not launched, and the loops of others run
zero times. Only the kernels that read an element ahead of their loops need a guard.
"""

from collections.abc import Sequence

from fusewright.functions import Fn, identity
from fusewright.fusion.target import Target
from fusewright.graph import Value, broadcast_to, constant, rewrite, topological
from fusewright.graph import primitives as p
from fusewright.index import at_most, minimum, volume
from fusewright.index.guards import is_empty

_PLAIN = p.View, p.Elementwise, p.Copy, p.Concat, p.Reduce, p.Gather, p.Scatter, p.Compact


def drop_empty(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    outputs = rewrite(outputs, _without_empty)
    for value in topological(outputs):
        plain = isinstance(value.op, _PLAIN) or (isinstance(value.op, p.Contract) and not target.hardware.simt)
        for extent in () if plain else {n: 0 for x in value.operands for n in x.shape if n not in value.shape}:
            at_most(minimum(1, volume(value.shape)), extent)
    return outputs


def _without_empty(value: Value) -> Value | None:
    def filled(number: float) -> Value:
        return broadcast_to(constant(number, value.dtype), value.shape)

    if is_empty(value.shape):
        return filled(0)
    if any(is_empty(operand.shape) for operand in value.operands):
        match value.op:
            case p.View(fill=fill):
                return filled(fill)
            case p.Reduce(fn):
                return filled(identity(fn, value.dtype))
            case p.Contract():
                return filled(identity(Fn.ADD, value.dtype))
            case p.Scatter():
                return value.operands[0]
    return None
