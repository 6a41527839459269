"""Split-K: a GEMM with a long K and few results gives each SM of a GPU a small tile, and so a great deal to read.

Cut along K, it has larger tiles. The reduction that follows adds the parts, so that takes no further kernel.
"""

from collections.abc import Sequence
from math import sqrt

from fusewright.dtypes import F32, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.region import GEMV_ROWS
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.block_quantized import BlockQuantized
from fusewright.graph.views import copy, move_axis, reshape, section
from fusewright.graph.walk import replace_each
from fusewright.index import size_hint, volume, volume_hint
from fusewright.operators.linear import contract
from fusewright.operators.reductions import reduce

PARTS = 4
K_STEP = 64  # Each part is whole steps of a GEMM's main loop.
SMALL_TILE = 64  # A tile with a longer side reuses enough of what it reads.
SLOW_BYTES = 200_000  # An SM reads so many in about three microseconds, of which cutting saves half.
LARGE_TILE = 128, 160  # With this much, an H200 multiplies at its full rate.
DEEP, SHORTEST_PART = 5632, 512  # There, adding the parts takes about as long as 1,000 of K do.


def split_k(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    users = users_of(topological(outputs))

    def ends_in_reduction(value: Value) -> bool:
        while len(users[value]) == 1 and isinstance(users[value][0].op, p.Elementwise):
            value = users[value][0]
        return any(isinstance(user.op, p.Reduce) and user.op.axes == (value.rank - 1,) for user in users[value])

    def rule(old: Value, value: Value) -> Value | None:
        if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
            return None
        lhs, rhs = value.operands
        if rhs.rank != 2 or value.op.batch or rhs.stage is not Stage.CONSTANT or rhs.shape[0] % (K_STEP * PARTS):
            return None
        k, side = size_hint(rhs.shape[0]), sqrt(volume_hint(value.shape) / target.hardware.cores)
        dtype = target.operand_type(rhs)
        in_tiles = dtype == F32 or target.hardware.multiplies_halves(dtype)
        is_slow = side < SMALL_TILE and 2 * side * k * dtype.itemsize > SLOW_BYTES
        if not (in_tiles and is_slow and ends_in_reduction(old)) or volume_hint(lhs.shape[:-1]) <= GEMV_ROWS:
            return None
        if BlockQuantized.of(rhs, k, size_hint(rhs.shape[1])):  # Its parts would be held as floats.
            return None
        parts = _in_parts(value, PARTS)
        first, *others = (reshape(section(parts, 0, i, 1), value.shape) for i in range(PARTS))
        return cast(sum(others, first), value.dtype)

    return replace_each(outputs, rule)


def split_deep_products(value: Value, target: Target) -> Value | None:
    """A very long K, as in a convolution of a small image, is worth a kernel that only adds the parts."""
    if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
        return None
    (lhs, rhs), rows = value.operands, value.op.rows
    m, k, n = volume(lhs.shape[:rows]), volume(lhs.shape[rows:]), volume(value.shape[rows:])
    if not (isinstance(m, int) and isinstance(k, int) and isinstance(n, int)) or value.op.batch:
        return None
    weights = rhs.stage is Stage.CONSTANT and target.hardware.multiplies_halves(target.operand_type(rhs))
    if not weights or k < DEEP or k % K_STEP or min(m, n) < min(LARGE_TILE):
        return None
    if BlockQuantized.of(rhs, k, n):  # Parts of them could not stay packed.
        return None
    most = min(target.hardware.cores // (-(-m // LARGE_TILE[0]) * -(-n // LARGE_TILE[1])), k // SHORTEST_PART)
    count = next((count for count in range(most, 1, -1) if k // K_STEP % count == 0), 0)
    return cast(reduce(Fn.ADD, _in_parts(value, count), 0), value.dtype) if count else None


def _in_parts(value: Value, count: int) -> Value:
    """Give the sums over so many parts of K, along a new first axis."""
    assert isinstance(value.op, p.Contract)
    (lhs, rhs), rows = value.operands, value.op.rows
    pieces = count, volume(lhs.shape[rows:]) // count
    lhs, rhs = reshape(lhs, (*value.shape[:rows], *pieces)), reshape(rhs, (*pieces, *value.shape[rows:]))
    return copy(contract(move_axis(lhs, rows, 0), rhs, 1, 1, arithmetic(value.dtype)), partial=True)
