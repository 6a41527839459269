"""Every graph must satisfy these rules. `Value` checks nothing, for speed, so the tests run this after every pass."""

from collections.abc import Iterator, Sequence

from fusewright.dtypes import BOOL, I32, I64, arithmetic, is_float, is_float8, is_integer
from fusewright.functions import COMPARISONS, Fn
from fusewright.graph import primitives as p
from fusewright.graph.printer import format_graph
from fusewright.graph.value import Value
from fusewright.graph.walk import topological
from fusewright.index import Shape, axes_in, impossible, inside, volume
from fusewright.index.guards import traced


def verify(outputs: Sequence[Value]) -> None:
    """Raise an `AssertionError` that shows the first malformed value. It is the compiler's fault, never a model's."""
    for value in topological(outputs):
        for rule, holds in _rules(value):
            if not holds:
                line = format_graph([value]).splitlines()[-2]
                raise AssertionError(f"{rule}, but {line} has the operands {list(value.operands)}")


def _sizes(shape: Shape) -> tuple[int, ...]:
    """Different expressions may be equal under the guards, so extents are compared at the sizes being traced."""
    return tuple(map(traced, shape))


def _rules(value: Value) -> Iterator[tuple[str, bool]]:
    op, shape, dtype = value.op, _sizes(value.shape), value.dtype
    shapes, types = [_sizes(x.shape) for x in value.operands], [x.dtype for x in value.operands]
    yield "extents are not negative", min(shape, default=0) >= 0
    yield "an index mentions only the result's axes", axes_in(*op.indices) <= set(range(value.rank))
    if isinstance(op, p.Copy | p.View | p.Concat | p.Gather | p.Reduce | p.Scan | p.Scatter | p.Transform):
        yield "the result has the type of the first operand", types[:1] == [dtype]
    match op:
        case p.Constant(array):
            yield "a constant has its array's shape and type", (array.shape, array.dtype) == (shape, dtype)
        case p.Iota():
            yield "positions are integers", is_integer(dtype)
        case p.Elementwise() | p.Copy() | p.Scan():
            yield "the operands have the result's shape", set(shapes) == {shape}
            yield "the types suit the function", not isinstance(op, p.Elementwise) or _is_typed(op.fn, value)
        case p.View(source, valid):
            yield "a view has an index for each axis of its operand", [len(source)] == list(map(len, shapes))
            strays = impossible(inside(source, value.operands[0].shape))
            yield "a view without padding reads inside its operand", bool(valid) or 0 in shape or not strays
            yield "a reshape keeps every element", type(op) is not p.Reshape or volume(shape) == volume(shapes[0])
        case p.Concat(axis):
            yield "the parts have one type", set(types) == {dtype}
            yield "the parts agree off the axis", len({own[:axis] + own[axis + 1 :] for own in (shape, *shapes)}) == 1
            yield "the parts add up along the axis", sum(own[axis] for own in shapes) == shape[axis]
        case p.Gather(source):
            yield "a gather has an index for each axis of its table", len(source) == len(shapes[0])
            yield "each open index has an operand of the result's shape", shapes[1:] == [shape] * source.count(None)
            yield "indices are integers", all(map(is_integer, types[1:]))
        case p.Reduce(_, axes):
            yield "the axes are in order", bool(axes) and list(axes) == sorted(set(axes))
            yield "reduced axes have extent 1", shape == tuple(1 if a in axes else n for a, n in enumerate(shapes[0]))
        case p.Scatter():
            yield "the data has the result's shape, and each update an index", shapes == [shape, shapes[2], shapes[2]]
        case p.Sort():
            yield "a sort takes rows of int32 or int64 keys", types in ([I32], [I64]) and shapes[0][:-1] == shape[:1]
        case p.Contract(batch, rows, depth):
            lhs, rhs = shapes
            yield "both sides have the same batch and K", lhs[:batch] + lhs[batch + rows :] == rhs[: batch + depth]
            yield "the result is batch, rows and columns", shape == lhs[: batch + rows] + rhs[batch + depth :]
            yield "floats are summed as floats", {is_float(dtype)} == {is_float(x) or is_float8(x) for x in types}
        case p.Transform(matrix, axes):
            fits = all((shape[axis], shapes[0][axis]) == (len(matrix), len(matrix[0])) for axis in axes)
            yield "the matrix maps the operand's axes to the result's", fits


def _is_typed(fn: Fn, value: Value) -> bool:
    types = [operand.dtype for operand in value.operands]
    if fn in (Fn.CAST, Fn.BITCAST):
        return len(types) == 1 and (fn is Fn.CAST or types[0].itemsize == value.dtype.itemsize)
    if fn is Fn.WHERE and types.pop(0) != BOOL:
        return False
    # Numbers stay float32 beside 16-bit floats, which are computed in that type anyway.
    computed = set(map(arithmetic, types))
    return len(computed) == 1 and (value.dtype == BOOL if fn in COMPARISONS else arithmetic(value.dtype) in computed)
