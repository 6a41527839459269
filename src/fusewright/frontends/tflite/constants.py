"""The elements of stored tensors, which may be packed into a few bits each, or sparse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import BOOL, U8, Array, DType
from fusewright.errors import ModelError


def unpacked(raw: Array, dtype: DType, bits: int | None) -> Array:
    """Read bytes as a flat array. Of elements that share a byte, the first has the lowest bits."""
    if bits:
        raised: Array = raw[:, None] << np.arange(8 - bits, -1, -bits).astype(U8)
        return raised.view(dtype).ravel() >> 8 - bits
    return raw != 0 if dtype == BOOL else np.require(raw.view(dtype), requirements="A")


@dataclass(frozen=True)
class Level:
    """One axis of a sparse tensor. It is dense, or else compressed as the rows of a CSR matrix are."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True)
class Sparsity:
    """The axes of `blocked` are each cut into blocks, which adds as many axes. `levels` lists them all in `order`."""

    order: Sequence[int]
    blocked: Sequence[int]
    levels: Sequence[Level]

    def densified(self, values: Array, shape: Sequence[int]) -> Array:
        """Elements that are not stored are 0."""
        if math.prod(level.size for level in self.levels if level.indices is None) > math.prod(shape):
            raise ModelError("its dense levels are larger than its shape")
        count, coordinates = 1, dict[int, Array]()
        for axis, level in zip(self.order, self.levels, strict=True):
            if level.segments is None or level.indices is None:
                parents, own = np.divmod(np.arange(count * level.size), level.size)
            else:
                parents, own = np.repeat(np.arange(count), np.diff(level.segments[: count + 1])), level.indices
            count, coordinates = len(own), {a: found[parents] for a, found in coordinates.items()} | {axis: own}
        for inner, axis in enumerate(self.blocked, len(shape)):
            coordinates[axis] = coordinates[axis] * self.levels[self.order.index(inner)].size + coordinates[inner]
        dense = np.zeros(shape, values.dtype)
        dense.flat[np.ravel_multi_index([coordinates[axis] for axis in range(len(shape))], shape)] = values[:count]
        return dense
