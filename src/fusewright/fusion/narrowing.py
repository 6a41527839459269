"""Storing the narrow value instead of the wide one that is made of it, as after dequantizing or converting.

A square counts as wide too: a norm reads the value itself anyway, and float16 has no room for the square of 256.
"""

from collections.abc import Container, Sequence

from fusewright.functions import Fn
from fusewright.fusion.group import Group, is_folded, work_of
from fusewright.graph import Stage, Value, topological
from fusewright.graph import primitives as p

MOST_STEPS = 4  # that each reader repeats


def store_narrow(groups: Sequence[Group], kept: Container[Value]) -> None:
    """The `kept` values are stored as they are."""
    home = {member: group for group in groups for member in group.places if member not in kept}
    for reader in groups:
        # A contraction reads its operands many times over, and fastest as they are.
        operands = reader.anchors[0].operands if isinstance(reader.kind, p.Contract) else ()
        multiplied = topological(operands, reader.inlined.__contains__)
        for wide in [x for x in reader.inputs if x in home and x not in multiplied and not home[x].kernels]:
            if steps := _widening(wide, home[wide]):
                del reader.inputs[wide]
                _inline(wide, steps, reader)


def _inline(value: Value, steps: Sequence[Value], reader: Group) -> None:
    if value in steps or (value.stage is Stage.CONSTANT and not is_folded(value)):
        reader.inlined[value] = None
        for operand in value.operands:
            _inline(operand, steps, reader)
    else:
        reader.inputs[value] = None


def _widening(wide: Value, group: Group) -> list[Value]:
    """The few steps by which a member is computed from a narrower one and constants, or else from what it squares."""
    steps, from_square, value = list[Value](), list[Value](), wide
    while len(steps) < MOST_STEPS and isinstance(value.op, p.Elementwise) and work_of(value) == 1:
        steps.append(value)
        squares = value.op.fn is Fn.MUL and len(set(value.operands)) == 1
        value, *others = sorted(dict.fromkeys(value.operands), key=lambda operand: -operand.stage)
        if value not in group.places or any(other.stage is not Stage.CONSTANT for other in others):
            break
        if value.dtype.itemsize < wide.dtype.itemsize:
            return steps
        from_square = [*steps] if squares else from_square
    return from_square
