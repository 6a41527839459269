"""Timing launches on the GPU's own clock."""

import weakref
from collections.abc import Sequence
from statistics import fmean

from fusewright.devices.base import Launch
from fusewright.devices.cuda.driver import LEGACY_STREAM, check, cu
from fusewright.devices.cuda.graphs import Addresses, GraphExec
from fusewright.machines.hardware import Hardware


class Stopwatch:
    """The context must be current."""

    def __init__(self, inputs: int, addresses: Addresses, hardware: Hardware) -> None:
        self.setting = inputs, addresses, hardware
        self.start, self.end = events = [check(cu.cuEventCreate(0)) for _ in range(2)]
        for event in events:
            weakref.finalize(self, cu.cuEventDestroy, event).atexit = False

    def seconds(self, sequences: Sequence[Sequence[Launch]], rounds: int) -> list[float]:
        """Time each sequence as one graph. They take turns, so that a drifting clock rate is fair to all, and the
        slower half of each one's samples is dropped."""
        graphs = [GraphExec(launches, *self.setting) for launches in sequences]
        samples = zip(*([self.replay(graph) for graph in graphs] for _ in range(rounds)))
        return [fmean(sorted(own)[: max(1, rounds // 2)]) for own in samples]

    def replay(self, graph: GraphExec) -> float:
        check(cu.cuGraphLaunch(graph.executable, LEGACY_STREAM))  # This keeps the GPU busy while the rest is queued.
        check(cu.cuEventRecord(self.start, LEGACY_STREAM))
        check(cu.cuGraphLaunch(graph.executable, LEGACY_STREAM))
        check(cu.cuEventRecord(self.end, LEGACY_STREAM))
        check(cu.cuEventSynchronize(self.end))
        return float(check(cu.cuEventElapsedTime(self.start, self.end))) * 1e-3
