"""Caches that grow. A model states the longer cache as a new value, and a stream writes only its new rows."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from fusewright.graph import Operand, Value, broadcast_to
from fusewright.graph.primitives import Concat, Scatter
from fusewright.graph.views import concat, view
from fusewright.index import Shape, flatten
from fusewright.operators.indexing import positions
from fusewright.operators.scans import around_axis


class Extension(NamedTuple):
    """A cache is `past` with `rows` written from `first` on, which may differ between the sequences of a batch."""

    past: Value
    axis: int
    rows: Value
    first: Operand


_declared: WeakKeyDictionary[Value, Extension] = WeakKeyDictionary()


def declared_as(cache: Value, extension: Extension) -> Value:
    """Declare the extension for an operator whose cache is no plain `Concat`. It must give no weight to what follows
    the new rows."""
    _declared[cache] = extension
    return cache


def extension_in(cache: Value) -> Extension | None:
    if isinstance(cache.op, Concat):
        (past, *rest), axis = cache.operands, cache.op.axis
        return Extension(past, axis, concat(rest, axis), past.shape[axis])
    return _declared.get(cache)


def extended_in_place(buffer: Value, extension: Extension, shape: Shape) -> tuple[Value, Value]:
    """Return the output that takes over the memory of the buffer, and the part of it that is then filled."""
    _, axis, rows, first = extension
    places = broadcast_to(positions(rows, axis) + first, rows.shape)
    operands = [around_axis(x, axis) for x in (buffer, places, rows)]
    written = Value(Scatter(None, in_place=True, distinct=True), operands, operands[0].shape, buffer.dtype)
    before, after = shape[:axis], shape[axis + 1 :]
    return written, view(written, shape, lambda p: (flatten(p[:axis], before), p[axis], flatten(p[axis + 1 :], after)))
