"""Finding OpenCL devices, and asking what they have."""

import ctypes
import inspect
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from fusewright import system
from fusewright.devices.opencl.traits import LEAST_SUBGROUP, Traits
from fusewright.errors import DeviceError

try:
    import pyopencl as cl
    import pyopencl.array
    import pyopencl.characterize
except ImportError:
    raise DeviceError("OpenCL needs pyopencl; install it with: pip install 'fusewright[opencl]'") from None

__all__ = ["cl", "devices", "entry_point", "flush_others", "reporting", "traits_of"]

# Some drivers log something for every build. This notice only says so; a log that was asked for still shows.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)

_forked: list[bool] = []  # It has an item in a child of the process that started OpenCL.


class reporting:
    def __init__(self, action: str) -> None:
        self.action = action

    def __enter__(self) -> None:
        if _forked:  # The driver would wait for threads that only the parent has.
            raise DeviceError("OpenCL cannot be used in a process forked after it was started; use the 'spawn' method")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and isinstance(error, cl.Error | MemoryError):
            raise DeviceError(f"OpenCL failed to {self.action}: {error}") from None


@cache
def devices() -> list[Any]:
    """GPUs first, so that number 0 is the one most likely wanted."""
    system.after_fork(lambda: _forked.append(True))
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def entry_point(name: str) -> Any:
    """Return a function of the OpenCL library that pyopencl has loaded."""
    return system.linked_function(inspect.getfile(cl.Context), "OpenCL.dll", name)


def flush_others(queue: Any, events: Iterable[Any]) -> list[Any]:
    """Return the events that are not the queue's own. Their queues are flushed, since a driver need not start on their
    work before that, and the queue would then wait for ever."""
    foreign = [event for event in events if event.command_queue != queue]
    for other in {event.command_queue for event in foreign} - {None}:  # A user event has none.
        other.flush()
    return foreign


def _pitch_alignment(device: Any) -> int:
    """pyopencl has a name for this query, but does not pass it on."""
    pixels, handle = ctypes.c_uint(0), ctypes.c_void_p(device.int_ptr)
    query, size = cl.device_info.IMAGE_PITCH_ALIGNMENT, ctypes.c_size_t(ctypes.sizeof(pixels))
    entry_point("clGetDeviceInfo")(handle, query, size, ctypes.byref(pixels), None)
    return pixels.value


def traits_of(device: Any) -> Traits:
    def optional(query: str, otherwise: int) -> int:
        """Drivers refuse the queries of other versions of OpenCL than their own."""
        with suppress(cl.Error, AttributeError):
            return int(getattr(device, query))
        return otherwise

    extensions = frozenset(device.extensions.split())
    has_views = device.image_support and "cl_khr_image2d_from_buffer" in extensions
    is_cpu = device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.CPU
    return Traits(
        name=f"{device.name.strip()} ({device.platform.name})",
        cores=device.max_compute_units,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        real_local_memory=device.local_mem_type == cl.device_local_mem_type.LOCAL,
        max_allocation=device.max_mem_alloc_size,
        parameter_bytes=device.max_parameter_size,
        alignment=max(16, device.mem_base_addr_align // 8),
        image_side=min(device.image2d_max_width, device.image2d_max_height) if device.image_support else 0,
        image_buffer_pixels=optional("image_max_buffer_size", 0),
        pitch_alignment=_pitch_alignment(device) if has_views else 0,
        float64=bool(optional("double_fp_config", 0)),
        denormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        unified_memory=bool(optional("host_unified_memory", 0)),
        extensions=extensions,
        subgroup=min(LEAST_SUBGROUP, optional("preferred_work_group_size_multiple", LEAST_SUBGROUP)),
        workgroup_registers=optional("registers_per_block_nv", 0),
        core_vector_bytes=max(16, 4 * device.native_vector_width_float) if is_cpu else 0,
    )
