"""A processor as schedules see it, from LLVM's names for its features."""

from collections.abc import Iterator, Set

from fusewright.dtypes import BF16
from fusewright.machines.hardware import Hardware
from fusewright.machines.instructions import CPU_INSTRUCTIONS, TILE, Instruction

INTEL_BFLOAT16_SLOTS = 4  # Its cores multiply bfloat16 vectors at half the rate of float32 ones.


def describe_cpu(features: Set[str], cores: int, cache_bytes: int, name: str = "") -> Hardware:
    vector_bytes = 64 if {"avx512f", "avx512vl", "avx512bw"} <= features else 32 if "avx2" in features else 16
    return Hardware(
        cores=cores,
        vector_bytes=vector_bytes,
        registers=32 if vector_bytes == 64 or "neon" in features else 16,
        shared_bytes=cache_bytes,
        flops=cores * vector_bytes * 2.8e9,
        bandwidth=cores * 1.4e10,
        launch_seconds=1e-6,
        gathers=True,
        instructions=tuple(_instructions(features, vector_bytes, name)),
        has_fma=bool({"fma", "neon"} & features),
        multiplies_by_lane="neon" in features,
        multiplies_long="neon" in features,
        extremes_pass_nan="neon" in features,
        converts_half=bool({"f16c", "neon"} & features),
        converts_bfloat16="bf16" in features or ("avx512bf16" in features and vector_bytes == 64),
        scratch_bytes=1 << 28,
        max_arguments=256,
    )


def _instructions(features: Set[str], vector_bytes: int, name: str) -> Iterator[Instruction]:
    """No feature tells whether bfloat16 is multiplied faster than float32. On Intel's vector units it is not, so they
    serve only beside AMX, for GEMVs that share its weights. Apple's are not known to be either."""
    for feature, x in CPU_INSTRUCTIONS:
        rows, columns, _ = x.shape
        if feature not in features or 4 * columns * (rows if rows < TILE else 1) != vector_bytes:
            continue
        if feature == "avx512bf16" and not name.startswith("znver"):
            yield from [x._replace(slots=INTEL_BFLOAT16_SLOTS)] * ("amx-bf16" in features)
        elif not (x.lhs == BF16 and name.startswith("apple")):
            yield x
