"""Writing a plan's kernels: each only once in a compilation, and on several cores where there are many."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from fusewright.collecting import collect_young, memoised
from fusewright.compiler import writers
from fusewright.compiler.alternatives import afresh, alternatives
from fusewright.compiler.kernels import KernelSource, Printer, values_of, write
from fusewright.compiler.observers import is_observed
from fusewright.devices.base import Device
from fusewright.fusion.chains import Chain
from fusewright.index import Index, guards, variables
from fusewright.runtime.background import Background
from fusewright.schedules.common.schedule import Schedule

Kernels = list[tuple[KernelSource, Index]]  # Each comes with an expression that is 1 for the sizes at which it runs.


class Assignment(NamedTuple):
    key: str  # This identifies the chain's structure.
    chain: Chain
    usual: Schedule
    wanted: Index | None  # If there are to be alternatives, `alternatives` is given this.


class _Written(NamedTuple):
    """It refers to the chain's values by their positions, and so holds on to no graph."""

    kernels: Kernels
    guards: guards.Guards


def write_all(assignments: Sequence[Assignment], device: Device, on_written: Callable[[str], None]) -> list[Kernels]:
    known, settings, printer = _written_for(device), guards.settings(), Printer(device.description, device.print)
    keys = [(_identity(assignment), settings) for assignment in assignments]
    pending = deque(pair for pair in zip(keys, assignments) if pair[0] not in known)

    def keep(key: object, written: _Written) -> None:
        known[key] = written
        for kernel, _ in written.kernels:
            on_written(kernel.source)

    def delegate(graph: writers.SharedGraph) -> None:
        for key, assignment in _taken(pending):
            if written := graph.call(_write, assignment._replace(usual=afresh(assignment.usual)), printer, settings):
                keep(key, written)

    # An observer wants to see each kernel, and a method would bring its whole device along.
    if len(pending) > writers.FEW_KERNELS and not (is_observed() or hasattr(device.print, "__self__")):
        for key, assignment in _taken(pending, writers.start):
            keep(key, _write(assignment, printer, settings))
        if pending:
            graph = writers.SharedGraph(assignments[0].usual.context)
            with Background(writers.count()) as threads:
                try:
                    for future in [threads.submit(delegate, graph) for _ in range(writers.count())]:
                        future.result()
                finally:
                    pending.clear()
    results = []
    for key, assignment in zip(keys, assignments):
        if key not in known:  # Whatever went wrong in another process goes wrong here too, and then says why.
            keep(key, _write(assignment, printer, settings))
        guards.assume_all(known[key].guards)
        values = dict(enumerate(values_of(assignment.chain)))
        results.append([(kernel.moved(values), runs) for kernel, runs in known[key].kernels])
    return results


def _taken(
    pending: deque[tuple[object, Assignment]], enough: Callable[[], bool] = bool
) -> Iterator[tuple[object, Assignment]]:
    with suppress(IndexError):
        while not enough():
            yield pending.popleft()


@memoised
def _written_for(device: Device) -> dict[object, _Written]:
    """The pieces of a model have many kernels in common, and so do its plans."""
    return {}


def _identity(assignment: Assignment) -> object:
    """The structure knows sizes only by their names."""
    key, chain, usual, wanted = assignment
    sizes = variables(*(x for value in values_of(chain) for x in (*value.shape, *value.op.indices)))
    return key, sizes, type(usual), usual.name, usual.hardware, usual.context.fuse, wanted


def _write(assignment: Assignment, printer: Printer, settings: guards.Settings) -> _Written:
    _, chain, usual, wanted = assignment
    positions, kernels = {value: position for position, value in enumerate(values_of(chain))}, Kernels()
    with guards.recording_under(settings) as made:
        for schedule, hints, runs in [(usual, {}, 1)] if wanted is None else alternatives(chain, usual, wanted):
            with guards.hinting(hints):
                kernels.append((write(schedule, printer).moved(positions), runs))
            collect_young()
    return _Written(kernels, made)
