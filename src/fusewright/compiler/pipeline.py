"""The whole pipeline: graph, passes, fusion, schedules, source, plan."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fusewright.collecting import collect_young
from fusewright.compiler.alternatives import Ladder
from fusewright.compiler.faults import fault_messages
from fusewright.compiler.kernels import (
    KernelSource,
    arithmetic_of,
    elements_used,
    label_of,
    origins_of,
    structure_of,
    values_of,
    write,
)
from fusewright.compiler.observers import show
from fusewright.compiler.writing import Assignment, Writing
from fusewright.devices.base import Device, Role
from fusewright.errors import UnsupportedError
from fusewright.fusion.chains import Chain, link
from fusewright.fusion.demands import check_demands
from fusewright.fusion.layout import Layouts
from fusewright.fusion.partition import regions_of
from fusewright.fusion.precision import wide_values, with_narrow_weights
from fusewright.fusion.target import Target
from fusewright.graph import Value, originating, topological
from fusewright.graph.primitives import Copy, Scatter
from fusewright.index import Index, Strides, minimum, size_hint, volume
from fusewright.passes.pipeline import optimize
from fusewright.runtime.loader import module_key
from fusewright.runtime.plan import Plan, Step, TensorType
from fusewright.schedules.choose import candidates
from fusewright.schedules.common.arguments import Argument, Context, FaultCode, Faults, Weight
from fusewright.schedules.common.chain import ChainSchedule
from fusewright.schedules.common.schedule import Schedule


@dataclass(frozen=True)
class TuningTask:
    """One distinct kernel of a model, and the ways to run it, best estimate first."""

    key: str
    chain: Chain
    schedules: Sequence[Schedule]


Choose = Callable[[Sequence[TuningTask]], Sequence[Schedule]]


def best_estimates(tasks: Sequence[TuningTask]) -> Sequence[Schedule]:
    return [task.schedules[0] for task in tasks]


def estimated_apart(whole: TuningTask, stages: Iterable[TuningTask]) -> bool:
    if not whole.schedules:  # Under the hints of other sizes, its rows may not fit.
        return True
    chained = whole.schedules[0]
    return isinstance(chained, ChainSchedule) and chained.loses_to(task.schedules[0] for task in stages)


class Partition:
    """A graph cut into chains, before any schedule is chosen."""

    def __init__(
        self, results: Mapping[str, Value], target: Target, strides: Mapping[str, Strides] | None = None
    ) -> None:
        """`strides` are those of the callers' own arrays for the results."""
        self.outputs: dict[str, Value] = {}
        show("as traced", traced := list(results.values()))
        for name, value in zip(results, optimize(traced, target, lambda name, graph: show(f"after {name}", graph))):
            if isinstance(value.op, Scatter) and value.op.in_place:
                self.outputs[name] = value
                continue
            with originating(value.origin):  # Even an input, a constant or a second name for a result is written out.
                self.outputs[name] = Value(Copy((strides or {}).get(name)), (value,), value.shape, value.dtype)
        roots = list(self.outputs.values())
        linked = link(regions_of(roots, target.hardware, target.fuse), roots, target)
        check_demands(linked)
        everything = topological(roots)
        self.context = Context(
            target.hardware,
            target.precision,
            target.fuse,
            layouts=Layouts(everything),
            outputs=frozenset(roots),
            wide=wide_values(everything, target.precision) if target.precision else frozenset(),
            weight_precision=target.weight_precision,
            narrow_weights=with_narrow_weights(everything) if target.weight_precision else frozenset(),
        )
        self._values = cache(values_of)
        self._tasks: dict[Chain | str, TuningTask] = {}  # A task is found both by its chain and by its key.
        self.chains = [part for chain in linked for part in self._schedulable(chain)]

    def _schedulable(self, chain: Chain) -> list[Chain]:
        """Fusion only estimates the shared memory that a chain needs. One that no schedule has room for is cut."""
        if len(chain.stages) == 1 or self.task_of(chain).schedules:
            return [chain]
        if chain.stages[0].kernels:
            raise UnsupportedError(
                f"one_kernel: the rows that {chain.stages[-1].anchors[0].origin} reads do not fit in shared memory; "
                "end the block before it"
            )
        return chain.apart

    @property
    def possible_chains(self) -> list[Chain]:
        """Each chain, and after it its stages if they may run apart."""
        return [form for chain in self.chains for form in (chain, *chain.apart * chain.optional)]

    def task_of(self, chain: Chain) -> TuningTask:
        if chain not in self._tasks:
            if (key := structure_of(chain, self._values(chain), self.context)) not in self._tasks:
                self._tasks[key] = TuningTask(key, chain, candidates(chain, self.context))
                collect_young()
            self._tasks[chain] = self._tasks[key]
        return self._tasks[chain]

    def afresh(self, chain: Chain) -> TuningTask:
        """Make the chain's task again under the present hints."""
        return TuningTask("", chain, candidates(chain, self.context))

    def moved(self, kernel: KernelSource, chain: Chain) -> KernelSource:
        """Return a kernel that was written for a chain's task, on that chain's own values."""
        return kernel.moved(dict(zip(self._values(self.task_of(chain).chain), self._values(chain))))

    def check_sharing(self, chain: Chain, schedule: Schedule, device: Device) -> None:
        """Write a chain's kernel afresh, and check that it is the one that the chain shares with an earlier one."""
        if chain is not self.task_of(chain).chain:
            twin = next((x for x in candidates(chain, schedule.context) if x.name == schedule.name), None)
            same = twin and write(twin, device) == self.moved(write(schedule, device), chain)
            assert same, f"{schedule.name} depends on something that `structure_of` does not list"


