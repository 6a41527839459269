"""Weights that change from run to run, packed ahead of time by the caller."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.api.sketch import Sketch
from fusewright.devices import open_device
from fusewright.devices.memory import aligned_bytes
from fusewright.dtypes import BF16, F16, F32, Array, as_dtype
from fusewright.frontends.sketch.ops import layers
from fusewright.machines.instructions import MOST_TILES, TILE
from fusewright.operators.weight_formats import WeightFormat


def weight_format(
    input_shape: Sequence[int | str],
    weight_shape: Sequence[int],
    dtype: Any,
    *,
    device: str = "auto",
    fast_math: bool = False,
    **conv_options: Any,
) -> str | None:
    """Return the format in which a convolution reads changing weights fastest, if any. Nothing is built.

    With `fast_math`, float32 weights may be packed as bfloat16, where the device multiplies that type faster.
    """
    hardware, sketch = open_device(device).hardware, Sketch()
    layers.conv2d(sketch.input("x", input_shape, dtype), sketch.input("w", weight_shape, dtype), **conv_options)
    plain = conv_options.get("layout", "NHWC") == "NHWC" and conv_options.get("groups", 1) == 1
    if not plain or (dtype := as_dtype(dtype)) not in (F32, F16, BF16):
        return None
    if hardware.simt:
        if fast_math and dtype == F32 and hardware.mma(BF16):
            return str(WeightFormat(8, 4, bfloat16=True))
        return str(WeightFormat(8, 8) if hardware.mma(dtype) else WeightFormat(hardware.lanes(F32)))
    if not (dot := hardware.instruction(BF16, BF16) if dtype == BF16 or (fast_math and dtype == F32) else None):
        return str(WeightFormat(hardware.lanes(F32)))
    in_tiles = (matrix := hardware.matrix(dot)) and matrix.shape[0] == TILE
    return str(WeightFormat(MOST_TILES * TILE if in_tiles else hardware.lanes(F32), dot.k_pack, dtype == F32))


def pack_weights(w: Any, format: str) -> Array:
    """OHWI weights in a fixed format, to feed to `conv2d(..., weight_format=format, out_channels=len(w))`."""
    packed = WeightFormat.named(format).pack(np.asarray(w))
    aligned = aligned_bytes(packed.nbytes).view(packed.dtype).reshape(packed.shape)  # No vector then spans two lines.
    aligned[...] = packed
    return aligned
