"""Sliding windows on a CPU: pools, and convolutions whose results each read only a few channels.

The lanes lie on the channels, and a tile of neighbouring pixels stays in registers. One row of the window is unrolled,
so that the tile's pixels share its loads. Padding is never read: taps that fall on it are left out.

    image row     p0 p1 p2 p3 p4 p5       Each pixel is a vector of channels. With 3 taps, p2 is loaded once
    accumulators     a1 a2 a3 a4          and goes into a1, a2 and a3.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from fusewright.dtypes import I16, arithmetic
from fusewright.functions import Fn, identity
from fusewright.fusion.region import Region, is_folded
from fusewright.graph import Stage, Value
from fusewright.graph import primitives as p
from fusewright.graph.value import is_fn
from fusewright.graph.views import beneath_views
from fusewright.index import (
    Index,
    Mask,
    Point,
    Shape,
    Var,
    at,
    axes_in,
    axes_of,
    axis_of,
    ceil_div,
    flatten,
    impossible,
    maximum,
    minimum,
    size_hint,
    specialise,
    unflatten,
    unproven,
    volume,
    volume_hint,
)
from fusewright.index.expr import from_terms, terms_of
from fusewright.kernel.builder import Builder, lane
from fusewright.kernel.ir import Reg
from fusewright.kernel.ops import Op
from fusewright.schedules.common.access import Access, Location
from fusewright.schedules.common.accumulator import Accumulator
from fusewright.schedules.common.arguments import Arguments, Context, Packing, Weight
from fusewright.schedules.common.reduction import Axes, Coordinates
from fusewright.schedules.common.schedule import Schedule, nest, steps
from fusewright.schedules.common.zeros import constants_keep_zeros, has_short_factors
from fusewright.schedules.cpu.pointwise import TASKS_PER_CORE, places_of_task, rows_per_task

MOST_TERMS = 8192  # A window is summed in one go, as a GEMM of no greater K is.
MOST_TAPS = 16  # The unrolled row has at most this many.
OPEN_TILE, SHORT_TILE = 10, 3  # These are the pixels in the tiles of a line whose length is open.
MOST_TILE_KINDS = 5  # Each is a copy of the kernel's body.


@dataclass(frozen=True)
class Reading:
    """How a reduction's terms come from an image. Indices are over the region's domain."""

    patches: Value  # This is the outermost view of the image.
    image: Value
    point: Point
    slides: bool  # The views include windows.
    valid: Mask  # Elsewhere, the term leaves the accumulator as it is.

    @staticmethod
    def of(region: Region) -> "Reading":
        (anchor,) = region.anchors
        assert isinstance(anchor.op, p.Reduce)
        patches, neutral = anchor.operands[0], identity(anchor.op.fn, anchor.dtype)
        while patches not in region.inputs and (
            is_fn(patches, Fn.CAST) or (neutral == 0 and _is_weighted(patches, region) and anchor.op.fn is Fn.ADD)
        ):
            if patches.operands[0].dtype.kind != patches.dtype.kind and neutral != 0:
                break
            patches = patches.operands[0]
        image, point, slides, valid = patches, axes_of(region.domain), False, Mask()
        while (
            isinstance(op := image.op, p.View) and image not in region.inputs and (not op.valid or op.fill == neutral)
        ):
            image, point, valid = image.operands[0], at(op.source, point), valid + at(op.valid, point)
            slides |= isinstance(op, p.Windows)
        return Reading(patches, image, point, slides, unproven(valid))


def _is_weighted(value: Value, region: Region) -> bool:
    by_constant = is_fn(value, Fn.MUL) and beneath_views(value.operands[1]).stage is Stage.CONSTANT
    return by_constant and constants_keep_zeros(region)


@dataclass(frozen=True)
class Stencil(Schedule):
    region: Region
    axes: Axes
    reading: Reading
    tap_axes: tuple[int]  # This reduced axis is unrolled.
    pixels: int  # A tile has this many.
    parts: int  # The channels are cut into this many, which different tasks may take.

    @cached_property
    def in_16_bits(self) -> bool:
        """Whether the filters are kept so. A vector of them then makes two of accumulators."""
        return self.hardware.multiplies_long and has_short_factors(self.region)

    @property
    def lanes(self) -> int:
        if self.in_16_bits:
            return self.hardware.lanes(I16)
        return self.hardware.vector_bytes // max(4, arithmetic(self.region.anchors[0].dtype).itemsize)

    @property
    def width(self) -> Index:
        return self.axes.size(self.axes.kept[-2:-1])

    @property
    def channels(self) -> int:
        return specialise(self.axes.size(self.axes.kept[-1:]))

    @property
    def taps(self) -> int:
        return specialise(self.axes.size(self.tap_axes))

    @property
    def grid(self) -> Shape:
        return *self.axes.shape(self.axes.kept[:-2]), self.parts

    @cached_property
    def line_steps(self) -> Index:
        return self.width * -(-self.channels // self.lanes // self.parts) * size_hint(self.axes.size(self.axes.reduced))

    @cached_property
    def places_each(self) -> Index:
        """The cores get about equally many."""
        places, cores = volume(self.grid), self.hardware.cores
        least = rows_per_task(places, self.line_steps, self.context)
        if not (isinstance(places, int) and isinstance(least, int)):
            return least
        return min(range(least, 2 * least), key=lambda share: -(-places // (share * cores)) * share)

    def seconds(self) -> float:
        return self.waves * size_hint(self.places_each * self.line_steps) * 2e-10

    @cached_property
    def sideways(self) -> Mask:
        """The conditions for padding on the left and on the right."""
        return tuple(c for c in self.reading.valid if axes_in(c) & {self.axes.kept[-2], *self.tap_axes})

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """A line as runs of like tiles: the first pixel, the number of tiles, and their size."""
        width = specialise(self.width)

        def kind(first: int) -> int | None:
            (tap,), pixel = self.tap_axes, self.axes.kept[-2]
            corners = product((first, first + self.pixels - 1), (0, self.taps - 1))
            padded = any(unproven(at(self.sideways, self.axes.point({pixel: i, tap: j}))) for i, j in corners)
            return first if first + self.pixels > width or padded else None

        starts = [list(run) for _, run in groupby(range(0, width, self.pixels), kind)]
        return [(run[0], len(run), min(self.pixels, width - run[0])) for run in starts]

    def tiles(self, k: Builder) -> Iterator[tuple[Index, int, bool]]:
        """Loop over a line, giving each tile's first pixel, its size, and whether its taps must be checked for padding.

        A line of open length has whole tiles where it needs no padding, then short ones, and single pixels."""
        if isinstance(self.width, int):
            for start, tiles, size in self.runs:
                yield from ((start + tile * size, size, False) for tile in k.loop(tiles))
            return
        first, end = map(k.opaque, self.unpadded)
        inner = k.opaque(maximum(end - first, 0))
        covered: Index = 0
        for size in (self.pixels, SHORT_TILE):
            count = k.opaque(maximum(inner - covered, 0) // size)
            yield from ((first + covered + tile * size, size, False) for tile in k.loop(count))
            covered = k.opaque(covered + count * size)
        for i in k.loop(self.width - covered):
            yield k.below(i + covered * minimum(maximum(i + 1 - first, 0), 1), self.width), 1, True

    @property
    def unpadded(self) -> tuple[Index, Index]:
        """The first pixel of a line whose window holds no padding, and the end of those."""
        (tap,), pixel = self.tap_axes, self.axes.kept[-2]
        first: Index = 0
        end = self.width
        for margin, j in product(self.sideways, (0, self.taps - 1)):
            start, second = (at([margin], self.axes.point({pixel: i, tap: j}))[0] for i in (0, 1))
            if (step := specialise(second - start)) > 0:
                first = maximum(first, ceil_div(-start, step))
            else:
                end = minimum(end, start // -step + 1 if step else maximum(start + 1, 0) * self.width)
        return first, end

    def emit(self, k: Builder, arguments: Arguments) -> None:
        access, (*outer, pixel, channel) = Access(arguments, self.region), self.axes.kept
        access.set_aside |= {x: self.packed(x, arguments) for x in self.region.inputs if self.is_filter(x)}
        piece = self.channels // self.parts
        for place in places_of_task(k, volume(self.grid), self.places_each):
            *line, part = unflatten(place, self.grid)
            for first, size, checked in self.tiles(k):
                for start, lanes in steps(k, piece, self.lanes):
                    where = dict(zip(outer, line)) | {channel: part * piece + start + lane(specialise(lanes))}
                    pixels = [where | {pixel: first + j} for j in range(size)]
                    self.finish(access, pixels, self.totals(k, access, pixels, specialise(lanes), checked))

    def is_filter(self, value: Value) -> bool:
        return is_folded(value) and value.shape[-1:] == (self.channels,) and volume(value.shape) != self.channels

    def packed(self, filters: Value, arguments: Arguments) -> Location:
        """The taps of one vector of channels lie together. A row apart, they would compete for a few cache sets."""
        taps = filters.shape[:-1]
        packing = Packing((), specialise(volume(taps)), self.channels, self.lanes)
        terms = self.region.anchors[0].operands[0]
        short = self.in_16_bits and beneath_views(filters) is beneath_views(terms.operands[1])
        buffer = arguments.buffer(Weight(filters, I16 if short else filters.dtype, packing))
        return Location(buffer, lambda point: packing.address((), flatten(point[:-1], taps), point[-1]))

    def rows(self, k: Builder, where: Coordinates) -> Iterator[Coordinates]:
        """Loop over the rows of the window that are not padding."""
        axes, conditions = self.axes, [c for c in self.reading.valid if c not in self.sideways]
        looped = [axis for axis in axes.reduced if axis not in self.tap_axes]
        padded = [axis for axis in looped if axis in axes_in(*conditions)]
        others = [axis for axis in looped if axis not in padded]
        for outer in nest(k, axes.shape(padded)):
            row = dict(zip(padded, outer))
            for present in k.cases((at(conditions, axes.point(where | row)), row)):
                yield from (present | dict(zip(others, inner)) for inner in nest(k, axes.shape(others)))

    def totals(self, k: Builder, access: Access, pixels: list[Coordinates], lanes: int, checked: bool) -> list[Reg]:
        """The image's pixels are taken from left to right, so that one register holds them all in turn."""
        (anchor,), reading = self.region.anchors, self.reading
        totals = [Accumulator(k, anchor, lanes) for _ in pixels]
        for row in self.rows(k, pixels[0]):
            readers: dict[Point, list[tuple[Accumulator, Point]]] = defaultdict(list)
            for (where, total), tap in product(zip(pixels, totals), range(self.taps)):
                point = self.axes.point(where | row | {self.tap_axes[0]: tap})
                if not impossible(at(self.sideways, point)):
                    readers[at(reading.point, point)].append((total, point))
            for pixel, uses in readers.items():
                with k.when(at(self.sideways, uses[0][1]) if checked else ()):
                    element = access.load(reading.image, pixel).splat(lanes)
                    for total, point in uses:
                        total.add(access.load(anchor.operands[0], point, (), {reading.patches: element}))
                    k.here(Op.KEEP_ALIVE, (element,))  # Otherwise LLVM reuses its register, and spills accumulators.
        return [total.result for total in totals]

    def finish(self, access: Access, pixels: list[Coordinates], totals: list[Reg]) -> None:
        for where, total in zip(pixels, totals):
            access.store(access.results(self.axes.point(where), {self.region.anchors[0]: total}, ()))


