"""The table of TFLite's operators. As in ONNX's table, a function's signature says how an operation reaches it.

Operands fill the positional parameters, and options are passed by their names in the schema, with the schema's
defaults. An operand or option that has no parameter and is not marked `moot` is refused, and a test sees to it that
every parameter is read, so none can be ignored by oversight. Besides the annotations of ONNX's table there are these:

    Value       the integers that a quantized tensor holds, whatever its scale
    Real        the numbers that they stand for; a result so annotated is quantized afterwards
    Encoded     the integers, with their encoding

The keyword `operation` receives the operation itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Annotated, Any, TypeAlias, TypeVar

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Item, OnnxOperator, stage
from fusewright.frontends.onnx.structure import OnnxNode
from fusewright.frontends.tflite.quantization import Encoded, stored
from fusewright.frontends.tflite.structure import TfliteOperation, TfliteTensor
from fusewright.graph import Stage, Value, cast, loops
from fusewright.graph.views import reshape

Real: TypeAlias = Annotated[Value, "dequantized"]

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class TableEntry:
    function: Callable[..., Any]
    updates: Sequence[int] = ()  # These operands are variables. Their new values follow the results.
    counted: bool = False  # The length of the first result depends on data, and follows the results.
    draws: bool = False  # The first operand is a stream of random numbers, which the file does not list.
    takes_complex: bool = False
    batched: bool = False  # The operator treats the rows of its first operand alike, and is faster on many at once.


OPERATORS: dict[str, TableEntry] = {}
CUSTOM_OPERATORS: dict[str, TableEntry] = {}  # These come with LiteRT.
IDIOMS: dict[str, TableEntry] = {}
STRUCTURAL_OPERATORS: dict[str, Callable[..., Sequence[Any]]] = {}  # They add nodes to a graph, and compute nothing.


def entry_for(operation: TfliteOperation) -> TableEntry | None:
    table = IDIOMS if operation.idiom else CUSTOM_OPERATORS if operation.is_custom else OPERATORS
    return table.get(operation.idiom or operation.op)


def structural(name: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        STRUCTURAL_OPERATORS[name] = function
        return function

    return register


def builtin(*names: str, table: dict[str, TableEntry] = OPERATORS, **traits: Any) -> Callable[[_F], _F]:
    """Implement operators; with no names, the one that the function is named after."""

    def register(function: _F) -> _F:
        table.update(dict.fromkeys(names or [function.__name__.upper().rstrip("_")], TableEntry(function, **traits)))
        return function

    return register


@dataclass(frozen=True)
class BoundOperator(OnnxOperator):
    """An operator together with the tensors of one operation, whose encodings it applies."""

    entry: TableEntry
    operation: TfliteOperation

    @property
    def parameters(self) -> dict[str, Parameter]:
        return stage(self.function).parameters

    def __call__(self, node: OnnxNode, inputs: Sequence[Item], **context: Any) -> Sequence[Item]:
        operation, entry = self.operation, self.entry
        if not entry.takes_complex and any(x and x.is_complex for x in (*operation.inputs, *operation.outputs)):
            raise UnsupportedError("it is not implemented for complex numbers")
        if entry.batched and (whole := self._for_all_iterations(node, inputs)):
            return [whole]
        tensors = [None] * entry.draws + list(operation.inputs)
        operands = list(map(self._operand, range(len(inputs)), inputs, tensors))
        results: Sequence[Any] = stage(self.function)(node, operands, operation=operation)
        if len(results) != len(node.outputs):
            raise ModelError(f"it lists {len(operation.outputs)} outputs, which is not how many it has")
        return [*map(self._result, results, operation.outputs), *results[len(operation.outputs) :]]

    def _for_all_iterations(self, node: OnnxNode, inputs: Sequence[Any]) -> Value | None:
        """Where each iteration of a loop takes one row of a sequence, apply the layer to all rows beforehand."""
        x, *others = inputs
        if not x or x.rank < 2 or any(y and y.stage is Stage.RUN for y in others) or not (found := loops.as_row(x)):
            return None
        sequence, iteration = found
        (rows,) = self(node, [reshape(sequence, (sequence.shape[0] * x.shape[0], *x.shape[1:])), *others])
        assert isinstance(rows, Value)
        return loops.row(reshape(rows, (sequence.shape[0], -1, *rows.shape[1:])), iteration)

    def _operand(self, position: int, x: Any, tensor: TfliteTensor | None) -> Any:
        annotation = (parameter := self._parameter(position)) and parameter.annotation
        if tensor and annotation in (Encoded, Encoded | None):
            return Encoded(x, tensor.encoding)
        return Encoded(x, _narrow(tensor).encoding).real if tensor and annotation in (Real, Real | None) else x

    def _result(self, x: Value, tensor: TfliteTensor) -> Value:
        is_real = self.function.__annotations__["return"] == Real
        return stored(x, _narrow(tensor)) if is_real else cast(x, tensor.dtype)


def _narrow(tensor: TfliteTensor) -> TfliteTensor:
    """LiteRT computes with wide integers as they are, even if they state a scale."""
    return replace(tensor, encoding=None) if tensor.encoding and tensor.dtype.itemsize > 2 else tensor
