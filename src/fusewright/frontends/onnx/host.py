"""The operators that Python runs between the pieces of a model: branches, loops, and appending to a sequence."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from fusewright.dtypes import BOOL, I64, Array
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.control import loop_body, repeat, some_iterations
from fusewright.frontends.onnx.structure import OnnxGraph, OnnxNode, blaming

Data: TypeAlias = Array | list[Array] | None  # An array may be on a GPU until `np.asarray` asks for it.
# A subgraph takes its arguments and the values around it.
Subgraph: TypeAlias = Callable[[Sequence[Data], Mapping[str, Data]], list[Any]]


def is_tensor(item: Any) -> TypeGuard[Array]:
    return item is not None and not isinstance(item, list)


def branch(node: OnnxNode, branches: Sequence[Subgraph], data: Mapping[str, Data]) -> list[Data]:
    return branches[not _number(node, data[node.inputs[0]])]([], data)


def loop(node: OnnxNode, bodies: Sequence[Subgraph], data: Mapping[str, Data]) -> list[Data]:
    def one_iteration(number: int, carried: list[Data]) -> tuple[int, bool, list[Data]]:
        going, *results = bodies[0]([np.array(number, I64), np.array(True, BOOL), *carried], data)
        return 1, _number(node, going), results

    return _repeat(node, data, one_iteration, np.stack)


def with_several_iterations(node: OnnxNode) -> OnnxGraph:
    """Return a body for `loop_in_strides`. It has the inputs of the loop's own, and one more output."""
    body = loop_body(node)
    names = tuple(f"<{number} of {node.outputs}>" for number in range(len(body.inputs) + len(body.outputs) + 1))
    inputs, outputs = names[: len(body.inputs)], names[len(body.inputs) :]
    return OnnxGraph([replace(node, inputs=inputs, outputs=outputs, function=some_iterations)], inputs, outputs, {})


def loop_in_strides(node: OnnxNode, bodies: Sequence[Subgraph], data: Mapping[str, Data]) -> list[Data]:
    """Python would take longer over each iteration than a small body does."""
    end = np.array(_number(node, data[node.inputs[0]]) if node.inputs[0] else sys.maxsize, I64)

    def stride(number: int, carried: list[Data]) -> tuple[int, bool, list[Data]]:
        count, *results, going = bodies[0]([np.array(number, I64), end, *carried], data)
        iterations, states, rows = int(count), results[: len(carried)], results[len(carried) :]
        return iterations, going[iterations - 1], [*states, *(x[:iterations] for x in rows)]

    return _repeat(node, data, stride, np.concatenate)


def append(node: OnnxNode, _: Sequence[Subgraph], data: Mapping[str, Any]) -> list[Data]:
    sequence, tensor = (data[name] for name in node.inputs)
    if not isinstance(sequence, list) or not is_tensor(tensor):
        raise ModelError(f"{node}: its inputs must be a sequence and a tensor")
    return [[*sequence, tensor]]


def _repeat(
    node: OnnxNode, data: Mapping[str, Data], body: Callable[..., Any], join: Callable[..., Array]
) -> list[Data]:
    def joined(parts: list[Any]) -> Array:
        with blaming(node):
            return join(parts)

    trips, going = (_number(node, data[name]) if name else None for name in node.inputs[:2])
    return repeat(node, trips, going, [data.get(name) for name in node.inputs[2:]], body, joined, np.asarray)


def _number(node: OnnxNode, item: Any) -> Any:
    if not is_tensor(item) or math.prod(item.shape) != 1:
        raise ModelError(f"{node}: a condition or a trip count must be one number")
    return np.asarray(item).item()
