"""An ONNX model as a source for the runtime."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

import fusewright.frontends.onnx.ops  # noqa: F401 (fills the table of operators)
from fusewright.dtypes import F32, I64, U8, Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.custom import ADVICE, CustomOperators
from fusewright.frontends.onnx.cutting import Cuts, before_trimming
from fusewright.frontends.onnx.files import Files
from fusewright.frontends.onnx.labels import with_numbered_labels
from fusewright.frontends.onnx.linking import link, with_outputs
from fusewright.frontends.onnx.metadata import ModelMetadata
from fusewright.frontends.onnx.nibbles import with_nibbles
from fusewright.frontends.onnx.ops.random import draws
from fusewright.frontends.onnx.parsing import parse_model
from fusewright.frontends.onnx.standard import NEWEST_OPSET, inferred_types, is_implemented
from fusewright.frontends.onnx.steps import Program, StepContext
from fusewright.frontends.onnx.structure import SEED, Declared, OnnxGraph, OnnxNode
from fusewright.frontends.onnx.tensors import element_type
from fusewright.frontends.onnx.tracing import NameScope
from fusewright.frontends.snapshot import Snapshot
from fusewright.graph import Stage, Value, constant
from fusewright.runtime.source import NodeInfo, Run, Source, Steps, TensorInfo, Trims


class GraphSource(Source):
    """A graph of named nodes, from either kind of file. Its inputs correspond to `inputs` by position."""

    def __init__(
        self,
        graph: OnnxGraph,
        inputs: Mapping[str, TensorInfo],
        outputs: Mapping[str, TensorInfo],
        digest: str,
        files: Sequence[Snapshot],
    ) -> None:
        self._graph, self.inputs, self.outputs, self.digest, self._files = graph, inputs, outputs, digest, files
        self.paths = tuple(file.path for file in files if file.path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Keep the files in memory, or each tensor that is converted might have its file read anew."""
        contents = [file.content() for file in self._files]
        yield
        del contents

    @property
    def random_nodes(self) -> list[OnnxNode]:
        return list(filter(draws, self._graph.walk()))

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        outputs = self._traced(self._graph, [inputs[name] for name in self.inputs])
        return {name: _tensor(name, output) for name, output in zip(self._graph.outputs, outputs)}

    def _traced(self, graph: OnnxGraph, arguments: Sequence[Value]) -> list[Any]:
        with self._reading():
            return NameScope({SEED: constant(0, I64)}).call(graph, arguments)

    def steps(self, compile: Callable[[Source], Run], stops_loops: bool = False) -> Steps | None:
        cuts = Cuts(self._graph, {})
        if cuts.needs_no_steps:
            return None
        return Program(cuts, StepContext(compile, self.digest, self._reading, dict, stops_loops))

    def is_one_graph(self, known: Collection[str]) -> bool:
        early = {own: Stage.SIZES for own, name in zip(self._graph.inputs, self.inputs) if name in known}
        graph = replace(self._graph, inputs=tuple(name for name in self._graph.inputs if name not in early))
        return Cuts(graph, early).needs_no_steps

    def nodes(self) -> list[NodeInfo]:
        return list(Cuts(self._graph, {}).nodes())

    def cut_by(self) -> str | None:
        """An operator that `bounded` can do without comes last."""
        for cuts in (Cuts(graph, {}) for graph in (before_trimming(self._graph)[0], self._graph)):
            later = [node for node, piece in cuts.piece.items() if piece or node in cuts.on_host]
            if culprits := [*self.random_nodes, *later]:
                return str(culprits[0])
        return None

    def bounded(self) -> tuple[Source, Trims] | None:
        graph, trims = before_trimming(self._graph)
        source = GraphSource(graph, self.inputs, {}, f"{self.digest} bounded", self._files)
        return (source, trims) if Cuts(graph, {}).needs_no_steps else None


