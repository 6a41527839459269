"""A compiled model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api import arguments, saving
from fusewright.api.plan import PlanInfo, describe
from fusewright.api.sessions import open_session
from fusewright.api.stepper import Stepper
from fusewright.api.stream import Stream
from fusewright.api.writing import write_all
from fusewright.devices import open_device
from fusewright.devices.base import Device, DeviceArray, Program, on_host
from fusewright.devices.cache import Cache
from fusewright.dtypes import Array
from fusewright.errors import InputError, UnsupportedError
from fusewright.forking import no_fork
from fusewright.runtime import pieces
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.dispatcher import MAX_PROGRAMS, Dispatcher
from fusewright.runtime.options import Options
from fusewright.runtime.recent import Recent
from fusewright.runtime.runners import Runner, runner_for
from fusewright.runtime.sizes import by_own_names, check_ranges, open_inputs
from fusewright.runtime.source import Source, TensorInfo


class Model:
    """`load` and `Sketch.compile` return a compiled model of this class."""

    @no_fork()
    def __init__(
        self, source: Source, options: Options, device: Device | None = None, cache: Cache | None = None
    ) -> None:
        self.source, self.options = source, options
        self._device = device or open_device(options.device, options.threads)
        self.device: str = self._device.name
        self.inputs: dict[str, TensorInfo] = dict(source.inputs)
        self.outputs: dict[str, TensorInfo] = dict(source.outputs)
        self.session = open_session(self._device, options, cache)
        self._dispatcher = Dispatcher(source, self.session)
        self._runner = runner_for(self._dispatcher)
        self._runners = {self._device: self._runner}  # The contexts of callers' arrays get runners of their own.
        self._checked: Recent[object, Program] = Recent(MAX_PROGRAMS)  # The keys are fast-path keys.
        self._numbered = list(enumerate(self.outputs))
        self._labels = {name: np.array(info.labels) for name, info in self.outputs.items() if info.labels}
        self._ranges = by_own_names(options.sizes or {}, self.inputs)
        self._steppers: dict[str, Stepper] = {}  # Each pairing of inputs with outputs has a stepper.
        self._prepare(self._runner)
        if all(info.is_fixed for info in self.inputs.values()):
            self._runner.binding_for(arguments.all_shapes({}, self.inputs))

    def _prepare(self, runner: Runner) -> None:
        if self.options.sizes is not None:
            if unranked := [name for name, info in self.inputs.items() if info.shape is None]:
                raise UnsupportedError(f"sizes= needs the rank of every input, and the model gives none for {unranked}")
            runner.prepare(open_inputs(self.source, self._ranges))
            if self.device.startswith(("cuda", "opencl")):
                runner.packer.prepare(self.inputs.values())

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{name}: {x}" for name, x in own.items()) for own in (self.inputs, self.outputs))
        return f"<Model on {self.device}: ({inputs}) -> ({outputs})>"

    @property
    def compilations(self) -> int:
        """How often this model has had to compile, rather than find its kernels in the cache."""
        return sum(runner.session.workshop.compilations for runner in list(self._runners.values()))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Return the outputs by name. They are NumPy arrays, unless an input is on the model's GPU: then they stay
        there, and the call returns without waiting."""
        key = None
        if type(inputs) is dict and (out is None or type(out) is dict) and workspace is None:
            # For a small model these lines are most of a call, and plain loops are the quickest way to write them.
            arrays = []
            for name in self.inputs:
                arrays.append(inputs.get(name))
            if out:
                arrays += map(out.get, self.outputs)
            if found := self._device.fast_path_key(arrays, stream, bool(out)):
                key, given = (found[0], count := len(inputs), len(out) if out else 0), found[1]
                if program := self._checked.get(key):
                    made = program(given[:count] if out else given, given[count:] if out else (), None, stream)
                    named = {}
                    for number, name in self._numbered:
                        named[name] = made[number]
                    return self._spelled(named, stream) if self._labels else named
        checked = self._checked_arguments(inputs, out, workspace, stream)
        runner, on_gpu = self._runner_in(checked.home(self._device)), DeviceArray in map(type, checked.inputs.values())
        # A caller who brings a workspace counts on a run that allocates nothing.
        copies = runner.packed(checked.inputs, stream) if on_gpu and workspace is None else {}
        with arguments.minding_names([x.shape for x in checked.inputs.values()], self.inputs, self.source.names_bind):
            results, program = runner.run(checked._replace(inputs=checked.inputs | copies))
        converted = any(isinstance(x, np.ndarray) and x is not inputs[name] for name, x in checked.inputs.items())
        if key and program and not (converted or copies):
            self._checked.put(key, program)
        return self._spelled(results, stream) | dict(out or {})

    def _spelled(self, results: dict[str, Any], stream: Any) -> dict[str, Any]:
        """Strings in place of their positions among the labels. They are made on the host, whatever the device."""
        for name, labels in self._labels.items():
            if not isinstance(positions := results[name], np.ndarray):
                positions = on_host(self._device.adopt(positions, stream), stream)
            results[name] = labels[positions, ...]
        return results

    def _checked_arguments(self, inputs: Any, out: Any, workspace: Any, stream: Any) -> Arguments:
        checked = arguments.checked(self.source, self._device, inputs, out, workspace, stream)
        for name in self._labels.keys() & checked.out:
            raise InputError(f"output {name!r} holds strings, so it cannot be written to `out`")
        if self._ranges:
            check_ranges([x.shape for x in checked.inputs.values()], self.inputs, self._ranges)
        return checked

    def _runner_in(self, home: Device) -> Runner:
        if home not in self._runners:
            runner = runner_for(Dispatcher(self.source, open_session(home, self.options, self.session.cache)))
            self._prepare(runner)
            self._runners.setdefault(home, runner)
        return self._runners[home]

    def stateful(self, pairs: Mapping[str, str] | None = None, *, capacity: int | None = None) -> Stream:
        """Return a new stream, which keeps some inputs on the device and replaces each with an output after every step.

        `pairs` names those outputs by input. Without it they are found by the usual names. The variables of a TFLite
        file are kept in either case. `capacity` bounds the length of the caches that grow.
        """
        key = repr(pairs)
        if key not in self._steppers:
            self._steppers[key] = Stepper(self.source, pairs, self._runner, self._ranges)
        stream = Stream(self._steppers[key], capacity)
        if self.options.sizes is not None or all(info.is_fixed for info in stream.inputs.values()):
            stream._compile_ahead()
        return stream

    def synchronize(self) -> None:
        """Wait for runs on device arrays, and raise any error that their kernels recorded."""
        for runner in list(self._runners.values()):
            runner.session.executor.synchronize()

    def plan(
        self, shapes: Mapping[str, Sequence[int]] | None = None, *, inputs: Mapping[str, Any] | None = None
    ) -> PlanInfo:
        """Describe what `run` will do for inputs of these shapes. A model whose sizes or branches depend on the
        elements of its inputs is run once, on `inputs` if they are given and otherwise on ones."""
        if inputs is None:
            listed = arguments.all_shapes(shapes or {}, self.inputs)
            check_ranges(listed, self.inputs, self._ranges)
            with arguments.minding_names(listed, self.inputs, self.source.names_bind):
                binding = self._runner.binding_for(listed)
            if binding:
                return describe([binding], self._device)
            inputs = {name: np.ones(shape, info.dtype) for (name, info), shape in zip(self.inputs.items(), listed)}
        return describe([binding for binding, _ in self._observe(inputs)], self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .fw file: the model, its tuning, and the kernels for all sizes that it has run or planned."""
        saving.save(Path(path), self.source, self.session)

    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "net",
        *,
        state: Mapping[str, str] | None = None,
        host: str | None = None,
    ) -> list[Path]:
        """Write a C library that needs no Python: NAME.h, NAME.o and NAME.weights, whose paths are returned.

        `state` names, for some inputs, the output that replaces each after a run. `host` is the processor that will
        drive an OpenCL device, if it is of another architecture than this one.
        """
        from fusewright.export import exported  # It brings LLVM's compiler and much else.

        return write_all(Path(folder), exported(self.source, self.session, name, state or {}, host))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model and its options. Whoever loads it compiles for their own device."""
        return _unpickled, (self.source.serialised(), self.options)

    def profile(self, inputs: Mapping[str, Any]) -> list[float]:
        """Return the seconds that each kernel of `plan(inputs=inputs)` takes."""
        return self.timed_plan(inputs)[1]

    def timed_plan(self, inputs: Mapping[str, Any]) -> tuple[PlanInfo, list[float]]:
        """`plan` and `profile` of one and the same run, which matters where random numbers decide sizes."""
        executor, seen = self.session.executor, self._observe(inputs)
        seconds = [t for binding, arrays in seen for t in executor.time(binding.job, arrays)]
        plan = describe([binding for binding, _ in seen], self._device)
        return plan, [once * kernel.turns for once, kernel in zip(seconds, plan.kernels)]

    def _observe(self, inputs: Mapping[str, Any]) -> pieces.Seen:
        arrays = self._checked_arguments(inputs, None, None, None).inputs
        with arguments.minding_names([x.shape for x in arrays.values()], self.inputs, self.source.names_bind):
            return self._runner.observe({name: on_host(x, None) for name, x in arrays.items()})


def _unpickled(parts: Mapping[str, Array], options: Options) -> Model:
    return Model(saving.restore(parts), options)
