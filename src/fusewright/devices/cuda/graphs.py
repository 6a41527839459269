"""CUDA graphs. One bakes in its addresses, yet callers bring new buffers."""

import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fusewright.devices.base import Job, Launch, Role
from fusewright.devices.cuda.context import beside_captures
from fusewright.devices.cuda.driver import check, cu
from fusewright.devices.cuda.tensor_maps import MAP_BYTES, encode
from fusewright.machines.hardware import Hardware

Addresses = tuple[int, ...]  # The slots are the word for faults, the workspace, the inputs and the outputs.
FAULTS, WORKSPACE, FIRST_INPUT = range(3)
MOST_GRAPHS = 4  # One job keeps at most this many.
LEAST_CARVEOUT = 28  # This is a percentage. On an H100, MobileNetV2 takes 74 us with it and 82 us without.
_CARVEOUT = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
BORROWED_RUNS = 4  # Patching a graph this often takes about as long as making one.
FEW_PATCHES = 8  # Patching no more nodes is not worth a graph. A decoder's token comes from two buffers in turn.


class KernelNode:
    """The arguments of one launch."""

    def __init__(self, launch: Launch, inputs: int) -> None:
        slots = {Role.FAULTS: FAULTS, Role.INPUT: FIRST_INPUT, Role.OUTPUT: FIRST_INPUT + inputs}
        self.values = np.array([0] * len(launch.buffers) + [*launch.sizes], np.int64)
        # Each position has a slot, and an offset from that slot's address.
        self.movable: dict[int, tuple[int, int]] = {}
        for position, (role, where, *_) in enumerate(launch.buffers):
            if role is Role.WEIGHT:
                self.values[position] = where.address
            else:
                self.movable[position] = (WORKSPACE, where) if role is Role.WORKSPACE else (slots[role] + where, 0)
        self.slots = {slot for slot, _ in self.movable.values()}
        self._tensor_maps, self._encoded = launch.tensor_maps, np.empty((len(launch.tensor_maps), MAP_BYTES), np.uint8)
        places = (x.ctypes.data + x.strides[0] * np.arange(len(x)) for x in (self.values, self._encoded))
        self._pointers = np.concatenate(list(places))
        self._table: int = self._pointers.ctypes.data
        self._parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = launch.function.handle, self._table
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.workgroups, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
        parameters.sharedMemBytes = launch.shared_bytes

    def resize(self, launch: Launch) -> None:
        self.values[len(launch.buffers) :], self._parameters.gridDimX = launch.sizes, launch.workgroups
        self._tensor_maps = launch.tensor_maps

    def arguments(self, addresses: Addresses) -> int:
        for position, (slot, offset) in self.movable.items():
            self.values[position] = addresses[slot] + offset
        for number, (position, tensor_map) in enumerate(self._tensor_maps):
            encode(tensor_map, int(self.values[position]), self._encoded[number].ctypes.data)
        return self._table

    def parameters(self, addresses: Addresses) -> Any:
        self.arguments(addresses)
        return self._parameters


def _add_in_order(
    graph: Any, after: list[Any], parameters: Sequence[Any], launches: Sequence[Launch], hardware: Hardware
) -> list[Any]:
    """Add the nodes of consecutive launches. Where the device can, each starts when the one before says so."""
    edge = cu.CUgraphEdgeData()
    if hardware.dependent_launch:
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    handles = [check(cu.cuGraphAddKernelNode(graph, after, len(after), own)) for own in parameters[:1]]
    handles += [check(cu.cuGraphAddKernelNode(graph, None, 0, own)) for own in parameters[1:]]
    for handle, percent in zip(handles, carveouts(launches, hardware)):
        (value := cu.CUkernelNodeAttrValue()).sharedMemCarveout = percent
        check(cu.cuGraphKernelNodeSetAttribute(handle, _CARVEOUT, value))
    for earlier, later in pairwise(handles):
        check(cu.cuGraphAddDependencies(graph, [earlier], [later], [edge], 1))
    return handles


