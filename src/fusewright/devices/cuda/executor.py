"""Running on CUDA: one graph launch for the whole model."""

import ctypes
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.devices.base import Argument, DeviceArray, Executor, Job, Launch, Program, Role
from fusewright.devices.cuda.device import CudaDevice
from fusewright.devices.cuda.driver import LEGACY_STREAM, check, cu, stream_handle
from fusewright.devices.cuda.memory import Block, CudaArray
from fusewright.dtypes import Array
from fusewright.errors import InputError

GRAPHS_PER_PROGRAM = 4
STREAMS_PER_MODEL = 8


class Graph:
    """A job's launches with addresses baked in: the workspace's, then the inputs', then the outputs'."""

    def __init__(self, executor: "CudaExecutor", job: Job, addresses: tuple[int, ...]) -> None:
        self.job, self.addresses = job, addresses
        self.nodes: list[tuple[Any, Any, Array, list[tuple[int, int, int]], Array]] = []
        self.graph = check(cu.cuGraphCreate(0))
        overlap = cu.CUgraphEdgeData()
        if executor.device.hardware.overlaps_launches:
            overlap.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
            overlap.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        for launch in job.launches:
            values, movable = np.array([0] * len(launch.buffers) + [*launch.sizes], np.int64), []
            for position, (role, where, _) in enumerate(launch.buffers):
                if role in (Role.WEIGHT, Role.FAULTS):
                    values[position] = where.address if role is Role.WEIGHT else executor.faults_address
                else:
                    slot = 0 if role is Role.WORKSPACE else 1 + where + len(job.inputs) * (role is Role.OUTPUT)
                    movable.append((position, slot, 0 if slot else where))
                    values[position] = addresses[slot] + movable[-1][2]
            pointers = values.ctypes.data + 8 * np.arange(len(values))
            parameters = cu.CUDA_KERNEL_NODE_PARAMS()
            parameters.func, parameters.kernelParams = launch.function.handle, pointers.ctypes.data
            parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.groups, 1, 1
            parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
            parameters.sharedMemBytes = launch.fast_bytes
            node = check(cu.cuGraphAddKernelNode(self.graph, None, 0, parameters))
            if self.nodes:
                check(cu.cuGraphAddDependencies(self.graph, [self.nodes[-1][0]], [node], [overlap], 1))
            self.nodes.append((node, parameters, values, movable, pointers))
        self.users = [
            [node for node in self.nodes if any(use[1] == slot for use in node[3])] for slot in range(len(addresses))
        ]
        self.executable = check(cu.cuGraphInstantiate(self.graph, 0))
        weakref.finalize(self, _destroy, self.graph, self.executable).atexit = False

    def move(self, addresses: tuple[int, ...]) -> None:
        """Patch the nodes that use an address that has changed. Launches under way keep the old ones."""
        stale = {
            id(n): n for slot, new in enumerate(addresses) if new != self.addresses[slot] for n in self.users[slot]
        }
        for node, parameters, values, movable, _ in stale.values():
            for position, slot, offset in movable:
                values[position] = addresses[slot] + offset
            check(cu.cuGraphExecKernelNodeSetParams(self.executable, node, parameters))
        self.addresses = addresses


def _destroy(graph: Any, executable: Any) -> None:
    cu.cuGraphExecDestroy(executable)
    cu.cuGraphDestroy(graph)


