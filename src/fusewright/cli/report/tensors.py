"""What a plan's tensors are to the user of the model, and the memory that they take."""

from collections.abc import Mapping

from fusewright.api.model import Model
from fusewright.api.plan import NamedTensor, PlanInfo
from fusewright.cli.text import size, typed
from fusewright.devices.base import Role
from fusewright.dtypes import Array

WRITTEN = Role.WORKSPACE, Role.OUTPUT


def kind_of(tensor: NamedTensor, model: Model) -> str:
    """The inputs and outputs of a segment are the model's only if they have its names."""
    if tensor.role is Role.WEIGHT:
        return "weight"
    if tensor.role is Role.INPUT and tensor.name in model.inputs:
        return "input"
    return "output" if tensor.role is Role.OUTPUT and tensor.name in model.outputs else "intermediate"


def type_of(tensor: NamedTensor) -> str:
    return typed(tensor.spec.dtype, tensor.spec.shape) if tensor.spec else size(tensor.size)


def memory_of(model: Model, inputs: Mapping[str, Array], plan: PlanInfo) -> dict[str, int]:
    """Count the bytes by purpose. The weights are counted as the kernels read them, after folding and conversion."""
    outputs = {x.name: x.size for x in plan.tensors if kind_of(x, model) == "output"}
    passed = {x.name: x.size for x in plan.tensors if x.role is Role.OUTPUT and x.name not in outputs}
    return {
        "weights": plan.weight_bytes,
        "workspace": plan.workspace_bytes,
        **({"passed between host steps": sum(passed.values())} if passed else {}),
        "inputs": sum(array.nbytes for array in inputs.values()),
        "outputs": sum(outputs.values()),
    }
