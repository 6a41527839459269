"""Running a graph that has been cut: its pieces are compiled, and the host only passes arrays between them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import xxhash

from fusewright.dtypes import BOOL, I64, Array
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx import host, rehearsal
from fusewright.frontends.onnx.cutting import Cuts
from fusewright.frontends.onnx.host import Data
from fusewright.frontends.onnx.ops.control import branches_of, loop_body
from fusewright.frontends.onnx.registry import Item
from fusewright.frontends.onnx.structure import SEED, OnnxGraph, OnnxNode, blaming
from fusewright.frontends.onnx.tracing import NameScope
from fusewright.graph import Stage, Value, constant
from fusewright.runtime.signature import SymbolicArray
from fusewright.runtime.source import Prepare, Run, Source, Symbolic, TensorInfo

Step: TypeAlias = "Piece | HostStep"

_NOTHING = np.zeros(0, BOOL)


@dataclass(frozen=True)
class StepContext:
    compile: Callable[[Source], Run]
    identity: str  # This identifies the model, and this place in it.
    reading: Callable[[], AbstractContextManager[None]]  # This keeps the model's files in memory.
    constants: Callable[[], dict[str, Item]]  # This traces the constants that come from the graphs around this one.
    stops_loops: bool

    def within(self, *place: object) -> StepContext:
        return replace(self, identity=repr((self.identity, *place)))


class Program:
    def __init__(self, cuts: Cuts, context: StepContext) -> None:
        self._cuts, self._context, self._graph = cuts, context, cuts.graph
        self._position = {node: position for position, node in enumerate(cuts.graph.nodes)}
        self._producers = {name: node for node in cuts.graph.nodes for name in node.outputs}
        self.captures = [name for name in cuts.graph.captures if self._is_data(name) and name != SEED]
        steps = list(self._steps())
        last_use = {name: number for number, (_, uses, _) in enumerate(steps) for name in uses}
        self._plan = [
            (step, results, {name for name in uses if last_use[name] == number}.difference(self._graph.outputs))
            for number, (step, uses, results) in enumerate(steps)
        ]

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs, taken = {}, {id(array) for array in inputs.values()}
        for name, result in zip(self._graph.outputs, self.run(list(inputs.values()), {})):
            if not host.is_tensor(result):
                raise UnsupportedError(f"output {name!r} is a sequence or an optional; only tensors can be outputs")
            outputs[name] = np.array(result) if id(result) in taken else result
            taken.add(id(result))
        return outputs

    def run(self, arguments: Sequence[Data], outer: Mapping[str, Data]) -> list[Data]:
        data = {name: outer[name] for name in self.captures} | dict(zip(self._graph.inputs, arguments))
        if SEED in self._graph.captures:
            data[SEED] = np.frombuffer(os.urandom(8), I64).reshape(())
        for step, results, finished in self._plan:
            data.update(zip(results, step(data)))
            for name in finished:
                del data[name]
        return [data[name] for name in self._graph.outputs]

    def rehearse(self, inputs: Symbolic, prepare: Prepare) -> Sequence[Symbolic]:
        outcomes = self.outcomes(list(inputs.values()), {}, rehearsal.Rehearsal(prepare))
        return [dict(zip(self._graph.outputs, outputs)) for outputs in outcomes]

    def outcomes(
        self, arguments: Sequence[Any], outer: Mapping[str, Any], stage: rehearsal.Rehearsal
    ) -> list[list[Any]]:
        """`run` on symbolic arrays. Each step may have several outcomes, of which those with like types are merged."""
        data = {name: outer[name] for name in self.captures} | dict(zip(self._graph.inputs, arguments))
        states = [data | {SEED: SymbolicArray((), I64)}]
        for step, results, finished in self._plan:
            after = [state | dict(zip(results, outcome)) for state in states for outcome in step.outcomes(state, stage)]
            states = stage.merged([{name: x for name, x in state.items() if name not in finished} for state in after])
        return [[state[name] for name in self._graph.outputs] for state in states]

    def _is_data(self, name: str) -> bool:
        return self._cuts.timing[name].stage is Stage.RUN

    def _steps(self) -> Iterator[tuple[Step, Sequence[str], Sequence[str]]]:
        """Yield each step, with the arrays that it uses and those that it gives. What follows from constants and sizes
        is traced again in every piece that needs it, and becomes an array only for the host."""
        cuts = self._cuts
        hosted: dict[int, list[tuple[Step, Sequence[str], Sequence[str]]]] = defaultdict(list)
        for node in filter(cuts.on_host.__contains__, self._graph.nodes):
            hosted[cuts.piece[node]].append((*self._host_step(node), node.outputs))
        wanted = [*self._graph.outputs, *(name for steps in hosted.values() for step in steps for name in step[1])]
        due: dict[int, dict[str, None]] = defaultdict(dict)

        def request(names: Iterable[str]) -> None:
            for name in names:
                producer = self._producers.get(name)
                if not self._is_data(name) or (producer and producer not in cuts.on_host):
                    due[cuts.timing[name].usable][name] = None

        request(wanted)
        pieces = {}
        for number in reversed(range(max([*due, *hosted], default=0) + 1)):
            if due[number]:
                pieces[number] = self._part(list(due[number]), number)
                request(pieces[number].inputs)
        for number in sorted({*pieces, *hosted}):
            if graph := pieces.get(number):
                yield Piece(graph, cuts.read[number], self._context.within(number)), graph.inputs, graph.outputs
            yield from hosted[number]

    def _part(self, outputs: Sequence[str], piece: int) -> OnnxGraph:
        """Return the nodes that compute these values within one piece."""
        nodes: set[OnnxNode] = set()
        inputs: dict[str, None] = {}
        pending = list(outputs)
        while pending:
            producer = self._producers.get(name := pending.pop())
            if self._is_data(name) and (not producer or self._cuts.piece[producer] < piece):
                inputs[name] = None
            elif producer and producer not in nodes:
                nodes.add(producer)
                pending += producer.uses
        return OnnxGraph(sorted(nodes, key=self._position.__getitem__), tuple(inputs), tuple(outputs), {})

    def _nested_cuts(self, graph: OnnxGraph) -> Cuts:
        """Weights stay constants inside a subgraph, so they are packed once and not passed on each iteration."""
        stages = self._cuts.stages(graph.captures)
        return Cuts(graph, {name: stage for name, stage in stages.items() if stage is Stage.CONSTANT})

    def _nested(self, cuts: Cuts, *place: object) -> Program:
        constants = [name for name in cuts.graph.captures if cuts.timing[name].stage is Stage.CONSTANT]
        part, outer = self._part(constants, 0), self._context

        def traced() -> dict[str, Item]:
            return dict(zip(constants, NameScope(outer.constants()).call(part, [])))

        return Program(cuts, replace(outer.within(*place), constants=traced))

    def _host_step(self, node: OnnxNode) -> tuple[Step, list[str]]:
        with blaming(node):
            graphs = branches_of(node) if node.op == "If" else [loop_body(node)] if node.op == "Loop" else []
        action = {"If": host.branch, "Loop": host.loop, "SequenceInsert": host.append}[node.op]
        inner = list(map(self._nested_cuts, graphs))
        if node.op == "Loop" and self._context.stops_loops:
            strides = self._nested_cuts(host.with_several_iterations(node))
            action, inner = (host.loop_in_strides, [strides]) if strides.is_one_piece else (action, inner)
        programs = [self._nested(cuts, self._position[node], action.__name__, n) for n, cuts in enumerate(inner)]
        uses = [*filter(None, node.inputs), *(name for program in programs for name in program.captures)]
        return HostStep(node, action, programs), uses


@dataclass(frozen=True)
class HostStep:
    node: OnnxNode
    action: Callable[..., list[Data]]
    programs: Sequence[Program]  # These are a node's branches, or its body.

    def __call__(self, data: Mapping[str, Data]) -> list[Data]:
        return self.action(self.node, [program.run for program in self.programs], data)

    def outcomes(self, data: Mapping[str, Any], stage: rehearsal.Rehearsal) -> list[list[Any]]:
        inner = [partial(program.outcomes, outer=data, stage=stage) for program in self.programs]
        if self.action is host.branch:
            return stage.branches(inner)
        if self.action is host.append:
            return [self(data)]
        carried = [data.get(name) for name in self.node.inputs[2:]]
        return stage.loop(self.node, inner[0], carried, in_strides=self.action is host.loop_in_strides)


class Piece:
    """A part of a graph. The types of its inputs are learnt when it runs, and it is compiled for each set of them."""

    def __init__(self, graph: OnnxGraph, read: Collection[str], context: StepContext) -> None:
        self._graph, self._context = graph, context
        self._read = [str(position) for position, name in enumerate(graph.inputs) if name in read]
        self._compiled: dict[tuple[Any, ...], Run] = {}
        self._last: tuple[object, list[Any]] = None, []

    def __call__(self, data: Mapping[str, Data]) -> list[Data]:
        """A setting such as a sample rate seldom changes, so the conditions that follow from it are remembered."""
        given = [data[name] for name in self._graph.inputs]
        setting = (given[0].dtype, given[0].tobytes()) if len(given) == 1 and _is_scalar(given[0]) else None
        if setting and (last := self._last)[0] == setting:
            return [x.copy() for x in last[1]]
        arrays = _flattened(given, _NOTHING)
        results = _unflattened(self._for_types_of(arrays)(arrays), len(self._graph.outputs))
        if setting and all(_is_scalar(x) and x.dtype == BOOL for x in results):
            self._last = setting, [x.copy() for x in results]
        return results

    def outcomes(self, data: Mapping[str, Any], stage: rehearsal.Rehearsal) -> list[list[Any]]:
        arrays = _flattened([data[name] for name in self._graph.inputs], SymbolicArray(_NOTHING.shape, BOOL))
        return [_unflattened(x, len(self._graph.outputs)) for x in stage.piece(self._for_types_of(arrays), arrays)]

    def _for_types_of(self, arrays: Mapping[str, Any]) -> Run:
        types = tuple((key, array.dtype, array.ndim) for key, array in arrays.items())
        return self._compiled.get(types) or self._compiled.setdefault(
            types, self._context.compile(PieceSource(self._graph, self._context, arrays, self._read))
        )


class PieceSource(Source):
    def __init__(
        self, graph: OnnxGraph, context: StepContext, examples: Mapping[str, Array], read: Sequence[str]
    ) -> None:
        self._graph, self._context = graph, context
        self.inputs = {
            key: TensorInfo(tuple(f"{key}[{axis}]" for axis in range(array.ndim)), array.dtype)
            for key, array in examples.items()
        }
        self.read = [key for key in read if key in examples]
        self.outputs = {}  # Only tracing tells what they are.
        self.labels = {str(position): name for position, name in enumerate(graph.outputs)}
        self.input_labels = {key: graph.inputs[int(key.partition(".")[0])] for key in examples}
        self.digest = xxhash.xxh3_128_hexdigest(repr((context.identity, self.inputs)).encode())

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        arguments = _unflattened({key: inputs[key] for key in self.inputs}, len(self._graph.inputs))
        with self._context.reading():
            return _flattened(NameScope(self._context.constants()).call(self._graph, arguments), constant(_NOTHING))


def _is_scalar(item: Any) -> TypeGuard[Array]:
    return type(item) is np.ndarray and not item.ndim


def _flattened(items: Sequence[Any], empty: Any) -> dict[str, Any]:
    """Tensors under keys that tell where they belong: "2" is the third item, and "2.0" the start of a list there.
    A list opens with an empty tensor, so that one without elements differs from no item at all."""
    flat: dict[str, Any] = {}
    for position, item in enumerate(items):
        if isinstance(item, list):
            flat |= {f"{position}.{number}": tensor for number, tensor in enumerate([empty, *item])}
        elif item is not None:
            flat[str(position)] = item
    return flat


def _unflattened(flat: Mapping[str, Any], count: int) -> list[Any]:
    items: list[Any] = [None] * count
    for key, tensor in flat.items():
        position, _, number = key.partition(".")
        if number in ("", "0"):
            items[int(position)] = [] if number else tensor
        else:
            items[int(position)].append(tensor)
    return items
