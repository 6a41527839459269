"""A mask says where an element exists. It is a tuple of margins, which are indices that must all be at least 0.

For a vector of 4 lanes from `column` in one `row` of a 5 x 10 matrix:

    predicate(row < 5, column + lane(4) < 10)   is   (4 - row, 9 - column - lane)

The first margin is the same in all lanes, and costs a branch. The second differs, and makes a masked load. A margin
that ranges can prove is dropped, so the empty mask holds everywhere, and most tiles pay nothing.
"""

from functools import reduce

from fusewright.dtypes import I8, U8, U32
from fusewright.functions import Fn
from fusewright.index import Mask, maximum, substitute
from fusewright.kernel import math
from fusewright.kernel.builder import Builder, lanes_of, uniform
from fusewright.kernel.ir import Reg, select
from fusewright.kernel.ops import Load, Op


def per_lane(mask: Mask) -> Mask:
    """Return the margins that differ between lanes, and so cut a vector short."""
    return tuple(margin for margin in mask if lanes_of(margin) > 1)


def in_any_lane(mask: Mask) -> Mask:
    """Give a mask without lanes that holds if some lane's does, where each margin's greatest is plain to see."""
    lanes = [substitute(uniform(mask), {"@lane": number}) for number in range(lanes_of(*mask))]
    margins = list(zip(*lanes))
    comparable = all(isinstance(other - first, int) for first, *others in margins for other in others)
    return tuple(reduce(maximum, own) for own in margins) if comparable else mask


def filled(k: Builder, x: Reg, mask: Mask, fill: float) -> Reg:
    """Give x where the mask holds, and `fill` elsewhere."""
    if not uniform(mask):
        return x
    raw, present = math.unwidened(x), k.holds(mask)
    if fill == 0 and raw.kind is Load and _comparisons(present) <= _comparisons(raw.args[-1]):
        return x  # A masked load gives zeros by itself.
    if x.dtype in (I8, U8) and x.lanes % 4 == 0 and present.lanes == 1:  # Bytes are chosen a word at a time.
        return select(present, x.bitcast(U32), int(fill) % 256 * 0x01010101).bitcast(x.dtype)
    return select(present, x, fill)


def _comparisons(flags: Reg) -> set[Reg]:
    """Return those that must all be true for the flags to be."""
    return set().union(*map(_comparisons, flags.args)) if flags.op in (Fn.AND, Op.SPLAT) else {flags}
