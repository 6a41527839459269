"""Cutting a graph into regions.

Values are visited in order. A heavy one, such as a GEMM or a reduction, anchors a new region, unless it reduces the
same rows as an earlier one. A light one joins the latest region that it depends on, if each element needs only what
that region has at hand. Otherwise it is inlined: its readers compute it, until that would cost more than a kernel.
"""

from collections.abc import Iterable, Sequence
from math import inf

from fusewright.dtypes import F32, HALVES, is_float
from fusewright.functions import Fn
from fusewright.fusion.demands import leaving_kernels
from fusewright.fusion.narrowing import store_narrow
from fusewright.fusion.reasons import UNFUSED, why_anchored, why_not_repeated, why_stored
from fusewright.fusion.region import (
    COLUMNS_PER_READ,
    LIGHT,
    Place,
    Region,
    is_folded,
    operand_points,
    reads_behind,
    work_of,
)
from fusewright.fusion.selections import compared_selections
from fusewright.graph import Stage, Value, is_fn, topological, users_of
from fusewright.graph import primitives as p
from fusewright.graph.views import MAX_COMPLEXITY, beneath_views
from fusewright.index import Point, Shape, at, axes_in, axes_of, inside, size_hint, volume, volume_hint
from fusewright.index.expr import complexity
from fusewright.index.guards import is_empty
from fusewright.machines.hardware import MOST_CHANNELS, Hardware

MAX_DEPTH = 100  # Kernels are written by recursion over an element's expression, so its depth is limited.
NEIGHBOURS = 8  # A write to a cache looks for its sibling among so many of the latest regions.
MAX_MEMBERS = 400
MAX_INLINED_WORK = 120  # An inlined value may take so many instructions for each element.
RECENT = 4  # A reduction looks among so many regions for one with the same rows.
LEAST_STREAMED = 5 << 19  # An operand of this many elements is worth storing, so that it can stream into tensor cores.
LEAST_TRANSPOSED = 1 << 15  # A GEMM's result of so many elements is transposed by a kernel of its own.


def regions_of(outputs: Sequence[Value], hardware: Hardware, fuse: bool = True) -> list[Region]:
    """List the regions in the order that they run. Each output must be a `Copy` of its own, or an update in place."""
    values = topological(outputs, lambda value: value in outputs or not is_folded(value))
    users = users_of(values)
    state, leaving = _Partition(hardware, fuse, users), leaving_kernels(values, users)
    compared = compared_selections(values)
    for value in values:
        if value in outputs or not (is_folded(value) or isinstance(value.op, p.Input)):
            ends_operator = any(user.origin != value.origin and user not in outputs for user in users[value])
            apart = value in leaving if value.origin.kernel else ends_operator and not fuse
            apart &= value.stage is not Stage.CONSTANT  # Constants are read as weights, which no kernel writes.
            only_once = value in compared and not value.origin.kernel
            state.visit(value, isinstance(value.op, p.Copy) or apart or only_once)
    store_narrow(state.regions if fuse else (), compared)
    needed = set(outputs).union(*(region.inputs for region in state.regions))
    for region in state.regions:
        region.stored = [member for member in region.places if member in needed and not is_empty(member.shape)]
    return sorted((region for region in state.regions if region.stored), key=lambda region: region.key)


def _pads_with_colour(value: Value) -> bool:
    return isinstance(value.op, p.View) and is_float(value.dtype) and 0 < abs(value.op.fill) < inf


