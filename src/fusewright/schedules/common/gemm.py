"""What all GEMM schedules share: the problem's sizes, its operands and its epilogue.

A convolution is an implicit GEMM: its left operand is a view of the image's windows, which is never stored. A position
along K is called `kk`, since `k` is the kernel's builder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

from fusewright.dtypes import F16, F32, FLOAT16_OVERFLOW, I16, U16, U32, DType, arithmetic
from fusewright.errors import UnsupportedError
from fusewright.fusion.region import Region, work_of
from fusewright.fusion.target import suits_small_byte_dot
from fusewright.graph import Stage, Value, known
from fusewright.graph.block_quantized import BlockFormat, BlockQuantized
from fusewright.graph.primitives import Contract, View
from fusewright.graph.requests import TileSettings
from fusewright.graph.value import is_weight
from fusewright.index import (
    Index,
    Mask,
    Point,
    Shape,
    bounds,
    ceil_div,
    predicate,
    size_hint,
    specialise,
    unflatten,
    volume,
)
from fusewright.kernel import math
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Reg
from fusewright.kernel.memory import Write
from fusewright.machines.instructions import MOST_TILES, TILE
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments, Context, Digit, Packing, Weight
from fusewright.schedules.common.given_panels import given_panels
from fusewright.schedules.common.images import weight_image
from fusewright.schedules.common.schedule import BlockSchedule

LEAST_QUANTIZED = 1 << 16  # Fewer weights than this are not worth dequantizing on every run.
MOST_ACCUMULATORS = 512  # This is far more than any device has registers for.
MOST_UNROLLED = 8192  # One step of the inner loop has at most this many multiply-adds.


class Gemm:
    """A region's contraction as [batch] x M x K x N. Each of M, K and N may be several axes."""

    def __init__(self, region: Region, context: Context, with_dot: bool = True) -> None:
        (self.anchor,), self.hardware = region.anchors, context.hardware
        op = self.anchor.op
        assert isinstance(op, Contract)
        self.lhs, self.rhs = self.anchor.operands
        self.batch: Shape = self.lhs.shape[: op.batch]
        self.m_shape: Shape = self.lhs.shape[op.batch : op.batch + op.rows]
        self.k_shape: Shape = self.lhs.shape[op.batch + op.rows :]
        self.n_shape: Shape = self.rhs.shape[op.batch + len(self.k_shape) :]
        self.m, self.k, self.n = volume(self.m_shape), volume(self.k_shape), volume(self.n_shape)
        self.accumulator_type, self.operand_type = arithmetic(self.anchor.dtype), context.operand_type(self.rhs)
        self.lanes = self.hardware.lanes(self.accumulator_type)  # A vector has this many sums.
        if context.weight_precision and self.anchor in context.narrow_weights:
            self.operand_type = context.weight_precision
        self.epilogue_work = sum(map(work_of, region.places))  # Each result takes about so many instructions.
        self.constant = self.rhs.stage is Stage.CONSTANT
        self._layouts, self._inputs = context.layouts, region.inputs
        dot = self.hardware.instruction(context.operand_type(self.lhs), self.operand_type) if with_dot else None
        exact = dot and (not dot.saturates or suits_small_byte_dot(self.rhs, self.hardware))
        fits = dot and dot.accumulator == self.accumulator_type and not self.anchor.origin.tile
        # Block-quantized floats are scaled in float32.
        self.dot = dot if exact and fits and not (self.accumulator_type == F32 and self._block_format) else None
        self.k_pack = self.dot.k_pack if self.dot else 1  # One multiply-add takes this many elements along K.
        self.k_steps = ceil_div(self.k, self.k_pack)
        matrix = self.dot and self.hardware.matrix(self.dot)
        self.in_tiles = bool(matrix and matrix.shape[0] == TILE)
        # AMX reads panels as a dot product does. Arm's instructions need an order that only constants are put in.
        self.matrix = matrix if self.in_tiles or self.constant else None
        self.k_multiple = self.matrix.shape[2] if self.matrix else self.k_pack  # K is padded to a multiple of it.
        self.padded_steps = ceil_div(self.k, self.k_multiple) * (self.k_multiple // self.k_pack)
        self.given_panels = self._usable_panels(region, context)
        # A GPU decodes quantized weights as it loads them, which to its schedules is like any producer.
        self.packed = (self.constant and not (self.hardware.simt and self.quantized)) or bool(self.given_panels)

    def _usable_panels(self, region: Region, context: Context) -> tuple[Value, int] | None:
        """A CPU reads the caller's packing as its own, if that has whole vectors, and is as wide as AMX's tiles."""
        if self.constant or self.hardware.simt or self.batch or len(self.n_shape) != 1 or self.anchor.origin.tile:
            return None
        if not (found := given_panels(self.rhs, region, context.layouts, self.k_pack)):
            return None
        stored, width = found
        in_tiles = width == MOST_TILES * TILE and self.k % self.k_multiple == 0
        fits = (in_tiles if self.in_tiles else width % self.lanes == 0) and stored.dtype == self.operand_type
        return found if fits and size_hint(self.n) > max(self.lanes, 8) else None

    @property
    def sizes(self) -> tuple[int, int]:
        """K and N, of weights."""
        return specialise(self.k), specialise(self.n)

    @cached_property
    def k_order(self) -> tuple[int, ...] | None:
        """If the right operand is not packed and lies along K: the order of K's axes in memory."""
        if self.hardware.simt and self.quantized:
            return (0,)
        first, order = len(self.batch), [a for a in self._layouts.order(self.rhs) if self.rhs.shape[a] != 1]
        own = tuple(axis - first for axis in order if first <= axis < first + len(self.k_shape))
        return own if own and not self.packed and order[-1] == own[-1] + first else None

    @property
    def stored_rhs(self) -> Value | None:
        """The tensor in memory whose elements the right operand rearranges, if it is not packed."""
        x = self.rhs
        while x not in self._inputs and isinstance(x.op, View):
            x = x.operands[0]
        stored = x in self._inputs and x.stage is not Stage.CONSTANT
        return x if stored and volume(x.shape) == volume(self.rhs.shape) else None

    @property
    def has_weights(self) -> bool:
        """Whether the right operand is there before any kernel has run."""
        return self.constant or bool(self.stored_rhs and is_weight(self.stored_rhs))

    def weight(self, panel: int, k_pack: int = 1, digits: tuple[Digit, ...] = ()) -> tuple[Weight, Packing]:
        packing = Packing(self.batch, *self.sizes, panel, k_pack, digits)
        packing = replace(packing, k_multiple=self.k_multiple) if self.matrix else packing
        image_width = weight_image(self.anchor, self.operand_type, packing, self.hardware)
        return Weight(self.rhs, self.operand_type, packing, image_width), packing

    @property
    def quantized(self) -> BlockFormat | None:
        """How the weights stay block-quantized in memory. It does not depend on M, so all sizes share them."""
        return self._block_format if (self.rhs.dtype == I16) == bool(self.dot) else None

    @cached_property
    def _block_format(self) -> BlockFormat | None:
        plain = self.batch or self.anchor.origin.tile or not self.constant
        plain = plain or (self.hardware.simt and (self.accumulator_type != F32 or len(self.k_shape) > 1))
        if plain or specialise(self.k * self.n) < LEAST_QUANTIZED:
            return None
        blocks = BlockQuantized.of(self.rhs, *self.sizes)
        if blocks and self.hardware.simt and self.operand_type == F16 != self.rhs.dtype:
            # Packing the floats reports those that `precision` would make infinite.
            blocks = blocks if abs(known(blocks.part("scales"))).max() * 256 < FLOAT16_OVERFLOW else None
        return blocks.format if blocks else None

    @property
    def steps_per_word(self) -> int:
        """How many steps along K have their weights in one word."""
        return self.quantized.fields if self.quantized else 1

    @property
    def steps_per_scale(self) -> int:
        """How many steps along K share a scale, or 0 if the weights have none."""
        return self.quantized.steps if self.quantized and not self.dot else 0

    def typical_tiles(self, m0: int, n0: int) -> tuple[int, int]:
        """Count the tiles of this size down and across the result."""
        return max(1, -(-size_hint(self.m) // m0)), max(1, -(-size_hint(self.n) // n0))

    def given_tile(self, tile: TileSettings) -> tuple[int, int, int]:
        """Return the M0, N0 and K0 that a user has chosen. A tile that is larger than the problem shrinks to it."""
        wanted, origin = zip((tile.m0, tile.n0, tile.k0), (self.m, self.n, self.k)), self.anchor.origin
        m0, n0, k0 = (max(1, min(size, bounds(extent)[1])) for size, extent in wanted)
        if m0 * n0 > MOST_ACCUMULATORS or m0 * n0 * k0 > MOST_UNROLLED:
            raise UnsupportedError(
                f"{origin.op} {origin.name!r}: a tile of {m0}x{n0}x{k0} is too large for one thread; "
                f"keep m0*n0 within {MOST_ACCUMULATORS} and m0*n0*k0 within {MOST_UNROLLED}"
            )
        return m0, n0, k0


@dataclass(frozen=True)
class GemmSchedule(BlockSchedule):
    gemm: Gemm

    @property
    def row_space(self) -> tuple[Shape, Shape]:
        return self.gemm.batch, self.gemm.m_shape

    def probe(self, workgroups: Index = 1, threads: int = 1) -> Access:
        """Start a kernel that is thrown away, to find out what reading an operand would take."""
        return Access(Arguments(Builder(self.hardware, workgroups, threads), self.context), self.region)

    def operand(self, access: Access, value: Value, point: Point, mask: Mask, dtype: DType) -> Reg:
        """Load an element, round it as the model's precision says and convert it to `dtype`. It is 0 off the mask."""
        element = access.load_or(0, value, point, predicate(mask))
        return math.convert(access.narrowed(value, element, self.context.operand_type(value)), dtype)

    def lhs(self, access: Access, row: Point, kk: Index, mask: Mask, dtype: DType) -> Reg:
        return self.operand(access, self.gemm.lhs, row + unflatten(kk, self.gemm.k_shape), mask, dtype)

    def rhs(self, access: Access, batch: Point, kk: Index, column: Index, mask: Mask, dtype: DType) -> Reg:
        """This is for a right operand that is not packed."""
        point = batch + unflatten(kk, self.gemm.k_shape) + unflatten(column, self.gemm.n_shape)
        return self.operand(access, self.gemm.rhs, point, mask, dtype)

    def epilogue(
        self, access: Access, row: Point, column: Index, sums: Reg, mask: Mask, guard: Mask = ()
    ) -> list[Write]:
        point = row + unflatten(column, self.gemm.n_shape)
        return access.results(point, {self.gemm.anchor: sums}, predicate(mask, guard), readable=predicate(guard))


def as_words(x: Reg, elements: int) -> Reg:
    """Pack narrow elements into the 32-bit words that dot-product and tensor-core instructions take."""
    return x.splat(elements).bitcast(U32)


def words_of_columns(rows: Sequence[Reg], columns: int) -> Reg:
    """Make a word for each column from neighbouring rows of the right operand."""
    bits = 32 // len(rows)
    fields = [(x.bitcast(U16) if bits == 16 else x).splat(columns).cast(U32) & (1 << bits) - 1 for x in rows]
    return reduce(or_, [x << i * bits for i, x in enumerate(fields)])