class Lane:
    """What the runs on one stream share. They follow one another, so one workspace serves them all."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.handle = stream, stream_handle(stream)
        self.blocks: dict[int, Block] = {}  # by slot: the workspace, and the device's copies of host arrays
        self.spare: dict[int, deque[Block]] = defaultdict(lambda: deque(maxlen=2))  # by output: its earlier results
        self.held: list[Any] = []  # callers' arrays, until the runs that use them have ended
        self.marked: deque[tuple[Any, list[Any]]] = deque()

    def hold(self, arrays: Any) -> None:
        self.held.append(arrays)
        if len(self.held) > 1:  # a caller who synchronizes after each run never pays for an event
            self.marked.append((check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)), self.held))
            check(cu.cuEventRecord(self.marked[-1][0], self.handle))
            self.held = []
            while self.marked and not cu.cuEventQuery(self.marked[0][0])[0]:
                cu.cuEventDestroy(self.marked.popleft()[0])

    def wait(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))
        self.held.clear()
        while self.marked:
            cu.cuEventDestroy(self.marked.popleft()[0])


class CudaExecutor(Executor):
    def __init__(self, device: CudaDevice) -> None:
        self.device, self.lock = device, threading.Lock()
        self.lanes: dict[int, Lane] = {}
        self.fault: str | None = None
        with device.context:  # host memory that kernels can write, so that checking it needs no copy
            self.faults_address = int(check(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.faults = ctypes.c_int32.from_address(self.faults_address)
        self.faults.value = 0
        weakref.finalize(self, _release, device, self.faults_address, self.lanes).atexit = False

    def lane(self, stream: Any) -> Lane:
        if (lane := self.lanes.get(stream_handle(stream))) is None:
            if len(self.lanes) == STREAMS_PER_MODEL:
                self.lanes.pop(next(iter(self.lanes))).wait()
            lane = self.lanes[stream_handle(stream)] = Lane(stream)
        return lane

    def block(self, lane: Lane, slot: int, size: int) -> int:
        if slot not in lane.blocks or lane.blocks[slot].size < size:
            lane.blocks[slot] = self.device.allocate(size, lane.handle)
        return lane.blocks[slot].address

    def prepare(self, job: Job) -> Program:
        device, graphs = self.device, dict[tuple[int, ...], Graph]()
        specs = [(spec.shape, spec.dtype, spec.nbytes) for spec in job.outputs]

        def program(
            inputs: Sequence[Argument],
            out: Sequence[Argument | None] | None,
            workspace: DeviceArray | None,
            stream: Any,
        ) -> list[Any]:
            with self.lock, device.context:
                lane, stays, outputs, downloads = self.lane(stream), False, [], []
                addresses = [self.block(lane, 0, job.workspace_bytes) if workspace is None else workspace.span[1]]
                for x in inputs:
                    if isinstance(x, tuple):  # a DeviceArray, or from `glance`
                        stays = True
                        addresses.append(x.memory if type(x) is DeviceArray else x[0])
                    else:
                        addresses.append(self.block(lane, len(addresses), x.nbytes))
                        check(cu.cuMemcpyHtoDAsync(addresses[-1], x.ctypes.data, x.nbytes, lane.handle))
                for number, (shape, dtype, size) in enumerate(specs):
                    own = out[number] if out else None
                    if isinstance(own, DeviceArray):
                        outputs.append(own.original)
                        addresses.append(own.memory)
                    elif own is None and stays:
                        block = spare.pop() if (spare := lane.spare[number]) else None
                        if block is None or block.size != size:
                            block = device.allocate(size, lane.handle)
                        outputs.append(CudaArray(block, shape, dtype, device.number, stream, spare))
                        addresses.append(block.address)
                    else:
                        addresses.append(self.block(lane, len(addresses), size))
                        outputs.append(np.empty(shape, dtype) if own is None else own)
                        downloads.append((outputs[-1].ctypes.data, addresses[-1], size))
                check(cu.cuGraphLaunch(self.graph_for(job, graphs, tuple(addresses)).executable, lane.handle))
                self.fault = job.fault or self.fault
                for download in downloads:
                    check(cu.cuMemcpyDtoHAsync(*download, lane.handle))
                if downloads or not stays:
                    lane.wait()
                    self.raise_fault()
                else:
                    lane.hold((inputs, out, workspace))
            return outputs

        return program

    def graph_for(self, job: Job, graphs: dict[tuple[int, ...], Graph], addresses: tuple[int, ...]) -> Graph:
        """Callers' addresses tend to recur in a short cycle, and then no graph needs patching."""
        if (graph := graphs.pop(addresses, None)) is None:
            if len(graphs) < GRAPHS_PER_PROGRAM:
                graph = Graph(self, job, addresses)
            else:
                graph = graphs.pop(next(iter(graphs)))
                graph.move(addresses)
        graphs[addresses] = graph
        return graph

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        """Each launch back to back with itself in a graph; alone, the events around it would take longer than it."""
        self.prepare(job)(inputs, None, None, None)
        lane, seconds = self.lane(None), []
        addresses = tuple(lane.blocks[slot].address for slot in range(1 + len(job.inputs) + len(job.outputs)))
        with self.device.context:
            start, end = (check(cu.cuEventCreate(0)) for _ in range(2))

            def replay(graph: Graph) -> float:
                check(cu.cuGraphLaunch(graph.executable, LEGACY_STREAM))  # keeps the GPU busy while the rest is queued
                check(cu.cuEventRecord(start, LEGACY_STREAM))
                check(cu.cuGraphLaunch(graph.executable, LEGACY_STREAM))
                check(cu.cuEventRecord(end, LEGACY_STREAM))
                check(cu.cuEventSynchronize(end))
                return float(check(cu.cuEventElapsedTime(start, end))) * 1e-3

            def repeated(launch: Launch, count: int) -> float:
                graph = Graph(self, replace(job, launches=(launch,) * count), addresses)
                return min(replay(graph) for _ in range(3))

            for launch in job.launches:
                few = repeated(launch, 2)
                more = max(1, min(24, int(2e-4 / few)))
                seconds.append((repeated(launch, 2 + more) - few) / more)
            self.faults.value = 0
            cu.cuEventDestroy(start), cu.cuEventDestroy(end)
        return seconds

    def synchronize(self) -> None:
        with self.lock, self.device.context:
            for lane in self.lanes.values():
                lane.wait()
            self.raise_fault()

    def raise_fault(self) -> None:
        if self.faults.value:
            self.faults.value = 0
            if self.fault:
                raise InputError(self.fault)


def _release(device: CudaDevice, faults_address: int, lanes: dict[int, Lane]) -> None:
    with device.context:
        for lane in lanes.values():
            lane.wait()
        cu.cuMemFreeHost(faults_address)
