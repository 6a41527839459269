"""An OpenCL device, which builds kernels and takes callers' arrays."""

import tempfile
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.devices.base import Device, DeviceArray, Executor, strides_of
from fusewright.devices.builders import Builders
from fusewright.devices.memory import as_bytes
from fusewright.devices.opencl import building
from fusewright.devices.opencl.context import DeviceContext
from fusewright.devices.opencl.driver import cl, devices, flush_others, reporting
from fusewright.devices.opencl.executor import OpenCLExecutor
from fusewright.dtypes import Array
from fusewright.errors import DeviceError, InputError
from fusewright.kernel.ir import Kernel
from fusewright.machines.hardware import Hardware

_FIELDS = "shape", "strides", "offset", "dtype", "context", "base_data.size"
_LAYOUT, _PLACE = attrgetter(*_FIELDS), attrgetter(*_FIELDS, "base_data.int_ptr")


def count_devices() -> int:
    return len(devices())


class OpenCLDevice(DeviceContext, Device):
    """Schedules see `hardware`, if that is given."""

    def __init__(
        self, number: int, context: Any = None, hardware: Hardware | None = None, profile: str | None = None
    ) -> None:
        device, self.number, self.profile = devices()[number], number, profile
        if device.version.split()[1] in ("1.0", "1.1") or not (device.available and device.compiler_available):
            raise DeviceError(f"{device.name} ({device.version}) cannot be used; it needs OpenCL 1.2 and a compiler")
        super().__init__(device, context, profile)
        self.name = "opencl" + (f":{number}" if number else "") + (f"@{profile}" if profile else "")
        self.description, self.alignment = self.traits.name, self.traits.alignment
        self.hardware, self.prelude = hardware or self.traits.hardware, self.traits.dialect.prelude
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.options = self._build_options()
        # Asked for a binary, PoCL generates every kernel's code, and then again at its launch. It has its own cache.
        self.loads_source = bool(self.actual.core_vector_bytes and cl.characterize.has_src_build_cache(device))
        # Some drivers name their release only in the device's version.
        versions = device.platform.version, device.version, device.driver_version
        self.fingerprint = " ".join([self.actual.name, *versions, *self.options])
        apart = "cl_nv_compiler_options" in self.actual.extensions  # NVIDIA's driver builds one program at a time.
        self.builders = self.new_builders() if apart else None
        self._written = 0  # This counts the kernels since the last build.
        self.kernels_per_module = building.KERNELS_PER_BUILD if apart else 16  # Drivers take long to start each build.
        self._in_other_contexts: dict[Any, OpenCLDevice] = {}

    @staticmethod
    @cache
    def open(number: int, profile: str | None = None) -> "OpenCLDevice":
        if number >= len(devices()):
            raise DeviceError(
                f"there is no OpenCL device {number}: {len(devices())} found; install your GPU's OpenCL driver, "
                "or PoCL to run on the CPU (pip install 'pyopencl[pocl]')"
            )
        return OpenCLDevice(number, profile=profile)

    def _build_options(self) -> list[str]:
        options = self.traits.build_options
        if self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        version = self.device.version.split()[1][0]
        if version in "23" and self.traits.needs_later_language:
            options.append(f"-cl-std=CL{version}.0")
        return options

    def new_builders(self) -> Builders:
        platform = self.device.platform
        arguments = platform.name, str(platform.get_devices().index(self.device)), *self.options
        return Builders(self._binary, building.__file__, arguments, building.MOST_PROCESSES)

    def print(self, kernel: Kernel) -> str:
        self._written += 1
        if self.builders and self._written > self.kernels_per_module and self._written % self.kernels_per_module == 0:
            self.builders.add_process()  # It takes a second to start, so it does while the other kernels are written.
        return self.traits.print(kernel)

    def compile(self, sources: Sequence[str]) -> bytes:
        self._written = 0
        source = "\n".join([self.prelude, *sources])
        try:
            return (self.builders or self._binary)(source)
        except cl.Error as error:
            folder = Path(tempfile.mkdtemp(prefix="fusewright-"))
            (folder / "kernels.cl").write_text(source)
            (folder / "build.log").write_text("\n".join([self.fingerprint, str(error)]))
            raise DeviceError(
                f"the driver of {self.description} failed to build a kernel; the source is in {folder / 'kernels.cl'} "
                f"and the log in {folder / 'build.log'}; please report them, and try fuse=False or device='cpu'"
            ) from None

    def _binary(self, source: str) -> bytes:
        program = self._build(source)
        if self.loads_source:
            return source.encode()
        position = program.get_info(cl.program_info.DEVICES).index(self.device)
        return bytes(program.get_info(cl.program_info.BINARIES)[position])

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        with reporting("load a kernel"):
            program = self._build(code.decode(errors="replace") if self.loads_source else code)
            # Some drivers forget a program that only its kernels refer to.
            return [(program, cl.Kernel(program, name)) for name in names]

    def _build(self, code: str | bytes) -> Any:
        origin = (code,) if isinstance(code, str) else ([self.device], [code])
        return cl.Program(self.context, *origin).build(self.options, [self.device], cache_dir=False)

    def most_threads(self, function: Any) -> int:
        return int(function[1].get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device))

    def upload(self, array: Array) -> Any:
        if not array.size:
            return self.allocate(0)
        return self.allocate(array.nbytes, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, as_bytes(array))

    def weight_of(self, memory: Any) -> Array:
        with reporting("download a weight"):
            cl.enqueue_copy(self.queue, array := np.empty(memory.size, np.uint8), memory)
        return array

    def executor(self) -> Executor:
        return OpenCLExecutor(self)

    def home_of(self, stream: Any) -> Device:
        if not isinstance(stream, cl.CommandQueue):
            raise InputError(f"stream is a {type(stream).__name__}; an OpenCL model takes a pyopencl.CommandQueue")
        return self._within(stream.context)

    def _within(self, context: Any) -> "OpenCLDevice":
        if self.device not in context.devices:
            raise InputError(f"it belongs to a context without the model's device, {self.description}")
        if context == self.context:
            return self
        if context not in self._in_other_contexts:
            self._in_other_contexts[context] = OpenCLDevice(self.number, context, self.hardware, self.profile)
        return self._in_other_contexts[context]

    def fast_path_key(self, arrays: Sequence[Any], stream: Any, located: bool) -> tuple[object, Sequence[Any]] | None:
        if {*map(type, arrays)} != {cl.array.Array}:
            return super().fast_path_key(arrays, stream, located)
        context = stream.context if type(stream) is cl.CommandQueue else type(stream)
        try:
            return (context, *map(_PLACE if located else _LAYOUT, arrays)), arrays
        except AttributeError:  # An empty array has no buffer.
            return None

    def adopt(self, array: Any, stream: Any) -> DeviceArray:
        if not isinstance(array, cl.array.Array):
            raise InputError(f"it is on another kind of device, but the model runs on {self.name}")
        size = array.dtype.itemsize
        if array.offset % size or any(stride % size for stride in array.strides):
            raise InputError(f"it is misaligned: its offset and strides must be multiples of {size} bytes")
        strides, first, end = strides_of(array.shape, [s // size for s in array.strides], array.offset // size)
        if first < end and not 0 <= first * size < end * size <= array.base_data.size:
            raise InputError(
                f"it covers bytes {first * size} to {end * size}, but its buffer has {array.base_data.size} bytes"
            )
        span = getattr(array.base_data, "int_ptr", 0), first * size, end * size
        return DeviceArray(array.shape, array.dtype, strides, array.base_data, span, self._within(array.context), array)

    def send(self, array: Array, stream: Any) -> Any:
        with reporting("upload an array"):
            return cl.array.to_device(stream or self.queue, np.require(array, requirements="C"))

    def download(self, array: DeviceArray, stream: Any) -> Array:
        flush_others(queue := stream or array.original.queue or self.queue, array.original.events)
        return np.asarray(array.original.get(queue))
