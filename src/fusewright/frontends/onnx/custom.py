"""Operators that the user defines as functions of sketch values, for ONNX and TFLite files alike.

The functions are called only while the model loads, and what they do is recorded as sketches are. The recordings alone
are traced, hashed for the cache, pickled and saved, so a changed function never meets stale kernels, and a saved model
holds no Python.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import xxhash

from fusewright.dtypes import I64, U8, Array, is_integer
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Item, OnnxOperator
from fusewright.frontends.onnx.structure import SEED, OnnxGraph, OnnxNode, with_subgraphs
from fusewright.frontends.onnx.survey import Survey
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.frontends.sketch import recording
from fusewright.frontends.sketch.calls import Term
from fusewright.frontends.sketch.ops.models import check_inputs
from fusewright.frontends.sketch.recording import Recording, parts_under
from fusewright.frontends.sketch.script import open_input
from fusewright.frontends.sketch.tensor import Tensor, as_tensor
from fusewright.graph import Stage, Value, constant, known_numbers, topological
from fusewright.index import Expr, Index
from fusewright.runtime.source import Source, TensorInfo

ADVICE = "\nDefine each as a function of sketch values, and pass it as fw.load(path, operators={NAME: function})."

_MARK = " (custom)"  # With this after an operator's name, no table or expansion knows it.
_LONGEST_LIST = 32  # A constant list of integers is more likely to be axes or sizes than data.


def custom_name(op: str) -> str:
    return op + _MARK


@dataclass(frozen=True)
class _Case:
    """What a function did for one kind of call."""

    call: str  # This has the operator and its attributes, as JSON.
    lists: Mapping[str, Any]  # These inputs were given as arrays, by position. The recording has the others.
    recording: Recording

    def operands(self, call: str, inputs: Mapping[str, Value]) -> dict[str, Value] | None:
        """Return the recording's inputs, if this case serves such a call."""
        tensors = {key: x for key, x in inputs.items() if key not in self.lists}
        if call != self.call or not self.lists.keys() <= inputs.keys():
            return None
        try:
            check_inputs(self.recording, tensors)
        except ModelError:
            return None
        return tensors if all(known_numbers(inputs[key]).tolist() == x for key, x in self.lists.items()) else None


