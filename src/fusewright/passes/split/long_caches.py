"""Attention with few queries, which has little to share out but its cache.

Heads that share their keys become rows of one product, and their softmax is restated in its shape, so that the stages
can be a chain. Unless a cluster of workgroups can share out the keys, they are also cut into pieces, each with a
softmax and a product of its own. A reduction then weighs the pieces by their greatest scores (Dao et al.,
Flash-Decoding).
"""

from collections.abc import Sequence
from functools import cache
from math import inf

from fusewright.functions import Fn
from fusewright.fusion.chains import DECODING_ROWS
from fusewright.fusion.target import Target
from fusewright.graph import (
    Stage,
    Value,
    apply,
    broadcast_to,
    cast,
    constant,
    originating,
    scalar,
    topological,
    users_of,
)
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import clears_nan, path_to_weights, reduces_rows, renumbers_rows, shift_of
from fusewright.graph.views import copy, expand_dims, in_pieces, move_axis, repeats, replaced, reshape, section, view
from fusewright.graph.walk import substituted
from fusewright.index import Index, bounds, ceil_div, size_hint, volume, volume_hint
from fusewright.operators.elementwise import where
from fusewright.operators.linear import contract
from fusewright.operators.reductions import reduce

PIECE = 128  # A piece has this many keys.


