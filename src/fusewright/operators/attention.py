"""The parts of attention, over [batch, heads, time, width]. Front ends put their own masks between them."""

import math

from fusewright.graph import Value, cast
from fusewright.graph.views import move_axis, reshape
from fusewright.index import Index, at_most, equal, specialise
from fusewright.operators.elementwise import where
from fusewright.operators.indexing import positions, repeat
from fusewright.operators.linear import matmul
from fusewright.operators.reductions import softmax, widened

FEW_QUERIES = 16


def split_heads(x: Value, count: Index) -> Value:
    """Make [batch, heads, time, width] of [batch, time, heads * width]."""
    return move_axis(reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def join_heads(x: Value) -> Value:
    return reshape(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def scores_of(q: Value, k: Value, scale: float | None = None) -> Value:
    """The result is [batch, heads, queries, keys], widened."""
    return widened(product_by_heads(q, move_axis(k, 2, 3))) * (
        specialise(q.shape[3]) ** -0.5 if scale is None else scale
    )


def causal(scores: Value, past: Index = 0) -> Value:
    """Each query sees the keys up to its own, which follow `past` others."""
    return where(positions(scores, 3) <= positions(scores, 2) + past, scores, -math.inf)


def attended(scores: Value, values: Value) -> Value:
    return product_by_heads(cast(softmax(scores), values.dtype), values)


def product_by_heads(a: Value, b: Value) -> Value:
    """Several neighbouring heads of `a` may share one of `b`. As more rows they read it only once, which is what counts
    in decoding. With many queries it counts more that the scores keep their shape, and so can stay out of memory."""
    batch, heads, rows, depth = a.shape
    if equal(heads, b.shape[1]):
        return matmul(a, b)
    if not at_most(rows, FEW_QUERIES):
        return matmul(a, repeat(b, 1, heads // b.shape[1]))
    product = matmul(reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth)), b)
    return reshape(product, (batch, heads, rows, b.shape[3]))
