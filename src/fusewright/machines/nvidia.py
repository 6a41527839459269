"""An NVIDIA GPU as schedules see it, from its compute capability (90 for 9.0)."""

from fusewright.machines.hardware import Hardware
from fusewright.machines.instructions import DP4A, TENSOR_CORE_INSTRUCTIONS, WARP


def describe_nvidia(capability: int, multiprocessors: int, shared_bytes: int) -> Hardware:
    return Hardware(
        cores=multiprocessors,
        vector_bytes=16,
        registers=48,
        shared_bytes=shared_bytes,
        flops=multiprocessors * 4e11,
        bandwidth=multiprocessors * 2.2e10,
        launch_seconds=1.5e-6,
        max_threads=1024,
        has_shared_memory=True,
        warp=WARP,
        shuffles=True,
        instructions=(DP4A, *(x for capabilities, x in TENSOR_CORE_INSTRUCTIONS if capability in capabilities)),
        async_copies=True,
        warp_specialization=capability == 90,
        dependent_launch=capability >= 90,
        max_cluster=16 if capability == 90 else 8 if capability > 90 else 1,  # Every GPU with clusters allows 8.
        math_library=True,
        quick_math=capability >= 80,
        extremes_pass_nan=capability >= 80,
        max_arguments=256,
    )
