"""A batch whose intermediates overflow a CPU's caches goes through the layers a few samples at a time.

The layers in question are written out once for each slice. They still compile to one set of kernels, and the
workspace has to hold only one slice.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusewright.fusion.layout import Layouts
from fusewright.fusion.region import LIGHT
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, originating, topological
from fusewright.graph import primitives as p
from fusewright.graph.views import concat, copy_in_order, replaced, section
from fusewright.graph.walk import replace_each
from fusewright.graph.winograd import CheckedTransform
from fusewright.index import Index, Point, at, axes_of, counter, inside, specialise, variables, volume_hint

# This is for one tensor and each core. It was the best of 1 to 5 MiB on an EPYC with 32 MiB of shared cache.
CACHED_BYTES = 5 << 20
MOST_SLICES = 16
WEIGHT_COST = 0.25  # A byte of weights counts less than one of an intermediate, as it is prefetched.

Cut = tuple[int, p.Primitive]  # A cut is the axis that a value is sliced along, and what computes a slice.


def slice_batches(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    values = topological(outputs)
    first = next((x for x in values if isinstance(x.op, p.Input) and x.rank >= 3), None)
    if first is None or any(x.origin.demands or variables(*x.shape) for x in values):
        return outputs
    batch, room = specialise(first.shape[0]), CACHED_BYTES * target.hardware.cores
    room *= 2 if target.precision else 1  # The tensors then take half the bytes that their type says.
    largest = max((_bytes(x) for x in values if _is_heavy(x)), default=0)
    most = min(MOST_SLICES, batch // target.hardware.cores)  # With samples of their own, cores exchange nothing.
    counts = [count for count in range(2, most + 1) if batch % count == 0]
    if largest <= room or not counts:
        return outputs
    count = next((count for count in counts if largest <= count * room), counts[-1])
    cuts = _overflowing(_cuts(values, batch, count), room)
    read_later = {x for user in values if user not in cuts for x in user.operands}.union(outputs)
    joined = [x for x in cuts if x in read_later and x.operands]  # An input is there as a whole already.
    if not _pays(cuts, joined, count, room):
        return outputs
    slices, layouts = [_slices(cuts, number, count) for number in range(count)], Layouts(values)

    def join(old: Value, _: Value) -> Value | None:
        if old not in joined:
            return None
        return copy_in_order(concat([own[old] for own in slices], cuts[old][0]), layouts.order(old))

    return replace_each(outputs, join)


def _pays(cuts: dict[Value, Cut], joined: list[Value], count: int, room: int) -> bool:
    """Tell whether more bytes stay in the cache than joining the results and fetching each slice's weights take."""
    kept = sum(_bytes(x) for x in cuts if _is_heavy(x) and _bytes(x) > room and not _has_batch(x))
    weights = sum(_bytes(x.operands[1]) for x in cuts if isinstance(x.op, p.Contract) and x.operands[1] not in cuts)
    return kept > 2 * sum(map(_bytes, joined)) + count * weights * WEIGHT_COST


def _bytes(value: Value) -> int:
    return volume_hint(value.shape) * value.dtype.itemsize


def _is_heavy(value: Value) -> bool:
    return value.stage is Stage.RUN and not isinstance(value.op, (*LIGHT, p.Input))


def _has_batch(value: Value) -> bool:
    """Such a product's results tend to stay within a chain anyway."""
    return isinstance(value.op, p.Contract) and value.op.batch > 0


def _cuts(values: Iterable[Value], batch: int, count: int) -> dict[Value, Cut]:
    """Return the values of which each slice depends only on the same slice of the inputs."""
    cuts: dict[Value, Cut] = {}
    for value in values:
        op, varying = value.op, [x for x in value.operands if x.stage is Stage.RUN]
        if isinstance(op, p.Input) and value.shape[:1] == (batch,):
            cuts[value] = 0, op
        if not varying or any(x not in cuts for x in varying) or len({cuts[x][0] for x in varying}) > 1:
            continue
        axis = cuts[varying[0]][0]
        match op:
            case p.View():
                found = (_view_cut(value, op, own, axis, count) for own in range(value.rank))
                if cut := next(filter(None, found), None):
                    cuts[value] = cut
            case p.Contract(batch=shared, rows=rows):
                if axis < shared or (axis < shared + rows and value.operands[1].stage is not Stage.RUN):
                    cuts[value] = axis, op
            case p.Reduce(axes=mixed) | p.Transform(axes=mixed) if axis not in mixed:
                cuts[value] = axis, op
            case p.Concat(along) if along != axis:
                cuts[value] = axis, op
            case p.Elementwise() | p.Copy(strides=None):
                cuts[value] = axis, op
    return cuts


def _sliced_point(value: Value, axis: int, number: Index, count: int) -> Point:
    """Tell where the elements of a slice lie in the whole value."""
    length = value.shape[axis] // count
    point = axes_of(replaced(value.shape, axis, length))
    return replaced(point, axis, number * length + point[axis])


def _view_cut(value: Value, op: p.View, axis: int, source_axis: int, count: int) -> Cut | None:
    if value.shape[axis] % count:
        return None
    (source,), number = value.operands, counter("slice", count)

    def within_slice(indices: Point, of: Value, along: int) -> Point:
        return replaced(indices, along, indices[along] - number * (of.shape[along] // count))

    point = _sliced_point(value, axis, number, count)
    reads, valid = within_slice(at(op.source, point), source, source_axis), at(op.valid, point)
    inverse = op.inverse and within_slice(
        at(op.inverse, _sliced_point(source, source_axis, number, count)), value, axis
    )
    strays = inside((reads[source_axis],), (source.shape[source_axis] // count,))
    if strays or not variables(number).isdisjoint(variables(*reads, *valid, *(inverse or ()))):
        return None
    return axis, replace(op, source=reads, valid=valid, inverse=inverse)


def _overflowing(cuts: dict[Value, Cut], room: int) -> dict[Value, Cut]:
    """Return the layers that read or write more than `room`, with the light work after them, and all before them."""
    held: dict[Value, int] = {}  # This is the most that reading a value takes from memory.
    large: set[Value] = set()
    for value in cuts:
        read = max((held[x] for x in value.operands if x in cuts), default=0)
        held[value] = _bytes(value) if _is_heavy(value) else read
        if max(read, held[value]) > room if _is_heavy(value) else not large.isdisjoint(value.operands):
            large.add(value)
    needed = set(topological(x for x in large if not isinstance(x.op, p.View)))
    return {value: cut for value, cut in cuts.items() if value in needed}


def _slices(cuts: dict[Value, Cut], number: int, count: int) -> dict[Value, Value]:
    def part(x: Value, axis: int) -> Value:
        """Slice a value that exists as a whole. A broadcast stays one, where a section of it would be stored."""
        length = x.shape[axis] // count
        if not isinstance(x.op, p.View):
            return section(x, axis, number * length, length)
        point = _sliced_point(x, axis, number, count)
        op = p.View(at(x.op.source, point), at(x.op.valid, point), x.op.fill)
        return Value(op, x.operands, replaced(x.shape, axis, length), x.dtype)

    own: dict[Value, Value] = {}
    for value, (axis, op) in cuts.items():
        with originating(value.origin):
            has_weights = isinstance(op, CheckedTransform) or (isinstance(op, p.Contract) and axis >= op.batch)
            shared = value.operands[-1:] if has_weights else ()
            operands = [own[x] if x in own else x if x in shared else part(x, axis) for x in value.operands]
            shape = replaced(value.shape, axis, value.shape[axis] // count)
            own[value] = Value(op, operands, shape, value.dtype) if operands else part(value, axis)
    return own
