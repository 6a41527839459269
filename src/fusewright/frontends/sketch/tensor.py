"""Sketch values, and the calls that made them. Nothing here is ever changed, so a failed call leaves no trace."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusewright.dtypes import F32, F64, DType, as_dtype, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch.arguments import Admit, converted, leaves, mapped
from fusewright.frontends.sketch.sizes import Size, shown
from fusewright.graph import Value, constant, result_type
from fusewright.graph.requests import TileSettings
from fusewright.index import volume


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
    request: KernelRequest | None
    serial: int  # a call comes after those that it depends on


_serials = itertools.count()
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


def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of graph values an operator on sketch values. Its name is part of the `.fw` format."""
    operator = OPERATORS[function.__name__] = Operator(function.__name__, function)

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        return _record(operator, *args, **kwargs)

    return recorded


def _record(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Check a call by making it on graph values, and give its results as sketch values that remember it."""
    try:
        given = operator.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{operator.name}() {error}") from None
    floats = [dtype for x in leaves(given) if (dtype := _float_type(x)) is not None]
    float_type = result_type(*(constant(0, dtype) for dtype in floats)) if floats else F32
    with blaming(operator.name):
        arguments = operator.convert(given, lambda x, verbatim: as_tensor(x, F64 if verbatim else float_type))
        owners = {x.owner for x in leaves(arguments) if isinstance(x, Tensor)} - {None}
        if len(owners) > 1:
            raise ModelError("its operands belong to different sketches")
        results = operator.function(**mapped(arguments, lambda x: x.value if isinstance(x, Tensor) else x))
    call = Call(operator, arguments, len(leaves(results)), _request.get(), next(_serials))
    positions = itertools.count()
    return mapped(results, lambda value: Tensor(value, next(iter(owners), None), call, next(positions)))


def _float_type(x: Any) -> DType | None:
    """The float type that an argument imposes on float64 constants."""
    imposes = isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.ndim > 0 and x.dtype != F64)
    return x.dtype if imposes and is_float(x.dtype) else None


def as_tensor(x: Any, float_type: DType = F32) -> Tensor:
    """A sketch value as it is, or a copy of anything array-like as a constant, with `float_type` for float64."""
    if isinstance(x, Tensor):
        return x
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise ModelError("a constant has masked elements; fill them first")
    array = np.asarray(x.detach() if getattr(x, "requires_grad", False) else x)  # such as a PyTorch parameter
    if array.dtype.kind in "OSU":
        raise TypeError(f"{x!r:.80} is not an array of numbers")
    dtype = as_dtype(array.dtype)
    with np.errstate(over="ignore"):
        return Tensor(constant(array.astype(float_type if dtype == F64 else dtype, order="C")))


def _method(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        result: Tensor = _record(OPERATORS[name], *(operands[::-1] if reflected else operands))
        return result

    return method


def _methods(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return _method(name), _method(name, reflected=True)


class Tensor:
    """A value in a sketch. It has a shape and a type but no elements, and takes memory only between kernels."""

    __slots__ = ("call", "owner", "position", "value")
    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, value: Value, owner: object = None, call: Call | None = None, position: int = 0) -> None:
        self.value = value
        self.owner = owner  # the sketch whose inputs it depends on, if any
        self.call, self.position = call, position  # which result of which call; inputs and constants have none

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(shown, self.value.shape))

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def size(self) -> int | Size:
        return shown(volume(self.value.shape))

    @property
    def T(self) -> Tensor:
        """All axes in reverse order."""
        return _method("permute_dims")(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return _method("matrix_transpose")(self)

    def __repr__(self) -> str:
        return f"Tensor({self.value})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = f"; write fw.{name}(x, ...)" if name in OPERATORS else ""
            raise AttributeError(f"a sketch value has no attribute {name!r}{advice}")

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, bool | np.bool_) for item in items):
            raise ModelError("cannot index with a boolean; use fw.where")
        return _method("subscript")(self, [int(item) if isinstance(item, np.integer) else item for item in items])

    def __len__(self) -> int:
        if not self.ndim or not isinstance(length := self.value.shape[0], int):
            raise TypeError(f"{self} has no fixed length")
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def _has_no_elements(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(f"{self} has no elements until the model runs; use fw's operators, such as fw.where, on it")

    __bool__ = __float__ = __int__ = __array__ = _has_no_elements
    __hash__ = object.__hash__

    __add__, __radd__ = _methods("add")
    __sub__, __rsub__ = _methods("subtract")
    __mul__, __rmul__ = _methods("multiply")
    __truediv__, __rtruediv__ = _methods("divide")
    __floordiv__, __rfloordiv__ = _methods("floor_divide")
    __mod__, __rmod__ = _methods("remainder")
    __pow__, __rpow__ = _methods("pow")
    __matmul__, __rmatmul__ = _methods("matmul")
    __and__, __rand__ = _methods("bitwise_and")
    __or__, __ror__ = _methods("bitwise_or")
    __xor__, __rxor__ = _methods("bitwise_xor")
    __lshift__, __rlshift__ = _methods("bitwise_left_shift")
    __rshift__, __rrshift__ = _methods("bitwise_right_shift")
    __lt__, __gt__ = _methods("less")
    __le__, __ge__ = _methods("less_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
