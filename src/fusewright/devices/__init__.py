"""Devices compile kernels, hold memory and launch whole models."""

import logging
import re
from collections.abc import Iterator
from importlib import import_module

from fusewright.devices.base import Device
from fusewright.errors import DeviceError, InputError
from fusewright.system import may_have_gpu

log = logging.getLogger(__name__)


def open_device(name: str = "auto", threads: int | None = None) -> Device:
    """Each kind is imported only when asked for: loading a GPU driver is slow, and spoils `fork`."""
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 1024):
        raise InputError(f"threads is {threads!r}; it must be a whole number from 1 to 1024")
    if (name := str(name)) not in ("auto", "cpu"):  # A `torch.device` will do for a name.
        return _open_named(name, threads)
    for found in _each_device("cuda", "opencl") if name == "auto" and may_have_gpu() else ():
        if isinstance(found, DeviceError):
            log.info("passing over a device: %s", found)
        elif found.is_gpu:
            return found
    from fusewright.devices.cpu.device import CpuDevice

    return CpuDevice.open(threads)


def _open_named(name: str, threads: int | None) -> Device:
    from fusewright.devices.opencl.profiles import PROFILES, AbsentDevice

    profiles = "|".join(PROFILES)
    spelling = rf"cpu@\w[\w.-]*|{profiles}|(opencl|cuda(?!.*@))(?::(\d+))?(?:@({profiles}))?"
    if not (match := re.fullmatch(spelling, name)):
        raise DeviceError(
            f"there is no device {name!r}; use 'auto', 'cpu', 'opencl' or 'cuda', the last two with ':N', "
            f"'cpu@' and LLVM's name for a processor, or a profile, alone or after 'opencl@': {', '.join(PROFILES)}"
        )
    kind, number = match[1], int(match[2] or 0)
    if kind == "cuda":
        from fusewright.devices.cuda.device import CudaDevice

        return CudaDevice.open(number)
    if kind == "opencl":
        from fusewright.devices.opencl.device import OpenCLDevice

        return OpenCLDevice.open(number, match[3])
    if name.startswith("cpu@"):
        from fusewright.devices.cpu.named import open_named

        return open_named(name.removeprefix("cpu@"), threads)
    return AbsentDevice(name)


def all_devices() -> tuple[list[Device], list[DeviceError]]:
    """Return every usable device of this machine, and the reason for each other one and for each kind that has none."""
    found = [open_device("cpu"), *_each_device("opencl", "cuda")]
    return [x for x in found if isinstance(x, Device)], [x for x in found if isinstance(x, DeviceError)]


def _each_device(*kinds: str) -> Iterator[Device | DeviceError]:
    for kind in kinds:
        try:
            count = import_module(f"{__name__}.{kind}.device").count_devices()
        except DeviceError as error:
            yield error
            continue
        for number in range(max(1, count)):  # Where there is none, opening the first says what to install.
            try:
                yield open_device(f"{kind}:{number}")
            except DeviceError as error:
                yield error
