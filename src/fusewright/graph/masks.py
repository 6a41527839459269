"""Masks that are made of positions, such as attention's causal one, read back as conditions on the coordinates."""

from collections.abc import Container
from functools import reduce
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusewright.dtypes import BOOL, F32, I32, I64, is_float, is_integer
from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.evaluate import evaluate
from fusewright.graph.known import scalar
from fusewright.graph.value import Stage, Value, is_fn
from fusewright.graph.views import varying_axes
from fusewright.index import Index, Mask, Point, at, axes_in, axes_of, bounds, minimum, unproven

MOST_STEPS = 16  # Masks are made in a few operators, and looking further back could take exponential time.


class Band(NamedTuple):
    """Scores are minus infinity wherever the key is further `behind` or `ahead` of the query than this."""

    behind: Index | None = None
    ahead: Index | None = None
    scale: float | None = None  # Within the band, they are just the products of queries and keys times this.
    bias: Value | None = None  # This is then added, and is the same for all queries, as a mask of padding is.


class _Unmasked(NamedTuple):
    """Conditions that hold wherever a float is not minus infinity, or a boolean is true."""

    margins: Mask = ()
    factor: float | None = None  # Where they hold, a float is the products times this; 1 says a boolean is true.


_tables = WeakKeyDictionary[Value, dict[bool, _Unmasked]]()  # All layers of a model ask about the same mask.


def band_in(scores: Value, products: Value) -> Band:
    """Both are [..., queries, keys]."""
    *_, query, key = point = (0, *axes_of(scores.shape))
    margins, factor = _unmasked(scores, point[1:], products, MOST_STEPS)
    margins = unproven(margins)
    sides = [[x for margin in margins if not axes_in(x := margin + sign * (key - query))] for sign in (-1, 1)]
    exact = factor and sum(map(len, sides)) == len(margins)
    if not margins and not factor and is_fn(scores, Fn.ADD) and scores.rank - 2 not in varying_axes(scores.operands[1]):
        unbiased = _unmasked(scores.operands[0], point[1:], products, MOST_STEPS).factor
        return Band(scale=unbiased, bias=scores.operands[1]) if unbiased and unbiased < 1e3 else Band()
    behind, ahead = (reduce(minimum, side) if side else None for side in sides)
    return Band(behind, ahead, factor if exact else None)


def hiding(scores: Value, computed: Container[Value]) -> list[Value]:
    """List masks beneath the `computed` values. Scores are minus infinity wherever one of those is, or is false."""
    if scores not in computed:
        return [scores] if scalar(scores) is None else []
    match scores.op:
        case p.Elementwise(Fn.WHERE) if scalar(scores.operands[2]) == -inf:
            return [scores.operands[0]]
        case p.Elementwise(Fn.ADD):
            return [mask for x in scores.operands for mask in hiding(x, computed)]
    return []


def _unmasked(value: Value, point: Point, products: Value, steps: int) -> _Unmasked:
    if value is products:
        return _Unmasked((), 1 if point == axes_of(value.shape) else None)
    if (number := scalar(value)) is not None:
        return _Unmasked((), float(number) if number == (value.dtype == BOOL) else None)
    operands = value.operands

    def of(x: Value, where: Point = point) -> _Unmasked:
        return _unmasked(x, where, products, steps - 1)

    found = _Unmasked()
    match value.op if steps else None:
        case p.View(source, valid=()):
            return of(operands[0], at(source, point))
        case p.Elementwise(Fn.CAST) if is_float(value.dtype) and is_float(operands[0].dtype):
            margins, factor = of(operands[0])
            return _Unmasked(margins, factor if value.dtype == F32 or factor == 0 else None)
        case p.Elementwise(Fn.MUL | Fn.DIV as fn) if is_float(value.dtype) and 1e-9 < (scalar(operands[1]) or 0) < 1e9:
            (margins, factor), number = of(operands[0]), float(scalar(operands[1]))
            return _Unmasked(margins, factor and factor * (number if fn is Fn.MUL else 1 / number))
        case p.Elementwise(Fn.WHERE) if -inf in map(scalar, operands[1:]):
            inverted = scalar(operands[1]) == -inf
            test, kept = _table(operands[0], point, True) if inverted else of(operands[0]), of(operands[1 + inverted])
            return _Unmasked(test.margins + kept.margins, kept.factor if test.factor else None)
        case p.Elementwise(Fn.ADD | Fn.AND as fn) if not is_integer(value.dtype):
            (first, a), (second, b) = map(of, operands)
            found = _Unmasked(first + second, None if a is None or b is None else a + b if fn is Fn.ADD else 1)
        case p.Elementwise(Fn.LE | Fn.LT as fn):
            low, high = (_position(x, point, steps - 1) for x in operands)
            found = found if low is None or high is None else _Unmasked((high - low - (fn is Fn.LT),), 1)
    return table if found.factor is None and (table := _table(value, point)).factor is not None else found


def _table(mask: Value, point: Point, inverted: bool = False) -> _Unmasked:
    """Find the band in a constant by looking at its elements, however they were computed."""
    if mask.stage is not Stage.CONSTANT or mask.rank < 2 or min(bounds(n)[0] for n in mask.shape[-2:]) < 2:
        return _Unmasked()
    if isinstance(mask.op, p.View) and not mask.op.valid:
        return _table(mask.operands[0], at(mask.op.source, point), inverted)
    if inverted not in (found := _tables.setdefault(mask, {})):
        (array,), (query, key) = evaluate([mask]), axes_of(mask.shape[-2:])
        shown = array != inverted if mask.dtype == BOOL else array != -inf
        rows, columns = map(np.arange, array.shape[-2:])
        somewhere = shown.reshape(-1, len(rows), len(columns)).any(0)
        behind, ahead = (rows - somewhere.argmax(1)).max(), (columns[-1] - somewhere[:, ::-1].argmax(1) - rows).max()
        band = (columns >= rows[:, None] - behind) & (columns <= rows[:, None] + ahead)
        exact = (shown == band).all() and (mask.dtype == BOOL or ((array == 0) == band).all())
        margins = key - query + int(behind), query - key + int(ahead)
        found[inverted] = _Unmasked(margins, float(mask.dtype == BOOL) if exact else None)
    return found[inverted]._replace(margins=at(found[inverted].margins, point[-2:]))


def _position(value: Value, point: Point, steps: int) -> Index | None:
    """Give an integer as an expression of the coordinates, if it is one that cannot have wrapped around."""
    if value.dtype not in (I32, I64) or not steps:
        return None
    found = None if (number := scalar(value)) is None else int(number)
    match value.op:
        case p.Iota(expression):
            return _within(value, at([expression], point)[0])
        case p.View(source, valid=()) if found is None:
            return _position(value.operands[0], at(source, point), steps - 1)
        case p.Elementwise(Fn.CAST) if (wide := _position(value.operands[0], point, steps - 1)) is not None:
            return _within(value, wide)
        case p.Elementwise(Fn.ADD | Fn.SUB as fn) if found is None:
            a, b = (_position(x, point, steps - 1) for x in value.operands)
            return None if a is None or b is None else _within(value, a + b if fn is Fn.ADD else a - b)
    return found


def _within(value: Value, x: Index) -> Index | None:
    return x if max(map(abs, bounds(x))) < 2 ** (8 * value.dtype.itemsize - 1) else None
