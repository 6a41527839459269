"""Which nodes of an ATen graph share memory. The graph writes to nothing, so that matters only to whoever gets its
results, and to `as_strided`, which reads the memory behind its operand."""

import operator
from collections import Counter
from collections.abc import Sequence

from torch.fx import Node

from fusewright.frontends.torch.internals import UNDECLARED_VIEW, OperatorBase
from fusewright.frontends.torch.tensors import example, is_dense, surely_equal


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is UNDECLARED_VIEW


def base_of(node: Node) -> Node:
    """Find the node that owns this one's memory."""
    while is_view(node):
        node = node.args[0]
    return node


def is_free(node: Node) -> bool:
    """Tell whether it is an argument, a view of one, or a number that follows from them. Those take no kernel."""
    if node.op != "call_function":
        return bool(node.op == "placeholder")
    cheap = is_view(node) or not isinstance(node.target, OperatorBase)
    return cheap and all(map(is_free, node.all_input_nodes))


def owners(results: Sequence[Node]) -> list[Node]:
    """Return what kernels have to compute, so that every result is one of those, a view of one, or free.

    A view that fills memory which no other result shares is computed as it is, and its base is never made.
    """
    sharers = Counter(map(base_of, set(results)))
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if is_free(node):
            return
        if not is_view(node) or (node in results and sharers[base_of(node)] == 1 and _fills_its_base(node)):
            found[node] = None
        else:
            for operand in node.all_input_nodes:
                visit(operand)

    for result in results:
        visit(result)
    return list(found)


def _fills_its_base(view: Node) -> bool:
    own, base = example(view), example(base_of(view))
    return is_dense(own) and surely_equal(own.numel() * own.itemsize, base.numel() * base.itemsize)
