"""A CPU's dot-product and matrix instructions. Those that no machine at hand can run are emulated in plain arithmetic,
so that the indexing around them is tested anywhere."""

from functools import reduce
from itertools import product
from typing import NamedTuple

from fusewright.dtypes import U32, as_dtype
from fusewright.functions import Fn
from fusewright.index import Index
from fusewright.kernel import math, memory
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg, Variable
from fusewright.kernel.ops import Buffer, Dot, TileDot, TileLoad, TileStore, TileZero
from fusewright.machines.instructions import MOST_TILES, TILE, Instruction


def dot(instruction: Instruction, a: Reg, b: Reg, sums: Reg) -> Reg:
    """Add the products of two vectors of words to accumulators."""
    if instruction.spelling:
        return sums.k.emit(Dot(instruction), (a, b, sums), sums.dtype, sums.lanes)

    def field(words: Reg, number: int, name: object) -> Reg:
        dtype = as_dtype(name)
        bits = (words >> 8 * dtype.itemsize * number).cast(as_dtype(f"uint{8 * dtype.itemsize}"))
        return math.convert(bits.bitcast(dtype), sums.dtype)

    pairs = ((field(a, i, instruction.lhs), field(b, i, instruction.rhs)) for i in range(instruction.k_pack))
    return reduce(lambda total, pair: math.call(Fn.FMA, *pair, total), pairs, sums)


class Matrix(NamedTuple):
    """Rows in memory, from element `start` of a buffer on, and `pitch` elements apart."""

    buffer: Buffer
    start: Index
    pitch: Index

    def at(self, row: Index, word: Index) -> "Matrix":
        return self._replace(start=self.start + row * self.pitch + word * (4 // self.buffer.dtype.itemsize))

    def words(self, k: Builder, count: int) -> Reg:
        """Load the first row's first words."""
        return memory.load(k, self.buffer, self.start + lane(count * 4 // self.buffer.dtype.itemsize)).bitcast(U32)


class TileSums:
    """Accumulators in AMX's tile registers, each of which has 16 rows of 16 words. They start at zero."""

    def __init__(self, k: Builder, instruction: Instruction, down: int, across: int) -> None:
        self.k, self.instruction = k, instruction
        self.registers = {(i, j): i * MOST_TILES + j for i, j in product(range(down), range(across))}
        self.emulated: dict[int, list[Variable]] = {}
        for number in self.registers.values():
            if instruction.spelling:
                k.here(TileZero(number))
            else:
                self.emulated[number] = [Variable(k.const(0, instruction.accumulator, TILE)) for _ in range(TILE)]

    def add_product(self, lhs: Matrix, rhs: Matrix) -> None:
        """Go 16 words along K. A row of `rhs` has one word of each column."""
        k, loaded = self.k, set[int]()
        for (i, j), number in self.registers.items():
            a, b = lhs.at(i * TILE, 0), rhs.at(0, j * TILE)
            if not self.instruction.spelling:
                for word in k.loop(TILE):
                    for row, total in enumerate(self.emulated[number]):
                        x, y = a.at(row, word).words(k, 1).splat(TILE), b.at(word, 0).words(k, TILE)
                        total.value = dot(self.instruction, x, y, total.value)
                continue
            operands = {MOST_TILES**2 + i: a, MOST_TILES**2 + MOST_TILES + j: b}
            for register in sorted(operands.keys() - loaded):
                self._move(TileLoad, register, operands[register])
            loaded |= operands.keys()
            k.here(TileDot(self.instruction, number, *operands))

    def store(self, target: Matrix) -> None:
        for (i, j), number in self.registers.items():
            own = target.at(i * TILE, j * TILE)
            if self.instruction.spelling:
                self._move(TileStore, number, own)
            for row, total in enumerate(self.emulated.get(number, ())):
                memory.store(self.k, own.buffer, own.at(row, 0).start + lane(TILE), total.value)

    def _move(self, op: type[TileLoad | TileStore], register: int, matrix: Matrix) -> None:
        base, address = memory.locate(self.k, matrix.buffer, matrix.start)
        self.k.here(op(address, register), (base, self.k.index(matrix.pitch * matrix.buffer.dtype.itemsize)))
