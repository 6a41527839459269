"""Branches, loops, sequences and optionals.

These functions trace them away: a branch is chosen, a loop is unrolled, and a sequence is a Python list. Where that
would depend on what kernels compute, `steps` runs them on the host instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusewright.dtypes import BOOL, I64, Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.expansion import Stages, expansion
from fusewright.frontends.onnx.ops.shapes import identity, split_by
from fusewright.frontends.onnx.registry import Item, Known, Like, Size, moot, operator
from fusewright.frontends.onnx.structure import Declared, OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import element_type
from fusewright.frontends.onnx.tracing import NameScope
from fusewright.graph import Value, cast, constant, iota, known_numbers, known_sizes, loops
from fusewright.graph import views as v
from fusewright.graph.primitives import Iota
from fusewright.index import Index, at_most, equal, specialise, volume
from fusewright.operators.indexing import flip, take

_T = TypeVar("_T")


def subgraph(node: OnnxNode, name: str) -> OnnxGraph:
    if not isinstance(graph := node.attributes.get(name), OnnxGraph):
        raise ModelError(f"its attribute {name!r} must be a graph")
    return graph


def branches_of(node: OnnxNode) -> list[OnnxGraph]:
    branches = [subgraph(node, "then_branch"), subgraph(node, "else_branch")]
    if not all(node.inputs) or len(node.inputs) != 1:
        raise ModelError("it must have one input, its condition")
    if any(graph.inputs or len(graph.outputs) != len(node.outputs) for graph in branches):
        raise ModelError(f"its branches must take no inputs and give {len(node.outputs)} outputs")
    return branches


@operator("If")
def branch(
    condition: bool, *, then_branch: OnnxGraph, else_branch: OnnxGraph, node: OnnxNode, scope: NameScope
) -> tuple[Item, ...]:
    branches_of(node)  # This checks the branches.
    return tuple(scope.call(then_branch if condition else else_branch, []))


def loop_body(node: OnnxNode) -> OnnxGraph:
    body = subgraph(node, "body")
    if not 2 <= len(body.inputs) == len(node.inputs) or len(body.outputs) <= max(
        len(node.outputs), len(node.inputs) - 2
    ):
        raise ModelError("the inputs and outputs of its body do not match its own")
    return body


def repeat(
    node: OnnxNode,
    trips: int | None,
    going: bool | None,
    carried: list[_T],
    body: Callable[[int, list[_T]], tuple[int, bool, list[_T]]],
    join: Callable[[list[Any]], _T],
    from_array: Callable[[Array], _T],
) -> list[_T]:
    """Run a Loop on values or on arrays alike. Return the last carried items, then all the rows that the body gave.

    `body` runs some iterations from a given one on. It gives their number, whether to go on, the items and rows."""
    graph, number = node.attributes["body"], 0
    names = graph.outputs[1 + len(carried) :]
    collected: list[list[_T]] = [[] for _ in names]
    while (trips is None or number < trips) and (going is None or going):
        iterations, going, results = body(number, carried)
        number, carried = number + iterations, results[: len(carried)]
        for parts, result in zip(collected, results[len(carried) :]):
            parts.append(result)
    return carried + [
        join(parts) if parts else from_array(_no_iterations(graph.declared.get(name)))
        for name, parts in zip(names, collected)
    ]


def _no_iterations(declared: Declared | None) -> Array:
    """A body that never ran has only its declaration to say what it would have given."""
    shape = [n if isinstance(n, int) and n > 0 else 0 for n in (declared and declared.shape) or ()]
    return np.zeros((0, *shape), element_type((declared and declared.element_type) or 1))


@operator("Loop")
def loop(
    trips: int | None = None,
    going: bool | None = None,
    *carried: Item,
    body: OnnxGraph,
    node: OnnxNode,
    scope: NameScope,
) -> tuple[Item, ...]:
    def once(number: int, items: list[Any]) -> tuple[int, bool, list[Any]]:
        limits.check_limit("the number of its unrolled iterations", number, limits.PARTS)
        more: Any
        more, *results = scope.call(body, [constant(number, I64), constant(True, BOOL), *items])
        return 1, known_numbers(more).item(), results

    return tuple(repeat(node, trips, going, list(carried), once, v.stack, constant))


@expansion("Loop")
def classified_loop(stages: Stages) -> Sequence[str]:
    """A Loop that only counts, and whose body declares that the states keep their shapes, is a `counted_loop`."""
    node, body = stages.node, loop_body(stages.node)
    stages.attribute("body", body)
    passed_on = [x.inputs[0] for x in body.nodes if x.op == "Identity" and x.inputs and x.outputs == body.outputs[:1]]
    states = zip(map(body.declared.get, body.inputs[2:]), map(body.declared.get, body.outputs[1:]))
    steady = all(old == new and _is_definite(old) for old, new in states)
    counts = node.inputs[0] and body.inputs[1] in (body.outputs[0], *passed_on)
    outputs = stages.names(len(body.outputs) - 1)
    stages.nodes.append(replace(node, outputs=tuple(outputs), function=counted_loop if counts and steady else None))
    return outputs


def _is_definite(declared: Declared | None) -> bool:
    shape = declared.shape if declared and declared.kind == "tensor" else None
    return shape is not None and {None, "?", -1}.isdisjoint(shape)


def counted_loop(
    trips: Size, going: bool = True, *states: Value, body: OnnxGraph, node: OnnxNode, scope: NameScope
) -> tuple[Item, ...]:
    """Trace a Loop whose condition stays as it is, and whose states keep their shapes."""
    if not going or at_most(trips, 0):
        return loop(0, None, *states, body=body, node=node, scope=scope)

    def once(iteration: Index, states: Sequence[Value]) -> list[Any]:
        results = scope.call(body, [loops.counter(iteration), constant(True, BOOL), *states])[1:]
        if not all(isinstance(result, Value) for result in results):
            raise ModelError("its body must give tensors")
        return results

    return tuple(loops.repeat(trips, states, once))


def some_iterations(first: Value, end: Value, *states: Item, body: OnnxGraph, scope: NameScope) -> tuple[Item, ...]:
    """Trace as many iterations of any other Loop as one run can take. Return their number, the states, rows of which
    so many count, and for each iteration whether another follows."""

    def once(iteration: Index, states: Sequence[Item]) -> list[Any]:
        going: Any
        going, *results = scope.call(body, [number := first + loops.counter(iteration), constant(True, BOOL), *states])
        if not isinstance(going, Value) or not equal(volume(going.shape), 1):
            raise ModelError("a condition must be one number")
        return [*results, cast(v.reshape(going, ()), BOOL) & (number + 1 < end)]

    tensors = [x for x in states if isinstance(x, Value)]
    if len(tensors) == len(states) and (several := loops.repeat_while(tensors, once)):
        return tuple(several)
    results = once(0, states)
    return constant(1, I64), *results[: len(states)], *(v.expand_dims(x, 0) for x in results[len(states) :])


@expansion("Scan")
def scan(stages: Stages) -> Sequence[str]:
    node, scanned = stages.node, stages.attribute("num_scan_inputs", 0)
    body = stages.attribute("body", subgraph(node, "body"))
    if node.version >= 9:
        layout = [stages.attribute(f"scan_{side}_{what}", ()) for side in ("input", "output") for what in _LAYOUT]
        return _scan(stages, body, node.inputs, scanned, *layout)
    if node.inputs[0]:
        raise UnsupportedError("sequence_lens is not implemented; export the model with opset 9 or later")
    # Before opset 9 every operand had a batch axis in front: a scan over the batch, of scans.
    inner, rows = stages.inner(), stages.names(len(node.inputs) - 1)
    results = _scan(inner, body, rows, scanned, (), stages.attribute("directions", ()))
    return _scan(stages, OnnxGraph(inner.nodes, tuple(rows), tuple(results), {}), node.inputs[1:], len(rows))


_LAYOUT = ("axes", "directions")


def _scan(
    stages: Stages,
    body: OnnxGraph,
    operands: Sequence[str],
    scanned: int,
    input_axes: Sequence[int] = (),
    input_directions: Sequence[int] = (),
    output_axes: Sequence[int] = (),
    output_directions: Sequence[int] = (),
) -> list[str]:
    """A Scan is a Loop whose body first takes its rows from the scanned operands."""
    states = len(operands) - scanned
    if not 0 < scanned <= len(operands) == len(body.inputs) or len(body.outputs) < states:
        raise ModelError("its inputs, its body and num_scan_inputs do not match")
    inner, (number, going) = stages.inner(), stages.names(2)
    sequences = _arranged(stages, _scanned_first, operands[states:], input_axes, input_directions)
    for sequence, row in zip(sequences, body.inputs[states:]):
        inner.add(_row, sequence, number)
        inner.nodes[-1] = replace(inner.nodes[-1], outputs=(row,))
    outputs = (*inner.add(identity, going), *body.outputs)
    looped = OnnxGraph([*inner.nodes, *body.nodes], (number, going, *body.inputs[:states]), outputs, body.declared)
    given, results = (*stages.add(_common_length, *sequences), "", *operands[:states]), stages.names(len(body.outputs))
    stages.nodes.append(OnnxNode("Loop", 13, stages.node.name, given, tuple(results), {"body": looped}, counted_loop))
    return results[:states] + _arranged(stages, _scanned_back, results[states:], output_axes, output_directions)


def _arranged(
    stages: Stages, how: Callable[..., Value], names: Sequence[str], axes: Sequence[int], directions: Sequence[int]
) -> list[str]:
    layouts = zip(names, axes or [0] * len(names), directions or [0] * len(names), strict=True)
    return [stages.add(how, name, along=axis, back=back)[0] if axis or back else name for name, axis, back in layouts]


def _scanned_first(x: Value, *, along: int, back: bool) -> Value:
    return v.move_axis(flip(x, along) if back else x, along, 0)


def _scanned_back(x: Value, *, along: int, back: bool) -> Value:
    return v.move_axis(flip(x, 0) if back else x, 0, along)


def _row(sequence: Value, number: Value) -> Value:
    return loops.row(sequence, number.op.expression) if isinstance(number.op, Iota) else take(sequence, number)


def _common_length(*sequences: Like) -> Value:
    if not all(equal(x.shape[0], sequences[0].shape[0]) for x in sequences):
        raise ModelError(f"its scanned inputs {list(sequences)} differ in length")
    return iota((), sequences[0].shape[0])


@operator("SequenceEmpty")
@moot(dtype="the tensors that are inserted bring their own type")
def sequence_empty() -> list[Value]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: list[Value]) -> Value:
    return constant(len(sequence), I64)


@operator("SequenceAt")
def sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[position]


@operator("SequenceInsert")
def sequence_insert(sequence: list[Value], tensor: Value, position: int | None = None) -> list[Value]:
    if position is not None and abs(position) > len(sequence):
        raise ModelError(f"position {position} is out of range for a sequence of {len(sequence)}")
    return [*sequence, tensor] if position is None else [*sequence[:position], tensor, *sequence[position:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    rest = list(sequence)
    del rest[position]
    return rest


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Known | None = None, *, axis: int = 0, keepdims: bool = True) -> list[Value]:
    if split and split.rank:
        return split_by(x, axis, known_sizes(split))
    length = specialise(known_sizes(split)[0]) if split else 1
    whole, rest = divmod(specialise(x.shape[axis]), length)
    limits.check_limit("the length of its sequence", whole, limits.PARTS)
    parts = split_by(x, axis, [length] * whole + [rest] * (rest > 0))
    return parts if split or keepdims else [v.squeeze(part, axis) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: bool = False) -> Value:
    return v.stack(sequence, axis) if new_axis else v.concat(sequence, axis)


@operator("SequenceMap")
def sequence_map(sequence: list[Value], *others: Item, body: OnnxGraph, scope: NameScope) -> tuple[list[Any], ...]:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    rows = [scope.call(body, row) for row in zip(sequence, *columns, strict=True)]
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))


@operator("Optional")
@moot(type="nothing can be read from an empty optional")
def optional(item: Item = None) -> Item:
    return item


@operator("OptionalHasElement")
def optional_has_element(item: Item = None) -> Value:
    return constant(item is not None)


@operator("OptionalGetElement")
def optional_get_element(item: Item) -> Item:
    if item is None:
        raise ModelError("its optional input is empty")
    return item
