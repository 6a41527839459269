"""The operators on variables, and those that call subgraphs. WHILE becomes a Loop node, and IF an If.

Each takes its site and the names of its operands, and gives those of its results. A TypeError means that the file has
given it the wrong ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from fusewright.dtypes import I64
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.ops.control import counted_loop
from fusewright.frontends.onnx.registry import Size
from fusewright.frontends.onnx.structure import OnnxGraph
from fusewright.frontends.tflite.counting import Counting, counting
from fusewright.frontends.tflite.lowering import Resource, Site, TfliteBlock, Variable
from fusewright.frontends.tflite.registry import structural
from fusewright.frontends.tflite.structure import Subgraph
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, scalar
from fusewright.graph import views as v

_LOGIC = {"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "LOGICAL_AND", "LOGICAL_OR"}


@structural("VAR_HANDLE")
def var_handle(_: Site, *, container: str = "", shared_name: str = "") -> list[Resource]:
    return [Resource(container, shared_name)]


@structural("READ_VARIABLE")
def read_variable(site: Site, handle: object) -> list[str]:
    return [site.block.read(_resource(handle))]


@structural("ASSIGN_VARIABLE")
def assign_variable(site: Site, handle: object, name: object) -> list[str]:
    if not isinstance(name, str) or not (tensor := site.operation.inputs[1]):
        raise TypeError("it must assign a value")
    site.block.assign(_resource(handle), name, tensor)
    return []


def _resource(item: object) -> Resource:
    if not isinstance(item, Resource):
        raise TypeError("its first operand must be the handle of a variable")
    return item


@structural("CALL_ONCE")
def call_once(site: Site, *, init_subgraph_index: int = 0) -> list[str]:
    if site.block.depth:
        raise UnsupportedError("CALL_ONCE is implemented only in the subgraph that a signature runs")
    if init_subgraph_index not in (lowering := site.block.lowering).called:
        lowering.called.add(init_subgraph_index)
        lowering.prelude.inline(lowering.subgraph(init_subgraph_index), [])
    return []


@structural("STABLEHLO_COMPOSITE")
def composite(site: Site, *operands: Any, decomposition_subgraph_index: int = 0, **_: Any) -> list[Any]:
    """Its other options describe what the subgraph computes, for those who have a kernel for it."""
    return site.block.inline(site.block.lowering.subgraph(decomposition_subgraph_index), operands)[0]


@structural("IF")
def branch(
    site: Site, test: str, *operands: Any, then_subgraph_index: int = 0, else_subgraph_index: int = 0
) -> list[str]:
    outer, sides = site.block, list(map(site.block.lowering.subgraph, (then_subgraph_index, else_subgraph_index)))
    if all(map(_is_logic, sides)):  # So Python's `and` and `or` are converted. To compute both sides needs no host.
        first, second = (outer.inline(side, operands)[0] for side in sides)
        return [site.stage(_either, *_values([test, *pair])) for pair in zip(first, second)]
    blocks = [outer.inner(), outer.inner()]
    results = [block.inline(side, operands)[0] for side, block in zip(sides, blocks)]
    changed = list(dict.fromkeys(variable for block in blocks for variable in block.changed_since(outer)))
    then, otherwise = (_graph(block, [], [*own, *map(block.read, changed)]) for block, own in zip(blocks, results))
    outputs = site.fresh(len(then.outputs))
    outer.add("If", site.label, None, _values([test]), outputs, then_branch=then, else_branch=otherwise)
    outer.assigned |= zip(changed, outputs[len(results[0]) :])
    return outputs[: len(results[0])]


def _is_logic(side: Subgraph) -> bool:
    gives_truths = all(x.type_name == "BOOL" and not x.shape for x in side.outputs)
    return gives_truths and all(x.op in _LOGIC and not x.is_custom for x in side.operations)


@structural("WHILE")
def loop(site: Site, *operands: Any, cond_subgraph_index: int = 0, body_subgraph_index: int = 0) -> list[Any]:
    outer, (condition, body) = site.block, map(site.block.lowering.subgraph, (cond_subgraph_index, body_subgraph_index))
    if len(condition.outputs) != 1 or len(body.outputs) != len(operands):
        raise TypeError("its subgraphs do not give what they must")
    (going,), tested = outer.inline(condition, operands)
    trial = outer.inner()  # It only finds out which variables an iteration assigns.
    trial.inline(condition, trial.inline(body, operands)[0])
    if counted := counting(condition, body):
        ends = [x for n, limit in counted.limits for x in (operands[n], outer.value(limit, tested))]
        return _repeated(site, operands, body, trial.changed_since(outer), site.stage(_trip_count, *ends), counted)
    return _repeated(site, operands, body, trial.changed_since(outer), going, condition)


def _repeated(
    site: Site, operands: Sequence[Any], body: Subgraph, variables: list[Variable], bound: str, end: Counting | Subgraph
) -> list[Any]:
    """Make a Loop node. `bound` counts the iterations if it `end`s by counting, or else says whether there are any."""
    outer, block = site.block, site.block.inner()
    counters, lists = (end.counters, end.lists) if isinstance(end, Counting) else ([], {})
    # What the body only passes on is not carried, so that constants stay constants.
    changing = (n for n, x in enumerate(operands) if isinstance(x, str) and body.inputs[n] is not body.outputs[n])
    carried = [n for n in changing if n not in counters and n not in lists]

    iteration, going, *states = inputs = site.fresh(2 + len(carried) + len(variables))
    arguments = dict(enumerate(operands)) | dict(zip(carried, states))
    arguments |= {n: replace(site, block=block).stage(_counter, operands[n], iteration) for n in counters}
    block.assigned |= zip(variables, states[len(carried) :])
    results, names = block.inline(body, list(arguments.values()))
    going = going if isinstance(end, Counting) else block.inline(end, results)[0][0]
    items = [block.value(item, names) for _, item in lists.values()]
    graph = _graph(block, inputs, [going, *(results[n] for n in carried), *map(block.read, variables), *items])

    function, bounds = (counted_loop, [bound, ""]) if isinstance(end, Counting) else (None, ["", bound])
    given = _values([*bounds, *(operands[n] for n in carried), *map(outer.read, variables)])
    outer.add("Loop", site.label, function, given, outputs := site.fresh(len(graph.outputs) - 1), body=graph)
    outer.assigned |= zip(variables, outputs[len(carried) :])
    final = dict(enumerate(operands)) | dict(zip(carried, outputs))
    final |= {n: site.stage(_counter, operands[n], bound) for n in counters}
    for (n, (counter, _)), rows in zip(lists.items(), outputs[len(states) :]):
        final[n] = site.stage(_with_rows, operands[n], operands[counter], rows)
    return list(final.values())


def _graph(block: TfliteBlock, inputs: Sequence[str], outputs: Sequence[Any]) -> OnnxGraph:
    return OnnxGraph(block.nodes, tuple(inputs), _values(outputs), {})


def _values(items: Sequence[Any]) -> tuple[str, ...]:
    if not all(isinstance(item, str) for item in items):
        raise TypeError("the handle of a variable cannot be a condition or a result")
    return tuple(items)


def _trip_count(*ends: Value) -> Value:
    """The arguments come in pairs of a counter's start and its limit."""
    wide = [cast(v.reshape(x, ()), I64) for x in ends]
    distances = [limit - start for start, limit in zip(wide[::2], wide[1::2])]
    return apply(Fn.MAX, reduce(lambda a, b: apply(Fn.MIN, a, b), distances), 0)


def _counter(start: Value, iterations: Value) -> Value:
    steps = v.reshape(cast(iterations, start.dtype), start.shape)
    return steps if scalar(start) == 0 else start + steps


def _with_rows(items: Value, start: Size, rows: Value) -> Value:
    """Return a list after a loop has written these rows, one in each iteration."""
    if (count := rows.shape[0]) == 0:
        return items
    before, written, after = v.split(items, 0, [start, count, items.shape[0] - start - count])
    return v.concat([before, v.reshape(rows, written.shape), after])


def _either(test: Value, first: Value, second: Value) -> Value:
    return apply(Fn.WHERE, v.reshape(test, ()), first, second)
