"""Running a checked call in one context of a device: as one graph, or as steps on the host between several."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.collecting import collecting_seldom
from fusewright.devices.base import Argument, DeviceArray, Program, Spec
from fusewright.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.forking import no_fork
from fusewright.index import Shape
from fusewright.runtime import pieces
from fusewright.runtime.arguments import Arguments, check_output, check_workspace
from fusewright.runtime.dispatcher import Binding, Dispatcher
from fusewright.runtime.signature import SymbolicArray
from fusewright.runtime.sizes import open_inputs, with_a_number
from fusewright.runtime.source import Source, Steps, Trims

if TYPE_CHECKING:
    from fusewright.runtime.strided import Packer

log = logging.getLogger(__name__)


class Runner(ABC):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.session = dispatcher, dispatcher.session

    @cached_property
    def packer(self) -> "Packer":
        from fusewright.runtime.strided import Packer  # Only a GPU needs it.

        return Packer(self.session)

    def packed(self, inputs: Mapping[str, Argument], stream: Any) -> dict[str, Argument]:
        """Return copies of those inputs on a GPU whose strides would need another plan."""
        if copies := self.packer(inputs, stream):
            self.dispatcher.variants.specialises_first = False  # The first call has had its own plan.
        return copies

    @abstractmethod
    def run(self, arguments: Arguments) -> tuple[dict[str, Any], Program | None]:
        """Return the outputs, and the program if it alone can serve any call with like arrays."""

    @abstractmethod
    def observe(self, inputs: Mapping[str, Array]) -> pieces.Seen:
        """Return each graph that a run takes, with its inputs."""

    def binding_for(self, shapes: Sequence[tuple[int, ...]]) -> Binding | None:
        """Return None unless the shapes alone tell what will run."""
        return None

    def prepare(self, inputs: Sequence[SymbolicArray]) -> None:
        """Compile all that a run with such inputs may need."""
        self.dispatcher.variants.prepare(inputs)


def runner_for(dispatcher: Dispatcher) -> Runner:
    steps = pieces.steps_of(dispatcher.source, dispatcher.session)
    if steps and dispatcher.session.device.name == "cpu" and (bounded := dispatcher.source.bounded()):
        return _Trimmed(dispatcher, *bounded)
    return _InSteps(dispatcher, steps) if steps else _AsOneGraph(dispatcher)


class _AsOneGraph(Runner):
    def run(self, arguments: Arguments) -> tuple[dict[str, Any], Program | None]:
        inputs, out, workspace, stream = arguments
        names = self.dispatcher.source.outputs
        targets = [out.get(name) for name in names]
        strides = [x.strides if isinstance(x, DeviceArray) else None for x in targets]
        binding = self.dispatcher.binding(list(inputs.values()), strides if any(strides) else (), stream)
        for name, target, spec in zip(names, targets, binding.job.outputs):
            if target is not None:
                check_output(name, target, spec)
        if workspace is not None:
            check_workspace(workspace, binding.job.workspace_bytes, self.session.device)
        packed = [None if isinstance(x, np.ndarray) and not x.flags.c_contiguous else x for x in targets]
        results = dict(zip(names, binding.program(list(inputs.values()), packed, workspace, stream)))
        for name, target, direct in zip(names, targets, packed):
            if isinstance(target, np.ndarray) and direct is None:
                target[...] = _on_host(results[name])
        if not self.dispatcher.read:
            return results, binding.program
        return results, partial(_rebinding, self.dispatcher) if _is_plain(arguments) else None

    def observe(self, inputs: Mapping[str, Array]) -> pieces.Seen:
        arrays = list(inputs.values())
        return [(self.dispatcher.binding(arrays), arrays)]

    def binding_for(self, shapes: Sequence[tuple[int, ...]]) -> Binding | None:
        return self.dispatcher.binding_for(shapes)


class _InSteps(Runner):
    def __init__(self, dispatcher: Dispatcher, steps: Steps) -> None:
        super().__init__(dispatcher)
        self._steps, self.session.executor.in_pieces = steps, True
        self._first_shapes: list[list[Shape]] = []
        self._ready = False  # Once ready, it can serve any call.

    def prepare(self, inputs: Sequence[SymbolicArray]) -> None:
        self._rehearse(inputs)
        self._ready = True

    @no_fork()
    @collecting_seldom()
    def _rehearse(self, inputs: Sequence[SymbolicArray]) -> None:
        """However many pieces it compiles, a caller waits once."""
        workshop = self.session.workshop
        before = workshop.compilations
        try:
            self._steps.rehearse(dict(zip(self.dispatcher.source.inputs, inputs)), pieces.PieceRunner.prepare)
        finally:
            workshop.compilations = min(workshop.compilations, before + 1)

    def _foresee(self, arrays: Mapping[str, Any]) -> None:
        """As for one graph, the first shapes get kernels of their own, and the next get those for all. A sequence
        (an input with one long open axis) hardly ever has the same length again, and so starts with the latter."""
        source, shapes = self.dispatcher.source, [x.shape for x in arrays.values()]
        if self._ready or shapes in self._first_shapes:
            return
        inputs = open_inputs(source, {}, shapes)
        lengths = (sum(n > 1 and n != m for n, m in zip(shape, x.shape)) for shape, x in zip(shapes, inputs))
        general = bool(self._first_shapes) or 1 in lengths
        if not general:
            inputs = [with_a_number(shape, x.dtype, f"input{n}") for n, (shape, x) in enumerate(zip(shapes, inputs))]
        try:
            self._rehearse(inputs)
        except (ModelError, UnsupportedError) as error:
            log.info("each piece will be compiled when a run reaches it: %s", error)
        self._first_shapes.append(shapes)
        self._ready |= general

    def run(self, arguments: Arguments) -> tuple[dict[str, Any], Program | None]:
        if any(isinstance(x, DeviceArray) for x in arguments.out.values()):
            raise UnsupportedError("a model with control flow or data-dependent sizes needs `out` arrays on the host")
        self._foresee(arguments.inputs)
        results = pieces.run_steps(self._steps, arguments.inputs, self.session, arguments.stream)
        _fill(arguments.out, results)
        steps, names, session = self._steps, list(arguments.inputs), self.session

        def program(inputs: Sequence[Any], *_: object) -> list[Array]:
            return list(pieces.run_steps(steps, dict(zip(names, inputs)), session, None).values())

        return results, program if _is_plain(arguments) and not session.device.is_gpu else None

    def observe(self, inputs: Mapping[str, Array]) -> pieces.Seen:
        self._foresee(inputs)
        with pieces.observing() as seen:
            self._steps(inputs)
        return seen


class _Trimmed(_AsOneGraph):
    """One graph on the CPU, whose results NumPy cuts to the counts that it has found."""

    def __init__(self, dispatcher: Dispatcher, bounded: Source, trims: Trims) -> None:
        super().__init__(Dispatcher(bounded, dispatcher.session))
        self._names, self._trims = list(dispatcher.source.outputs), trims

    def run(self, arguments: Arguments) -> tuple[dict[str, Any], Program | None]:
        inputs, trims = list(arguments.inputs.values()), self._trims
        binding = self.dispatcher.binding(inputs)
        if arguments.workspace is not None:
            check_workspace(arguments.workspace, binding.job.workspace_bytes, self.session.device)
        whole = partial(_rebinding, self.dispatcher) if self.dispatcher.read else binding.program

        def program(inputs: Sequence[Any], _: object, workspace: Any, stream: Any) -> list[Array]:
            found = whole(inputs, None, workspace, None)
            return [found[x] if n is None else _first(found[x], int(found[n]), axis) for x, n, axis in trims]

        _fill(arguments.out, results := dict(zip(self._names, program(inputs, None, arguments.workspace, None))))
        return results, program if _is_plain(arguments) else None


def _is_plain(arguments: Arguments) -> bool:
    """Nothing is then left to check once the inputs are, whatever sizes their elements lead to."""
    return (
        not arguments.out
        and arguments.workspace is None
        and all(type(x) is np.ndarray for x in arguments.inputs.values())
    )


def _rebinding(
    dispatcher: Dispatcher, inputs: Sequence[Array], _: object, workspace: Any, stream: Any
) -> Sequence[Any]:
    return dispatcher.binding(inputs, (), stream).program(inputs, None, workspace, stream)


def _first(x: Array, count: int, axis: int) -> Array:
    """A small part is copied, so as not to hold on to the whole."""
    part = x[(slice(None),) * (axis % x.ndim) + (slice(count),)]
    return np.ascontiguousarray(part) if 4 * part.size > x.size else part.copy()


def _fill(out: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    for name, target in out.items():
        check_output(name, target, Spec(results[name].shape, results[name].dtype))
        target[...] = _on_host(results[name])


def _on_host(result: Any) -> Array:
    array: Array = (
        result if isinstance(result, np.ndarray) else result.numpy() if hasattr(result, "numpy") else result.get()
    )
    return array
