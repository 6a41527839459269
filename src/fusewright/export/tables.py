"""A plan as the %Table of library.ll: the driver's steps, with each number worked out from the sizes of a run."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from fusewright.devices.base import Launch, Repetition, Role
from fusewright.devices.cpu.records import StepWords
from fusewright.export.contents import Contents, Origin
from fusewright.export.module import Number, TableWriter, Word, evaluated, greatest, least, rounded_up
from fusewright.export.weights import WeightsFile
from fusewright.index import Expr, Index, Var
from fusewright.machines.hardware import CACHE_LINE
from fusewright.runtime.plan import Plan, Step, TensorType
from fusewright.runtime.workspace import ALIGNMENT, Slot, lives_in, slots_for


class Base(IntEnum):
    """`@take_steps` sets the bases in this order."""

    ZERO, FAULTS, WORKSPACE, WEIGHTS, STATE, NEXT_STATE, TABLE, DEVICE, FIRST_ARRAY = range(9)


class Place(NamedTuple):
    base: int
    offset: Number = 0


def call(function: str, *arguments: Place | Number, tasks: Number = 1, **others: Any) -> Launch:
    """The driver hands every function its arguments in the same way, be it a kernel or one of the library's."""
    places: Any = tuple(x if isinstance(x, Place) else Place(Base.ZERO, x) for x in arguments)
    return Launch((function,), tasks, 1, 0, places, **{"sizes": ()} | others)  # type: ignore[arg-type]


def words_of(steps: Sequence[Launch], first_iteration: int) -> list[Word]:
    return StepWords(steps, first_iteration, lambda place: place).words


class Table(ABC):
    """The kind of device decides what becomes of the plan's own steps."""

    def __init__(self, name: str, contents: Contents, weights: WeightsFile, plan: Plan) -> None:
        self.writer, self.contents, self.weights, self.plan = TableWriter(name), contents, weights, plan
        sizes: dict[str, Number] = {size: self.writer.size(n) for n, size in enumerate(contents.sizes)}
        self._shapes = {
            name: [sizes[n] if isinstance(n, str) else n for n in info.shape or ()]
            for name, info in contents.all_inputs.items()
        }
        self._variables: dict[str, Number] = {}
        self._conditions = [*self._matched(), *map(self.value, plan.guards)]
        self.workspace_bytes: Number = 0
        self.scratch_bytes: Number = 0  # Each thread has this many.

        arrays = {name: Place(Base.FIRST_ARRAY + n) for n, name in enumerate(contents.inputs)}
        self.inputs = [arrays.get(name) or Place(Base.STATE, weights.state[name]) for name in contents.all_inputs]
        self.result_types = list(plan.outputs.values())
        first_output = Base.FIRST_ARRAY + len(contents.inputs)
        self._first_iteration = first_output + len(contents.outputs)
        self._deliveries = [
            *((Place(first_output + n), contents.origins[name]) for n, name in enumerate(contents.outputs)),
            *((Place(Base.NEXT_STATE, weights.state[x]), contents.origins[y]) for x, y in contents.state.items()),
        ]
        # A result that one output takes whole is written there. Any other waits in the workspace.
        uses = Counter(number for _, origin in self._deliveries for number in origin[:2])
        direct = {x.result: place for place, x in self._deliveries if x.length is None and uses[x.result] == 1}
        self.results = [direct.get(n) or self.reserve(self.bytes_of(x)) for n, x in enumerate(self.result_types)]

    @abstractmethod
    def steps(self) -> list[Launch]:
        """List the steps that take the plan from `inputs` to `results`."""

    def _matched(self) -> Iterator[Number]:
        """Give the plan's variables their values, as `Signature.match` does. Nothing yielded may be negative."""
        others = []
        for x, size in zip(self.plan.signature.numbers, (n for shape in self._shapes.values() for n in shape)):
            if isinstance(x, Expr) and isinstance(var := x.atom, Var) and var.name not in self._variables:
                self._variables[var.name] = size
                yield from (size - var.lo, var.hi - size)
            else:
                others.append((x, size))
        for x, size in others:
            yield from () if (expected := self.value(x)) == size else (expected - size, size - expected)

    def value(self, x: Index) -> Number:
        return evaluated(x, self._variables)

    def bytes_of(self, tensor: TensorType) -> Number:
        return greatest(0, math.prod(map(self.value, tensor.shape), start=tensor.element.itemsize))

    def if_launched(self, step: Step, number: Number) -> Number:
        """0 at sizes for which the step is not the one chosen among its alternatives."""
        return number * greatest(0, least(self.value(step.workgroups), 1))

    def auxiliary_bytes(self) -> list[Number]:
        used: list[Number] = [0] * len(self.plan.auxiliary)
        for step in self.plan.steps:
            for number in (number for role, number in step.buffers if role is Role.WORKSPACE):
                used[number] = greatest(used[number], self.if_launched(step, 1))
        return [self.bytes_of(tensor) * flag for tensor, flag in zip(self.plan.auxiliary, used)]

    def reserve(self, size: Number) -> Place:
        start, self.workspace_bytes = self.workspace_bytes, self.workspace_bytes + rounded_up(size, ALIGNMENT)
        return Place(Base.WORKSPACE, start)

    def slots(self, most_bytes: float = math.inf) -> list[Slot]:
        """Which intermediate tensors share memory is settled at typical sizes, and how much they take by each run."""
        variables = self.plan.signature.variables
        typical = {var.name: min(max(self.contents.examples[var.name], var.lo), var.hi) for var in variables}
        sizes = [int(min(max(1, tensor.spec(typical).nbytes), most_bytes)) for tensor in self.plan.auxiliary]
        return slots_for(lives_in(self.plan.steps), sizes)

    def sizes_and_loops(self, step: Step, *more: Number) -> dict[str, Any]:
        """The driver supplies the iterations among a step's sizes."""
        places, iterations = {name: n for n, name in enumerate(step.sizes)}, {loop.iteration for loop in step.loops}
        loops = [Repetition(x.number, self.value(x.trips), places.get(x.iteration), x.flags) for x in step.loops]  # type: ignore[arg-type]
        sizes = [0 if name in iterations else self._variables[name] for name in step.sizes]
        return {"sizes": (*sizes, *more), "loops": tuple(loops)}

    def _delivered(self, target: Place, origin: Origin) -> Launch:
        source, tensor = self.results[origin.result], self.result_types[origin.result]
        if origin.length is None:
            return call("copy", target, source, self.bytes_of(tensor))
        axis, position = origin.axis % len(tensor.shape), target.base - Base.FIRST_ARRAY
        record = Place(Base.TABLE, 8 * (2 + position * (2 + self.contents.most_axes)))
        rows = math.prod(map(self.value, tensor.shape[:axis]))
        item = self.bytes_of(TensorType(tensor.shape[axis + 1 :], tensor.dtype))
        return call("trim", target, source, self.results[origin.length], record, axis, rows, item)

    def _record(self, shape: Sequence[Number], itemsize: int) -> list[Number]:
        return [math.prod(shape, start=itemsize), len(shape), *shape, *[0] * (self.contents.most_axes - len(shape))]

    def written(self) -> tuple[str, int]:
        """Return the function that fills in the table, and the table's bytes."""
        steps = self.steps()
        steps += [self._delivered(place, x) for place, x in self._deliveries if place != self.results[x.result]]
        words: list[Word] = [rounded_up(self.scratch_bytes, CACHE_LINE), self.workspace_bytes]
        for name, info in self.contents.inputs.items():
            words += self._record(self._shapes[name], info.dtype.itemsize)
        for name, info in self.contents.outputs.items():
            shape = self.result_types[self.contents.origins[name].result].shape
            words += self._record(list(map(self.value, shape)), info.dtype.itemsize)
        words += words_of(steps, self._first_iteration)
        return self.writer.source(words, self._conditions), 8 * len(words)


