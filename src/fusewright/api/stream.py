"""A model that keeps state between calls."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fusewright.api import arguments
from fusewright.api.stepper import Stepper
from fusewright.devices.base import Argument, DeviceArray, Spec, on_host
from fusewright.devices.memory import zero_bytes
from fusewright.dtypes import U8, Array
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.index import Shape
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.dispatcher import Binding, Dispatcher
from fusewright.runtime.sizes import Ranges, check_ranges, open_inputs
from fusewright.runtime.source import TensorInfo
from fusewright.runtime.state import Change, State

LEAST_ROOM = 64
CACHE_FLAG = "use_cache_branch"  # Optimum's merged decoders have this input.

_NOTHING = np.zeros(0, U8)


class _Held(NamedTuple):
    buffer: Argument
    length: int = 0
    floor: float = 0  # The stream can be cut back to this length: no step since then has overwritten anything.


class _Moment(NamedTuple):
    """A stream between two steps. A step makes a new one, and writes to no memory that the old one shows."""

    states: Sequence[State]
    inputs: Mapping[str, TensorInfo]  # These have the sizes that the first step has fixed.
    dispatcher: Dispatcher | None
    held: Sequence[_Held]
    shapes: Sequence[tuple[int, ...]] | None = None  # Inputs with the last step's shapes need no second check.


class _Call(NamedTuple):
    """What a step has worked out, which serves the next if that finds the same buffers and shapes."""

    moment: _Moment
    binding: Binding
    buffers: list[Any]  # These hold the states, as inputs.
    targets: list[Any]  # These take the outputs that change the states.
    # Each of those outputs that is no extension has its position, its change and its state's number here.
    others: list[tuple[int, Change, int]]


class Stream:
    """`Model.stateful` makes a stream. `inputs` and `outputs` are those of the model that are not state."""

    def __init__(self, stepper: Stepper, capacity: int | None) -> None:
        if capacity is not None and not (arguments.is_whole(capacity) and capacity > 0):
            raise InputError(f"capacity must be a positive whole number, not {capacity!r}")
        self.inputs, self.outputs, self.pairs = dict(stepper.inputs), dict(stepper.outputs), dict(stepper.pairs)
        self.capacity = capacity and int(capacity)
        self._stepper, self._device, self._lock = stepper, stepper.session.device, threading.Lock()
        self._now: _Moment | None = None
        self._has_memory = self._device.name != "cpu"  # An OpenCL device has its own even where it runs on the CPU.
        self._call: _Call | None = None

    @property
    def length(self) -> int:
        """How many places of the growing caches are filled."""
        return _longest(now, [own.length for own in now.held]) if (now := self._now) else 0

    def reset(self) -> None:
        """Start again. The next step may have another batch size."""
        with self._lock:
            self._now = self._call = None

    def truncate(self, length: int) -> None:
        """Go back to when the caches had this length. Nothing is copied."""
        with self._lock:
            if not (arguments.is_whole(length) and 0 <= length <= self.length):
                raise InputError(f"the stream's length is {self.length}, so it cannot be cut back to {length!r}")
            now = self._now
            if not now or not (length or all(map(_starts_empty, now.states, now.held))):
                self._now = None
                return
            for state in (state for state, own in zip(now.states, now.held) if length < own.floor):
                raise UnsupportedError(f"cannot cut back to {length}: {state.name!r} has been overwritten")
            shorter = (own._replace(length=min(own.length, int(length))) for own in now.held)
            self._now = now._replace(held=[y if s.grows else x for s, x, y in zip(now.states, now.held, shorter)])

    def state(self) -> dict[str, Array]:
        """Return a copy of the state on the host, by input. It is empty before the first step."""
        with self._lock:
            pairs = zip(self._now.states, self._now.held) if self._now else ()
            return {state.name: np.array(_filled(state, own)) for state, own in pairs}

    def run(self, inputs: Mapping[str, Any], *, on_device: Collection[str] = ()) -> dict[str, Any]:
        """Take one step, and wait for it. If it fails, the state is as it was.

        The outputs are NumPy arrays, unless an input is on the model's GPU or `on_device` names them.
        """
        with self._lock:
            given = self._checked(inputs)
            now = self._now or self._start(given)
            step = self._in_place if now.dispatcher else self._by_copying
            if self._has_memory and self._are_on_device(given):
                on_device = self.outputs
            if (shapes := [x.shape for x in given.values()]) == now.shapes:
                results, self._now = step(now, given, on_device)
                return results
            arguments.check_shapes(shapes, now.inputs)
            check_ranges(shapes, self.inputs, self._stepper.ranges)
            with arguments.minding_names(shapes, self.inputs, self._stepper.source.names_bind):
                results, self._now = step(now._replace(shapes=shapes), given, on_device)
            return results

    def _are_on_device(self, given: Mapping[str, Argument]) -> bool:
        if (homes := {x.home for x in given.values() if type(x) is DeviceArray}) - {self._device}:
            raise InputError("a stream's state is in the model's own context, and arrays on the GPU must be there too")
        return bool(homes)

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Argument]:
        if CACHE_FLAG in self.inputs and isinstance(inputs, Mapping):
            inputs = {CACHE_FLAG: np.array([self.length > 0]), **inputs}
        arguments.check_names(inputs, self.inputs)
        return {n: arguments.as_input(n, inputs[n], x.dtype, self._device, None) for n, x in self.inputs.items()}

    def _start(self, given: Mapping[str, Argument]) -> _Moment:
        arguments.check_shapes([x.shape for x in given.values()], self.inputs)
        states, sizes = self._stepper.start(given)
        inputs, held = self._stepper.inputs_at(sizes), []
        dispatcher = self._stepper.dispatcher(states, inputs)
        for state in states:
            own = _Held(self._stepper.initial.get(state.name, np.zeros(state.shape, state.dtype)))
            own = own._replace(length=0 if state.axis is None else state.shape[state.axis])
            held.append(self._with_room(state, own, max(own.length, 1)) if dispatcher else own)
        return _Moment(states, inputs, dispatcher, held)

    def _prepare(self, first: Mapping[str, Any], ranges: Ranges) -> list[list[Shape]]:
        """Compile for all steps that have the batch of these inputs, and their other open sizes in these ranges. The
        result holds the shapes of the outputs of each plan."""
        if not (now := self._start(self._checked(first))).dispatcher:
            raise UnsupportedError("a stream of a model with loops or data-dependent sizes compiles as it runs")
        bounded = {state.size: (0, self.capacity) for state in now.states if state.grows and self.capacity}
        plans = now.dispatcher.variants.prepare(open_inputs(now.dispatcher.source, {**bounded, **ranges}))
        return [shapes[: len(self.outputs)] for _, shapes in plans]

    def _compile_ahead(self) -> None:
        """For the smallest batch. What it cannot foresee is compiled, or refused, when it comes."""
        ranges = self._stepper.ranges

        def least(info: TensorInfo) -> Array:
            shape = [max(1, ranges.get(n, (1,))[0]) if isinstance(n, str) else n for n in info.shape or ()]
            return np.zeros(shape, info.dtype)

        with suppress(InputError, ModelError, UnsupportedError):
            self._prepare({name: least(info) for name, info in self.inputs.items()}, ranges)

    def _with_room(self, state: State, own: _Held, room: int) -> _Held:
        """Copy the state to a new buffer on the device. On the host, pages that are not yet filled take no memory."""
        spec = Spec(tuple(room if axis == state.axis else n for axis, n in enumerate(state.shape)), state.dtype)
        buffer = zero_bytes(spec.nbytes).view(state.dtype).reshape(spec.shape)
        _filled(state, own._replace(buffer=buffer))[...] = _filled(state, own)
        return own._replace(buffer=self._sent(buffer))

    def _sent(self, array: Array) -> Argument:
        return self._adopted(self._device.send(array, None)) if self._has_memory else array

    def _adopted(self, array: Any) -> Argument:
        return array if type(array) is np.ndarray else self._device.adopt(array, None)

    def _check_capacity(self, state: State, before: int, after: int) -> None:
        if self.capacity and state.grows and after > self.capacity:
            raise InputError(
                f"this step would take {state.name!r} from a length of {before} to {after}, but the stream's capacity "
                f"is {self.capacity}; reset it, cut it back, or make one with more"
            )

    def _call_for(self, now: _Moment, given: Mapping[str, Argument]) -> _Call:
        """Its moment has the lengths after the step, and room for them."""
        assert now.dispatcher
        held, count, before = list(now.held), len(self.outputs), [own.length for own in now.held]
        buffers = [own.buffer for own in held]
        binding = now.dispatcher.binding([*given.values(), *buffers, Spec((0, *before), U8)])  # type: ignore[list-item]
        lengths, changes = binding.job.outputs[-1].shape[1:], list(map(Change.named, [*binding.plan.outputs][count:-1]))
        if list(lengths) != before:
            for change, number in changes:
                state, own, length = now.states[number], held[number], lengths[number]
                self._check_capacity(state, own.length, length)
                if change is Change.EXTEND and length > own.buffer.shape[state.axis or 0]:
                    room = self.capacity if self.capacity and state.grows else max(2 * length, LEAST_ROOM)
                    held[number] = self._with_room(state, own, room)
            if any(own.buffer is not buffer for own, buffer in zip(held, buffers)):
                return self._call_for(now._replace(held=held), given)
            now = now._replace(held=[_Held(own.buffer, length, own.floor) for own, length in zip(held, lengths)])
        targets = [buffers[number] if change is Change.EXTEND else None for change, number in changes]
        others = [(n, *own) for n, own in enumerate(changes, count) if own[0] is not Change.EXTEND]
        return _Call(now, binding, buffers, targets, others)

    def _in_place(
        self, now: _Moment, given: Mapping[str, Argument], on_device: Collection[str]
    ) -> tuple[dict[str, Any], _Moment]:
        packed = not any(type(x) is DeviceArray and x.strides for x in given.values())
        call = self._call if packed and self._call and self._call.moment is now else self._call_for(now, given)
        out: list[Any] = [
            np.empty(*spec) if self._has_memory and name not in on_device else None
            for name, spec in zip(self.outputs, call.binding.job.outputs)
        ]
        # An output on the host, though an empty one, makes the call wait and report the kernels' faults.
        inputs = [*given.values(), *call.buffers, _NOTHING]
        arrays = call.binding.program(inputs, [*out, *call.targets, _NOTHING], None, None)
        after, results = call.moment, dict(zip(self.outputs, arrays))
        self._call = (
            call if packed and after is now and not (call.others or (now.dispatcher and now.dispatcher.read)) else None
        )
        if not call.others:
            return results, after
        held, floor = list(after.held), _longest(now, [own.length for own in after.held])
        for position, change, number in call.others:
            state, was_empty = now.states[number], not now.held[number].length
            harmless = was_empty and state.axis is not None and (change is Change.START or not state.grows)
            held[number] = _Held(self._adopted(arrays[position]), held[number].length, 0 if harmless else floor)
        return results, _Moment(now.states, now.inputs, now.dispatcher, held, now.shapes)

    def _start_again(self, given: Sequence[Argument], out: Sequence[DeviceArray]) -> bool:
        """Start a step like the last on other arrays, and do not wait for it. It must have left all lengths as they
        were; otherwise nothing is done. The arrays in `out` end with an empty one."""
        if not (call := self._call) or call.moment is not self._now or [x.shape for x in given] != call.moment.shapes:
            return False
        call.binding.program([*given, *call.buffers, _NOTHING], [*out[:-1], *call.targets, out[-1]], None, None)
        return True

    def _by_copying(
        self, now: _Moment, given: Mapping[str, Argument], on_device: Collection[str]
    ) -> tuple[dict[str, Any], _Moment]:
        """Step a model with loops or sizes that depend on data, whose buffers have no room to spare."""
        arrays, held = {**given, **{state.name: own.buffer for state, own in zip(now.states, now.held)}}, []
        if not self._now:
            arrays |= {state.name: self._sent(np.asarray(arrays[state.name])) for state in now.states}
        ordered = {name: arrays[name] for name in self._stepper.source.inputs}
        results, _ = self._stepper.runner.run(Arguments(ordered, {}, None, None))
        for state, own in zip(now.states, now.held):
            if not state.is_left_by((array := self._adopted(results[state.successor])).shape):
                length = int(state.length_in(array.shape, array.dtype))  # type: ignore[arg-type]
                self._check_capacity(state, own.length, length)
                own = _Held(array.copy() if isinstance(array, np.ndarray) else array, length, np.inf)
            held.append(own)
        outputs = {n: results[n] if n in on_device else on_host(self._adopted(results[n]), None) for n in self.outputs}
        return outputs, now._replace(held=held)


def _starts_empty(state: State, own: _Held) -> bool:
    """Tell whether a length of 0 is all that it takes to start again, so that the buffer can be kept."""
    return state.grows and 0 in state.shape and not own.floor


def _longest(now: _Moment, lengths: Sequence[int]) -> int:
    return max([n for state, n in zip(now.states, lengths) if state.grows], default=0)


def _filled(state: State, own: _Held) -> Array:
    array = on_host(own.buffer, None)
    return array if state.axis is None else array[(*[slice(None)] * state.axis, slice(own.length))]
