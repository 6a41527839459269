"""Opening a model file."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fusewright.api import container
from fusewright.api.hub import HubFile
from fusewright.api.model import Model
from fusewright.api.remembered import remembered
from fusewright.api.saving import Opened, open_saved
from fusewright.collecting import collecting_seldom
from fusewright.devices import open_device
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.forking import no_fork
from fusewright.frontends.snapshot import Snapshot
from fusewright.runtime.options import Options
from fusewright.runtime.source import Source

if TYPE_CHECKING:
    import onnx

Location: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_HEAD_BYTES = 64
_EXPORT = "export the model to ONNX, or use torch.compile with backend='fusewright'"
_MISTAKES = {  # Each key is how a file starts.
    rb"version https://git-lfs": "a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    rb'[\s<{]*"?ir_version': "ONNX as text; read it with onnx.load, and pass the result",
    rb'\s*{\s*"': "a JSON file, not the model; pass the ONNX or TFLite file that goes with it",
    rb"(\xef\xbb\xbf)?\s*<": "a web page, not the model; download the raw file",
    rb'.{4}\0{4}{"': f"a safetensors file, which holds only weights; {_EXPORT}",
    rb"PK\x03\x04": f"a zip archive, as PyTorch and Keras save; {_EXPORT}",
    rb"GGUF": "a GGUF file, which holds no graph; use an ONNX export of the model",
    rb".\0{3}ORTM": "in onnxruntime's own format; load the ONNX file that it was made from",
    rb"\x89HDF": "an HDF5 file, as Keras saves; export the model to ONNX or TFLite",
}


@no_fork()
@collecting_seldom()
def load(
    model: Location,
    *,
    extra_outputs: Sequence[str] = (),
    signature: str | None = None,
    operators: Mapping[str, Callable[..., Any]] = {},
    trusted: bool = False,
    **options: Any,
) -> Model:
    """Compile an ONNX, TFLite or .fw file, `hf://OWNER/REPO/PATH`, an `onnx.ModelProto`, or ONNX or TFLite bytes.

    The options are `device`, `precision`, `fuse`, `tune`, `threads` and `sizes`. `extra_outputs` names intermediate
    values to return as well, and `signature` one of a TFLite file. `operators` defines operators that are not
    implemented, as functions of sketch values. Only if a .fw file is `trusted` is the native code in it run.
    """
    given = Options(**options)  # A mistake in the options should not wait for a download.
    device = open_device(given.device, given.threads)
    opened = open_model(model, extra_outputs, trusted, signature, options.get("sizes"), operators, lazily=True)
    return Model(opened.source, opened.options_with(options), device, opened.cache)


def read(model: Location, extra_outputs: Sequence[str] = ()) -> Source:
    return open_model(model, extra_outputs).source


def open_model(
    model: Location,
    extra_outputs: Sequence[str] = (),
    trusted: bool = False,
    signature: str | None = None,
    sizes: Any = None,
    operators: Mapping[str, Callable[..., Any]] = {},
    lazily: bool = False,
) -> Opened:
    """The format is told from the content. `lazily` leaves a file that the cache knows unparsed until it is traced."""
    if isinstance(extra_outputs, str) or not isinstance(extra_outputs, Collection):
        raise InputError(f"extra_outputs must be a list of names, not {extra_outputs!r}")
    remote = HubFile.at(model)
    content = remote.download() if remote else Path(model) if isinstance(model, str | os.PathLike) else model
    where = str(content) if isinstance(content, Path) else "the model"
    kind = _format_of(_head(content), where)
    if signature is not None and kind != "tflite":
        raise UnsupportedError(f"signature needs a TFLite file, and {where} is not one")
    if kind == "fw":
        return _open_saved(content, trusted, "extra_outputs" if extra_outputs else "operators" if operators else "")
    named, extra = dict(sizes) if isinstance(sizes, Mapping) else {}, list(extra_outputs)
    resized = None if sizes is None else list(named)
    file = Snapshot.of_file(content, lazily) if isinstance(content, Path) else content

    def parse() -> Source:
        """Each front end is imported only when it is needed."""
        from fusewright.frontends import onnx

        if operators:
            from fusewright.frontends.sketch import numpy_api  # noqa: F401 (fills the tables of NumPy's functions)
        custom = onnx.CustomOperators(operators, {name: n for name, n in named.items() if isinstance(n, int)})
        if kind == "onnx":
            download = remote.download_beside if remote else None
            return onnx.read(file, extra_outputs=extra, download=download, custom=custom)
        from fusewright.frontends import tflite

        assert isinstance(file, Snapshot | bytes)
        return tflite.read(file, tflite.Choices(signature, extra, resized), custom)

    if lazily and isinstance(file, Snapshot) and operators == {}:
        return remembered(file, (extra, signature, resized), parse)
    return Opened(source := parse(), files=source.paths)


def _open_saved(content: object, trusted: bool, refused: str) -> Opened:
    if refused:
        raise UnsupportedError(f"{refused} needs an ONNX or TFLite file; a .fw file keeps those that it was saved with")
    if not isinstance(content, Path):
        raise UnsupportedError("these are the bytes of a .fw file; pass its path")
    return open_saved(content, trusted)


def _head(model: object) -> bytes:
    """Return the first bytes of a model. A ModelProto needs none to be told apart."""
    if isinstance(model, Path):
        try:
            if not stat.S_ISREG(model.stat().st_mode):  # A pipe could not be read from its start again.
                raise ValueError("it is not a regular file")
            with model.open("rb") as file:
                return file.read(_HEAD_BYTES)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {model}: {getattr(error, 'strerror', error)}") from None
    if isinstance(model, bytes):
        return model[:_HEAD_BYTES]
    if type(model).__name__ == "ModelProto":
        return b""
    advice = f"; {_EXPORT}" if hasattr(model, "state_dict") else ""
    raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}{advice}")


def _format_of(head: bytes, where: str) -> Literal["fw", "tflite", "onnx"]:
    """ONNX has no signature, so it is whatever is not recognised as something else."""
    if head.startswith(container.MAGIC):
        return "fw"
    if head[4:8] == b"TFL3":
        return "tflite"
    for start, mistake in _MISTAKES.items():
        if re.match(start, head, re.DOTALL):
            raise ModelError(f"{where} is {mistake}")
    return "onnx"
