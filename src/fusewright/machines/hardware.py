"""What a device has. Schedules decide from this alone, never from what the device is called."""

from dataclasses import dataclass, field

from fusewright.dtypes import HALVES, DType
from fusewright.machines import h100, zen3
from fusewright.machines.costs import CpuCosts, GpuCosts
from fusewright.machines.instructions import WARP, WARPGROUP, Instruction

CACHE_LINE = 64  # A line has this many bytes.
MOST_CHANNELS = 4  # A CPU takes pixels of at most this many channels apart in its registers.


@dataclass(frozen=True)
class Hardware:
    cores: int  # A GPU's cores are its SMs. Each runs whole workgroups.
    vector_bytes: int  # This is the widest load, and on a CPU the width of a register.
    registers: int  # A thread may fill this many vector registers.
    shared_bytes: int  # On a CPU, shared memory is an array in the cache that a core has to itself.

    # The cost model needs only the ratios of these rates to be roughly right.
    flops: float
    bandwidth: float
    launch_seconds: float
    cpu_costs: CpuCosts = field(default=zen3.COSTS, repr=False)
    gpu_costs: GpuCosts = field(default=h100.COSTS, repr=False)

    instructions: tuple[Instruction, ...] = ()  # Where several take the same types, the best comes first.
    has_fma: bool = False  # A multiply-add is sure to use its product unrounded.
    multiplies_by_lane: bool = False  # A factor can be any lane of a register, which spares loading it alone.
    multiplies_long: bool = False  # An instruction adds the products of 16-bit lanes to 32-bit ones, lane by lane.
    extremes_pass_nan: bool = False  # There are a max and a min for float32 that NaN passes through.
    converts_half: bool = True  # There are instructions between float16 and float32.
    converts_bfloat16: bool = False  # An instruction rounds float32 to bfloat16, though subnormal numbers may give 0.
    float64: bool = True
    math_library: bool = False  # The device has fast exponentials, logarithms and sines of its own.
    quick_math: bool = False  # There are instructions for 2^x and 1/x.

    max_threads: int = 1  # A workgroup has at most this many. On a CPU, it is a task for one thread.
    has_shared_memory: bool = False  # A workgroup's threads exchange data quickly; some mobile GPUs only emulate that.
    warp: int = 1  # This many threads can shuffle values among themselves.
    shuffles: bool = False  # There is an instruction for that; otherwise the values go through shared memory.
    async_copies: bool = False  # Data can go from global to shared memory in the background.
    warp_specialization: bool = False  # There are mbarriers, a TMA unit, and registers that change warpgroups.
    dependent_launch: bool = False  # A kernel can start, and fetch its weights, before the previous one ends.
    max_cluster: int = 1  # This many workgroups can run together and write to one another's shared memory.

    scratch_bytes: int = 0  # A CPU's task may spread its shared memory over this much of the ordinary kind.
    max_arguments: int = 120
    max_allocation: int = 0  # This is in bytes, or 0 if one allocation may take all memory.
    max_lanes: int = 64  # The code generator keeps such a vector whole, in as many registers as that takes.
    gathers: bool = False  # It also shuffles the bytes of whole vectors of any length, as C-like languages cannot.
    image_rows: int = 0  # This is the height of the tallest image, or 0 if there are no images.
    image_pixels: int = 0  # This is the length of the longest image that is one line over a buffer.
    images_over_buffers: bool = False  # An image with rows can lie over a buffer too, and so takes no more memory.

    @property
    def simt(self) -> bool:
        """Whether a workgroup is many threads, as on a GPU, rather than one thread with wide vectors."""
        return self.max_threads > 1

    def instruction(self, lhs: DType | str, rhs: DType | str, threads: int = 1) -> Instruction | None:
        """Return the best instruction with which so many threads multiply these types: for one, a dot product."""
        rows = (x for x in self.instructions if x.threads == threads and (threads > 1 or x.shape[0] == 1))
        return next((x for x in rows if (x.lhs, x.rhs) == (lhs, rhs)), None)

    def matrix(self, dot: Instruction) -> Instruction | None:
        """Return an instruction with which one thread multiplies the same types, and several rows at once."""
        rows = (x for x in self.instructions if x.threads == 1 and x.shape[0] > 1)
        return next((x for x in rows if (x.lhs, x.rhs) == (dot.lhs, dot.rhs)), None)

    def mma(self, dtype: DType | str) -> Instruction | None:
        return self.instruction(dtype, dtype, WARP)

    def wgmma(self, dtype: DType) -> Instruction | None:
        return self.instruction(dtype, dtype, WARPGROUP)

    @property
    def dots(self) -> list[Instruction]:
        """The dot products that are exact for all operands."""
        return [x for x in self.instructions if x.threads == x.shape[0] == 1 and not x.saturates]

    def multiplies_halves(self, dtype: DType) -> bool:
        return dtype in HALVES and bool(self.mma(dtype))

    def sorts(self, length: int) -> bool:
        """Tell whether one task has room for two copies of so many keys and their places."""
        return 16 * length <= max(self.shared_bytes // 2, self.scratch_bytes)

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)
