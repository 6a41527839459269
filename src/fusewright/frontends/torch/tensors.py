"""PyTorch's element types and memory layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.dtypes import SUPPORTED, Array, DType, as_dtype
from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.internals import hint_of

_TYPES = {getattr(torch, str(dtype)): dtype for dtype in SUPPORTED}


def example(node: Node) -> Any:
    """Return a fake tensor or a symbolic number, like the result of a node of an ATen graph."""
    return node.meta.get("val")


def element_type(dtype: torch.dtype) -> DType:
    """A complex type gives the type of its parts."""
    dtype = dtype.to_real() if dtype.is_complex else dtype
    if dtype not in _TYPES:
        raise UnsupportedError(f"element type {dtype} is not implemented; use one of {sorted(map(str, SUPPORTED))}")
    return as_dtype(_TYPES[dtype])


def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as they are in memory: real, and with no negation or conjugation left pending."""
    return torch.view_as_real(tensor.resolve_conj().resolve_neg()) if tensor.is_complex() else tensor.resolve_neg()


def snapshot(tensor: torch.Tensor) -> Array:
    """Return a copy on the host."""
    copied = plain(tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)
    array: Array = copied.reshape(-1).view(torch.uint8).numpy()
    return array.view(element_type(tensor.dtype)).reshape(copied.shape)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Order the axes from the longest stride to the shortest. Those with no part in the layout keep their places."""
    sizes, strides = hints(tensor.shape), hints(tensor.stride())
    laid_out = [axis for axis in range(tensor.ndim) if sizes[axis] > 1 and strides[axis]]
    moved = dict(zip(laid_out, sorted(laid_out, key=lambda axis: -strides[axis])))
    return tuple(moved.get(axis, axis) for axis in range(tensor.ndim))


def order_of(node: Node) -> tuple[int, ...]:
    """Return the order of a node's axes in memory. The parts of complex numbers are one more axis, the last."""
    like = example(node)
    return (*memory_order(like), *[like.ndim] * like.is_complex()) if isinstance(like, torch.Tensor) else ()


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """This is `memory_order` with axes of extent 1 placed too, since PyTorch tells a tensor's format from theirs."""
    sizes, strides = hints(tensor.shape), hints(tensor.stride())
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] <= 1)))


def packed_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """Return the strides of a tensor without gaps whose axes lie in this order."""
    strides, step = {}, 1
    for axis in reversed(order):
        strides[axis], step = step, step * (max(1, shape[axis]) if isinstance(shape[axis], int) else shape[axis])
    return tuple(strides[axis] for axis in range(len(shape)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's elements neither overlap nor have gaps between them, whatever its symbolic sizes are."""
    axes = zip(tensor.shape, tensor.stride(), packed_strides(tensor.shape, memory_order(tensor)))
    return all(surely_equal(extent, 1) or surely_equal(stride, packed) for extent, stride, packed in axes)


def is_fixed(tensor: torch.Tensor) -> bool:
    """Tell whether PyTorch's guards hold its sizes and strides to those that it was traced with."""
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def surely_equal(a: Any, b: Any) -> bool:
    return bool(statically_known_true(a == b))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def hints(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    return [hint_of(size) or 0 for size in sizes]
