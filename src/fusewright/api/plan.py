"""What `Model.plan` returns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from fusewright.devices.base import Device, Role, Spec
from fusewright.dtypes import DType, as_dtype
from fusewright.runtime.dispatcher import Binding
from fusewright.runtime.plan import Step
from fusewright.runtime.signature import value_of


class LaunchSize(NamedTuple):
    grid: tuple[int, ...]  # This counts the workgroups, which are tasks on a CPU.
    group: tuple[int, ...]  # This counts the threads of a workgroup.


@dataclass(frozen=True)
class KernelInfo:
    name: str
    ops: tuple[str, ...]  # These are the types of the source operators that were fused into the kernel.
    nodes: tuple[str, ...]  # These are the names of those operators.
    source: str = field(repr=False)
    launch: LaunchSize
    reason: str  # This says why the kernel is not part of an earlier one.
    turns: int  # Loops launch the kernel this many times in one run.
    flops: int  # This and `bytes` cover all of those launches.
    bytes: int
    inputs: tuple[int, ...]  # The kernel reads these of its segment's inputs.
    outputs: tuple[int, ...]  # It writes these of its segment's outputs.
    dtypes: tuple[DType, ...]  # The tensors that it reads and writes have these types.
    segment: int  # Host steps lie between kernels of different segments.


@dataclass(frozen=True)
class AuxiliaryInfo:
    shape: tuple[int, ...]
    dtype: DType
    size: int
    alignment: int
    offset: int
    kernels: tuple[int, ...]  # These kernels use the tensor, and the first writes it.


@dataclass(frozen=True)
class NamedTensor:
    name: str  # This is the tensor's name in the model. An intermediate is named after the node that computes it.
    role: Role  # Inputs and outputs are those of the tensor's segment.
    size: int
    spec: Spec | None  # A weight has none, since it lies in whatever order its kernel reads.
    kernels: tuple[int, ...]  # These use the tensor. Unless it is an input or a weight, the first writes it.


@dataclass(frozen=True)
class PlanInfo:
    kernels: list[KernelInfo]
    auxiliary: list[AuxiliaryInfo]
    workspace_bytes: int
    tensors: list[NamedTensor]  # The kernels read and write no others.

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors if tensor.role is Role.WEIGHT)

    @property
    def operators(self) -> int:
        """How many source operators take part in a kernel. The others were folded away."""
        return len({node for kernel in self.kernels for node in zip(kernel.ops, kernel.nodes)})

    def boundary(self, number: int) -> str:
        """Tell why a kernel is not part of an earlier one."""
        if not number:
            return "it is the first kernel"
        kernel = self.kernels[number]
        if self.kernels[number - 1].segment == kernel.segment:
            return kernel.reason
        first = f"{kernel.ops[0]} {kernel.nodes[0]!r}" if kernel.ops else "it"
        return f"{first} follows a step on the host, which reads a size or a condition that earlier kernels compute"


def describe(bindings: Sequence[Binding], device: Device) -> PlanInfo:
    """A model with host steps has several bindings, which take turns in one workspace."""
    kernels: list[KernelInfo] = []
    auxiliary = []
    tensors: dict[object, NamedTensor] = {}
    for segment, binding in enumerate(bindings):
        plan, sizes = binding.plan, binding.sizes
        users: dict[tuple[int, int], list[int]] = defaultdict(list)  # The key is a tensor's number and offset.
        running = (step for step in plan.steps if value_of(step.workgroups, sizes) > 0)
        for step, launch in zip(running, binding.job.launches):
            for (role, number), operand in zip(step.buffers, launch.buffers):
                if role is Role.WORKSPACE:
                    users[number, operand.where].append(len(kernels))
            for key, tensor in _tensors(step, binding, segment):
                earlier = tensors.get(key, tensor)
                tensors[key] = replace(earlier, kernels=(*earlier.kernels, len(kernels)))
            kernels.append(_kernel(step, binding, device, segment))
        for (number, offset), own in users.items():
            spec = plan.auxiliary[number].spec(sizes)
            auxiliary.append(AuxiliaryInfo(*spec, spec.nbytes, device.alignment, offset, tuple(own)))
    workspace_bytes = max((binding.job.workspace_bytes for binding in bindings), default=0)
    return PlanInfo(kernels, auxiliary, workspace_bytes, list(tensors.values()))


def _tensors(step: Step, binding: Binding, segment: int) -> Iterator[tuple[object, NamedTensor]]:
    """Yield each tensor of a step, after what tells it from others. Segments share their weights."""
    plan, source, weights = binding.plan, binding.source, iter(step.weight_bytes)
    for (role, number), label in zip(step.buffers, step.labels):
        if role is Role.WEIGHT:
            yield plan.weights[number], NamedTensor(label, role, next(weights), None, ())
            continue
        if role is Role.INPUT:
            key, kind = list(source.inputs)[number], plan.inputs[number]
            label = source.input_labels.get(key, key)
        elif role is Role.OUTPUT:
            key, kind = list(plan.outputs.items())[number]
            label = source.labels.get(key.partition(".")[0], key)
        elif role is Role.WORKSPACE:
            kind = plan.auxiliary[number]
        else:
            continue
        yield (segment, role, number), NamedTensor(label, role, (spec := kind.spec(binding.sizes)).nbytes, spec, ())


def _kernel(step: Step, binding: Binding, device: Device, segment: int) -> KernelInfo:
    plan, sizes = binding.plan, binding.sizes
    tensors = {Role.INPUT: plan.inputs, Role.WORKSPACE: plan.auxiliary, Role.OUTPUT: tuple(plan.outputs.values())}
    dtypes = dict.fromkeys(tensors[role][number].dtype for role, number in step.buffers if role in tensors)
    iterations = prod(value_of(loop.trips, sizes) for loop in step.loops if not loop.stops)
    return KernelInfo(
        name=step.kernel,
        ops=tuple(op for op, _ in step.origins),
        nodes=tuple(name for _, name in step.origins),
        source=device.prelude + plan.sources[step.kernel],
        launch=LaunchSize((value_of(step.workgroups, sizes),), (step.threads,)),
        reason=step.reason,
        turns=iterations,
        flops=value_of(step.flops, sizes) * iterations,
        bytes=value_of(step.bytes, sizes) * iterations,
        inputs=_numbers(step, Role.INPUT),
        outputs=_numbers(step, Role.OUTPUT),
        dtypes=tuple(map(as_dtype, dtypes)),
        segment=segment,
    )


def _numbers(step: Step, wanted: Role) -> tuple[int, ...]:
    return tuple(number for role, number in step.buffers if role is wanted)
