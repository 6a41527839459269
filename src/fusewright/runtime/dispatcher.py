"""A source made runnable: it finds the variant for each call, and binds a program to the call's sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.devices.base import Argument, DeviceArray, Job, Program, on_host
from fusewright.graph import NotKnownError
from fusewright.index import Strides
from fusewright.runtime.jobs import MAX_LAYOUTS
from fusewright.runtime.plan import Plan
from fusewright.runtime.recent import Recent
from fusewright.runtime.session import Session
from fusewright.runtime.signature import Signature, Sizes
from fusewright.runtime.source import Source

MAX_PROGRAMS = 256


@dataclass(frozen=True)
class Binding:
    plan: Plan
    sizes: Sizes
    job: Job
    program: Program
    source: Source


class Dispatcher:
    def __init__(self, source: Source, session: Session) -> None:
        self.source, self.session, self.variants = source, session, session.variants_of(source)
        self.bindings: Recent[object, Binding] = Recent(MAX_PROGRAMS)
        self._latest: Recent[object, Binding] = Recent(MAX_LAYOUTS)  # Programs for like jobs start from these.

    @property
    def read(self) -> list[int]:
        """The positions of the inputs whose elements tracing reads."""
        return self.variants.read

    def binding(self, arrays: Sequence[Argument], out: Sequence[Strides | None] = (), stream: Any = None) -> Binding:
        while True:
            read = {n: on_host(arrays[n], stream) for n in self.variants.read}
            strides = [x.strides if isinstance(x, DeviceArray) else None for x in arrays]
            key = *[x.shape for x in arrays], *strides, *out, *[x.tobytes() for x in read.values()]
            try:
                return self.bindings.get(key) or self._bind(
                    key, Signature.of([x.shape for x in arrays], [*strides, *out], read)
                )
            except NotKnownError as error:
                self.variants.also_read(error.inputs)

    def binding_for(self, shapes: Sequence[tuple[int, ...]]) -> Binding | None:
        """There are no arrays to read, so a model whose sizes depend on its inputs' elements gives None."""
        key = *shapes, *[None] * len(shapes)
        try:
            return None if self.read else self.bindings.get(key) or self._bind(key, Signature(tuple(shapes)))
        except NotKnownError as error:
            self.variants.also_read(error.inputs)
            return None

    def binding_of(self, call: Signature) -> Binding:
        return self.bindings.get(call) or self._bind(call, call)

    def _bind(self, key: object, call: Signature) -> Binding:
        variant, sizes = self.variants.serving(call)
        with self.session.lock:
            job, executor = variant.job(sizes), self.session.executor
            # A layout is told by its first buffers, and a choice among a plan's steps by their kernels.
            if executor.moves_tensors:
                layout: object = variant, *[launch.function for launch in job.launches]
            else:
                layout = id(job.launches[0].buffers) if job.launches else 0
            last = self._latest.get(layout)
            alike = last and (executor.moves_tensors or job.resembles(last.job))
            program = executor.prepare_like(job, last.program) if last and alike else executor.prepare(job)
            return self.bindings.put(
                key, self._latest.put(layout, Binding(variant.plan, sizes, job, program, self.source))
            )
