"""What `Model.plan` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.devices.base import Device
from fusewright.dtypes import DType
from fusewright.runtime.function import Binding
from fusewright.runtime.plan import value_of
from fusewright.runtime.workspace import pack


class LaunchSize(NamedTuple):
    grid: tuple[int, ...]  # work-groups; on a CPU, tasks
    group: tuple[int, ...]  # threads in each


@dataclass(frozen=True)
class KernelInfo:
    name: str
    ops: tuple[str, ...]  # the types of the source operators fused into it
    nodes: tuple[str, ...]  # and their names
    source: str
    launch: LaunchSize
    reason: str  # why it is not part of an earlier kernel
    flops: int
    bytes: int


@dataclass(frozen=True)
class AuxiliaryInfo:
    shape: tuple[int, ...]
    dtype: DType
    size: int
    alignment: int
    offset: int


@dataclass(frozen=True)
class PlanInfo:
    kernels: list[KernelInfo]
    auxiliary: list[AuxiliaryInfo]
    workspace_bytes: int


def describe(bindings: Sequence[Binding], device: Device) -> PlanInfo:
    """A model with host steps has several bindings, which take turns in one workspace."""
    kernels, auxiliary = [], []
    for binding in bindings:
        plan, sizes = binding.plan, binding.sizes
        for step in plan.steps:
            if (groups := value_of(step.groups, sizes)) > 0:
                ops, nodes = (tuple(origin[i] for origin in step.origins) for i in (0, 1))
                source, launch = device.prelude + plan.sources[step.kernel], LaunchSize((groups,), (step.threads,))
                work = value_of(step.flops, sizes), value_of(step.bytes, sizes)
                kernels.append(KernelInfo(step.kernel, ops, nodes, source, launch, step.reason, *work))
        specs = [tensor.spec(sizes) for tensor in plan.auxiliary]
        offsets, _ = pack(plan.steps, [spec.nbytes for spec in specs])
        auxiliary += [AuxiliaryInfo(*spec, spec.nbytes, device.alignment, at) for spec, at in zip(specs, offsets)]
    return PlanInfo(kernels, auxiliary, max((binding.job.workspace_bytes for binding in bindings), default=0))
