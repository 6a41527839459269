"""The arguments of one kernel: tensors, weights in the order that it reads them, and the word that reports faults."""

from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from fusewright.dtypes import I32, U64, Array, DType, narrow
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, digest, topological
from fusewright.graph.block_quantized import BlockQuantized
from fusewright.graph.evaluate import evaluate
from fusewright.graph.primitives import Copy, Input, Scatter, View
from fusewright.graph.value import is_weight
from fusewright.index import Index, Point, Shape, flatten, specialise, volume, volume_hint
from fusewright.kernel import memory
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Reg, Variable
from fusewright.kernel.ops import PIXEL, Buffer, Op


@dataclass(frozen=True, kw_only=True)
class Context(Target):
    """What all kernels of one model agree on."""

    layouts: Layouts
    outputs: frozenset[Value]
    wide: frozenset[Value]  # These are kept in their own type, whatever the precision.
    narrow_weights: frozenset[Value] = frozenset()  # These GEMMs keep their weights in `weight_precision`.

    def stored_type(self, value: Value) -> DType:
        given = not value.operands or value.stage is Stage.CONSTANT or value in self.outputs or value in self.wide
        accumulates = isinstance(value.op, Scatter) and value.op.fn is not None  # Its running sums live in memory.
        return value.dtype if given or accumulates else self.operand_type(value)


class Digit(NamedTuple):
    """One digit of a position along K or along N: `position // step % base`."""

    along_k: bool
    step: int
    base: int


@dataclass(frozen=True)
class Packing:
    """A GEMM's right operand as [batch, N / panel, K / k_pack, panel, k_pack], padded with zeros.

    `digits` can put the elements within one block of `panel` by `k_pack` in another order.
    """

    batch: Shape
    k: int
    n: int
    panel: int
    k_pack: int = 1
    digits: tuple[Digit, ...] = ()
    k_multiple: int = 1  # K is padded to a multiple of this too, which `k_pack` divides or is a multiple of.

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % max(self.k_pack, self.k_multiple)

    @property
    def order(self) -> tuple[Digit, ...]:
        panels, packs = -(-self.n // self.panel), self.padded_k // self.k_pack
        inner = self.digits or (Digit(False, 1, self.panel), Digit(True, 1, self.k_pack))
        return Digit(False, self.panel, panels), Digit(True, self.k_pack, packs), *inner

    def address(self, batch: Point, kk: Index, column: Index) -> Index:
        quotients = [(kk if digit.along_k else column) // digit.step for digit in self.order]
        point = quotients[:2] + [quotient % digit.base for quotient, digit in zip(quotients[2:], self.order[2:])]
        return flatten((*batch, *point), (*self.batch, *(digit.base for digit in self.order)))

    def arrange(self, array: Array) -> Array:
        matrices = array.reshape(specialise(volume(self.batch)), self.k, self.n)
        if self.k < self.padded_k or self.n % self.panel:
            matrices = np.pad(matrices, ((0, 0), (0, self.padded_k - self.k), (0, -self.n % self.panel)))
        batch_stride, k_stride, n_stride = matrices.strides
        strides = [digit.step * (k_stride if digit.along_k else n_stride) for digit in self.order]
        shape = len(matrices), *(digit.base for digit in self.order)
        return np.lib.stride_tricks.as_strided(matrices, shape, (batch_stride, *strides))


@dataclass(frozen=True)
class Weight:
    """A constant, in the type and order that a kernel reads it in."""

    value: Value
    dtype: DType
    packing: Packing | None = None
    image_width: int | None = None  # If it is read as an image, a row has this many pixels.
    quantized: tuple[int, int] | None = None  # If it stays block-quantized in memory, these are its K and N.
    part: str = ""  # A GPU has the codes, scales and zero points of such a weight apart.

    @property
    def stored(self) -> Value:
        blocks = self.quantized and BlockQuantized.of(self.value, *self.quantized)
        return (blocks.part(self.part) if self.part else blocks.lanes) if blocks else self.value

    @property
    def key(self) -> str:
        return digest(self.value, repr((self.dtype, self.packing, self.image_width, self.quantized, self.part)))

    @property
    def peak_bytes(self) -> int:
        """The size of the largest value that `array` has to hold. Views mostly share their operand's memory."""
        held = [x for x in topological([self.value]) if x is self.value or not isinstance(x.op, View)]
        return max(volume_hint(x.shape) * x.dtype.itemsize for x in held)

    def array(self) -> Array:
        """It may be a view of any strides, so that the one copy is made where the device wants it."""
        array = narrow(evaluate([self.stored])[0], self.dtype, f"the weights of {self.value.origin}")
        array = self.packing.arrange(array) if self.packing else array
        return np.pad(array.ravel(), (0, -array.size % (self.image_width * PIXEL))) if self.image_width else array


@dataclass(frozen=True)
class Faults:
    """The word in which a run's first fault is reported. It is 0 until then."""


@dataclass(frozen=True)
class FaultCode:
    """The number that a launch adds to a `Fault` to report it. Layers that share a kernel each have their own."""


class Fault(IntEnum):
    INDEX_OUT_OF_RANGE = 0
    FLOAT16_OVERFLOW = 1


Argument = Value | Weight | Faults | FaultCode


class Arguments:
    """Each argument becomes a parameter of the kernel when it is first touched."""

    def __init__(self, k: Builder, context: Context) -> None:
        self.k, self.context = k, context
        self.buffers: dict[Argument, Buffer] = {}
        self._faults: dict[Fault, Variable] = {}

    def buffer(self, argument: Argument, as_image: bool = False) -> Buffer:
        if argument not in self.buffers:
            match argument:
                case Value():
                    dtype, width = self.context.stored_type(argument), 0 if as_image else None
                    made = self.k.argument(dtype, constant=is_weight(argument), image_width=width)
                    if not (isinstance(argument.op, Input | Copy) and argument.op.strides):
                        made.size = volume(argument.shape)
                case Weight():
                    made = self.k.argument(argument.dtype, constant=True, image_width=argument.image_width)
                case Faults():
                    made = self.k.argument(I32)
                case FaultCode():
                    made = self.k.argument(I32, constant=True)
            self.buffers[argument] = made
        return self.buffers[argument]

    def note_fault(self, fault: Fault, flags: Reg) -> None:
        """A fault is stored only at the end of the kernel, since no later load could overtake the store."""
        k = self.k
        if fault not in self._faults:
            self._faults[fault] = Variable(k.const(False, flags.dtype), k.root)
        if flags.lanes > 1 and not k.hardware.simt:
            flags = k.emit(Op.BITMASK, [flags], U64) != 0
        self._faults[fault].value |= reduce(or_, map(flags.slice, range(flags.lanes)))

    def store_fault(self) -> None:
        for fault, noted in self._faults.items():
            with self.k.when_any(noted.value):
                (word := self.buffer(Faults())).written = True
                with self.k.when_any(memory.load(self.k, word, 0) == 0):  # Later faults may follow from the first.
                    memory.store(self.k, word, 0, memory.load(self.k, self.buffer(FaultCode()), 0) + int(fault))
