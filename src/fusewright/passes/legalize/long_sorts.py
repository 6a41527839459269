"""Bringing sorts within what a kernel takes: rows of int32 keys, of which not very many more than are wanted."""

import math

from fusewright.dtypes import I32, I64, limits
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, apply, cast
from fusewright.graph.primitives import Sort
from fusewright.graph.views import copy, expand_dims, gather, in_pieces, reshape
from fusewright.index import Index, ceil_div, minimum, size_hint
from fusewright.operators.indexing import take_along_axis
from fusewright.operators.reductions import reduce

LEAST_BLOCK = 16  # The minima of shorter blocks take longer to find than they save.
INSERTED = 32  # A core picks this many int32 keys from a row in about the time that it takes to read them.


def narrow_sorts(value: Value, target: Target) -> Value | None:
    if value.op != Sort() or value.stage is Stage.CONSTANT:
        return None
    (keys,), count = value.operands, value.shape[1]
    # As many minima are sorted as there are keys in the chosen blocks.
    block = 1 << math.isqrt(size_hint(keys.shape[1]) // max(size_hint(count), 1)).bit_length() >> 1
    if keys.dtype == I64:
        return _shortlisted(keys, count, block) if block >= LEAST_BLOCK // 4 else _least(keys, count)
    pays = not target.hardware.simt and block >= LEAST_BLOCK and size_hint(count) > INSERTED
    return _shortlisted(keys, count, block) if pays else None


def _least(keys: Value, count: Index) -> Value:
    """Find the least keys' places. Those of 64 bits are sorted by their low halves, then stably by the high ones."""
    if keys.dtype == I32:
        return Value(Sort(), (keys,), (keys.shape[0], count), I32)
    by_low = _least(cast(keys, I32) + limits(I32)[0], keys.shape[1])
    return take_along_axis(by_low, _least(cast(apply(Fn.SHR, take_along_axis(keys, by_low), 32), I32), count))


def _shortlisted(keys: Value, count: Index, block: int) -> Value:
    """The least `count` keys lie in the `count` blocks with the least minima, in whatever order the row has them."""
    rows, length = keys.shape
    number = ceil_div(length, block)
    blocks = in_pieces(keys, 1, number, block, limits(keys.dtype)[1])
    wanted = minimum(count, number)
    chosen = _least(reduce(Fn.MIN, blocks, 2), wanted)
    chosen = take_along_axis(chosen, _least(chosen, wanted))  # The row's own order settles ties.
    listed = gather(blocks, (rows, wanted, block), lambda p: (p[0], expand_dims(chosen, 2), p[2]))
    places = _least(reshape(copy(listed), (rows, wanted * block)), count)
    return take_along_axis(chosen, apply(Fn.DIV, places, block)) * block + (places & block - 1)
