"""Sorting, from reductions and gathers alone: a merge sort in which every element of a pass is found on its own.

A key and its place are packed into one int64, so all numbers differ and the order is stable.
"""

import math

from fusewright.dtypes import F32, F64, I32, I64, U32, U64, DType, is_float, limits
from fusewright.functions import Fn
from fusewright.graph import Value, apply, bitcast, cast, iota
from fusewright.graph.views import copy, expand_dims, gather, move_axis, pad, reshape
from fusewright.index import Index, at_most, axes_of, ceil_div, example, volume
from fusewright.operators.elementwise import clip, is_nan, where
from fusewright.operators.indexing import positions, take_along_axis
from fusewright.operators.reductions import reduce

RUN = 32  # this many are sorted by comparing each with each, which takes whole vectors and no gathers
LAST = limits(I64)[1]  # fills the runs up, and sorts behind every real element


def argsort(x: Value, axis: int = -1, *, descending: bool = False, count: Index | None = None) -> Value:
    """The places of the elements in order, or of the first `count`. Ties keep their order, and NaN is the greatest."""
    moved = move_axis(x, axis, -1)
    length = moved.shape[-1]
    count = length if count is None else count
    keys = _ordered_integers(reshape(moved, (volume(moved.shape[:-1]), length)))
    keys = ~keys if descending else keys
    if keys.dtype == I32:
        order = _argsort_rows(keys, count)
    else:  # by the low halves, then stably by the high ones
        by_low = _argsort_rows(cast(keys, I32) + limits(I32)[0], length)
        high = cast(apply(Fn.SHR, take_along_axis(keys, by_low), 32), I32)
        order = take_along_axis(by_low, _argsort_rows(high, count))
    return move_axis(reshape(cast(order, I64), (*moved.shape[:-1], count)), -1, axis)


def _ordered_integers(x: Value) -> Value:
    """int32 or int64 numbers that compare as the elements do."""
    dtype: DType = I64 if x.dtype.itemsize == 8 else I32
    least, greatest = limits(dtype)
    if not is_float(x.dtype):
        return cast(x, dtype) + least if x.dtype in (U32, U64) else cast(x, dtype)
    bits = bitcast(cast(x, F64 if dtype == I64 else F32), dtype)
    return where(is_nan(x), greatest, where(bits < 0, -(bits & greatest), bits))


def _argsort_rows(keys: Value, count: Index) -> Value:
    rows, length = keys.shape
    if length == 0:
        return iota((rows, count), 0, I32)
    return cast(_least(_shortlisted(apply(Fn.SHL, cast(keys, I64), 32) | positions(keys, 1), count), count), I32)


def _shortlisted(numbers: Value, count: Index) -> Value:
    """The least `count` numbers lie in the `count` blocks with the least minima, so the others need no sorting."""
    rows, length = numbers.shape
    block = math.isqrt(example(length) // max(example(count), 1))  # as many minima to sort as numbers after them
    if block < 4 or not at_most(block * count, length):
        return numbers
    blocks = _in_blocks(numbers, block)
    chosen = apply(Fn.DIV, cast(_least(reduce(Fn.MIN, blocks, 2), count), I32), block)
    return reshape(
        gather(blocks, (rows, count, block), lambda p: (p[0], expand_dims(chosen, 2), p[2])), (rows, count * block)
    )


def _in_blocks(numbers: Value, size: int) -> Value:
    rows, length = numbers.shape
    count = ceil_div(length, size)
    return copy(reshape(pad(numbers, [(0, 0), (0, count * size - length)], LAST), (rows, count, size)))


def _least(numbers: Value, count: Index) -> Value:
    """The first `count` of each row, in order. Runs stop growing once they hold that many."""
    runs, width = _sorted_runs(numbers), RUN
    while not at_most(runs.shape[1], 1):
        longer = width if at_most(count, width) else 2 * width
        runs, width = _merged_pairs(runs, width, longer), longer
    length = runs.shape[1] * width
    return pad(reshape(runs, (runs.shape[0], length)), [(0, 0), (0, count - length)])


def _sorted_runs(numbers: Value) -> Value:
    """[rows, n] -> [rows, runs, RUN]. The element of rank r is the least of those with at least r others below."""
    runs = _in_blocks(numbers, RUN)
    ranks = reduce(Fn.ADD, cast(expand_dims(runs, -1) < expand_dims(runs, -2), I32), -2)
    wanted = iota((RUN,), axes_of((RUN,))[0], I32)
    candidates = where(expand_dims(copy(ranks), -1) >= wanted, expand_dims(runs, -1), LAST)
    return copy(reduce(Fn.MIN, candidates, -2))


def _merged_pairs(runs: Value, width: int, longer: int) -> Value:
    """The first `longer` elements of each pair of runs, merged.

    Before place i of the result come some `taken` elements of the left run and i - taken of the right one. A binary
    search finds `taken`: the greatest for which left[taken - 1] < right[i - taken].
    """
    rows, count, _ = runs.shape
    shape = (rows, ceil_div(count, 2), longer)
    filled = pad(runs, [(0, 0), (0, 2 * shape[1] - count), (0, 1)], LAST)

    def element(side: int, place: Value) -> Value:
        return gather(filled, shape, lambda p: (p[0], 2 * p[1] + side, clip(place, 0, width)))

    i, taken = iota(shape, axes_of(shape)[2], I32), iota(shape, 0, I32)
    for bit in reversed(range(width.bit_length())):
        more = taken + (1 << bit)
        taken = where((more <= i) & (element(0, more - 1) < element(1, i - more)), more, taken)
    return copy(apply(Fn.MIN, element(0, taken), element(1, i - taken)))
