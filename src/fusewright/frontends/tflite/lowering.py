"""A TFLite subgraph as a graph of named nodes, which the ONNX front end knows how to trace and to cut into pieces.

Variables vanish: each assignment gives a new value, which later reads refer to. `structural` lowers the operators that
concern them, and those that call subgraphs.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from fusewright.errors import ModelError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.custom import custom_name
from fusewright.frontends.onnx.expansion import first
from fusewright.frontends.onnx.linking import ordered
from fusewright.frontends.onnx.ops.random import stream_node
from fusewright.frontends.onnx.ops.shapes import identity
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode
from fusewright.frontends.tflite.idioms import with_idioms
from fusewright.frontends.tflite.quantization import Encoded, stored
from fusewright.frontends.tflite.registry import STRUCTURAL_OPERATORS, BoundOperator, TableEntry, entry_for
from fusewright.frontends.tflite.structure import EntryPoint, Subgraph, TfliteFile, TfliteOperation, TfliteTensor
from fusewright.graph import Value, constant

_OPSET = 13  # ONNX's Loop and If are used as this version has them.


@dataclass(frozen=True)
class Resource:
    """What VAR_HANDLE gives."""

    container: str
    name: str


Variable: TypeAlias = Resource | TfliteTensor
Names: TypeAlias = dict[TfliteTensor, Any]  # Each tensor has the name of its value, or the resource that it refers to.


class Lowering:
    """`graph` has the entry point's inputs and outputs. Each variable of `state` adds an input, which replaces its
    initial value, and an output of the name given there. The user has `defined` some operators."""

    def __init__(
        self, file: TfliteFile, entry: EntryPoint, defined: Collection[str], state: Mapping[Variable, str]
    ) -> None:
        self._file, self._reserved, self._serials = file, {*entry.outputs, *state.values()}, count()
        self._constants: dict[TfliteTensor, str] = {}
        self.defined = defined
        self.prelude = TfliteBlock(self)  # This holds the constants, and what CALL_ONCE computes.
        self.called: set[int] = set()
        self.initial: dict[Variable, str] = {}  # Only variables that are read before they are assigned have one.
        self.assignments: dict[Variable, TfliteTensor] = {}

        given = {tensor: self.fresh(name) for name, tensor in entry.inputs.items()}
        block = TfliteBlock(self, {variable: self.fresh(name) for variable, name in state.items()})
        inputs = *given.values(), *block.assigned.values()
        names = block.run(with_idioms(entry.subgraph), given, {x: name for name, x in entry.outputs.items()})
        results = {name: block.value(tensor, names) for name, tensor in entry.outputs.items()}
        results |= {name: block.assigned[variable] for variable, name in state.items()}
        for name, result in results.items():
            if result != name:
                block.add("OUTPUT", name, identity, [result], [name])
        self.graph = ordered(OnnxGraph([*self.prelude.nodes, *block.nodes], inputs, tuple(results), {}))
        self.state = [variable for variable in self.initial if variable in block.assigned]

    def initializer(self) -> OnnxGraph:
        """Return a graph that gives the initial values of `state`."""
        return ordered(OnnxGraph(self.prelude.nodes, (), tuple(map(self.initial.__getitem__, self.state)), {}))

    def fresh(self, hint: str) -> str:
        limits.check_limit("the number of values", serial := next(self._serials), limits.NODES)
        return self.fresh(hint) if (name := f"{hint}#{serial}") in self._reserved else name

    def subgraph(self, number: int) -> Subgraph:
        if not 0 <= number < len(self._file.subgraphs):
            raise ModelError(f"the file has no subgraph {number}")
        return with_idioms(self._file.subgraphs[number])

    def constant(self, tensor: TfliteTensor) -> str:
        if tensor not in self._constants:
            self._constants[tensor] = name = self.fresh(tensor.name)
            self.prelude.add("Constant", tensor.name, _elements, [], [name], tensor=tensor)
        return self._constants[tensor]

    def start(self, variable: Variable) -> str:
        if isinstance(variable, Resource) and variable not in self.prelude.assigned:
            raise ModelError(f"the variable {variable.name!r} is read before anything is assigned to it")
        name = self.prelude.assigned[variable] if isinstance(variable, Resource) else self.constant(variable)
        return self.initial.setdefault(variable, name)


@dataclass
class TfliteBlock:
    """The nodes of one graph, and the values that variables were last given in it or before it."""

    lowering: Lowering
    assigned: dict[Variable, str] = field(default_factory=dict)
    depth: int = 0
    nodes: list[OnnxNode] = field(default_factory=list)

    def inner(self) -> "TfliteBlock":
        limits.check_limit("the nesting of subgraphs, which must not be recursive,", self.depth, limits.NESTING)
        return TfliteBlock(self.lowering, dict(self.assigned), self.depth + 1)

    def changed_since(self, outer: "TfliteBlock") -> list[Variable]:
        return [variable for variable, name in self.assigned.items() if outer.assigned.get(variable) != name]

    def add(
        self, op: str, label: str, function: Any, inputs: Sequence[str], outputs: Sequence[str], /, **attributes: Any
    ) -> None:
        self.nodes.append(OnnxNode(op, _OPSET, label, tuple(inputs), tuple(outputs), attributes, function))

    def read(self, variable: Variable) -> str:
        return self.assigned.get(variable) or self.lowering.start(variable)

    def assign(self, variable: Variable, name: str, tensor: TfliteTensor) -> None:
        self.assigned[variable], self.lowering.assignments[variable] = name, tensor

    def item(self, tensor: TfliteTensor, names: Names) -> Any:
        if tensor in names:
            return names[tensor]
        if not tensor.data and not tensor.is_variable:
            raise ModelError(f"tensor {tensor.name!r} is read before anything computes it")
        return self.read(tensor) if tensor.is_variable else self.lowering.constant(tensor)

    def value(self, tensor: TfliteTensor, names: Names) -> str:
        if not isinstance(item := self.item(tensor, names), str):
            raise ModelError(f"tensor {tensor.name!r} is the handle of a variable, where a value is needed")
        return item

    def inline(self, subgraph: Subgraph, arguments: Sequence[Any]) -> tuple[list[Any], Names]:
        """Return the subgraph's outputs, and what all its tensors stand for."""
        if len(arguments) != len(subgraph.inputs) or not all(arguments):
            raise ModelError(f"a subgraph takes {len(subgraph.inputs)} inputs, but is given {len(arguments)}")
        inner = self.inner()
        names = inner.run(subgraph, dict(zip(subgraph.inputs, arguments)), {})
        self.nodes += inner.nodes
        self.assigned = inner.assigned
        return [self.item(x, names) for x in subgraph.outputs], names

    def run(self, subgraph: Subgraph, given: Names, final: dict[TfliteTensor, str]) -> Names:
        """An output of the model takes its `final` name at once, so that nothing follows the `first` that cuts it."""
        names = dict(given)
        for place, operation in enumerate(subgraph.operations):
            site = Site(self, operation, next((x.name for x in operation.outputs if x.name), f"operator {place}"))
            if not operation.is_custom and operation.op in STRUCTURAL_OPERATORS:
                results = site.restructure([x and self.item(x, names) for x in operation.inputs])
            else:
                results = [final.pop(x, "") or self.lowering.fresh(x.name) for x in operation.outputs]
                site.apply([self.value(x, names) if x else "" for x in operation.inputs], results)
            names |= zip(operation.outputs, results)
        return names


