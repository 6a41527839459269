"""A graph of ATen operators as a source for the runtime."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

import fusewright.frontends.torch.ops  # noqa: F401 (fills the table of operators)
from fusewright.devices.cache import key_of
from fusewright.dtypes import BOOL, F32, F64, I64, DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.torch.internals import OperatorBase, tree_leaves, untraced
from fusewright.frontends.torch.ops.complex_numbers import Complex
from fusewright.frontends.torch.products import whole_product
from fusewright.frontends.torch.registry import COMPLEX_OPERATORS, OPERATORS, Implementation, call, implementation_of
from fusewright.frontends.torch.strided import addressed, given_in, is_given, memory_offsets, on_memory
from fusewright.frontends.torch.tensors import (
    element_type,
    example,
    inverse,
    is_complex,
    order_of,
    snapshot,
)
from fusewright.frontends.torch.updates import update, updated_in_place
from fusewright.graph import Origin, Value, as_value, cast, constant, known_numbers, known_sizes, originating
from fusewright.graph.views import permute, reshape
from fusewright.index import Expr, at_most, equal, maximum, minimum, specialise
from fusewright.operators.elementwise import full
from fusewright.runtime.source import Source, TensorInfo

_NUMBER_TYPES = {torch.SymInt: I64, torch.SymFloat: F64, torch.SymBool: BOOL}
_HALVES = torch.float16, torch.bfloat16
# In these, whether an operand was rounded can show in more than the last bit.
_SENSITIVE = {getattr(torch.ops.aten, name) for name in ("add", "sub", "rsub", "pow", "remainder", "fmod")}
_DESCRIBE_RESULT = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format"})
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)},
    operator.eq: equal,
    operator.ne: lambda a, b: not equal(a, b),
    operator.le: at_most,
    operator.ge: lambda a, b: at_most(b, a),
    operator.lt: lambda a, b: not at_most(b, a),
    operator.gt: lambda a, b: not at_most(a, b),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
}


class TorchSource(Source):
    """Inputs and outputs are named as their nodes, and have their axes in the order of their memory."""

    least_size = 2  # PyTorch makes other graphs for 0 and 1.

    def __init__(
        self, module: GraphModule, results: Sequence[Node], weights: Collection[Node], frozen: Mapping[Node, Value]
    ) -> None:
        """`weights` are the arguments that are a module's parameters and buffers, and `frozen` has values for some."""
        self._results, self._nodes = results, ancestry(module, results)
        _check_implemented([node for node in self._nodes if not is_given(node)])
        stored = (node for node in self._nodes if node.op == "get_attr")
        self._constants = {node: constant(snapshot(operator.attrgetter(node.target)(module))) for node in stored}
        self._constants |= frozen
        given = [node for node in given_in(module) if node not in frozen]
        self._sizes = _sizes_in([node for node in given if node.op == "placeholder"], self._nodes)
        needed = {*self._nodes, *(tensor for tensor, _ in self._sizes.values())} - self._sizes.keys()
        self.arguments = [node for node in given if node in needed]
        self.inputs = {node.name: TensorInfo(_shape(node), _type(example(node))) for node in self.arguments}
        self.outputs = {node.name: TensorInfo(None, _type(example(node))) for node in results}
        self.weights = [node.name for node in self.arguments if node in weights]
        self.sizes_change = any(isinstance(example(node), torch.SymInt) for node in given)
        orders = {node: order_of(node) for node in (*self.arguments, *results)}
        steps = [(n.format_node(), self._constants.get(n, n).op, getattr(example(n), "dtype", 0)) for n in self._nodes]
        self._offsets, self.updates = memory_offsets(module), updated_in_place(module)
        layouts = [(order_of(addressed(node)), offsets) for node, offsets in self._offsets.items()]
        self.digest = key_of(
            torch.__version__,
            steps,
            layouts,
            self.inputs,
            self.outputs,
            orders,
            self._sizes,
            self.updates,
            self.weights,
        )

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        values: dict[Node, Any] = {node: _from_memory(node, x) for node, x in self._constants.items()}
        values |= {node: _argument(node, inputs[node.name]) for node in self.arguments}
        values |= {
            node: inputs[tensor.name].shape[order_of(tensor).index(axis)]
            for node, (tensor, axis) in self._sizes.items()
        }
        written: dict[Node, Value] = {}
        for node in self._nodes:
            if node not in values:
                name = getattr(node.target, "overloadpacket", node.target).__name__
                try:
                    with originating(Origin(name, node.name)):
                        if node in self.updates:
                            written[node], result = update(node, values)
                        elif node in self._offsets:
                            result = on_memory(node, values, *self._offsets[node])
                        else:
                            result = _compute(node, values)
                        values[node] = _typed(result, example(node))
                except (ModelError, UnsupportedError) as error:
                    raise type(error)(f"{node.target} ({node.name}): {error}{_written_at(node)}") from None
        return {node.name: written.get(node) or _to_memory(node, values[node]) for node in self._results}


def ancestry(module: GraphModule, results: Sequence[Node]) -> list[Node]:
    """Return the nodes that the results depend on, in order. That leaves out PyTorch's assertions about sizes."""
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node in needed and not is_given(node):
            needed.update(node.all_input_nodes)
    return [node for node in module.graph.nodes if node in needed]


