"""The ONNX front end. `read` parses and checks a model; its operators are in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusewright.dtypes import U8
from fusewright.frontends.onnx.custom import CustomOperators
from fusewright.frontends.onnx.files import Files, external_file
from fusewright.frontends.onnx.source import OnnxSource, restore
from fusewright.frontends.onnx.wire import serialized
from fusewright.frontends.snapshot import Snapshot

if TYPE_CHECKING:
    import onnx

__all__ = ["CustomOperators", "OnnxSource", "read", "restore"]


def read(
    model: Path | Snapshot | bytes | onnx.ModelProto,
    *,
    extra_outputs: Sequence[str] = (),
    download: Callable[[str], object] | None = None,
    custom: CustomOperators | None = None,
) -> OnnxSource:
    """Read a model from a file or from memory. `extra_outputs` names intermediate values to give as outputs too.

    `download` is called with the location of each file of external data, to put it beside the model.
    """
    if isinstance(model, Path):
        model = Snapshot.of_file(model)
    elif not isinstance(model, Snapshot):
        model = Snapshot(np.frombuffer(model if isinstance(model, bytes) else serialized(model), U8))
    folder = model.path.absolute().parent if model.path else Path.cwd()
    files = Files(model, partial(external_file, folder, download))
    return OnnxSource(files, extra_outputs, custom or CustomOperators())
