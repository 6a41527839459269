"""CUDA graphs. One bakes in its addresses, yet callers bring new buffers."""

import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fusewright.devices.base import Job, Launch, Role
from fusewright.devices.cuda.driver import check, cu

Addresses = tuple[int, ...]  # by slot: the word for faults, the workspace, the inputs, the outputs
FAULTS, WORKSPACE, FIRST_INPUT = range(3)
MOST_GRAPHS = 4  # of one job


class Node:
    """The arguments of one launch."""

    def __init__(self, launch: Launch, inputs: int) -> None:
        slots = {Role.FAULTS: FAULTS, Role.INPUT: FIRST_INPUT, Role.OUTPUT: FIRST_INPUT + inputs}
        self.values = np.array([0] * len(launch.buffers) + [*launch.sizes], np.int64)
        self.movable: dict[int, tuple[int, int]] = {}  # by position: a slot, and an offset from its address
        for position, (role, where, *_) in enumerate(launch.buffers):
            if role is Role.WEIGHT:
                self.values[position] = where.address
            else:
                self.movable[position] = (WORKSPACE, where) if role is Role.WORKSPACE else (slots[role] + where, 0)
        self.slots = {slot for slot, _ in self.movable.values()}
        self._pointers = self.values.ctypes.data + 8 * np.arange(len(self.values))
        self._parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = launch.function.handle, self._pointers.ctypes.data
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.groups, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
        parameters.sharedMemBytes = launch.fast_bytes

    def parameters(self, addresses: Addresses) -> Any:
        for position, (slot, offset) in self.movable.items():
            self.values[position] = addresses[slot] + offset
        return self._parameters


class Graph:
    """Launches one after another. With `overlap`, each may start when the one before says so."""

    def __init__(self, launches: Sequence[Launch], inputs: int, addresses: Addresses, overlap: bool) -> None:
        self.addresses, self.nodes = addresses, [Node(launch, inputs) for launch in launches]
        graph, edge = check(cu.cuGraphCreate(0)), cu.CUgraphEdgeData()
        if overlap:
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        self.handles = [check(cu.cuGraphAddKernelNode(graph, None, 0, n.parameters(addresses))) for n in self.nodes]
        for earlier, later in pairwise(self.handles):
            check(cu.cuGraphAddDependencies(graph, [earlier], [later], [edge], 1))
        self.users = [[i for i, node in enumerate(self.nodes) if slot in node.slots] for slot in range(len(addresses))]
        self.executable = check(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, _destroy, graph, self.executable).atexit = False

    def move(self, addresses: Addresses) -> None:
        """Patch the nodes that use an address that has changed. Launches under way keep the old ones."""
        for i in {i for old, new, users in zip(self.addresses, addresses, self.users) if old != new for i in users}:
            check(
                cu.cuGraphExecKernelNodeSetParams(self.executable, self.handles[i], self.nodes[i].parameters(addresses))
            )
        self.addresses = addresses


def _destroy(graph: Any, executable: Any) -> None:
    cu.cuGraphExecDestroy(executable)
    cu.cuGraphDestroy(graph)


class Graphs:
    """A few graphs of one job. Callers' addresses tend to recur in a short cycle, and then none needs patching."""

    def __init__(self, job: Job, overlap: bool) -> None:
        self.job, self.overlap, self.lock = job, overlap, threading.Lock()
        self.recent: dict[Addresses, Graph] = {}

    def launch(self, addresses: Addresses, stream: int) -> None:
        with self.lock:
            if (graph := self.recent.pop(addresses, None)) is None:
                if len(self.recent) < MOST_GRAPHS:
                    graph = Graph(self.job.launches, len(self.job.inputs), addresses, self.overlap)
                else:
                    graph = self.recent.pop(next(iter(self.recent)))
                    graph.move(addresses)
            self.recent[addresses] = graph
            check(cu.cuGraphLaunch(graph.executable, stream))
