"""Jobs with loops. A graph of every iteration would have to be made anew for each length, so a loop's kernels are
launched one by one, and what lies between the loops goes as graphs."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from fusewright.devices.base import Job, launch_order
from fusewright.devices.cuda.driver import check, cu
from fusewright.devices.cuda.graphs import Addresses, Graphs, KernelNode
from fusewright.machines.hardware import Hardware


class LoopLaunches:
    def __init__(self, job: Job) -> None:
        self.launches, self.lock = job.launches, threading.Lock()
        self.nodes = [KernelNode(launch, len(job.inputs)) for launch in job.launches]

    def launch(self, addresses: Addresses, stream: int) -> None:
        with self.lock:
            kernels = [(x.function.handle, x.workgroups, 1, 1, x.threads, 1, 1, x.shared_bytes) for x in self.launches]
            calls = [(*kernel, stream, node.arguments(addresses), 0) for kernel, node in zip(kernels, self.nodes)]
            for number, iterations in launch_order(self.launches):
                for position, iteration in iterations:
                    self.nodes[number].values[position] = iteration
                check(cu.cuLaunchKernel(*calls[number]))


def parts_of(job: Job, hardware: Hardware, like: Sequence[Graphs | LoopLaunches] = ()) -> list[Graphs | LoopLaunches]:
    """`like` are those of a job that this one resembles."""
    parts: list[Graphs | LoopLaunches] = []
    for repeats, launches in groupby(job.launches, lambda launch: bool(launch.loops)):
        part, earlier = replace(job, launches=tuple(launches)), like[len(parts)] if like else None
        parts.append(
            LoopLaunches(part) if repeats else Graphs(part, hardware, earlier if isinstance(earlier, Graphs) else None)
        )
    return parts
