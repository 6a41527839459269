"""Putting a plan's kernels and weights on a device."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from fusewright.devices.base import Device
from fusewright.devices.cache import Cache, compiler_digest, digest_of, key_of
from fusewright.devices.memory import aligned_copy, require_room
from fusewright.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.index.evaluator import evaluator
from fusewright.runtime.background import Background
from fusewright.runtime.jobs import Jobs
from fusewright.runtime.plan import Plan
from fusewright.runtime.signature import Signature, Sizes
from fusewright.system import usable_cores

if TYPE_CHECKING:
    from fusewright.schedules.common.arguments import Weight

log = logging.getLogger(__name__)

MOST_PACKERS = 4  # Threads for the weights, which take memory's bandwidth more than a core's time.


@dataclass(frozen=True, eq=False)
class Uploaded:
    memory: Any


class Loaded:
    def __init__(self, plan: Plan, functions: dict[str, Any], weights: list[Uploaded]) -> None:
        self.plan, self.functions, self.weights = plan, functions, weights
        self.job = Jobs(plan, functions, [weight.memory for weight in weights]).at
        self._guards = evaluator(plan.guards)

    def sizes_for(self, call: Signature) -> Sizes | None:
        """Return None unless the plan serves the call."""
        sizes = self.plan.signature.match(call)
        return sizes if sizes is not None and min(self._guards(sizes), default=0) >= 0 else None

    def oversized(self, device: Device) -> dict[str, int]:
        """Return the kernels whose workgroups the driver would refuse, each with the most threads that it allows."""
        limits = {name: device.most_threads(function) for name, function in self.functions.items()}
        return {step.kernel: limits[step.kernel] for step in self.plan.steps if step.threads > limits[step.kernel]}


class Loader:
    """All variants of a model share one copy of each weight."""

    def __init__(self, device: Device, cache: Cache) -> None:
        self.device, self.cache = device, cache
        # A weight stays until no variant needs it.
        self.weights: WeakValueDictionary[str, Uploaded] = WeakValueDictionary()

    def load(self, plan: Plan, recipes: Mapping[str, Weight] | None = None) -> Loaded | None:
        """Return None if a weight is neither in the cache nor among the recipes."""
        with self.loading() as loading:
            return loading.finish(plan, recipes or {})

    @contextmanager
    def loading(self) -> Iterator[Loading]:
        """Load in steps, so that kernels can be compiled while others are still being written."""
        cores = usable_cores()
        with Background(cores + 1) as compiling, Background(min(cores, MOST_PACKERS)) as packing:
            yield Loading(self, compiling, packing)

    def machine_code(self, sources: Sequence[str]) -> bytes:
        cached = self.cache.get("kernels", module_key(self.device, sources))
        return self.compile(sources) if cached is None else cached.tobytes()

    def compile(self, sources: Sequence[str]) -> bytes:
        code = self.device.compile(sources)
        self.cache.put("kernels", module_key(self.device, sources), code)
        return code

    def weight(self, key: str, recipes: Mapping[str, Weight]) -> Uploaded | None:
        return self.weights.get(key) or self._load_weight(key, recipes)

    def _load_weight(self, key: str, recipes: Mapping[str, Weight]) -> Uploaded | None:
        array = self._packed(key, recipes)
        return None if array is None else self.weights.setdefault(key, Uploaded(self.device.upload(array)))

    def _packed(self, key: str, recipes: Mapping[str, Weight]) -> Array | None:
        if (array := self.cache.get("weights", entry_of(key))) is None and key in recipes:
            require_room(recipes[key].peak_bytes, f"computing the constant {recipes[key].value}")
            self.cache.put("weights", entry_of(key), array := aligned_copy(recipes[key].array()))
        return array


class Loading:
    """One plan on its way to the device."""

    def __init__(self, loader: Loader, compiling: Background, packing: Background) -> None:
        self._loader, self._compiling, self._packing = loader, compiling, packing
        self._codes: dict[tuple[str, ...], Future[bytes]] = {}

    def start_kernel(self, source: str) -> None:
        if self._loader.device.kernels_per_module == 1:
            self._code((source,))

    def _code(self, sources: tuple[str, ...]) -> Future[bytes]:
        if sources not in self._codes:
            self._codes[sources] = self._compiling.submit(self._loader.machine_code, sources)
        return self._codes[sources]

    def finish(self, plan: Plan, recipes: Mapping[str, Weight]) -> Loaded | None:
        loader, functions = self._loader, dict[str, Any]()
        modules = [(names, tuple(plan.sources[name] for name in names)) for names in plan.modules.values()]
        codes = [self._code(sources) for _, sources in modules]
        uploads = [self._packing.submit(loader.weight, key, recipes) for key in plan.weights]
        for number, (code, (names, sources)) in enumerate(zip(codes, modules)):
            log.info("preparing kernel %d of %d", number + 1, len(codes), extra={"progress": (number, len(codes))})
            module = code.result()
            try:
                functions.update(zip(names, loader.device.load(module, names)))
            except DeviceError as error:  # A driver can change without saying so, and disown what it built.
                log.info("compiling again: %s", error)
                functions.update(zip(names, loader.device.load(loader.compile(sources), names)))
        weights = [weight for upload in uploads if (weight := upload.result())]
        return Loaded(plan, functions, weights) if len(weights) == len(uploads) else None


def module_key(device: Device, sources: Sequence[str]) -> str:
    return key_of(compiler_digest(), device.fingerprint, *map(digest_of, sources))


def entry_of(weight: str) -> str:
    return key_of(compiler_digest(), weight)
