"""Compiling a graph with loops. What comes before a loop, its body and what comes after are compiled apart, and their
plans are joined into one, in which the body's steps repeat."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusewright.devices.base import Role
from fusewright.graph import Stage, Value, placeholder, topological
from fusewright.graph.loops import Repeated
from fusewright.graph.primitives import Input, Reshape, View
from fusewright.graph.walk import with_operands
from fusewright.index import Index, Shape, Strides, volume
from fusewright.runtime.plan import Around, Plan, Step, TensorType
from fusewright.schedules.common.arguments import Weight

Compiled = tuple[Plan, dict[str, Weight]]


def compile_loops(
    compile: Callable[..., Compiled],
    inputs: Sequence[Value],
    results: Mapping[str, Value],
    strides: Mapping[str, Strides],
) -> Compiled:
    """`compile` takes the same arguments, for a graph without loops."""
    values = topological(results.values())
    repeated = [(x, x.op) for x in values if isinstance(x.op, Repeated)]
    if not repeated:
        return compile(inputs, results, strides=strides)
    loop, operands = repeated[0][1].loop, repeated[0][0].operands
    cut, states = _Cut(inputs, operands), len(loop.rings)
    ends = {op.number: x for x, op in repeated if op.loop is loop}
    names = {n: cut.tensor(x) for n, x in (ends | dict(enumerate(loop.rings))).items()}
    cut.written |= {names[n]: operands[n] for n in range(states)}

    known = dict(zip(loop.captured, cut.later(operands[states:], {})))
    known |= {ring: cut.tensors[names[n]] for n, ring in enumerate(loop.rings)}
    body = dict(zip(names.values(), cut.later([loop.results[n] for n in names], known)))
    # A row is dense, so it need not have its shape. Results of different shapes would each get a kernel.
    body = {name: x.operands[0] if isinstance(x.op, Reshape) else x for name, x in body.items()}
    starts = {n: (loop.iteration + 1) % 2 if n < states else loop.iteration for n in names}
    rows = {name: _row(starts[n], cut.tensors[name], body[name].shape) for n, name in names.items()}
    rest = cut.later(list(results.values()), {x: cut.tensors[names[n]] for n, x in ends.items()})

    given = [*inputs, *cut.tensors.values()]
    before, inside, after = parts = [
        compile(given, cut.written),
        compile_loops(compile, given, body, rows),
        compile_loops(compile, given, dict(zip(results, rest)), strides),
    ]
    flags = (Role.OUTPUT, list(body).index(names[len(loop.results) - 1])) if loop.stops else None

    def around(step: Step) -> Around:
        place = step.buffers.index(flags) if flags in step.buffers else None
        return Around(len(given), loop.name, loop.trips, loop.stops, place)

    steps = tuple(replace(step, loops=(around(step), *step.loops)) for step in inside[0].steps)
    plan = _joined([before[0], replace(inside[0], steps=steps), after[0]], len(inputs))
    return plan, {key: recipe for _, recipes in parts for key, recipe in recipes.items()}


class _Cut:
    """The tensors that pass between the parts. Each is named by its number among the inputs of all of them."""

    def __init__(self, inputs: Sequence[Value], operands: Sequence[Value]) -> None:
        self.first = len(inputs)
        self.tensors: dict[str, Value] = {}
        self.written: dict[str, Value] = {}  # These are written before the loop.
        self.early = {x for x in topological(operands) if x.stage is Stage.RUN and not isinstance(x.op, View | Input)}
        self.passed: dict[Value, Value] = {}

    def tensor(self, like: Value) -> str:
        name = str(self.first + len(self.tensors))
        self.tensors[name] = placeholder(f"<loop tensor {name}>", like.shape, like.dtype)
        return name

    def later(self, roots: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
        """Return the same values, for a part that finds in memory what was computed before the loop."""
        new = dict(known)
        for value in topological(roots, lambda x: x not in self.early and x not in known):
            if value not in known:
                passed = self._passed(value) if value in self.early else None
                new[value] = passed or with_operands(value, [new[x] for x in value.operands])
        return [new[root] for root in roots]

    def _passed(self, value: Value) -> Value:
        if value not in self.passed:
            self.written[name := self.tensor(value)] = value
            self.passed[value] = self.tensors[name]
        return self.passed[value]


def _row(number: Index, tensor: Value, shape: Shape) -> Strides:
    """Unlike the strides of a caller's array, these are symbolic."""
    steps = tuple(volume(shape[axis + 1 :]) for axis in range(len(shape)))
    return Strides(number * volume(tensor.shape[1:]), steps)  # type: ignore[arg-type]


def _joined(plans: Sequence[Plan], inputs: int) -> Plan:
    """Their inputs beyond the first so many go into the workspace, and all but the last plan write only those."""
    auxiliary: list[TensorType] = list(plans[0].inputs[inputs:])
    weights = list(dict.fromkeys(key for plan in plans for key in plan.weights))
    numbers = {key: number for number, key in enumerate(weights)}

    def slot(plan: Plan, role: Role, number: int) -> tuple[Role, int]:
        if role is Role.WORKSPACE:
            return role, len(auxiliary) + number
        if role is Role.WEIGHT:
            return role, numbers[plan.weights[number]]
        if role is Role.OUTPUT and plan is not plans[-1]:
            role, number = Role.INPUT, int(list(plan.outputs)[number])
        return (Role.WORKSPACE, number - inputs) if role is Role.INPUT and number >= inputs else (role, number)

    steps: list[Step] = []
    for plan in plans:
        steps += [replace(step, buffers=tuple(slot(plan, *x) for x in step.buffers)) for step in plan.steps]
        auxiliary += plan.auxiliary
    return Plan(
        tuple(steps),
        plans[0].inputs[:inputs],
        plans[-1].outputs,
        tuple(auxiliary),
        tuple(weights),
        {key: names for plan in plans for key, names in plan.modules.items()},
        {name: source for plan in plans for name, source in plan.sources.items()},
        {code: message for plan in plans for code, message in plan.faults.items()},
    )