def add_to_capture(job: Job, addresses: Addresses, hardware: Hardware, stream: int) -> None:
    """A stream that is being captured takes no launch of a graph, but the graph it is captured into takes nodes."""
    _, _, graph, after, *_ = check(cu.cuStreamGetCaptureInfo(stream))
    nodes = [KernelNode(launch, len(job.inputs)) for launch in job.launches]
    if handles := _add_in_order(graph, list(after), [n.parameters(addresses) for n in nodes], job.launches, hardware):
        instead = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        check(cu.cuStreamUpdateCaptureDependencies(stream, handles[-1:], None, 1, instead))


class GraphExec:
    """Launches, ready to run as one."""

    def __init__(self, launches: Sequence[Launch], inputs: int, addresses: Addresses, hardware: Hardware) -> None:
        self.addresses, self.launches = addresses, launches
        self.nodes = [KernelNode(launch, inputs) for launch in launches]
        graph = check(cu.cuGraphCreate(0))
        self.handles = _add_in_order(graph, [], [n.parameters(addresses) for n in self.nodes], launches, hardware)
        self.users = [[i for i, node in enumerate(self.nodes) if slot in node.slots] for slot in range(len(addresses))]
        self.executable = check(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, _destroy, graph, self.executable).atexit = False

    def move(self, addresses: Addresses, launches: Sequence[Launch]) -> int:
        """Patch and count the nodes whose addresses or sizes have changed. Launches under way keep the old ones."""
        changed = {i for old, new, users in zip(self.addresses, addresses, self.users) if old != new for i in users}
        for i, launch in enumerate(() if launches is self.launches else launches):
            if launch is not self.launches[i]:
                self.nodes[i].resize(launch)
                changed.add(i)
        for i in changed:
            check(
                cu.cuGraphExecKernelNodeSetParams(self.executable, self.handles[i], self.nodes[i].parameters(addresses))
            )
        self.addresses, self.launches = addresses, launches
        return len(changed)


def carveouts(launches: Sequence[Launch], hardware: Hardware) -> list[int]:
    """Choose for each launch the percentage of an SM's memory that is to be shared memory rather than cache.

    An SM can change that only while idle. Left to the driver it differs from kernel to kernel, and the workgroups of
    one that starts early then crowd onto the few idle SMs. So all kernels that need little ask for the same.
    """
    if not hardware.dependent_launch:
        return []
    needs = (min(-(-x.workgroups // hardware.cores), 2048 // x.threads) * (x.shared_bytes + 1024) for x in launches)
    return [min(100, max(LEAST_CARVEOUT, -(-100 * need // hardware.shared_bytes))) for need in needs]


def _destroy(graph: Any, executable: Any) -> None:
    with beside_captures():
        cu.cuGraphExecDestroy(executable)
        cu.cuGraphDestroy(graph)


class Graphs:
    """A few graphs of one job. Callers' addresses tend to recur in a short cycle, and then none needs patching.

    Sizes often do not recur at all, so jobs that resemble each other share one graph for their first runs.
    """

    def __init__(self, job: Job, hardware: Hardware, like: "Graphs | None" = None) -> None:
        self.job, self.hardware = job, hardware
        self.runs_to_borrow = BORROWED_RUNS * any(x.sizes for x in job.launches)
        self.lock: threading.Lock = like.lock if like else threading.Lock()
        self.shared: list[GraphExec] = like.shared if like else []
        self.recent: dict[Addresses, GraphExec] = {}

    def launch(self, addresses: Addresses, stream: int) -> None:
        with self.lock:
            graph = self._borrowed(addresses) if self.runs_to_borrow else self._own(addresses)
            check(cu.cuGraphLaunch(graph.executable, stream))

    def _borrowed(self, addresses: Addresses) -> GraphExec:
        if not self.shared:
            self.shared.append(GraphExec(self.job.launches, len(self.job.inputs), addresses, self.hardware))
        graph = self.shared[0]
        was_lent = graph.launches is not self.job.launches
        self.runs_to_borrow -= graph.move(addresses, self.job.launches) > FEW_PATCHES or was_lent
        return graph

    def _own(self, addresses: Addresses) -> GraphExec:
        if (graph := self.recent.pop(addresses, None)) is None:
            if len(self.recent) < MOST_GRAPHS:
                graph = GraphExec(self.job.launches, len(self.job.inputs), addresses, self.hardware)
            else:
                graph = self.recent.pop(next(iter(self.recent)))
                graph.move(addresses, self.job.launches)
        self.recent[addresses] = graph
        return graph
