"""Opening a model file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fusewright.api import container
from fusewright.api.hub import HubFile
from fusewright.api.model import Model
from fusewright.api.saving import Opened, open_saved
from fusewright.devices import open_device
from fusewright.errors import ModelError, UnsupportedError
from fusewright.runtime.options import Options
from fusewright.runtime.source import Source

if TYPE_CHECKING:
    import onnx

Location: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_EXPORT = "export the model to ONNX, or use torch.compile with backend='fusewright'"
_MISTAKES = {  # by how a file starts
    rb"version https://git-lfs": "a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<": "a web page, not the model; download the raw file",
    rb'.{4}\0{4}{"': f"a safetensors file, which holds only weights; {_EXPORT}",
    rb"PK\x03\x04": f"a zip archive, as PyTorch and Keras save; {_EXPORT}",
    rb"GGUF": "a GGUF file, which holds no graph; use an ONNX export of the model",
}


def load(model: Location, *, extra_outputs: Sequence[str] = (), trusted: bool = False, **options: Any) -> Model:
    """Compile an ONNX, TFLite or .fw file, `hf://OWNER/REPO/PATH` or an `onnx.ModelProto` or its bytes.

    The options are `device`, `precision`, `fuse`, `tune` and `threads`. `extra_outputs` names intermediate values of an
    ONNX model to return as well. Only if a .fw file is `trusted` is the native code in it run.
    """
    given = Options(**options)  # a mistake in them should not wait for a download
    device = open_device(given.device, given.threads)
    opened = open_model(model, extra_outputs, trusted)
    return Model(opened.source, opened.options_with(options), device, opened.cache)


def read(model: Location, extra_outputs: Sequence[str] = ()) -> Source:
    return open_model(model, extra_outputs).source


def open_model(model: Location, extra_outputs: Sequence[str] = (), trusted: bool = False) -> Opened:
    """The format is told from the content. Each front end is imported only when it is needed."""
    if not isinstance(model, str | os.PathLike):
        if not (isinstance(model, bytes) or hasattr(model, "SerializeToString")):
            kind = type(model).__name__ + f"; {_EXPORT}" * hasattr(model, "state_dict")
            raise ModelError(f"a model is a path, an onnx.ModelProto or its bytes, not a {kind}")
        return _open_onnx(model, extra_outputs)
    remote = HubFile.at(model)
    path = remote.download() if remote else Path(model)
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not head.startswith(container.MAGIC) and head[4:8] != b"TFL3":
        for start, mistake in _MISTAKES.items():
            if re.match(start, head, re.DOTALL):
                raise ModelError(f"{path} is {mistake}")
        return _open_onnx(path, extra_outputs, remote)
    if extra_outputs:
        raise UnsupportedError(f"extra_outputs needs an ONNX file, and {path} is not one")
    if head.startswith(container.MAGIC):
        return open_saved(path, trusted)
    from fusewright.frontends import tflite

    return Opened(tflite.read(path))


def _open_onnx(
    model: Path | bytes | onnx.ModelProto, extra_outputs: Sequence[str], remote: HubFile | None = None
) -> Opened:
    from fusewright.frontends import onnx

    download = remote.download_beside if remote else None
    return Opened(onnx.read(model, extra_outputs=extra_outputs, download=download))