def split_long_caches(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values, substitutes = topological(outputs), dict[Value, Value]()
    users = users_of(values)
    for product in values:
        if isinstance(product.op, p.Contract) and product.op.depth == 1 and not product.origin.demands:
            path = path_to_weights(product.operands[0])
            if shift_of(path[-1]) and (scoring := _scoring(path[-1].operands[0].operands[0], product)):
                sums = [x for x in _made_of(path[-1], users) if reduces_rows(x, Fn.ADD, x.operands[0])]
                with originating(product.origin):
                    substitutes |= _Attention(scoring, product, target).restated(sums)
    return substituted(outputs, substitutes) if substitutes else outputs


def _is_pointwise(x: Value) -> bool:
    """Whether it keeps each score in its row and at its key."""
    return isinstance(x.op, p.Elementwise) or renumbers_rows(x)


def _scoring(scores: Value, product: Value) -> Value | None:
    """Find the product of queries and keys that the scores are made of."""
    assert isinstance(product.op, p.Contract)
    for x in topological([scores], _is_pointwise):
        if x.op == product.op and x.shape == product.operands[0].shape and x.rank == product.rank:
            return x if x.operands[1].stage is product.operands[1].stage is Stage.RUN else None
    return None


def _made_of(terms: Value, users: dict[Value, list[Value]]) -> list[Value]:
    """List the readers of the exponentials, and of their rounded and scaled forms."""
    further = (x for x in users[terms] if terms in path_to_weights(x))
    return users[terms] + [reader for x in further for reader in _made_of(x, users)]


def _are_few(rows: Index) -> bool:
    return size_hint(rows) <= DECODING_ROWS and bounds(rows)[1] <= 8 * DECODING_ROWS


def _group(queries: Value, keys: Value, values: Value, batch: int) -> int:
    """Count the neighbouring heads that have copies of the same keys and values, as transformers makes them."""
    heads, rows = keys.shape[batch - 1] if batch else 1, volume(queries.shape[batch:-1])
    sizes = (n for n in range(DECODING_ROWS, 1, -1) if heads % n == 0 and _are_few(n * rows))
    return next((n for n in sizes if all(repeats(x, batch - 1, n) for x in (keys, values))), 1)


class _Attention:
    def __init__(self, scoring: Value, product: Value, target: Target) -> None:
        assert isinstance(product.op, p.Contract)
        self.scoring, self.product, self.axis = scoring, product, product.op.batch
        (queries, keys), values, hardware = scoring.operands, product.operands[1], target.hardware
        if (group := _group(queries, keys, values, self.axis)) > 1:
            last = self.axis - 1
            keys, values = (section(x, last, 0, x.shape[last] // group, group) for x in (keys, values))
            queries = reshape(
                queries, (*keys.shape[:-2], group * volume(queries.shape[self.axis : -1]), keys.shape[-2])
            )
        self.operands, self.shape = (queries, keys, values), replaced(queries.shape, queries.rank - 1, keys.shape[-1])
        self.keys: Index = keys.shape[-1]
        on_tensor_cores = hardware.multiplies_halves(target.operand_type(values))
        fills = on_tensor_cores and 8 * volume_hint(self.shape[: self.axis]) * hardware.max_cluster > hardware.cores
        self.cuts = _are_few(volume(self.shape[self.axis : -1])) and bounds(self.keys)[1] > 4 * PIECE and not fills

    def pieces(self, x: Value, axis: int, fill: float = 0) -> Value:
        """Cut the keys along an axis, and make the pieces the last axis of the batch."""
        if not self.cuts:
            return x
        return move_axis(in_pieces(x, axis, ceil_div(self.keys, PIECE), PIECE, fill), axis, self.axis)

    def multiplied(self, lhs: Value, rhs: Value, dtype_of: Value) -> Value:
        return contract(lhs, rhs, self.axis + self.cuts, 1, dtype_of.dtype)

    def restated(self, sums: Sequence[Value]) -> dict[Value, Value]:
        """Give a substitute for the product, for the greatest score, and for each sum of the exponentials."""
        (queries, keys, values), weights = self.operands, self.product.operands[0]
        path = path_to_weights(weights)
        scores, shift = (terms := path[-1]).operands[0].operands
        if terms.shape == self.scoring.shape == self.shape and not self.cuts:
            return {}
        keys = self.pieces(keys, keys.rank - 1)
        if self.cuts:
            queries = broadcast_to(expand_dims(queries, self.axis), keys.shape[:-2] + queries.shape[self.axis :])
        new = {self.scoring: (products := self.multiplied(queries, keys, self.scoring))}

        @cache
        def depends(x: Value) -> bool:
            return x in (self.scoring, terms) or (_is_pointwise(x) and any(map(depends, x.operands)))

        def moved(x: Value) -> Value:
            if x not in new:
                with originating(x.origin):
                    if scalar(x) is not None:
                        new[x] = view(x, products.shape, lambda _: [0] * x.rank)
                    elif not depends(x):
                        new[x] = self.pieces(reshape(x, self.shape), len(self.shape) - 1)
                    elif isinstance(x.op, p.Reshape):
                        new[x] = moved(x.operands[0])
                    else:
                        new[x] = Value(x.op, list(map(moved, x.operands)), products.shape, x.dtype)
            return new[x]

        own = moved(scores)
        if self.cuts and self.keys % PIECE != 0:
            exists = self.pieces(broadcast_to(constant(True), self.shape), len(self.shape) - 1)
            own = where(exists, own, -inf)
        greatest = reduce(Fn.MAX, own, -1, keepdims=True)
        new[terms] = _exponentials(own - greatest, cleared=self.cuts)  # A piece may be masked throughout.
        found = {x: reduce(Fn.ADD, moved(x.operands[0]), -1, keepdims=True) for x in sums}
        found[self.product] = self.multiplied(moved(weights), self.pieces(values, self.axis), self.product)
        if self.cuts:
            greatest, found = self.merged(greatest, found, cleared=any(map(clears_nan, path)))
        return {old: reshape(x, old.shape) for old, x in {**found, shift.operands[0]: greatest}.items()}

    def merged(self, greatest: Value, sums: dict[Value, Value], cleared: bool) -> tuple[Value, dict[Value, Value]]:
        """Each column of the product repeats the reductions of its row, so that they all have one kernel."""
        shape = sums[self.product].shape

        def by_column(x: Value) -> Value:
            return broadcast_to(copy(x, partial=True), shape)

        each = by_column(greatest)
        shift = each - (most := reduce(Fn.MAX, each, self.axis, keepdims=True))
        found = {}
        for old, x in sums.items():
            weights = cast(_exponentials(shift, cleared and old is self.product), x.dtype)
            found[old] = reduce(Fn.ADD, by_column(x) * weights, self.axis, keepdims=True)
        per_row = {old: section(x, x.rank - 1, 0, 1) for old, x in found.items() if old is not self.product}
        return section(most, most.rank - 1, 0, 1), found | per_row


def _exponentials(x: Value, cleared: bool) -> Value:
    y = apply(Fn.EXP, x)
    return where(apply(Fn.NE, y, y), 0, y) if cleared else y
