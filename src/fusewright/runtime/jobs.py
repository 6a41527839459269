"""Giving a plan's sizes their values. A growing cache brings new ones on every call, so little is worked out twice."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from fusewright.devices.base import Job, Launch, Operand, Repetition, Role, Spec
from fusewright.index.evaluator import evaluator
from fusewright.runtime.plan import Plan, Step
from fusewright.runtime.recent import Recent
from fusewright.runtime.signature import Sizes, value_of
from fusewright.runtime.workspace import Lives, lives_in, pack, rounded_up

MAX_LAYOUTS = 64
BRIEF_WORKGROUPS, BRIEF_FLOPS, BRIEF_BYTES = 4, 200_000, 1 << 16  # Such a kernel takes a microsecond or two.

_T = TypeVar("_T")


class _Layout(NamedTuple):
    workspace_bytes: int
    # These are for the steps that run. Jobs share those that do not vary, so a GPU need not patch them.
    launches: list[Launch]
    # The other launches, in which only the buffers are complete, are listed with their steps' positions.
    varying: list[tuple[int, int]]


class Jobs:
    """The jobs of one plan. Those for sizes close to each other have the same tuples of buffers."""

    def __init__(self, plan: Plan, functions: Mapping[str, Any], weights: Sequence[Any]) -> None:
        self._plan, self._functions = plan, functions
        self._first_iterations = {loop.iteration: 0 for step in plan.steps for loop in step.loops}
        self._workgroups = evaluator(step.workgroups for step in plan.steps)
        rooms = [*(tensor.nbytes for tensor in plan.auxiliary), *(step.shared_bytes for step in plan.steps)]
        self._rooms, self._arguments = _Distinct(rooms), _Distinct(tuple(step.sizes) for step in plan.steps)
        self._bytes = evaluator(self._rooms.items)
        self._tensors = _Distinct((*plan.inputs, *plan.outputs.values()))
        self._extents = evaluator(extent for tensor in self._tensors.items for extent in tensor.shape)
        # Only the operands in the workspace differ between layouts.
        self._operands = [
            [Operand(role, weights[n] if role is Role.WEIGHT else n) for role, n in step.buffers] for step in plan.steps
        ]
        self._pieces = [[(i, n) for i, (role, n) in enumerate(x.buffers) if role is Role.WORKSPACE] for x in plan.steps]
        self._layouts: Recent[object, _Layout] = Recent(MAX_LAYOUTS)
        self._lives: Recent[object, Lives] = Recent(MAX_LAYOUTS)

    def at(self, sizes: Sizes) -> Job:
        sizes = {**sizes, **self._first_iterations}
        workgroups, plan = self._workgroups(sizes), self._plan
        running = tuple([position for position, count in enumerate(workgroups) if count > 0])
        key = running, tuple(map(max, self._bytes(sizes), self._bytes(rounded_up(sizes))))
        layout = self._layouts.get(key) or self._layouts.put(key, self._lay_out(*key))
        arguments = self._arguments.each([tuple([sizes[name] for name in names]) for names in self._arguments.items])
        launches = layout.launches.copy()
        for place, n in layout.varying:
            x = launches[place]
            launches[place] = Launch(
                x.function, workgroups[n], x.threads, x.shared_bytes, x.buffers, arguments[n], x.images
            )
            if maps := x.tensor_maps:
                launches[place].tensor_maps = tuple((i, m.resized(lambda x: value_of(x, sizes))) for i, m in maps)
        for launch, step in zip(launches, map(plan.steps.__getitem__, running)) if self._first_iterations else ():
            places = {name: place for place, name in enumerate(step.sizes)}
            launch.loops = tuple(
                Repetition(x.number, value_of(x.trips, sizes), places.get(x.iteration), x.flags) for x in step.loops
            )
        extents = iter(self._extents(sizes))
        specs = self._tensors.each([Spec(tuple(islice(extents, len(x.shape))), x.element) for x in self._tensors.items])
        count = len(plan.inputs)
        brief = all(_is_brief(plan.steps[n], workgroups[n], sizes) for n in running)
        return Job(tuple(launches), specs[:count], specs[count:], layout.workspace_bytes, plan.faults, brief)

    def _lay_out(self, running: tuple[int, ...], distinct_rooms: Sequence[int]) -> _Layout:
        steps, rooms = self._plan.steps, self._rooms.each(distinct_rooms)
        lives = self._lives.get(running) or self._lives.put(running, lives_in([steps[n] for n in running]))
        offsets, workspace_bytes = pack(lives, rooms)
        placed = {number: Operand(Role.WORKSPACE, offset, rooms[number]) for number, offset in offsets.items()}
        launches, varying, shared_bytes = list[Launch](), [], rooms[len(self._plan.auxiliary) :]
        for n in running:
            buffers, step = self._operands[n].copy(), steps[n]
            for place, number in self._pieces[n]:
                buffers[place] = placed[number]
            if step.sizes or step.loops or not isinstance(count := step.workgroups, int):
                varying.append((len(launches), n))
                count = 0
            function = self._functions[step.kernel]
            arguments = tuple(buffers), (), step.images, (), step.tensor_maps
            launches.append(Launch(function, count, step.threads, shared_bytes[n], *arguments))
        return _Layout(workspace_bytes, launches, varying)


def _is_brief(step: Step, workgroups: int, sizes: Sizes) -> bool:
    if workgroups not in range(2, BRIEF_WORKGROUPS + 1):
        return workgroups == 1
    return value_of(step.bytes, sizes) <= BRIEF_BYTES and value_of(step.flops, sizes) <= BRIEF_FLOPS


class _Distinct(Generic[_T]):
    """A model's layers have much in common."""

    def __init__(self, items: Iterable[_T]) -> None:
        numbers: dict[_T, int] = {}
        self._numbers = [numbers.setdefault(item, len(numbers)) for item in items]
        self.items = list(numbers)

    def each(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """Given a result for each distinct item, return one for every item."""
        return tuple(map(results.__getitem__, self._numbers))
