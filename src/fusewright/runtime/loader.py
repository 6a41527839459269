"""Putting a plan's kernels and weights on a device."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from fusewright.devices.base import Device, Job
from fusewright.devices.cache import Cache, compiler_digest, key_of
from fusewright.devices.memory import require_room
from fusewright.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.runtime.background import started
from fusewright.runtime.jobs import Jobs
from fusewright.runtime.plan import Plan, Sizes

if TYPE_CHECKING:
    from fusewright.schedules.tensors import Weight

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Uploaded:
    memory: Any


@dataclass(frozen=True)
class Loaded:
    plan: Plan
    functions: dict[str, Any]
    weights: list[Uploaded]

    def oversized(self, device: Device) -> dict[str, int]:
        """The kernels whose work-groups the driver would refuse, each with the most threads that it allows."""
        limits = {name: device.most_threads(function) for name, function in self.functions.items()}
        return {step.kernel: limits[step.kernel] for step in self.plan.steps if step.threads > limits[step.kernel]}

    def job(self, sizes: Sizes) -> Job:
        return self._jobs.at(sizes)

    @cached_property
    def _jobs(self) -> Jobs:
        return Jobs(self.plan, self.functions, [weight.memory for weight in self.weights])


class Loader:
    """All variants of a model share one copy of each weight."""

    def __init__(self, device: Device, cache: Cache) -> None:
        self.device, self.cache = device, cache
        self.weights: WeakValueDictionary[str, Uploaded] = WeakValueDictionary()  # until no variant needs it

    def load(self, plan: Plan, recipes: Mapping[str, Weight] | None = None) -> Loaded | None:
        """None if a weight is neither in the cache nor among the recipes."""
        threads = (os.cpu_count() or 1) if self.device.compiles_in_parallel else 1
        with started(lambda key: self.machine_code(key, plan), plan.modules, threads) as codes:
            weights = []
            for key in plan.weights:
                if (weight := self.weights.get(key) or self._load_weight(key, recipes or {})) is None:
                    return None
                weights.append(weight)
            functions: dict[str, Any] = {}
            for number, (code, (key, names)) in enumerate(zip(codes, plan.modules.items())):
                log.info("preparing kernel %d of %d", number + 1, len(codes), extra={"progress": (number, len(codes))})
                module = code.result()
                try:
                    functions.update(zip(names, self.device.load(module, names)))
                except DeviceError as error:  # a driver can change without saying so, and disown what it built
                    log.info("compiling again: %s", error)
                    functions.update(zip(names, self.device.load(self._compile(key, plan), names)))
        return Loaded(plan, functions, weights)

    def machine_code(self, key: str, plan: Plan) -> bytes:
        cached = self.cache.get("kernels", key)
        return self._compile(key, plan) if cached is None else cached.tobytes()

    def _compile(self, key: str, plan: Plan) -> bytes:
        log.debug("compiling %s", plan.modules[key])
        code = self.device.compile([plan.sources[name] for name in plan.modules[key]])
        self.cache.put("kernels", key, code)
        return code

    def _load_weight(self, key: str, recipes: Mapping[str, Weight]) -> Uploaded | None:
        array = self._packed(key, recipes)
        return None if array is None else self.weights.setdefault(key, Uploaded(self.device.upload(array)))

    def _packed(self, key: str, recipes: Mapping[str, Weight]) -> Array | None:
        if (array := self.cache.get("weights", entry_of(key))) is None and key in recipes:
            require_room(recipes[key].peak_bytes, f"computing the constant {recipes[key].value}")
            self.cache.put("weights", entry_of(key), array := recipes[key].array())
        return array


def entry_of(weight: str) -> str:
    return key_of(compiler_digest(), weight)
