"""Loads and stores. An address that mentions the lane number is a vector access, as wide as its layout allows."""

import math
from collections.abc import Callable, Sequence

from fusewright.dtypes import BOOL, U8
from fusewright.functions import Fn
from fusewright.index import Index, Mask, common_factor, impossible, substitute
from fusewright.index.expr import terms_of
from fusewright.kernel.builder import Builder, lane, lanes_of, uniform
from fusewright.kernel.ir import Address, Buffer, Op, Reg

BUFFER_ALIGNMENT = 16  # bytes; the runtime guarantees it wherever a target relies on it


def halves(indices: Sequence[Index]) -> list[tuple[int, int, tuple[Index, ...]]]:
    """A vector of indices cut in two: the first lane, the width and the indices of each part."""
    width = lanes_of(*indices)
    low = 1 << (width - 1).bit_length() - 1
    parts = (0, low), (low, width - low)
    return [(first, count, substitute(indices, {"@lane": first + lane(count)})) for first, count in parts]


def by_halves(k: Builder, indices: Sequence[Index], build: Callable[[tuple[Index, ...]], Reg]) -> Reg:
    return k.join([k.splat(build(part), count) for _, count, part in halves(indices)])


def load(k: Builder, buffer: Buffer, address: Index, mask: Mask = ()) -> Reg:
    """The elements at `address`, and 0 where `mask` does not hold."""
    if impossible(mask):
        return k.const(0, buffer.dtype)
    mask = uniform(mask)
    width = lanes_of(address, *mask)
    if lanes_of(address - lane(width)) > 1:
        return by_halves(k, (address, *mask), lambda part: load(k, buffer, part[0], part[1:]))
    early = buffer.constant and k.scope is k.after_wait
    base, where = _locate(k, buffer, address - lane(width), early)
    args = (base, k.holds(mask)) if mask else (base,)
    dtype = U8 if buffer.dtype == BOOL else buffer.dtype
    if buffer.written:
        value = k.here(Op.LOAD, args, dtype, width, where)
    else:
        value = k.emit(Op.LOAD, args, dtype, width, where, floor=0 if early else k.scope.depth)
    return k.apply(Fn.NE, value, 0) if buffer.dtype == BOOL else value


def store(k: Builder, buffer: Buffer, address: Index, value: Reg, mask: Mask = ()) -> None:
    if impossible(mask):
        return
    buffer.written = True
    mask = uniform(mask)
    width = lanes_of(address, *mask)
    if lanes_of(address - lane(width)) > 1:
        for first, count, part in halves((address, *mask)):
            store(k, buffer, part[0], k.slice(value, first, count), part[1:])
        return
    base, where = _locate(k, buffer, address - lane(width))
    value = k.splat(k.cast(value, U8) if value.dtype == BOOL else value, width)
    k.here(Op.STORE, (base, value, k.holds(mask)) if mask else (base, value), detail=where)


def prefetch(k: Builder, buffer: Buffer, address: Index) -> None:
    base, where = _locate(k, buffer, address)
    k.here(Op.PREFETCH, (base,), detail=where)


def _locate(k: Builder, buffer: Buffer, address: Index, early: bool = False) -> tuple[Reg, Address]:
    """The constant part of an address stays apart, so that neighbouring accesses share one register."""
    offset = terms_of(address).get((), 0)
    alignment = math.gcd(common_factor(address), BUFFER_ALIGNMENT // buffer.dtype.itemsize)
    return k.index(address - offset), Address(buffer, offset, alignment, early)
