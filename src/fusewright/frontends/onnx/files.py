"""The files that a model consists of."""

import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fusewright.errors import ModelError
from fusewright.frontends.snapshot import Snapshot


class Files(NamedTuple):
    model: Snapshot
    external: Callable[[str], Snapshot]  # This opens the location that a tensor states.


def external_file(folder: Path, download: Callable[[str], object] | None, location: str) -> Snapshot:
    """Only the text of the location is judged: in Hugging Face's cache, every file is a link out of its folder."""
    stated = PureWindowsPath(location)
    if not stated.parts or stated.anchor or ".." in stated.parts:
        raise ModelError(f"the location {location!r} of external data leaves the model's folder")
    if download:
        download(stated.as_posix())
    if not os.path.isfile(path := folder.joinpath(*stated.parts)):
        raise ModelError(f"external data {location!r} is missing from {folder}")
    (snapshot := Snapshot.of_file(path)).release()
    return snapshot