def compile_graph(
    inputs: Sequence[Value],
    partition: Partition,
    device: Device,
    choose: Choose = best_estimates,
    splits: Callable[[TuningTask, Iterable[TuningTask]], bool] = estimated_apart,
    with_alternatives: bool = False,
    writing: Writing | None = None,
) -> tuple[Plan, dict[str, Weight]]:
    """Return a plan, and how to make its weights. `splits` says whether a chain's stages run apart."""
    task_of = partition.task_of

    def forms(chain: Chain) -> Iterator[tuple[Chain, Index]]:
        """Return the chain or its stages, each with an expression that is 1 for the sizes at which it runs."""
        apart = chain.optional and splits(task_of(chain), map(task_of, chain.apart))
        spans: Iterable[tuple[bool, Index]] = [(apart, 1)]
        may_change = with_alternatives and chain.optional and device.hardware.simt
        if may_change and len((ladder := Ladder(chain, device.hardware)).rungs) > 1:
            answers = ladder.switch(
                lambda: estimated_apart(partition.afresh(chain), map(partition.afresh, chain.apart))
            )
            spans = ladder.spans([answer if rung.sizes else apart for rung, answer in zip(ladder.rungs, answers)])
        return ((part, runs) for cut, runs in spans for part in (chain.apart if cut else [chain]))

    chains = [form for chain in partition.chains for form in forms(chain)]
    uses: dict[str, set[Index]] = defaultdict(set)
    for chain, in_form in chains:
        uses[task_of(chain).key].add(in_form)
    tasks = list({task.key: task for task in (task_of(chain) for chain, _ in chains)}.values())
    chosen = {task.key: usual for task, usual in zip(tasks, choose(tasks))}
    wanted = {key: sum(spans) if with_alternatives else None for key, spans in uses.items()}
    assignments = [Assignment(task.key, task.chain, chosen[task.key], wanted[task.key]) for task in tasks]
    written = dict(zip(chosen, (writing or Writing({}))(assignments, device)))
    for chain, _ in chains if os.environ.get("FUSEWRIGHT_CHECK_SHARING") else ():
        partition.check_sharing(chain, chosen[task_of(chain).key], device)
    kernels = [
        (chain, replace(partition.moved(kernel, chain), workgroups=kernel.workgroups * in_form * runs))
        for chain, in_form in chains
        for kernel, runs in written[task_of(chain).key]
    ]
    return assemble(kernels, inputs, partition.outputs, partition.context, device)


