"""Whether a machine may have a GPU. Asking the drivers takes 0.15 s, and 70 MB where PoCL is among them."""

import ctypes
import os
import sys

# In /dev, the ways to a GPU on Linux: Mesa's and Intel's, AMD's, WSL's, Mali's, Adreno's, Vivante's and PowerVR's.
DEVICE_FILES = "dri", "kfd", "dxg", "mali", "kgsl", "galcore", "pvr"


def may_have_gpu() -> bool:
    if sys.platform != "linux":
        return True
    try:
        ctypes.CDLL("libcuda.so.1")  # NVIDIA's files appear only when its driver is first used
    except OSError:
        return not os.access("/dev", os.R_OK) or any(name.startswith(DEVICE_FILES) for name in os.listdir("/dev"))
    return True
