"""An NVIDIA GPU."""

import ctypes
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from fusewright.codegen.c import print_kernel
from fusewright.codegen.cuda import CUDA, compile_source, compiler_version
from fusewright.devices import dlpack
from fusewright.devices.base import Device, DeviceArray, Executor, strides_of
from fusewright.devices.cuda.context import PrimaryContext
from fusewright.devices.cuda.driver import LEGACY_STREAM, OLDEST_RELEASE, check, cu, stream_handle
from fusewright.devices.cuda.executor import CudaExecutor
from fusewright.devices.cuda.memory import Allocation, CudaArray
from fusewright.devices.drivers import cached_code
from fusewright.devices.memory import as_bytes
from fusewright.dtypes import Array
from fusewright.errors import DeviceError, InputError
from fusewright.index import Strides
from fusewright.kernel.ir import Kernel
from fusewright.kernel.memory import BUFFER_ALIGNMENT
from fusewright.machines.nvidia import describe_nvidia

OLDEST_CAPABILITY = 75  # This release of NVRTC compiles for nothing older.


@lru_cache(maxsize=1024)
def _layout(
    shape: tuple[int, ...], steps: tuple[int, ...] | None, start: int, size: int
) -> tuple[Strides | None, int, int]:
    """Return the strides of an array that starts `start` bytes past an aligned address, and its span from there."""
    if start % size:
        raise InputError(f"it is misaligned: its address must be a multiple of {size}")
    # CuPy 14 divides negative byte strides as unsigned numbers. Multiplying back, modulo 2^64, undoes that.
    steps = steps and tuple(ctypes.c_int64(step * size).value // size for step in steps)
    strides, first, end = strides_of(
        shape, steps or [math.prod(shape[i + 1 :]) for i in range(len(shape))], start // size
    )
    return strides, first * size, end * size


def count_devices() -> int:
    try:
        check(cu.cuInit(0))
        if (release := check(cu.cuDriverGetVersion())) < 1000 * OLDEST_RELEASE:
            raise DeviceError(f"the driver is for CUDA {release // 1000}.{release % 1000 // 10}")
        return int(check(cu.cuDeviceGetCount()))
    except (RuntimeError, DeviceError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"CUDA cannot start ({reason}); it needs an NVIDIA GPU and driver 580 or later") from None


class CudaKernel:
    """Its module is unloaded after it."""

    def __init__(self, context: PrimaryContext, code: bytes, name: str, shared_bytes: int, clusters: bool) -> None:
        with context:
            module = check(cu.cuModuleLoadData(code))
            weakref.finalize(self, context.defer, cu.cuModuleUnload, module).atexit = False
            self.handle = check(cu.cuModuleGetFunction(module, name.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self.handle, limit, shared_bytes))
            if clusters:
                large = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                check(cu.cuFuncSetAttribute(self.handle, large, 1))


class CudaDevice(Device):
    is_gpu, alignment = True, BUFFER_ALIGNMENT
    prelude = CUDA.prelude

    def __init__(self, number: int) -> None:
        self.number, self.handle = number, check(cu.cuDeviceGet(number))
        self.name = f"cuda:{number}" if number else "cuda"
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        title = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self.description = f"{title}, sm_{self.capability}"
        if self.capability < OLDEST_CAPABILITY:
            raise DeviceError(f"{self.name} ({self.description}) is older than sm_{OLDEST_CAPABILITY}; try 'opencl'")
        if not self.attribute("MEMORY_POOLS_SUPPORTED"):
            raise DeviceError(f"the driver has no memory pools for {self.name} ({self.description}); try 'opencl'")
        self.fingerprint = f"sm_{self.capability} {compiler_version()} driver {check(cu.cuDriverGetVersion())}"
        self.context = PrimaryContext(number)
        self._shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._has_clusters = bool(self.attribute("CLUSTER_LAUNCH"))
        usual = describe_nvidia(self.capability, self.attribute("MULTIPROCESSOR_COUNT"), self._shared_bytes)
        self.hardware = replace(usual, max_cluster=self._largest_cluster() if self._has_clusters else 1)

    @staticmethod
    @cache
    def open(number: int) -> "CudaDevice":
        if number >= (count := count_devices()):
            raise DeviceError(f"there is no CUDA device {number}: {count} found")
        return CudaDevice(number)

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))

    def _largest_cluster(self) -> int:
        """Count the workgroups of the largest cluster, if each fills an SM. It depends on how the chip was cut, and the
        driver tells it only for a kernel."""
        source = 'extern "C" __global__ void probe() {}'
        code = cached_code(self.fingerprint, source, partial(compile_source, capability=self.capability))
        (kernel,), launch = self.load(code, ["probe"]), cu.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.sharedMemBytes = 1024, 1, 1, self._shared_bytes
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 1024, 1, 1
        with self.context:
            return max(1, int(check(cu.cuOccupancyMaxPotentialClusterSize(kernel.handle, launch))))

    @staticmethod
    def print(kernel: Kernel) -> str:
        return print_kernel(kernel, CUDA)

    def compile(self, sources: Sequence[str]) -> bytes:
        return compile_source("\n".join([self.prelude, *sources]), self.capability)

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        return [CudaKernel(self.context, code, name, self._shared_bytes, self._has_clusters) for name in names]

    def upload(self, array: Array) -> Allocation:
        """Runs on other streams hold their job, and so its weights, until they have ended."""
        return self._filled(array, LEGACY_STREAM)

    def _filled(self, array: Array, stream: Any) -> Allocation:
        data = as_bytes(array)
        with self.context:
            allocation = Allocation(self.context, data.size, stream)
            check(cu.cuMemcpyHtoDAsync(allocation.address, data.ctypes.data, data.size, allocation.stream))
            check(cu.cuStreamSynchronize(allocation.stream))
        return allocation

    def executor(self) -> Executor:
        return CudaExecutor(self.context, self.hardware)

    def fast_path_key(self, arrays: Sequence[Any], stream: Any, located: bool) -> tuple[object, Sequence[Any]] | None:
        """This serves tensors like PyTorch's on the stream that their library is using, which needs no ordering."""
        kind: Any = type(arrays[0]) if arrays else object
        key, arguments = list[object](), []
        if (query := dlpack.stream_query(kind)) is None or not hasattr(kind, "get_device"):
            return super().fast_path_key(arrays, stream, located)
        for array in arrays:
            if type(array) is not kind or array.get_device() != self.number:
                return None
            past = (address := array.data_ptr()) % BUFFER_ALIGNMENT
            key += array.shape, array.stride(), array.dtype, address if located else past
            arguments.append((address - past, array))
        return (tuple(key), arguments) if (query(self.number) or LEGACY_STREAM) == stream_handle(stream) else None

    def arrays_at(self, addresses: Iterable[int]) -> list[Any]:
        return [(address - address % BUFFER_ALIGNMENT, None) for address in addresses]

    def adopt(self, array: Any, stream: Any) -> DeviceArray:
        try:
            capsule = array.__dlpack__(stream=stream_handle(stream))
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise InputError(f"it cannot be shared with {self.name} through DLPack: {error}") from None
        tensor = dlpack.tensor_in(capsule)
        if tensor.device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED) or tensor.device_id != self.number:
            raise InputError(f"it is on another device, but the model runs on {self.name}")
        dtype, rank, address = dlpack.element_type(tensor), tensor.rank, tensor.data + tensor.byte_offset
        shape, steps, past = tuple(tensor.shape[:rank]), tensor.strides, address % BUFFER_ALIGNMENT
        strides, first, end = _layout(shape, tuple(steps[:rank]) if steps else None, past, dtype.itemsize)
        base = address - past
        return DeviceArray(shape, dtype, strides, base, (0, base + first, base + end), self, array, capsule)

    def send(self, array: Array, stream: Any) -> CudaArray:
        return CudaArray(self._filled(array, stream), array.shape, array.dtype, self.number)

    def download(self, array: DeviceArray, stream: Any) -> Array:
        _, first, end = array.span
        covered = np.empty((end - first) // array.dtype.itemsize, array.dtype)
        with self.context:
            check(cu.cuMemcpyDtoHAsync(covered.ctypes.data, first, covered.nbytes, stream_handle(stream)))
            check(cu.cuStreamSynchronize(stream_handle(stream)))
        if array.strides is None:
            return covered.reshape(array.shape)
        start = array.strides.offset - (first - array.memory) // array.dtype.itemsize
        steps = [step * array.dtype.itemsize for step in array.strides.steps]
        return np.lib.stride_tricks.as_strided(covered[start:], array.shape, steps).copy()
