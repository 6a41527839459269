"""Columns that are treated alike are treated together.

A pipeline for tables picks each column, scales it, and joins them all again. As it stands that is code for every
column, and none of it in vectors. But concat(f(a, b), f(c, d)) is f(concat(a, c), concat(b, d)), where the
scalars make one constant and the picked columns one view.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from fusewright.dtypes import I32, DType
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, broadcast_to, constant, originating, scalar
from fusewright.graph import primitives as p
from fusewright.graph import views as v
from fusewright.index import Index, axes_of
from fusewright.operators.indexing import take

LEAST_COLUMNS = 16
DEEPEST = 32  # A column is followed back through at most this many operators.

_SCALAR, _OTHER = 0, 1  # These kinds of column exist from the start.


def merge_columns(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, p.Concat) or value.stage is not Stage.RUN or value.origin.demands:
        return None
    return _Columns(value.op.axis).joined(value.operands) if len(value.operands) >= LEAST_COLUMNS else None


class _Columns:
    def __init__(self, axis: int) -> None:
        self._axis, self._kinds = axis, dict[Hashable, int]()
        self._kind, self._stacked = cache(self._find_kind), cache(self._stack)

    def joined(self, parts: Sequence[Value]) -> Value | None:
        """Each kind's columns come side by side, and a gather puts them back in order if they were mixed."""
        places: dict[int, list[int]] = defaultdict(list)
        for place, part in enumerate(parts):
            places[self._kind(part, 0) if part.shape[self._axis] == 1 else _OTHER].append(place)
        widths = [part.shape[self._axis] for part in parts]
        if 4 * (len(places) + len(places.get(_OTHER, ()))) > len(parts) or not all(isinstance(n, int) for n in widths):
            return None
        groups = [(kind, tuple(parts[n] for n in own)) for kind, own in places.items()]
        whole = v.concat(
            [v.concat(own, self._axis) if kind == _OTHER else self._stacked(own, 0) for kind, own in groups], self._axis
        )
        starts = np.cumsum([0, *widths])
        order = np.concatenate([np.arange(starts[n], starts[n + 1]) for own in places.values() for n in own])
        return whole if (np.diff(order) == 1).all() else take(v.copy(whole), constant(order.argsort(), I32), self._axis)

    def _find_kind(self, column: Value, depth: int) -> int:
        """Return a number that is equal for columns that differ only in their scalars and in where they were picked."""
        if scalar(column) is not None:
            return _SCALAR
        if isinstance(column.op, p.Elementwise) and depth < DEEPEST and not column.origin.demands:
            kinds = [self._kind(x, depth + 1) for x in column.operands]
            if kinds.count(_OTHER) > 1:  # Each would become a Concat as wide as the one that is to go.
                return _OTHER
            form: Hashable = column.op, column.dtype, *kinds, *(x.dtype for x in column.operands)
        elif (picked := v.composed(column))[0] is not column:
            form = picked[0], *(None if isinstance(i, int) else i for i in picked[1])
        else:
            return _OTHER
        return self._kinds.setdefault(form, _OTHER + 1 + len(self._kinds))

    def _stack(self, columns: tuple[Value, ...], depth: int) -> Value:
        first, kind = columns[0], self._kind(columns[0], depth)
        shape = v.replaced(first.shape, self._axis, len(columns))

        def spread(numbers: Sequence[object], dtype: DType) -> Value:
            return v.reshape(constant(numbers, dtype), v.replaced((1,) * first.rank, self._axis, len(numbers)))

        def coordinate(places: Sequence[Index], position: Index) -> Index | Value:
            steps = {after - before for before, after in pairwise(places)}
            return places[0] + position * sum(steps) if len(steps) < 2 else spread(places, I32)

        with originating(first.origin):
            if kind == _OTHER:
                return v.concat(columns, self._axis)
            if kind == _SCALAR:
                return broadcast_to(spread(list(map(scalar, columns)), first.dtype), shape)
            if isinstance(first.op, p.Elementwise):
                operands = [self._stacked(own, depth + 1) for own in zip(*(x.operands for x in columns))]
                return Value(first.op, operands, shape, first.dtype)
            table, points = v.composed(first)[0], [v.composed(x)[1] for x in columns]
            source = [coordinate(places, axes_of(shape)[self._axis]) for places in zip(*points)]
            if len(plain := [x for x in source if not isinstance(x, Value)]) == len(source):
                return v.view(table, shape, lambda _: plain)
            return v.gather(table, shape, lambda _: source)
