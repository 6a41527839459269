"""Choosing schedules by timing them, and remembering the winners.

In its heat, each distinct kernel's likeliest schedules are timed alone. That flatters some: their weights and code stay
in the caches, and no neighbour wants the device. So the best few meet in a final, where each runs in the whole model.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from fusewright.compiler.kernels import KernelSource, write
from fusewright.compiler.pipeline import Partition, TuningTask, estimated_apart
from fusewright.compiler.trial import Trial
from fusewright.devices.base import Device, Executor, Job
from fusewright.devices.cache import POOLED_WINNERS, Cache, key_of
from fusewright.fusion.chains import Chain
from fusewright.runtime.background import Background
from fusewright.runtime.loader import Loader
from fusewright.schedules.common.schedule import Schedule

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Kernels = dict[str, KernelSource]  # Each key is the name of a schedule.

CANDIDATES = 20  # Each kernel has this many of its schedules timed.
FINALISTS = 6
WITHIN = 1.3  # A schedule reaches the final if its time in the heat is within this factor of the best.
APART = "apart"  # In place of a schedule's name, this makes each stage of the chain a kernel of its own.


class Tuner:
    def __init__(self, device: Device, cache: Cache) -> None:
        self.device, self.cache, self.loader = device, cache, Loader(device, cache)
        self.remembered: dict[str, str | None] = {}  # This has the winners that were looked up or found, by cache key.
        self.pool = (cache.text("tuning", POOLED_WINNERS) or "").split()

    def key(self, task: TuningTask) -> str:
        return key_of(self.device.fingerprint, self.device.hardware, task.key)

    def winner(self, key: str) -> str | None:
        if key not in self.remembered:
            self.remembered[key] = self.cache.text("tuning", key)
        return self.remembered[key]

    def __call__(self, tasks: Sequence[TuningTask]) -> list[Schedule]:
        return [self.known(task) or task.schedules[0] for task in tasks]

    def known(self, task: TuningTask) -> Schedule | None:
        if name := self.winner(self.key(task)):
            return next((s for s in task.schedules if s.name == name), None)
        return next((s for s in task.schedules[:CANDIDATES] if s.name in self.pool), None) if self.pool else None

    def splits(self, whole: TuningTask, stages: Iterable[TuningTask]) -> bool:
        """Tell whether the stages of a chain are faster as kernels of their own."""
        name = self.winner(self.key(whole))
        return name == APART if name else estimated_apart(whole, stages)

    def tune(self, partition: Partition) -> None:
        """Find a winner for each task that has none."""
        tasks = {task.key: task for task in map(partition.task_of, partition.possible_chains)}
        undecided = [task for task in tasks.values() if not (self.known(task) or self.winner(self.key(task)) == APART)]
        if not undecided:
            return
        executor = self.device.executor()
        finalists = {key: self._write([s]) if (s := self.known(task)) else {} for key, task in tasks.items()}
        # One thread writes kernels while those of the others are compiled. Nothing is timed until all have ended.
        with Background(3) as background:
            futures = [background.submit(self._enter, task) for task in undecided]
            entries = [future.result() for future in _counted("writing candidates for kernel", futures)]
        for task, entry in zip(_counted("tuning kernel", undecided), entries):
            finalists[task.key] = _heat(*entry, executor)
        final = _Final(partition, finalists, self.loader, executor)
        for task in _counted("confirming kernel", undecided):
            final.decide(task)
        for task in undecided:
            self.remembered[self.key(task)] = name = final.leaders[task.key]
            self.cache.put("tuning", self.key(task), name.encode())

    def _write(self, schedules: Iterable[Schedule]) -> Kernels:
        return {schedule.name: write(schedule, self.device) for schedule in schedules}

    def _enter(self, task: TuningTask) -> tuple[Kernels, Trial]:
        chain, written = task.chain, self._write(task.schedules[:CANDIDATES])
        outputs = {str(number): value for number, value in enumerate(chain.stored)}
        kernels = [(chain, kernel) for kernel in written.values()]
        return written, Trial(kernels, outputs, task.schedules[0].context, self.loader)


def _heat(written: Kernels, trial: Trial, executor: Executor) -> Kernels:
    """Return the fastest few that give the values of the likeliest, best first, and the likeliest itself."""
    names = list(written)
    likeliest, best = min(trial.launches, default=0), list[int]()
    if len(trial.launches) > 1:
        seconds = dict(zip(trial.launches, executor.time(trial.job(trial.launches), trial.inputs())))
        log.debug("timed alone: %s", {names[n]: t for n, t in seconds.items()})
        agrees = trial.check_against(likeliest, executor)
        for n in sorted(seconds, key=seconds.__getitem__):
            if best and (len(best) == FINALISTS or seconds[n] > WITHIN * seconds[best[0]]):
                break
            if n == likeliest or agrees(n):
                best.append(n)
            else:
                log.warning("schedule %s gave other values than %s", names[n], names[likeliest])
    return {names[n]: written[names[n]] for n in (*best, likeliest)}


class _Final:
    """The whole model, in which one task after another tries its finalists while the others run their leaders."""

    def __init__(self, partition: Partition, finalists: dict[str, Kernels], loader: Loader, executor: Executor) -> None:
        self.partition, self.finalists, self.executor = partition, finalists, executor
        self.leaders = {key: next(iter(written), APART) for key, written in finalists.items()}
        self.entries = [(chain, name) for chain in partition.possible_chains for name in finalists[self.key(chain)]]
        kernels = [(chain, partition.moved(finalists[self.key(chain)][name], chain)) for chain, name in self.entries]
        self.trial = Trial(kernels, partition.outputs, partition.context, loader)
        self.inputs = self.trial.inputs()

    def key(self, chain: Chain) -> str:
        return self.partition.task_of(chain).key

    def job(self, choices: dict[str, str]) -> Job:
        chains = {part for c in self.partition.chains for part in (c.apart if choices[self.key(c)] == APART else [c])}
        return self.trial.job(
            n for n, (c, name) in enumerate(self.entries) if c in chains and choices[self.key(c)] == name
        )

    def decide(self, task: TuningTask) -> None:
        names = [*self.finalists[task.key], *[APART] * task.chain.optional]
        jobs = [self.job(self.leaders | {task.key: name}) for name in names]
        # The jobs are all alike for a stage of a chain that stays whole.
        if len({tuple(map(id, job.launches)) for job in jobs}) > 1:
            seconds = dict(zip(names, self.executor.compare(jobs, self.inputs)))
            log.debug("timed in the model: %s", seconds)
            self.leaders[task.key] = min(seconds, key=seconds.__getitem__)


def _counted(activity: str, items: Sequence[Item]) -> Iterator[Item]:
    for number, item in enumerate(items):
        log.info("%s %d of %d", activity, number + 1, len(items), extra={"progress": (number, len(items))})
        yield item
