"""A mixture of experts, in which each token passes through only the few experts that it is routed to."""

from collections.abc import Callable

from fusewright.dtypes import I32
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, iota
from fusewright.graph import views as v
from fusewright.index import Index, at_most, axes_of, bounds, minimum, size_hint
from fusewright.operators.elementwise import full
from fusewright.operators.indexing import select, take, take_along_axis
from fusewright.operators.reductions import reduce
from fusewright.operators.scans import cumulative
from fusewright.operators.scatter import scatter_along_axis
from fusewright.operators.selection import one_hot


def mixture(x: Value, chosen: Value, shares: Value, count: Index, experts: Callable[[Value, Value], Value]) -> Value:
    """Return the sum of each token's `chosen` experts, weighted by their `shares`; both are [tokens, k].

    `experts(rows, numbers)` puts each block of rows [blocks, height, width] through the expert of its number."""
    tokens, k = chosen.shape
    numbers = v.flattened(cast(chosen, I32))
    sources = iota(numbers.shape, axes_of(numbers.shape)[0] // k, I32)
    if at_most(tokens * k, 2 * count):  # Hardly any two tokens could share the reading of an expert's weights.
        results = experts(v.expand_dims(take(x, sources), 1), numbers)
    else:
        # Each expert's last block is padded, so blocks are low unless the tokens are sure to be many.
        height = 32 if bounds(tokens * k)[0] >= 128 * size_hint(count) else 8
        slots, blocks = (
            _slots(numbers, count, height),
            minimum((tokens * k + count * (height - 1)) // height, tokens * k),
        )
        rows = take(x, scatter_along_axis(full((blocks * height,), 0, I32), slots, sources, 0))
        owners = scatter_along_axis(full((blocks,), 0, I32), apply(Fn.DIV, slots, height), numbers, 0)
        results = experts(v.reshape(rows, (blocks, height, x.shape[1])), owners)
        results = take(v.reshape(results, (blocks * height, results.shape[2])), slots)
    results = v.reshape(results, (tokens, k, results.shape[-1]))
    return cast(reduce(Fn.ADD, results * v.expand_dims(shares, 2), 1), x.dtype)


def _slots(numbers: Value, count: Index, height: int) -> Value:
    """Find where each row goes once the rows are sorted by expert, and those of every expert fill whole blocks."""
    seen = cumulative(Fn.ADD, cast(one_hot(numbers, count), I32), 0)
    rooms = apply(Fn.DIV, select(seen, 0, -1) + (height - 1), height) * height
    ranks = v.flattened(take_along_axis(seen, v.expand_dims(numbers, 1), 1)) - 1
    return v.copy(take(cumulative(Fn.ADD, rooms, 0, exclusive=True), numbers) + ranks)