class OnnxSource(GraphSource):
    names_bind = False  # Exporters give one name to different sizes, and onnxruntime runs such files.

    def __init__(self, files: Files, extra_outputs: Sequence[str], custom: CustomOperators) -> None:
        self._model, self._extra_outputs, self._custom = files.model, list(extra_outputs), custom
        self._external = external = dict[str, Snapshot]()

        def fetch(location: str) -> Snapshot:
            return external.get(location) or external.setdefault(location, files.external(location))

        graph, functions = parse_model(Files(files.model, fetch))
        functions = {name: replace(own, body=custom.marked(own.body)) for name, own in functions.items()}
        graph = custom.bound(link(with_outputs(custom.marked(graph), extra_outputs), functions))
        _check_implemented(graph)
        graph, labels = with_numbered_labels(with_nibbles(graph))
        inputs = {name: _input_info(name, graph.declared[name]) for name in graph.inputs}
        outputs = _output_infos(graph, labels, files.model.content().data)
        self.map_keys = _map_keys(graph)
        custom.record(graph, inputs)
        digests = [file.digest for file in (files.model, *external.values())]
        digest = xxhash.xxh3_128_hexdigest(repr(("onnx", digests, graph.outputs, custom.digest)).encode())
        super().__init__(graph, inputs, outputs, digest, [files.model, *external.values()])
        files.model.release()

    def metadata(self) -> ModelMetadata:
        return ModelMetadata.of(self._model.content().data)

    def stated_shape(self, name: str) -> list[int | str | None]:
        """Return an input's or output's shape, with None for a size that the file neither gives nor names."""
        return [None if isinstance(n, int) and n < 0 else n for n in self._graph.declared[name].shape or ()]

    def serialised(self) -> dict[str, Array]:
        """Return the whole model as arrays of bytes, for `restore`. No key is a name from the model."""
        index = json.dumps({"files": list(self._external), "extra_outputs": self._extra_outputs}).encode()
        files = {f"data{number}": file.content() for number, file in enumerate(self._external.values())}
        return {"model": self._model.content(), "index": np.frombuffer(index, U8), **files, **self._custom.serialised()}

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.serialised(), self._custom)


def restore(parts: Mapping[str, Array], custom: CustomOperators) -> OnnxSource:
    """Return the source that gave these parts as its `serialised` form."""
    try:
        index = json.loads(bytes(parts["index"]))
        files = {location: Snapshot(parts[f"data{number}"]) for number, location in enumerate(index["files"])}
        return OnnxSource(
            Files(Snapshot(parts["model"]), files.__getitem__), list(map(str, index["extra_outputs"])), custom
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the saved ONNX model is damaged: {error!r}") from None


def _tensor(name: str, output: object) -> Value:
    if not isinstance(output, Value):
        raise UnsupportedError(f"output {name!r} is a sequence or an optional; only tensors can be outputs")
    return output


def _check_implemented(graph: OnnxGraph) -> None:
    """Report everything that is missing in one error."""
    uses: dict[tuple[str, int], list[OnnxNode]] = defaultdict(list)
    for node in graph.walk():
        uses[node.op, node.version].append(node)
    for op, version in uses:
        if "." not in op and not 1 <= version <= NEWEST_OPSET:
            raise UnsupportedError(f"the model uses ONNX opset {version}; convert it to one from 7 to {NEWEST_OPSET}")
    missing = [
        f"\n  {op} (opset {version}): {len(nodes)} node{'s' * (len(nodes) > 1)}, for example {nodes[0].name!r}"
        for (op, version), nodes in sorted(uses.items())
        if not is_implemented(nodes[0])
    ]
    if missing:
        raise UnsupportedError(f"the model uses operators that are not implemented:{''.join(missing)}{ADVICE}")


def _info(name: str, declared: Declared) -> TensorInfo:
    if declared.kind != "tensor":
        raise UnsupportedError(f"{name!r} is a {declared.kind}; only tensors can be inputs and outputs of a model")
    # Exporters write an open size as a name, as nothing, or as -1; some call every one of them "?".
    shape = tuple(
        f"{name}:{axis}" if n is None or n == "?" or (isinstance(n, int) and n < 0) else n
        for axis, n in enumerate(declared.shape or ())
    )
    return TensorInfo(None if declared.shape is None else shape, element_type(declared.element_type))


def _input_info(name: str, declared: Declared) -> TensorInfo:
    if not declared.kind:
        raise ModelError(f"input {name!r} has no type")
    return _info(name, declared)


def _map_keys(graph: OnnxGraph) -> dict[str, Sequence[int | str]]:
    """Return the labels of the outputs that the file makes lists of maps. Each is a matrix of float32 instead."""
    zipping = [node for node in graph.nodes if node.op == "ai.onnx.ml.ZipMap"]
    return {
        name: node.attributes.get("classlabels_int64s") or node.attributes.get("classlabels_strings", ())
        for node in zipping
        for name in node.outputs
    }


def _output_infos(graph: OnnxGraph, labels: Mapping[str, tuple[str, ...]], data: memoryview) -> dict[str, TensorInfo]:
    """They describe the model to its user. Results get their shapes and types from tracing."""
    typed = {name: d for name, d in graph.declared.items() if d.element_type or d.kind not in ("", "tensor")}
    typed |= {name: Declared("tensor", 1, (None, len(keys))) for name, keys in _map_keys(graph).items()}
    shapes = {name: d.shape for name, d in graph.declared.items()}
    typed |= {name: Declared("tensor", 7, shapes.get(name)) for name in labels}
    inferred = {} if typed.keys() >= set(graph.outputs) else inferred_types(data)
    return {
        name: replace(_info(name, typed[name]), labels=labels.get(name, ()))
        if name in typed
        else TensorInfo(None, element_type(inferred[name]) if inferred.get(name) else F32)
        for name in graph.outputs
    }
