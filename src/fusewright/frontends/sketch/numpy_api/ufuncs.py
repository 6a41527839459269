"""NumPy's universal functions. NumPy itself says which types each one computes in."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.dtypes import BOOL, F64, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.sketch import ops
from fusewright.frontends.sketch.calls import blaming
from fusewright.frontends.sketch.numpy_api.dispatch import is_number, tensor, writable
from fusewright.frontends.sketch.numpy_api.indexing import Selection, items_of
from fusewright.frontends.sketch.ops.elementwise import fmod
from fusewright.frontends.sketch.ops.shapes import assign
from fusewright.frontends.sketch.refusals import refuse
from fusewright.frontends.sketch.tensor import NUMPY, Tensor


def _cube_root(x: Any) -> Any:
    return ops.copysign(ops.pow(abs(x), 1 / 3), x)


def _ignoring_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: ops.where(a != a, b, ops.where(b != b, a, choose(a, b)))


UFUNCS: dict[Any, Callable[..., Any]] = {
    # The array API standard gives these the same names here and in NumPy.
    **{ufunc: getattr(ops, name) for name in ops.__all__ if isinstance(ufunc := getattr(np, name, None), np.ufunc)},
    np.absolute: lambda x: ops.positive(x) if x.dtype == BOOL else ops.abs(x),
    np.cbrt: _cube_root,
    np.conjugate: ops.positive,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.degrees: lambda x: x * (180 / math.pi),
    np.divmod: lambda a, b: (ops.floor_divide(a, b), ops.remainder(a, b)),
    np.exp2: lambda x: ops.pow(2.0, x),
    np.fabs: ops.abs,
    np.float_power: ops.pow,
    np.fmax: _ignoring_nan(ops.maximum),
    np.fmin: _ignoring_nan(ops.minimum),
    np.fmod: fmod,
    np.heaviside: lambda x, middle: ops.where(x == 0, middle, ops.maximum(ops.sign(x), 0)),
    np.logaddexp2: lambda a, b: ops.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    np.modf: lambda x: (ops.where(ops.isinf(x), 0, x - ops.trunc(x)), ops.trunc(x)),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.radians: lambda x: x * (math.pi / 180),
    np.rint: ops.round,
}

# `array + value` reaches NumPy's function before it comes here, and must keep the types that `value + array` has.
_OPERATORS = {
    np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power, np.matmul, np.less,
    np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal,
}  # fmt: skip

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min, np.logical_and: np.all,
    np.logical_or: np.any,
}  # fmt: skip


def _dispatch(ufunc: Any, method: str, *operands: Any, out: tuple[Any, ...] = (), **options: Any) -> Any:
    if any(isinstance(x, Selection) for x in operands):
        return NotImplemented
    if ufunc not in UFUNCS:
        refuse(ufunc)
    with blaming(f"numpy.{ufunc.__name__}"):
        targets = list(map(writable, out))
        if method != "__call__":
            result = _method(ufunc, method, *operands, **options)
            return targets[0].receive(result) if out else result
        if ufunc in _OPERATORS and isinstance(operands[0], np.ndarray | np.generic) and not (out or options):
            return UFUNCS[ufunc](*operands)
        where, casting = options.pop("where", True), options.pop("casting", "same_kind")
        results = _apply(ufunc, operands, options.pop("dtype", None), casting, **options)
        if where is not True:
            if not out:
                raise ModelError("with where= and no out=, NumPy leaves elements undefined; use np.where")
            results = [ops.where(tensor(where), new, tensor(old, new.dtype)) for new, old in zip(results, targets)]
        results = [target.receive(result, casting) for target, result in zip(targets, results)] or results
        return tuple(results) if ufunc.nout > 1 else results[0]


def _apply(ufunc: Any, operands: tuple[Any, ...], dtype: Any, casting: str, **options: Any) -> list[Any]:
    if unknown := sorted(options.keys() - ({"axis"} if ufunc is np.vecdot else set())):
        raise UnsupportedError(f"the arguments {unknown} are not implemented for sketch values")
    given = [x if is_number(x) else tensor(x) for x in operands]
    kinds = [x.dtype if isinstance(x, Tensor) else float if type(x) is float else int for x in given]
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    try:
        types = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=wanted, casting=casting)
    except TypeError as error:
        raise ModelError(str(error)) from None
    if ufunc is np.reciprocal:
        given, types = [tensor(given[0], F64 if types[0].kind in "iu" else None)], (None, types[1])
    results = UFUNCS[ufunc](*map(tensor, given, types), **options)
    return list(map(tensor, results if ufunc.nout > 1 else [results], types[ufunc.nin :]))


def _method(ufunc: Any, method: str, x: Any, *others: Any, **options: Any) -> Any:
    if method == "outer":
        return ufunc(tensor(x)[(..., *[None] * tensor(others[0]).ndim)], tensor(others[0]), **options)
    if method == "reduce" and ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](x, **{"axis": 0} | options)
    if method == "accumulate":
        return _accumulate(ufunc, x, **options)
    combine = {np.add: "add", np.multiply: "mul", np.maximum: "max", np.minimum: "min"}.get(ufunc)
    if method != "at" or not combine:
        raise UnsupportedError(f"its method {method} is not implemented for sketch values")
    key, update = others
    if is_float(tensor(update).dtype) and not is_float(writable(x).dtype):
        raise UnsupportedError(f"its method at cannot put floats into {x}; convert them first")
    return writable(x).overwrite(assign(x, items_of(x, key), tensor(update, x.dtype), combine))


def _accumulate(ufunc: Any, x: Any, axis: int = 0, dtype: Any = None) -> Any:
    if ufunc in (np.add, np.multiply):
        return (np.cumsum if ufunc is np.add else np.cumprod)(x, axis, dtype)
    if ufunc not in _REDUCTIONS:
        raise UnsupportedError("its method accumulate is not implemented for sketch values")
    # The others ignore repeats, so each round can take in the results from twice as far back.
    x = ops.moveaxis(tensor(x, dtype), axis, 0)
    x = ufunc(x, x)
    for distance in (1 << n for n in range((len(x) - 1).bit_length())):
        x = ops.concat([x[:distance], ufunc(x[distance:], x[:-distance])])
    return ops.moveaxis(x, 0, axis)


NUMPY[np.ufunc] = _dispatch
