"""Joining the runtime to the compiler."""

from fusewright.devices.base import Device
from fusewright.devices.cache import Cache
from fusewright.dtypes import F8
from fusewright.errors import UnsupportedError
from fusewright.runtime.loader import Loaded, Loader
from fusewright.runtime.options import Options
from fusewright.runtime.session import Session
from fusewright.runtime.signature import Request
from fusewright.runtime.source import Source


def open_session(device: Device, options: Options, cache: Cache | None = None) -> Session:
    if options.float8 and not device.hardware.mma(F8):
        raise UnsupportedError(
            f"{device.description} cannot multiply 8-bit floats, which takes CUDA and sm_89 or later; "
            "use precision='float16'"
        )
    return Session(options, Loader(device, cache or Cache()), build)


def build(source: Source, request: Request, options: Options, loader: Loader) -> list[Loaded]:
    from fusewright.compiler.building import Builder  # A warm start does without the compiler.

    return Builder(options, loader).build(source, request)
