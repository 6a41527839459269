"""The table of ATen operators.

An implementation takes the arguments of the operator's schema, less those that only describe the result's type and
place. One that names `dtype` is given the type that PyTorch inferred, and all results are converted to it afterwards.
One that has no axes may be given as a vector. A result that is None is not implemented, which is an error only
if it is used.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

from fusewright.dtypes import DType
from fusewright.frontends.torch.internals import OpOverload

Implementation: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

OPERATORS: dict[str, Implementation] = {}
COMPLEX_OPERATORS: dict[str, Implementation] = {}  # These apply where an operand or the result is complex.


def _register(table: dict[str, Implementation], *names: str) -> Callable[[F], F]:
    """A name such as "max" stands for all overloads that have no entry of their own, such as "max.dim"."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def operator(*names: str) -> Callable[[F], F]:
    return _register(OPERATORS, *names)


def complex_operator(*names: str) -> Callable[[F], F]:
    return _register(COMPLEX_OPERATORS, *names)


def implementation_of(target: Any, table: Mapping[str, Implementation] = OPERATORS) -> Implementation | None:
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims"):
        return None
    prefix = "prims." * (target.namespace == "prims")
    return table.get(prefix + target.__name__) or table.get(prefix + target.overloadpacket.__name__)


def call(implementation: Implementation, arguments: Sequence[Any], options: Mapping[str, Any], dtype: DType) -> Any:
    return implementation(*arguments, **options, **({"dtype": dtype} if _takes_dtype(implementation) else {}))


@cache
def _takes_dtype(implementation: Implementation) -> bool:
    return "dtype" in inspect.getfullargspec(implementation).kwonlyargs
