"""The ONNX front end. `read` parses and checks a model; its operators are in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusewright.dtypes import U8
from fusewright.frontends.onnx.files import Folder
from fusewright.frontends.onnx.source import OnnxSource, restore
from fusewright.frontends.onnx.wire import serialized

if TYPE_CHECKING:
    import onnx

__all__ = ["OnnxSource", "read", "restore"]


def read(
    model: Path | bytes | onnx.ModelProto,
    *,
    extra_outputs: Sequence[str] = (),
    download: Callable[[str], object] | None = None,
) -> OnnxSource:
    """A model from a file or from memory. `extra_outputs` names intermediate values to give as outputs too.

    `download` is called with the location of each file of external data, to put it beside the model.
    """
    if isinstance(model, Path):
        folder = Folder(model.absolute().parent, download)
        data = folder.read(model.absolute())
    else:
        folder, data = Folder(Path.cwd()), np.frombuffer(model if isinstance(model, bytes) else serialized(model), U8)
    source = OnnxSource(data, folder.fetch, extra_outputs, folder.check_unchanged)
    folder.release()
    return source
