"""A GEMM with a long K is summed in pieces, for accuracy.

A schedule adds each term to one running float32 sum. The error of that sum grows with K, and at 2^24 it stops counting
ones. Here each piece of K is a GEMM of its own in one batch, and a reduction adds their results.
"""

from fusewright.dtypes import F32, HALVES, arithmetic
from fusewright.errors import UnsupportedError
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, cast
from fusewright.graph import primitives as p
from fusewright.graph.block_quantized import BlockQuantized
from fusewright.graph.exponentials import path_to_weights, shift_of
from fusewright.graph.views import copy, in_pieces, permute
from fusewright.index import Index, bounds, ceil_div, maximum, minimum, size_hint, specialise, volume
from fusewright.index.guards import is_within
from fusewright.operators.linear import contract
from fusewright.operators.reductions import reduce

LONGEST_SUM = 8192  # This many random terms are still within 5e-6 of their sum.
LONGEST_COARSE_SUM = 65536
MMA_K = 16  # A matrix instruction adds this many terms to the running sum at once.
SHORTEST_PIECE = 1024


def split_long_products(value: Value, target: Target) -> Value | None:
    op = value.op
    if not isinstance(op, p.Contract) or arithmetic(value.dtype) != F32 or value.stage is Stage.CONSTANT:
        return None
    k = volume(value.operands[0].shape[op.batch + op.rows :])
    if bounds(k)[1] <= LONGEST_SUM or _may_stay_whole(value, op, k, target):
        return None
    if value.origin.demands:
        raise UnsupportedError(
            f"one_kernel: {value.origin} sums {k} terms, which takes two kernels to keep its digits; "
            "leave it out of the block"
        )
    return _summed_in_pieces(value, op)


def _may_stay_whole(value: Value, op: p.Contract, k: Index, target: Target) -> bool:
    """Operands of 16 bits or fewer have lost more than a longer sum does. Attention and a kernel that the user has
    declared may sum as long, since cutting them would put the scores in memory or break the declaration. Only those
    two are worth a guard on an open K."""
    lhs, rhs = value.operands
    dtype = target.operand_type(rhs)
    if shift_of(path_to_weights(lhs)[-1]):
        return is_within(k, LONGEST_COARSE_SUM * (MMA_K if target.hardware.multiplies_halves(dtype) else 1))
    if value.origin.demands:
        return is_within(k, LONGEST_COARSE_SUM)
    if bounds(k)[1] > LONGEST_COARSE_SUM:
        return False
    if rhs.stage is not Stage.CONSTANT or op.batch or dtype in HALVES:
        return dtype in HALVES
    return BlockQuantized.of(rhs, specialise(k), specialise(volume(rhs.shape) // k)) is not None


def _summed_in_pieces(value: Value, op: p.Contract) -> Value:
    """One axis of K is cut. Its pieces and the axes of K before it join the batch."""
    (lhs, rhs), first = value.operands, op.batch + op.rows
    depth, m, n = lhs.shape[first:], volume(value.shape[op.batch : first]), volume(value.shape[first:])
    # With pieces this long, the partial sums take no more memory than the larger operand.
    piece = min(max(SHORTEST_PIECE, min(size_hint(m), size_hint(n))), LONGEST_SUM)
    cut = max(axis for axis in range(op.depth) if bounds(volume(depth[axis:]))[1] > piece)
    (count, length), joined = _pieces(depth[cut], piece // bounds(volume(depth[cut + 1 :]))[1]), cut + 1
    lhs, rhs = in_pieces(lhs, first + cut, count, length), in_pieces(rhs, op.batch + cut, count, length)
    order = *range(op.batch), *range(first, first + joined), *range(op.batch, first), *range(first + joined, lhs.rank)
    parts = copy(contract(permute(lhs, order), rhs, op.batch + joined, op.depth - cut, F32), partial=True)
    return cast(reduce(Fn.ADD, parts, range(op.batch, op.batch + joined)), value.dtype)


def _pieces(extent: Index, most: int) -> tuple[Index, Index]:
    """Return their number and length. The best length needs no padding, and holds the most whole vectors."""
    if not isinstance(extent, int):  # It may turn out to be short, and is then one piece without padding.
        return maximum(ceil_div(extent, most), 1), minimum(extent, most)
    even = [length for length in range(most, most // 2, -1) if extent % length == 0]
    length = max(even, key=lambda length: length & -length, default=most)
    return ceil_div(extent, length), length