class CpuTable(Table):
    def steps(self) -> list[Launch]:
        places = {
            Role.INPUT: self.inputs,
            Role.OUTPUT: self.results,
            Role.WEIGHT: [Place(Base.WEIGHTS, self.weights.places[key][0]) for key in self.plan.weights],
            Role.WORKSPACE: self._laid_out(),
            Role.FAULTS: [Place(Base.FAULTS)],
        }
        steps = []
        for step in self.plan.steps:
            buffers, tasks = [places[role][number] for role, number in step.buffers], self.value(step.workgroups)
            self.scratch_bytes = greatest(self.scratch_bytes, self.if_launched(step, self.value(step.shared_bytes)))
            steps.append(call(step.kernel, *buffers, tasks=tasks, **self.sizes_and_loops(step)))
        return steps

    def _laid_out(self) -> list[Place]:
        """Lay the tensors out as `pack` does, with the slots in the order that they have at typical sizes."""
        sizes, bottom = self.auxiliary_bytes(), self.workspace_bytes
        places, ends = [Place(Base.WORKSPACE)] * len(sizes), list[tuple[int, Number]]()
        for slot in sorted(self.slots(), key=lambda slot: slot.start):
            start = greatest(*[end for busy, end in ends if busy & slot.busy] or [bottom])
            room = rounded_up(greatest(*(sizes[number] for number in slot.tensors)), ALIGNMENT)
            for number in slot.tensors:
                places[number] = Place(Base.WORKSPACE, start + (room - sizes[number]) // (2 * ALIGNMENT) * ALIGNMENT)
            ends.append((slot.busy, start + room))
        self.workspace_bytes = greatest(bottom, *(end for _, end in ends))
        return places
