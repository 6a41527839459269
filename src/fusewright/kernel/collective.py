"""What threads do together. Every thread of the group must reach each of these, equally often."""

from fusewright.dtypes import BOOL, F32, I32, U32, DType
from fusewright.functions import Fn
from fusewright.index import Index
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Buffer, Op, Reg
from fusewright.kernel.math import call, convert
from fusewright.kernel.memory import load, store


def across_lanes(k: Builder, fn: Fn, x: Reg) -> Reg:
    """Reduce a vector, whose width is a power of two, to a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = call(k, fn, k.slice(x, 0, half), k.slice(x, half, half))
    return x


def across_threads(k: Builder, fn: Fn, x: Reg, count: int, stride: int = 1) -> Reg:
    """Reduce over teams of `count` threads whose numbers are `stride` apart; both are powers of two.

    Every member gets the same result, bit for bit.
    """
    if x.dtype == BOOL:
        return convert(k, across_threads(k, fn, k.cast(x, I32), count, stride), BOOL)
    shuffles = k.hardware.warp_instructions and x.dtype.itemsize == 4 and k.threads % k.hardware.warp == 0
    while shuffles and count > 1 and stride < k.hardware.warp:
        x = call(k, fn, x, k.here(Op.SHUFFLE, (x,), x.dtype, x.lanes, stride))
        count, stride = count // 2, stride * 2
    while count > 1:
        fan_in = min(count, 16)
        board = _publish(k, x)
        first = k.thread - k.thread // stride % fan_in * stride
        parts = [load(k, board, (first + i * stride) * x.lanes + lane(x.lanes)) for i in range(fan_in)]
        while len(parts) > 1:
            parts = [call(k, fn, a, b) for a, b in zip(parts[::2], parts[1::2])]
        x, count, stride = parts[0], count // fan_in, stride * fan_in
    return x


def _publish(k: Builder, x: Reg) -> Buffer:
    """Each thread's value, in shared memory that serves all exchanges of this type."""
    key = x.dtype, x.lanes
    if key not in k.exchanges:
        k.exchanges[key] = k.fast(x.dtype, k.threads * x.lanes)
    k.barrier()  # the previous exchange may still be read
    store(k, k.exchanges[key], k.thread * x.lanes + lane(x.lanes), x)
    k.barrier()
    return k.exchanges[key]


def matrix_step(k: Builder, upper: Reg, lower: Reg, column: Reg, sums: Reg, dtype: DType) -> Reg:
    """One warp's [16, 16] x [16, 8] product of 16-bit floats, added to `sums`.

    Thread 4*g + t gives depths 4*t to 4*t + 3, as two 32-bit words, of rows g (`upper`) and g + 8 (`lower`) and of
    column g. It gets columns 2*t and 2*t + 1 of row g, then of row g + 8. The instruction numbers the depths in
    another order, but in the same one for both operands, so the sums are the same.
    """
    if k.hardware.warp_instructions:
        rows = k.join([k.slice(half, word) for word in (0, 1) for half in (upper, lower)])
        return k.here(Op.MMA, (rows, column, sums), F32, 4, dtype)
    board = _publish(k, k.join([upper, lower, column, column]))
    warp, g, t = k.thread // 32 * 32, k.thread % 32 // 4, k.thread % 4

    def depths(line: Index, quarter: Index, word: int) -> Reg:
        words = load(k, board, (warp + line * 4 + quarter) * 8 + word + lane(2))
        return convert(k, k.bitcast(k.bitcast(words, U32), dtype), F32)

    total = k.variable(sums)
    for quarter in k.loop(4):
        products = [
            k.apply(Fn.MUL, depths(g, quarter, w), depths(2 * t + c, quarter, 4)) for w in (0, 2) for c in (0, 1)
        ]
        k.assign(total, k.apply(Fn.ADD, k.read(total), k.join([across_lanes(k, Fn.ADD, x) for x in products])))
    return k.read(total)
