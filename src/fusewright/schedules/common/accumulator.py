"""One thread's running result of a reduction."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import TypeVar

from fusewright.dtypes import F32, U32, arithmetic, is_float
from fusewright.functions import Fn, identity
from fusewright.graph import Value
from fusewright.graph import primitives as p
from fusewright.index import Mask
from fusewright.kernel import math
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Reg, Variable, fma, select

T = TypeVar("T")

# The rounding errors of equal terms add up, so a longer float32 sum could lose its fifth digit. It is taken in blocks.
PLAIN_SUM_TERMS = 1024
BLOCK_TERMS = 128


class Accumulator:
    """`partial` is the result so far. In a long sum, `carry` moves it into `total` at the end of each block."""

    def __init__(self, k: Builder, anchor: Value, lanes: int, terms: float = 0) -> None:
        assert isinstance(anchor.op, p.Reduce)
        self.k, self.fn, self.lanes, dtype = k, anchor.op.fn, lanes, arithmetic(anchor.dtype)
        self.identity = identity(self.fn, dtype)
        self.partial = Variable(k.const(self.identity, dtype, lanes))
        is_long = terms > PLAIN_SUM_TERMS and self.fn is Fn.ADD and dtype == F32
        self.total = Variable(self.partial.initial) if is_long else None

    @property
    def result(self) -> Reg:
        return self.total.value + self.partial.value if self.total else self.partial.value

    def carry(self) -> None:
        """What rounding leaves out of the total begins the next block, as in Kahan's sum."""
        if self.total:
            before, block = self.total.value, self.partial.value
            self.total.value = after = before + block
            lost = before - after + block
            self.partial.value = select(abs(lost) < inf, lost, 0)

    def add(self, x: Reg, present: Mask = (), stored: bool = False) -> None:
        """A wider x is folded first. A product joins the sum in one instruction, unless it is `stored` as well."""
        partial = self.partial
        x = select(self.k.holds(present), x, self.identity) if present else x
        if self.fn is Fn.ADD and x.op is Fn.MUL and is_float(x.dtype) and not (stored or x.lanes > self.lanes):
            partial.value = fma(x.args[0], x.args[1], partial.value)
            return
        parts = [x.slice(first, self.lanes) for first in range(0, x.lanes, self.lanes)]
        while len(parts) > 1 and (self.fn not in (Fn.MAX, Fn.MIN) or self.k.hardware.simt):
            parts.append(math.call(self.fn, parts.pop(0), parts.pop(0)))
        partial.value = math.call(self.fn, partial.value, *parts)


def in_blocks(k: Builder, accumulators: Iterable[Accumulator], steps: Iterator[T]) -> Iterator[T]:
    """Go through a loop that adds to the accumulators, and carry the long sums among them as each block ends."""
    if not (long := [x for x in accumulators if x.total]):
        yield from steps
        return
    count = Variable(k.const(0, U32))
    for step in steps:
        yield step
        count.value = (count.value + 1) & (BLOCK_TERMS - 1)
        with k.when_any(count.value < 1):
            for accumulator in long:
                accumulator.carry()
