"""Where the values that one kernel touches are kept."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import I32, Array, DType, narrow
from fusewright.fusion.goal import Goal
from fusewright.fusion.layout import Layouts
from fusewright.graph import Stage, Value, digest
from fusewright.graph.evaluate import evaluate
from fusewright.index import Index, Point, Shape, fixed, flatten, volume
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Buffer


@dataclass(frozen=True, kw_only=True)
class Context(Goal):
    """What all kernels of one model agree on."""

    layouts: Layouts
    outputs: frozenset[Value]

    def stored_type(self, value: Value) -> DType:
        given = not value.operands or value.stage is Stage.CONSTANT or value in self.outputs
        return value.dtype if given else self.operand_type(value)


@dataclass(frozen=True)
class Packing:
    """A right-hand side as [batch, columns / width, depth / run, width, run], padded with zeros."""

    batch: Shape
    depth: int
    columns: int
    width: int
    run: int = 1

    @property
    def shape(self) -> Shape:
        return volume(self.batch), -(-self.columns // self.width), -(-self.depth // self.run), self.width, self.run

    def address(self, batch: Point, depth: Index, column: Index) -> Index:
        point = flatten(batch, self.batch), column // self.width, depth // self.run, column % self.width
        return flatten((*point, depth % self.run), self.shape)

    def arrange(self, array: Array) -> Array:
        batch, panels, runs, width, run = map(fixed, self.shape)
        matrices = array.reshape(batch, self.depth, self.columns)
        if matrices.shape[1:] != (runs * run, panels * width):
            matrices = np.pad(matrices, ((0, 0), (0, runs * run - self.depth), (0, panels * width - self.columns)))
        return matrices.reshape(batch, runs, run, panels, width).transpose(0, 3, 1, 4, 2)


@dataclass(frozen=True)
class Weight:
    """A constant, in the type and order that a kernel reads it in."""

    value: Value
    dtype: DType
    packing: Packing | None = None

    @property
    def key(self) -> str:
        return digest(self.value, repr((self.dtype, self.packing)))

    def array(self) -> Array:
        array = narrow(evaluate([self.value])[0], self.dtype)
        return np.ascontiguousarray(self.packing.arrange(array) if self.packing else array)


@dataclass(frozen=True)
class Faults:
    """A word that is set to 1 when one of this kernel's indices is out of range."""


Argument = Value | Weight | Faults


@dataclass(frozen=True)
class Location:
    buffer: Buffer
    address: Callable[[Point], Index]


class Tensors:
    """Makes a kernel argument of each tensor when it is first touched."""

    def __init__(self, k: Builder, context: Context) -> None:
        self.k, self.context = k, context
        self.buffers: dict[Argument, Buffer] = {}
        self.in_fast_memory: dict[Value, Location] = {}
        self.not_needed_outside: set[Value] = set()

    def buffer(self, argument: Argument) -> Buffer:
        if argument not in self.buffers:
            match argument:
                case Value():
                    self.buffers[argument] = self.k.argument(self.context.stored_type(argument))
                case Weight():
                    self.buffers[argument] = self.k.argument(argument.dtype, constant=True)
                case Faults():
                    self.buffers[argument] = self.k.argument(I32)
        return self.buffers[argument]

    def source(self, value: Value) -> Location:
        return self.in_fast_memory.get(value) or self._in_memory(value)

    def destinations(self, value: Value) -> list[Location]:
        near = [self.in_fast_memory[value]] if value in self.in_fast_memory else []
        return near if value in self.not_needed_outside else [*near, self._in_memory(value)]

    def _in_memory(self, value: Value) -> Location:
        folded = value.stage is Stage.CONSTANT and value not in self.context.outputs
        buffer = self.buffer(Weight(value, value.dtype) if folded else value)
        return Location(buffer, lambda point: self.context.layouts.address(value, point))
