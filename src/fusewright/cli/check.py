"""`fusewright check`: the kernels against the graph evaluated in float64 by NumPy."""

import logging
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fusewright.api.arguments import check_names
from fusewright.api.model import Model
from fusewright.cli.arrays import read_arrays
from fusewright.cli.request import by_name, model_and_inputs
from fusewright.cli.text import Outcome, table, typed
from fusewright.devices.cache import key_of
from fusewright.dtypes import F64, Array, is_float
from fusewright.errors import InputError
from fusewright.functions import Fn
from fusewright.graph import NotKnownError, Stage, Value, apply, constant, placeholder, rewrite, topological, users_of
from fusewright.graph.evaluate import evaluate
from fusewright.graph.primitives import Compact
from fusewright.operators.indexing import positions
from fusewright.operators.scatter import count_true
from fusewright.runtime.dispatcher import Dispatcher
from fusewright.runtime.pieces import PieceRunner
from fusewright.runtime.session import Session
from fusewright.runtime.source import Source

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
# These apply where floats become such types.
ROUNDED_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float8": 0.2, "int8": 5e-2, "uint8": 5e-2}
ROUNDING = "the reference is in float64, so a model that amplifies rounding differs too; --expected can tell that apart"


def check(arguments: Namespace) -> Outcome:
    """Compare a model with a reference, and name the first value that differs."""
    checker = checked(*model_and_inputs(arguments), arguments.expected, arguments.tolerance)
    return Outcome(f"{table(checker.rows.values(), '<<<')}\n{checker.verdict}".lstrip(), checker.status)


def checked(
    model: Model, inputs: Mapping[str, Array], expected: Path | None = None, tolerance: float | None = None
) -> "Checker":
    """Return the comparison with the outputs in the file `expected`, or else with the float64 reference."""
    checker = Checker(model.session, tolerance)
    found = model.run(inputs)  # This also finds any fault in the inputs.
    if expected:
        checker.compare(_numbered(found, model), _expected_outputs(expected, model), checker.tolerance_for([]))
    else:
        typed_inputs = {name: inputs[name].astype(info.dtype) for name, info in model.inputs.items()}
        steps = model.source.steps(lambda piece: partial(checker.check, piece))
        (steps or partial(checker.check, model.source))(typed_inputs)
    return checker


def _numbered(outputs: Mapping[str, Array], model: Model) -> dict[str, Array]:
    """With positions in place of labels that are strings, and -1 for a string that is none of them."""
    numbered = dict(outputs)
    for name in (name for name, info in model.outputs.items() if info.labels and name in outputs):
        places = {label: place for place, label in enumerate(model.outputs[name].labels)}
        numbered[name] = np.reshape([places.get(x, -1) for x in outputs[name].flat], outputs[name].shape)
    return numbered


def _expected_outputs(path: Path, model: Model) -> dict[str, Array]:
    expected = _numbered(by_name(read_arrays(path), list(model.outputs)), model)
    check_names(expected, model.outputs, str(path), partial=True)
    for name, array in expected.items():
        if not np.can_cast(array.dtype, F64, "same_kind"):
            raise InputError(f"{name!r} in {path} is {array.dtype}; expected real numbers")
    return expected


