"""Reductions over axes."""

from collections.abc import Callable
from functools import partial

from fusewright.dtypes import F64, I64, is_float
from fusewright.frontends.onnx.registry import Ints, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast
from fusewright.graph.views import normalize_axes, squeeze
from fusewright.index import volume
from fusewright.operators.elementwise import is_finite, where
from fusewright.operators.indexing import arg_reduce
from fusewright.operators.reductions import mean, reduce, widened


def _sum(x: Value, axes: Ints) -> Value:
    return reduce(Fn.ADD, x, axes, keepdims=True)


def _real(x: Value) -> Value:
    return widened(x) if is_float(x.dtype) else cast(x, F64)


def _mean(x: Value, axes: Ints) -> Value:
    if is_float(x.dtype):
        return mean(x, axes, keepdims=True)
    wide = x if x.dtype.itemsize == 8 else cast(x, I64)
    return apply(Fn.DIV, _sum(wide, axes), volume(x.shape[axis] for axis in axes))


def _log_sum_exp(x: Value, axes: Ints) -> Value:
    greatest = reduce(Fn.MAX, x := _real(x), axes, keepdims=True)
    shift = where(is_finite(greatest), greatest, 0)
    return apply(Fn.LOG, _sum(apply(Fn.EXP, x - shift), axes)) + shift


def _reduction(name: str, function: Callable[[Value, Ints], Value]) -> None:
    @operator(name)
    def reduction(
        x: Value, axes: Ints | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Value:
        chosen = normalize_axes(axes or (() if noop_with_empty_axes else None), x.rank)
        result = cast(function(x, chosen), x.dtype)
        return result if keepdims else squeeze(result, chosen)


_reduction("ReduceSum", _sum)
_reduction("ReduceProd", partial(reduce, Fn.MUL, keepdims=True))
_reduction("ReduceMax", partial(reduce, Fn.MAX, keepdims=True))
_reduction("ReduceMin", partial(reduce, Fn.MIN, keepdims=True))
_reduction("ReduceMean", _mean)
_reduction("ReduceL1", lambda x, axes: _sum(apply(Fn.ABS, x), axes))
_reduction("ReduceL2", lambda x, axes: apply(Fn.SQRT, _sum((wide := _real(x)) * wide, axes)))
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("ReduceLogSum", lambda x, axes: apply(Fn.LOG, _sum(_real(x), axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)


@operator("ArgMax")
def arg_max(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
    return arg_reduce(Fn.MAX, x, axis, keepdims, last=select_last_index)


@operator("ArgMin")
def arg_min(x: Value, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
    return arg_reduce(Fn.MIN, x, axis, keepdims, last=select_last_index)
