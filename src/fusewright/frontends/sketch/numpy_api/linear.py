"""Products, norms and convolutions."""

import functools
import math
from typing import Any

import numpy as np

from fusewright.dtypes import arithmetic
from fusewright.errors import ModelError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.numpy_api.dispatch import floating, implements, only, promoted, tensor
from fusewright.frontends.sketch.ops.shapes import sliding_windows
from fusewright.frontends.sketch.refusals import refuse
from fusewright.frontends.sketch.storage import Order
from fusewright.graph.views import normalize_axes


def _arrays(*operands: Any) -> list[Any]:
    """In a product, even a Python number has a type of its own."""
    return promoted(*map(tensor, operands))


@implements(np.dot, np.ndarray.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else ops.tensordot(a, b, ([-1], [-2]))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    return ops.tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else a * b


@implements(np.outer, np.linalg.outer)
def outer(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    return ops.reshape(a, (-1, 1)) * ops.reshape(b, -1)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return ops.tensordot(*_arrays(a, b), axes if np.isscalar(axes) else [np.ravel(side) for side in axes])


implements(np.vdot)(lambda a, b: ops.vecdot(*(ops.reshape(x, -1) for x in _arrays(a, b))))
implements(np.linalg.multi_dot)(lambda arrays: functools.reduce(dot, arrays))
implements(np.linalg.matmul)(lambda x1, x2: ops.matmul(*_arrays(x1, x2)))
implements(np.linalg.vecdot)(lambda x1, x2, *, axis=-1: ops.vecdot(*_arrays(x1, x2), axis))


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise ModelError("on sketch values it takes an equation such as 'ij,jk->ik', and no lists of axes")
    result = ops.einsum(subscripts, *_arrays(*(tensor(x, dtype) for x in operands)))
    result.order = Order.UNKNOWN
    if len(operands) == 1:  # NumPy makes a view unless an axis is summed.
        given, _, wanted = subscripts.partition("->")
        if result.ndim and (not wanted or set(filter(str.isalpha, given)) <= set(wanted)):
            return operands[0].view_or_copy(result)
    return result


@implements(np.trace, np.ndarray.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return ops.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype=dtype)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        refuse(np.linalg.inv)
    if n < 2:
        return a if n else ops.broadcast_to(ops.eye(a.shape[-1], dtype=a.dtype), a.shape)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = _arrays(a, b)
    first, second = (((1,) * (max(a.ndim, b.ndim) - x.ndim)) + x.shape for x in (a, b))
    a = ops.reshape(a, [n for size in first for n in (size, 1)])
    b = ops.reshape(b, [n for size in second for n in (1, size)])
    return ops.reshape(a * b, [m * n for m, n in zip(first, second)])


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(x, axis, -1) for x in _arrays(a, b))
    only("the length of the vectors", (a.shape[-1], b.shape[-1]), (3, 3))
    return np.moveaxis(ops.roll(a * ops.roll(b, -1, -1) - ops.roll(a, -1, -1) * b, -1, -1), -1, axis)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    dtype = floating(x).dtype
    size = abs(tensor(x, arithmetic(dtype)))
    if math.isinf(ord):
        result = (ops.max if ord > 0 else ops.min)(size, axis, keepdims=keepdims)
    elif ord == 0:
        result = ops.count_nonzero(size, axis, keepdims=keepdims)
    else:
        result = ops.sum(size**ord, axis, keepdims=keepdims) ** (1 / ord)
    return tensor(result, dtype)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = normalize_axes(axis, x.ndim)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) not in (1, 2) or (len(axes) == 1 and isinstance(ord, str)):
        raise ModelError(f"there is no norm of order {ord!r} over axes {list(axes)} of {x}")
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    only("for a matrix, ord", ord, None, "fro", 1, -1, math.inf, -math.inf)
    sums = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (ops.max if ord > 0 else ops.min)(sums, axes, keepdims=keepdims)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    only("mode", mode, "full", "same", "valid")
    a, v = map(np.atleast_1d, _arrays(a, v))
    if a.ndim != 1 or v.ndim != 1:
        raise ModelError(f"it takes two vectors, not {a} and {v}")
    if isinstance(a.size, int) and a.size < len(v):
        a, v = v, a
    reach = len(v) - 1
    widths = {"full": reach, "same": (len(v) // 2, reach // 2), "valid": 0}[mode]
    return ops.vecdot(sliding_windows(ops.pad(a, widths), 0, len(v)), ops.flip(v))


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _arrays(a, v)
    if isinstance(a.size, int) and a.size < len(v):
        return ops.flip(convolve(v, ops.flip(a), mode))
    return convolve(a, ops.flip(v), mode)
