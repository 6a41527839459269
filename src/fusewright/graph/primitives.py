"""Every operator is made of these few operations. Index maps are written over `axes_of(result shape)`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from fusewright.dtypes import Array
from fusewright.functions import Fn
from fusewright.index import Index, Mask, Point, Strides


@dataclass(frozen=True)
class Primitive:
    @property
    def indices(self) -> tuple[Index, ...]:
        """List the index expressions that it holds, which may mention symbolic sizes."""
        return ()


@dataclass(frozen=True)
class Input(Primitive):
    name: str
    strides: Strides | None = None
    weight: bool = False  # It is a model's parameter, which a kernel may load before earlier kernels have ended.


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Primitive):
    array: Array

    @cached_property
    def digest(self) -> str:
        data = np.ascontiguousarray(self.array).reshape(-1).view(np.uint8)
        return f"{self.array.dtype.str}{self.array.dtype.name}{self.array.shape}{xxhash.xxh3_128_hexdigest(data.data)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Constant({self.digest})"


@dataclass(frozen=True)
class Iota(Primitive):
    """Each element is an expression of its own position, or of symbolic sizes."""

    expression: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.expression,)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A function of operands that have the result's shape."""

    fn: Fn


@dataclass(frozen=True)
class Copy(Primitive):
    """The operand, held in memory in row-major order, or as the caller's `strides` say."""

    strides: Strides | None = None
    partial: bool = False  # It holds parts of sums, which no `precision` narrows.

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.strides.offset,) if self.strides else ()


@dataclass(frozen=True)
class View(Primitive):
    """result[p] is operand[source at p] where `valid` holds, and `fill` elsewhere.

    A view that shows no element twice may state `inverse`, over the operand's axes: where each element goes. That
    lets the kernel that computes the operand go on with the view's consumers.
    """

    source: Point
    valid: Mask = ()
    fill: float = 0
    inverse: Point | None = None

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.source + self.valid


@dataclass(frozen=True)
class Reshape(View):
    """A view that keeps the row-major order."""


@dataclass(frozen=True)
class Windows(View):
    """Sliding windows: [N, *spatial, C] seen as [N, *positions, *taps, C]."""

    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int


@dataclass(frozen=True)
class Gather(Primitive):
    """A view of the first operand in which each `None` in `source` is read from the next further operand.

    Those have the result's shape. Negative indices count from the end; one out of range is the caller's error.
    """

    source: tuple[Index | None, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(index for index in self.source if index is not None)


@dataclass(frozen=True)
class Reduce(Primitive):
    """ADD, MUL, MAX or MIN over `axes`, which stay in the result with extent 1."""

    fn: Fn
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Scan(Primitive):
    """The running ADD or MUL along the middle axis of [outer, n, inner], each element included."""

    fn: Fn


@dataclass(frozen=True)
class Sort(Primitive):
    """This gives as [rows, count] the places of the least int32 or int64 keys [rows, n], in order. The sort is stable.

    If it is `sparse`, keys of the greatest int32 are left out: -1 follows the others, and then anything.
    """

    sparse: bool = False


@dataclass(frozen=True)
class Compact(Primitive):
    """This moves the values [outer, n, inner] at which a mask [n] holds to the front. Anything follows."""


@dataclass(frozen=True)
class Suppress(Primitive):
    """It goes through boxes in order, and keeps each that overlaps no kept one by more than a given part of their
    union.

    The operands are the order [images, classes, n] from a sparse `Sort`, float32 boxes [images, n, 4] as their two
    least and two greatest coordinates, and the part. The int32 result [images, classes, 5, most] has the kept boxes'
    numbers, filled up with -1, and then the bits of their coordinates.
    """


@dataclass(frozen=True)
class Scatter(Primitive):
    """Updates [outer, m, inner] combined by `fn` into a copy of data [outer, n, inner]; no `fn` means replacing.

    The operands are data, indices and updates. Indices have the updates' shape and name places along the middle axis,
    as in `Gather`. Updates to one place are applied in order.

    One that is `in_place` must be an output, for which the caller passes the data's own memory.
    """

    fn: Fn | None
    in_place: bool = False
    distinct: bool = False  # No two updates go to one place, so their order does not matter.


@dataclass(frozen=True)
class Contract(Primitive):
    """A GEMM: [*batch, *rows, *depth] x [*batch, *depth, *columns] -> [*batch, *rows, *columns].

    The fields count axes. The rows, the columns and the depth are what BLAS calls M, N and K.

    Products are summed in the result's arithmetic type.
    """

    batch: int
    rows: int
    depth: int
    zero_point_subtracted: bool = False  # Both operands were bytes, and so are within 255 of 0.
    may_round_lhs: bool = False  # The model lets the left operand be rounded to 8 bits, in the blocks of the weights.


@dataclass(frozen=True)
class Transform(Primitive):
    """A small fixed matrix applied along each of `axes`; a kernel computes all of one block's results together."""

    matrix: tuple[tuple[float, ...], ...]
    axes: tuple[int, ...]
    opens: bool = False  # It starts a Winograd convolution, so one GEMM and one transform follow.