@dataclass(frozen=True)
class Site:
    """An operation in the block where it is lowered."""

    block: TfliteBlock
    operation: TfliteOperation
    label: str

    def __str__(self) -> str:
        return f"{self.operation.op} {self.label!r}"

    def fresh(self, how_many: int) -> list[str]:
        return [self.block.lowering.fresh(self.label) for _ in range(how_many)]

    def stage(self, function: Callable[..., Any], *inputs: str, **attributes: Any) -> str:
        self.block.add(self.operation.op, self.label, function, inputs, outputs := self.fresh(1), **attributes)
        return outputs[0]

    def restructure(self, operands: Sequence[Any]) -> list[Any]:
        try:
            results = list(STRUCTURAL_OPERATORS[self.operation.op](self, *operands, **self.operation.options))
        except TypeError as error:
            raise ModelError(f"{self} has wrong operands or options ({error})") from error
        if len(results) != len(self.operation.outputs):
            raise ModelError(f"{self} has {len(results)} outputs, not as many as it lists")
        return results

    def apply(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        # Converters leave their own notes among a custom operator's options, under names that start with "_".
        options = {name: x for name, x in self.operation.options.items() if not name.startswith("_")}
        if self.operation.op not in self.block.lowering.defined and (entry := entry_for(self.operation)):
            self._apply_own(entry, inputs, outputs, options)
        else:
            self._apply_foreign(inputs, outputs, options)

    def _apply_own(
        self, entry: TableEntry, inputs: Sequence[str], outputs: Sequence[str], options: dict[str, Any]
    ) -> None:
        results = [*outputs, *map(self._updated, entry.updates), *self.fresh(entry.counted)]
        results[: entry.counted] = self.fresh(entry.counted)
        seeds = (options.pop("seed", 0), options.pop("seed2", 0)) if entry.draws else ()
        function = BoundOperator(entry.function, 1, entry, self.operation)
        node = OnnxNode(self.operation.op, 1, self.label, tuple(inputs), tuple(results), options, function)
        if entry.draws:
            self.block.nodes.append(stream := stream_node(node, self.fresh(1)[0], seeds if any(seeds) else None))
            node = replace(node, inputs=stream.outputs + node.inputs)
        self.block.nodes.append(node)
        if entry.counted:
            self.block.add(node.op, self.label, first, [results[0], results[-1]], outputs[:1])

    def _updated(self, position: int) -> str:
        """Return the name of the next value of the variable that is this operand."""
        variable = self.operation.inputs[position] if position < len(self.operation.inputs) else None
        if not variable or not variable.is_variable:
            raise ModelError(f"{self}: its operand {position} must be a variable")
        self.block.assign(variable, name := self.fresh(1)[0], variable)
        return name

    def _apply_foreign(self, inputs: Sequence[str], outputs: Sequence[str], options: dict[str, Any]) -> None:
        """An operator that is not in the table sees the numbers that quantized tensors stand for."""
        operation, block, results = self.operation, self.block, self.fresh(len(outputs))
        real = [name and self.stage(_real, name, tensor=x) for name, x in zip(inputs, operation.inputs)]
        is_custom = operation.is_custom or operation.op in block.lowering.defined
        op = custom_name(operation.op) if is_custom else operation.op
        block.add(op, self.label, None, real, results, **options)
        for tensor, result, name in zip(operation.outputs, results, outputs):
            block.add(operation.op, self.label, _quantized, [result], [name], tensor=tensor)


def _elements(*, tensor: Any) -> Value:
    """Return a constant, or what a variable tensor holds at first: the integers that stand for 0."""
    if tensor.data:
        return constant(tensor.data())
    zero = tensor.encoding.zero_point[0] if tensor.encoding else 0
    return constant(np.broadcast_to(np.array(zero, tensor.dtype), tensor.shape))


def _real(x: Value, *, tensor: Any) -> Value:
    return Encoded(x, tensor.encoding).real


def _quantized(x: Value, *, tensor: Any) -> Value:
    return stored(x, tensor)
