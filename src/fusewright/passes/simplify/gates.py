"""A GEMM whose two halves gate each other becomes two. The gate is then their epilogues, and no kernel of its own."""

from collections.abc import Sequence

from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, is_fn, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.views import composed, view
from fusewright.graph.walk import replace_each
from fusewright.index import at, axes_of, size_hint, volume_hint

LEAST_ELEMENTS = 1 << 22  # A smaller GEMM needs all its tiles at once to fill a GPU.


def split_gates(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    users = users_of(topological(outputs))

    def readers(value: Value) -> list[Value]:
        """List the outermost views of a value, or the value itself where something computes with it."""
        found = [x for user in users[value] for x in (readers(user) if isinstance(user.op, p.View) else [value])]
        return [value] if value in outputs else found

    def is_gated(whole: Value) -> bool:
        halves = set(readers(whole))
        computed = all(isinstance(user.op, p.Elementwise) for x in halves for user in users[x])
        return computed and len(halves) == 2 and all(_half_of(x) and x not in outputs for x in halves)

    def rule(old: Value, value: Value) -> Value | None:
        if not (half := _half_of(old)) or not _is_layer(half[0]) or not is_gated(half[0]):
            return None
        return _columns(composed(value)[0], half[1], size_hint(value.shape[-1]))

    return replace_each(outputs, rule)


def _half_of(value: Value) -> tuple[Value, int] | None:
    """Give the value whose first or second half of the columns this is, and where that half starts."""
    if not (isinstance(value.op, p.View) and value.rank and isinstance(count := value.shape[-1], int)):
        return None
    (whole, point), axes = composed(value), axes_of(value.shape)
    if whole.shape != (*value.shape[:-1], 2 * count):
        return None
    return next(((whole, first) for first in (0, count) if point == (*axes[:-1], axes[-1] + first)), None)


def _is_layer(value: Value) -> bool:
    """Whether it is a large product with weights, and perhaps a bias."""
    if is_fn(value, Fn.CAST) or is_fn(value, Fn.ADD):
        return _is_layer(value.operands[0])
    matrix = isinstance(value.op, p.Contract) and value.operands[1].rank == 2 and value.op.batch == 0
    large = volume_hint(value.shape) >= LEAST_ELEMENTS
    return matrix and large and value.stage is Stage.RUN and not value.origin.demands


def _columns(layer: Value, first: int, count: int) -> Value:
    head, tail = layer.operands[0], [_section(x, first, count) for x in layer.operands[1:]]
    head = head if isinstance(layer.op, p.Contract) else _columns(head, first, count)
    return Value(layer.op, (head, *tail), (*layer.shape[:-1], count), layer.dtype)


def _section(x: Value, first: int, count: int) -> Value:
    """It is one view of what lies beneath, since a part of a bias that was broadcast would be stored at full size."""
    source, point = composed(x)
    return view(source, (*x.shape[:-1], count), lambda i: at(point, (*i[:-1], i[-1] + first)))
