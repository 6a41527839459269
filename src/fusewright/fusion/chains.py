"""Linking regions that work on the same rows into one kernel.

Each workgroup takes a block of rows through every stage, and what passes between stages stays in shared memory.
Attention is a chain of a GEMM, row reductions and a GEMM, and is found by that structure alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.dtypes import F32, is_float
from fusewright.functions import Fn
from fusewright.fusion.reasons import why_not_chained
from fusewright.fusion.region import COLUMNS_PER_READ, Read, Region, operand_points, reads_behind
from fusewright.fusion.target import Target
from fusewright.graph import Stage, Value, is_fn
from fusewright.graph import primitives as p
from fusewright.graph.exponentials import path_to_weights, reduces_rows, shift_of
from fusewright.index import (
    Point,
    axes_of,
    axis_of,
    bounds,
    counter,
    flatten,
    size_hint,
    variables,
    volume,
    volume_hint,
)

MAX_STAGES = 4
DECODING_ROWS = 16  # Attention with no more queries for the same keys is bound by reading its cache.
MAX_PASSED = 1 << 26  # A chain that passes on more elements than this never runs as separate kernels.
LEAST_TILES = 12  # A Winograd convolution in one kernel needs so many tiles for each core.
OPEN_GROWTH = 4  # One kernel gains more on a larger picture than it loses on a smaller one, so open sizes count more.
REDUCING_WORK = 24  # An element of a norm takes as long as so many floating-point operations.


@dataclass(frozen=True)
class Chain:
    stages: tuple[Region, ...]
    stored: tuple[Value, ...]  # Other kernels, or the caller, need these.

    @property
    def passed(self) -> dict[Value, Region]:
        """Values that a later stage reads, each with the stage that computes it."""
        return {x: stage for stage in self.stages for x in stage.stored if any(x in s.inputs for s in self.stages)}

    @property
    def apart(self) -> list["Chain"]:
        return [Chain((stage,), tuple(stage.stored)) for stage in self.stages]

    @property
    def optional(self) -> bool:
        """Whether it may run as `apart` instead: nobody has asked for it, and memory can take what it passes on."""
        return not self.stages[0].kernels and 0 < sum(volume_hint(x.shape) for x in self.passed) <= MAX_PASSED


def row_axes(region: Region) -> int | None:
    """Return how many leading axes of the domain are rows that can be computed apart from one another."""
    match region.kind:
        case p.Contract(batch, rows, _) if is_float(region.anchors[0].dtype):
            return batch + rows
        case p.Reduce(_, axes) if axes == tuple(range(axes[0], len(region.domain))):
            return axes[0]
    return None


def split_axes(value: Value, region: Region) -> int | None:
    """Return how many leading axes of a member tell its row, if the others tell only its column."""
    rank, place = row_axes(region) or 0, region.places[value]
    rows = axes_of(region.domain)[:rank]
    for count in range(value.rank + 1):
        same_row = flatten(place.point[:count], value.shape[:count]) == flatten(rows, region.domain[:rank])
        if same_row and not place.valid and variables(*place.point[count:]).isdisjoint(_counters(rows)):
            return count
    return None


def _counters(point: Point) -> set[object]:
    return {var for var in variables(*point) if axis_of(var) is not None}


def link(regions: Sequence[Region], outputs: Sequence[Value], target: Target) -> list[Chain]:
    """List the chains in the order that they run. A chain runs where its last stage did."""
    readers: dict[Value, list[Region]] = defaultdict(list)
    for region in regions:
        for value in region.inputs:
            readers[value].append(region)
    following: dict[Region, Region] = {}
    for region in regions:
        first = min((r for value in region.stored for r in readers[value]), key=lambda r: r.key, default=None)
        linkable = first and _may_link(region, first, target.fuse) and first not in following.values()
        if first and linkable and _same_rows(region, first):
            following[region] = first

    def stored(stages: tuple[Region, ...]) -> tuple[Value, ...]:
        values = (value for stage in stages for value in stage.stored)
        return tuple(x for x in values if x in outputs or any(reader not in stages for reader in readers[x]))

    chains: dict[Region, tuple[Region, ...]] = {}
    taken: set[Region] = set()
    for region in regions:
        if region in taken:
            continue
        run = [region]
        while run[-1] in following and len(run) < MAX_STAGES:
            run.append(following[run[-1]])
        options = [tuple(run[:length]) for length in range(2, len(run) + 1)]
        legal = [
            stages for stages in options if _closed(stages, readers) and _fits(Chain(stages, stored(stages)), target)
        ]
        best = max([(region,), *legal], key=lambda stages: len(stages) if region.kernels else _saving(stages, target))
        best = _winograd(region, readers, target) or best
        chains[best[-1]] = best
        if len(best) < len(run) and run[len(best) - 1] is best[-1] and not region.kernels:
            run[len(best)].reason += why_not_chained(tuple(run[: len(best) + 1]) in legal)
        taken.update(best)

    return [Chain(chains[region], stored(chains[region])) for region in regions if region in chains]


def _winograd(first: Region, readers: dict[Value, list[Region]], target: Target) -> tuple[Region, ...]:
    """Find the stages of a Winograd convolution that starts here, unless cores had better share out its weights."""
    if not (isinstance(first.kind, p.Transform) and first.kind.opens and first.stored == first.anchors):
        return ()
    middle = _only_reader(first, readers)  # There are several if the weights had to be cut.
    last = middle and _only_reader(middle, readers)
    if not (middle and last and isinstance(op := middle.kind, p.Contract) and isinstance(last.kind, p.Transform)):
        return ()
    (lhs, weights), cores = middle.anchors[0].operands, target.hardware.cores
    groups, tiles = size_hint(lhs.shape[0]), volume_hint(lhs.shape[op.batch : op.batch + op.rows])
    growth = OPEN_GROWTH if variables(*lhs.shape) else 1
    passes_much = growth * (volume_hint(lhs.shape) + volume_hint(middle.domain)) > 2 * volume_hint(weights.shape)
    pays = (passes_much or groups >= 2 * cores) and groups * tiles * growth >= LEAST_TILES * cores
    return (first, middle, last) if pays else ()


def _only_reader(region: Region, readers: dict[Value, list[Region]]) -> Region | None:
    found = [reader for value in region.stored for reader in readers[value]]
    return found[0] if len(found) == 1 else None


def _may_link(producer: Region, consumer: Region, fuse: bool) -> bool:
    """A kernel that the user has declared links within itself, and a GEMM with a given tile stands alone."""
    if producer.kernels or consumer.kernels:
        return producer.kernels == consumer.kernels
    return fuse and not any(anchor.origin.tile for anchor in (*producer.anchors, *consumer.anchors))


def _same_rows(producer: Region, consumer: Region, and_columns: bool = False) -> bool:
    """Tell whether each row of the consumer reads only that row of the producer."""
    rank = row_axes(producer)
    if rank is None or rank != row_axes(consumer) or producer.domain[:rank] != consumer.domain[:rank]:
        return False
    reads: list[Read] = []
    for member, place in consumer.places.items():
        if isinstance(member.op, p.Contract):
            lhs, rhs = member.operands
            along_k = (counter(f"depth{axis}", extent) for axis, extent in enumerate(lhs.shape[rank:]))
            reads += [(lhs, (*place.point[:rank], *along_k)), (rhs, None)]
        else:
            reads += operand_points(member, axes_of(consumer.domain) if member in consumer.anchors else place.point)
    for value, point in reads_behind(reads, lambda x: x in consumer.inlined and x not in consumer.inputs):
        if value in consumer.inputs and value in producer.places:
            count = split_axes(value, producer)
            count = value.rank if and_columns and count is not None else count
            if count is None or point is None or point[:count] != producer.places[value].point[:count]:
                return False
    return True


def _closed(stages: tuple[Region, ...], readers: dict[Value, list[Region]]) -> bool:
    """Tell whether everything a stage stores is read either row by row inside the chain, or after it."""
    batches = {stage.kind.batch for stage in stages if isinstance(stage.kind, p.Contract)}
    return len(batches) == 1 and all(
        _same_rows(stage, reader) if reader in stages else reader.key > stages[-1].key
        for stage in stages
        for value in stage.stored
        for reader in readers[value]
    )


def _least_rows(stages: Sequence[Region], target: Target) -> int:
    """Return the fewest rows that a block can usefully have."""
    operands = (stage.anchors[0].operands[1] for stage in stages if isinstance(stage.kind, p.Contract))
    on_tensor_cores = any(target.hardware.mma(target.operand_type(x)) for x in operands)
    return 8 if on_tensor_cores else 2 if target.hardware.simt else 6


def is_flash_attention(chain: Chain, target: Target) -> bool:
    """Tell whether a chain is scores, their shifted exponentials and the sum of those, and a GEMM with them, on tensor
    cores. It then needs no room for whole rows: see `schedules.gpu.flash_attention`."""
    if [type(stage.kind) for stage in chain.stages] != [p.Contract, p.Reduce, p.Contract]:
        return False
    first, middle, last = chain.stages
    (queries, keys), (terms, values) = first.anchors[0].operands, last.anchors[0].operands
    types, rank = {target.operand_type(keys), target.operand_type(values)}, len(first.domain) - 1
    if not all(map(target.hardware.multiplies_halves, types)) or Stage.CONSTANT in (keys.stage, values.stage):
        return False
    if terms.shape != first.domain or volume(queries.shape[rank:]) not in range(1, 257) or row_axes(first) != rank:
        return False
    *wrappers, terms = path_to_weights(terms)
    path = {terms, *wrappers, *(x.operands[0] for x in wrappers)}
    if len(middle.anchors) != 2 or terms.dtype != F32 or shift_of(terms) is not middle.anchors[0]:
        return False
    whole_rows = {x for x in (*first.stored, *middle.stored) if x.shape[-1] != 1} | path
    others = [x for x in (*last.places, *last.inlined) if x not in path and x not in last.anchors]
    return (
        reduces_rows(middle.anchors[1], Fn.ADD, summed := middle.anchors[1].operands[0])
        and path_to_weights(summed)[-1] is terms
        and _scalings(path_to_weights(summed)) == _scalings(wrappers)
        and middle.domain == first.domain
        and _same_rows(first, middle, and_columns=True)
        and not any(x in whole_rows for other in others for x in other.operands)
        and whole_rows.isdisjoint([values])
        and set(middle.stored).isdisjoint(chain.stored)
    )


def _scalings(path: Sequence[Value]) -> list[Value]:
    return [value for value in path if is_fn(value, Fn.MUL)]


def _fits(chain: Chain, target: Target) -> bool:
    stages, passed, hardware = chain.stages, chain.passed, target.hardware
    rows = [volume(x.shape[split_axes(x, stage) :]) for x, stage in passed.items()]
    # A CPU makes room for rows of any length when it runs, and is only slower where they leave its cache.
    row_bytes = sum(((bounds(row)[1] if hardware.simt else size_hint(row)) + 16) * 4 for row in rows)
    arguments = sum(len(stage.inputs) + len(stage.stored) for stage in stages)
    room = hardware.shared_bytes * (0.8 if hardware.simt else 2)
    has_room = row_bytes * _least_rows(stages, target) <= room or is_flash_attention(chain, target)
    return has_room and arguments < hardware.max_arguments


def _saving(stages: tuple[Region, ...], target: Target) -> float:
    """Estimate the seconds that a chain saves in launches and trips through memory, less what it loses because only
    blocks of rows run in parallel and each of them reads all the weights."""
    hardware = target.hardware
    if len(stages) == 1:
        return 0
    if hardware.simt and not hardware.has_shared_memory:
        return -1  # Where shared memory is emulated, passing a value through it is a trip through memory too.
    rank = row_axes(stages[0]) or 0
    blocks = -(-volume_hint(stages[0].domain[:rank]) // (16 if hardware.simt else 6))
    gain = sum(2 * volume_hint(x.shape) * x.dtype.itemsize for x in Chain(stages, ()).passed) / hardware.bandwidth
    gain += hardware.launch_seconds * (len(stages) - 1)
    losses = []
    for stage in stages:
        if isinstance(stage.kind, p.Contract):
            rhs = stage.anchors[0].operands[1]
            weights = volume_hint(rhs.shape[stage.kind.batch :]) * rhs.dtype.itemsize
            if rhs.stage is Stage.CONSTANT or not stage.kind.batch:
                rereading = weights * max(blocks, hardware.cores) / hardware.bandwidth
                losses.append(rereading / (2 if hardware.simt else 1))
                if hardware.simt and target.operand_type(rhs) == F32:
                    # Room for whole rows leaves it small register tiles, at half the rate of those it has alone.
                    losses.append(2 * volume_hint(stage.domain[:rank]) * weights / rhs.dtype.itemsize / hardware.flops)
    after_norm = len(stages) == 2 and isinstance(stages[0].kind, p.Reduce)
    if hardware.simt and after_norm and isinstance(last := stages[-1].kind, p.Contract):
        # Workgroups can share out the columns instead, if each repeats the reductions.
        repeats = -(-volume_hint(stages[-1].domain[last.batch + last.rows :]) // COLUMNS_PER_READ)
        return gain - min(sum(losses), volume_hint(stages[0].domain) * repeats * REDUCING_WORK / hardware.flops)
    return gain - sum(losses)
