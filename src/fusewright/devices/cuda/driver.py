"""Calling the CUDA driver."""

from typing import Any

from fusewright.errors import DeviceError, InputError

try:
    from cuda.bindings import __version__ as bindings_version
    from cuda.bindings import driver as cu
except ImportError:
    raise DeviceError(
        "CUDA needs NVIDIA's Python bindings; install them with: pip install 'fusewright[cuda]'"
    ) from None

OLDEST_RELEASE = 13  # Several calls on graphs took other arguments before this release of CUDA.
if int(bindings_version.partition(".")[0]) < OLDEST_RELEASE:
    raise DeviceError(
        f"CUDA needs cuda-bindings {OLDEST_RELEASE}, but {bindings_version} is installed, perhaps by PyTorch; "
        "upgrade with: pip install 'fusewright[cuda]'"
    )

__all__ = ["LEGACY_STREAM", "OLDEST_RELEASE", "check", "cu", "is_capturing", "stream_handle"]

LEGACY_STREAM = 1  # It means the default stream, to the driver and to DLPack alike.
PER_THREAD_STREAM = 2


def check(result: tuple[Any, ...]) -> Any:
    """Return what a driver call returned besides its status."""
    if result[0]:
        advice = "; use a smaller batch, or free other arrays" if result[0].name.endswith("OUT_OF_MEMORY") else ""
        raise DeviceError(f"the CUDA driver reported {result[0].name}{advice}")
    return result[1] if len(result) == 2 else result[1:]


def stream_handle(stream: Any) -> int:
    """PyTorch's and CuPy's streams, anything with `__cuda_stream__`, or a plain handle."""
    if stream is None:
        return LEGACY_STREAM
    try:
        own = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        handle = int(getattr(own, "cuda_stream", getattr(own, "ptr", own)))
    except (TypeError, ValueError):
        raise InputError(
            f"stream is a {type(stream).__name__}; a CUDA model takes a CUDA stream or its handle"
        ) from None
    if handle == PER_THREAD_STREAM:
        raise InputError("the per-thread default stream is another stream in each thread; pass a stream of your own")
    return handle or LEGACY_STREAM


def is_capturing(stream: Any) -> bool:
    """Tell whether work for a stream goes into someone's CUDA graph. The context must be current."""
    return (handle := stream_handle(stream)) != LEGACY_STREAM and bool(check(cu.cuStreamIsCapturing(handle)))
