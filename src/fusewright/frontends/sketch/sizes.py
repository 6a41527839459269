"""Symbolic sizes as a sketch's user sees them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from fusewright.index import Expr, Index, variable

LARGEST_SIZE = 2**31 - 1


def named_size(name: str) -> Expr:
    """A size that has no value until the model runs."""
    return variable(name, 1, LARGEST_SIZE)


def _arithmetic(function: Callable[[Any, Any], Index], reflected: bool = False) -> Any:
    def method(self: Size, other: Any) -> int | Size:
        if not isinstance(other, Size) and not hasattr(other, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
        operand = other.expression if isinstance(other, Size) else operator.index(other)
        return shown(function(operand, self.expression) if reflected else function(self.expression, operand))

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


def shown(size: Index) -> int | Size:
    if not isinstance(size, Expr):
        return size
    result = Size(size)
    result.expression = size
    return result
