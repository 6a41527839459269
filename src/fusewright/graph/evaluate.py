"""This gives each primitive its meaning, in NumPy. It folds constants and is the reference for tests, and runs no
model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from fusewright.dtypes import BOOL, F32, F64, I32, Array, DType, arithmetic, is_float, is_float8, is_integer, limits
from fusewright.errors import InputError
from fusewright.functions import Fn, identity
from fusewright.graph import primitives as p
from fusewright.graph.loops import Loop, Repeated
from fusewright.graph.value import Value
from fusewright.graph.walk import topological, users_of
from fusewright.index import Expr, Index, Var, axis_of, fold, specialise
from fusewright.index.expr import terms_of


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


FUNCTIONS: dict[Fn, Callable[..., Any]] = {fn: getattr(np, fn) for fn in Fn if hasattr(np, fn)} | {
    Fn.SUB: np.subtract,
    Fn.MUL: np.multiply,
    Fn.DIV: _divide,
    Fn.REM: np.fmod,
    Fn.FMA: lambda a, b, c: a * b + c,
    Fn.MAX: np.maximum,
    Fn.MIN: np.minimum,
    Fn.NEG: np.negative,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
    Fn.NOT: np.invert,
    Fn.SHL: np.left_shift,
    Fn.SHR: np.right_shift,
    Fn.LT: np.less,
    Fn.LE: np.less_equal,
    Fn.EQ: np.equal,
    Fn.NE: np.not_equal,
    Fn.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Fn.ERF: np.vectorize(math.erf, otypes=[np.float64]),
}
_INDEX_OPERATIONS: dict[str, Any] = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}

_iterations: ContextVar[Mapping[str, int]] = ContextVar("iterations", default={})  # noqa: B039 (it is never changed)


def convert(array: Array, dtype: DType) -> Array:
    """Convert as `Fn.CAST` does."""
    if is_float(array.dtype) and is_integer(dtype):
        least, greatest = limits(dtype)
        wide = np.nan_to_num(array.astype(F64), nan=0)
        fits = np.clip(wide, least, np.nextafter(float(greatest + 1), 0)).astype(dtype)
        return np.asarray(np.where(wide >= float(greatest), dtype.type(greatest), fits))
    return array.astype(dtype)


def evaluate(roots: Sequence[Value], inputs: Mapping[str, Array] | None = None, *, exact: bool = False) -> list[Array]:
    """Return the elements of `roots`. With `exact`, floats are computed and returned in float64."""
    given = {x: np.asarray((inputs or {})[x.op.name]) for x in topological(roots) if isinstance(x.op, p.Input)}
    results = _evaluate(roots, given, exact)
    with np.errstate(over="ignore"):
        return [array if exact else array.astype(root.dtype, copy=False) for root, array in zip(roots, results)]


def _evaluate(roots: Sequence[Value], given: Mapping[Value, Array], exact: bool) -> list[Array]:
    order = topological(roots, lambda value: value not in given)
    remaining = {value: len(users) for value, users in users_of(order).items()}
    results: dict[Value, Array] = {}
    ends: dict[Loop, list[Array]] = {}
    for value in order:
        operands = () if value in given else value.operands
        if value in given:
            array = given[value]
        elif isinstance(value.op, Repeated):
            if (loop := value.op.loop) not in ends:
                ends[loop] = _repeat(loop, [results[operand] for operand in operands], exact)
            array = ends[loop][value.op.number]
        else:
            array = compute(value, [results[operand] for operand in operands])
        if is_float(value.dtype) or is_float8(value.dtype):
            array = array.astype(F64 if exact else arithmetic(value.dtype), copy=False)
        results[value] = array
        for operand in set(operands):
            remaining[operand] -= 1
            if not remaining[operand] and operand not in roots:
                del results[operand]
    return [results[root] for root in roots]


def _repeat(loop: Loop, operands: Sequence[Array], exact: bool) -> list[Array]:
    rings, rows = [np.array(ring) for ring in operands[: len(loop.rings)]], []
    given = dict(zip((*loop.rings, *loop.captured), (*rings, *operands[len(rings) :])))
    for iteration in range(specialise(loop.trips)):
        token = _iterations.set({**_iterations.get(), loop.name: iteration})
        try:
            results = _evaluate(loop.results, given, exact)
        finally:
            _iterations.reset(token)
        rows.append([np.array(row) for row in results[len(rings) :]])
        for ring, state in zip(rings, results):
            ring[(iteration + 1) % 2, : state.size] = state.ravel()
    return [*rings, *map(np.stack, zip(*rows))]


def compute(value: Value, operands: Sequence[Array]) -> Array:
    """Compute one primitive. A float result may be wider than the value's type."""
    with np.errstate(all="ignore"):
        result = np.asarray(_compute(value, tuple(map(specialise, value.shape)), operands))
    return result if is_float(value.dtype) or result.dtype == object else result.astype(value.dtype, copy=False)