def _from_memory(node: Node, x: Value) -> Value | Complex:
    return Complex.of_pairs(x) if is_complex(example(node)) else x


def _to_memory(node: Node, x: Any) -> Value:
    return permute(x.pairs if isinstance(x, Complex) else as_value(x, _type(example(node))), order_of(node))


def _shape(node: Node) -> tuple[int | str, ...]:
    extents = ((*example(node).shape, 2)[axis] for axis in order_of(node))
    return tuple(extent if isinstance(extent, int) else str(extent) for extent in extents)


def _type(like: Any) -> DType:
    return element_type(like.dtype) if isinstance(like, torch.Tensor) else _NUMBER_TYPES.get(type(like), I64)


def _sizes_in(placeholders: Sequence[Node], used: Sequence[Node]) -> dict[Node, tuple[Node, int]]:
    """Symbolic sizes come as arguments of their own. Most are the extent of some tensor argument's axis."""
    extents = {
        str(extent): (node, axis)
        for node in reversed(placeholders)
        if isinstance(example(node), torch.Tensor)
        for axis, extent in enumerate(example(node).shape)
    }
    numbers = (node for node in placeholders if isinstance(example(node), torch.SymInt) and node in used)
    return {node: extents[str(example(node))] for node in numbers if str(example(node)) in extents}


def _argument(node: Node, x: Value) -> Any:
    if isinstance(example(node), torch.Tensor):
        return _from_memory(node, permute(x, inverse(order_of(node))))
    return known_sizes(x)[0] if x.dtype == I64 else known_numbers(x).item()


def _check_implemented(nodes: Sequence[Node]) -> None:
    """Report everything that is missing in one error."""
    operators = (node for node in nodes if isinstance(node.target, OperatorBase))
    missing = [node for node in operators if not _implementation_for(node)]
    if missing:
        listed = ", ".join(f"{target} ({count}x)" for target, count in Counter(map(_named, missing)).items())
        advice = "keep them out of the graph with @torch.compiler.disable"
        raise UnsupportedError(f"these operators are not implemented: {listed}; {advice}{_written_at(missing[0])}")


def _involves_complex(node: Node) -> bool:
    return any(map(is_complex, tree_leaves((example(node), map_arg((node.args, node.kwargs), example)))))


def _implementation_for(node: Node) -> Implementation | None:
    return implementation_of(node.target, COMPLEX_OPERATORS if _involves_complex(node) else OPERATORS)


def _named(node: Node) -> str:
    return f"{node.target} of complex numbers" if _involves_complex(node) else str(node.target)


def _written_at(node: Node) -> str:
    return f"\n{node.stack_trace.rstrip()}" if node.stack_trace else ""


def _compute(node: Node, values: Mapping[Node, Any]) -> Any:
    arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        results, number = arguments
        if number >= len(results) or results[number] is None:
            raise UnsupportedError(f"result {number} of {node.args[0].target} is not implemented")
        return results[number]
    if not (implementation := _implementation_for(node)):
        return _on_numbers(node.target, arguments)
    if not _involves_complex(node) and (result := whole_product(node, values)):
        return result
    options = {key: item for key, item in keywords.items() if key not in _DESCRIBE_RESULT}
    if getattr(node.target, "overloadpacket", None) in _SENSITIVE and example(node).dtype in _HALVES:
        arguments = [_rounded(x, given, example(node)) for x, given in zip(arguments, node.args)]
    return call(implementation, arguments, options, _type(tree_leaves(example(node))[0]))


def _rounded(x: Any, given: Any, result: torch.Tensor) -> Any:
    """Eager PyTorch rounds a single number to the type of the result, unless it goes from the host to a GPU."""
    place = getattr(example(given) if isinstance(given, Node) else given, "device", torch.device("cpu"))
    if place != result.device or isinstance(x, Expr) or (isinstance(x, Value) and x.rank):
        return x
    if isinstance(x, Value):
        return cast(cast(x, F32), _type(result))
    with untraced():
        return torch.tensor(x, dtype=torch.float64, device="cpu").to(result.dtype).item()


def _on_numbers(function: Callable[..., Any], numbers: Sequence[Any]) -> Any:
    """Arithmetic on sizes keeps them symbolic where the index algebra has the operation."""
    if function is torch.sym_sum:
        return reduce(operator.add, numbers[0])
    if function in _ON_SIZES and all(isinstance(x, int | Expr) for x in numbers):
        return _ON_SIZES[function](*numbers)
    return function(*(specialise(x) if isinstance(x, Expr) else x for x in numbers))


def _typed(result: Any, like: Any) -> Any:
    if isinstance(result, list | tuple):
        return list(map(_typed, result, like))
    if isinstance(result, Complex):
        real, imag = _typed(result.real, like), _typed(result.imag, like)
        return Complex(real, imag) if is_complex(like) else real
    if not (isinstance(result, Value) and isinstance(like, torch.Tensor)):
        return result
    if isinstance(like.numel(), int) and like.shape == (0,):  # A batch norm's statistics are so on the CPU.
        return full((0,), 0, _type(like))
    return cast(result if like.ndim else reshape(result, ()), _type(like))
