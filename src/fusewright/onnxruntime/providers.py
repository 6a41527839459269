"""Execution providers as devices."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fusewright.devices import open_device
from fusewright.errors import DeviceError
from fusewright.system import may_have_gpu

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Requests: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
Providers: TypeAlias = dict[str, dict[str, str]]  # Each provider has its options. The one in use comes first.


@functools.cache
def _has_cuda() -> bool:
    try:
        return may_have_gpu() and bool(open_device("cuda"))
    except DeviceError:
        return False


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _has_cuda() else [CPU]


def get_device() -> str:
    return "GPU" if _has_cuda() else "CPU"


def chosen(requests: Requests, options: Sequence[Mapping[str, Any]] | None) -> Providers:
    """As in onnxruntime, an unavailable provider is passed over with a warning, and the CPU always comes last."""
    if isinstance(requests, str) or (options is not None and len(options) != len(requests or ())):
        raise ValueError("providers must be a list, and provider_options a list of as many dicts")
    found: Providers = {}
    for number, request in enumerate(requests or ()):
        name, own = (request, options[number] if options else {}) if isinstance(request, str) else request
        if name == CPU:
            break
        if name in (CUDA, "TensorrtExecutionProvider") and _has_cuda():
            found.setdefault(CUDA, {"device_id": "0"} | {key: str(value) for key, value in own.items()})
        else:
            warnings.warn(f"the provider {name!r} is not among {get_available_providers()}", stacklevel=4)
    return found | {CPU: {}}


def device_of(providers: Providers) -> str:
    return f"cuda:{providers[CUDA]['device_id']}" if CUDA in providers else "cpu"
