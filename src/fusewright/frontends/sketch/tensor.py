"""Sketch values. They behave as NumPy's arrays do, and each operator on them records a call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusewright.dtypes import F32, F64, DType, as_dtype, is_float
from fusewright.errors import ModelError
from fusewright.frontends.sketch.arguments import leaves, mapped
from fusewright.frontends.sketch.calls import OPERATORS, Call, Operator, Term, blaming
from fusewright.frontends.sketch.refusals import refuse
from fusewright.frontends.sketch.sizes import Size, shown
from fusewright.frontends.sketch.storage import Lens, Order, Storage
from fusewright.graph import Value, constant, result_type
from fusewright.index import volume

# What NumPy's functions, and its arrays' methods, do with sketch values. `numpy_api` fills this in.
NUMPY: dict[Any, Callable[..., Any]] = {}


def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of graph values an operator on sketch values. Its name is part of the `.fw` format."""
    operator = OPERATORS[function.__name__] = Operator(function.__name__, function)

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        return _record(operator, *args, **kwargs)

    return recorded


def record(name: str, /, *args: Any) -> Tensor:
    result: Tensor = _record(OPERATORS[name], *args)
    return result


def _record(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Check a call by making it on graph values, and give its results as sketch values that remember it."""
    try:
        given = operator.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{operator.name}() {error}") from None
    floats = [dtype for x in leaves(given) if (dtype := _float_type(x)) is not None]
    float_type = result_type(*(constant(0, dtype) for dtype in floats)) if floats else F32
    operands: list[Tensor] = []

    def admit(x: Any, verbatim: bool) -> Term:
        operands.append(as_tensor(x, F64 if verbatim else float_type))
        return operands[-1].term

    with blaming(operator.name):
        arguments = operator.convert(given, admit)
        owners = {x.owner for x in leaves(arguments) if isinstance(x, Term)} - {None}
        if len(owners) > 1:
            raise ModelError("its operands belong to different sketches")
        results = operator.function(**mapped(arguments, lambda x: x.value if isinstance(x, Term) else x))
    call, positions = Call(operator, arguments, len(leaves(results))), itertools.count()
    row_major = all(x.order or x.ndim < 2 for x in operands)  # NumPy lays a result out like its operands.

    def result(value: Value) -> Tensor:
        order = Order.CONTIGUOUS if row_major or value.rank < 2 else Order.UNKNOWN
        return Tensor(Term(value, next(iter(owners), None), call, next(positions)), order, is_scalar=not value.rank)

    return mapped(results, result)


def _float_type(x: Any) -> DType | None:
    """Return the float type that an argument imposes on float64 constants."""
    imposes = isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.ndim > 0 and x.dtype != F64)
    return x.dtype if imposes and is_float(x.dtype) else None


def as_tensor(x: Any, float_type: DType = F32) -> Tensor:
    """Return a sketch value as it is, or a copy of anything array-like as a constant, with `float_type` for float64."""
    if isinstance(x, Tensor):
        return x
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise ModelError("a constant has masked elements; fill them first")
    array = np.asarray(x.detach() if getattr(x, "requires_grad", False) else x)  # It may be a PyTorch parameter.
    if array.dtype.kind in "OSU":
        raise TypeError(f"{x!r:.80} is not an array of numbers")
    dtype, order = as_dtype(array.dtype), Order.CONTIGUOUS if array.flags.c_contiguous else Order.UNKNOWN
    with np.errstate(over="ignore"):
        return Tensor(Term(constant(array.astype(float_type if dtype == F64 else dtype, order="C"))), order)


def _operator(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    return lambda *operands: record(name, *(operands[::-1] if reflected else operands))


def _operators(name: str) -> tuple[Callable[..., Tensor], ...]:
    """Return the methods for `x + y`, `y + x` and `x += y`."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        result = record(name, self, other)
        return result if self.is_scalar else self.receive(result)

    return _operator(name), _operator(name, reflected=True), in_place


class _NoIntegerError(ModelError, TypeError):
    """Code that tries whether something is an integer expects a TypeError."""


class Tensor:
    """A value in a sketch. It has a shape and a type but no elements, and takes memory only between kernels."""

    __slots__ = ("_path", "_seen", "_storage", "_term", "is_scalar", "order")

    def __init__(self, term: Term, order: Order = Order.CONTIGUOUS, is_scalar: bool = False) -> None:
        self.order = order
        self.is_scalar = is_scalar  # NumPy would have a number here, which `+=` replaces and does not change.
        self._storage = Storage(term)
        self._path: tuple[Lens, ...] = ()
        self._term = self._seen = term  # These are the view, and the whole that it was read from.

    @property
    def term(self) -> Term:
        """What it holds now."""
        if self._seen is not self._storage.term:
            self._term, self._seen = self._along_path()[-1].term, self._storage.term
        return self._term

    @property
    def value(self) -> Value:
        return self.term.value

    def _along_path(self) -> list[Tensor]:
        return list(itertools.accumulate(self._path, lambda x, lens: lens.read(x), initial=Tensor(self._storage.term)))

    def through(self, lens: Lens, order: Order = Order.UNKNOWN) -> Tensor:
        """Make a view, so that changing either of the two changes the other."""
        view = Tensor(lens.read(Tensor(self.term)).term, order)
        view.is_scalar = self.is_scalar and not view.ndim and lens.key is None
        if not self.is_scalar:
            view._storage, view._path, view._seen = self._storage, (*self._path, lens), self._seen
        return view

    def is_item(self, whole: Tensor, key: object) -> bool:
        """Tell whether this is the view `whole[key]`."""
        return (
            self._storage is whole._storage
            and self._path[:-1] == whole._path != self._path
            and self._path[-1].key == key
        )

    def view_or_copy(self, result: Tensor) -> Tensor:
        """Return a result that NumPy may or may not make a view. Once either is changed, the other cannot be used."""
        view = Tensor(result.term, Order.UNKNOWN)
        view._storage = Storage(result.term, kin=self._storage)
        return view

    def overwrite(self, elements: Tensor) -> None:
        """Take the elements of a value of the same shape and type."""
        for lens, whole in reversed(list(zip(self._path, self._along_path()))):
            if lens.write is None:
                raise ModelError(f"{self} is a read-only view, as in NumPy; change a .copy() of it")
            elements = lens.write(whole, elements)
        self._storage.term = elements.term

    def receive(self, result: Tensor, casting: Any = "same_kind") -> Tensor:
        """Be the `out` of an operation, by NumPy's rules."""
        if not (np.can_cast(result.dtype, self.dtype, casting) or (is_float(result.dtype) and is_float(self.dtype))):
            raise ModelError(f"cannot store {result} in {self} in place, as in NumPy; write x = x + ..., or use astype")
        with blaming(f"cannot store a result in {self} in place"):
            self.overwrite(record("assign", self, [], record("broadcast_to", result, self.shape)))
        return self

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return self._term.shape

    @property
    def dtype(self) -> DType:
        return self._term.dtype

    @property
    def ndim(self) -> int:
        return self._term.value.rank

    @property
    def size(self) -> int | Size:
        return shown(volume(self._term.value.shape))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int | Size:
        return self.size * self.itemsize

    @property
    def real(self) -> Tensor:
        return self

    @property
    def imag(self) -> Tensor:
        return NUMPY[np.imag](self)  # type: ignore[no-any-return]

    @property
    def flat(self) -> Any:
        return NUMPY[np.flatiter](self)

    @property
    def T(self) -> Tensor:
        """A view with all axes in reverse order."""
        return NUMPY[np.transpose](self)  # type: ignore[no-any-return]

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return NUMPY[np.matrix_transpose](self)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Tensor({self._term.value})"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(np.ndarray, name, None)
        if method in NUMPY:
            return functools.partial(NUMPY[method], self)
        if name in ("item", "tolist", "tobytes"):
            return self._has_no_elements
        if name == "nonzero":
            refuse(np.nonzero)
        advice = f"; write fw.{name}(x, ...)" if name in OPERATORS else ""
        raise AttributeError(f"a sketch value has no attribute {name!r}{advice}")

    def __array_function__(self, function: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (NUMPY.get(function) or refuse(function))(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return NUMPY[np.ufunc](ufunc, method, *operands, **options)

    def __getitem__(self, key: Any) -> Tensor:
        return NUMPY[np.ndarray.__getitem__](self, key)  # type: ignore[no-any-return]

    def __setitem__(self, key: Any, update: Any) -> None:
        NUMPY[np.ndarray.__setitem__](self, key, update)

    def __copy__(self, *_: Any) -> Tensor:
        return Tensor(self.term, Order.CONTIGUOUS if self.order else self.order, self.is_scalar)

    __deepcopy__ = __copy__

    def __len__(self) -> int:
        if not self.ndim or not isinstance(length := self.shape[0], int):
            raise TypeError(f"{self} has no fixed length")
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def _has_no_elements(self, *_: Any) -> NoReturn:
        raise ModelError(
            f"{self} has no elements until the model runs, so Python cannot test it or make a number of it. Write "
            "fw.where(c, a, b) for an `if`, np.maximum for max(), & and | for `and` and `or`, np.exp for math.exp, and "
            "x.astype(...) for float() or int(). To fill an array with such values, make it with fw.zeros"
        )

    def __index__(self) -> NoReturn:
        raise _NoIntegerError(
            f"{self} has no elements until the model runs, so it cannot be a size, a count or the index of a list. "
            "Write fw.asarray(table)[x] for table[x] and fw.crop for a slice, or return it and use it outside"
        )

    def __format__(self, specification: str) -> str:
        return self._has_no_elements() if specification else repr(self)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            f"{self} has no elements until the model runs, so it cannot become a NumPy array. Write x.astype(...) or "
            "fw.asarray(x) for np.asarray(x) and np.ascontiguousarray(x), np.stack([a, b]) for np.array([a, b]), and "
            "fw.asarray(table)[x] for table[x]. To fill an array with such values, make it with fw.zeros or "
            "np.zeros_like(x, shape=...)"
        )

    if not TYPE_CHECKING:
        __bool__ = __float__ = __int__ = __round__ = __contains__ = _has_no_elements
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self