def stencils(region: Region, context: Context) -> list[Stencil]:
    """The region must reduce windows that slide along a line, with the channels innermost."""
    hardware = context.hardware
    if len(region.anchors) != 1 or not isinstance(region.kind, p.Reduce):
        return []
    axes, reading = Axes.of(region, context), Reading.of(region)
    if not reading.slides or len(axes.kept) < 2 or axes.innermost != axes.kept[-1] or not axes.reduced:
        return []
    if isinstance(reading.image.op, p.View) and reading.image not in region.inputs:  # Its padding has to be read.
        return []
    *_, pixel, channel = axes.kept
    sliding = axes_in(*(x for x in reading.point if pixel in axes_in(x))) - {pixel}
    if len(sliding) != 1 or (tap := sliding.pop()) not in axes.reduced:
        return []
    width, channels, taps, terms = *axes.shape((pixel, channel, tap)), axes.size(axes.reduced)
    if not (isinstance(channels, int) and width * channels):
        return []
    if taps not in range(1, MOST_TAPS + 1) or terms not in range(1, MOST_TERMS):
        return []
    if any(axes_in(*region.places[x].point) & {*axes.reduced} for x in region.stored):
        return []
    if any(axes_in(c) & {pixel, tap, channel} and not _is_linear(c, {pixel, tap}) for c in reading.valid):
        return []
    most = min(12, max(7, hardware.registers - 2 - specialise(taps)))
    pixels = -(-width // -(-width // most)) if isinstance(width, int) else min(most, OPEN_TILE)
    whole = Stencil(context, region, axes, reading, (tap,), pixels, 1)
    if (isinstance(width, int) and len(whole.runs) > MOST_TILE_KINDS) or channels < whole.lanes:
        return []
    # Few lines cannot be shared out evenly.
    lines, wanted = volume_hint(whole.grid), TASKS_PER_CORE * hardware.cores
    counts = [n for n in range(1, wanted + 1) if n == 1 or channels % (2 * whole.lanes * n) == 0]
    parts = min(counts, key=lambda n: (-(-lines * n // hardware.cores) + 0.1) / n * (1 + 0.02 * n))
    return [Stencil(context, region, axes, reading, (tap,), whole.pixels, parts)]


def _is_linear(condition: Index, axes: set[int]) -> bool:
    """Tell whether it is a weighted sum of these axes' coordinates and of sizes, with its extremes in the corners."""
    moving = (monomial for monomial in terms_of(condition) if axes_in(from_terms({monomial: 1})))
    return all(len(own) == 1 and isinstance(own[0], Var) and axis_of(own[0]) in axes for own in moving)
