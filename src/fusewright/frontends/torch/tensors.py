"""PyTorch's element types and memory layouts."""

from collections.abc import Sequence

import torch

from fusewright.dtypes import SUPPORTED, Array, DType, as_dtype
from fusewright.errors import UnsupportedError

_TYPES = {getattr(torch, str(dtype)): dtype for dtype in SUPPORTED}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _TYPES:
        raise UnsupportedError(f"element type {dtype} is not implemented; use one of {sorted(map(str, SUPPORTED))}")
    return as_dtype(_TYPES[dtype])


def snapshot(tensor: torch.Tensor) -> Array:
    """A copy on the host."""
    copied = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    array: Array = copied.reshape(-1).view(torch.uint8).numpy()
    return array.view(element_type(tensor.dtype)).reshape(tensor.shape)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the longest stride to the shortest. Those that take no part in the layout keep their places."""
    sizes, strides = _examples(tensor.shape), _examples(tensor.stride())
    laid_out = [axis for axis in range(tensor.ndim) if sizes[axis] > 1 and strides[axis]]
    moved = dict(zip(laid_out, sorted(laid_out, key=lambda axis: -strides[axis])))
    return tuple(moved.get(axis, axis) for axis in range(tensor.ndim))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _examples(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    """What symbolic sizes were when they were traced. `int` would make PyTorch compile again for any other value."""
    return [size if isinstance(size, int) else size.node.hint or 0 for size in sizes]
