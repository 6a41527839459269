"""Tensor maps, which a kernel takes by value."""

import ctypes
from typing import Any

from fusewright.devices.cuda.driver import check, cu
from fusewright.index.tensor_map import TensorMap

MAP_BYTES = 128
# Drivers up to CUDA 13.1 set a bit in the map that makes the GPU read past the end of a tensor of under 128 KiB.
# CUTLASS and Triton clear it too. A map's extents can cover its tensor twice.
LAST_FAULTY_DRIVER, SMALL_TENSOR, FAULTY_BIT = 13010, 2 << 17, 1 << 21


def encode(tensor_map: TensorMap, address: int, destination: int) -> None:
    """Write the driver's form of a map, whose sizes are all known, to host memory."""
    extents: list[Any] = [max(1, x) for x in tensor_map.extents]
    _, strides, box, windows = tensor_map
    sizes = [list(map(cu.cuuint64_t, x)) for x in (extents, strides)]
    tensor = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, len(extents), address, *sizes
    manner = (
        [cu.cuuint32_t(x) for x in ((1, *windows[4:], 1) if windows else [1] * len(box))],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if windows:
        encoded = check(cu.cuTensorMapEncodeIm2col(*tensor, list(windows[:2]), list(windows[2:4]), *box, *manner))
    else:
        encoded = check(cu.cuTensorMapEncodeTiled(*tensor, list(map(cu.cuuint32_t, box)), *manner))
    ctypes.memmove(destination, encoded.getPtr(), MAP_BYTES)
    span = extents[0] + sum((extent - 1) * stride for extent, stride in zip(extents[1:], strides))
    if span < SMALL_TENSOR and check(cu.cuDriverGetVersion()) <= LAST_FAULTY_DRIVER:
        ctypes.c_uint64.from_address(destination + 8).value &= ~FAULTY_BIT
