"""What the search box finds: every node and tensor of the model, and what has become of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.api.model import Model
from fusewright.api.plan import PlanInfo
from fusewright.cli.report.tensors import kind_of
from fusewright.graph import Stage
from fusewright.runtime.source import NodeInfo

IN_KERNEL = "in a kernel"
CONSTANT = "folded into constants"
FROM_SIZES = "folded: it follows from the sizes"
MERGED = "folded into its neighbours, as it takes no work of its own"
ON_HOST = "on the host"
NOT_TAKEN = "in a branch or a loop that these inputs do not run"
UNUSED = "dropped, as no output needs it"


class Entry(NamedTuple):
    name: str
    kind: str  # This is an operator's type, or "input" or "output".
    fate: str
    kernels: Sequence[int]  # These hold the operator or, if none does, use its results.
    results: Sequence[str] = ()  # These name the tensors that it gives.


def node_entries(model: Model, plan: PlanInfo) -> list[Entry]:
    held: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, kernel in enumerate(plan.kernels):
        for op, name in zip(kernel.ops, kernel.nodes):
            held[op, name].append(number)
    nodes = model.source.nodes()
    running = {node.parent for node in nodes if (node.op, node.name) in held} | {""}
    readers: dict[str, set[int]] = defaultdict(set)  # This has the kernels that each tensor reaches first.
    entries: dict[object, Entry] = {}
    for node in reversed(nodes):
        kernels = held.get((node.op, node.name)) or sorted(set[int]().union(*(readers[x] for x in node.outputs)))
        for name in node.inputs:
            readers[name].update(kernels)
        fate = IN_KERNEL if (node.op, node.name) in held and not node.on_host else _fate(node, running)
        # An operator may have several stages here, of which the last has its outputs.
        entries.setdefault((node.op, node.name), Entry(node.name, node.op, fate, kernels, node.outputs))
    unlisted = [
        Entry(name, op, IN_KERNEL, kernels) for (op, name), kernels in held.items() if (op, name) not in entries
    ]
    return [*reversed(entries.values()), *unlisted]


def _fate(node: NodeInfo, running: set[str]) -> str:
    if node.on_host:
        return ON_HOST
    if node.stage is not Stage.RUN:
        return {None: UNUSED, Stage.CONSTANT: CONSTANT, Stage.SIZES: FROM_SIZES}[node.stage]
    return MERGED if node.parent in running else NOT_TAKEN


def end_entries(model: Model, plan: PlanInfo) -> Iterator[Entry]:
    users: dict[tuple[str, str], list[int]] = defaultdict(list)
    for tensor in plan.tensors:
        users[kind_of(tensor, model), tensor.name] += tensor.kernels
    for kind, names, verb in (("input", model.inputs, "read"), ("output", model.outputs, "written")):
        for name in names:
            kernels = users[kind, name]
            yield Entry(name, kind, f"{verb} by {'a' if kernels else 'no'} kernel", kernels)
