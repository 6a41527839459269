"""A compiled model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api import arguments, pieces, saving
from fusewright.api.plan import PlanInfo, describe
from fusewright.devices import open_device
from fusewright.devices.base import Argument, Device, DeviceArray, Program, Spec
from fusewright.devices.cache import Cache
from fusewright.dtypes import Array
from fusewright.errors import InputError, UnsupportedError
from fusewright.graph import NotKnownError
from fusewright.runtime.function import MAX_PROGRAMS, Function, Session
from fusewright.runtime.options import Options
from fusewright.runtime.source import Run, Source, TensorInfo


class Model:
    """Made by `load` and `Sketch.compile`."""

    def __init__(
        self, source: Source, options: Options, device: Device | None = None, cache: Cache | None = None
    ) -> None:
        self.source, self.options = source, options
        self._device = device or open_device(options.device, options.threads)
        self.device: str = self._device.name
        self.inputs: dict[str, TensorInfo] = dict(source.inputs)
        self.outputs: dict[str, TensorInfo] = dict(source.outputs)
        self._types = [(name, info.dtype) for name, info in self.inputs.items()]
        self._function = Function(source, Session(self._device, options, cache))
        self._elsewhere: dict[Device, Function] = {}  # in the contexts of callers' arrays
        self._steps: dict[Device, Run] = {}  # for a model that is not one graph
        if steps := pieces.steps_of(source, self._function.session):
            self._steps[self._device] = steps
        self._checked: dict[object, Program] = {}  # by what a glance tells of a call
        if not self._steps and (shapes := self._fixed_shapes()) is not None:
            with suppress(NotKnownError):
                self._function.binding_for(shapes)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{name}: {x}" for name, x in own.items()) for own in (self.inputs, self.outputs))
        return f"<Model on {self.device}: ({inputs}) -> ({outputs})>"

    @property
    def compilations(self) -> int:
        """How many variants this model has had to compile, rather than find in the cache."""
        return sum(function.session.compilations for function in (self._function, *self._elsewhere.values()))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """The outputs by name. They are NumPy arrays, unless an input is on the model's GPU: then they stay there, and
        the call returns without waiting."""
        key = None
        if type(inputs) is dict and (out is None or type(out) is dict) and workspace is None:
            arrays = [*map(inputs.get, self.inputs), *(map(out.get, self.outputs) if out else ())]
            if glance := self._device.glance(arrays, stream, bool(out)):
                key, given = (glance[0], count := len(inputs), len(out or ())), glance[1]
                if program := self._checked.get(key):
                    return dict(zip(self.outputs, program(given[:count], given[count:], None, stream)))
        return self._check_and_run(inputs, out, workspace, stream, key)

    def _check_and_run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None, workspace: Any, stream: Any, key: object
    ) -> dict[str, Any]:
        """Later calls with the same `key`, if there is one, need no checks."""
        device, arrays = self._device, self._arrays(inputs, stream)
        arguments.check_names({} if out is None else out, self.outputs, "out", partial=True)
        own = {name: arguments.as_own(f"out[{name!r}]", array, device, stream) for name, array in (out or {}).items()}
        written = {f"out[{name!r}]": array for name, array in own.items()}
        if workspace is not None:
            workspace = written["the workspace"] = arguments.as_own("the workspace", workspace, device, stream)
        arguments.check_apart(written, {f"input {name!r}": array for name, array in zip(self.inputs, arrays)})
        function = self._function_for([*arrays, *written.values()], stream)
        if self._steps:
            return self._run_steps(function.session.device, arrays, own, stream) | dict(out or {})

        targets = [own.get(name) for name in self.outputs]
        strides = [x.strides if isinstance(x, DeviceArray) else None for x in targets]
        binding = function.binding(arrays, strides if any(strides) else (), stream)
        for name, target, spec in zip(self.outputs, targets, binding.job.outputs):
            if target is not None:
                arguments.check_output(name, target, spec)
        if workspace is not None:
            arguments.check_workspace(workspace, binding.job.workspace_bytes, device)
        converted = any(isinstance(x, np.ndarray) and x is not inputs[name] for name, x in zip(self.inputs, arrays))
        if key and not converted and not function.read:
            if len(self._checked) >= MAX_PROGRAMS:
                self._checked.clear()
            self._checked[key] = binding.program
        packed = [None if isinstance(x, np.ndarray) and not x.flags.c_contiguous else x for x in targets]
        results = dict(zip(self.outputs, binding.program(arrays, packed, workspace, stream)))
        for name, target, direct in zip(self.outputs, targets, packed):
            if isinstance(target, np.ndarray) and direct is None:
                target[...] = _on_host(results[name])
        return results | dict(out or {})

    def _arrays(self, inputs: Mapping[str, Any], stream: Any) -> list[Argument]:
        arguments.check_names(inputs, self.inputs)
        arrays = [arguments.as_input(name, inputs[name], dtype, self._device, stream) for name, dtype in self._types]
        arguments.check_shapes([array.shape for array in arrays], self.inputs)
        return arrays

    def _run_steps(
        self, device: Device, arrays: Sequence[Argument], own: Mapping[str, Argument], stream: Any
    ) -> dict[str, Any]:
        if any(isinstance(array, DeviceArray) for array in own.values()):
            raise UnsupportedError("a model with control flow or data-dependent sizes needs `out` arrays on the host")
        results = pieces.run_steps(self._steps[device], dict(zip(self.inputs, arrays)), device, stream)
        for name, target in own.items():
            arguments.check_output(name, target, Spec(results[name].shape, results[name].dtype))
            target[...] = _on_host(results[name])  # type: ignore[index]
        return results

    def _function_for(self, arrays: Sequence[Argument], stream: Any) -> Function:
        homes = {array.home for array in arrays if isinstance(array, DeviceArray)}
        homes |= set() if stream is None else {self._device.home_of(stream)}
        if len(homes) > 1:
            raise InputError("the arrays and the queue of one run must all belong to one context, but these do not")
        if (home := homes.pop() if homes else self._device) is self._device:
            return self._function
        with self._function.session.lock:
            if home not in self._elsewhere:
                self._elsewhere[home] = Function(self.source, Session(home, self.options))
                if steps := pieces.steps_of(self.source, self._elsewhere[home].session):
                    self._steps[home] = steps
            return self._elsewhere[home]

    def synchronize(self) -> None:
        """Wait for runs on device arrays, and raise any error that their kernels recorded."""
        self._function.session.executor.synchronize()
        for function in list(self._elsewhere.values()):
            function.session.executor.synchronize()

    def plan(
        self, shapes: Mapping[str, Sequence[int]] | None = None, *, inputs: Mapping[str, Any] | None = None
    ) -> PlanInfo:
        """What `run` will do for inputs of these shapes. A model whose sizes or branches depend on the elements of its
        inputs is run once, on `inputs` if they are given and otherwise on ones."""
        if inputs is None:
            listed = self._shapes(shapes or {})
            if not self._steps:
                with suppress(NotKnownError):
                    return describe([self._function.binding_for(listed)], self._device)
            inputs = {name: np.ones(shape, dtype) for (name, dtype), shape in zip(self._types, listed)}
        return describe([binding for binding, _ in self._observe(inputs)], self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .fw file: the model, its tuning, and the kernels for all sizes that it has run or planned."""
        saving.save(Path(path), self.source, self._function.session)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model and its options. Whoever loads it compiles for their own device."""
        return _unpickled, (self.source.lasting(), self.options)

    def profile(self, inputs: Mapping[str, Any]) -> list[float]:
        """Seconds for each kernel of `plan(inputs=inputs)`."""
        return self.timed_plan(inputs)[1]

    def timed_plan(self, inputs: Mapping[str, Any]) -> tuple[PlanInfo, list[float]]:
        """`plan` and `profile` of one and the same run, which matters where random numbers decide sizes."""
        executor, seen = self._function.session.executor, self._observe(inputs)
        seconds = [t for binding, arrays in seen for t in executor.time(binding.job, arrays)]
        return describe([binding for binding, _ in seen], self._device), seconds

    def _observe(self, inputs: Mapping[str, Any]) -> pieces.Seen:
        on_host = [x.home.download(x, None) if isinstance(x, DeviceArray) else x for x in self._arrays(inputs, None)]
        if not self._steps:
            return [(self._function.binding(on_host), on_host)]
        with pieces.observing() as seen:
            self._steps[self._device](dict(zip(self.inputs, on_host)))
        return seen

    def _fixed_shapes(self) -> list[tuple[int, ...]] | None:
        with suppress(InputError):
            return self._shapes({})
        return None

    def _shapes(self, given: Mapping[str, Sequence[int]]) -> list[tuple[int, ...]]:
        """The shape of every input. One that is not given must follow from those that are."""
        arguments.check_names(given, self.inputs, "shapes", partial=True)
        sizes = {n: m for name, shape in given.items() for n, m in zip(self.inputs[name].shape or (), shape)}
        shapes = []
        for name, info in self.inputs.items():
            if name not in given and (
                info.shape is None or any(isinstance(n, str) and n not in sizes for n in info.shape)
            ):
                raise InputError(f"input {name!r} has the open shape {info.shape}; say which shape is meant")
            shape = given[name] if name in given else [sizes[n] if isinstance(n, str) else n for n in info.shape or ()]
            if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
                raise InputError(f"the shape of input {name!r} is {shape}; its sizes must be whole numbers")
            shapes.append(tuple(map(int, shape)))
        arguments.check_shapes(shapes, self.inputs)
        return shapes


def _unpickled(parts: Mapping[str, Array], options: Options) -> Model:
    return Model(saving.restore(parts), options)


def _on_host(result: Any) -> Array:
    array: Array = (
        result if isinstance(result, np.ndarray) else result.numpy() if hasattr(result, "numpy") else result.get()
    )
    return array
