"""What all of NumPy's functions share: their place in the table, `out`, and the promotion of types."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusewright.dtypes import F64, DType, as_dtype, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.calls import blaming
from fusewright.frontends.sketch.sizes import Size
from fusewright.frontends.sketch.tensor import NUMPY, Tensor, as_tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def implements(*originals: Any) -> Callable[[Function], Function]:
    """Register a function in place of NumPy's. It has the same parameters, as far as it has them, but for `out`."""

    def register(function: Function) -> Function:
        def dispatched(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            with blaming(f"numpy.{originals[0].__name__}"):
                try:
                    inspect.signature(function).bind(*args, **kwargs)
                except TypeError as error:
                    names = ", ".join(inspect.signature(function).parameters)
                    raise UnsupportedError(f"on sketch values it takes only {names} ({error})") from None
                result = function(*args, **kwargs)
                return result if out is None else writable(out).receive(result)

        NUMPY.update(dict.fromkeys(originals, dispatched))
        return function

    return register


def writable(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ModelError(
            "a NumPy array cannot hold sketch values, which have no elements until the model runs; make it with "
            "fw.zeros or np.zeros_like(x, shape=...), or write total = total + x"
        )
    return x


def tensor(x: Any, dtype: Any = None) -> Any:
    """As in `np.asarray`, a float64 constant stays so, and integers wrap."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(x, Size) or (type(x) is int and wanted is not None):
        return ops.full((), x, wanted or np.int64)  # As an argument of a call, it can follow the inputs' sizes.
    if isinstance(x, list | tuple) and _holds_values(x):
        x = ops.stack(promoted(*map(tensor, x)))
    x = as_tensor(x, F64)
    return x if wanted is None or x.dtype == wanted else ops.astype(x, wanted, saturate=False)


def _holds_values(x: Any) -> bool:
    return any(map(_holds_values, x)) if isinstance(x, list | tuple) else isinstance(x, Tensor | Size)


def is_number(x: Any) -> bool:
    """Tell whether x adopts the type of the arrays that it meets."""
    return type(x) in (int, float) or isinstance(x, Size)


@implements(np.result_type)
def common_type(*operands: Any) -> DType:
    return np.result_type(*(0 if isinstance(x, Size) else x.dtype if isinstance(x, Tensor) else x for x in operands))


def promoted(*operands: Any) -> list[Any]:
    """Return values of the type that NumPy gives the operands together."""
    given = [x if is_number(x) else tensor(x) for x in operands]
    return [tensor(x, common_type(*given)) for x in given]


def floating(x: Any, dtype: Any = None) -> Any:
    """NumPy computes the statistics of integers in float64."""
    x = tensor(x, dtype)
    return x if is_float(x.dtype) else tensor(x, F64)


def only(name: str, given: Any, *allowed: Any) -> None:
    if given not in allowed:
        raise UnsupportedError(f"{name}={given!r} is not implemented for sketch values; use one of {list(allowed)}")
