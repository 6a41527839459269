"""A weight that is too large for one allocation is cut by its columns, and each piece gives some of the result's."""

from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.views import concat, replaced, section
from fusewright.index import Index, axes_of, specialise, variables, volume


def split_large_weights(value: Value, target: Target) -> Value | None:
    if value.stage is not Stage.RUN or value.origin.demands:
        return None
    if isinstance(value.op, p.Contract):
        return _product(value, value.op, target.hardware.max_allocation)
    return _lookup(value, value.op, target.hardware.max_allocation) if isinstance(value.op, p.Gather) else None


def _cuts(weight: Value, axis: int, limit: int) -> list[tuple[int, int]]:
    """Return the start and length of each piece. Half of the limit is left for the padding that packing adds."""
    extent, size = specialise(weight.shape[axis]), specialise(volume(weight.shape)) * weight.dtype.itemsize
    step = max(1, extent // max(1, -(-2 * size // limit)))
    return [(start, min(step, extent - start)) for start in range(0, extent, step)]


def _product(value: Value, op: p.Contract, limit: int) -> Value | None:
    (lhs, rhs), axis, result_axis = value.operands, op.batch + op.depth, op.batch + op.rows
    if rhs.stage is not Stage.CONSTANT or axis == rhs.rank or len(pieces := _cuts(rhs, axis, limit)) < 2:
        return None
    shapes = {n: replaced(value.shape, result_axis, n) for _, n in pieces}
    parts = [Value(op, (lhs, section(rhs, axis, start, n)), shapes[n], value.dtype) for start, n in pieces]
    return concat(parts, result_axis)


def _lookup(value: Value, op: p.Gather, limit: int) -> Value | None:
    """Cut a table of which whole rows are looked up."""
    table, *indices = value.operands
    if table.stage is not Stage.CONSTANT or not value.rank or value.shape[-1] != table.shape[-1]:
        return None
    *others, last = op.source
    column = axes_of(value.shape)[-1]
    apart = variables(column).isdisjoint(variables(*(x for x in others if x is not None)))
    if last != column or not apart or len(pieces := _cuts(table, -1, limit)) < 2:
        return None

    def part(start: int, n: int) -> Value:
        shape: tuple[Index, ...] = (*value.shape[:-1], n)
        operands = [section(x, x.rank - 1, start, n) for x in (table, *indices)]
        return Value(p.Gather((*others, axes_of(shape)[-1])), operands, shape, value.dtype)

    return concat([part(*piece) for piece in pieces], -1)
