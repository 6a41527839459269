"""From a source to its plans. A warm start never imports this."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fusewright.collecting import collecting_seldom, memoised
from fusewright.compiler import writers
from fusewright.compiler.coverage import Coverage
from fusewright.compiler.kernels import write
from fusewright.compiler.loops import Compiled, compile_loops
from fusewright.compiler.observers import is_observed
from fusewright.compiler.pipeline import Partition, TuningTask, compile_graph
from fusewright.compiler.tracing import SizeError, Trace, tightened, trace
from fusewright.compiler.tuner import Tuner
from fusewright.compiler.writing import Writing, Written
from fusewright.devices.base import Device
from fusewright.errors import ModelError
from fusewright.fusion.target import Target
from fusewright.graph import Value, topological
from fusewright.graph.value import current_origin
from fusewright.index import Strides, guards, volume
from fusewright.runtime.loader import Loaded, Loader, Loading
from fusewright.runtime.options import Options
from fusewright.runtime.signature import Request, Signature, Sizes, value_of
from fusewright.runtime.source import Source
from fusewright.schedules.choose import candidates
from fusewright.schedules.common.schedule import Schedule

log = logging.getLogger(__name__)

# A graph of so few values may have this many plans with simple addresses before a branchless one takes what is left.
SMALL_GRAPH, PLANS_OF_A_SMALL_GRAPH = 200, 2


def compile(source: Source, signature: Signature, target: Target, device: Device) -> Compiled:
    """Return the plan that the estimates favour, and how to make its weights. It depends on nothing but the arguments,
    and of the device only on how that prints a kernel."""

    def without_loops(
        inputs: Sequence[Value], results: Mapping[str, Value], strides: Mapping[str, Strides] | None = None
    ) -> Compiled:
        return compile_graph(inputs, Partition(results, target, strides), device)

    return _lowered(trace(source, signature), without_loops)


def _lowered(traced: Trace, without_loops: Callable[..., Compiled], branchless: bool = False) -> Compiled:
    with guards.recording(lambda: str(current_origin()), branchless) as assumed:
        plan, weights = compile_loops(without_loops, traced.inputs, traced.results, traced.strides)
    traced.guards.update(assumed | traced.guards)
    return replace(plan, signature=traced.signature, guards=tuple(traced.guards)), weights


@dataclass(frozen=True)
class _Case:
    """Sizes that need a plan of their own."""

    point: Sizes
    guards: guards.Guards  # These are over the variables of the request.
    signature: Signature  # The guards have tightened this.
    branchless: bool
    traced: Trace | None  # The trace is kept only if tightening has changed nothing.


@memoised
def _written_for(loader: Loader) -> dict[object, Written]:
    return {}


class Builder:
    """Compiles with the schedules that the tuner has found, as far as the driver accepts them, and loads the result."""

    def __init__(self, options: Options, loader: Loader) -> None:
        self._loader, self._device, self._tune = loader, loader.device, options.tune
        self._target = Target.of(loader.device.hardware, options.narrow_type, options.fuse, options.float8)
        self._tuner = Tuner(loader.device, loader.cache)
        self._refused: dict[str, int] = {}  # This has the most threads for each kernel that was too large, by name.

    @collecting_seldom()
    def build(self, source: Source, request: Request) -> list[Loaded]:
        log.info("compiling for %s", [list(shape) for shape in request.signature.shapes])
        if not request.whole:
            example = dict(request.example)
            try:
                return [self._load(source, _case(source, request.signature, example, False, {})[0])]
            except SizeError:
                if example:  # The same fault is then told in the call's own numbers.
                    trace(source, request.signature.map(lambda x: value_of(x, example)))
                raise
        coverage, plans = Coverage(request.signature, dict(request.example)), list[Loaded]()
        # Tracing comes first, since it is quick and tells whether there is any hope. Compiling seldom adds a guard.
        while cases := list(_cases(source, request.signature, coverage, bool(plans))):
            for case in cases:
                count = len(case.guards)
                plans.append(self._load(source, case))
                if len(case.guards) > count:
                    coverage.look_again(case.point, case.guards, case.signature)
        return plans

    def _load(self, source: Source, case: _Case) -> Loaded:
        traced = case.traced or trace(source, case.signature, case.branchless)
        before = set(traced.guards)
        # Only once a kernel is built does the driver say whether it has the registers for its workgroup.
        while True:
            with self._loader.loading() as loading:
                without_loops = partial(self._without_loops, loading, not (case.branchless or self._refused))
                plan, weights = _lowered(traced, without_loops, case.branchless)
                loaded = loading.finish(replace(plan, tuning=self._tuner.remembered), weights)
            assert loaded
            if not (oversized := loaded.oversized(self._device)):
                case.guards.update({x: guard for x, guard in traced.guards.items() if x not in before})
                return loaded
            log.info("scheduling again with smaller workgroups: %s", oversized)
            self._refused |= oversized

    def _without_loops(
        self,
        loading: Loading,
        with_alternatives: bool,
        inputs: Sequence[Value],
        results: Mapping[str, Value],
        strides: Mapping[str, Strides] | None = None,
    ) -> Compiled:
        partition = Partition(results, self._target, strides)
        if self._tune:
            self._tuner.tune(partition)
        writing = Writing(_written_for(self._loader), loading.start_kernel)
        return compile_graph(
            inputs, partition, self._device, self._choose, self._tuner.splits, with_alternatives, writing
        )

    def _choose(self, tasks: Sequence[TuningTask]) -> list[Schedule]:
        return list(map(self._accepted, tasks, self._tuner(tasks)))

    def _accepted(self, task: TuningTask, schedule: Schedule) -> Schedule:
        while self._refused and (most := self._refused.get(write(schedule, self._device).name)):
            smaller = replace(schedule.hardware, max_threads=1 << most.bit_length() - 1)
            schedule = candidates(task.chain, replace(schedule.context, hardware=smaller))[0]
        return schedule


def _case(
    source: Source, signature: Signature, point: Sizes, branchless: bool, made: guards.Guards
) -> tuple[_Case, Trace]:
    traced = trace(source, signature.traced_at(point), branchless, made)
    if not is_observed() and len(topological(traced.results.values())) > SMALL_GRAPH:
        writers.start()  # They take about as long as the passes.
    tight = tightened(traced.signature, made)
    return _Case(point, made, tight, branchless, traced if tight == traced.signature else None), traced


def _cases(source: Source, signature: Signature, coverage: Coverage, late: bool) -> Iterator[_Case]:
    """Each setting of the model's flags is as likely as another, and so has its own claim to simple addresses."""
    allowances: dict[tuple[int, ...], int] = {}
    for point in coverage:
        flags, made = tuple(point[var.name] for var in signature.variables if var.hi == 1), guards.Guards()
        try:
            case, traced = _case(source, signature, point, False, made)
            small = len(topological(traced.results.values())) <= SMALL_GRAPH
            if not small and coverage.passes_over(point, made):
                continue
            if late or allowances.setdefault(flags, PLANS_OF_A_SMALL_GRAPH if small else 1) < 1:
                case, traced = _case(source, signature, point, True, made := guards.Guards())
        except ModelError as error:
            coverage.refused(point, made, error)
            continue
        log.info("a plan is needed for sizes like %s", point)
        allowances[flags] = allowances.get(flags, 0) - 1
        coverage.served(point, made, case.signature, [volume(x.shape) for x in traced.results.values()], not small)
        yield case
