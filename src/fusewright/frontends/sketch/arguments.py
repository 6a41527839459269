"""Checking and converting an operator's arguments, as its annotations say."""

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from types import EllipsisType, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np

from fusewright.dtypes import as_dtype
from fusewright.errors import ModelError
from fusewright.frontends.sketch.sizes import Size, named_size
from fusewright.graph import Value
from fusewright.index import Expr, Index, specialise

Verbatim: TypeAlias = Annotated[Value, "a float64 constant here keeps its type"]
# This makes a value of an argument. The flag says that the argument is verbatim.
Admit: TypeAlias = Callable[[Any, bool], Any]


def mapped(structure: Any, leaf: Callable[[Any], Any]) -> Any:
    """Nested tuples, lists, dicts and slices with `leaf` applied to whatever else they hold."""
    if isinstance(structure, tuple | list):
        items = [mapped(item, leaf) for item in structure]
        return getattr(structure, "_make", type(structure))(items)
    if isinstance(structure, dict):
        return {key: mapped(item, leaf) for key, item in structure.items()}
    if isinstance(structure, slice):
        return slice(*mapped([structure.start, structure.stop, structure.step], leaf))
    return leaf(structure)


def leaves(structure: Any) -> list[Any]:
    found: list[Any] = []

    def keep(leaf: Any) -> Any:
        found.append(leaf)
        return leaf  # A container such as torch.Size would refuse None.

    mapped(structure, keep)
    return found


def converted(name: str, argument: Any, hint: Any, admit: Admit) -> Any:
    try:
        return _convert(argument, hint, admit)
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be {_describe(hint)}, not {argument!r:.80}") from None


def _convert(x: Any, hint: Any, admit: Admit) -> Any:
    """`x` as the type that `hint` names. It raises TypeError or ValueError if `x` does not fit."""
    kind, parts = get_origin(hint), get_args(hint)
    if kind in (Union, UnionType):
        return _first_fit(x, parts, admit)
    if hint in (Value, Verbatim) and x is not None:
        return admit(x, hint is not Value)
    if kind is Literal and isinstance(x, str) and x in parts:
        return x
    if kind is np.dtype and x is not None:
        return as_dtype(x)
    if kind is Mapping and isinstance(x, Mapping):
        return {str(key): _convert(item, parts[1], admit) for key, item in x.items()}
    if kind in (Sequence, tuple) and isinstance(x, tuple | list | range | np.ndarray):
        hints = parts if kind is tuple else parts * len(x)
        return tuple(_convert(item, part, admit) for item, part in zip(x, hints, strict=True))
    if hint is slice and isinstance(x, slice):
        return slice(*_convert((x.start, x.stop, x.step), tuple[Index | None, Index | None, int | None], admit))
    if hint is Expr and isinstance(x, str):
        return x.expression if isinstance(x, Size) else named_size(x)
    if hint in (int, float) and isinstance(x, Expr):
        return specialise(x)
    if hint is int:
        return operator.index(x)
    if hint is float and isinstance(x, Real):
        return x if isinstance(x, int) else int(x) if isinstance(x, Integral) else float(x)
    if hint is bool and isinstance(x, int | np.bool_):
        return bool(x)
    if kind is None and isinstance(x, hint):
        return x
    raise TypeError


def _first_fit(x: Any, options: Sequence[Any], admit: Admit) -> Any:
    """A size stays symbolic if it may. A Python number stays one if it may, while a NumPy scalar keeps its type."""
    typed = isinstance(x, np.ndarray | np.generic) and not isinstance(x, float)

    def rank(option: Any) -> int:
        if option in (Value, Verbatim):
            return 1 if typed else 3
        return 0 if option is Expr else 2

    for option in sorted(options, key=rank):
        try:
            return _convert(x, option, admit)
        except (TypeError, ValueError):
            continue
    raise TypeError


_WORDS = {
    Value: "a sketch value or an array",
    Verbatim: "a sketch value or an array",
    Expr: "a symbolic size",
    EllipsisType: "...",
    NoneType: "None",
    bool: "True or False",
    float: "a number",
    int: "an integer",
}


def _describe(hint: Any) -> str:
    kind, parts = get_origin(hint), get_args(hint)
    if kind in (Union, UnionType):
        return " or ".join(map(_describe, parts))
    if kind is Literal:
        return " or ".join(map(repr, parts))
    if kind in (Sequence, tuple, Mapping):
        container = "dict" if kind is Mapping else "pair" if kind is tuple else "sequence"
        return f"a {container} of ({_describe(parts[-1])})"
    return "an element type" if kind is np.dtype else _WORDS.get(hint) or f"a {hint.__name__}"
