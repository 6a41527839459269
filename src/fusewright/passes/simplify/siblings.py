"""GEMMs of one operand with several constant matrices, such as Q, K and V, become one wider GEMM.
On a CPU, so do convolutions with few filters each, such as the gates of a ConvLSTM."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from fusewright.dtypes import F32, is_float
from fusewright.functions import Fn
from fusewright.fusion.region import GEMV_ROWS
from fusewright.fusion.target import Target
from fusewright.graph import Origin, Stage, Value, apply, constant, originating, rewrite, scalar, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.views import concat, section, view
from fusewright.graph.walk import replace_each, with_operands
from fusewright.index import at, axes_of, axis_of, bounds, size_hint, variables, volume, volume_hint

ALIGNMENT = 8  # Each part must start on a whole vector of so many columns.
FEW_WEIGHTS = 1 << 23
NEUTRAL = {Fn.ADD: -0.0, Fn.MUL: 1.0}


def merge_siblings(outputs: Sequence[Value], target: Target) -> Sequence[Value]:
    outputs = rewrite(outputs, _scale_before_view)
    values = topological(outputs)
    users = users_of(values)
    families = defaultdict(list)
    merging = {value for value in values if _is_projection(value) or _is_narrow_convolution(value, target)}
    for value in filter(merging.__contains__, values):
        families[value.operands[0], value.op, value.dtype, value.operands[1].dtype].append(value)
    ends: dict[Value, _Family] = {}
    for members in families.values():
        if len(members) > 1 and ((family := _Family(members, users, outputs)).gains() or _small(members, target)):
            ends |= dict.fromkeys(family.ends, family)

    lhs: dict[Value, Value] = {}  # This has each GEMM's operand, as rewritten.

    def rule(old: Value, value: Value) -> Value | None:
        if old in merging:
            lhs[old.operands[0]] = value.operands[0]
        return ends[old].part(old, lhs[ends[old].members[0].operands[0]]) if old in ends else None

    return replace_each(outputs, rule)


def _small(members: Sequence[Value], target: Target) -> bool:
    """Whether they are GEMVs on a GPU that take no longer than a launch. Other sizes get a second copy of these."""
    lhs, weights = members[0].operands[0], sum(volume_hint(x.operands[1].shape) for x in members)
    return target.hardware.simt and bounds(volume(lhs.shape[:-1]))[1] <= GEMV_ROWS and weights <= FEW_WEIGHTS


def _scale_before_view(value: Value) -> Value | None:
    """Exporters scale Q and K after splitting them into heads. Before that, it is part of the product's kernel."""
    if value.op != p.Elementwise(Fn.MUL) or not is_float(value.dtype):
        return None
    x, factor = sorted(value.operands, key=lambda operand: -operand.stage)
    views = []
    while isinstance(x.op, p.View) and x.op.inverse and volume(x.shape) == volume(x.operands[0].shape):
        views.append(x)
        x = x.operands[0]
    if not views or (number := scalar(factor)) is None or not any(map(_is_projection, (x, *x.operands))):
        return None
    return reduce(lambda scaled, outer: with_operands(outer, [scaled]), reversed(views), x * float(number))


def _has_weights(value: Value) -> bool:
    if not isinstance(value.op, p.Contract) or value.stage is not Stage.RUN or value.origin.demands:
        return False
    rhs = value.operands[1]
    is_matrix = rhs.stage is Stage.CONSTANT and rhs.rank == value.op.depth + 1 and not value.op.batch
    return is_matrix and rhs.shape[-1] % ALIGNMENT == 0


def _is_projection(value: Value) -> bool:
    return _has_weights(value) and value.operands[1].rank == 2 and not isinstance(value.operands[0].op, p.Windows)


def _is_narrow_convolution(value: Value, target: Target) -> bool:
    """Alone, its register tile would load a pixel for every one or two multiply-adds."""
    on_cpu = not target.hardware.simt and value.dtype == F32
    if not (on_cpu and _has_weights(value) and isinstance(value.operands[0].op, p.Windows)):
        return False
    return size_hint(value.shape[-1]) <= 2 * target.hardware.lanes(F32)


class _Family:
    """The siblings, and the biases and scales after them, which must stay in the product's kernel."""

    def __init__(self, members: list[Value], users: dict[Value, list[Value]], outputs: Sequence[Value]) -> None:
        self.members, self.users = members, users
        self.ends = list(members)
        self.steps: list[tuple[Fn, list[Value]]] = []
        self.merged: Value | None = None
        self.origins = [member.origin for member in members]
        while True:
            following = [None if end in outputs else self._next_step(end) for end in self.ends]
            fn = next((fn for fn in NEUTRAL if any(step and step[0] is fn for step in following)), None)
            if fn is None:
                break
            columns = []
            for i, step in enumerate(following):
                if step and step[0] is fn:
                    _, column, self.ends[i] = step
                    self.origins.append(self.ends[i].origin)
                else:
                    column = view(constant(NEUTRAL[fn], members[0].dtype), self.ends[i].shape[-1:], lambda _: ())
                columns.append(column)
            self.steps.append((fn, columns))

    def _next_step(self, value: Value) -> tuple[Fn, Value, Value] | None:
        """Return the function, the constant for each column, and the result, if that is all that becomes of `value`."""
        user = self.users[value][0] if len(self.users[value]) == 1 else value
        if user is value or not (isinstance(user.op, p.Elementwise) and user.op.fn in NEUTRAL and is_float(user.dtype)):
            return None
        other = user.operands[user.operands[0] is value]
        source = axes_of(other.shape)
        if isinstance(other.op, p.View) and not other.op.valid:
            source, other = other.op.source, other.operands[0]
        if other.stage is not Stage.CONSTANT or any(axis_of(var) != value.rank - 1 for var in variables(*source)):
            return None
        if other.dtype != value.dtype:
            return None
        return user.op.fn, view(other, value.shape[-1:], lambda i: at(source, i * value.rank)), user

    def gains(self) -> bool:
        """Other elementwise work loses its place in a product's kernel. Only convolutions make up for that."""
        if not _is_projection(self.members[0]):
            return True
        return not any(isinstance(user.op, p.Elementwise) for end in self.ends for user in self.users[end])

    def part(self, end: Value, lhs: Value) -> Value:
        first = self.members[0]
        name = ", ".join(member.origin.name for member in self.members)
        with originating(Origin(first.origin.op, name, merged=tuple(self.origins))):
            if self.merged is None:
                rhs = concat([member.operands[1] for member in self.members], first.operands[1].rank - 1)
                self.merged = Value(first.op, (lhs, rhs), (*first.shape[:-1], rhs.shape[-1]), first.dtype)
                for fn, columns in self.steps:
                    self.merged = apply(fn, self.merged, concat(columns))
            start = sum(other.shape[-1] for other in self.ends[: self.ends.index(end)])
            return section(self.merged, end.rank - 1, start, end.shape[-1])
