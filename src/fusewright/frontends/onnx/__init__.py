"""The ONNX front end. `read` parses and checks a model; its operators are in `ops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusewright.dtypes import U8
from fusewright.errors import ModelError
from fusewright.frontends.onnx.source import OnnxSource, restore
from fusewright.frontends.onnx.tensors import Folder

if TYPE_CHECKING:
    import onnx

__all__ = ["OnnxSource", "read", "restore"]


def read(
    model: Path | onnx.ModelProto, *, extra_outputs: Sequence[str] = (), download: Callable[[str], object] | None = None
) -> OnnxSource:
    """A model from a file or from memory. `extra_outputs` names intermediate values to give as outputs too.

    `download` is called with the location of each file of external data, to put it beside the model.
    """
    if isinstance(model, Path):
        try:
            # Read, not mapped: people save a new model over one that is still in use.
            data, folder = np.fromfile(model, U8), Folder(model.absolute().parent, download)
        except OSError as error:
            raise ModelError(f"cannot read {model}: {error.strerror}") from None
    else:
        data, folder = np.frombuffer(model.SerializeToString(), U8), Folder(Path.cwd())
    return OnnxSource(data, folder.fetch, extra_outputs, folder.check_unchanged)
