"""Symbolic sizes as a sketch's user sees them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from fusewright.errors import ModelError
from fusewright.index import Expr, Index, variable

LARGEST_SIZE = 2**31 - 1


def named_size(name: str) -> Expr:
    """Return a size that has no value until the model runs."""
    return variable(name, 1, LARGEST_SIZE)


def _arithmetic(function: Callable[[Any, Any], Index], reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> int | Size:
        if isinstance(other, Size | int | np.integer):
            operand = other.expression if isinstance(other, Size) else int(other)
            return shown(function(operand, self.expression) if reflected else function(self.expression, operand))
        return self._has_no_number(other)  # type: ignore[no-any-return]

    return method


class Size(str):
    """An entry of `Tensor.shape` that is not fixed. It equals its name, and takes part in integer arithmetic."""

    expression: Expr

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)

    def __neg__(self) -> int | Size:
        return shown(-self.expression)

    def _has_no_number(self, other: Any = 0) -> Any:
        """Refuse what needs the size's number. Any other kind of operand, such as a sketch value, may know better."""
        if not isinstance(other, Size | Real | np.ndarray):
            return NotImplemented
        raise ModelError(
            f"the size {self!r} has no number until the model runs; it allows +, -, *, // and % with integers, "
            "and fw.full((), size, dtype) makes a sketch value of it"
        )

    __lt__ = __le__ = __gt__ = __ge__ = _has_no_number  # As strings, sizes would compare by their names.
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __int__ = __float__ = _has_no_number


def shown(size: Index) -> int | Size:
    """Return a size of a graph value as an entry of `Tensor.shape`."""
    if not isinstance(size, Expr):
        return size
    result = Size(size)
    result.expression = size
    return result
