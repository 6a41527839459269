"""A sketch, frozen: the script of the calls behind its outputs, as the runtime takes it and as a file holds it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, Self

import numpy as np

from fusewright.dtypes import U8, Array, as_dtype
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.calls import OPERATORS, Call, KernelRequest, Term, blaming
from fusewright.frontends.sketch.ops.models import APART  # Importing any of the operators fills their table.
from fusewright.frontends.sketch.pipeline import Pipeline
from fusewright.frontends.sketch.script import Script
from fusewright.graph.primitives import Constant
from fusewright.graph.requests import TileSettings
from fusewright.index import Expr, variables
from fusewright.index.expr import to_json
from fusewright.runtime.source import Run, Source, Steps


class Recording(Script):
    @classmethod
    def of(cls, inputs: Mapping[str, Term], outputs: Mapping[str, Term]) -> Self:
        """Record everything that the outputs depend on."""
        calls, constants = _ancestry(list(outputs.values()))
        sizes = {size for x in inputs.values() for size in x.shape}
        labels = tuple(f"{call.arguments['label']}." for call in calls if call.operator.name == APART)
        numbers: dict[Any, int] = {x.value.op: n for n, x in enumerate(inputs.values())}
        count = len(numbers) + len(constants)
        numbers |= {op: n for n, op in enumerate(constants, len(numbers))}
        models: list[Source] = []
        requests: dict[KernelRequest, int] = {}

        def encode(x: Any) -> Any:
            match x:
                case Term():
                    return {"value": numbers[x.call] + x.position if x.call else numbers[x.value.op]}
                case Expr():
                    if unknown := sorted(
                        var.name for var in variables(x) if var.name not in sizes and not var.name.startswith(labels)
                    ):
                        raise ModelError(f"no input has a size named {unknown[0]!r}")
                    return {"size": to_json(x)}
                case Source():
                    models.append(x)
                    return {"model": len(models) - 1}
                case dict():
                    return {"dict": {key: encode(item) for key, item in x.items()}}
                case tuple():
                    return [encode(item) for item in x]
                case slice():
                    return {"slice": encode((x.start, x.stop, x.step))}
                case TileSettings():
                    return {"tile": astuple(x)}
                case np.dtype():
                    return x.name
            return {"ellipsis": None} if x is ... else x

        steps = []
        for call in calls:
            with blaming(call.operator.name):
                step = {"op": call.operator.name, "arguments": encode(call.arguments)}
            if call.request:
                step["kernel"] = requests.setdefault(call.request, len(requests))
            steps.append(step)
            numbers[call], count = count, count + call.results
        script = {
            "inputs": [[name, _plain(x.shape), x.dtype.name] for name, x in inputs.items()],
            "constants": [[op.array.shape, op.array.dtype.name] for op in constants],
            "models": len(models),
            "kernels": [encode(request.settings) for request in requests],
            "steps": steps,
            "outputs": [[name, _plain(x.shape), x.dtype.name, encode(x)] for name, x in outputs.items()],
        }
        return cls(script, constants, models)

    def steps(self, compile: Callable[[Source], Run], stops_loops: bool = False) -> Steps | None:
        apart = any(step["op"] == APART for step in self.script["steps"])
        return Pipeline(self, compile, stops_loops) if apart else None

    def serialised(self) -> dict[str, Array]:
        """Return the whole model as arrays of bytes, from which `restore` makes it again."""
        parts = {"script": np.frombuffer(json.dumps(self.script).encode(), U8)}
        parts |= {f"constant{n}": op.array.reshape(-1).view(U8) for n, op in enumerate(self.constants)}
        for number, model in enumerate(self.models):
            parts |= {f"model{number}.{key}": part for key, part in model.serialised().items()}
        return parts


def restore(parts: Mapping[str, Array], restore_model: Callable[[Mapping[str, Array]], Source]) -> Recording:
    """Rebuild a recording from its `serialised` form. `restore_model` does the same for what it calls."""
    try:
        script = json.loads(bytes(parts["script"]))
        if unknown := sorted({step["op"] for step in script["steps"]} - OPERATORS.keys()):
            raise UnsupportedError(f"the saved sketch uses the operators {unknown}; load it with a newer Fusewright")
        constants = [
            Constant(parts[f"constant{n}"].view(as_dtype(dtype)).reshape(shape))
            for n, (shape, dtype) in enumerate(script["constants"])
        ]
        models = [restore_model(parts_under(f"model{n}.", parts)) for n in range(script["models"])]
        recording = Recording(script, constants, models)
        recording.check()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the saved sketch is damaged: {error!r}") from None
    return recording


def parts_under(prefix: str, parts: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): part for key, part in parts.items() if key.startswith(prefix)}


def _plain(shape: Sequence[int | str]) -> list[int | str]:
    return [str(size) if isinstance(size, str) else size for size in shape]


def _ancestry(outputs: list[Term]) -> tuple[list[Call], list[Constant]]:
    """Return the calls behind some values in the order they were made, and their constants, equal ones counted once."""
    calls: set[Call] = set()
    pending = list(outputs)
    while pending:
        if (call := pending.pop().call) and call not in calls:
            calls.add(call)
            pending += [x for x in leaves(call.arguments) if isinstance(x, Term)]
    ordered = sorted(calls, key=lambda call: call.serial)
    given = [
        x.value.op for x in leaves([*(c.arguments for c in ordered), outputs]) if isinstance(x, Term) and not x.call
    ]
    return ordered, list(dict.fromkeys(op for op in given if isinstance(op, Constant)))
