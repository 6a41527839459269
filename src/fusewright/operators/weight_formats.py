"""Convolution weights that the caller packs, in the formats `OHWIo<interleave>i<block>`.

Packed weights are declared as [O', H, W, I'], with O and I rounded up, and lie in memory as
[O' / interleave, H, W, I' / block, interleave, block].
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from fusewright.dtypes import BF16, Array, as_dtype
from fusewright.errors import ModelError
from fusewright.graph import Value
from fusewright.graph.views import permute, reshape, section
from fusewright.index import Index, Shape, ceil_div, equal

INTERLEAVES = {1: (1, 2, 4, 8, 16, 32, 64, 128), 2: (4, 8, 16, 32, 64), 4: (4, 8, 16, 32, 64), 8: (2, 4, 8, 16, 32, 64)}


@dataclass(frozen=True)
class WeightFormat:
    interleave: int = 1  # This many output channels lie side by side.
    block: int = 1  # Each of them takes this many input channels at a time.
    bfloat16: bool = False

    @classmethod
    def named(cls, name: str) -> Self:
        if match := re.fullmatch(r"OHWI(?:o(\d{1,3})(?:i(\d))?)?(_bf16)?", str(name)):
            layout = cls(int(match[1] or 1), int(match[2] or 1), bool(match[3]))
            if layout.interleave in INTERLEAVES.get(layout.block, ()) and (layout.block in (2, 4) or not match[3]):
                return layout
        raise ModelError(f"{name!r} is not a weight format; use a name such as 'OHWIo8' or 'OHWIo8i4_bf16'")

    def __str__(self) -> str:
        parts = (f"o{self.interleave}", self.interleave > 1), (f"i{self.block}", self.block > 1)
        return "OHWI" + "".join(text for text, shown in parts if shown) + "_bf16" * self.bfloat16

    def _blocks(self, shape: Shape) -> Shape:
        outputs, height, width, inputs = shape
        v, b = self.interleave, self.block
        return ceil_div(outputs, v), height, width, ceil_div(inputs, b), v, b

    def declared(self, shape: Shape) -> Shape:
        """Return the shape of OHWI weights once they are packed."""
        panels, height, width, steps, v, b = self._blocks(shape)
        return panels * v, height, width, steps * b

    def pack(self, weights: Array) -> Array:
        if weights.ndim != 4:
            raise ModelError(f"weights to pack must be 4-D and in OHWI order, not of shape {list(weights.shape)}")
        v, b = self.interleave, self.block
        padded = np.pad(weights, [(0, -weights.shape[0] % v), (0, 0), (0, 0), (0, -weights.shape[3] % b)])
        outputs, height, width, inputs = padded.shape
        blocks = padded.reshape(outputs // v, v, height, width, inputs // b, b).transpose(0, 2, 3, 4, 1, 5)
        return blocks.astype(as_dtype(BF16) if self.bfloat16 else weights.dtype, order="C").reshape(padded.shape)

    def unpacked(self, packed: Value, outputs: Index | None, inputs: Index) -> Value:
        """View the packed weights as OHWI. No `outputs` means that none of the filters is padding."""
        if packed.rank not in (4, 6):
            raise ModelError(f"weights in format {self} are 4-D, as pack_weights returns them, not {packed}")
        if outputs is None:
            outputs = packed.shape[0] * (self.interleave if packed.rank == 6 else 1)
        shape = (outputs, *packed.shape[1:3], inputs)
        expected = self.declared(shape) if packed.rank == 4 else self._blocks(shape)
        if not all(map(equal, packed.shape, expected)):
            raise ModelError(
                f"{outputs} filters of {inputs} channels in format {self} have shape {list(expected)}, not {packed}"
            )
        if self.bfloat16 and packed.dtype != BF16:
            raise ModelError(f"weights in format {self} are bfloat16, as pack_weights returns them, not {packed}")
        whole = reshape(permute(reshape(packed, self._blocks(shape)), (0, 4, 1, 2, 3, 5)), self.declared(shape))
        return section(section(whole, 0, 0, outputs), 3, 0, inputs)
