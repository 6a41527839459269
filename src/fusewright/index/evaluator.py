"""Evaluating many expressions for many sizes, as one Python function that works out each atom once."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from fusewright.index.expr import Atom, Index, Operation, Var, terms_of

Evaluator = Callable[[Mapping[str, Any]], tuple[Any, ...]]

# As in kernels, a divisor of 0 counts as 1. Only an empty tensor's extent makes one.
_SPELLINGS = {"//": "({}) // max({}, 1)", "%": "({}) % max({}, 1)", "min": "min({}, {})", "max": "max({}, {})"}


def evaluator(expressions: Iterable[Index], on_arrays: bool = False) -> Evaluator:
    """Return a function from the variables' values, by name, to those of the expressions."""
    names: dict[Atom, str] = {}
    lines = ["def evaluate(sizes):"]

    def name(atom: Atom) -> str:
        if atom not in names:
            if isinstance(atom, Operation):
                value = _SPELLINGS[atom.kind].format(spell(atom.left), spell(atom.right))
            else:
                assert isinstance(atom, Var)
                value = f"sizes[{atom.name!r}]"
            lines.append(f" {names.setdefault(atom, f'a{len(names)}')} = {value}")
        return names[atom]

    def spell(x: Index) -> str:
        return " + ".join("*".join([str(c), *map(name, monomial)]) for monomial, c in terms_of(x).items())

    @cache
    def result(x: Index) -> str:
        text = spell(x)
        lines.append(f" r{len(lines)} = {text}")
        return f"r{len(lines) - 1}, "

    results = "".join(map(result, expressions))
    scope: dict[str, Any] = {"min": np.minimum, "max": np.maximum} if on_arrays else {}
    exec("\n".join([*lines, f" return ({results})"]), scope)
    return scope.pop("evaluate")  # type: ignore[no-any-return]
