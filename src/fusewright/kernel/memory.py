"""Loads and stores. An address that mentions the lane number is a vector access, as wide as its layout allows."""

import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from fusewright.collecting import memoised
from fusewright.dtypes import BOOL, F32, I32, U8
from fusewright.functions import Fn
from fusewright.index import Index, Mask, Point, common_factor, impossible, never_negative, substitute, variables
from fusewright.index.expr import terms_of
from fusewright.index.tensor_map import TensorMap
from fusewright.kernel import scattered
from fusewright.kernel.builder import Builder, lane, lanes_of, uniform
from fusewright.kernel.ir import Reg, join, permute, select
from fusewright.kernel.ops import (
    PIXEL,
    Address,
    AsyncCopy,
    Buffer,
    Load,
    Op,
    Prefetch,
    ReadImage,
    Store,
    TensorCopy,
)
from fusewright.machines.hardware import MOST_CHANNELS

BUFFER_ALIGNMENT = 16  # The runtime aligns buffers to this many bytes wherever generated code relies on it.


@memoised
def _halves(indices: tuple[Index, ...]) -> list[tuple[int, int, tuple[Index, ...]]]:
    """Cut a vector of indices in two, and give the first lane, the width and the indices of each part."""
    width = lanes_of(*indices)
    low = 1 << (width - 1).bit_length() - 1
    parts = (0, low), (low, width - low)
    return [(first, count, substitute(indices, {"@lane": first + lane(count)})) for first, count in parts]


def _by_halves(indices: tuple[Index, ...], build: Callable[[tuple[Index, ...]], Reg]) -> Reg:
    return join([build(part).splat(count) for _, count, part in _halves(indices)])


def load(k: Builder, buffer: Buffer, address: Index, mask: Mask = ()) -> Reg:
    """Load the elements at `address`, and give 0 where `mask` does not hold."""
    if impossible(mask):
        return k.const(0, buffer.dtype)
    mask = uniform(mask)
    width = lanes_of(address, *mask)
    if k.hardware.gathers and (value := _not_in_one_piece(k, buffer, address, mask)) is not None:
        return value
    if lanes_of(address - lane(width)) > 1:
        return _by_halves((address, *mask), lambda part: load(k, buffer, part[0], part[1:]))
    if buffer.image_width is not None:
        return _from_image(k, buffer, address, mask)
    if k.hardware.simt and buffer.shared_offset is not None and lanes_of(*mask) > 1:
        leading = substitute(mask, {"@lane": 0})
        # A vector that is cut short is still read at once, since shared memory comes in whole, aligned ones.
        if (address - lane(width)) % width == 0 and all(never_negative(a - b) for a, b in zip(leading, mask)):
            return select(k.holds(mask), load(k, buffer, address, leading), 0)
    early = buffer.constant and k.scope is k.after_wait
    base, where = locate(k, buffer, address - lane(width))
    args = (base, k.holds(mask)) if mask else (base,)
    dtype = U8 if buffer.dtype == BOOL else buffer.dtype
    if buffer.written:
        value = k.here(Load(where), args, dtype, width)
    else:
        value = k.emit(Load(where), args, dtype, width, outermost=0 if early else k.scope.depth)
    return value != 0 if buffer.dtype == BOOL else value


def _not_in_one_piece(k: Builder, buffer: Buffer, address: Index, mask: Mask) -> Reg | None:
    """Read a vector that a CPU cannot load as it is, unless it is best read in halves."""
    first, *margins = substitute((address, *mask), {"@lane": 0})
    if k.lanes(first, *margins) > 1:  # The places come from data.
        return scattered.gathered(k, buffer, address, mask)
    width = lanes_of(address)
    if width < 4 or buffer.written or buffer.image_width is not None:
        return None
    if lanes_of(address - lane(width)) == 1:
        return _cut_short(k, buffer, address, mask) if buffer.dtype.itemsize < 4 else None
    if (places := scattered.distances(address)) is None:
        has_runs = isinstance(substitute([address], {"@lane": 1})[0] - first, int)
        return None if has_runs or buffer.dtype.itemsize > 1 else scattered.gathered(k, buffer, address, mask)
    if lanes_of(*mask) > 1:
        return _cut_short(k, buffer, address, mask)
    return scattered.picked(k, buffer, first, places, lambda vector: load(k, buffer, vector, mask))


