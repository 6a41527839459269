"""Opening a model file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.api.model import Model
from fusewright.errors import ModelError, UnsupportedError
from fusewright.runtime.options import Options
from fusewright.runtime.source import Source

if TYPE_CHECKING:
    import onnx


def load(
    model: str | os.PathLike[str] | onnx.ModelProto,
    *,
    extra_outputs: Sequence[str] = (),
    trusted: bool = False,
    **options: Any,
) -> Model:
    """Compile an ONNX or TFLite file, `hf://OWNER/REPO/PATH` or an `onnx.ModelProto`.

    The options are `device`, `precision`, `fuse`, `tune` and `threads`. `extra_outputs` names intermediate values of an
    ONNX model to return as well.
    """
    settings = Options(**options)
    return Model(read(model, extra_outputs), settings)


def read(model: str | os.PathLike[str] | onnx.ModelProto, extra_outputs: Sequence[str] = ()) -> Source:
    """The format is told from the content."""
    from fusewright.frontends import onnx

    if not isinstance(model, str | os.PathLike):
        if not hasattr(model, "SerializeToString"):
            raise ModelError(f"a model is a path or an onnx.ModelProto, not a {type(model).__name__}")
        return onnx.read(model, extra_outputs=extra_outputs)
    path = locate(model)
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if head[4:] == b"TFL3":
        from fusewright.frontends import tflite

        return tflite.read(path)
    return onnx.read(path, extra_outputs=extra_outputs)


def locate(model: str | os.PathLike[str]) -> Path:
    if not (isinstance(model, str) and model.startswith("hf://")):
        return Path(model)
    parts = model.removeprefix("hf://").split("/", 2)
    if len(parts) < 3:
        raise ModelError(f"{model!r} names no file; write hf://OWNER/REPO/PATH")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("hf:// needs huggingface_hub; install it with: pip install 'fusewright[hub]'") from None
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot download {model}: {error}") from None
