"""Finding OpenCL devices, and asking what they have."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from fusewright.devices.opencl.traits import LEAST_SUBGROUP, Traits
from fusewright.errors import DeviceError

try:
    import pyopencl as cl
    import pyopencl.array
    import pyopencl.characterize
except ImportError:
    raise DeviceError("OpenCL needs pyopencl; install it with: pip install 'fusewright[opencl]'") from None

__all__ = ["cl", "devices", "reporting", "traits_of"]


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise DeviceError(f"OpenCL failed to {action}: {error}") from None


@cache
def devices() -> list[Any]:
    """GPUs first, so that number 0 is the one most likely wanted."""
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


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
        units=device.max_compute_units,
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        real_local_memory=device.local_mem_type == cl.device_local_mem_type.LOCAL,
        max_allocation=device.max_mem_alloc_size,
        parameter_bytes=device.max_parameter_size,
        alignment=max(16, device.mem_base_addr_align // 8),
        image_side=min(device.image2d_max_width, device.image2d_max_height) if device.image_support else 0,
        image_buffer_pixels=optional("image_max_buffer_size", 0),
        pitch_alignment=optional("image_pitch_alignment", 0) if has_views else 0,
        float64=bool(optional("double_fp_config", 0)),
        denormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        unified_memory=bool(optional("host_unified_memory", 0)),
        extensions=extensions,
        subgroup=min(LEAST_SUBGROUP, optional("preferred_work_group_size_multiple", LEAST_SUBGROUP)),
        core_vector_bytes=max(16, 4 * device.native_vector_width_float) if is_cpu else 0,
    )