def assemble(
    kernels: Sequence[tuple[Chain, KernelSource]],
    inputs: Sequence[Value],
    outputs: Mapping[str, Value],
    context: Context,
    device: Device,
) -> tuple[Plan, dict[str, Weight]]:
    """Number the tensors that the kernels use, and gather the kernels into modules."""
    slots: dict[Argument, tuple[Role, int]] = {Faults(): (Role.FAULTS, 0)}
    slots |= {value: (Role.INPUT, number) for number, value in enumerate(inputs)}
    slots |= {value: (Role.OUTPUT, number) for number, value in enumerate(outputs.values())}
    auxiliary: list[Value] = []
    weights: dict[str, tuple[int, Weight]] = {}
    faults: dict[int, str] = {}

    def slot(argument: Argument) -> tuple[Role, int]:
        if argument not in slots:
            if isinstance(argument, Weight):
                slots[argument] = Role.WEIGHT, weights.setdefault(argument.key, (len(weights), argument))[0]
            elif isinstance(argument, Value):
                slots[argument] = Role.WORKSPACE, len(auxiliary)
                auxiliary.append(argument)
        return slots[argument]

    def tensor(value: Value) -> TensorType:
        return TensorType(value.shape, context.stored_type(value).name)

    def step(chain: Chain, kernel: KernelSource, origins: tuple[tuple[str, str], ...]) -> Step:
        if FaultCode() in kernel.arguments:
            code, messages = fault_messages(chain, origins, context)
            kernel = replace(kernel, arguments=tuple(code if isinstance(x, FaultCode) else x for x in kernel.arguments))
            faults.update(messages)
        touched = [(x, context.stored_type(x)) for x in kernel.arguments if isinstance(x, Value)]
        touched += [(x.stored, x.dtype) for x in kernel.arguments if isinstance(x, Weight)]
        traffic = sum(elements_used(x, chain) * dtype.itemsize for x, dtype in touched)
        # Open sizes may leave a kernel nothing to store, and then it must not read anything either.
        workgroups = kernel.workgroups * minimum(1, sum(dict.fromkeys(volume(x.shape) for x in chain.stored)))
        launch = workgroups, kernel.threads, kernel.shared_bytes, tuple(map(slot, kernel.arguments)), kernel.sizes
        work = origins, chain.stages[0].reason, arithmetic_of(chain), traffic
        packed = (volume(x.stored.shape) * x.dtype.itemsize for x in kernel.arguments if isinstance(x, Weight))
        notes = tuple(map(label_of, kernel.arguments)), tuple(map(size_hint, packed))
        return Step(kernel.name, *launch, *work, kernel.images, (), *notes, kernel.tensor_maps)

    kernels = [(chain, kernel) for chain, kernel in kernels if kernel.workgroups != 0 and kernel.arguments]
    steps = tuple(step(*kernel, origins) for kernel, origins in zip(kernels, origins_of([c for c, _ in kernels])))
    sources = {kernel.name: kernel.source for _, kernel in kernels}
    names, size = list(sources), device.kernels_per_module
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    modules = {module_key(device, [sources[name] for name in batch]): batch for batch in batches}
    tensors = (
        tuple(map(tensor, inputs)),
        {name: tensor(x) for name, x in outputs.items()},
        tuple(map(tensor, auxiliary)),
    )
    recipes = {key: weight for key, (_, weight) in weights.items()}
    return Plan(steps, *tensors, tuple(weights), modules, sources, faults), recipes
