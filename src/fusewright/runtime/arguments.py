"""The arguments of one run, and the checks that have to wait until its sizes are worked out."""

from typing import Any, NamedTuple

import numpy as np

from fusewright.devices.base import Argument, Device, DeviceArray, Spec
from fusewright.dtypes import U8
from fusewright.errors import InputError


class Arguments(NamedTuple):
    """These are the arguments of one run, with the inputs in the model's order."""

    inputs: dict[str, Argument]
    out: dict[str, Argument]
    workspace: Argument | None
    stream: Any

    def home(self, device: Device) -> Device:
        """Return the device as seen by the context that they belong to."""
        arrays = *self.inputs.values(), *self.out.values(), self.workspace
        homes = {array.home for array in arrays if isinstance(array, DeviceArray)}
        if self.stream is not None:
            homes.add(device.home_of(self.stream))
        if len(homes) > 1:
            raise InputError("the arrays and the queue of one run must all belong to one context, but these do not")
        return homes.pop() if homes else device


def check_output(name: str, array: Argument, spec: Spec) -> None:
    if array.shape != spec.shape or array.dtype != spec.dtype:
        raise InputError(f"out[{name!r}] is {array.dtype}{list(array.shape)}; expected {spec.dtype}{list(spec.shape)}")


def check_workspace(array: Argument, needed: int, device: Device) -> None:
    if isinstance(array, DeviceArray) == (device.name == "cpu"):
        raise InputError(f"the workspace must be on the model's device, {device.name}")
    if isinstance(array, DeviceArray):
        (start, end), steps = array.span[1:], array.strides.steps if array.strides else (1,)
    else:
        (start, end), steps = np.lib.array_utils.byte_bounds(array), array.strides
    if array.dtype != U8 or len(array.shape) != 1 or end - start != array.shape[0] or steps[0] < 0:
        raise InputError(f"the workspace is {array.dtype}{list(array.shape)}; expected a contiguous 1-D uint8 array")
    if array.shape[0] < needed:
        raise InputError(f"the workspace has {array.shape[0]} bytes; these inputs need {needed}")
    if needed and start % device.alignment:
        raise InputError(f"the workspace is misaligned: it must start on a multiple of {device.alignment} bytes")
