"""The calls that a sketch is made of. Nothing here is ever changed, so a failed call leaves no trace."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fusewright.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import Admit, converted
from fusewright.frontends.sketch.sizes import Size, shown
from fusewright.graph import Value
from fusewright.graph.requests import TileSettings


@dataclass(frozen=True)
class Operator:
    """A public operator: a function of graph values, whose annotations say how to read its arguments."""

    name: str
    function: Callable[..., Any]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def convert(self, arguments: Mapping[str, Any], admit: Admit) -> dict[str, Any]:
        hints = self.function.__annotations__
        return {name: converted(name, argument, hints[name], admit) for name, argument in arguments.items()}


OPERATORS: dict[str, Operator] = {}


@dataclass(frozen=True, eq=False)
class KernelRequest:
    """One `one_kernel` block."""

    settings: TileSettings | None


@dataclass(frozen=True, eq=False)
class Call:
    """One use of an operator, with its arguments as converted and the number of its results."""

    operator: Operator
    arguments: dict[str, Any]
    results: int
    request: KernelRequest | None = field(default_factory=lambda: _request.get())
    serial: int = field(default_factory=itertools.count().__next__)  # A call comes after those that it depends on.


@dataclass(frozen=True, eq=False)
class Term:
    """What a sketch value holds at one moment: an input, a constant, or a result of a call."""

    value: Value
    owner: object = None  # This is the sketch whose inputs the term depends on, if any.
    call: Call | None = None
    position: int = 0  # This says which of the call's results it is.

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(shown, self.value.shape))

    @property
    def dtype(self) -> DType:
        return self.value.dtype


_request: ContextVar[KernelRequest | None] = ContextVar("request", default=None)


@contextmanager
def one_kernel(settings: TileSettings | None = None) -> Iterator[None]:
    """The operators called inside the block become exactly one kernel, or compiling says why they cannot.

    `settings` is the tile of the product or convolution among them.
    """
    if _request.get():
        raise ModelError("one_kernel blocks cannot be nested")
    token = _request.set(KernelRequest(converted("settings", settings, TileSettings | None, lambda x, _: x)))
    try:
        yield
    finally:
        _request.reset(token)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Put the operator's name in front of an error."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{where}: {error}") from None
