"""A sketch's calls to the public operators as JSON, and making those calls again on graph values.

Values are numbered in the order they appear: inputs, constants, then each call's results.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from fusewright.dtypes import as_dtype
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.calls import OPERATORS, blaming
from fusewright.frontends.sketch.sizes import named_size
from fusewright.graph import Origin, Value, originating, placeholder
from fusewright.graph.primitives import Constant
from fusewright.graph.requests import TileSettings
from fusewright.index import Index, substitute
from fusewright.index.expr import from_json
from fusewright.runtime.source import Source, TensorInfo


class Script(Source):
    """The arrays and the models that the calls mention lie beside the JSON."""

    def __init__(self, script: dict[str, Any], constants: Sequence[Constant], models: Sequence[Source]) -> None:
        self.script, self.constants, self.models = script, constants, models
        self.inputs, self.outputs = (
            {
                name: TensorInfo(None if shape is None else tuple(shape), as_dtype(dtype))
                for name, shape, dtype, *_ in script[side]
            }
            for side in ("inputs", "outputs")
        )
        self.output_numbers: dict[str, int] = {name: source["value"] for name, _, _, source in script["outputs"]}
        self.digest = xxhash.xxh3_128_hexdigest(json.dumps([script, self.parts_digests]).encode())

    @property
    def parts_digests(self) -> list[str]:
        return [op.digest for op in self.constants] + [model.digest for model in self.models]

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        values = self.replay({n: inputs[name] for n, name in enumerate(self.inputs)}, range(len(self.script["steps"])))
        return {name: values[n] for name, n in self.output_numbers.items()}

    def replay(
        self, given: Mapping[int, Value], steps: range, declared: Mapping[int, TensorInfo] = {}, first: int = 0
    ) -> dict[int, Value]:
        """Return the values by number after some steps, whose results start at `first` unless they open the script.

        The shapes in `declared` name sizes of the given values, as those of the inputs do.
        """
        constants = enumerate(self.constants, len(self.inputs))
        values = {**given, **{n: Value(op, (), op.array.shape, op.array.dtype) for n, op in constants}}
        numbers, sizes = itertools.count(first or len(self.inputs) + len(self.constants)), dict[str, Index]()
        for number, info in [*enumerate(self.inputs.values()), *declared.items()]:
            if number in given:
                sizes |= {name: n for name, n in zip(info.shape or (), given[number].shape) if isinstance(name, str)}

        def decode(x: Any) -> Any:
            match x:
                case {"value": number}:
                    return values[number]
                case {"size": expression}:
                    return substitute([from_json(expression)], sizes)[0]
                case {"model": number}:
                    return self.models[number]
                case {"dict": items}:
                    return {key: decode(item) for key, item in items.items()}
                case {"slice": ends}:
                    return slice(*decode(ends))
                case {"tile": fields}:
                    return TileSettings(*fields)
                case {"ellipsis": _}:
                    return ...
            return [decode(item) for item in x] if isinstance(x, list) else x

        for number in steps:
            step = self.script["steps"][number]
            operator = OPERATORS[step["op"]]
            arguments = operator.convert(decode(step["arguments"]), _already_a_value)
            kernel, tile = "", arguments.get("settings")
            if "kernel" in step:
                kernel, tile = f"one_kernel {step['kernel']}", tile or decode(self.script["kernels"][step["kernel"]])
            origin = Origin(operator.name, f"{operator.name}_{number}", kernel, tile)
            with originating(origin), blaming(f"{origin.op} {origin.name!r}"):
                values.update((next(numbers), x) for x in leaves(operator.function(**arguments)))
        return values

    def check(self) -> None:
        """Raise what making its calls in a sketch would, where symbolic sizes have no values yet."""
        self.trace({name: open_input(name, info) for name, info in self.inputs.items()})

    def open_values(self, steps: int | None = None) -> dict[int, Value]:
        """Return the values by number, after all steps or the first few, where symbolic sizes have no values yet."""
        inputs = {n: open_input(name, info) for n, (name, info) in enumerate(self.inputs.items())}
        return self.replay(inputs, range(len(self.script["steps"]) if steps is None else steps))


def open_input(name: str, info: TensorInfo) -> Value:
    return placeholder(name, tuple(named_size(n) if isinstance(n, str) else n for n in info.shape or ()), info.dtype)


def _already_a_value(x: Any, _: bool) -> Value:
    if not isinstance(x, Value):
        raise TypeError
    return x
