"""Masks that are made of positions, such as attention's causal one, read back as conditions on the coordinates."""

from collections.abc import Container
from math import inf

from fusewright.dtypes import I32, I64, is_float, is_integer
from fusewright.functions import Fn
from fusewright.graph import primitives as p
from fusewright.graph.known import scalar
from fusewright.graph.value import Value
from fusewright.index import Index, Mask, Point, at, axes_in, axes_of, bounds

MOST_STEPS = 12  # Masks are made in a few operators, and looking further back could take exponential time.


def causal_offset(scores: Value) -> Index | None:
    """Find an n such that scores of [..., queries, keys] are minus infinity wherever key > query + n."""
    *_, query, key = point = (0, *axes_of(scores.shape))
    offsets = (margin + key - query for margin in _unmasked(scores, point[1:], MOST_STEPS))
    return next((offset for offset in offsets if not axes_in(offset)), None)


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


def _unmasked(value: Value, point: Point, steps: int) -> Mask:
    """Give conditions that hold wherever a float is not minus infinity, or a boolean is true."""
    operands = value.operands
    match value.op if steps else None:
        case p.View(source, valid=()):
            return _unmasked(operands[0], at(source, point), steps - 1)
        case p.Elementwise(Fn.CAST) if is_float(value.dtype) and is_float(operands[0].dtype):
            return _unmasked(operands[0], point, steps - 1)
        case p.Elementwise(Fn.WHERE) if scalar(operands[2]) == -inf:
            return tuple(margin for x in operands[:2] for margin in _unmasked(x, point, steps - 1))
        case p.Elementwise(Fn.ADD | Fn.AND) if not is_integer(value.dtype):
            return tuple(margin for x in operands for margin in _unmasked(x, point, steps - 1))
        case p.Elementwise(Fn.LE | Fn.LT as fn):
            low, high = (_position(x, point, steps - 1) for x in operands)
            return () if low is None or high is None else (high - low - (fn is Fn.LT),)
    return ()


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
