"""One step of a stream as a source, in which a cache is the filled part of a larger buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache

from fusewright.devices.cache import key_of
from fusewright.dtypes import U8, DType
from fusewright.errors import ModelError
from fusewright.graph import Value, broadcast_to, constant, originating, topological
from fusewright.graph.loops import Repeated
from fusewright.graph.views import section
from fusewright.graph.walk import substituted
from fusewright.index import Index, expect_equal
from fusewright.operators.caches import extended_in_place, extension_in
from fusewright.runtime.source import Source, TensorInfo

# The last input and the last output. Neither has elements: after a 0, its shape lists the length of each state, before
# or after the step. So lengths are open sizes like any other, and the new ones are known before anything has run.
LENGTHS = "#lengths"
TYPICAL_ROOM = 2048  # The tuner runs kernels at typical sizes, so this must hold a typical length and step.


@dataclass(frozen=True)
class State:
    """An input that a stream supplies, and the output that replaces it."""

    name: str
    successor: str
    shape: tuple[int, ...]  # The state starts with this shape.
    dtype: DType
    axis: int | None = None  # Its length may change along this axis.
    size: str = ""  # The model has this name for that length.
    grows: bool = False  # An encoder's keys do not: they get their length once, whatever the capacity.

    @property
    def room(self) -> str:
        """The name of its buffer's size along the axis."""
        return f"room for {self.size}"

    def is_left_by(self, shape: Sequence[Index]) -> bool:
        """A merged decoder has an empty batch stand for a cache that its branch does not compute."""
        return any(n == 0 != m for axis, (n, m) in enumerate(zip(shape, self.shape)) if axis != self.axis)

    def length_in(self, shape: Sequence[Index], dtype: DType) -> Index:
        """That of a successor, which must otherwise be like the state."""
        others = (expect_equal(n, m) for axis, (n, m) in enumerate(zip(shape, self.shape)) if axis != self.axis)
        if dtype != self.dtype or len(shape) != len(self.shape) or not all(others):
            found, own = f"{dtype}{list(shape)}", self.declared(self.size)
            raise ModelError(f"output {self.successor!r} is {found} and cannot replace {self.name!r}, which is {own}")
        return 0 if self.axis is None else shape[self.axis]

    def declared(self, size: str) -> TensorInfo:
        return TensorInfo(tuple(size if axis == self.axis else n for axis, n in enumerate(self.shape)), self.dtype)


class Change(StrEnum):
    """What a step does to a state. Its output is called by this and the state's number; one that stays has none."""

    EXTEND = auto()  # The caller passes the state's own buffer for the output.
    START = auto()  # The output does not depend on the state.
    REPLACE = auto()

    def of(self, number: int) -> str:
        return f"#{self} {number}"

    @staticmethod
    @cache
    def named(output: str) -> "tuple[Change, int]":
        change, number = output[1:].split()
        return Change(change), int(number)


class StepSource(Source):
    """The inputs are those that are given, then a buffer for each state, then `LENGTHS`."""

    def __init__(self, model: Source, given: Mapping[str, TensorInfo], states: Sequence[State]) -> None:
        self._model, self._states = model, states
        lengths = TensorInfo((0, *(0 if state.axis is None else state.size for state in states)), U8)
        self.inputs = {**given, **{state.name: state.declared(state.room) for state in states}, LENGTHS: lengths}
        successors = {state.successor for state in states}
        self.outputs = {name: info for name, info in model.outputs.items() if name not in successors}
        self.labels = {change.of(n): state.successor for n, state in enumerate(states) for change in Change}
        self.digest = key_of(model.digest, repr((given, states)))
        self.typical = {state.room: TYPICAL_ROOM for state in states}
        self.read = [name for name in model.read if name in given]

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        lengths = list(inputs[LENGTHS].shape[1:])
        pasts = {
            state.name: section(inputs[state.name], state.axis, 0, length)
            for state, length in zip(self._states, lengths)
            if state.axis is not None
        }
        arguments = {name: pasts.get(name, inputs[name]) for name in self._model.inputs}
        traced = self._model.trace(arguments)
        results, filled = {name: traced[name] for name in self.outputs}, dict[Value, Value]()
        # A graph is compiled in parts around a loop, and the results of those lie in the workspace.
        whole = not any(isinstance(x.op, Repeated) for x in topological(traced.values()))
        for number, state in enumerate(self._states):
            past, present = arguments[state.name], traced[state.successor]
            if present is past or state.is_left_by(present.shape):
                continue
            lengths[number], how = state.length_in(present.shape, present.dtype), extension_in(present)
            if whole and how and how.past is past and how.axis == state.axis:
                with originating(present.origin):
                    written, filled[present] = extended_in_place(inputs[state.name], how, present.shape)
                results[Change.EXTEND.of(number)] = written
            else:
                fresh = state.grows and inputs[state.name] not in topological([present])
                results[(Change.START if fresh else Change.REPLACE).of(number)] = present
        results[LENGTHS] = broadcast_to(constant(0, U8), (0, *lengths))
        return dict(zip(results, substituted(list(results.values()), filled)))