class CustomOperators:
    """`fixed` gives values to some of the model's open sizes."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]] = {}, fixed: Mapping[str, int] = {}) -> None:
        named = isinstance(functions, Mapping) and all(isinstance(k, str) and callable(f) for k, f in functions.items())
        if not named:
            raise InputError(f"operators must be a dict of functions by their operators' names, not {functions!r:.80}")
        self.names, self._functions, self._fixed = sorted(functions), dict(functions), fixed
        self._cases: list[_Case] = []

    def marked(self, graph: OnnxGraph) -> OnnxGraph:
        """Return the graph with these operators set apart from any others of their names."""
        nodes = [replace(x, op=custom_name(x.op)) if x.op in self.names else x for x in graph.nodes]
        return replace(graph, nodes=[with_subgraphs(x, self.marked) for x in nodes]) if self.names else graph

    def bound(self, graph: OnnxGraph) -> OnnxGraph:
        """Return a marked graph with their implementation."""
        replay = _Replay(_any_tensors, 1, self)
        nodes = [replace(x, function=replay) if self._defines(x) else x for x in graph.nodes]
        return replace(graph, nodes=[with_subgraphs(x, self.bound) for x in nodes]) if self.names else graph

    def _defines(self, node: OnnxNode) -> bool:
        return node.op.endswith(_MARK) and node.op.removesuffix(_MARK) in self.names

    def record(self, graph: OnnxGraph, inputs: Mapping[str, TensorInfo]) -> None:
        """Call the functions for every node of a bound graph, and then let go of them."""
        if self._functions:
            given = [open_input(name, self._with_fixed_sizes(name, info)) for name, info in inputs.items()]
            Survey({SEED: constant(0, I64)}, self._defines, count()).visit(graph, given)
            self._functions = {}

    def _with_fixed_sizes(self, name: str, info: TensorInfo) -> TensorInfo:
        sizes = enumerate(info.shape or ())
        return replace(info, shape=tuple(self._fixed.get(f"{name}:{a}", self._fixed.get(str(n), n)) for a, n in sizes))

    def results(self, node: OnnxNode, inputs: Sequence[Item]) -> list[Value]:
        if any(isinstance(x, list) for x in inputs) or node.subgraphs:
            raise UnsupportedError("a custom operator takes no sequences or subgraphs")
        op, given = node.op.removesuffix(_MARK), {str(n): x for n, x in enumerate(inputs) if isinstance(x, Value)}
        attributes = {name: x.array() if isinstance(x, StoredTensor) else x for name, x in node.attributes.items()}
        call = json.dumps([op, attributes], sort_keys=True, default=_summary)
        cases = self._cases
        if self._functions:
            cases = [_recorded(self._functions[op], call, given, len(inputs), attributes)]
            self._keep(cases[0])
        for case in cases:
            if (operands := case.operands(call, given)) is not None:
                return _credited(list(case.recording.trace(operands).values()), list(operands.values()), node)
        raise UnsupportedError(
            f"its inputs {list(given.values())} have other shapes than loading the model foretold; "
            "give the model's open sizes their values with sizes="
        )

    def _keep(self, case: _Case) -> None:
        """A case for fixed sizes comes before one for open sizes, which would serve its calls too."""
        if _identity(case) not in map(_identity, self._cases):
            self._cases.append(case)
            self._cases.sort(
                key=lambda x: sum(isinstance(n, str) for i in x.recording.inputs.values() for n in i.shape or ())
            )

    @property
    def digest(self) -> str:
        return json.dumps(list(map(_identity, self._cases)))

    def serialised(self) -> dict[str, Array]:
        """These parts go beside those of the model."""
        if not self.names:
            return {}
        index = {"names": self.names, "cases": [[case.call, case.lists] for case in self._cases]}
        parts = {"custom": np.frombuffer(json.dumps(index).encode(), U8)}
        for number, case in enumerate(self._cases):
            parts |= {f"custom{number}.{key}": part for key, part in case.recording.serialised().items()}
        return parts

    @classmethod
    def restore(
        cls, parts: Mapping[str, Array], restore_model: Callable[[Mapping[str, Array]], Source]
    ) -> "CustomOperators":
        restored = cls()
        try:
            index = json.loads(bytes(parts["custom"])) if "custom" in parts else {"names": [], "cases": []}
            restored.names = list(map(str, index["names"]))
            for number, (call, lists) in enumerate(index["cases"]):
                own = parts_under(f"custom{number}.", parts)
                restored._cases.append(_Case(call, dict(lists), recording.restore(own, restore_model)))
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"the saved custom operators are damaged: {error!r}") from None
        return restored


def _any_tensors(*inputs: Value | None) -> None:
    """Every custom operator has this signature, so tracing needs the elements of none of its inputs."""


@dataclass(frozen=True)
class _Replay(OnnxOperator):
    operators: CustomOperators

    def __call__(self, node: OnnxNode, inputs: Sequence[Item], **_: Any) -> Sequence[Item]:
        return self.operators.results(node, inputs)


def _recorded(
    function: Callable[..., Any], call: str, given: Mapping[str, Value], count: int, attributes: Mapping[str, Any]
) -> _Case:
    names: dict[Index, str] = {}

    def declared(key: str, x: Value) -> Tensor:
        shape = tuple(names.setdefault(n, f"size{len(names)}") if isinstance(n, Expr) else n for n in x.shape)
        return Tensor(Term(open_input(key, TensorInfo(shape, x.dtype))))

    arrays = {key: np.array(known_numbers(x)) for key, x in given.items() if _is_list(x)}
    tensors = {key: declared(key, x) for key, x in given.items() if key not in arrays}
    # A function may change its arguments in place, so what they hold is noted first.
    terms, lists = {key: x.term for key, x in tensors.items()}, {key: x.tolist() for key, x in arrays.items()}
    results = function(*((tensors | arrays).get(str(n)) for n in range(count)), **attributes)
    outputs = [as_tensor(x).term for x in (results if isinstance(results, tuple | list) else [results])]
    return _Case(call, lists, Recording.of(terms, {str(n): x for n, x in enumerate(outputs)}))


def _is_list(x: Value) -> bool:
    is_short = x.rank <= 1 and all(isinstance(n, int) and n <= _LONGEST_LIST for n in x.shape)
    return x.stage is Stage.CONSTANT and is_integer(x.dtype) and is_short


def _summary(attribute: object) -> object:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype.name, attribute.shape, xxhash.xxh3_128_hexdigest(attribute.tobytes())
    if isinstance(attribute, bytes):
        return {"bytes": attribute.hex()}
    raise UnsupportedError("a custom operator's attributes must be numbers, strings or dense tensors")


def _identity(case: _Case) -> list[Any]:
    return [case.call, case.lists, case.recording.digest]


def _credited(results: list[Value], operands: Sequence[Value], node: OnnxNode) -> list[Value]:
    """Reports name the node, and the `one_kernel` blocks of two nodes stay apart."""
    for value in topological(results, lambda x: x not in operands):
        if value not in operands:
            kernel = value.origin.kernel and f"{value.origin.kernel} of {node.outputs}"
            value.origin = replace(value.origin, op=node.op, name=node.name, kernel=kernel)
    return results
