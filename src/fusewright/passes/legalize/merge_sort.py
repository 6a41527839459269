"""Where one thread cannot sort a whole row, a merge sort does. In it, every element of a pass is found on its own,
from reductions and gathers alone.

A key and its place are packed into one int64, so all numbers differ and the order is stable.
"""

import math

from fusewright.dtypes import I32, I64, limits
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast, iota
from fusewright.graph.primitives import Sort
from fusewright.graph.views import copy, expand_dims, gather, in_pieces, pad, reshape
from fusewright.index import Index, at_most, axes_of, bounds, ceil_div, maximum, minimum, size_hint
from fusewright.index.guards import is_within, stays_open
from fusewright.operators.elementwise import clip, where
from fusewright.operators.indexing import positions
from fusewright.operators.reductions import reduce

FEW = 1024  # A core picks this many from a row of any length.
RUN = 32  # This many are sorted by comparing each with each, which takes whole vectors and no gathers.
LEAST_BLOCK = 4  # A shortlist of smaller blocks saves less than it costs.
LONG_ROW = 1 << 20
LAST = limits(I64)[1]  # It fills the runs up, and sorts behind every real element.


def sort_by_merging(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, Sort) or value.stage is Stage.CONSTANT:
        return None
    (keys,), count = value.operands, value.shape[1]
    length, few = keys.shape[1], bounds(count)[1] <= FEW and not value.op.sparse
    if not target.hardware.simt and (few or not isinstance(length, int) or target.hardware.sorts(length)):
        return None
    numbers = apply(Fn.SHL, cast(keys, I64), 32) | positions(keys, 1)
    least = _least(_shortlisted(numbers, count), count)
    return cast(where(least < limits(I32)[1] << 32, least, -1) if value.op.sparse else least, I32)


def _shortlisted(numbers: Value, count: Index) -> Value:
    """The least `count` numbers lie in the `count` blocks with the least minima, so the others need no sorting.

    Unlike the bare keys of long_sorts.py, these carry their places. So the blocks may come in any order, and the
    results need no mapping back, which spares a GPU a second sort and two gathers.
    """
    rows, length = numbers.shape
    # This leaves as many minima to sort as numbers after them.
    block = math.isqrt(size_hint(length) // max(size_hint(count), 1))
    if block < LEAST_BLOCK or not isinstance(count, int) or stays_open(length) or not at_most(block * count, length):
        return numbers
    blocks = _in_blocks(numbers, block)
    chosen = apply(Fn.DIV, cast(_least(reduce(Fn.MIN, blocks, 2), count), I32), block)
    return reshape(
        gather(blocks, (rows, count, block), lambda p: (p[0], expand_dims(chosen, 2), p[2])), (rows, count * block)
    )


def _in_blocks(numbers: Value, size: int) -> Value:
    return copy(in_pieces(numbers, 1, ceil_div(numbers.shape[1], size), size, LAST))


def _least(numbers: Value, count: Index) -> Value:
    """Return the first `count` of each row, in order. Runs stop growing once they hold that many."""
    runs, length = _sorted_runs(numbers), numbers.shape[1]
    # A row of open length gets all the merges that it may need. Those that it turns out not to need only copy.
    most = min(bounds(length)[1], LONG_ROW) if is_within(length, LONG_ROW) else bounds(length)[1]
    for level in range(max(0, -(-most // RUN) - 1).bit_length()):
        runs = _merged_pairs(runs, minimum(RUN << level + 1, maximum(ceil_div(count, RUN), 1) * RUN))
    length = runs.shape[1] * runs.shape[2]
    return pad(reshape(runs, (runs.shape[0], length)), [(0, 0), (0, count - length)])


def _sorted_runs(numbers: Value) -> Value:
    """Sort [rows, n] into [rows, runs, RUN]. The element of rank r is the least of those with r or more below."""
    runs = _in_blocks(numbers, RUN)
    ranks = reduce(Fn.ADD, cast(expand_dims(runs, -1) < expand_dims(runs, -2), I32), -2)
    wanted = iota((RUN,), axes_of((RUN,))[0], I32)
    candidates = where(expand_dims(copy(ranks), -1) >= wanted, expand_dims(runs, -1), LAST)
    return copy(reduce(Fn.MIN, candidates, -2))


def _merged_pairs(runs: Value, longer: Index) -> Value:
    """Return the first `longer` elements of each pair of runs, merged.

    Before place i of the result come some `taken` elements of the left run and i - taken of the right one. A binary
    search finds `taken`: the greatest for which left[taken - 1] < right[i - taken].
    """
    rows, count, width = runs.shape
    shape = (rows, ceil_div(count, 2), longer)
    filled = pad(runs, [(0, 0), (0, 2 * shape[1] - count), (0, 1)], LAST)

    def element(side: int, place: Value) -> Value:
        return gather(filled, shape, lambda p: (p[0], 2 * p[1] + side, clip(place, 0, width)))

    i, taken = iota(shape, axes_of(shape)[2], I32), iota(shape, 0, I32)
    for bit in reversed(range(bounds(width)[1].bit_length())):
        more = taken + (1 << bit)
        taken = where((more <= i) & (element(0, more - 1) < element(1, i - more)), more, taken)
    return copy(apply(Fn.MIN, element(0, taken), element(1, i - taken)))
