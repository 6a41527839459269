"""The plans of one source. It gets one for its first sizes, and when those change, a few that serve all sizes."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from fusewright.devices.cache import compiler_digest, key_of
from fusewright.errors import ModelError, UnsupportedError
from fusewright.forking import no_fork
from fusewright.graph import NotKnownError
from fusewright.index import Shape, substitute
from fusewright.runtime.loader import Loaded, Loader
from fusewright.runtime.options import Options
from fusewright.runtime.plan import Plan
from fusewright.runtime.signature import LARGEST_SIZE, Request, Signature, Sizes, SymbolicArray
from fusewright.runtime.sizes import any_number, by_own_names, open_inputs
from fusewright.runtime.source import Source

log = logging.getLogger(__name__)

MAX_SINGLE_PLANS = 32  # This limits a source that no few plans can serve.

Build = Callable[[Source, Request, Options, Loader], list[Loaded]]


@dataclass
class Workshop:
    """Where the sources of one model get their plans. The runtime knows the compiler only as `build`."""

    options: Options
    loader: Loader
    build: Build
    compilations: int = 0


class Variants:
    def __init__(self, source: Source, workshop: Workshop) -> None:
        self.source, self._workshop, self._cache = source, workshop, workshop.loader.cache
        device, options = workshop.loader.device, workshop.options
        self.portable_key = key_of(
            compiler_digest(), device.fingerprint, options.narrow_type, options.fuse, source.digest
        )
        self.key = key_of(self.portable_key, device.hardware)
        self.loaded: dict[Request, list[Loaded]] = {}
        self.specialises_first = True  # Otherwise even the first call brings the plans for all sizes.
        self._first_calls: dict[Signature, Signature] = {}  # Each form has its own.
        self._locks: WeakValueDictionary[Request, Any] = WeakValueDictionary()
        self._names = list(source.inputs)
        read = self._cache.text("plans", self.portable_key)
        self.read: list[int] = json.loads(read) if read else sorted(map(self._names.index, source.read))
        if saved := self._cache.text("requests", self.portable_key):
            self._load_saved(*json.loads(saved))

    def __iter__(self) -> Iterator[Loaded]:
        return (variant for variants in list(self.loaded.values()) for variant in variants)

    @property
    def requests(self) -> list[Request]:
        return [request for request, variants in list(self.loaded.items()) if variants]

    def describe(self) -> bytes:
        """Return what a saved model holds so that it can find these variants among its cache entries."""
        return json.dumps([self.key, [(x.signature.to_json(), *x[1:]) for x in self.requests]]).encode()

    def _load_saved(self, key: str, requests: Sequence[Any]) -> None:
        """Kernels are only tuned to the number of cores, so declared sizes are served with any."""
        if key == self.key or self._workshop.options.sizes is not None:
            self.key = key
            for signature, example, whole in requests:
                self.add(Request(Signature.from_json(signature), tuple(map(tuple, example)), whole))

    def also_read(self, names: Sequence[str]) -> None:
        self.read = sorted({*self.read, *map(self._names.index, names)})
        self._cache.put("plans", self.portable_key, json.dumps(self.read).encode())

    def serving(self, call: Signature) -> tuple[Loaded, Sizes]:
        """Return a call's variant, and the values of its sizes. Only a call that none serves yet may have to wait."""
        if found := self._find(call):
            return found
        form = call.form
        if not self.source.sizes_change and not any(x.whole and x.signature.form == form for x in list(self.loaded)):
            if (first := self._first_calls.setdefault(form, call)) == call and self.specialises_first:
                return self.add(Request(call))[0], {}
            # Where no few plans serve all sizes, the call still gets its own below, or its own error.
            try:
                self.add(request := self._request_like(call, first, whole=True))
            except (ModelError, UnsupportedError) as error:
                log.info("each kind of call will be compiled when it comes: %s", error)
                self.loaded[request] = []
        if found := self._find(call):
            return found
        request = self._request_like(call, self._first_calls.setdefault(form, call), whole=False)
        sizes = request.signature.match(call)
        assert sizes is not None
        (variant,) = self.add(request._replace(example=tuple(sizes.items())))
        return variant, sizes

    def _find(self, call: Signature) -> tuple[Loaded, Sizes] | None:
        for variant in self:
            if (sizes := variant.sizes_for(call)) is not None:
                return variant, sizes
        return None

    def _request_like(self, call: Signature, first: Signature, whole: bool) -> Request:
        """Ask for all calls of this form. Of a list of numbers that tracing reads, only those that changed are open."""
        ranges = {} if self.source.labels else by_own_names(self._workshop.options.sizes or {}, self.source.inputs)
        inputs, elements = open_inputs(self.source, ranges, call.shapes), []
        shapes = [call.shapes[n] if n in dict(call.elements) else x.shape for n, x in enumerate(inputs)]
        for (n, found), (_, earlier) in zip(call.elements, first.elements):
            if not isinstance(found, bytes):
                symbols = [any_number(f"{n}.{i}", inputs[n].dtype, -LARGEST_SIZE) for i in range(len(found))]
                kept = [abs(x) > LARGEST_SIZE or (x == y and len(found) > 1) for x, y in zip(found, earlier)]  # type: ignore[arg-type]
                found = tuple(x if keep else symbol for x, symbol, keep in zip(found, symbols, kept))
            elements.append((n, found))
        request = Request.of(Signature(tuple(shapes), call.strides, tuple(elements)), whole)[0]
        return request if request.signature.match(call) is not None else Request(call)

    def prepare(self, inputs: Sequence[SymbolicArray]) -> list[tuple[Plan, list[Shape]]]:
        """Have plans for all that these inputs may be. With each come its outputs' shapes, in the inputs' terms."""
        while True:
            elements = tuple((n, own) for n in self.read if (own := inputs[n].elements))
            request, meanings = Request.of(Signature(tuple(x.shape for x in inputs), (), elements), whole=True)
            try:
                plans = [variant.plan for variant in self.add(request)]
            except NotKnownError as error:
                if hidden := [name for name in error.inputs if not inputs[self._names.index(name)].elements]:
                    what = f"input {hidden[0]!r}" if not self.source.labels else "a tensor that is not constant"
                    raise UnsupportedError(
                        f"the model cannot be compiled for all its sizes ahead: the values of {what} decide the "
                        f"structure of {error.reader}; make them constants, or load it without sizes="
                    ) from None
                self.also_read(error.inputs)
                continue
            return [(plan, [substitute(x.shape, meanings) for x in plan.outputs.values()]) for plan in plans]

    def add(self, request: Request) -> list[Loaded]:
        """Threads wait for each other only if they ask for the same."""
        if (variants := self.loaded.get(request)) is not None:
            return variants
        with no_fork(), self._locks.setdefault(request, threading.Lock()):
            if (variants := self.loaded.get(request)) is None:
                key = key_of(self.key, request.signature.to_json(), request[1:])
                variants = self.loaded[request] = self._from_cache(key) or self._compile(request, key)
                for oldest in [x for x in list(self.loaded) if not x.whole][:-MAX_SINGLE_PLANS]:
                    self.loaded.pop(oldest, None)
            return variants

    def _from_cache(self, key: str) -> list[Loaded]:
        entry = self._cache.get("plans", key)
        plans = [] if entry is None else list(map(Plan.decode, entry.tobytes().splitlines()))
        found = [variant for plan in plans if self._as_tuned(plan) and (variant := self._workshop.loader.load(plan))]
        return found if len(found) == len(plans) else []

    def _as_tuned(self, plan: Plan) -> bool:
        """Tell whether a cached plan has the winners that are remembered now, and all that were asked for."""
        complete = not self._workshop.options.tune or all(plan.tuning.values())
        return complete and all(self._cache.text("tuning", key) == name for key, name in plan.tuning.items())

    def _compile(self, request: Request, key: str) -> list[Loaded]:
        workshop = self._workshop
        variants = workshop.build(self.source, request, workshop.options, workshop.loader)
        self._cache.put("plans", key, b"\n".join(variant.plan.encode() for variant in variants))
        # Where all outputs are empty only their shapes had to be worked out.
        workshop.compilations += any(variant.plan.steps for variant in variants)
        return variants
