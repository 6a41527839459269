"""Operators that compile better together with the one before them. An export has these forms already."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node, map_arg

from fusewright.frontends.torch.ops.layers import batch_norm, convolution, normalized_convolution, product_and_sum
from fusewright.frontends.torch.registry import implementation_of
from fusewright.graph import Value
from fusewright.graph.views import reshape
from fusewright.index import equal
from fusewright.operators.linear import matmul


def as_pair(node: Node, values: Mapping[Node, Any]) -> Any:
    """The node's result, or None if it is not the second of such a pair."""
    implementation = implementation_of(node.target)
    if implementation is batch_norm and _is(before := node.args[0], convolution) and len(before.users) == 1:
        return normalized_convolution(*map_arg((before.args, node.args), values.__getitem__))
    if implementation in (matmul, product_and_sum) and _is(before := node.args[-2], reshape):
        *addend, flat, weights = map_arg(node.args, values.__getitem__)
        if _only_joins_rows(whole := values[before.args[0]], flat) and all(c.rank < 2 for c in addend):
            product = implementation(*addend, whole, weights, **node.kwargs)
            return reshape(product, (flat.shape[0], *weights.shape[1:]))
    return None


def _is(node: Node, implementation: object) -> bool:
    return implementation_of(node.target) is implementation


def _only_joins_rows(whole: Value, flat: Value) -> bool:
    """`linear` does that to call `mm`, and parts the rows afterwards. Neither reshape is needed here."""
    return whole.rank > flat.rank == 2 and equal(whole.shape[-1], flat.shape[1])
