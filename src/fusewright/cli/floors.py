"""Each kernel's time beside its floor: its arithmetic at the device's peak rate, or its bytes at the best bandwidth.

The rates are measured, with a large matrix product and with copies of several sizes.
"""

import logging
from collections.abc import Callable, Mapping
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

COPIED_ELEMENTS = 1 << 16, 1 << 19, 1 << 23  # from what stays in a core's cache to what stays in no cache


class Timing(NamedTuple):
    seconds: float
    floor: float
    bound: str  # what sets the floor


class Rates:
    """What a device does in a second: `flops`, and `bandwidths` by the number of bytes that a copy moves."""

    def __init__(self, options: Options) -> None:
        self._options = replace(options, fuse=True, tune=False)
        side = 2048 if open_device(options.device, options.threads).is_gpu else 384
        weights = np.random.default_rng(0).random((side, side), F32)
        self.flops = 2 * side**3 / self._seconds((side, side), lambda x: x @ weights)
        self.bandwidths = {8 * n: 8 * n / self._seconds((n,), lambda x: -x) for n in COPIED_ELEMENTS}

    def _seconds(self, shape: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> float:
        sketch = Sketch()
        sketch.output("y", function(sketch.input("x", shape)))
        return sum(Model(sketch.record(), self._options).profile({"x": np.ones(shape, F32)}))

    def timing(self, kernel: KernelInfo, seconds: float) -> Timing:
        # A kernel's data may fit any cache that the next smaller copy fitted.
        smaller = max((moved for moved in self.bandwidths if moved <= kernel.bytes), default=0)
        bandwidth = max(rate for moved, rate in self.bandwidths.items() if moved >= smaller)
        return Timing(seconds, *max((kernel.flops / self.flops, "arithmetic"), (kernel.bytes / bandwidth, "memory")))


def timed_plan(model: Model, inputs: Mapping[str, Array]) -> tuple[PlanInfo, list[Timing]]:
    log.info("timing kernels")
    plan, seconds = model.timed_plan(inputs)
    log.info("measuring the device")
    return plan, list(map(Rates(model.options).timing, plan.kernels, seconds))
