"""Writing a plan's kernels: each only once in a compilation, and on several cores where there are many."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.collecting import collect_young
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


_Pending = deque[tuple[object, Assignment]]


class Written(NamedTuple):
    """It refers to the chain's values by their positions, and so holds on to no graph."""

    kernels: Kernels
    guards: guards.Guards


class Writing:
    """`known` has what was written before, since a model's pieces and plans have many kernels in common."""

    def __init__(self, known: dict[object, Written], on_written: Callable[[str], object] = len) -> None:
        self._known, self._on_written = known, on_written

    def __call__(self, assignments: Sequence[Assignment], device: Device) -> list[Kernels]:
        settings, results = guards.settings(), []
        keys = [(_identity(assignment), settings) for assignment in assignments]
        pending: _Pending = deque(pair for pair in zip(keys, assignments) if pair[0] not in self._known)
        # An observer wants to see each kernel, and a method would bring its whole device along.
        if len(pending) > writers.FEW_KERNELS and not (is_observed() or hasattr(device.print, "__self__")):
            self._share_out(pending, Printer(device.description, device.print), settings)
        for key, assignment in zip(keys, assignments):
            if key not in self._known:  # Whatever went wrong in another process goes wrong here too, and says why.
                self._keep(key, _write(assignment, device, settings))
            kernels, assumed = self._known[key]
            guards.assume_all(assumed)
            values = dict(enumerate(values_of(assignment.chain)))
            results.append([(kernel.moved(values), runs) for kernel, runs in kernels])
        return results

    def _keep(self, key: object, written: Written) -> None:
        self._known[key] = written
        for kernel, _ in written.kernels:
            self._on_written(kernel.source)

    def _share_out(self, pending: _Pending, printer: Printer, settings: guards.Settings) -> None:
        """This process writes until a writer is ready. After that it would only hold up the threads that feed them."""
        while pending and not writers.start():
            key, assignment = pending.popleft()
            self._keep(key, _write(assignment, printer, settings))
        if not pending:
            return
        graph = writers.SharedGraph(pending[0][1].usual.context)

        def delegate(key: object, assignment: Assignment) -> None:
            if written := graph.call(_write, assignment._replace(usual=afresh(assignment.usual)), printer, settings):
                self._keep(key, written)

        with Background(writers.count()) as threads:
            for future in [threads.submit(delegate, *pair) for pair in pending]:
                future.result()


def _identity(assignment: Assignment) -> object:
    """The structure knows sizes only by their names."""
    key, chain, usual, wanted = assignment
    sizes = variables(*(x for value in values_of(chain) for x in (*value.shape, *value.op.indices)))
    return key, sizes, type(usual), usual.name, usual.hardware, wanted


def _write(assignment: Assignment, printer: Device | Printer, settings: guards.Settings) -> Written:
    _, chain, usual, wanted = assignment
    positions, kernels = {value: position for position, value in enumerate(values_of(chain))}, Kernels()
    with guards.recording_under(settings) as made:
        for schedule, hints, runs in [(usual, {}, 1)] if wanted is None else alternatives(chain, usual, wanted):
            with guards.hinting(hints):
                kernels.append((write(schedule, printer).moved(positions), runs))
            collect_young()
    return Written(kernels, made)
