"""Launches as the %Step records of driver.ll."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from fusewright.devices.base import Job, Launch, Operand, Role
from fusewright.devices.cpu.pool import MAX_ARGUMENTS, MAX_NESTING
from fusewright.dtypes import Array

END_OF_LOOP = 1  # A step has this in place of a kernel.
ZERO, PRIVATE, WORKSPACE, FIRST_INPUT = range(4)


class StepWords:
    """Each argument is an offset from a base, both of which `place` gives for a buffer. Base 0 is zero, and those from
    `first_iteration` on count the iterations of the loops that are under way."""

    def __init__(
        self, launches: Sequence[Launch], first_iteration: int, place: Callable[[Any], tuple[int, Any]]
    ) -> None:
        self.words: list[Any] = []
        self.counts: list[int] = []  # These words hold each launch's count of workgroups, and then its sizes.
        # Each loop has the word of its trips, its first launch and its depth.
        self.trips: list[tuple[int, int, int]] = []
        self.offsets: list[int] = []  # These words hold the offsets of buffers, each after its base.
        self._first_iteration, self._place = first_iteration, place
        self._add_all(enumerate(launches), 0)
        self.words.append(0)

    def _add_all(self, launches: Iterable[tuple[int, Launch]], depth: int) -> None:
        assert depth <= MAX_NESTING, "the driver's table of bases would overflow"
        words, iteration = self.words, self._first_iteration + depth
        for loop, members in groupby(launches, lambda x: x[1].loop_at(depth)):
            if loop:
                # The end of a loop without iterations sets the count to 0.
                words += END_OF_LOOP, 0, 2, ZERO, 0, iteration, 0
                top = len(words)
                self._add_all(body := list(members), depth + 1)
                self.trips.append((len(words) + 1, body[0][0], depth))
                end = len(words)
                words += END_OF_LOOP, loop[1], 2
                flags = (x.buffers[place] for _, x in body if (place := x.loops[depth].flags) is not None)
                self._add_buffer(next(flags, None))
                words += iteration, 8 * (top - end)
            else:
                for _, launch in members:
                    self._add(launch)

    def _add(self, launch: Launch) -> None:
        words = self.words
        self.counts.append(len(words) + 1)
        words += launch.function[0], launch.workgroups, len(launch.buffers) + len(launch.sizes)
        assert words[-1] <= MAX_ARGUMENTS, "the driver's table of arguments would overflow"
        for buffer in launch.buffers:
            self._add_buffer(buffer)
        iterations = {loop.place: self._first_iteration + depth for depth, loop in enumerate(launch.loops)}
        for place, size in enumerate(launch.sizes):
            words += iterations.get(place, ZERO), size
            self.counts.append(len(words) - 1)

    def _add_buffer(self, buffer: Any) -> None:
        self.words += (ZERO, 0) if buffer is None else self._place(buffer)
        self.offsets.append(len(self.words) - 1)


class Records:
    """A job's steps for a run from Python. The outputs' bases follow those of the inputs."""

    def __init__(self, job: Job) -> None:
        self._firsts = {Role.FAULTS: PRIVATE, Role.INPUT: FIRST_INPUT, Role.OUTPUT: FIRST_INPUT + len(job.inputs)}
        self._moving: list[Operand] = []  # They are in the order of their words.
        steps = StepWords(job.launches, FIRST_INPUT + len(job.inputs) + len(job.outputs), self._place)
        self._places, self._trips = np.array(steps.counts, np.intp), steps.trips
        self._offsets = np.array([at for at in steps.offsets if steps.words[at - 1] == WORKSPACE], np.intp)
        self._words = np.array([steps.words] * 2, np.int64)
        homes = {id(x): (n, i) for n, launch in enumerate(job.launches) for i, x in enumerate(launch.buffers)}
        self._homes = [homes[id(operand)] for operand in self._moving]

    def tables(self, job: Job, private_bytes: int) -> Array:
        """Make the tables for any job with the steps of the first, wherever its tensors lie. The workspace follows the
        private bytes of our own block in the first row, and starts the caller's in the second."""
        tables, launches = self._words.copy(), job.launches
        tables[:, self._places] = [number for launch in launches for number in (launch.workgroups, *launch.sizes)]
        tables[:, self._offsets] = [launches[n].buffers[i].where for n, i in self._homes]
        tables[0, self._offsets] += private_bytes
        for place, number, depth in self._trips:
            tables[:, place] = launches[number].loops[depth].trips
        return tables

    def _place(self, operand: Operand) -> tuple[int, int]:
        if operand.role is Role.WEIGHT:
            return ZERO, operand.where.ctypes.data
        if operand.role is Role.WORKSPACE:
            self._moving.append(operand)
            return WORKSPACE, operand.where
        return self._firsts[operand.role] + operand.where, 0
