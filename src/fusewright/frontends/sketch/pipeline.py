"""A sketch that calls a model which is not one graph. It runs as the steps before that model, the model's own pieces,
and the steps after it, which then see the sizes that the model has found."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fusewright.dtypes import Array
from fusewright.frontends.sketch.ops.models import APART
from fusewright.frontends.sketch.script import Script
from fusewright.frontends.sketch.sizes import shown
from fusewright.graph import Value
from fusewright.runtime.signature import SymbolicArray
from fusewright.runtime.source import Prepare, Run, Source, Symbolic, TensorInfo


class _Stage(NamedTuple):
    run: Run
    inputs: dict[str, int]
    outputs: dict[str, int]


class Pipeline:
    """Arrays pass between its stages under the numbers that the recording gives its values."""

    def __init__(self, recording: Script, compile: Callable[[Source], Run], stops_loops: bool) -> None:
        steps, values = recording.script["steps"], recording.open_values()
        self._inputs = dict(enumerate(recording.inputs))
        self._outputs = recording.output_numbers
        self._constants = {n: op.array for n, op in enumerate(recording.constants, len(self._inputs))}
        self._stages: list[_Stage] = []
        infos = {n: TensorInfo(tuple(map(shown, x.shape)), x.dtype) for n, x in values.items()}
        named = [n for n in self._inputs if not infos[n].is_fixed]  # These values give symbolic sizes their numbers.
        start, first = 0, len(self._inputs) + len(self._constants)
        for stop in [*(n for n, step in enumerate(steps) if step["op"] == APART), len(steps)]:
            end = len(recording.open_values(stop))
            later = {*_values_in(steps[stop:]), *self._outputs.values()}
            if results := {str(n): n for n in range(first, end) if n in later}:
                earlier = {n for n in _values_in(steps[start:stop]) if n < first and n not in self._constants}
                given = {n: infos[n] for n in sorted(earlier.union(named))}
                part = _Part(recording, range(start, stop), first, given, results)
                self._stages.append(_Stage(compile(part), {str(n): n for n in given}, results))
            if stop < len(steps):
                arguments = steps[stop]["arguments"]["dict"]
                model = recording.models[arguments["model"]["model"]]
                inputs = {name: arguments["inputs"]["dict"][name]["value"] for name in model.inputs}
                outputs = {name: n for n, name in enumerate(model.outputs, end)}
                self._stages.append(_Stage(model.steps(compile, stops_loops) or compile(model), inputs, outputs))
                named += [n for n in outputs.values() if not infos[n].is_fixed]
                start, first = stop + 1, end + len(outputs)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {n: inputs[name] for n, name in self._inputs.items()} | self._constants
        owned = set(arrays)  # These belong to the caller, the model or an earlier output.
        for run, taken, made in self._stages:
            results = run({name: arrays[n] for name, n in taken.items()})
            arrays |= {n: results[name] for name, n in made.items()}
        outputs = {}
        for name, n in self._outputs.items():
            outputs[name] = np.array(arrays[n]) if n in owned else arrays[n]
            owned.add(n)
        return outputs

    def rehearse(self, inputs: Symbolic, prepare: Prepare) -> Sequence[Symbolic]:
        constants = {n: SymbolicArray(array.shape, array.dtype) for n, array in self._constants.items()}
        states = [{n: inputs[name] for n, name in self._inputs.items()} | constants]
        for run, taken, made in self._stages:
            rehearse = getattr(run, "rehearse", lambda given, prepare, run=run: prepare(run, given))
            states = [
                state | {n: outcome[name] for name, n in made.items()}
                for state in states
                for outcome in rehearse({name: state[n] for name, n in taken.items()}, prepare)
            ]
        return [{name: state[n] for name, n in self._outputs.items()} for state in states]


class _Part(Source):
    """The steps between two such models."""

    def __init__(
        self, recording: Script, steps: range, first: int, given: dict[int, TensorInfo], results: dict[str, int]
    ) -> None:
        self._recording, self._steps, self._first, self._given, self._results = recording, steps, first, given, results
        # A file may declare the shapes of its outputs wrongly, so every size is taken from the array.
        self.inputs = {
            str(n): TensorInfo(tuple(f"{n}:{axis}" for axis in range(len(info.shape or ()))), info.dtype)
            for n, info in given.items()
        }
        self.outputs = {}
        names = {n: name for name, n in recording.output_numbers.items()}
        self.labels = {key: names.get(n, f"value {n}") for key, n in results.items()}
        self.digest = xxhash.xxh3_128_hexdigest(f"{recording.digest} {steps}".encode())

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        values = self._recording.replay({n: inputs[str(n)] for n in self._given}, self._steps, self._given, self._first)
        return {name: values[n] for name, n in self._results.items()}


def _values_in(script: Any) -> Iterator[int]:
    """Yield the numbers of the values that a part of a script mentions."""
    match script:
        case {"value": number}:
            yield number
        case {"arguments": {"dict": items}} | {"dict": items}:
            yield from _values_in(list(items.values()))
        case list():
            for item in script:
                yield from _values_in(item)