@dataclass
class Checker:
    """It collects a row of the table for each output that it compares, and keeps the first fault."""

    session: Session
    tolerance: float | None
    rows: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    fault: str | None = None

    @property
    def verdict(self) -> str:
        return self.fault or f"ok: the results on {self.session.device.name} match the reference"

    @property
    def status(self) -> int:
        return 1 if self.fault else 0

    def tolerance_for(self, values: Sequence[Value]) -> float:
        if self.tolerance is not None:
            return self.tolerance
        rounded = {x.dtype for x in values if any(is_float(operand.dtype) for operand in x.operands)}
        return max(ROUNDED_TOLERANCES.get(str(kind), TOLERANCE) for kind in {self.session.options.precision, *rounded})

    def compare(self, found: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float) -> list[str]:
        errors = {name: relative_error(found[name], array) for name, array in expected.items()}
        for name, error in errors.items():
            shape = typed(found[name].dtype, found[name].shape)
            self.rows[name] = name, shape, f"relative error {error:.1e} (tolerance {tolerance:g})"
        differing = [name for name, error in errors.items() if error > tolerance]
        if differing:
            name = differing[0]
            self.fault = f"FAILED: output {name!r} differs{_where(found[name], expected[name])}"
        return differing

    def check(self, source: Source, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Check one graph. A model with host steps has several, each given what the kernels before it computed."""
        found = PieceRunner(Dispatcher(source, self.session))(inputs)
        if self.fault is None:
            log.info("evaluating the reference")
            labels = [source.labels.get(name, name) for name in found]
            results = dict(zip(labels, _trace(source, inputs).values()))
            expected = dict(zip(results, _reference(list(results.values()), inputs, list(found.values()))))
            tolerance = self.tolerance_for(topological(results.values()))
            if differing := self.compare(dict(zip(labels, found.values())), expected, tolerance):
                first = self._first_fault(source, inputs, results, differing[0], tolerance)
                self.fault = f"{self.fault}\n{first}\n{ROUNDING}"
        return found

    def _first_fault(
        self, source: Source, inputs: Mapping[str, Array], results: Mapping[str, Value], output: str, tolerance: float
    ) -> str:
        """Bisect. Each trial compiles only what one value depends on, so the fusion before it stays as it was."""
        values, wrong, where = _operator_results(results), results[output], ""
        suspects = set(values)
        while ancestors := [x for x in topological([wrong])[:-1] if x in suspects]:
            log.info("searching %d values for the first that differs", len(ancestors))
            trial = ancestors[len(ancestors) // 2]
            (found,) = PieceRunner(Dispatcher(_Probe(source, values.index(trial)), self.session))(inputs).values()
            (expected,) = evaluate([trial], inputs, exact=True)
            if relative_error(found, expected) > tolerance:
                wrong, where = trial, _where(found, expected)
            else:
                suspects -= set(topological([trial]))
        return f"the first value that differs is the result of {wrong.origin.op} {wrong.origin.name!r}{where}"


class _Probe(Source):
    """A model whose only output is the result of one of its operators."""

    def __init__(self, source: Source, number: int) -> None:
        self._source, self._number = source, number
        self.inputs, self.outputs = source.inputs, {}
        self.digest = key_of(source.digest, "probe", number)

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        return {"probe": _operator_results(self._source.trace(inputs))[self._number]}


def _reference(values: Sequence[Value], inputs: Mapping[str, Array], found: Sequence[Array]) -> list[Array]:
    """What follows the elements that a `Compact` keeps is arbitrary. So the graph is evaluated with zeros and with ones
    there, and where the two results differ, whatever was found is right."""

    def followed_by(fill: bool, value: Value) -> Value | None:
        if not isinstance(value.op, Compact):
            return None
        return apply(Fn.WHERE, positions(value, 1) < count_true(value.operands[0]), value, fill)

    if not any(isinstance(x.op, Compact) for x in topological(values)):
        return evaluate(values, inputs, exact=True)
    both = (evaluate(rewrite(values, partial(followed_by, fill)), inputs, exact=True) for fill in (False, True))
    return [np.where(_differences(a, b) == 0, a, own) for a, b, own in zip(*both, found)]


def _operator_results(results: Mapping[str, Value]) -> list[Value]:
    """Return the values that one source operator hands to another."""
    values = topological(results.values())
    users = users_of(values)
    computed = (x for x in values if x.stage is Stage.RUN and x.operands)
    return [x for x in computed if any(user.origin != x.origin for user in users[x])]


def _trace(source: Source, arrays: Mapping[str, Array]) -> dict[str, Value]:
    """Return the graph for these inputs. Those whose elements decide its sizes become constants."""
    given = {name: placeholder(name, arrays[name].shape, info.dtype) for name, info in source.inputs.items()}
    while True:
        try:
            return source.trace(given)
        except NotKnownError as error:
            given |= {name: constant(arrays[name]) for name in error.inputs}


def _differences(found: Array, expected: Array) -> Array:
    a, b = found.astype(F64), expected.astype(F64)
    with np.errstate(all="ignore"):
        # The last case is an overflow.
        same = (a == b) | (np.isnan(a) & np.isnan(b)) | (a == b.astype(found.dtype)) & np.isinf(a)
        return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def relative_error(found: Array, expected: Array) -> float:
    """Return the norm of the difference over that of the expected values. Infinities and NaNs must match."""
    if found.shape != expected.shape:
        return np.inf
    finite = np.nan_to_num(expected.astype(F64), posinf=0, neginf=0)
    unit = np.abs(finite).max(initial=0) or 1  # In this unit, no square of an expected value overflows.
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(_differences(found, expected) / unit) / (np.linalg.norm(finite / unit) or 1))


def _where(found: Array, expected: Array) -> str:
    if found.shape != expected.shape:
        return f": its shape is {list(found.shape)}, expected {list(expected.shape)}"
    worst = np.unravel_index(_differences(found, expected).argmax(), found.shape)
    return f", most at {list(map(int, worst))}: {float(found[worst]):.7g}, expected {float(expected[worst]):.7g}"
