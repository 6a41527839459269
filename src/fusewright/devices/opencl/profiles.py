"""GPUs as public `clinfo` listings describe them, and a stand-in that plans for one without being able to run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusewright.devices.base import Device, Executor, Refusing
from fusewright.devices.opencl.traits import Traits
from fusewright.dtypes import Array
from fusewright.kernel.ir import Kernel

KIB, MIB, GIB = 2**10, 2**20, 2**30

FP16 = frozenset({"cl_khr_fp16"})
DOT = frozenset({"cl_khr_integer_dot_product"})

_MALI = Traits(name="Mali", cores=4, max_threads=256, max_allocation=GIB, image_side=65536, extensions=FP16)
_ADRENO = replace(
    _MALI, max_threads=1024, real_local_memory=True, image_side=16384, pitch_alignment=64, denormals=False
)

# Counts of cores are typical of each part, and only guide the cost model. The Mali-G52 stands for a device without
# images. Where a listing ties the largest allocation to the board's memory, a common size is taken.
PROFILES = {
    "mali-g610": replace(
        _MALI,
        name="Mali-G610",
        max_threads=1024,
        max_allocation=8 * GIB,
        pitch_alignment=64,
        extensions=FP16 | {"cl_arm_integer_dot_product_int8"},
    ),
    "mali-g52": replace(_MALI, name="Mali-G52", cores=2, max_threads=384, image_side=0),
    "mali-t860": replace(_MALI, name="Mali-T860", pitch_alignment=16, float64=True),
    "adreno-650": replace(_ADRENO, name="Adreno 650", cores=3, max_allocation=952 * MIB),
    "adreno-750": replace(_ADRENO, name="Adreno 750", cores=6, extensions=FP16 | DOT),
    "rusticl-adreno": replace(
        _ADRENO,
        name="Adreno 643 under rusticl",
        cores=9999,  # The driver claims this many.
        real_local_memory=False,
        max_allocation=2 * GIB,
        parameter_bytes=4096,
        alignment=512,
        pitch_alignment=0,
        extensions=DOT,
    ),
    "intel-xe": Traits(
        name="Intel Xe-LP",
        cores=24,
        max_threads=512,
        local_bytes=64 * KIB,
        real_local_memory=True,
        max_allocation=GIB,
        parameter_bytes=2048,
        image_side=16384,
        pitch_alignment=4,
        extensions=FP16 | DOT | {"cl_intel_subgroups", "cl_khr_subgroup_shuffle"},
    ),
    "radeon-7900": Traits(
        name="Radeon RX 7900 XTX",
        cores=48,
        max_threads=256,
        local_bytes=64 * KIB,
        real_local_memory=True,
        max_allocation=20 * GIB,
        image_side=16384,
        pitch_alignment=256,
        float64=True,
        unified_memory=False,
        extensions=FP16,
    ),
}


class AbsentDevice(Device):
    """This device gives plans and source, and needs neither a driver nor pyopencl."""

    is_gpu = True

    def __init__(self, name: str) -> None:
        self.name, self.traits = name, PROFILES[name]
        self.description, self.fingerprint = f"{self.traits.name} (profile only)", f"absent {self.traits.name}"
        self.hardware, self.alignment = self.traits.hardware, self.traits.alignment
        self.prelude = self.traits.dialect.prelude

    def print(self, kernel: Kernel) -> str:
        return self.traits.print(kernel)

    def compile(self, sources: Sequence[str]) -> bytes:
        return b""

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        return list(names)

    def upload(self, array: Array) -> Array:
        return array

    def executor(self) -> Executor:
        return Refusing(
            f"device {self.name!r} is a profile, which can plan and export but not run; "
            f"use 'opencl@{self.name}' to run within its limits on this machine"
        )
