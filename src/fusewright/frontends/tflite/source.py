"""A TFLite file as a source for the runtime."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import xxhash

from fusewright.dtypes import U8, Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.custom import ADVICE, CustomOperators
from fusewright.frontends.onnx.registry import operator_for
from fusewright.frontends.onnx.source import GraphSource
from fusewright.frontends.onnx.structure import OnnxGraph
from fusewright.frontends.snapshot import Snapshot
from fusewright.frontends.tflite import ops, structural  # noqa: F401 (they fill the tables of operators)
from fusewright.frontends.tflite.lowering import Lowering
from fusewright.frontends.tflite.parsing import parse
from fusewright.frontends.tflite.structure import OPEN, EntryPoint, TfliteFile, TfliteTensor
from fusewright.graph import known
from fusewright.runtime.source import Quantization, TensorInfo, Variables

DEFAULT_SIGNATURE = "serving_default"
FIRST_SUBGRAPH = "\0"  # This stands in for a signature's name.


@dataclass(frozen=True)
class Choices:
    """What the caller of `load` has chosen of a file."""

    signature: str | None = None
    extra_outputs: Sequence[str] = ()
    resized: Sequence[str] | None = None  # Axes that `sizes=` names as INPUT:AXIS are open even if the file fixes them.


class TfliteSource(GraphSource):
    def __init__(self, snapshot: Snapshot, choices: Choices, custom: CustomOperators) -> None:
        self._snapshot, self._choices, self._custom, file = snapshot, choices, custom, parse(snapshot)
        entry = _with_outputs(_entry_point(file, choices.signature), choices.extra_outputs)
        self._lower = partial(Lowering, file, entry, custom.names)
        self._lowering = self._lower({})
        graph = _implemented(custom.bound(self._lowering.graph))
        inputs = {name: _info(name, x, choices.resized) for name, x in entry.inputs.items()}
        self._is_resized = any({*_sizes_of(name, x)} & {*(choices.resized or ())} for name, x in entry.inputs.items())
        outputs = {
            name: _info(name, x, _sizes_of(name, x) if self._is_resized else None) for name, x in entry.outputs.items()
        }
        super().__init__(graph, inputs, outputs, "", [snapshot])
        # Some operators may serve only to update variables, which a plain run leaves out.
        variables = self.variables() if custom.names else None
        whole = variables.source if variables and isinstance(variables.source, GraphSource) else self
        custom.record(whole._graph, whole.inputs)
        identity = "tflite", snapshot.digest, inputs, outputs, choices.signature, custom.digest
        self.digest = xxhash.xxh3_128_hexdigest(repr(identity).encode())
        snapshot.release()

    def variables(self) -> Variables | None:
        if not (state := self._lowering.state):
            return None
        names = _distinct([variable.name or "variable" for variable in state], {*self.inputs, *self.outputs})
        pairs = dict(zip(names, _distinct([f"{name}/next" for name in names], {*self.outputs})))
        starts = self._traced(self._custom.bound(self._lowering.initializer()), [])
        inputs, outputs = dict(self.inputs), dict(self.outputs)
        for (name, after), start, variable in zip(pairs.items(), starts, state):
            # A size is open unless the variable is assigned a tensor that has the same, and nothing is resized.
            stated = None if self._is_resized else self._lowering.assignments[variable].signature
            assigned = (*(stated or ()), *[OPEN] * start.rank)
            sizes = (n if n == old else f"{name}:{axis}" for axis, (old, n) in enumerate(zip(start.shape, assigned)))
            inputs[name] = outputs[after] = TensorInfo(tuple(sizes), start.dtype)
        graph = _implemented(self._custom.bound(self._lower(dict(zip(state, pairs.values()))).graph))
        source = GraphSource(graph, inputs, outputs, f"{self.digest} with variables", [self._snapshot])
        return Variables(source, pairs, {name: np.array(known(start)) for name, start in zip(pairs, starts)})

    def serialised(self) -> dict[str, Array]:
        """Return the whole model as arrays of bytes, from which `restore` makes it again."""
        choices = np.frombuffer(json.dumps(asdict(self._choices)).encode(), U8)
        return {"tflite": self._snapshot.content(), "choices": choices, **self._custom.serialised()}


def restore(parts: Mapping[str, Array], custom: CustomOperators) -> TfliteSource:
    """Version 0.1 saved no choices, and ran the first subgraph."""
    snapshot = Snapshot(parts["tflite"])
    try:
        choices = Choices(**json.loads(bytes(parts["choices"]))) if "choices" in parts else Choices(FIRST_SUBGRAPH)
        return TfliteSource(snapshot, choices, custom)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the saved TFLite model is damaged: {error!r}") from None


def _entry_point(file: TfliteFile, signature: str | None) -> EntryPoint:
    """A signature that is asked for has its own names for inputs and outputs. Otherwise they are the tensors'."""
    listed = list(file.signatures)
    if signature == FIRST_SUBGRAPH or (signature is None and not listed):
        subgraph = file.subgraphs[0]
    elif signature is not None and signature in file.signatures:
        return file.signatures[signature]
    elif signature is not None:
        raise ModelError(f"the model has no signature {signature!r}; {f'it has {listed}' if listed else 'it has none'}")
    elif DEFAULT_SIGNATURE in listed or len(listed) == 1:
        subgraph = file.signatures.get(DEFAULT_SIGNATURE, file.signatures[listed[0]]).subgraph
    else:
        raise ModelError(f"the model has no signature {DEFAULT_SIGNATURE!r}; choose one of {listed} with signature=")
    return EntryPoint(subgraph, _named(list(dict.fromkeys(subgraph.inputs))), _named(subgraph.outputs))


