"""What the streams of one model share: which of its inputs are state, what shapes those start with, and the kernels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from fusewright.devices.base import Argument, on_host
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.graph import NotKnownError, constant, placeholder
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.dispatcher import Dispatcher
from fusewright.runtime.runners import Runner, runner_for
from fusewright.runtime.signature import holds_sizes
from fusewright.runtime.sizes import Ranges
from fusewright.runtime.source import Source, TensorInfo
from fusewright.runtime.state import State, StepSource

_SUCCESSORS = [  # Each pair is a pattern in the name of an input, and what the output's name has in its place.
    ("past_key_values|past", "present"),
    ("past", "present"),
    ("^(in|input)_", "out_"),
    ("_in$", "_out"),
    ("input", "output"),
    ("0$", "n"),
    *(("$", suffix) for suffix in ("N", "n", "_out", "_next", "_new")),
    *(("^", prefix) for prefix in ("new_", "next_", "out_")),
]
_STATE_LIKE = re.compile(r"past|state|cache|hidden|memory|^[hc](_?0|_in)?$", re.IGNORECASE)
_LENGTH_LIKE = re.compile(r"past|seq|len", re.IGNORECASE)


def usual_pairs(source: Source) -> Iterator[tuple[str, str]]:
    for name in filter(_STATE_LIKE.search, source.inputs):
        guesses = (re.sub(pattern, other, name, count=1) for pattern, other in _SUCCESSORS)
        if found := next((x for x in guesses if x != name and x in source.outputs), None):
            yield name, found


def _checked_pairs(pairs: object, source: Source) -> dict[str, str]:
    if not isinstance(pairs, Mapping):
        raise InputError(f"pairs is a {type(pairs).__name__}; pass a dict such as {{'past': 'present'}}")
    for kind, names, own in ("input", pairs.keys(), source.inputs), ("output", pairs.values(), source.outputs):
        for name in (name for name in names if not isinstance(name, str) or name not in own):
            raise InputError(f"the model has no {kind} {name!r}; its {kind}s are {list(own)}")
    return dict(pairs)


class Stepper:
    def __init__(self, source: Source, pairs: Mapping[str, str] | None, runner: Runner, ranges: Ranges) -> None:
        self.pairs = dict(usual_pairs(source)) if pairs is None else _checked_pairs(pairs, source)
        self.session, self.ranges, self.initial = runner.session, ranges, dict[str, np.ndarray]()
        if variables := source.variables():
            source, self.initial = variables.source, dict(variables.initial)
            self.pairs |= variables.pairs
            runner = runner_for(Dispatcher(source, self.session))
        if not self.pairs:
            raise InputError(
                f"no state was found among the inputs {list(source.inputs)} and the outputs {list(source.outputs)}; "
                "name it, as in model.stateful({'past': 'present'})"
            )
        for name in (name for name in self.pairs if source.inputs[name].shape is None):
            raise UnsupportedError(f"state needs a shape to start with, and the model gives no rank for {name!r}")
        self.source, self.runner = source, runner
        self.inputs = {name: info for name, info in source.inputs.items() if name not in self.pairs}
        self.outputs = {name: info for name, info in source.outputs.items() if name not in self.pairs.values()}
        self._is_one_graph = source.is_one_graph([name for name, info in self.inputs.items() if _is_setting(info)])
        self._dispatchers: dict[object, Dispatcher] = {}

    def start(self, first: Mapping[str, Argument]) -> tuple[list[State], dict[str, int]]:
        """Return the states for a stream whose first step has these inputs, and the open sizes that they fix."""
        told: dict[int | str, int] = {name: lo for name, (lo, hi) in self.ranges.items() if lo == hi}
        told |= {n: m for name, x in first.items() for n, m in zip(self.inputs[name].shape or (), x.shape)}
        batch = next((x.shape[0] for x in first.values() if x.shape), 1)
        states = [self._state(name, told, batch) for name in self.pairs]
        if doubtful := [x for x in states if x.name not in self.initial and not self._is_clear(x, told)]:
            found = self._trial(states, first)
            states = [
                _settled(x, found.get(x.successor), told.get(x.size, batch)) if x in doubtful else x for x in states
            ]
        named = ((x, axis, n) for x in states for axis, n in self._open_axes(x.name).items())
        return states, {n: x.shape[axis] for x, axis, n in named if axis != x.axis}

    def _open_axes(self, name: str) -> dict[int, str]:
        return {axis: n for axis, n in enumerate(self.source.inputs[name].shape or ()) if isinstance(n, str)}

    def _state(self, name: str, told: Mapping[int | str, int], batch: int) -> State:
        """Its length is the open size that is named like one, or else the last that is known to be nothing else."""
        info, sizes = self.source.inputs[name], self._open_axes(name)
        axes = [axis for axis, n in sizes.items() if not (_is_batch(n) or (self.source.names_bind and told.get(n)))]
        axis = max(axes, key=lambda axis: (is_length(sizes[axis]), axis), default=None)
        shape = tuple(
            0 if i == axis else told.get(n, batch) if i in sizes else int(n) for i, n in enumerate(info.shape or ())
        )
        state = State(name, self.pairs[name], self.initial[name].shape if name in self.initial else shape, info.dtype)
        return state if axis is None else replace(state, axis=axis, size=sizes[axis], grows=".encoder." not in name)

    def _is_clear(self, state: State, told: Mapping[int | str, int]) -> bool:
        sizes = self._open_axes(state.name).items()
        return all(is_length(n) if axis == state.axis else n in told or _is_batch(n) for axis, n in sizes)

    def _trial(self, states: Sequence[State], first: Mapping[str, Argument]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the outputs for these states, or none if the model refuses them."""
        arrays = {**first, **{x.name: self.initial.get(x.name, np.zeros(x.shape, x.dtype)) for x in states}}
        arrays = {name: arrays[name] for name in self.source.inputs}
        values = {name: placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}
        values |= {name: constant(on_host(x, None)) for name, x in first.items() if _is_setting(self.inputs[name])}
        results: Mapping[str, Any] = {}
        with suppress(InputError, ModelError):
            with suppress(NotKnownError):
                results = self.source.trace(values) if self._is_one_graph else {}
            results = results or self.runner.run(Arguments(arrays, {}, None, None))[0]
        return {name: tuple(x.shape) for name, x in results.items()}

    def inputs_at(self, sizes: Mapping[str, int]) -> dict[str, TensorInfo]:
        return {
            name: replace(info, shape=info.shape and tuple(sizes.get(str(n), n) for n in info.shape))
            for name, info in self.inputs.items()
        }

    def dispatcher(self, states: Sequence[State], inputs: Mapping[str, TensorInfo]) -> Dispatcher | None:
        """Return None for a model that is cut into pieces, which has to run as it is."""
        if not self._is_one_graph:
            return None
        if (key := (*states, *inputs.values())) not in self._dispatchers:
            dispatcher = Dispatcher(StepSource(self.source, inputs, states), self.session)
            dispatcher.variants.specialises_first = all(state.axis is None for state in states)
            self._dispatchers.setdefault(key, dispatcher)
        return self._dispatchers[key]


def _is_setting(info: TensorInfo) -> bool:
    """Tell whether it is one count or flag, as a sample rate is."""
    return info.shape is not None and set(info.shape) <= {1} and holds_sizes(info.dtype, 1)


def is_length(size: int | str) -> bool:
    """Tell whether an open size is named like the length of a cache. One without a name is called INPUT:AXIS."""
    return bool(_LENGTH_LIKE.search(str(size))) and ":" not in str(size)


def _is_batch(size: str) -> bool:
    return "batch" in size.lower()


def _settled(state: State, after: tuple[int, ...] | None, batch: int) -> State:
    """Where names do not tell, a trial does: only a cache can start empty and gain rows, and these show its width."""
    gains = after and prod(after) and len(after) == len(state.shape)
    shape = after if after and gains else state.shape
    grows = gains or is_length(state.size)
    shape = tuple((0 if grows else batch) if axis == state.axis else n for axis, n in enumerate(shape))
    return replace(state, shape=shape) if grows else State(state.name, state.successor, shape, state.dtype)
