"""What a saved model consists of.

Its `source/` parts are the model as it was given, and every later release reads them. The others are cache entries,
which only the release and the kind of device that made them will ever ask for.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.api import container
from fusewright.api.bundle import Bundle, gather
from fusewright.api.migration import pooled_winners
from fusewright.dtypes import Array
from fusewright.errors import ModelError
from fusewright.runtime.options import Options
from fusewright.runtime.session import Session
from fusewright.runtime.source import Source

_SOURCE = "source/"
_HARMLESS = _SOURCE, "tuning/"  # A tuning entry only names one of the schedules that the compiler itself offers.
_KEPT_OPTIONS = "precision", "fuse", "sizes"  # The other options describe a machine, not a model.


class Opened(NamedTuple):
    """A model, with the options and the cache entries that its file brought along."""

    source: Source
    options: Mapping[str, Any] = {}
    cache: Bundle | None = None
    files: tuple[Path, ...] = ()  # The model was read from these.
    content: Array | None = None  # Keeping the file's bytes saves the first compilation from reading them again.

    def options_with(self, given: Mapping[str, Any]) -> Options:
        return Options(**{**self.options, **given})


def save(path: Path, source: Source, session: Session) -> None:
    facts = {name: getattr(session.options, name) for name in _KEPT_OPTIONS}
    serialised = source.serialised()
    container.write(
        path, facts, {_SOURCE + name: part for name, part in serialised.items()} | gather(session, serialised)
    )


def open_saved(path: Path, trusted: bool) -> Opened:
    facts, parts = container.read(path, lambda name: trusted or name.startswith(_HARMLESS))
    serialised = {name.removeprefix(_SOURCE): part for name, part in parts.items() if name.startswith(_SOURCE)}
    options = {name: facts[name] for name in _KEPT_OPTIONS if name in facts}
    return Opened(restore(serialised), options, Bundle(parts | pooled_winners(parts), serialised), (path,))


def restore(parts: Mapping[str, Array]) -> Source:
    if "script" in parts:
        from fusewright.frontends.sketch import recording

        return recording.restore(parts, restore)
    from fusewright.frontends import onnx

    custom = onnx.CustomOperators.restore(parts, restore)
    if "tflite" in parts:
        from fusewright.frontends.tflite import source

        return source.restore(parts, custom)
    if "model" in parts:
        return onnx.restore(parts, custom)
    raise ModelError("the saved file holds no model")