def _named(tensors: Sequence[TfliteTensor]) -> dict[str, TfliteTensor]:
    """Names are optional in TFLite, and need not differ. One that cannot serve is completed by its tensor's number."""
    named: dict[str, TfliteTensor] = {}
    for x in tensors:
        name = x.name if x.name and x.name not in named else f"{x.name or 'tensor'}_{x.number}"
        named[_distinct([name], named)[0]] = x
    return named


def _distinct(names: Iterable[str], taken: Collection[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        while name in taken or name in distinct:
            name += "_"
        distinct.append(name)
    return distinct


def _with_outputs(entry: EntryPoint, names: Sequence[str]) -> EntryPoint:
    operations = entry.subgraph.operations
    tensors = {x.name: x for op in operations for x in (*op.inputs, *op.outputs) if x and x.name}
    if missing := [name for name in names if name not in tensors and name not in entry.outputs]:
        raise ModelError(f"the model has no tensor named {missing[0]!r}, outside its loops and branches")
    outputs = {**entry.outputs, **{name: tensors[name] for name in names if name not in entry.outputs}}
    if not outputs or "" in outputs:
        raise ModelError("the graph has no outputs, or one without a name")
    return replace(entry, outputs=outputs)


def _implemented(graph: OnnxGraph) -> OnnxGraph:
    """Return the graph, or else one error that reports everything that is missing."""
    uses = defaultdict(list)
    for node in graph.walk():
        if not operator_for(node):
            uses[node.op].append(node.name)
    if uses:
        lines = (f"\n  {op}: {len(names)} in all, for example {names[0]!r}" for op, names in sorted(uses.items()))
        raise UnsupportedError(f"the model uses TFLite operators that are not implemented:{''.join(lines)}{ADVICE}")
    return graph


def _sizes_of(name: str, tensor: TfliteTensor) -> list[str]:
    return [f"{name}:{axis}" for axis in range(len(tensor.shape))]


def _info(name: str, tensor: TfliteTensor, resized: Collection[str] | None) -> TensorInfo:
    """Old files write a scalar and an open rank alike. Under `sizes=`, which needs every rank, it is a scalar."""
    if tensor.is_complex:
        raise UnsupportedError(f"{name!r} is complex; only real tensors can be inputs and outputs of a model")
    sizes = zip(_sizes_of(name, tensor), tensor.signature or ())
    stated = tuple(own if n == OPEN or own in (resized or ()) else n for own, n in sizes)
    shape = None if tensor.signature is None and resized is None else stated
    encoding = tensor.encoding
    if encoding is None or encoding.scale.size > 1:
        return TensorInfo(shape, tensor.dtype)
    return TensorInfo(shape, tensor.dtype, Quantization(encoding.scale.item(), encoding.zero_point.item()))
