"""Running sums and products."""

from fusewright.dtypes import arithmetic, is_float
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, cast
from fusewright.graph.primitives import Scan
from fusewright.graph.views import in_pieces, normalize_axis, pad, reshape, section
from fusewright.index import ceil_div, size_hint, volume
from fusewright.operators.indexing import flip

BLOCK = 256  # One thread scans this many elements of a long row.
MANY_ROWS = 1024  # This many keep a device busy without being cut into blocks.


def around_axis(x: Value, axis: int) -> Value:
    """Return x as [everything before the axis, the axis, everything after it]."""
    return reshape(x, (volume(x.shape[:axis]), x.shape[axis], volume(x.shape[axis + 1 :])))


def cumulative(fn: Fn, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    """Take a running ADD or MUL along an axis. With `exclusive`, a result leaves out the element at its own place."""
    axis = normalize_axis(axis, x.rank)
    if reverse:
        return flip(cumulative(fn, flip(x, axis), axis, exclusive=exclusive), axis)
    rows = _scan(fn, cast(around_axis(x, axis), arithmetic(x.dtype)))
    return cast(reshape(_delayed(fn, rows) if exclusive else rows, x.shape), x.dtype)


def _delayed(fn: Fn, rows: Value) -> Value:
    return pad(rows, [(0, 0), (1, -1), (0, 0)], identity(fn, rows.dtype))


def _scan(fn: Fn, rows: Value) -> Value:
    """A long row is scanned in blocks, side by side; each block then takes in the total of those before it.

    A product of floats is not, since a block on its own can overflow or underflow where the whole row does not."""
    outer, length, inner = rows.shape
    if (
        (fn is Fn.MUL and is_float(rows.dtype))
        or size_hint(length) <= 4 * BLOCK
        or size_hint(outer * inner) >= MANY_ROWS
    ):
        return Value(Scan(fn), (rows,), rows.shape, rows.dtype)
    count = ceil_div(length, BLOCK)
    padded = in_pieces(rows, 1, count, BLOCK, identity(fn, rows.dtype))
    blocks = reshape(_scan(fn, reshape(padded, (outer * count, BLOCK, inner))), padded.shape)
    before = _delayed(fn, _scan(fn, reshape(section(blocks, 2, BLOCK - 1, 1), (outer, count, inner))))
    whole = apply(fn, blocks, reshape(before, (outer, count, 1, inner)))
    return section(reshape(whole, (outer, count * BLOCK, inner)), 1, 0, length)
