"""What the TMA unit has to know of a tensor to copy tiles of it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from fusewright.index import Index


class TensorMap(NamedTuple):
    """Axes are listed innermost first, and the first counts bytes. Whatever lies outside the `extents` is copied as
    zeros. A tile arrives as swizzled rows of 128 bytes.

    With `windows`, the axes are an image's channels, columns, rows and batch. A tile then has one tap of `box[1]`
    windows in a row, and runs on from one line or image to the next.
    """

    extents: tuple[Index, ...]
    strides: tuple[Index, ...]  # These are in bytes, for each axis but the first.
    box: tuple[int, ...]  # A tile has these extents.
    windows: tuple[int, ...] = ()  # Across and down: where the first starts, how far from the end the last, the step.

    def resized(self, size: Callable[[Index], Index]) -> "TensorMap":
        return self._replace(extents=tuple(map(size, self.extents)), strides=tuple(map(size, self.strides)))


TensorMaps: TypeAlias = tuple[tuple[int, TensorMap], ...]  # Each follows its tensor's position among the buffers.
