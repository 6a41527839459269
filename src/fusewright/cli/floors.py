"""Each kernel's time beside its floor: its arithmetic at the device's best rate, or its bytes at the best bandwidth.

The best rates are the highest that were measured, in a large matrix product, in copies of several sizes, and in the
model's own kernels. So the floors hold even if the machine was busy during the first two.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.api.model import Model
from fusewright.api.plan import KernelInfo, PlanInfo
from fusewright.api.sketch import Sketch
from fusewright.devices import open_device
from fusewright.dtypes import F32, Array
from fusewright.frontends.sketch.tensor import Tensor
from fusewright.runtime.options import Options

log = logging.getLogger(__name__)

COPIED_ELEMENTS = 1 << 16, 1 << 19, 1 << 23  # The first fits a core's cache, and the last fits no cache.
ROUNDS = 3
MOST_SPREAD = 0.15  # On a quiet machine, the totals of the rounds differ by no more.
LEAST_SHARE = 0.75  # A quiet machine lets the calling thread run for this share of the time.


class Timing(NamedTuple):
    seconds: float
    floor: float | None
    bound: str  # This says what sets the floor, or why there is none.


class Sample(NamedTuple):
    kernel: KernelInfo
    seconds: float


def timed_plan(model: Model, inputs: Mapping[str, Array]) -> tuple[PlanInfo, list[Timing], list[str]]:
    """Return the plan, each kernel's timing, and any reasons to doubt those."""
    log.info("timing kernels")
    model.plan(inputs=inputs)
    running, start = time.thread_time(), time.perf_counter()
    (plan, first), *others = (model.timed_plan(inputs) for _ in range(ROUNDS))
    share = (time.thread_time() - running) / (time.perf_counter() - start)
    rounds = [first, *(seconds for other, seconds in others if other == plan)]  # Random sizes make plans differ.
    samples = list(map(Sample, plan.kernels, map(float, np.min(rounds, axis=0))))
    log.info("measuring the device")
    known = [*_probes(model.options), *(x for x in samples if not _skips_zeros(x.kernel))]
    doubts = doubts_about(list(map(sum, rounds)), share if model.device == "cpu" else 1)
    return plan, [timing_of(sample, known) for sample in samples], doubts


def doubts_about(totals: Sequence[float], share: float) -> list[str]:
    """`share` is the part of the time in which the calling thread had a core."""
    if share < LEAST_SHARE:
        return [f"the timings are noisy: the machine was busy, and this program ran for only {share:.0%} of the time"]
    if max(totals) > (1 + MOST_SPREAD) * min(totals):
        return [f"the timings are noisy: repeating them changed the total by {max(totals) / min(totals) - 1:.0%}"]
    return []


def timing_of(sample: Sample, known: Sequence[Sample]) -> Timing:
    kernel, seconds = sample
    if _skips_zeros(kernel):
        return Timing(seconds, None, "it skips the zeros among its inputs, so its work depends on the data")
    # Narrow types multiply at least as fast as wide ones, and fewer bytes move at least as fast as more.
    wider = [x for x in known if _width(x.kernel) >= min(_width(kernel), F32.itemsize) and x.seconds]
    copied = (2 * F32.itemsize * count for count in COPIED_ELEMENTS)
    nearest_copy = max((size for size in copied if size <= _bytes_per_iteration(kernel)), default=0)
    larger = [x for x in known if _bytes_per_iteration(x.kernel) >= nearest_copy and x.seconds]
    arithmetic = kernel.flops / max(x.kernel.flops / x.seconds for x in wider)
    memory = kernel.bytes / max(x.kernel.bytes / x.seconds for x in larger)
    floor, bound = max((arithmetic, "arithmetic"), (memory, "memory traffic"))
    return Timing(seconds, min(floor, seconds), bound)  # Only rounding could put the floor above the time.


def _skips_zeros(kernel: KernelInfo) -> bool:
    return "sparse" in kernel.name


def _bytes_per_iteration(kernel: KernelInfo) -> int:
    return kernel.bytes // max(kernel.turns, 1)


def _width(kernel: KernelInfo) -> int:
    return min((dtype.itemsize for dtype in kernel.dtypes), default=F32.itemsize)


def _probes(options: Options) -> Iterator[Sample]:
    def probe(shape: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> Sample:
        sketch, inputs = Sketch(), {"x": np.ones(shape, F32)}
        sketch.output("y", function(sketch.input("x", shape)))
        model = Model(sketch.record(), replace(options, fuse=True, tune=False, sizes=None))
        kernel = max(model.plan().kernels, key=lambda kernel: kernel.flops)
        return Sample(replace(kernel, dtypes=(F32,)), min(sum(model.profile(inputs)) for _ in range(ROUNDS)))

    side = 2048 if open_device(options.device, options.threads).is_gpu else 384
    weights = np.random.default_rng(0).random((side, side), F32)
    yield probe((side, side), lambda x: x @ weights)
    yield from (probe((count,), lambda x: -x) for count in COPIED_ELEMENTS)
