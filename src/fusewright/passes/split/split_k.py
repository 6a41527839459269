"""Split-K: a GEMM with a long K and few results gives each SM of a GPU a small tile, and so a great deal to read.

Cut along K, it has larger tiles. The reduction that follows adds the parts, so that takes no further kernel.
"""

from collections.abc import Sequence
from functools import reduce
from math import sqrt
from operator import add

from fusewright.dtypes import F32, arithmetic
from fusewright.fusion.region import GEMV_ROWS
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.block_quantized import BlockQuantized
from fusewright.graph.views import copy, in_pieces, move_axis, reshape, section
from fusewright.graph.walk import replace_each
from fusewright.index import size_hint, volume
from fusewright.operators.linear import contract

PARTS = 4
K_STEP = 64  # Each part is whole steps of a GEMM's main loop.
SMALL_TILE = 64  # A tile with a longer side reuses enough of what it reads.
SLOW_BYTES = 200_000  # An SM reads so many in about three microseconds, of which cutting saves half.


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
        k, side = size_hint(rhs.shape[0]), sqrt(size_hint(volume(value.shape)) / target.hardware.cores)
        dtype = target.operand_type(rhs)
        in_tiles = dtype == F32 or target.hardware.multiplies_halves(dtype)
        is_slow = side < SMALL_TILE and 2 * side * k * dtype.itemsize > SLOW_BYTES
        if not (in_tiles and is_slow and ends_in_reduction(old)) or size_hint(volume(lhs.shape[:-1])) <= GEMV_ROWS:
            return None
        if BlockQuantized.of(rhs, k, size_hint(rhs.shape[1])):  # Its parts would be held as floats.
            return None
        lhs = move_axis(in_pieces(lhs, lhs.rank - 1, PARTS, k // PARTS), -2, 0)
        parts = copy(contract(lhs, in_pieces(rhs, 0, PARTS, k // PARTS), 1, 1, arithmetic(value.dtype)), partial=True)
        return cast(reduce(add, (reshape(section(parts, 0, i, 1), value.shape) for i in range(PARTS))), value.dtype)

    return replace_each(outputs, rule)
