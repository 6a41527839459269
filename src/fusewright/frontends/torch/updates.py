"""Writes to a part of an argument, such as a step's keys to a cache.

PyTorch traces one as a new tensor, which it then copies over the argument. Where nothing else reads the old elements,
the kernel writes the part into the argument's own memory instead, and later kernels read it there.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fusewright.frontends.torch.internals import final_values
from fusewright.frontends.torch.ops import lookups, movement
from fusewright.frontends.torch.registry import implementation_of
from fusewright.frontends.torch.tensors import example, is_dense, memory_order
from fusewright.graph import Value, broadcast_to, cast, iota
from fusewright.graph.primitives import Scatter
from fusewright.graph.views import expand_dims, normalize_axis, replaced, reshape
from fusewright.index import Index, axes_of
from fusewright.operators.scans import around_axis

Part = tuple[int, Value, Value]  # A part is an axis, a vector of places along it, and what goes there.


def updated_in_place(module: GraphModule) -> dict[Node, Node]:
    """Map each node that may take over an argument's memory to that argument."""
    on_gpu = any(getattr(example(node), "is_cuda", False) for node in module.graph.nodes)
    written = ((old, new) for old, new in final_values(module).items() if example(old).is_cuda == on_gpu)
    return {new: old for old, new in written if _writes_a_part(new, old)}


def _writes_a_part(new: Node, old: Node) -> bool:
    like = example(old)
    if implementation_of(new.target) not in _PARTS or new.args[0] is not old or old in new.args[1:]:
        return False
    if like.is_complex() or like.is_neg() or not is_dense(like) or memory_order(like) != tuple(range(like.ndim)):
        return False
    if implementation_of(new.target) is lookups.index_put:
        indices = [example(x) for x in new.args[1] if x is not None]
        if len(indices) != 1 or indices[0].ndim != 1 or indices[0].dtype in (torch.bool, torch.uint8):
            return False
        if old in new.args[1] or any(new.args[3:]):  # The last argument says that it accumulates.
            return False
    return like.ndim > 0 and all(user is new or _uses_only_the_shape(user, old) for user in old.users)


def _uses_only_the_shape(user: Node, x: Node) -> bool:
    """An assignment to a slice is traced as a copy over that slice, whose elements do not matter."""
    if implementation_of(user.target) in (movement.part, movement.select):
        return all(_uses_only_the_shape(further, user) for further in user.users)
    overwrites = implementation_of(user.target) is movement.overwrite and user.args[1] is not x
    return overwrites or user.target is torch.ops.aten.sym_size.int


def update(node: Node, values: Mapping[Node, Any]) -> tuple[Value, Value]:
    """Return the result for the runtime, and the same in the argument's shape."""
    x, *arguments = map_arg(node.args, values.__getitem__)
    axis, places, part = _PARTS[implementation_of(node.target)](x, *arguments)
    part = around_axis(broadcast_to(cast(part, x.dtype), replaced(x.shape, axis, places.shape[0])), axis)
    data, indices = around_axis(x, axis), broadcast_to(expand_dims(places, -1), part.shape)
    distinct = places.shape == (1,) or implementation_of(node.target) is movement.slice_scatter
    written = Value(Scatter(None, in_place=True, distinct=distinct), (data, indices, part), data.shape, x.dtype)
    return written, reshape(written, x.shape)


def _of_index_copy(x: Value, dim: int, indices: Value, source: Value) -> Part:
    axis = normalize_axis(dim, x.rank)
    return axis, lookups.from_the_front(reshape(indices, (-1,)), x.shape[axis]), source


def _of_index_put(x: Value, indices: list[Value | None], source: Value, accumulate: bool = False) -> Part:
    axis, places = next((axis, own) for axis, own in enumerate(indices) if own)
    return axis, places, lookups.of_rank(source, x.rank)


def _of_slice(
    x: Value, source: Value, dim: int = 0, start: Index | None = None, end: Index | None = None, step: int = 1
) -> Part:
    axis = normalize_axis(dim, x.rank)
    every = iota((x.shape[axis],), axes_of((x.shape[axis],))[0])
    return axis, movement.part(every, 0, start, end, step), source


def _of_select(x: Value, source: Value, dim: int, index: Index) -> Part:
    return normalize_axis(dim, x.rank), iota((1,), index), expand_dims(source, dim)


_PARTS: dict[Any, Callable[..., Part]] = {
    lookups.index_copy: _of_index_copy,
    lookups.index_put: _of_index_put,
    movement.slice_scatter: _of_slice,
    movement.select_scatter: _of_select,
}
