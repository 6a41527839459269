"""A model's file that has been loaded before. The cache knows its inputs and outputs, so a warm start neither parses it
nor imports a front end."""

import json
from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

from fusewright.api.saving import Opened
from fusewright.devices.cache import Cache, compiler_digest, key_of
from fusewright.dtypes import Array, as_dtype
from fusewright.forking import no_fork
from fusewright.frontends.snapshot import Snapshot
from fusewright.graph import Value
from fusewright.runtime.source import NodeInfo, Quantization, Source, TensorInfo, Variables


def remembered(snapshot: Snapshot, choices: object, parse: Callable[[], Source]) -> Opened:
    """Return the source that `parse` makes of a file, given these choices."""
    cache, key = Cache(), key_of(compiler_digest(), "interface", snapshot.digest, choices)
    if entry := cache.text("plans", key):
        snapshot.release()
        return Opened(_Remembered(snapshot, parse, *json.loads(entry)))
    content, source = snapshot.content(), parse()
    # The pieces of a model that is cut are found in its graph, and other files may have changed since.
    if len(source.paths) == 1 and source.is_one_graph(()):
        interface = _listed(source.inputs), _listed(source.outputs), source.digest, source.names_bind
        cache.put("plans", key, json.dumps(interface).encode())
    return Opened(source, content=content)


def _listed(infos: Mapping[str, TensorInfo]) -> list[Any]:
    return [
        (name, x.shape, x.dtype.name, x.quantization and astuple(x.quantization), x.labels) for name, x in infos.items()
    ]


def _infos(listed: list[Any]) -> dict[str, TensorInfo]:
    return {
        name: TensorInfo(
            None if shape is None else tuple(shape), as_dtype(dtype), scale and Quantization(*scale), tuple(labels)
        )
        for name, shape, dtype, scale, labels in listed
    }


class _Remembered(Source):
    """It is one graph, which is parsed only if it is asked for."""

    def __init__(self, snapshot: Snapshot, parse: Callable[[], Source], *interface: Any) -> None:
        inputs, outputs, self.digest, self.names_bind = interface
        self.inputs, self.outputs = _infos(inputs), _infos(outputs)
        self._snapshot, self._parse = snapshot, parse
        self._source: Source | None = None

    @no_fork()
    def _parsed(self) -> Source:
        if self._source is None:
            _content = self._snapshot.content()  # It is then read only once.
            self._source = self._parse()
        return self._source

    def trace(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        return self._parsed().trace(inputs)

    def nodes(self) -> list[NodeInfo]:
        return self._parsed().nodes()

    def variables(self) -> Variables | None:
        return self._parsed().variables()

    def serialised(self) -> dict[str, Array]:
        return self._parsed().serialised()
