"""The table of operators. A Python function's signature says how a node's inputs and attributes reach it.

Inputs fill the positional parameters and attributes are passed by name, so a parameter that may be either serves both
the opsets in which it was an attribute and those in which it is an input. Its annotation says what it arrives as:

    Value                           a tensor
    Value | None                    a tensor that may be left out
    Like                            a tensor of which only the shape and type matter
    Known                           a tensor whose elements the function reads with `graph.known`
    Sizes, Size                     integers that may be symbolic
    Ints, Floats, int, float, bool  plain numbers: the model compiles again when an input changes them

The keywords `node` and `scope` receive the node itself, and the values that its subgraphs can see. A function returns
one result, or a tuple of them.

Nothing in a node is passed over in silence. A function uses every parameter that it has, and an input or attribute for
which it has none is refused, unless the function is marked with `moot` or `only_at` for that attribute.
"""

import inspect
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from fusewright.dtypes import F32, I64
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.graph import Value, constant, known_numbers, known_sizes
from fusewright.index import Index, volume
from fusewright.index.guards import traced

Like: TypeAlias = Annotated[Value, "only its shape and type"]
Known: TypeAlias = Annotated[Value, "read while tracing"]
Size: TypeAlias = Index
Sizes: TypeAlias = Sequence[Index]
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Texts: TypeAlias = Sequence[str]
Item: TypeAlias = Value | list[Value] | None  # A name stands for a tensor, a sequence or an empty optional.

_F = TypeVar("_F", bound=Callable[..., Any])


