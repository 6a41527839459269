"""The matrix and dot-product instructions that GEMM schedules build on, one row for each."""

from typing import NamedTuple

from fusewright.dtypes import BF16, F8, F16, F32, I8, I16, I32, U8, DType, as_dtype

WARP = 32  # A warp has this many threads.
WARPGROUP = 4 * WARP
TILE = 16  # One of AMX's registers has this many rows, of as many words.
MOST_TILES = 2  # This many tiles of each operand, and their four of sums, are all of its eight registers.


class Instruction(NamedTuple):
    """It adds the product of an M x K and a K x N matrix to M x N accumulators.

    A dot product has one row, takes each column's K elements from one 32-bit word, and is issued by a single thread.
    """

    name: str
    lhs: DType | str
    rhs: DType | str
    accumulator: DType
    shape: tuple[int, int, int]  # These are M, N and K.
    spelling: str  # The code generator's name for it. Without one, it is emulated in plain arithmetic.
    threads: int = 1  # This many threads issue it together.
    accumulates: bool = True  # Otherwise adding to the accumulators takes an instruction of its own.
    saturates: bool = False  # Neighbouring products are first added in 16 bits, so only small weights are exact.
    slots: float = 1  # A dot product takes as long as this many multiply-adds of float32 vectors.

    @property
    def k_pack(self) -> int:
        """This many neighbours along K make a word."""
        return 4 // as_dtype(self.lhs).itemsize


def _dot(
    name: str,
    lhs: DType | str,
    rhs: DType | str,
    lanes: int,
    spelling: str,
    accumulates: bool = True,
    saturates: bool = False,
) -> Instruction:
    sums, k_pack = (F32, 2) if isinstance(lhs, str) else (I32, 4 // lhs.itemsize)
    return Instruction(name, lhs, rhs, sums, (1, lanes, k_pack), spelling, 1, accumulates, saturates)


# A CPU's rows come with LLVM's name for the feature that brings them. It uses those that fill its vectors,
# or whose tiles' rows do. Those for bfloat16 take subnormal numbers for zero.
CPU_INSTRUCTIONS = (
    ("sse2", _dot("pmaddwd", I16, I16, 4, "llvm.x86.sse2.pmadd.wd", accumulates=False)),
    ("avx2", _dot("pmaddwd", I16, I16, 8, "llvm.x86.avx2.pmadd.wd", accumulates=False)),
    ("avx512bw", _dot("pmaddwd", I16, I16, 16, "llvm.x86.avx512.pmaddw.d.512", accumulates=False)),
    ("avxvnni", _dot("vpdpbusd", U8, I8, 8, "llvm.x86.avx512.vpdpbusd.256")),
    ("avx512vnni", _dot("vpdpbusd", U8, I8, 16, "llvm.x86.avx512.vpdpbusd.512")),
    ("avx2", _dot("pmaddubsw", U8, I8, 8, "llvm.x86.avx2.pmadd.ub.sw", accumulates=False, saturates=True)),
    ("dotprod", _dot("sdot", I8, I8, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")),
    ("avx512bf16", _dot("vdpbf16ps", BF16, BF16, 16, "llvm.x86.avx512bf16.dpbf16ps.512")),
    ("bf16", _dot("bfdot", BF16, BF16, 4, "llvm.aarch64.neon.bfdot.v4f32.v8bf16")),
    ("i8mm", Instruction("smmla", I8, I8, I32, (2, 2, 8), "llvm.aarch64.neon.smmla.v4i32.v16i8")),
    ("bf16", Instruction("bfmmla", BF16, BF16, F32, (2, 2, 4), "llvm.aarch64.neon.bfmmla")),
    ("amx-int8", Instruction("tdpbusd", U8, I8, I32, (TILE, TILE, 4 * TILE), "llvm.x86.tdpbusd")),
    ("amx-bf16", Instruction("tdpbf16ps", BF16, BF16, F32, (TILE, TILE, 2 * TILE), "llvm.x86.tdpbf16ps")),
)

DP4A = _dot("dp4a", I8, I8, 1, "dot4")

# NVIDIA's rows come with the compute capabilities that have them.
TENSOR_CORE_INSTRUCTIONS = (
    (range(75, 1000), Instruction("mma", F16, F16, F32, (16, 8, 16), "mma_float16", WARP)),
    (range(80, 1000), Instruction("mma", BF16, BF16, F32, (16, 8, 16), "mma_bfloat16", WARP)),
    (range(75, 1000), Instruction("mma", I8, I8, I32, (16, 8, 32), "mma_int8", WARP)),
    (range(89, 1000), Instruction("mma", F8, F8, F32, (16, 8, 32), "mma_float8", WARP)),
    (range(90, 91), Instruction("wgmma", F8, F8, F32, (64, 256, 32), "f32.e4m3.e4m3", WARPGROUP)),
    (range(90, 91), Instruction("wgmma", F16, F16, F32, (64, 256, 16), "f32.f16.f16", WARPGROUP)),
    (range(90, 91), Instruction("wgmma", BF16, BF16, F32, (64, 256, 16), "f32.bf16.bf16", WARPGROUP)),
    (range(90, 91), Instruction("wgmma", I8, I8, I32, (64, 256, 32), "s32.s8.s8", WARPGROUP)),
)


def emulated(*dtypes: DType | str, threads: int = WARPGROUP) -> tuple[Instruction, ...]:
    """Return the tensor-core instructions for these types in a form that any GPU can run, to test schedules there."""
    rows = (row for _, row in TENSOR_CORE_INSTRUCTIONS if row.lhs in dtypes and row.threads <= threads)
    return tuple(row._replace(spelling="") for row in rows)
