"""Choosing schedules by timing them, and remembering the winners."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fusewright.devices.base import Device, Spec, strides_of
from fusewright.dtypes import Array, is_float
from fusewright.graph import Value
from fusewright.graph.primitives import Copy, Input
from fusewright.index import variables
from fusewright.runtime.cache import Cache, key_of
from fusewright.runtime.compiler import Problem, assemble
from fusewright.runtime.drafts import values_of, write
from fusewright.runtime.loader import Loader
from fusewright.schedules.base import Schedule

log = logging.getLogger(__name__)

CANDIDATES = 20  # for each kernel


class Tuner:
    def __init__(self, device: Device, cache: Cache, measure: bool) -> None:
        self.device, self.cache, self.measure = device, cache, measure
        self.remembered: dict[str, str | None] = {}  # what was looked up, by cache key

    def key(self, problem: Problem) -> str:
        return key_of(self.device.fingerprint, self.device.hardware, problem.key)

    def winner(self, key: str) -> str | None:
        entry = self.cache.get("tuning", key)
        return None if entry is None else entry.tobytes().decode()

    def __call__(self, problems: Sequence[Problem]) -> list[Schedule]:
        chosen = []
        for number, problem in enumerate(problems):
            name = self.winner(self.key(problem))
            schedule = next((s for s in problem.schedules if s.name == name), None)
            if schedule is None and self.measure:
                log.info(
                    "tuning kernel %d of %d", number + 1, len(problems), extra={"progress": (number, len(problems))}
                )
                schedule = self.race(problem)[0]
                name = schedule.name
            self.remembered[self.key(problem)] = name
            chosen.append(schedule or problem.schedules[0])
        return chosen

    def splits(self, whole: Problem, stages: Iterable[Problem]) -> bool:
        """Whether the stages of a chain are faster as kernels of their own."""
        key = key_of(self.key(whole), "stages")
        if (verdict := self.winner(key)) is None and self.measure:
            verdict = "apart" if sum(self.race(stage)[1] for stage in stages) < self.race(whole)[1] else "together"
            self.cache.put("tuning", key, verdict.encode())
        self.remembered[key] = verdict
        return verdict == "apart"

    def race(self, problem: Problem) -> tuple[Schedule, float]:
        schedule, seconds = self._fastest(problem)
        self.cache.put("tuning", self.key(problem), schedule.name.encode())
        return schedule, seconds

    def _fastest(self, problem: Problem) -> tuple[Schedule, float]:
        """The fastest of the likeliest schedules, among those that agree with the first, and its seconds."""
        schedules, chain = problem.schedules[:CANDIDATES], problem.chain
        if schedules[0].groups == 0:
            return schedules[0], 0
        drafts = [write(schedule, self.device) for schedule in schedules]
        outputs = {str(number): value for number, value in enumerate(chain.stored)}
        read = (x for draft in drafts for x in draft.arguments if isinstance(x, Value) and x not in chain.stored)
        given = list(dict.fromkeys(read))
        plan, recipes = assemble([(chain, d) for d in drafts], given, outputs, schedules[0].context, self.device)
        loaded = Loader(self.device, self.cache).load(plan, recipes)
        assert loaded
        if oversized := loaded.oversized(self.device):
            accepted = [schedule for schedule, draft in zip(schedules, drafts) if draft.name not in oversized]
            return self._fastest(replace(problem, schedules=accepted)) if accepted else (schedules[0], math.inf)
        symbols = variables(*(x for value in values_of(chain) for x in (*value.shape, *value.op.indices)))
        job = loaded.job({var.name: var.example or 0 for var in symbols})
        specs = tuple(map(_covering, given, job.inputs)), tuple(map(_covering, chain.stored, job.outputs))
        job = replace(job, inputs=specs[0], outputs=specs[1], fault=None)  # made-up indices may be out of range
        random, executor = np.random.default_rng(0), self.device.executor()
        inputs = [random.uniform(0.1, 1 if is_float(s.dtype) else 9, s.shape).astype(s.dtype) for s in job.inputs]
        seconds = executor.time(job, inputs)
        log.debug("timed %s", {s.name: t for s, t in zip(schedules, seconds)}, extra={"race": (problem, seconds)})

        def run(number: int, arrays: Sequence[Array]) -> Sequence[Array]:
            return executor.prepare(replace(job, launches=job.launches[number : number + 1]))(arrays, None, None, None)

        def results(number: int) -> Sequence[Array]:
            run(0, [np.ones_like(x) for x in inputs])  # or a schedule that skips stores would find them done
            return run(number, inputs)

        expected = results(0)
        for number in sorted(range(len(seconds)), key=seconds.__getitem__):
            if all(map(_agree, results(number), expected)):
                return schedules[number], seconds[number]
            log.warning("schedule %s gave other values than %s", schedules[number].name, schedules[0].name)
        return schedules[0], seconds[0]


def _covering(value: Value, spec: Spec) -> Spec:
    """An array that has room for a value, with the gaps that the caller's strides leave in it."""
    strides = value.op.strides if isinstance(value.op, Input | Copy) else None
    return Spec((strides_of(spec.shape, strides.steps, strides.offset)[2],), spec.dtype) if strides else spec


def _agree(found: Array, expected: Array) -> bool:
    if not is_float(found.dtype):
        return bool(np.abs(found.astype(np.float64) - expected).max(initial=0) <= 1)  # a rounding may go either way
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (found, expected))
    return bool(np.linalg.norm(a - b) <= (1e-2 if found.dtype.itemsize == 2 else 2e-3) * np.linalg.norm(b))
