"""Fusion as loads and stores. A schedule reaches tensors only through an `Access`: producers are computed inside
`load` and consumers inside `results`, so no schedule knows what a bias or an activation is.

A mask (see `masks`) travels down with each load. A view that pads adds its own conditions on the way, so that memory is
read only where it exists, and puts its fill in on the way back."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf

from fusewright.dtypes import BOOL, F8, F16, F32, FLOAT16_OVERFLOW, HALVES, I32, I64, U32, U64, DType, arithmetic
from fusewright.functions import Fn
from fusewright.fusion.region import Region, is_folded
from fusewright.graph import Stage, Value, is_fn, scalar, topological
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import subtracted_maximum
from fusewright.graph.views import replaced
from fusewright.index import Index, Mask, Point, at, bounds, impossible, inside, predicate, size_hint, substitute
from fusewright.kernel import math, memory
from fusewright.kernel.approximations import shifted_erf
from fusewright.kernel.builder import lane, lanes_of, uniform
from fusewright.kernel.ir import Reg, Variable, join, select
from fusewright.kernel.memory import Write
from fusewright.kernel.ops import Buffer
from fusewright.schedules.common.arguments import Arguments, Fault, Weight
from fusewright.schedules.common.images import image_operands
from fusewright.schedules.common.masks import filled, in_any_lane, per_lane

Known = Mapping[Value, Reg]  # These are the anchors' results at the point that is being computed.


@dataclass(frozen=True)
class Location:
    buffer: Buffer
    address: Callable[[Point], Index]
    writable: Mask = ()


@dataclass(frozen=True)
class Placement:
    """Where one stage of a chain finds and leaves the values that pass between the stages."""

    shared: Mapping[Value, Location] = field(default_factory=dict)  # These values are in shared memory.
    private: Set[Value] = frozenset()  # No other kernel needs these, so they are nowhere else.
    writes: Mask = ()  # If several workgroups compute the same values, only one stores them to global memory.


class Access:
    def __init__(
        self,
        arguments: Arguments,
        region: Region,
        placement: Placement | None = None,
        *,
        rehearsal: bool = False,
        coarse: bool = False,
    ) -> None:
        """In a `rehearsal` the anchors' results are made up, so they cause no fault. `coarse` says
        that the results will be rounded to 16 bits, even though they are not stored so."""
        self.k, self.arguments, self.region, self.placement = arguments.k, arguments, region, placement or Placement()
        self.rehearsal = rehearsal
        self.coarse = coarse or all(arguments.context.stored_type(x) in (*HALVES, F8) for x in region.stored)
        self.set_aside: dict[Value, Location] = {}  # An earlier pass over the row has kept these members.
        self._images = image_operands(region, arguments.context)
        self._computed: dict[tuple[object, ...], Reg] = {}
        self._dependents: dict[Value, set[Value]] = {}

    def load(self, value: Value, point: Point, mask: Mask = (), known: Known | None = None) -> Reg:
        """Give the element of `value` at `point`, in its arithmetic type: a vector if it depends on the lane number.

        Where `mask` fails, no memory is touched and the result is arbitrary. An element is remembered by its point
        and by the `known` values that it was computed from.
        """
        if known and value in known:
            return known[value]
        key = value, point, mask, *(pair for pair in (known or {}).items() if value in self._computed_from(pair[0]))
        if key not in self._computed or not self.k.in_reach(self._computed[key]):
            self._computed[key] = self._compute(value, point, mask, known or {})
        return self._computed[key]

    def load_or(self, fill: float, value: Value, point: Point, mask: Mask, known: Known | None = None) -> Reg:
        """Do the same, with `fill` where `mask` fails. Producers never see the fill."""
        return filled(self.k, self.load(value, point, mask, known), mask, fill)

    def members(self, values: Iterable[Value], point: Point, mask: Mask, known: Known) -> dict[Value, Reg]:
        """Compute some of the region's members for one point of its domain, to hand them on in registers."""
        return {x: self.load(x, at(self.region.places[x].point, point), mask, known) for x in values}

    def results(
        self, point: Point, known: Known, exists: Mask, values: Iterable[Value] | None = None, readable: Mask = ()
    ) -> list[Write]:
        """Compute what the region stores for one point of its domain. A value that is stored all along a reduced axis
        needs a call for each point of the row; `values` can tell those from the ones that are stored once.

        Results are written only where the point `exists`. To keep branches out of the epilogue, reads heed only the
        part of that which cuts a vector short, and `readable`. So a row past the end must repeat a real one, as
        `Block.row` makes it.
        """
        ready = []
        for value in self.region.stored if values is None else values:
            place = self.region.places[value]
            where, uncropped = at(place.point, point), at(place.valid, point)
            if not impossible(exists + uncropped):
                element = self.load(value, where, predicate(per_lane(exists), readable, uncropped), known)
                for location in self.destinations(value):
                    wanted = predicate(exists, uncropped, location.writable)
                    stored = self.narrowed(value, element, location.buffer.dtype, wanted)
                    ready.append(Write(location.buffer, location.address(where), stored, wanted))
        return ready

    def narrowed(self, value: Value, x: Reg, dtype: DType, mask: Mask = ()) -> Reg:
        """Convert an element of `value` to the type that it is stored or multiplied in. A value that is 16-bit in the
        model overflows as usual. One that `precision` narrows must not do so unnoticed, where `mask` holds."""
        if dtype not in HALVES or value.dtype in HALVES or math.unwidened(x).dtype == dtype:
            return math.convert(x, dtype)
        if dtype != F16:
            return math.saturate(x, dtype)
        if not self.rehearsal and self._open_ends(value):
            overflows = (abs(x) >= FLOAT16_OVERFLOW) & (abs(x) < inf) & self.k.holds(mask)
            self.arguments.note_fault(Fault.FLOAT16_OVERFLOW, overflows)
        return math.convert(x, dtype)

    def _open_ends(self, value: Value) -> set[Fn]:
        """Tell which of MIN and MAX have not just clipped a value to float16's range, as both do in a ReLU6."""
        match value.op if value in self.region.places or value in self.region.inlined else None:
            case p.View(fill=0) | p.Copy():
                return self._open_ends(value.operands[0])
            case p.Elementwise(Fn.MIN | Fn.MAX as fn) if (bound := scalar(value.operands[1])) is not None:
                if abs(bound) < FLOAT16_OVERFLOW:
                    return self._open_ends(value.operands[0]) - {fn}
        return {Fn.MIN, Fn.MAX}

    def store(self, writes: Iterable[Write]) -> None:
        memory.store_all(self.k, writes)

    def prefetch(self, point: Point, ahead: Index | None = 0) -> None:
        """Ask the cache for the results at a point of the domain, and for the tensors of their shape that go into them,
        `ahead` elements further on. With None, ask for the results alone."""
        layouts = self.arguments.context.layouts

        def extents(x: Value) -> list[Index]:
            return [x.shape[axis] for axis in layouts.order(x) if x.shape[axis] != 1]

        for stored in self.region.stored:
            alike = (
                x
                for x in self.region.inputs
                if x.stage is Stage.RUN and (x.shape == stored.shape or extents(x) == extents(stored))
            )
            for value in (x for x in (stored, *(() if ahead is None else alike)) if x not in self.placement.shared):
                address = layouts.address(
                    value if value.shape == stored.shape else stored, at(self.region.places[stored].point, point)
                )
                memory.prefetch(
                    self.k, self._in_global_memory(value).buffer, address + (ahead or 0) * (value is not stored)
                )

    def destinations(self, value: Value) -> list[Location]:
        near = [self.placement.shared[value]] if value in self.placement.shared else []
        return near if value in self.placement.private else [*near, self._in_global_memory(value)]

    def _in_global_memory(self, value: Value) -> Location:
        context = self.arguments.context
        folded = is_folded(value) and value not in context.outputs  # Another constant is stored by some kernel.
        buffer = self.arguments.buffer(Weight(value, value.dtype) if folded else value, value in self._images)
        return Location(buffer, lambda point: context.layouts.address(value, point), self.placement.writes)

    def _computed_from(self, source: Value) -> set[Value]:
        if source not in self._dependents:
            computed, found = self.region.places.keys() | self.region.inlined.keys(), {source}
            for value in topological(self.region.places, computed.__contains__):
                if not found.isdisjoint(value.operands):
                    found.add(value)
            self._dependents[source] = found
        return self._dependents[source]

    def _compute(self, value: Value, point: Point, mask: Mask, known: Known) -> Reg:
        k, dtype = self.k, arithmetic(value.dtype)
        if value in self.set_aside:
            return self._read(self.set_aside[value], point, mask, dtype)
        if value not in self.region.places and (is_folded(value) or value in self.region.inputs):
            if (number := scalar(value)) is not None:
                return k.const(number, dtype)
            return self._read(self.placement.shared.get(value) or self._in_global_memory(value), point, mask, dtype)
        match value.op:
            case p.Iota(expression):
                return k.index(at([expression], point)[0]).cast(dtype)
            case p.Copy():
                return self.load(value.operands[0], point, mask, known)
            case p.Elementwise(Fn.ADD) if factor := self._gelu_factor(value):
                return shifted_erf(self.load(factor[0], point, mask, known), factor[1])
            case p.Elementwise(fn):
                if fn is Fn.FMA:  # A chain of these then takes its terms in order, and holds only one at a time.
                    self.load(value.operands[2], point, mask, known)
                return self._elementwise(value, fn, [self.load(x, point, mask, known) for x in value.operands])
            case p.View(source, valid, fill):
                if impossible(own := predicate(at(valid, point))):
                    return k.const(fill, dtype)
                element = self.load(value.operands[0], at(source, point), predicate(mask, own), known)
                return filled(k, element, own, fill)
            case p.Concat(axis):
                return self._from_long_parts(value, axis, point, mask, known)
            case p.Gather(source):
                indices = [self.load(x, point, mask, known) for x in value.operands[1:]]
                return self._gather(value.operands[0], source, indices, point, mask)
        raise AssertionError(f"{value.op} is read before its schedule has computed it")

    def _gelu_factor(self, value: Value) -> tuple[Value, float] | None:
        """Return x and c for a sum c * erf(x) + c, if the quick form of that will do."""
        if not (self.coarse and self.k.hardware.quick_math and arithmetic(value.dtype) == F32):
            return None
        term, shift = value.operands
        erf, scale = (term.operands[0], scalar(term.operands[1])) if is_fn(term, Fn.MUL) else (term, 1)
        here = all(x not in self.region.inputs and x not in self.set_aside and not is_folded(x) for x in (term, erf))
        fits = is_fn(erf, Fn.ERF) and here and scale in (0.5, 1) and scalar(shift) == scale
        return (erf.operands[0], float(scale)) if fits else None

    def _read(self, location: Location, point: Point, mask: Mask, dtype: DType) -> Reg:
        address = location.address(point)
        if self.k.lanes(address) == 1 and lanes_of(*mask) > 1:  # All lanes want the same element.
            mask = in_any_lane(mask)
        return math.convert(memory.load(self.k, location.buffer, address, mask), dtype)

    def _elementwise(self, value: Value, fn: Fn, operands: list[Reg]) -> Reg:
        if fn is Fn.CAST:
            exact = math.convert(operands[0], value.dtype)
        elif fn is Fn.BITCAST:
            exact = math.convert(operands[0], value.operands[0].dtype).bitcast(value.dtype)
        else:
            # A maximum from another kernel may have been narrowed on its way.
            shifted = subtracted_maximum(value.operands[0]) in self.region.anchors
            return math.call(fn, *operands, coarse=self.coarse, never_positive=shifted)
        return math.convert(exact, arithmetic(value.dtype))

    def _from_long_parts(self, value: Value, axis: int, point: Point, mask: Mask, known: Known) -> Reg:
        """Where a CPU's vectors can straddle a seam, those that do not take a branch that reads only their part."""
        k, width = self.k, lanes_of(point[axis])
        first, starts = point[axis] - lane(width), list(accumulate((x.shape[axis] for x in value.operands), initial=0))
        long = [(x, start) for x, start in zip(value.operands, starts) if size_hint(x.shape[axis]) >= 8 * width]
        long = [(x, start) for x, start in long if not isinstance(x.op, p.Concat)]
        ragged = k.lanes(first) == 1 and lanes_of(*uniform(tuple(point[axis] - start for start in starts[1:-1]))) > 1
        if k.hardware.simt or not (long and ragged):
            return self._concat(value, axis, point, mask, known)
        result, straddles = Variable(k.const(0, arithmetic(value.dtype), width)), k.const(True, BOOL)
        for part, start in long:
            with k.when(within := predicate(first >= start, first + width <= start + part.shape[axis])):
                result.value = self.load(part, replaced(point, axis, point[axis] - start), mask, known)
            straddles &= ~k.holds(within)
        with k.when_any(straddles):
            result.value = self._concat(value, axis, point, mask, known)
        return result.value

    def _concat(self, value: Value, axis: int, point: Point, mask: Mask, known: Known) -> Reg:
        result, position = None, point[axis]
        for part in value.operands:
            if not impossible(here := inside((position,), (part.shape[axis],))):
                element = self.load(part, replaced(point, axis, position), predicate(mask, here), known)
                result = element if result is None else select(self.k.holds(position >= 0), element, result)
            position -= part.shape[axis]
        return self.k.const(0, arithmetic(value.dtype)) if result is None else result

    def _gather(
        self, table: Value, source: Sequence[Index | None], indices: list[Reg], point: Point, mask: Mask
    ) -> Reg:
        """The indices are checked as whole vectors. Without gathers, the elements are then read lane by lane."""
        width = max((index.lanes for index in indices), default=1)
        extents = [extent for coordinate, extent in zip(source, table.shape) if coordinate is None]
        positions = [self._within(index, extent, mask) for index, extent in zip(indices, extents)]

        def element(positions: Iterable[Reg], point: Point, mask: Mask) -> Reg:
            given = map(self._symbol, positions, extents)
            where = tuple(next(given) if coordinate is None else at([coordinate], point)[0] for coordinate in source)
            return self.load(table, where, predicate(mask, *(extent > 0 for extent in table.shape)))

        def in_lane(number: int) -> Reg:
            own = {"@lane": number}
            return element((x.slice(number) for x in positions), substitute(point, own), substitute(mask, own))

        by_lanes = width > 1 and not self.k.hardware.gathers
        return join([in_lane(number) for number in range(width)]) if by_lanes else element(positions, point, mask)

    def checked(self, index: Reg, extent: Index) -> Index:
        """Take an index from data, counted from the end if negative. One out of range is reported, and becomes 0."""
        return self._symbol(self._within(index, extent, ()), extent)

    def _within(self, index: Reg, extent: Index, mask: Mask) -> Reg:
        k = self.k
        narrow = not k.hardware.simt and index.lanes > 1 and index.dtype.itemsize <= 4 and bounds(extent)[1] < 2**31
        signed, unsigned = (I32, U32) if narrow else (I64, U64)
        position, size = index.cast(signed), k.index(extent, signed)
        if index.dtype.kind == "i":
            position = select(position < 0, position + size, position)
        good = position.cast(unsigned) < size.cast(unsigned)
        if not self.rehearsal:
            self.arguments.note_fault(Fault.INDEX_OUT_OF_RANGE, ~good & k.holds(mask))
        return select(good, position, 0)

    def _symbol(self, position: Reg, extent: Index) -> Index:
        return self.k.symbol(position if position.lanes > 1 else position.cast(self.k.index(extent).dtype), extent)
