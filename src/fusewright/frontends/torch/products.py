"""PyTorch's `linear` and `matmul` join the leading axes to call `mm` or `bmm`, and part them afterwards. That would
hide the product from the passes and from chaining. So it is made on the whole operands, as in an export, and the
reshapes cancel."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node, map_arg

from fusewright.frontends.torch.ops.layers import product_and_sum
from fusewright.frontends.torch.registry import implementation_of
from fusewright.graph import Value
from fusewright.graph.views import reshape
from fusewright.operators.linear import matmul


def whole_product(node: Node, values: Mapping[Node, Any]) -> Value | None:
    """Return the node's result, or None if it is no such product."""
    implementation = implementation_of(node.target)
    if implementation is None or implementation not in (matmul, product_and_sum):
        return None
    *addend, a, b = map_arg(node.args, values.__getitem__)
    if a.rank < 2 or any(c.rank > min(1, b.rank - 1) for c in addend):
        return None
    left = _before_joining(node.args[-2], values, kept=a.rank - 1)
    right = _before_joining(node.args[-1], values, kept=2) if a.rank == 3 else b
    if not (left and right) or (a.rank == 3 and left.shape[:-2] != right.shape[:-2]):
        return None
    return reshape(implementation(*addend, left, right, **node.kwargs), (*a.shape[:-1], *b.shape[a.rank - 1 :]))


def _before_joining(node: Node, values: Mapping[Node, Any], kept: int) -> Value | None:
    """Return what a node is a reshape of, if that only joins the axes before the last few."""
    if implementation_of(node.target) is not reshape:
        return None
    whole: Value = values[node.args[0]]
    return whole if whole.rank > kept + 1 and whole.shape[-kept:] == values[node].shape[-kept:] else None
