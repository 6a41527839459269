"""An OpenCL device within one context: ours, or the one that a caller's arrays belong to."""

from functools import cached_property
from typing import Any

from fusewright.devices.opencl.driver import cl, reporting, traits_of
from fusewright.devices.opencl.profiles import PROFILES
from fusewright.dtypes import Array
from fusewright.errors import DeviceError


class DeviceContext:
    """It keeps within the limits of `profile` as well as the device's own."""

    def __init__(self, device: Any, context: Any, profile: str | None) -> None:
        self.device, self.actual = device, traits_of(device)
        self.traits = PROFILES[profile].imposed_on(self.actual) if profile else self.actual
        if context:
            self.context = context

    @cached_property
    def context(self) -> Any:
        with reporting("create a context"):
            # From Python 3.12 on, two threads can get here at once, and they must end up with the same context.
            return vars(self).setdefault("context", cl.Context([self.device]))

    @cached_property
    def queue(self) -> Any:
        return cl.CommandQueue(self.context, self.device)

    def allocate(self, size: int, flags: int = cl.mem_flags.READ_WRITE, content: Array | None = None) -> Any:
        if size > self.traits.max_allocation:
            raise DeviceError(
                f"one tensor needs {size} bytes, but {self.traits.name} allocates at most {self.traits.max_allocation} "
                "at once; use a smaller batch, or precision='float16'"
            )
        with reporting(f"allocate {size} bytes"):
            return cl.Buffer(self.context, flags, max(size, 1), content)
