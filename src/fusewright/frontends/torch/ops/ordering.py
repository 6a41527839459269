"""Sorting, searching, and the statistics that follow from an order."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from fusewright.dtypes import I64, is_float, limits
from fusewright.frontends.torch.ops.arithmetic import common_type
from fusewright.frontends.torch.registry import operator
from fusewright.functions import Fn
from fusewright.graph import Operand, Value, apply, as_value, broadcast_to, cast
from fusewright.graph import views as v
from fusewright.index import Index, at_most
from fusewright.index.guards import is_empty
from fusewright.operators.elementwise import clip, full, is_nan, log_add_exp, where
from fusewright.operators.indexing import arg_reduce, positions, take, take_along_axis
from fusewright.operators.reductions import reduce, widened
from fusewright.operators.selection import nonzero
from fusewright.operators.sorting import argsort, top_k


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else v.flattened(x)


@operator("topk")
def top(x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    return top_k(_with_an_axis(x), k, dim, largest=largest)


@operator("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> tuple[Value, Value]:
    return top(x, _with_an_axis(x).shape[dim], dim, descending)


def _ranked(rank_in: Callable[[Value], Value], x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """Return one element of each row along an axis, and its place. `rank_in` picks it from the sorted row."""
    rows = v.move_axis(_with_an_axis(x), dim, -1)
    order = argsort(rows)
    place = take_along_axis(order, broadcast_to(rank_in(take_along_axis(rows, order)), (*rows.shape[:-1], 1)))
    results = take_along_axis(rows, place), place
    return [v.move_axis(y, -1, dim) if keepdim else v.squeeze(y, -1) for y in results]


def _middle(skips_nan: bool, rows: Value) -> Value:
    """Return the lower of two, or the first NaN. Those are sorted last."""
    count = reduce(Fn.ADD, cast(~is_nan(rows), I64), -1, keepdims=True)
    middle = apply(Fn.DIV, count - 1, 2)
    return middle if skips_nan else where(count < rows.shape[-1], count, middle)


def _median_of_all(skips_nan: bool, x: Value) -> Value:
    if is_empty(x.shape):
        return full((), math.nan if is_float(x.dtype) else limits(x.dtype)[0], x.dtype)
    return _ranked(partial(_middle, skips_nan), v.flattened(x))[0]


def _end_of_longest_run(rows: Value) -> Value:
    return arg_reduce(Fn.MAX, positions(rows, rows.rank - 1) - search_sorted(rows, rows), -1, keepdims=True)


operator("kthvalue")(lambda x, k, *rest: _ranked(lambda _: full((), k - 1, I64), x, *rest))
operator("mode")(partial(_ranked, _end_of_longest_run))
for _name, _skips_nan in {"median": False, "nanmedian": True}.items():
    operator(f"{_name}.default")(partial(_median_of_all, _skips_nan))
    operator(f"{_name}.dim")(partial(_ranked, partial(_middle, _skips_nan)))


@operator("searchsorted")
def search_sorted(
    rows: Value,
    wanted: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """This binary search finds the bits of each result from the highest down."""
    dtype, length = common_type(rows, wanted), rows.shape[-1]
    rows, x = cast(take_along_axis(rows, sorter) if sorter else rows, dtype), cast(as_value(wanted, dtype), dtype)
    count = full(x.shape, 0, I64)
    for step in reversed(_powers_of_two(length + 1)):
        place = clip(count + (step - 1), hi=length - 1)
        met = take(rows, place) if rows.rank == 1 else take_along_axis(rows, place)
        stops = met > x if right or side == "right" else met >= x
        count = where(stops, count, place + 1)
    return count


operator("bucketize")(lambda x, boundaries, **options: search_sorted(boundaries, x, **options))


def _powers_of_two(end: Index) -> list[int]:
    return list(takewhile(lambda power: not at_most(end, power), (1 << bit for bit in range(63))))


def _scanned(combine: Callable[..., Sequence[Value]], states: Sequence[Value], dim: int) -> Sequence[Value]:
    """Scan by doubling: each step joins every element's span with the one that ends before it."""
    states = list(map(_with_an_axis, states))
    axis = v.normalize_axis(dim, states[0].rank)
    for step in _powers_of_two(states[0].shape[axis]):
        widths = [(step, -step) if own == axis else (0, 0) for own in range(states[0].rank)]
        joined = combine(*(v.pad(x, widths) for x in states), *states)
        states = [v.copy(where(positions(old, axis) < step, old, new)) for old, new in zip(states, joined)]
    return states


def _running_extreme(fn: Fn, x: Value, dim: int) -> Sequence[Value]:
    def combine(earlier: Value, earlier_place: Value, later: Value, later_place: Value) -> tuple[Value, Value]:
        wins = is_nan(later) | (later >= earlier if fn is Fn.MAX else later <= earlier)
        return where(wins, later, earlier), where(wins, later_place, earlier_place)

    x = _with_an_axis(x)
    return list(_scanned(combine, (x, broadcast_to(positions(x, v.normalize_axis(dim, x.rank)), x.shape)), dim))


operator("cummax")(partial(_running_extreme, Fn.MAX))
operator("cummin")(partial(_running_extreme, Fn.MIN))
operator("logcumsumexp")(lambda x, dim: _scanned(lambda a, b: [log_add_exp(a, b)], [widened(x)], dim)[0])


@operator("nonzero_static")
def first_nonzeros(x: Value, *, size: Index, fill_value: int = -1) -> Value:
    if is_empty((size, x.rank, *x.shape)):
        return full((size, x.rank), fill_value, I64)
    places, count = nonzero(x)
    rows = v.pad(v.move_axis(places, 0, 1), [(0, size - places.shape[1]), (0, 0)])
    return where(positions(rows, 0) < count, rows, fill_value)