def _one(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ModelError(f"expected one number, but found {len(items)}")
    return items[0]


def _numbers(value: Value) -> list[Any]:
    return list(known_numbers(value).reshape(-1).tolist())


def _with_optionals(table: dict[Any, Any]) -> dict[Any, Any]:
    return table | {kind | None: entry for kind, entry in table.items()}


_READERS: dict[Any, Callable[[Value], Any]] = _with_optionals(
    {
        Known: lambda value: value,
        Sizes: known_sizes,
        Size: lambda value: _one(known_sizes(value)),
        Ints: lambda value: [int(x) for x in _numbers(value)],
        Floats: lambda value: [float(x) for x in _numbers(value)],
        int: lambda value: int(_one(_numbers(value))),
        float: lambda value: float(_one(_numbers(value))),
        bool: lambda value: bool(_one(_numbers(value))),
    }
)
_TENSORS = _with_optionals({Value: None, Like: None}).keys() | _READERS.keys()
_ATTRIBUTE_TYPES: dict[Any, Any] = _with_optionals(
    {
        Size: int,
        int: int,
        bool: int,
        float: int | float,
        str: str,
        OnnxGraph: OnnxGraph,
        StoredTensor: StoredTensor,
        Value: object,
    }
)
_LIST_TYPES: dict[Any, Any] = _with_optionals({Sizes: int, Ints: int, Floats: int | float, Texts: str})


_MOOT: dict[Callable[..., Any], dict[str, Any]] = {}
_ONLY_AT: dict[Callable[..., Any], dict[str, Any]] = {}


def _marking(table: dict[Callable[..., Any], dict[str, Any]], entries: dict[str, Any]) -> Callable[[_F], _F]:
    def mark(function: _F) -> _F:
        table[function] = entries
        return function

    return mark


def moot(**reasons: str) -> Callable[[_F], _F]:
    """Mark attributes that cannot change what the function has to give, each with the reason why."""
    return _marking(_MOOT, reasons)


def only_at(**defaults: Any) -> Callable[[_F], _F]:
    """Mark attributes that are implemented only at their defaults."""
    return _marking(_ONLY_AT, defaults)


@dataclass(frozen=True)
class OnnxOperator:
    function: Callable[..., Any]
    since: int  # This is the first version of the operator's domain that `function` implements.

    @cached_property
    def _lender(self) -> "OnnxOperator | None":
        """`**attributes: Annotated[Any, other]` stands for the attributes that another operator takes."""
        rest = inspect.signature(self.function).parameters.get("attributes")
        return stage(get_args(rest.annotation)[1]) if rest else None

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        own = {name: p for name, p in inspect.signature(self.function).parameters.items() if name != "attributes"}
        borrowed = self._lender.parameters if self._lender else {}
        return {**own, **{name: p for name, p in borrowed.items() if p.kind is p.KEYWORD_ONLY and name not in own}}

    @cached_property
    def moot(self) -> dict[str, str]:
        return (self._lender.moot if self._lender else {}) | _MOOT.get(self.function, {})

    @cached_property
    def only_at(self) -> dict[str, Any]:
        return (self._lender.only_at if self._lender else {}) | _ONLY_AT.get(self.function, {})

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]

    def _parameter(self, position: int) -> inspect.Parameter | None:
        if position < len(self._positional):
            return self._positional[position]
        return next((p for p in self._positional if p.kind is p.VAR_POSITIONAL), None)

    def reads(self, position: int) -> bool:
        """Tell whether tracing needs the elements of this input."""
        return (parameter := self._parameter(position)) is not None and parameter.annotation in _READERS

    def measures(self, position: int) -> bool:
        """Tell whether the results are independent of the elements of this input."""
        return (parameter := self._parameter(position)) is not None and parameter.annotation == Like

    def __call__(self, node: OnnxNode, inputs: Sequence[Item], **context: Any) -> Sequence[Item]:
        """Return a node's results. Of the `context`, the function is given what it has parameters for."""
        named = self.attributes(node.attributes)
        named |= {name: item for name, item in {"node": node, **context}.items() if name in self.parameters}
        variadic = []
        for position, item in enumerate(inputs):
            if (parameter := self._parameter(position)) is None:
                if item is not None and "." in node.op:  # Other domains add inputs without a new version.
                    raise UnsupportedError(f"its input {position}, counted from 0, is not implemented")
                if item is not None:
                    raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(self._positional)}")
            elif parameter.kind is parameter.VAR_POSITIONAL:
                variadic.append(self._input(parameter, item))
            elif node.inputs[position]:
                named[parameter.name] = self._input(parameter, item)
        for name, parameter in self.parameters.items():
            required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
            if required and name not in named and parameter.annotation != Value | None:
                raise ModelError(f"its input or attribute {name!r} is missing")
            if required:
                named.setdefault(name, None)
        leading = [named.pop(p.name, p.default) for p in self._positional if p.kind is not p.VAR_POSITIONAL]
        results = self.function(*leading, *variadic, **named)
        return results if isinstance(results, tuple) else (results,)

    def _input(self, parameter: inspect.Parameter, item: Any) -> Any:
        if item is None and parameter.annotation == Value | None:
            return None
        if parameter.annotation in _TENSORS and not isinstance(item, Value):
            raise ModelError(f"its input {parameter.name!r} must be a tensor")
        if parameter.annotation == list[Value] and not isinstance(item, list):
            raise ModelError(f"its input {parameter.name!r} must be a sequence")
        if parameter.annotation not in _READERS:
            return item
        limits.check_limit(f"the size of its input {parameter.name!r}", traced(volume(item.shape)), limits.PARTS)
        return _READERS[parameter.annotation](item)

    def attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a node's attributes as the function's arguments."""
        for name in given.keys() & self.only_at.keys():
            if given[name] != (default := self.only_at[name]):
                raise UnsupportedError(f"the attribute {name!r} is implemented for {default!r}, not {given[name]!r}")
        needed = [name for name in given if name not in self.moot and name not in self.only_at]
        check_attributes(needed, self.parameters)
        return {name: self._attribute(name, given[name]) for name in needed}

    def _attribute(self, name: str, attribute: Any) -> Any:
        kind = self.parameters[name].annotation
        if kind in _LIST_TYPES:
            types = set(map(type, attribute)) if isinstance(attribute, tuple) else {object}
            fits = all(issubclass(x, _LIST_TYPES[kind]) for x in types)
        else:
            fits = kind is Any or isinstance(attribute, _ATTRIBUTE_TYPES.get(kind, ()))
        if not fits:
            raise ModelError(f"its attribute {name!r} has the wrong type")
        if kind in (Value, Value | None):
            return attribute.value if isinstance(attribute, StoredTensor) else numbers_as_value(attribute)
        return bool(attribute) if kind is bool else attribute


def check_attributes(given: Iterable[str], implemented: Container[str]) -> None:
    for name in given:
        if name not in implemented:
            raise UnsupportedError(f"the attribute {name!r} is not implemented")


def numbers_as_value(numbers: float | Sequence[float]) -> Value:
    """Return a numeric attribute as a tensor of the type that ONNX stores it in."""
    listed = numbers if isinstance(numbers, Sequence) else [numbers]
    return constant(numbers, I64 if all(isinstance(x, int) for x in listed) else F32)


OPERATORS: dict[str, list[OnnxOperator]] = {}


def operator(*names: str, since: int = 1) -> Callable[[_F], _F]:
    """Register a function as the meaning of these operators, from version `since` until a later one takes over."""

    def register(function: _F) -> _F:
        for name in names:
            OPERATORS.setdefault(name, []).append(OnnxOperator(function, since))
            OPERATORS[name].sort(key=lambda entry: -entry.since)
        return function

    return register


@cache
def stage(function: Callable[..., Any]) -> OnnxOperator:
    """Wrap a function that has no name in the table, such as one stage of an expanded operator."""
    return OnnxOperator(function, 1)


def operator_for(node: OnnxNode) -> OnnxOperator | None:
    if node.function:
        return node.function if isinstance(node.function, OnnxOperator) else stage(node.function)
    return next((entry for entry in OPERATORS.get(node.op, ()) if entry.since <= node.version), None)


def choose(what: str, found: Any, choices: dict[Any, Any]) -> Any:
    if found not in choices:
        raise UnsupportedError(f"{what} {found!r} is not implemented; use one of {sorted(choices)}")
    return choices[found]


def together(**inputs: object) -> None:
    """Refuse some of these optional inputs without the others, since they would have no effect."""
    if len({item is None for item in inputs.values()}) > 1:
        raise ModelError(f"its inputs {', '.join(inputs)} must be given together")
