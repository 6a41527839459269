"""Exporting a model as a C library: a header, one object file and the weights.

contents.py settles what goes in. tables.py turns each plan into steps for the CPU's driver, with sizes still open, and
library.py links those with the kernels, the driver and the functions in library.ll.
"""

from collections.abc import Iterable, Mapping

from fusewright.codegen.native import Processor
from fusewright.codegen.processors import processor_named
from fusewright.devices.cpu.device import CpuDevice
from fusewright.errors import InputError, UnsupportedError
from fusewright.export.contents import Contents
from fusewright.export.header import check_name, header
from fusewright.export.library import object_code
from fusewright.export.weights import WeightsFile
from fusewright.runtime.session import Session
from fusewright.runtime.source import Source

SUFFIXES = ".h", ".o", ".weights"


def exported(
    source: Source, session: Session, name: str, state: Mapping[str, str], host: str | None
) -> dict[str, Iterable[bytes | memoryview]]:
    """Return the content of each file, by its name. `host` is the processor that drives an OpenCL device."""
    check_name(name)
    device, opencl = session.device, getattr(session.device, "traits", None)
    if isinstance(device, CpuDevice):
        if host is not None:
            raise InputError(f"host is for OpenCL; for another processor's own kernels, use the device 'cpu@{host}'")
        processor, target, libraries = device.processor, device.description, "-lpthread and -lm"
    elif opencl:
        processor = Processor.host() if host is None else processor_named(host)
        target, libraries = f"{opencl.name}, driven from {processor.architecture}", "-lOpenCL and -lpthread"
    else:
        raise UnsupportedError(f"a model on {device.name} cannot be exported; load it for 'cpu', 'opencl' or a profile")
    weights = WeightsFile(contents := Contents(source, session, state))
    code = object_code(name, contents, weights, processor, opencl)
    parts: tuple[Iterable[bytes | memoryview], ...] = (
        [header(name, contents, target, libraries).encode()],
        [code],
        weights,
    )
    return {name + suffix: part for suffix, part in zip(SUFFIXES, parts)}
