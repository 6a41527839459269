"""A region holds the values that one pass over one domain computes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fusewright.functions import TRANSCENDENTALS
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.index import Mask, Point, Shape, at, volume, volume_hint

MAX_FOLDED = 1 << 28  # For more elements than this, NumPy's temporaries would take too much memory.
COLUMNS_PER_READ = 64  # A GEMM reads its left operand again for about so many columns.
GEMV_ROWS = 4  # On a GPU, a product of so few rows with weights is a GEMV.
LIGHT = (p.Elementwise, p.View, p.Concat, p.Gather, p.Iota, p.Copy)  # Each element can be computed on its own.

Read = tuple[Value, Point | None]


@dataclass(frozen=True)
class Place:
    """It says which element of a value belongs to a point of the domain, in terms of `axes_of(domain)`."""

    point: Point
    valid: Mask = ()


@dataclass(eq=False)
class Region:
    """A schedule computes the `anchors`. Producers are inlined into their loads, and consumers into their stores."""

    key: tuple[int, int]  # Regions run in this order.
    domain: Shape
    reason: str  # It says why this is not part of an earlier region.
    anchors: list[Value] = field(default_factory=list)
    places: dict[Value, Place] = field(default_factory=dict)  # These members have each element computed just once.
    inlined: dict[Value, None] = field(default_factory=dict)  # These are computed wherever they are read.
    inputs: dict[Value, None] = field(default_factory=dict)  # These are read from memory.
    stored: list[Value] = field(default_factory=list)  # Others need these members.

    @property
    def kernels(self) -> set[str]:
        """The kernels that the user has declared its members to be part of."""
        return {member.origin.kernel for member in self.places} - {""}

    @property
    def kind(self) -> p.Primitive | None:
        return self.anchors[0].op if self.anchors else None


def is_folded(value: Value) -> bool:
    """Tell whether a value is computed ahead of time. A broadcast is not: it would only take more room."""
    if value.stage is not Stage.CONSTANT or isinstance(value.op, p.Iota):
        return False
    if isinstance(value.op, p.Elementwise) and volume_hint(value.shape) > MAX_FOLDED:
        return False
    return not isinstance(value.op, p.View) or bool(volume(value.shape) <= volume(value.operands[0].shape))


def work_of(value: Value) -> int:
    """Estimate the instructions that one element takes."""
    match value.op:
        case p.Elementwise(fn):
            return 12 if fn in TRANSCENDENTALS else 1
        case p.View():
            return 0
    return 2 * len(value.operands)


def operand_points(value: Value, point: Point | None) -> Iterator[Read]:
    """Say where a light value reads each operand, or None where that depends on data."""
    for position, operand in enumerate(value.operands):
        if point is None or isinstance(value.op, p.Concat) or (isinstance(value.op, p.Gather) and position == 0):
            yield operand, None
        else:
            yield operand, at(value.op.source, point) if isinstance(value.op, p.View) else point


def reads_behind(reads: Iterable[Read], is_inlined: Callable[[Value], bool]) -> Iterator[Read]:
    """Give each of these reads once, and likewise those that the inlined values among them make."""
    pending, seen = list(reads), set[Read]()
    while pending:
        if (read := pending.pop()) not in seen:
            seen.add(read)
            yield read
            pending += operand_points(*read) if is_inlined(read[0]) else ()