class _Partition:
    def __init__(self, hardware: Hardware, fuse: bool, users: dict[Value, list[Value]]) -> None:
        self.hardware, self.fuse, self.users = hardware, fuse, users
        self.regions: list[Region] = []
        self.home: dict[Value, Region] = {}
        self.work: dict[Value, int] = {}  # Its keys are the values that are inlined so far.
        self.depth: dict[Value, int] = {}
        self.hardest: dict[Value, Point] = {}  # This is the most complex point at which each of those reads memory.

    def visit(self, value: Value, must_store: bool) -> None:
        self.limit_arguments(value)
        if not isinstance(value.op, LIGHT):
            self.visit_heavy(value)
            return
        stacks_channels = value.op == p.Concat(value.rank - 1) and self.has_few_channels(value)
        if isinstance(value.op, p.Concat) and not stacks_channels:  # Each element computes every part, and keeps one.
            for part in value.operands:
                self.limit_rereading(value, part, volume_hint(value.shape))
        if isinstance(value.op, p.View) and not must_store:
            shared = self.has_few_channels(value) and value.rank - 1 not in axes_in(*value.op.source)
            self.limit_rereading(value, value.operands[0], volume_hint(value.shape[:-1] if shared else value.shape))
        elif self.join(value, self.latest(value)):
            return
        operands = dict.fromkeys(value.operands)
        self.work[value] = work_of(value) + sum(self.work.get(operand, 0) for operand in operands)
        if self.work[value] > MAX_INLINED_WORK and isinstance(value.op, p.Elementwise):
            self.work[value] = self.distinct_work(value)
        self.depth[value] = 1 + max((self.depth[x] for x in operands if x in self.work), default=0)
        points = (self.hardest[x] if x in self.work else axes_of(x.shape) for x in operands)
        hardest = max(points, key=lambda point: complexity(*point), default=())
        self.hardest[value] = at(hardest, value.op.source) if isinstance(value.op, p.View) else hardest
        if must_store:
            if not (self.regions and (self.fuse or value.origin.kernel) and self.join_sibling(value)):
                self.store_apart(value, why_stored(value, self.users[value], self.latest(value), self.fuse))
        elif self.work[value] > MAX_INLINED_WORK or self.depth[value] > MAX_DEPTH // 3:
            self.store_apart(value, f"{value.origin} is too much work to repeat in each of its readers")
        elif complexity(*self.hardest[value]) > MAX_COMPLEXITY:
            self.store_apart(value, f"the addresses of {value.origin} are too intricate to repeat in its readers")

    def has_few_channels(self, value: Value) -> bool:
        """A CPU computes a pixel's few channels side by side: each from its own part, and what they share once."""
        if self.hardware.simt or value.rank < 2 or value.shape[-1] not in range(MOST_CHANNELS + 1):
            return False
        return size_hint(value.shape[-2]) >= self.hardware.lanes(F32)

    def visit_heavy(self, value: Value) -> None:
        domain = value.shape
        place = Place(axes_of(domain))
        if isinstance(value.op, p.Contract):
            (lhs, rhs), unbatched = value.operands, value.shape[value.op.batch :]
            rows, columns = volume_hint(unbatched[: value.op.rows]), volume_hint(unbatched[value.op.rows :])
            self.limit_rereading(value, lhs, volume_hint(lhs.shape) * -(-columns // COLUMNS_PER_READ))
            self.keep_operand_plain(value, columns)
            if self.hardware.simt:  # Each block of rows reads the right operand again.
                self.limit_rereading(value, rhs, volume_hint(rhs.shape) * -(-rows // COLUMNS_PER_READ))
        elif isinstance(value.op, p.Reduce):
            domain = value.operands[0].shape
            place = Place(tuple(0 if axis in value.op.axes else i for axis, i in enumerate(axes_of(domain))))
            latest = self.latest(value)
            for region in (latest, *self.regions[: -RECENT - 1 : -1]):
                same_rows = region and region.domain == domain and _reduces(region, value.op.axes)
                if region and same_rows and self.fits(value, axes_of(domain), region):
                    self.admit(value, place, region)
                    return
        elif self.hardware.simt and self.fuse and value.op == p.Scatter(None, in_place=True, distinct=True):
            latest = self.latest(value)
            for region in self.regions[-NEIGHBOURS:]:
                if (not latest or latest.key < region.key) and _writes_alike(region, value):
                    self.admit(value, place, region)
                    return
        latest = self.latest(value)
        read = next((x for x in self.frontier(value.operands)[0] if latest and self.home.get(x) is latest), None)
        reason = why_anchored(value, read, latest) if self.fuse else UNFUSED.format(value.origin)
        self.admit(value, place, self.new_region(domain, reason, len(self.regions)))

    # Inlined values

    def frontier(self, roots: Iterable[Value]) -> tuple[list[Value], list[Value]]:
        """List what `roots` need: the values found in memory or in a region, and the inlined ones between."""
        values = topological(roots, self.work.__contains__)
        return [x for x in values if x not in self.work], [x for x in values if x in self.work]

    def distinct_work(self, value: Value) -> int:
        """Count an inlined value's work with care: an element that several of its steps use is computed only once."""

        def is_step(x: Value) -> bool:
            return x in self.work and isinstance(x.op, p.Elementwise)

        return sum(work_of(x) if is_step(x) else self.work.get(x, 0) for x in topological([value], is_step))

    def latest(self, value: Value) -> Region | None:
        homes = (self.home[x] for x in self.frontier(value.operands)[0] if x in self.home)
        return max(homes, key=lambda region: region.key, default=None)

    def limit_arguments(self, value: Value) -> None:
        """Give inlined operands kernels of their own until the tensors behind a value are few enough for one."""
        while len(self.frontier(value.operands)[0]) > self.hardware.max_arguments // 4:
            behind = {x: len(self.frontier([x])[0]) for x in value.operands}
            if behind[widest := max(behind, key=behind.__getitem__)] <= 1:
                return
            self.store_apart(widest, f"{widest.origin} reads too many tensors to be part of another kernel")

    def limit_rereading(self, reader: Value, value: Value, reads: int) -> None:
        """Give an inlined value a kernel if computing it for each of `reads` costs more than that kernel would."""
        views = []
        while value in self.work and isinstance(value.op, p.View):
            views.append(value)
            value = value.operands[0]
        while self.hardware.simt and _widens(value) and {value, *value.operands} <= self.work.keys():
            value = value.operands[0]  # A GPU converts sooner than it reads twice the bytes.
        size, hardware = volume_hint(value.shape), self.hardware
        repeated = self.work.get(value, 0) * (reads - size) * 4 / hardware.flops
        if value.origin.kernel:
            return
        if repeated > hardware.launch_seconds + 2 * size * value.dtype.itemsize / hardware.bandwidth:
            # Another operator's padding is stored too, unless it is zeros, which windows can leave out.
            padded = next((x for x in views if _pads_with_colour(x) and x.origin != reader.origin), None)
            value, views = (padded, views[: views.index(padded)]) if padded else (value, views)
            self.store_apart(value, why_not_repeated(value, reader, reads // max(size, 1)))
            self.work |= dict.fromkeys(views, 0)
            self.depth |= {view: len(views) - number for number, view in enumerate(views)}

    def keep_operand_plain(self, product: Value, columns: int) -> None:
        """Only what lies in memory streams into the tensor cores, which for a large operand is worth a kernel."""
        lhs = beneath_views(product.operands[0])
        large = volume_hint(lhs.shape) >= LEAST_STREAMED and columns > COLUMNS_PER_READ and not product.origin.demands
        if self.hardware.warp_specialization and large and lhs in self.work and isinstance(lhs.op, p.Elementwise):
            self.store_apart(lhs, why_not_repeated(lhs, product, -(-columns // COLUMNS_PER_READ)))

    def store_apart(self, value: Value, reason: str) -> None:
        """The region goes as early as it can, so that it keeps no later value from joining the regions in between."""
        latest = self.latest(value)
        region = self.new_region(value.shape, reason, latest.key[0] if latest else -1)
        self.admit(value, Place(axes_of(value.shape)), region)

    # Joining

    def new_region(self, domain: Shape, reason: str, position: int) -> Region:
        self.regions.append(Region((position, len(self.regions)), domain, reason))
        return self.regions[-1]

    def join(self, value: Value, region: Region | None) -> bool:
        if region is None:
            return False
        if isinstance(region.kind, p.Scatter):  # It stores elements before they are final, and may read them back.
            moves = all(isinstance(x.op, p.Copy | p.View) for x in (value, *self.frontier(value.operands)[1]))
            if region.kind.fn or region.kind.in_place or not moves:
                return False
        match value.op:
            case p.View():
                leads = [value]
            case p.Concat() | p.Gather() | p.Iota():
                leads = [operand for operand in value.operands[1:] if value.shape == operand.shape]
            case _:
                leads = list(value.operands)
        places = [self.place_in(x, region) for x in leads]
        if value.shape == region.domain:
            places.append(Place(axes_of(region.domain)))
        place = next((place for place in places if place and self.fits(value, place.point, region)), None)
        if place is None or self.scatters(value, place, region) or self.may_fill_in(value, region):
            return False
        self.admit(value, place, region)
        return True

    def may_fill_in(self, value: Value, region: Region) -> bool:
        """A compaction visits only the elements that it keeps, but other data could give a result for the rest too."""
        if not isinstance(region.kind, p.Compact) or not isinstance(value.op, p.Elementwise):
            return False
        return any(x.stage is Stage.RUN and not self.place_in(x, region) for x in value.operands)

    def scatters(self, value: Value, place: Place, region: Region) -> bool:
        """Tell whether a core would store a GEMM's vectors lane by lane, which takes longer than a transposition."""
        if self.hardware.simt or value.origin.demands or not isinstance(region.kind, p.Contract | p.Transform):
            return False
        if not isinstance(value.op, p.Copy) or volume_hint(value.shape) < LEAST_TRANSPOSED:
            return False
        innermost = [coordinate for coordinate, extent in zip(place.point, value.shape) if extent != 1][-1:]
        fills_vectors = min(size_hint(region.domain[-1]), size_hint(value.shape[-1])) >= 8
        return fills_vectors and len(region.domain) - 1 not in axes_in(*innermost)

    def join_sibling(self, value: Value) -> bool:
        """Results of one shape share a kernel even when neither is computed from the other."""
        last = max(self.regions, key=lambda region: region.key)
        if value.origin.kernel:
            return any(self.join(value, region) for region in self.regions)
        shared = not last.inputs.keys().isdisjoint(self.frontier(value.operands)[0])
        # These kernels visit only a part of their domain.
        skips = isinstance(last.kind, p.Compact | p.Suppress) or last.kind == p.Sort(sparse=True)
        takes_others = not (skips or isinstance(last.kind, p.Contract))
        return shared and takes_others and value.shape == last.domain and self.join(value, last)

    def place_in(self, value: Value, region: Region) -> Place | None:
        """Follow views from a member of the region to `value`, if each has an inverse and keeps most elements."""
        if value in region.places:
            return region.places[value]
        if not isinstance(value.op, p.View) or value.op.inverse is None or value in self.home:
            return None
        source = value.operands[0]
        place = self.place_in(source, region) if 2 * volume_hint(value.shape) > volume_hint(source.shape) else None
        if place is None:
            return None
        point = at(value.op.inverse, place.point)
        if complexity(*point) > MAX_COMPLEXITY:
            return None
        crops = volume(value.shape) != volume(source.shape) and not isinstance(value.op, p.Reshape)
        return Place(point, place.valid + inside(point, value.shape) if crops else place.valid)

    def fits(self, value: Value, point: Point, region: Region) -> bool:
        """Tell whether `value` at `point` reads the region's members at their own places, and nothing later."""
        found = self.frontier(value.operands)[0]
        if any(self.home[x].key > region.key for x in found if x in self.home):
            return False
        if value.origin.kernel:
            if value.origin.kernel not in region.kernels:
                return False
        elif not self.fuse and value.origin not in {member.origin for member in region.places}:
            return False
        maybe_stored = sum(
            not self.users[x] or any(y not in region.places for y in self.users[x]) for x in region.places
        )
        arguments = len(region.inputs.keys() | found) + maybe_stored
        if len(region.places) >= MAX_MEMBERS or arguments > self.hardware.max_arguments // 2:
            return False
        if self.depth_in(value, region) > MAX_DEPTH:
            return False
        reads = reads_behind(operand_points(value, point), self.work.__contains__)
        return all(where == region.places[x].point for x, where in reads if x in region.places)

    def depth_in(self, value: Value, region: Region) -> int:
        def through(operand: Value) -> int:
            members = (
                self.depth[x] for x in self.frontier([operand])[0] if x in region.places and x not in region.anchors
            )
            return max(members, default=0) + (self.depth[operand] if operand in self.work else 0)

        return 1 + max(map(through, value.operands), default=0)

    def admit(self, value: Value, place: Place, region: Region) -> None:
        if isinstance(value.op, p.Reduce | p.Elementwise | p.Copy):
            # Costly producers become members too: a later reader then finds them stored, or at hand.
            for operand in value.operands:
                costly = self.work.get(operand, 0) > 3 and isinstance(operand.op, p.Elementwise)
                if costly and operand.shape == region.domain and not isinstance(region.kind, p.Contract | p.Transform):
                    whole = Place(axes_of(region.domain))
                    if isinstance(value.op, p.Reduce) or place == whole:
                        self.admit(operand, whole, region)
        found, inlined = self.frontier(value.operands)
        self.depth[value] = self.depth_in(value, region)
        region.inputs |= dict.fromkeys(x for x in found if x not in region.places)
        region.inlined |= dict.fromkeys(inlined)
        region.places[value] = place
        if not isinstance(value.op, LIGHT):
            region.anchors.append(value)
        self.home[value] = region
        self.work.pop(value, None)


def _writes_alike(region: Region, scatter: Value) -> bool:
    """Whether one launch can serve both, as it does the caches of a layer's keys and values."""
    shapes = [[x.shape for x in own.operands] for own in (scatter, *region.anchors)]
    return len(region.places) == 1 and region.kind == scatter.op and shapes[0] == shapes[1]


def _widens(value: Value) -> bool:
    return is_fn(value, Fn.CAST) and value.operands[0].dtype in HALVES and value.dtype == F32


def _reduces(region: Region, axes: tuple[int, ...]) -> bool:
    return region.kind is None or (isinstance(region.kind, p.Reduce) and region.kind.axes == axes)
