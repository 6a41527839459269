"""Everything that differs between Linux, macOS and Windows, and what only the system can say about the machine."""

import ctypes
import errno
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path, PurePosixPath
from typing import Any

CAN_REPLACE_OPEN_FILES = sys.platform != "win32"
HAS_JITLINK = sys.platform != "win32"  # On Windows, llvmlite has only LLVM's older linker.
USUAL_CACHE_BYTES = 512 * 1024  # This stands in for the size of the L2 cache where the system does not say.

# In /dev, the ways to a GPU on Linux: Mesa's and Intel's, AMD's, WSL's, Mali's, Adreno's, Vivante's and PowerVR's.
GPU_FILES = "dri", "kfd", "dxg", "mali", "kgsl", "galcore", "pvr"

# By LLVM's name for a feature of AArch64: its bit in Linux's AT_HWCAP or AT_HWCAP2, and Apple's name for it.
AT_HWCAP, AT_HWCAP2 = 16, 26
ARM_FEATURES = {
    "fullfp16": (AT_HWCAP, 10, "FEAT_FP16"),
    "dotprod": (AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (AT_HWCAP2, 13, "FEAT_I8MM"),
    "bf16": (AT_HWCAP2, 14, "FEAT_BF16"),
}
ARM_BASELINE = frozenset({"neon", "fp-armv8"})
REQUEST_AMX = 158, 0x1023, 18  # This is Linux's system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).


def usable_cores() -> int:
    """Return the cores that this process may run on, or fewer if its container's quota of processor time is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    # Rounding down, since threads that overdraw the quota are all stopped for the rest of its period.
    return max(1, min([cores, *(quota // period for quota, period in quotas)]))


@cache
def memory_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is less."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX opens with its own size, and ullTotalPhys comes next.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(math.prod, limits)])


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's group and each above it that sets a limit. Version 2 of
    cgroups has one tree, whose controller is named "", and version 1 has a tree for each controller."""
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            # A container may see its own group as the root, while the path is still the one that the host knows.
            for level in (path := PurePosixPath(group.lstrip("/")), *path.parents):
                folder = PurePosixPath("/sys/fs/cgroup", controller, level)
                words = " ".join(_text(str(folder / name)) for name in files).split()
                if words and all(map(str.isdecimal, words)):  # No limit is spelled "max" or "-1".
                    yield list(map(int, words))


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text("utf-8", "surrogateescape")
    return ""


def second_level_cache_bytes() -> int:
    """Return one core's share of the L2 cache."""
    if sys.platform == "darwin":  # Apple's cores share theirs within a cluster, and level 0 is the fastest kind.
        size = _sysctl("hw.perflevel0.l2cachesize") // max(1, _sysctl("hw.perflevel0.cpusperl2"))
    elif sys.platform == "win32":
        records, length = (ctypes.c_uint32 * 8 * 4096)(), ctypes.c_uint32(32 * 4096)
        ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length))
        # Each is a SYSTEM_LOGICAL_PROCESSOR_INFORMATION. Relationship 2 is a cache, with its level and then its size.
        size = next((record[5] for record in records if record[2] == 2 and record[4] & 0xFF == 2), 0)
    else:
        size = 1024 * int(_text("/sys/devices/system/cpu/cpu0/cache/index2/size").strip().removesuffix("K") or 0)
    return size or USUAL_CACHE_BYTES


def usable_features(architecture: str, reported: frozenset[str]) -> frozenset[str]:
    """Complete the features that LLVM reports. It misses most of Arm's, and knows none on Apple's processors."""
    if architecture == "aarch64":
        return ARM_BASELINE | {name for name, query in ARM_FEATURES.items() if _has_arm_feature(*query)}
    if "amx-tile" in reported and not _may_use_amx():
        return frozenset(name for name in reported if not name.startswith("amx-"))
    return reported


def _has_arm_feature(word: int, bit: int, apple_name: str) -> bool:
    if sys.platform == "darwin":
        return bool(_sysctl(f"hw.optional.arm.{apple_name}"))
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(word)) >> bit & 1)


def _may_use_amx() -> bool:
    """Linux grants the room to save AMX's registers only to a process that asks, and may refuse."""
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST_AMX))


def _sysctl(name: str) -> int:
    """Return one of macOS's numbers, of 32 or 64 bits; 0 if this release does not have it."""
    number, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


def may_have_gpu() -> bool:
    """Asking the drivers takes 0.15 s, and 70 MB where PoCL is among them."""
    if sys.platform != "linux":
        return True
    try:
        ctypes.CDLL("libcuda.so.1")  # NVIDIA's files appear only when its driver is first used.
    except OSError:
        return not os.access("/dev", os.R_OK) or any(name.startswith(GPU_FILES) for name in os.listdir("/dev"))
    return True


@cache
def missing_functions() -> dict[str, Any]:
    """Return what compiled code calls, where the system has it under another name or in another library."""
    if sys.platform != "win32":
        return {}
    c, kernel = ctypes.cdll.ucrtbase, ctypes.windll.kernel32
    probe = ctypes.windll.ntdll["__chkstk"]  # A function calls it first if its frame is larger than a page.
    return {"sched_yield": kernel.SwitchToThread, "time": c._time64, "__chkstk": probe}


def linked_function(extension: str, library: str, name: str) -> Any:
    """Return the function that a Python extension's file gets from a library, which is so called on Windows."""
    if sys.platform == "win32":
        return getattr(ctypes.CDLL(library), name)
    process = ctypes.CDLL(None)  # A preloaded implementation comes first for the extension too.
    return getattr(process if hasattr(process, name) else ctypes.CDLL(extension), name)


def after_fork(in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def around_fork(before: Callable[[], object], in_parent: Callable[[], object], in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def is_private(status: os.stat_result) -> bool:
    """Tell whether only this user, or root, can have written a file. On Windows the user's folders see to that."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_broken_pipe(error: OSError) -> bool:
    """Tell whether a write failed because its reader has gone."""
    return error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)


def read_at(file: FileIO, memory: memoryview, offset: int) -> int:
    """Return the count of bytes read. The file's own position is left alone wherever a forked child may share it."""
    if sys.platform == "win32":
        file.seek(offset)
        return file.readinto(memory) or 0
    return os.preadv(file.fileno(), [memory[: 1 << 30]], offset)  # macOS refuses 2 GiB at once.