def _cut_short(k: Builder, buffer: Buffer, address: Index, mask: Mask) -> Reg | None:
    """Few processors have masked loads of bytes. If it is known which lanes exist, the others repeat one of those."""
    fixed = tuple(margin for margin in mask if lanes_of(margin) > 1)
    if not fixed or len(variables(*fixed)) > 1:
        return None
    width, others = lanes_of(*fixed), tuple(margin for margin in mask if margin not in fixed)
    present = [i for i in range(width) if not impossible(substitute(fixed, {"@lane": i}))]
    if len(present) < 2 or present[-1] - present[0] >= len(present):
        return None
    (run,) = substitute([address], {"@lane": present[0] + lane(len(present))})
    value = load(k, buffer, run, others).splat(len(present))
    picks = [present.index(i) if i in present else len(present) for i in range(width)]
    return permute(value, k.const(0, value.dtype, len(present)), picks)


def _from_image(k: Builder, image: Buffer, address: Index, mask: Mask) -> Reg:
    """Elements come as float32. Those of one pixel share one read, even if they are asked for one by one."""
    width = lanes_of(address, *mask)
    pixel, channel = (address - lane(width)) // PIXEL, (address - lane(width)) % PIXEL
    if width > 1 and (not isinstance(channel, int) or channel + width > PIXEL or lanes_of(*mask) > 1):
        return _by_halves((address, *mask), lambda part: load(k, image, part[0], part[1:]))
    position = (pixel % image.image_width, pixel // image.image_width) if image.image_width else (pixel,)
    args = k.holds(mask), *(k.index(coordinate).cast(I32) for coordinate in position)
    texel = k.emit(ReadImage(image), args, F32, PIXEL, outermost=k.scope.depth)
    if isinstance(channel, int):
        return texel.slice(channel, width)
    element = texel.slice(0)
    for number in range(1, PIXEL):
        element = select(k.holds(channel >= number), texel.slice(number), element)
    return element


def store(k: Builder, buffer: Buffer, address: Index, value: Reg, mask: Mask = ()) -> None:
    if impossible(mask):
        return
    buffer.written = True
    mask = uniform(mask)
    width = lanes_of(address, *mask)
    if lanes_of(address - lane(width)) > 1:
        for first, count, part in _halves((address, *mask)):
            store(k, buffer, part[0], value.slice(first, count), part[1:])
        return
    for margin in () if k.hardware.simt else mask:
        if isinstance(last := margin + lane(width), int):  # Two narrow stores take a CPU less than a masked one.
            address, *rest = substitute((address, *mask), {"@lane": lane(last + 1)})
            store(k, buffer, address, value.slice(0, last + 1), tuple(rest))
            return
    base, where = locate(k, buffer, address - lane(width))
    value = (value.cast(U8) if value.dtype == BOOL else value).splat(width)
    k.here(Store(where), (base, value, k.holds(mask)) if mask else (base, value))


class Write(NamedTuple):
    """A vector that is ready to be stored."""

    buffer: Buffer
    address: Index
    value: Reg
    mask: Mask = ()


def store_all(k: Builder, writes: Iterable[Write]) -> None:
    """Vectors whose lanes lie far apart, but which lie side by side themselves, are transposed on the way."""
    pending = {(write.buffer, write.address, write.mask): write.value for write in writes}
    while pending:
        buffer, address, mask = next(iter(pending))
        width, count = lanes_of(address), 1
        if lanes_of(address - lane(width)) > 1 and width.bit_count() == 1:
            while count < width and all((buffer, address + i, mask) in pending for i in range(count, 2 * count)):
                count *= 2
        if k.hardware.gathers and (channels := _channels(pending, buffer, address, mask)):
            planes = [pending.pop((buffer, address + i, mask)).splat(width) for i in range(channels)]
            stretch = address - channels * lane(width) + lane(channels * width)
            store(k, buffer, stretch, scattered.interleaved(planes), uniform(mask))
            continue
        values = [pending.pop((buffer, address + i, mask)) for i in range(count)]
        if count == 1:
            store(k, buffer, address, values[0], mask)
            continue
        for number, line in enumerate(_transposed([value.splat(width) for value in values])):
            first, *own = substitute((address, *mask), {"@lane": number})
            store(k, buffer, first + lane(count), line, tuple(own))


def interleave(a: Reg, b: Reg, first: int, span: int) -> Reg:
    """Of each `span` lanes of two vectors, take half from the `first` on, from one vector and the other in turn."""
    return permute(a, b, (i // span * span + first + i % span // 2 + i % 2 * a.lanes for i in range(a.lanes)))


def _channels(pending: Container[tuple[Buffer, Index, Mask]], buffer: Buffer, address: Index, mask: Mask) -> int:
    """Count the vectors that are to be interleaved in a stretch of memory, as the channels of whole pixels are."""
    width = lanes_of(address)
    for count in range(2, MOST_CHANNELS + 1) if width > 1 and lanes_of(*uniform(mask)) == 1 else ():
        if lanes_of(address - count * lane(width)) == 1:
            return count * all((buffer, address + i, mask) in pending for i in range(count))
    return 0


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Give a vector for each lane. Where they can, elements move within 16 bytes, which costs x86 least."""
    width, count, dtype = rows[0].lanes, len(rows), rows[0].dtype
    span = width if rows[0].k.hardware.simt or dtype == BOOL or count * dtype.itemsize < 16 else 16 // dtype.itemsize
    if count > span:
        return [join(parts) for parts in zip(_transposed(rows[: count // 2]), _transposed(rows[count // 2 :]))]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :])
        rows = [interleave(a, b, first, span) for a, b in pairs for first in (0, span // 2)]
    places = (divmod(number % span * count, span) for number in range(width))
    return [rows[row].slice(number // span * span + first, count) for number, (row, first) in enumerate(places)]


def is_copy(value: Reg) -> bool:
    """Tell whether a value is 16 aligned bytes as they were loaded, or else padding."""
    if choice := _padded(value):
        return is_copy(choice[1])
    if not isinstance(value.op, Load) or value.op.address.buffer.written or value.args[-1].lanes > 1:
        return False
    return value.op.address.alignment == value.lanes == BUFFER_ALIGNMENT // value.dtype.itemsize


def _padded(value: Reg) -> tuple[Reg, Reg, Reg] | None:
    """If all lanes alike are either some value or a constant, such as a zero point, give the condition and the two."""
    choice = value.args[0] if value.op is Fn.BITCAST else value
    if choice.op is not Fn.WHERE or choice.args[0].op is not Op.SPLAT or choice.args[2].constant is None:
        return None
    return choice.args[0].args[0], choice.args[1].bitcast(value.dtype), choice.args[2].bitcast(value.dtype)


def store_async(k: Builder, buffer: Buffer, address: Index, value: Reg) -> None:
    """Store to shared memory in the background. What was merely loaded goes there without passing through registers."""
    if not (k.hardware.async_copies and is_copy(value)):
        store(k, buffer, address, value)
    elif choice := _padded(value):
        present, loaded, padding = choice
        with k.when_any(present):
            store_async(k, buffer, address, loaded)
        with k.when_any(~present):
            store(k, buffer, address, padding)
    else:
        assert isinstance(value.op, Load)
        base, where = locate(k, buffer, address - lane(value.lanes))
        k.here(AsyncCopy(where, value.op.address), (base, *value.args))


class Tile(NamedTuple):
    """A box of a tensor. With windows, the coordinates end in those of the tap."""

    source: Buffer
    tensor_map: TensorMap
    coordinates: Point


def copy_tile(k: Builder, target: Buffer, start: Index, tile: Tile, mbarrier: Index, receivers: int = 1) -> None:
    """Have the TMA unit copy a tile to shared memory, and report its bytes to an mbarrier."""
    (base, where), coordinates = locate(k, target, start), join([k.index(x).cast(I32) for x in tile.coordinates])
    k.here(TensorCopy(where, tile.source, tile.tensor_map, receivers), (base, k.index(mbarrier), coordinates))


def prefetch_operands(writes: Iterable[Write]) -> None:
    """Instead of making these writes, ask the cache for the results of other kernels that they are computed from."""
    pending, seen = [write.value for write in writes], set[Reg]()
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            if not isinstance(x.op, Load):
                pending += x.args
            elif not x.op.address.buffer.constant and x.args[0].constant is None:
                x.k.here(Prefetch(x.op.address, near=False), x.args[:1])


def prefetch(k: Builder, buffer: Buffer, address: Index, near: bool = False) -> None:
    if buffer.image_width is None:
        base, where = locate(k, buffer, address)
        k.here(Prefetch(where, near), (base,))


def prefetch_loads(k: Builder, values: Iterable[Reg]) -> None:
    """Before the previous kernel has ended, ask the cache for those of these values that are plain loads."""
    for x in (x.args[0] if x.op is Fn.BITCAST else x for x in values):
        if isinstance(x.op, Load) and x.args[0].scope is k.root and k.scope is k.after_wait:
            with k.before_wait():
                k.here(Prefetch(x.op.address, near=False), x.args[:1])


def locate(k: Builder, buffer: Buffer, address: Index) -> tuple[Reg, Address]:
    """The constant part of an address stays apart, so that neighbouring accesses share one register."""
    offset = terms_of(address := address + buffer.start).get((), 0)
    alignment = math.gcd(common_factor(address), BUFFER_ALIGNMENT // buffer.dtype.itemsize)
    return k.index(address - offset), Address(buffer, offset, alignment)
