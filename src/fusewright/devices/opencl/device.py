"""An OpenCL device within one context: ours, or the one that a caller's arrays belong to."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np

from fusewright.devices.base import Device, DeviceArray, Executor, strides_of
from fusewright.devices.memory import as_bytes
from fusewright.dtypes import Array
from fusewright.errors import DeviceError, InputError
from fusewright.hardware import Hardware
from fusewright.kernel.ir import Kernel
from fusewright.targets.c import print_kernel
from fusewright.targets.opencl import OPENCL

try:
    import pyopencl as cl
    import pyopencl.array
except ImportError:
    raise DeviceError("OpenCL needs pyopencl; install it with: pip install 'fusewright[opencl]'") from None


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL failed to {action}: {error}") from None


def describe(device: Any) -> Hardware:
    is_cpu, units = bool(device.type & cl.device_type.CPU), device.max_compute_units
    real_local_memory = device.local_mem_type == cl.device_local_mem_type.LOCAL
    return Hardware(
        units=units,
        vector_bytes=16,
        registers=32 if real_local_memory else 16,
        fast_bytes=min(device.local_mem_size, 64 * 1024) - 256,  # drivers keep a little for themselves
        flops=units * (4e10 if is_cpu else 3e11),
        bandwidth=units * (1e10 if is_cpu else 1.5e10),
        launch_seconds=2e-5 if is_cpu else 4e-6,
        group_size=max(2, min(256, device.max_work_group_size, device.max_work_item_sizes[0])),
        shares_memory=real_local_memory,
        math_library=True,
        float64=bool(device.double_fp_config),
        max_arguments=min(120, device.max_parameter_size // 8 - 8),
    )


@cache
def _devices() -> list[Any]:
    """GPUs first, so that number 0 is the one most likely wanted."""
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


class OpenCLDevice(Device):
    kernels_per_module = 16  # drivers take long to start each build
    compiles_in_parallel = True
    prelude = OPENCL.prelude

    def __init__(self, number: int, context: Any = None, hardware: Hardware | None = None) -> None:
        self.number, self.device = number, _devices()[number]
        device, platform = self.device, self.device.platform
        self.name = f"opencl:{number}" if number else "opencl"
        self.description = f"{device.name.strip()} ({platform.name})"
        self.fingerprint = f"{platform.name} {platform.version} {device.name} {device.version} {device.driver_version}"
        self.hardware = hardware or describe(device)
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.alignment = max(16, device.mem_base_addr_align // 8)
        if context:
            self.context = context
        self._in_other_contexts: dict[Any, OpenCLDevice] = {}

    @staticmethod
    @cache
    def open(number: int) -> "OpenCLDevice":
        if number >= len(_devices()):
            raise DeviceError(
                f"there is no OpenCL device {number}: {len(_devices())} found; install your GPU's OpenCL driver, "
                "or PoCL to run on the CPU (pip install 'pyopencl[pocl]')"
            )
        return OpenCLDevice(number)

    @cached_property
    def context(self) -> Any:
        with reporting("create a context"):
            return cl.Context([self.device])

    @cached_property
    def queue(self) -> Any:
        return cl.CommandQueue(self.context, self.device)

    def print(self, kernel: Kernel) -> str:
        return print_kernel(kernel, OPENCL)

    def compile(self, sources: Sequence[str]) -> bytes:
        exact = self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)
        with reporting("build a kernel"), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self.context, "\n".join([self.prelude, *sources]))
            program.build(options, [self.device], cache_dir=False)
            return bytes(program.binaries[program.devices.index(self.device)])

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        with reporting("load a kernel"), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self.context, [self.device], [code]).build()
        return [(program, name) for name in names]

    def allocate(self, size: int) -> Any:
        with reporting(f"allocate {size} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def upload(self, array: Array) -> Any:
        if not array.size:
            return self.allocate(0)
        with reporting(f"allocate {array.nbytes} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=as_bytes(array))

    def executor(self) -> Executor:
        from fusewright.devices.opencl.executor import OpenCLExecutor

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
            self._in_other_contexts[context] = OpenCLDevice(self.number, context, self.hardware)
        return self._in_other_contexts[context]

    def adopt(self, array: Any, stream: Any) -> DeviceArray:
        if not isinstance(array, pyopencl.array.Array):
            raise InputError(f"it is on another kind of device, but the model runs on {self.name}")
        size = array.dtype.itemsize
        if array.offset % size or any(stride % size for stride in array.strides):
            raise InputError(f"it is misaligned: its offset and strides must be multiples of {size} bytes")
        strides, first, end = strides_of(array.shape, [s // size for s in array.strides], array.offset // size)
        span = getattr(array.base_data, "int_ptr", 0), first * size, end * size
        return DeviceArray(array.shape, array.dtype, strides, array.base_data, span, self._within(array.context), array)

    def download(self, array: DeviceArray, stream: Any) -> Array:
        return np.asarray(array.original.get(stream or array.original.queue or self.queue))
