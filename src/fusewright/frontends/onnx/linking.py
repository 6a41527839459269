"""Making a parsed graph ready to trace: local functions inlined, nodes in order, and unused ones dropped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, zip_longest
from typing import Any

from fusewright.errors import ModelError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.expansion import expanded
from fusewright.frontends.onnx.structure import SEED, LocalFunction, OnnxGraph, OnnxNode, Reference, with_subgraphs


def link(graph: OnnxGraph, functions: Mapping[str, LocalFunction]) -> OnnxGraph:
    if functions:
        limits.check_limit("the number of nodes", _inlined_size(graph, functions, {}, 0), limits.NODES)
        graph = _inlined(graph, functions, count(), 0)
    graph = ordered(expanded(graph))
    if undefined := [name for name in graph.captures if name != SEED]:
        name = undefined[0]
        user = next((str(node) for node in graph.nodes if name in node.uses), "the list of outputs")
        raise ModelError(f"{user} uses {name!r}, which is undefined: it is no input, initializer or output of a node")
    return graph


def with_outputs(graph: OnnxGraph, names: Sequence[str]) -> OnnxGraph:
    """Return the graph with these values as further outputs. One from a branch that is not taken comes out empty."""
    if not graph.outputs or "" in (*graph.inputs, *graph.outputs):
        raise ModelError("the graph has no outputs, or an input or output without a name")
    graph, defined = _exposed(graph, list(dict.fromkeys(names)))
    if missing := [name for name in names if not name or name not in defined]:
        raise ModelError(f"the model has no value named {missing[0]!r}, outside its loops and functions")
    return replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *names])))


def _exposed(graph: OnnxGraph, names: Sequence[str]) -> tuple[OnnxGraph, set[str]]:
    """Make each If give those of the values that its branches define. Also return all that the graph then defines."""
    defined, nodes = {*graph.inputs, *(name for node in graph.nodes for name in node.outputs)}, []
    for node in graph.nodes:
        if node.op == "If" and (wanted := [name for name in names if name not in defined]):
            branches = {branch: _exposed(branch, wanted) for branch in node.subgraphs}
            found = [name for name in wanted if any(name in own for _, own in branches.values())]
            giving = {old: _giving(branch, found, own) for old, (branch, own) in branches.items()}
            node = replace(with_subgraphs(node, giving.__getitem__), outputs=(*node.outputs, *found))
            defined.update(found)
        nodes.append(node)
    return replace(graph, nodes=nodes), defined


def _giving(branch: OnnxGraph, names: Sequence[str], defined: set[str]) -> OnnxGraph:
    """Return a branch with these values as further outputs, and an empty tensor for each that it does not define."""
    empty = [OnnxNode("Constant", 13, name, (), (name,), {"value_floats": ()}) for name in names if name not in defined]
    return replace(branch, nodes=[*branch.nodes, *empty], outputs=(*branch.outputs, *names))


def instantiate(function: LocalFunction, call: OnnxNode, prefix: str) -> OnnxGraph:
    """Copy a function's body with the inputs and attributes of one call, and with a prefix on its own names."""
    if len(call.inputs) > len(function.body.inputs) or len(call.outputs) > len(function.body.outputs):
        raise ModelError(f"{call} has more inputs or outputs than its function")
    given = {**function.defaults, **call.attributes}
    actual = dict(zip_longest(function.body.inputs, call.inputs, fillvalue="")) | {"": ""}

    def names(old: Sequence[str]) -> tuple[str, ...]:
        return tuple(actual.get(name, prefix + name) for name in old)

    def attributes(node: OnnxNode) -> Iterator[tuple[str, Any]]:
        for key, attribute in node.attributes.items():
            if not isinstance(attribute, Reference):
                yield key, rewritten(attribute) if isinstance(attribute, OnnxGraph) else attribute
            elif attribute.name in given:
                yield key, given[attribute.name]

    def rewritten(graph: OnnxGraph) -> OnnxGraph:
        nodes = [
            OnnxNode(
                n.op,
                n.version,
                f"{call.name}/{n.name}",
                names(n.inputs),
                names(n.outputs),
                dict(attributes(n)),
                n.function,
            )
            for n in graph.nodes
        ]
        declared = dict(zip(names(list(graph.declared)), graph.declared.values()))
        return OnnxGraph(nodes, names(graph.inputs), names(graph.outputs), declared)

    return rewritten(function.body)


def _inlined_size(graph: OnnxGraph, functions: Mapping[str, LocalFunction], sizes: dict[str, int], depth: int) -> int:
    """Counted before anything is inlined, since a few functions that call each other twice make billions of nodes."""
    limits.check_limit("the nesting of function calls, which must not be recursive,", depth, limits.NESTING)
    for node in graph.walk():
        if node.op in functions and node.op not in sizes:
            sizes[node.op] = _inlined_size(functions[node.op].body, functions, sizes, depth + 1)
    return sum(1 + sizes.get(node.op, 0) for node in graph.walk())


def _inlined(graph: OnnxGraph, functions: Mapping[str, LocalFunction], calls: Iterator[int], depth: int) -> OnnxGraph:
    limits.check_limit("the nesting of subgraphs and function calls", depth, limits.NESTING)
    nodes: list[OnnxNode] = []
    for node in graph.nodes:
        if node.op not in functions:
            nodes.append(with_subgraphs(node, lambda subgraph: _inlined(subgraph, functions, calls, depth + 1)))
            continue
        body = instantiate(functions[node.op], node, f"{node.op}#{next(calls)}/")
        nodes += _inlined(body, functions, calls, depth + 1).nodes
        nodes += [OnnxNode("Identity", 13, node.name, (a,), (b,), {}) for a, b in zip(body.outputs, node.outputs) if b]
    return replace(graph, nodes=nodes)


def ordered(graph: OnnxGraph) -> OnnxGraph:
    """Keep the nodes that the outputs need, each after those it uses. Files should be sorted, but not all are."""
    nodes = [with_subgraphs(node, ordered) for node in graph.nodes]
    producers: dict[str, OnnxNode | None] = {}
    for owner, names in [(None, graph.inputs), *((node, node.outputs) for node in nodes)]:
        for name in filter(None, names):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice, the second time by {owner or 'an input'}")
            producers[name] = owner
    needed = _depth_first([producers.get(name) for name in graph.outputs], producers)
    # The file's own order wherever it is valid: it is the one in which people look for the first wrong value.
    kept = list(_depth_first([node for node in nodes if node in needed], producers))
    return replace(graph, nodes=kept, unused=[*graph.unused, *(x for x in nodes if x not in needed)])


def _depth_first(roots: Sequence[OnnxNode | None], producers: Mapping[str, OnnxNode | None]) -> dict[OnnxNode, None]:
    """Return the roots and all that they use, as an ordered set. Graphs can be too deep for recursion."""
    order: dict[OnnxNode, None] = {}
    entered: set[OnnxNode] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if node is None or node in order:
            continue
        if ready:
            order[node] = None
        elif node in entered:
            raise ModelError(f"the graph has a cycle: {node} depends on its own output")
        else:
            entered.add(node)
            stack.append((node, True))
            stack.extend((producers.get(name), False) for name in reversed(node.uses))
    return order
