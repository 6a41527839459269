"""PyTorch's `linear` joins the leading axes to call `mm`, and parts them afterwards. That would hide the product from
the passes and from chaining, so it is made on the whole operand, as in an export, and the two reshapes cancel."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node, map_arg

from fusewright.frontends.torch.ops.layers import product_and_sum
from fusewright.frontends.torch.registry import implementation_of
from fusewright.graph import Value
from fusewright.graph.views import reshape
from fusewright.index import equal
from fusewright.operators.linear import matmul


def as_linear(node: Node, values: Mapping[Node, Any]) -> Value | None:
    """The node's result, or None if it is no such product."""
    implementation = implementation_of(node.target)
    if implementation not in (matmul, product_and_sum) or not _is_reshape(node.args[-2]):
        return None
    *addend, flat, weights = map_arg(node.args, values.__getitem__)
    whole = values[node.args[-2].args[0]]
    if not (whole.rank > flat.rank == 2 and equal(whole.shape[-1], flat.shape[1]) and all(c.rank < 2 for c in addend)):
        return None
    product = implementation(*addend, whole, weights, **node.kwargs)
    return reshape(product, (flat.shape[0], *weights.shape[1:]))


def _is_reshape(node: Node) -> bool:
    return implementation_of(node.target) is reshape
