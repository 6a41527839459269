"""Tracing a source for a signature, and tightening the signature by what the trace found out."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import BOOL, I64
from fusewright.errors import InputError, ModelError
from fusewright.graph import Value, cast, constant, iota
from fusewright.graph.primitives import Input
from fusewright.graph.value import current_origin
from fusewright.graph.views import concat, reshape
from fusewright.index import Expr, Index, Strides, Var, bounds, guards, substitute, variable, variables
from fusewright.runtime.signature import Signature
from fusewright.runtime.source import Source

MOST_NAMED = 12  # An error names at most this many inputs.


class SizeError(InputError, ModelError):
    """A model with open sizes does not work out for those it was given: the fault may be the call's or the model's."""


@dataclass(frozen=True)
class Trace:
    signature: Signature
    inputs: list[Value]
    results: dict[str, Value]
    guards: guards.Guards

    @property
    def strides(self) -> dict[str, Strides]:
        """These are the strides of the callers' own arrays for the results."""
        return {name: own for name, own in zip(self.results, self.signature.strides[len(self.inputs) :]) if own}


def trace(source: Source, signature: Signature, branchless: bool = False, made: guards.Guards | None = None) -> Trace:
    """The variables of the signature need examples. The guards also go into `made`, even if tracing fails."""
    inputs, given = _inputs(source, signature)
    with guards.recording(lambda: str(current_origin()), branchless) as assumed:
        try:
            return Trace(signature, inputs, source.trace(given), assumed)
        except ModelError as error:
            if all(info.is_fixed for info in source.inputs.values()):
                raise
            found = [
                f"{name!r}: {x.dtype}{list(map(guards.traced, x.shape))}" for name, x in zip(source.inputs, inputs)
            ]
            listed = ", ".join(found[:MOST_NAMED] + ["..."] * (len(found) > MOST_NAMED))
            raise SizeError(f"{error}; the inputs are {{{listed}}}") from None
        finally:
            if made is not None:
                made |= assumed


def _inputs(source: Source, signature: Signature) -> tuple[list[Value], dict[str, Value]]:
    """Return a placeholder for each input, and what the source is given: those, except where the elements are known."""
    types, strides = {name: info.dtype for name, info in source.inputs.items()}, signature.strides
    placeholders = [
        Value(Input(name, strides[n] if strides else None, name in source.weights), (), shape, dtype)
        for n, ((name, dtype), shape) in enumerate(zip(types.items(), signature.shapes))
    ]
    given = dict(zip(types, placeholders))
    for position, elements in signature.elements:
        (name, dtype), shape = list(types.items())[position], tuple(map(guards.specialise, signature.shapes[position]))
        if isinstance(elements, bytes):
            given[name] = constant(np.frombuffer(elements, dtype).reshape(shape))
        else:
            parts = [cast(iota((1,), x, I64 if dtype == BOOL else dtype), dtype) for x in elements]
            given[name] = reshape(concat(parts), shape)
    return placeholders, given


def tightened(signature: Signature, conditions: guards.Guards) -> Signature:
    """Return the signature without calls that the conditions rule out, as far as it can say that: a size that equals a
    sum of others becomes that sum, and ranges shrink. Kernels then know it too."""
    left = list(conditions)

    def replace(var: Var, value: Index) -> None:
        nonlocal signature, left
        signature = signature.map(lambda x: substitute([x], {var.name: value})[0])
        left = [x for x in dict.fromkeys(substitute(left, {var.name: value})) if bounds(x)[0] < 0]

    while found := _definition(left):
        var, value = found
        left += value - var.lo, var.hi - value
        replace(var, value)
    for var in signature.variables:
        if (ends := _range(var, [x for x in left if var in variables(x)])) != (var.lo, var.hi):
            replace(var, ends[0] if ends[0] == ends[1] else variable(var.name, *ends, example=var.example))
    return signature


def _definition(conditions: list[Index]) -> tuple[Var, Index] | None:
    """Return a variable that the conditions make equal to an expression of others, in which no size is subtracted."""
    known = set(conditions)
    for x in (x for x in conditions if isinstance(x, Expr) and -x in known):
        for var in sorted(x.variables, key=lambda var: (len(var.name), var.name), reverse=True):
            rest = x + Expr({(var,): 1})
            adds = isinstance(rest, int) or all(c > 0 for monomial, c in rest.terms.items() if monomial)
            if var not in variables(rest) and adds and (isinstance(rest, int) or not _is_simpler(rest, var)):
                return var, rest
    return None


def _is_simpler(x: Expr, var: Var) -> bool:
    """Of two variables that are equal, the earlier one stays."""
    return isinstance(x.atom, Var) and (len(x.atom.name), x.atom.name) > (len(var.name), var.name)


def _range(var: Var, conditions: list[Index]) -> tuple[int, int]:
    def ruled_out(lo: int, hi: int) -> bool:
        part = lo if lo == hi else variable(var.name, lo, hi)
        return any(bounds(x)[1] < 0 for x in substitute(conditions, {var.name: part}))

    def reach(end: int, step: int) -> int:
        """Return the first value from one end on that cannot be ruled out along with all before it."""
        values = range(end, (var.example or 0), step)
        if not (values and ruled_out(end, end)):
            return end
        return end + step * bisect_left(values, True, key=lambda n: not ruled_out(min(end, n), max(end, n)))

    return reach(var.lo, 1), reach(var.hi, -1)