def _compute(value: Value, shape: tuple[int, ...], operands: Sequence[Array]) -> Any:
    match value.op:
        case p.Constant(array):
            return array
        case p.Iota(expression):
            return np.broadcast_to(_over(shape, expression), shape)
        case p.Elementwise(Fn.CAST):
            return convert(operands[0], value.dtype)
        case p.Elementwise(Fn.BITCAST):
            return operands[0].astype(value.operands[0].dtype).view(value.dtype)
        case p.Elementwise(fn) if shape[-1:] == (2,) and math.prod(shape) > 1 << 16:
            # NumPy would start its inner loop anew for each pair, as of the codes in a byte.
            return np.stack([FUNCTIONS[fn](*(x[..., i] for x in operands)) for i in (0, 1)], -1)
        case p.Elementwise(fn):
            return FUNCTIONS[fn](*operands)
        case p.Copy():
            return operands[0]
        case p.Reshape():
            return operands[0].reshape(shape)
        case p.View():
            return _view(value.op, shape, operands[0])
        case p.Concat(axis):
            return np.concatenate(operands, axis)
        case p.Gather() if 0 in shape:
            return np.empty(shape, operands[0].dtype)
        case p.Gather(source):
            given = iter(operands[1:])
            try:
                picked = operands[0][tuple(next(given) if i is None else _over(shape, i) for i in source)]
            except IndexError as error:
                raise InputError(f"{value.origin}: {error}") from None
            return np.broadcast_to(picked, shape)
        case p.Reduce(fn, axes):
            kind = operands[0].dtype
            start = identity(fn, BOOL if kind == BOOL else value.dtype)
            return FUNCTIONS[fn].reduce(operands[0], axes, kind, keepdims=True, initial=start)  # type: ignore[attr-defined]
        case p.Scan(fn):
            return FUNCTIONS[fn].accumulate(operands[0], 1, operands[0].dtype)  # type: ignore[attr-defined]
        case p.Sort(sparse):
            order = np.argsort(operands[0], 1, "stable")[:, : shape[1]]
            return np.where(sparse & (np.take_along_axis(operands[0], order, 1) == limits(I32)[1]), -1, order)
        case p.Compact():
            return operands[1][:, np.argsort(~operands[0], kind="stable")]
        case p.Suppress():
            return _suppress(shape, *operands)
        case p.Scatter(combine):
            return _scatter(value, combine, *operands)
        case p.Contract(batch=batch, rows=rows):
            a, b = (x if is_float(value.dtype) else x.astype(value.dtype) for x in operands)
            groups, height = math.prod(a.shape[:batch]), math.prod(a.shape[batch : batch + rows])
            depth, width = math.prod(a.shape[batch + rows :]), math.prod(shape[batch + rows :])
            return (a.reshape(groups, height, depth) @ b.reshape(groups, depth, width)).reshape(shape)
        case p.Transform(matrix, axes):
            result = np.ascontiguousarray(operands[0])
            for axis in axes:  # One large product would set BLAS's threads spinning beside LLVM.
                result = np.moveaxis(np.array(matrix, result.dtype) @ np.moveaxis(result, axis, -2), -2, axis)
            return result
    raise AssertionError(f"no meaning is defined for {value.op}")


def _scatter(value: Value, combine: Fn | None, data: Array, indices: Array, updates: Array) -> Array:
    if ((indices < -data.shape[1]) | (indices >= data.shape[1])).any():
        raise InputError(f"{value.origin}: an index is out of range")
    result, outer, inner = data.copy(), np.arange(len(indices))[:, None, None], np.arange(indices.shape[2])
    if combine is None:
        result[outer, indices, inner] = updates
    else:
        FUNCTIONS[combine].at(result, (outer, indices, inner), updates)  # type: ignore[attr-defined]
    return result


def _suppress(shape: tuple[int, ...], order: Array, boxes: Array, overlap: Array) -> Array:
    result = np.full(shape, -1, I32)
    for task in np.ndindex(shape[:2]):
        low, high, kept = boxes[task[0], :, :2], boxes[task[0], :, 2:], list[int]()
        areas = (high - low).prod(1)
        for i in order[task][order[task] >= 0]:
            shared = (np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i])).clip(0).prod(1)
            if len(kept) < shape[3] and not (shared / (areas[kept] + areas[i] - shared) > overlap).any():
                kept.append(i)
        result[task][:, : len(kept)] = [kept, *boxes[task[0], kept].astype(F32).view(I32).T]
    return result


def _over(shape: tuple[int, ...], expression: Index) -> Any:
    """Evaluate an index expression at every position, as an array that broadcasts to `shape`."""

    def leaf(var: Var) -> Any:
        if (axis := axis_of(var)) is None:
            return _iterations.get()[var.name] if var.name in _iterations.get() else specialise(Expr({(var,): 1}))
        return np.arange(shape[axis]).reshape((-1,) + (1,) * (len(shape) - axis - 1))

    return fold(expression, leaf, _INDEX_OPERATIONS)


def _view(view: p.View, shape: tuple[int, ...], array: Array) -> Any:
    if 0 in shape or not array.size:
        return np.full(shape, view.fill, array.dtype)
    if not view.valid and (strided := _strided(view, shape, array)) is not None:
        return strided
    result = array[tuple(np.clip(_over(shape, i), 0, n - 1) for i, n in zip(view.source, array.shape))]
    for condition in view.valid:
        result = np.where(_over(shape, condition) >= 0, result, np.array(view.fill).astype(array.dtype))
    return np.broadcast_to(result, shape)


def _strided(view: p.View, shape: tuple[int, ...], array: Array) -> Array | None:
    """An affine view needs no copy, which matters for weights."""
    strides, first = [0] * len(shape), []
    for index, stride in zip(view.source, array.strides):
        first.append(slice(terms_of(index).get((), 0), None))
        for monomial, coefficient in terms_of(index).items():
            match monomial:
                case (Var() as var,) if (axis := axis_of(var)) is not None:
                    strides[axis] += coefficient * stride
                case (_, *_):
                    return None
    if array.dtype == object:
        return None
    return np.lib.stride_tricks.as_strided(array[tuple(first)], shape, strides, writeable=False)
