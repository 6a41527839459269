"""The processor that this process runs on."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright import system
from fusewright.codegen import object_code
from fusewright.codegen.native import Library, Processor
from fusewright.devices.base import KEPT_BYTES, Device, Executor, Job, Program, fault_error
from fusewright.devices.builders import Builders
from fusewright.devices.cpu.pool import Pool, driver
from fusewright.devices.cpu.records import Records
from fusewright.devices.memory import (
    HOST_BYTES,
    HUGE_PAGE,
    Recycler,
    aligned_bytes,
    aligned_copy,
    as_bytes,
    require_room,
)
from fusewright.dtypes import Array
from fusewright.errors import DeviceError
from fusewright.machines.cpu import describe_cpu
from fusewright.machines.hardware import CACHE_LINE

if TYPE_CHECKING:
    from fusewright.kernel.ir import Kernel

RECYCLED_BYTES = 1 << 18
# Keeping this much beyond the latest run's need spares runs of mixed sizes most waits for fresh pages.


@cache
def _builders(processor: Processor) -> Builders:
    builders = Builders(processor.compile, object_code.__file__, processor.llvm_target, system.usable_cores())
    system.after_fork(builders.forget)
    return builders


class CpuDevice(Device):
    name, is_gpu, alignment, stops_loops = "cpu", False, 16, True

    def __init__(self, processor: Processor, threads: int, cache_bytes: int | None = None) -> None:
        self.processor, self.threads = processor, threads
        cache_bytes = cache_bytes or system.second_level_cache_bytes()
        self.hardware = describe_cpu(processor.features, threads, cache_bytes, processor.name)
        self.description = f"{processor.name}, {threads} threads, {8 * self.hardware.vector_bytes}-bit vectors"
        self.fingerprint = processor.fingerprint

    @staticmethod
    @cache
    def open(threads: int | None) -> "CpuDevice":
        return CpuDevice(Processor.host(), threads or system.usable_cores())

    @staticmethod
    def print(kernel: "Kernel") -> str:
        from fusewright.codegen.llvm import print_kernel  # A warm start does without it.

        return print_kernel(kernel)

    def compile(self, sources: Sequence[str]) -> bytes:
        (source,) = sources
        return _builders(self.processor)(source)

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        library = Library(code, *names)
        return [(library.address(name), library) for name in names]

    def upload(self, array: Array) -> Array:
        data = as_bytes(array)
        return data if data.ctypes.data % CACHE_LINE == 0 and data.flags.writeable else aligned_copy(data)

    def arrays_at(self, addresses: Iterable[int]) -> list[Any]:
        """The driver reads only an array's data pointer, and a ctypes object has its own in the same place."""
        return list(map(ctypes.c_char.from_address, addresses))

    def executor(self) -> Executor:
        return CpuExecutor(self.threads)


class CpuExecutor(Executor):
    moves_tensors = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        driver()  # With an empty cache it has to be compiled, which no run should wait for.
        self.spare: list[Array] = []  # There is a block for each run that was ever in flight at the same time.
        self.recyclers: dict[int, Recycler] = defaultdict(Recycler)  # Each output has its own.

    def give_back(self) -> None:
        self.spare.clear()
        for recycler in list(self.recyclers.values()):
            recycler.forget()

    def prepare(self, job: Job) -> Program:
        return self._program(job, Records(job))

    def prepare_like(self, job: Job, earlier: Any) -> Program:
        return self._program(job, earlier.records)

    def _program(self, job: Job, records: Records) -> Program:
        shared_bytes = max([launch.shared_bytes for launch in job.launches], default=0)
        tables = records.tables(job, private_bytes := CACHE_LINE + self.threads * shared_bytes)
        parallel = self.threads > 1 and not job.brief
        pool, run, spare, specs = Pool.of(self.threads), driver(), self.spare, job.outputs
        everything, empty = private_bytes + job.workspace_bytes, np.empty
        makers = [(self.recyclers[n].empty if s.nbytes >= RECYCLED_BYTES else empty, *s) for n, s in enumerate(specs)]
        total_bytes = private_bytes + job.total_bytes
        executor, most_held = self, math.inf if self.in_pieces else 4 * total_bytes + KEPT_BYTES
        own_steps, callers_steps = (table.ctypes.data for table in tables)

        def program(
            inputs: Sequence[Array], out: Sequence[Array | None] | None, workspace: Any, stream: Any
        ) -> list[Array]:
            if not total_bytes <= executor.held <= most_held:
                executor.need(total_bytes)
            if total_bytes > HOST_BYTES:
                supplied = sum(spec.nbytes for spec, own in zip(specs, out or ()) if own is not None)
                supplied += job.workspace_bytes * (workspace is not None)
                require_room(total_bytes - supplied, f"outputs of {[list(s.shape) for s in specs]} and their workspace")
            try:
                if out:
                    outputs = [empty(*spec) if own is None else own for spec, own in zip(specs, out)]
                else:
                    outputs = []
                    for make, shape, dtype in makers:  # A comprehension would be one more call.
                        outputs.append(make(shape, dtype))
            except (MemoryError, ValueError):
                raise DeviceError(f"the host has no room for outputs of {[list(s.shape) for s in specs]}") from None
            try:
                block = spare.pop()
            except IndexError:
                block = empty(0)
            if len(block) < (needed := everything if workspace is None else private_bytes):
                block = aligned_bytes(max(needed, HUGE_PAGE) if 4 * needed > HUGE_PAGE else needed)
            steps, shared = (own_steps, block) if workspace is None else (callers_steps, workspace)
            helpers = (pool.address or pool.start()) if parallel else 0
            fault = run(helpers, steps, shared_bytes, block, shared, *inputs, *outputs)
            spare.append(block)
            if fault and job.faults:
                raise fault_error(fault, job.faults)
            return outputs

        program.records, program.keep = records, (job, tables)  # type: ignore[attr-defined]
        return program

    def time(self, job: Job, inputs: Sequence[Array]) -> list[float]:
        """Kernels are timed in the model's own order, so that each finds the caches as it would in a run."""
        programs = [self.prepare(replace(job, launches=(replace(launch, loops=()),))) for launch in job.launches]
        outputs, workspace = [np.empty(*spec) for spec in job.outputs], aligned_bytes(job.workspace_bytes)
        rounds: list[list[float]] = []
        while len(rounds) < 5 or (len(rounds) < 50 and sum(map(sum, rounds)) < 0.002 * len(programs)):
            rounds.append([])
            for program in programs:
                start = time.perf_counter()
                program(inputs, outputs, workspace, None)
                rounds[-1].append(time.perf_counter() - start)
        return [median(samples) for samples in zip(*rounds)]

    def synchronize(self) -> None:
        """Every run has ended when it returns."""
