"""`as_strided` and its scatter, which address the memory behind their operand, and so depend on its layout."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fusewright.errors import UnsupportedError
from fusewright.frontends.torch.aliases import base_of, is_free
from fusewright.frontends.torch.registry import Implementation, operator
from fusewright.frontends.torch.tensors import example, inverse, is_dense, order_of
from fusewright.graph import Value, iota
from fusewright.graph.views import permute, view
from fusewright.index import Index, Point, Shape, at_most, axes_of, unflatten, volume
from fusewright.index.guards import is_empty
from fusewright.operators.elementwise import full
from fusewright.operators.scatter import scatter_flat

_STRIDED_VIEWS = torch.ops.aten.as_strided.default, torch.ops.prims.as_strided.default
_ON_MEMORY = *_STRIDED_VIEWS, torch.ops.aten.as_strided_scatter.default


def is_given(node: Node) -> bool:
    """Besides the arguments, the caller gives each `as_strided` of one: it may reach memory that the argument does not,
    from an offset that PyTorch does not guard."""
    return node.op == "placeholder" or (node.target in _STRIDED_VIEWS and is_free(node))


def given_in(module: GraphModule) -> list[Node]:
    return list(filter(is_given, module.graph.nodes))


def addressed(node: Node) -> Node:
    """Return the tensor whose memory an operator addresses."""
    return base_of(node.args[0]) if node.target in _STRIDED_VIEWS else node.args[0]


def memory_offsets(module: GraphModule) -> dict[Node, tuple[int, int]]:
    """Map each operator on memory to the offsets of that tensor and of its operand. While PyTorch compiles, asking for
    them makes it guard on any that are symbolic."""
    nodes = (node for node in module.graph.nodes if node.target in _ON_MEMORY and not is_given(node))
    return {x: (int(example(addressed(x)).storage_offset()), int(example(x.args[0]).storage_offset())) for x in nodes}


def on_memory(node: Node, values: Mapping[Node, Any], start: int, default: int) -> Value:
    """`as_strided` and its scatter get a tensor with its axes in the order of its memory, and an offset within it."""
    owner, scatters = addressed(node), node.target not in _STRIDED_VIEWS
    if not is_dense(example(owner)) or example(owner).dtype != example(node).dtype:
        raise UnsupportedError("it is implemented only for memory without gaps, in its own element type")
    arguments, order = map_arg(node.args, values.__getitem__), order_of(owner)
    implementation: Implementation = strided_scatter if scatters else strided
    *rest, offset = (*arguments[1:], None)[: 3 + scatters]
    result = implementation(permute(values[owner], order), *rest, (default if offset is None else offset) - start)
    return permute(result, inverse(order) if scatters else range(result.rank))


def _addresses(memory: Value, size: Shape, stride: Shape, offset: Index) -> Callable[[Point], Index]:
    def address(point: Point) -> Index:
        return sum((i * step for i, step in zip(point, stride)), offset)

    inside = at_most(0, offset) and at_most(address(tuple(n - 1 for n in size)), volume(memory.shape) - 1)
    if not (inside or is_empty(size)):
        raise UnsupportedError("it reaches memory outside the tensor")
    return address


@operator("as_strided", "prims.as_strided")
def strided(memory: Value, size: Shape, stride: Shape, offset: Index) -> Value:
    """The operand comes with its axes in the order of its memory, as does that of `strided_scatter`."""
    address = _addresses(memory, size, stride, offset)
    if is_empty(size):
        return full(size, 0, memory.dtype)
    return view(memory, size, lambda p: unflatten(address(p), memory.shape))


@operator("as_strided_scatter")
def strided_scatter(memory: Value, source: Value, size: Shape, stride: Shape, offset: Index) -> Value:
    places = iota(tuple(size), _addresses(memory, size, stride, offset)(axes_of(tuple(size))))
    return scatter_flat(memory, places, source)
