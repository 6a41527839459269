"""Storing the narrow value instead of the wide one that is made of it, as after dequantizing or converting.

A square counts as wide too: a norm reads the value itself anyway, and float16 has no room for the square of 256. Nor is
an activation stored beside the value that it is made of, as in a residual block, if a transform can compute it.
"""

from collections.abc import Container, Sequence

from fusewright.functions import Fn
from fusewright.fusion.region import Region, is_folded, work_of
from fusewright.graph import Stage, Value, topological
from fusewright.graph import primitives as p

MOST_STEPS = 4  # Each reader repeats at most this many.


def store_narrow(regions: Sequence[Region], kept: Container[Value]) -> None:
    """The `kept` values are stored as they are."""
    home = {member: region for region in regions for member in region.places if member not in kept}
    read = {value for region in regions for value in region.inputs}
    for reader in regions:
        # A GEMM reads its operands many times over, and fastest as they are.
        operands = reader.anchors[0].operands if isinstance(reader.kind, p.Contract) else ()
        multiplied = topological(operands, reader.inlined.__contains__)
        for wide in [x for x in reader.inputs if x in home and x not in multiplied and not home[x].kernels]:
            steps = _widening(wide, home[wide])
            if isinstance(reader.kind, p.Transform):
                steps = steps or _activation(wide, home[wide], read)
            if steps:
                del reader.inputs[wide]
                _inline(wide, steps, reader)


def _inline(value: Value, steps: Sequence[Value], reader: Region) -> None:
    if value in steps or (_is_constant(value) and not is_folded(value)):
        reader.inlined[value] = None
        for operand in value.operands:
            _inline(operand, steps, reader)
    else:
        reader.inputs[value] = None


def _is_constant(value: Value) -> bool:
    """A constant that is broadcast to a symbolic shape counts too."""
    return (value.operands[0] if isinstance(value.op, p.View) else value).stage is Stage.CONSTANT


def _widening(wide: Value, region: Region) -> list[Value]:
    """Find the few steps that compute a member from a narrower one and constants, or else from what it squares."""
    steps, from_square, value = list[Value](), list[Value](), wide
    while sum(map(work_of, steps)) < MOST_STEPS and isinstance(value.op, p.Elementwise) and work_of(value) == 1:
        steps.append(value)
        squares = value.op.fn is Fn.MUL and len(set(value.operands)) == 1
        value, *others = sorted(dict.fromkeys(value.operands), key=lambda operand: -operand.stage)
        while value not in region.places and isinstance(value.op, p.View) and not value.op.valid:
            steps.append(value)
            value = value.operands[0]
        if value not in region.places or any(other.stage is not Stage.CONSTANT for other in others):
            break
        if value.dtype.itemsize < wide.dtype.itemsize:
            return steps
        from_square = [*steps] if squares else from_square
    return from_square


def _activation(result: Value, region: Region, read: Container[Value]) -> list[Value]:
    """Find the few steps that compute a member from constants and from one other member that is stored."""

    def is_step(value: Value) -> bool:
        cheap = isinstance(value.op, p.Elementwise) and work_of(value) == 1
        return cheap and value in region.places and (value is result or value not in read)

    values = [x for x in topological([result], is_step) if not _is_constant(x)]
    steps, sources = [x for x in values if is_step(x)], [x for x in values if not is_step(x)]
    from_stored = len(sources) == 1 and sources[0] in region.places and sources[0] in read
    return steps if from_stored and len(steps) <= MOST_STEPS else []
