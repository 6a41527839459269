"""The files that a model consists of."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self

import numpy as np

from fusewright.dtypes import U8, Array
from fusewright.errors import ModelError

# Copying costs 1 ms a megabyte, and mapping next to nothing. But a copy outlives a new model saved over its file.
MAPPED_BYTES = 16 << 20


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class Folder:
    """Reads a model's file and the external data beside it, and watches over those that it mapped."""

    def __init__(self, path: Path, download: Callable[[str], object] | None = None) -> None:
        self._path, self._download = path, download
        self._mapped: dict[Path, _Stamp] = {}
        self._mappings: list[mmap.mmap] = []

    def read(self, path: Path) -> Array:
        try:
            with path.open("rb") as file:
                if (status := os.fstat(file.fileno())).st_size < MAPPED_BYTES:
                    return np.frombuffer(file.read(), U8)
                self._mapped[path] = _Stamp.of(status)
                self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                return np.frombuffer(self._mappings[-1], U8)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None

    def fetch(self, location: str) -> Array:
        """External data. Only the text of its location is judged: in Hugging Face's cache, every file is a link that
        leads out of its folder."""
        stated = PureWindowsPath(location)
        if not stated.parts or stated.anchor or ".." in stated.parts:
            raise ModelError(f"the location {location!r} of external data leaves the model's folder")
        if self._download:
            self._download(stated.as_posix())
        if not os.path.isfile(path := self._path.joinpath(*stated.parts)):
            raise ModelError(f"external data {location!r} is missing from {self._path}")
        return self.read(path)

    def release(self) -> None:
        """Take the pages that were read out of this process's memory. Only compiling will need them again."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def check_unchanged(self) -> None:
        """A mapping shows what is written to its file later. One that was deleted or replaced keeps its content."""
        for path, stamp in self._mapped.items():
            if os.path.exists(path) and (now := _Stamp.of(path.stat())) != stamp and now.inode == stamp.inode:
                raise ModelError(f"{path} was overwritten after the model was loaded; load the model again")
