"""What an OpenCL driver says about a device, and what that means for schedules."""

from dataclasses import dataclass, replace

from fusewright.codegen.c import Dialect, print_kernel
from fusewright.codegen.opencl import DOTS, SHUFFLES, dialect, spilling
from fusewright.errors import UnsupportedError
from fusewright.index import Index
from fusewright.kernel.ir import Kernel
from fusewright.machines.hardware import Hardware
from fusewright.machines.instructions import DP4A

ARGUMENT_BYTES = 8
RESERVED_LOCAL_BYTES = 256  # Drivers keep a little for themselves.
LEAST_SUBGROUP = 8  # Compilers choose the width kernel by kernel, and none that shuffles goes below this.
# Their functions exist only in languages after OpenCL C 1.2.
LATER_EXTENSIONS = "cl_khr_subgroup_shuffle", "cl_khr_integer_dot_product"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults are those of a plain mobile GPU."""

    name: str
    cores: int
    max_threads: int
    local_bytes: int = 32 * 1024
    real_local_memory: bool = False
    max_allocation: int
    parameter_bytes: int = 1024
    alignment: int = 128  # A sub-buffer starts at a multiple of this many bytes.
    image_side: int = 0  # It counts pixels, and is 0 without images.
    image_buffer_pixels: int = 65536  # A one-dimensional image over a buffer may have this many.
    # A row of an image over a buffer has a multiple of so many pixels; 0 rules such images out.
    pitch_alignment: int = 0
    float64: bool = False
    denormals: bool = True
    unified_memory: bool = True
    extensions: frozenset[str] = frozenset()
    subgroup: int = LEAST_SUBGROUP
    workgroup_registers: int = 0  # A workgroup may have this many of 32 bits; it is 0 if the driver does not say.
    core_vector_bytes: int = 0  # It is 0 unless the device is a CPU.

    def imposed_on(self, actual: "Traits") -> "Traits":
        """These limits on top of those of the device that really runs the kernels."""
        return replace(
            self,
            name=f"{self.name} profile on {actual.name}",
            max_threads=min(self.max_threads, actual.max_threads),
            local_bytes=min(self.local_bytes, actual.local_bytes),
            max_allocation=min(self.max_allocation, actual.max_allocation),
            parameter_bytes=min(self.parameter_bytes, actual.parameter_bytes),
            alignment=max(self.alignment, actual.alignment),
            image_side=min(self.image_side, actual.image_side),
            image_buffer_pixels=min(self.image_buffer_pixels, actual.image_buffer_pixels),
            float64=self.float64 and actual.float64,
            extensions=self.extensions & actual.extensions,
            subgroup=min(self.subgroup, actual.subgroup),
        )

    @property
    def build_options(self) -> list[str]:
        """Every driver takes these options."""
        return ["-w"] if self.denormals else ["-w", "-cl-denorms-are-zero"]

    @property
    def needs_later_language(self) -> bool:
        return not self.extensions.isdisjoint(LATER_EXTENSIONS)

    @property
    def dialect(self) -> Dialect:
        flushing = set() if self.denormals else {"cl_khr_fp16"}  # The core functions keep subnormal halves even there.
        return dialect(self.extensions - flushing, bool(self.core_vector_bytes))

    @property
    def hardware(self) -> Hardware:
        cores = self.cores if self.cores < 1024 else 8  # A driver that does not know may claim 9999.
        shuffles = not self.extensions.isdisjoint(SHUFFLES)
        gpu = Hardware(
            cores=cores,
            vector_bytes=16,
            registers=48 if self.workgroup_registers >= 65536 else 32 if self.real_local_memory else 16,
            shared_bytes=min(self.local_bytes, 64 * 1024) - RESERVED_LOCAL_BYTES,
            flops=cores * 3e11,
            bandwidth=cores * 1.5e10,
            launch_seconds=4e-6,
            max_threads=max(2, 1 << min(256, self.max_threads).bit_length() - 1),
            has_shared_memory=self.real_local_memory,
            warp=self.subgroup if shuffles else 1,
            shuffles=shuffles,
            instructions=() if self.extensions.isdisjoint(DOTS) else (DP4A,),
            math_library=True,
            float64=self.float64,
            max_arguments=min(120, self.parameter_bytes // ARGUMENT_BYTES - 8),
            max_allocation=self.max_allocation,
            image_rows=self.image_side,
            image_pixels=self.image_buffer_pixels if self.image_side else 0,
            images_over_buffers=self.pitch_alignment > 0,
        )
        if not self.core_vector_bytes:
            return gpu
        # A CPU runs the threads of a workgroup one after another, so it does best with one thread and wide vectors.
        return replace(
            gpu,
            vector_bytes=self.core_vector_bytes,
            registers=32 if self.core_vector_bytes == 64 else 16,
            shared_bytes=min(self.local_bytes // 2, 512 * 1024),  # On a CPU, schedules take it as a size to aim at.
            flops=cores * self.core_vector_bytes * 2.8e9,
            launch_seconds=1e-5,
            max_threads=1,
            warp=1,
            shuffles=False,
            instructions=(),
            math_library=False,
            converts_half=False,
            max_lanes=16,
        )

    def spills(self, shared_bytes: Index) -> bool:
        """Tell whether a kernel with so much shared memory has it in a buffer instead."""
        return not isinstance(shared_bytes, int) or shared_bytes > self.local_bytes - RESERVED_LOCAL_BYTES

    def print(self, kernel: Kernel) -> str:
        spills = self.spills(kernel.shared_bytes)
        if (needed := ARGUMENT_BYTES * (len(kernel.buffers) + len(kernel.sizes) + 2 * spills)) > self.parameter_bytes:
            raise UnsupportedError(
                f"kernel {kernel.name} needs {needed} bytes of arguments, but {self.name} takes "
                f"{self.parameter_bytes}; compile with fuse=False"
            )
        return print_kernel(kernel, spilling(self.dialect) if spills else self.dialect)
