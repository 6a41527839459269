"""What a device has. Schedules decide from this alone, never from what the device is called."""

from dataclasses import dataclass

from fusewright.dtypes import HALVES, DType

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Hardware:
    units: int  # cores or multiprocessors that run work-groups side by side
    vector_bytes: int  # the widest load, and on a CPU the width of a register
    registers: int  # vector registers that a thread may fill
    fast_bytes: int  # memory close to a unit: shared memory, or the cache that a core has to itself

    # Rough rates for the cost model. Only their ratios matter.
    flops: float
    bandwidth: float
    launch_seconds: float

    scratch_bytes: int = 0  # a task may spread its fast memory over this much of the ordinary kind
    group_size: int = 1  # most threads in a work-group; 1 on a CPU, where a group is a task for one core
    shares_memory: bool = False  # a group's threads exchange data quickly; not so where local memory is emulated
    warp: int = 1  # threads that can shuffle values among themselves
    shuffles: bool = False  # it has the instruction for that; otherwise the values go through shared memory
    matrix_types: tuple[DType | str, ...] = ()  # operand types of the 16x8x16 matrix instruction
    dots: tuple[tuple[DType, DType], ...] = ()  # integer types whose 32-bit words one instruction multiplies
    small_byte_dot: bool = False  # multiplies uint8 by int8 too, but exactly only while pairs add up within 16 bits
    block_matrices: bool = False  # four warps can multiply 64 rows at once, straight from shared memory
    warp_instructions: bool = False  # without them, matrix steps are spelled out in shared memory
    overlaps_launches: bool = False  # a kernel can start, and fetch its weights, before the previous one ends
    rounds_once: bool = False  # a multiply-add is sure to use its product unrounded
    cluster_groups: int = 1  # most groups that can run together and write to one another's shared memory
    math_library: bool = False  # has fast exponentials, logarithms and sines of its own
    quick_math: bool = False  # has instructions for 2^x and 1/x, and for a max and min that NaN passes through
    converts_half: bool = True  # has instructions between float16 and float32
    float64: bool = True
    max_arguments: int = 120
    max_allocation: int = 0  # bytes; 0 if one allocation may take all memory
    max_lanes: int = 64  # of a vector that the compiler keeps whole, in as many registers as that takes
    image_rows: int = 0  # most rows of an image; 0 if there are no images
    image_pixels: int = 0  # most pixels of an image that is one line over a buffer
    images_over_buffers: bool = False  # an image with rows can lie over a buffer too, and so takes no more memory

    @property
    def threaded(self) -> bool:
        """Whether a group is many threads, as on a GPU, rather than one thread with wide vectors."""
        return self.group_size > 1

    def multiplies_halves(self, dtype: DType) -> bool:
        return dtype in HALVES and dtype in self.matrix_types

    def sorts(self, length: int) -> bool:
        """Whether one task has room for two copies of so many keys and their places."""
        return 16 * length <= max(self.fast_bytes // 2, self.scratch_bytes)

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)
