"""Tensor-core instructions. Each can also be emulated, so that the indexing around it is tested on any GPU.

As in NVIDIA's manual, thread 4*g + t of a warp is number t of group g.
"""

from fusewright.dtypes import F16, F32, U32, DType
from fusewright.functions import Fn
from fusewright.index import Index
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.collective import across_lanes, publish
from fusewright.kernel.ir import Reg, Variable, join
from fusewright.kernel.math import convert
from fusewright.kernel.memory import load
from fusewright.kernel.ops import Buffer, Mma, Op, Wgmma, WgmmaWait
from fusewright.machines.instructions import WARP, WARPGROUP

SWIZZLE_BYTES = 128  # A swizzled tile has rows of this length.
TILE_ALIGNMENT = 1024  # It starts on a multiple of this many bytes.
WGMMA_M = 64


def mma(k: Builder, a: Reg, b: Reg, accumulators: Reg, dtype: DType) -> Reg:
    """Add one warp's [16, 16] x [16, 8] product of 16-bit floats, or [16, 32] x [32, 8] of bytes, to accumulators.

    A thread has two words along K. Of `a` it gives the first word of rows g and g + 8, and then the second of both; of
    `b`, both words of column g. It gets columns 2*t and 2*t + 1 of row g, and then of row g + 8. Which part of K a
    thread has does not matter, as long as it is the same for both operands.
    """
    if (instruction := k.hardware.mma(dtype)) and instruction.spelling:
        return k.here(Mma(instruction), (a, b, accumulators), accumulators.dtype, 4)
    board, total = publish(k, join([a, b, b])), Variable(accumulators)
    warp, g, t = k.thread // WARP * WARP, k.thread % WARP // 4, k.thread % 4

    def word(owner: Index, number: Index) -> Reg:
        return convert(load(k, board, (warp + owner) * 8 + number).bitcast(dtype), total.dtype)

    for quarter in k.loop(4):
        for pair in k.loop(2):
            rows = [word(4 * g + quarter, 2 * pair + i) for i in (0, 1)]
            columns = [word(4 * (2 * t + i) + quarter, 4 + pair) for i in (0, 1)]
            products = [across_lanes(Fn.ADD, row * column) for row in rows for column in columns]
            total.value += join(products)
    return total.value


def upper_rows(words: Reg, first: int) -> Reg:
    """Make the larger operand of `mma` from two words of row g. Row g + 8 repeats them, and its sums are not used."""
    return join([words.slice(first + i // 2) for i in range(4)])


def half_fma(a: Reg, b: Reg, c: Reg) -> Reg:
    """Multiply and add words that hold two float16 each, as any GPU with tensor cores can."""
    if (instruction := a.k.hardware.mma(F16)) and instruction.spelling:
        return a.k.emit(Op.HALF_FMA, (a, b, c), U32)
    a, b, c = (convert(x.bitcast(F16), F32) for x in (a, b, c))
    return convert(a * b + c, F16).bitcast(U32)


def swizzled(k: Builder, row: Index, vector: Index, dtype: DType) -> Index:
    """Locate 16 bytes of a tile. Each of 8 rows has them in another order, so a column of them spans all banks."""
    lanes = 16 // dtype.itemsize
    return (row * 8 + k.symbol(k.index(vector) ^ k.index(row % 8), 8)) * lanes + lane(lanes)


def wgmma(
    k: Builder, accumulators: Variable, tiles: Buffer, a: Index, b: Index, steps: int = 4, accumulates: bool = True
) -> None:
    """Have a warpgroup add the product of two swizzled tiles, of 64 and of n rows, which start at `a` and `b`.

    For each 8 columns in turn, a thread of warp w has columns 2*t and 2*t + 1 of row 16*w + g, and then of row
    16*w + g + 8: n / 2 accumulators in all. They are ready only after `wgmma_wait`. Each of the `steps` takes 32
    bytes of the rows.
    """
    if (instruction := k.hardware.wgmma(tiles.dtype)) and instruction.spelling:
        k.here(Wgmma(instruction, steps, accumulates), (accumulators.reg, _offset(k, tiles, a), _offset(k, tiles, b)))
        return

    def elements(start: Index, line: Index, vector: Index) -> Reg:
        return convert(load(k, tiles, start + swizzled(k, line, vector, tiles.dtype)), accumulators.dtype)

    row, column = k.thread % WARPGROUP // WARP * 16 + k.thread % WARP // 4, k.thread % 4 * 2
    places = [(row + i // 2 % 2 * 8, column + i // 4 * 8 + i % 2) for i in range(accumulators.lanes)]
    assert accumulates, "only schedules that cannot be emulated replace the accumulators"
    for vector in k.loop(2 * steps):
        products = [across_lanes(Fn.ADD, elements(a, i, vector) * elements(b, j, vector)) for i, j in places]
        accumulators.value += join(products)


def wgmma_from_registers(k: Builder, accumulators: Variable, a: Reg, tiles: Buffer, b: Index) -> None:
    """Do the same with `a` as one operand of `mma` after another. The tile at `b` is transposed, so its rows run along
    K. Each 64 columns have a tile of their own, and the emulation takes just one."""
    if (instruction := k.hardware.wgmma(tiles.dtype)) and instruction.spelling:
        k.here(Wgmma(instruction), (accumulators.reg, a, _offset(k, tiles, b)))
        return
    board, t = publish(k, a), k.thread % 4
    for pair in k.loop(2 * a.lanes):
        words = (load(k, board, (k.thread - t + pair % 4) * a.lanes + pair // 4 * 2 + half) for half in (0, 1))
        rows, total = [convert(word.bitcast(tiles.dtype), accumulators.dtype) for word in words], accumulators.value
        for odd in (0, 1):
            starts = (b + swizzled(k, 2 * pair + odd, tile, tiles.dtype) - lane(8) for tile in range(8))
            lines = [convert(load(k, tiles, start + 2 * t + lane(2)), accumulators.dtype) for start in starts]
            total += join([line * row.slice(odd) for line in lines for row in rows])
        accumulators.value = total


def wgmma_wait(k: Builder, accumulators: Variable, pending: int) -> None:
    """Wait for all of a warpgroup's products but the latest `pending`."""
    if any(x.threads == WARPGROUP and x.spelling for x in k.hardware.instructions):
        k.here(WgmmaWait(pending), (accumulators.reg,))


def _offset(k: Builder, tiles: Buffer, element: Index) -> Reg:
    return k.index(element * tiles.dtype.itemsize + (tiles.shared_offset or 0))
