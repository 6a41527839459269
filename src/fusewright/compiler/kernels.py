"""From a chain and its schedule to kernel source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusewright.compiler.observers import show
from fusewright.devices.base import Device
from fusewright.devices.cache import digest_of, key_of
from fusewright.dtypes import F64, name_of
from fusewright.errors import UnsupportedError
from fusewright.fusion.chains import Chain, is_flash_attention
from fusewright.graph import Stage, Value, scalar, topological
from fusewright.graph import primitives as p
from fusewright.graph.value import is_weight
from fusewright.graph.views import varying_axes
from fusewright.index import Index, minimum, size_hint, volume
from fusewright.index.tensor_map import TensorMaps
from fusewright.kernel.ir import Kernel
from fusewright.schedules.common.arguments import Argument, Context, Weight
from fusewright.schedules.common.gemm import Gemm
from fusewright.schedules.common.schedule import Schedule
from fusewright.schedules.common.zeros import constants_keep_zeros, has_idle_terms, has_short_factors
from fusewright.schedules.gpu.flash_attention import band_of


@dataclass(frozen=True)
class KernelSource:
    name: str
    source: str
    workgroups: Index
    threads: int
    shared_bytes: Index
    arguments: tuple[Argument, ...]
    sizes: tuple[str, ...]
    images: tuple[tuple[int, str, int], ...]  # `Launch` describes these.
    tensor_maps: TensorMaps

    def moved(self, values: Mapping[Any, Any]) -> "KernelSource":
        """Return the same kernel on the values of an identical chain, or on their positions in it."""

        def move(argument: Argument) -> Any:
            if isinstance(argument, Weight):
                return replace(argument, value=values[argument.value])
            return values[argument] if isinstance(argument, Value | int) else argument

        return replace(self, arguments=tuple(map(move, self.arguments)))


class Printer(NamedTuple):
    """All that writing needs of a device."""

    description: str
    print: Callable[[Kernel], str]


def write(schedule: Schedule, device: Device | Printer) -> KernelSource:
    arguments = schedule.trace()
    kernel = arguments.k.finish(schedule.name)
    if not schedule.hardware.float64 and any(reg.dtype == F64 for reg in kernel.body.walk()):
        raise UnsupportedError(f"{device.description} has no float64; pass float32 instead")
    source = device.print(kernel)
    name = f"{kernel.name}_{digest_of(source)[:10]}"
    show(name, kernel)
    by_buffer = {buffer: argument for argument, buffer in arguments.buffers.items()}
    listed = tuple(by_buffer[buffer] for buffer in kernel.buffers)
    return KernelSource(
        name,
        source.replace(kernel.name, name, 1),
        kernel.workgroups,
        kernel.threads,
        kernel.shared_bytes,
        listed,
        kernel.sizes,
        tuple((i, b.dtype.name, b.image_width) for i, b in enumerate(kernel.buffers) if b.image_width is not None),
        tuple((kernel.buffers.index(buffer), tensor_map) for buffer, tensor_map in kernel.tensor_maps),
    )


def values_of(chain: Chain) -> list[Value]:
    computed = {value for stage in chain.stages for value in (*stage.places, *stage.inlined)}
    return topological((value for stage in chain.stages for value in stage.places), computed.__contains__)


def structure_of(chain: Chain, values: Sequence[Value], context: Context) -> str:
    """Equal for chains that differ only in which tensors they work on, such as a network's repeated layers.

    They share a kernel, so a schedule must not look behind what its chain reads, except for what is listed here.
    """
    numbers = {value: number for number, value in enumerate(values)}

    def describe(value: Value) -> object:
        roles = [(value in s.inputs, s.places.get(value), value in s.stored, value in s.inlined) for s in chain.stages]
        computed = any(value in stage.places or value in stage.inlined for stage in chain.stages)
        if computed:
            how: object = value.op, [numbers[x] for x in value.operands]
        else:
            how = scalar(value), sorted(varying_axes(value)), is_weight(value)
        strides = value.op.strides if isinstance(value.op, p.Input | p.Copy) else None
        kept = context.layouts.order(value), strides, name_of(context.stored_type(value)), value in chain.stored
        return value, value.stage, value in context.outputs, roles, how, kept, computed and value.origin.tile

    stages = [
        (stage.domain, constants_keep_zeros(stage), has_idle_terms(stage), has_short_factors(stage))
        for stage in chain.stages
    ]
    band = is_flash_attention(chain, context) and band_of(chain)
    gemms = [Gemm(stage, context) for stage in chain.stages if isinstance(stage.kind, p.Contract)]
    operands = [(x.dot, x.quantized, x.operand_type) for x in gemms]
    return key_of(stages, band, operands, list(map(describe, values)), context.precision)


def origins_of(chains: Sequence[Chain]) -> list[tuple[tuple[str, str], ...]]:
    """Find the source operators in each chain. The transposes around a convolution do not count as it."""
    computed = [
        [
            x
            for x in values_of(chain)
            if x.stage is Stage.RUN and any(x in s.places or x in s.inlined for s in chain.stages)
        ]
        for chain in chains
    ]
    working = {x.origin for values in computed for x in values if not isinstance(x.op, p.View | p.Copy)}

    def credited(values: list[Value]) -> tuple[tuple[str, str], ...]:
        own = [x for x in values if not isinstance(x.op, p.View) or x.origin not in working]
        origins = (origin for x in own for origin in x.origin.merged or [x.origin])
        return tuple(dict.fromkeys((origin.op, origin.name) for origin in origins if origin.op))

    return list(map(credited, computed))


def label_of(argument: Argument) -> str:
    """Name a tensor as the user's model does: by the node that computes it, or the stored tensors it is made of."""
    if not isinstance(argument, Weight):
        return argument.origin.name if isinstance(argument, Value) else ""
    stored = {x: size_hint(volume(x.shape)) for x in topological([argument.value]) if isinstance(x.op, p.Constant)}
    names = dict.fromkeys(x.origin.name for x, size in stored.items() if size == max(stored.values()))
    return ", ".join(filter(None, names)) or argument.value.origin.name


def elements_used(value: Value, chain: Chain) -> Index:
    """A kernel uses all the elements of its tensors, except of a table that it only picks from."""
    readers = [x for stage in chain.stages for x in (*stage.places, *stage.inlined) if value in x.operands]
    if readers and all(isinstance(x.op, p.Gather) for x in readers):
        return minimum(volume(value.shape), sum(volume(x.shape) for x in readers))
    return volume(value.shape)


def arithmetic_of(chain: Chain) -> Index:
    """Floating-point operations, counting only what anchors do."""
    total: Index = 0
    for anchor in (anchor for stage in chain.stages for anchor in stage.anchors):
        operand = anchor.operands[0]
        if isinstance(anchor.op, p.Contract):
            total += 2 * volume(operand.shape) * volume(anchor.shape[anchor.op.batch + anchor.op.rows :])
        elif isinstance(anchor.op, p.Reduce):
            total += 2 * volume(operand.shape)
    return total
