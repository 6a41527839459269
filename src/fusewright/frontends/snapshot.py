"""The bytes of a model's file, as they were when it was loaded."""

import os
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from fusewright import system
from fusewright.devices.memory import aligned_bytes, require_room
from fusewright.dtypes import U8, Array
from fusewright.errors import ModelError

KEPT_BYTES = 16 << 20  # A smaller file stays in memory, and so its model outlives whatever happens to it.
HASHED_BYTES = 1 << 18  # This much is read at a time, and is still in a core's cache when it is hashed.


class Snapshot:
    """A private copy, never a mapping, which would show later writes and fault once the file is cut short.

    Only compiling needs a model's original weights. So after `release` the copy of a large file lasts only as long as
    some array refers to it, and is then read again, and checked against its hash, when it is next asked for.
    """

    def __init__(self, content: Array, reread: Callable[[], Array] | None = None, path: Path | None = None) -> None:
        self.size, self._reread, self.path = content.size, reread, path
        self._held: Array | None = content
        self._lent: Callable[[], Array | None] = weakref.ref(content)

    @staticmethod
    def of_file(path: Path, lazily: bool = False) -> "Snapshot":
        """`lazily` only hashes a large file, which takes no memory and half the time, in case that is all it takes."""
        file = _OpenFile(path)
        before, rereads = file.stamp(), file.size >= KEPT_BYTES and system.CAN_REPLACE_OPEN_FILES
        if lazily and rereads:
            snapshot = Snapshot(np.empty(0, U8), file.read, path)
            snapshot.size, snapshot.digest, snapshot._lent = file.size, file.digest(), lambda: None
        else:
            snapshot = Snapshot(file.read(), file.read, path)
        if file.stamp() != before:  # The copy may be half of one model and half of another, unless it was only touched.
            snapshot._read_again()
        if not rereads:
            snapshot._reread = None
        return snapshot

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.content().data)

    def content(self) -> Array:
        if (content := self._lent()) is None:
            self._lent = weakref.ref(content := self._read_again())
        return content

    def part(self, view: Array) -> Callable[[], Array]:
        """Return a way to get some bytes again. If they are a part of the content, it does not keep that in memory."""
        start, size = view.ctypes.data - self.content().ctypes.data, view.size
        return (lambda: self.content()[start : start + size]) if 0 <= start <= self.size - size else lambda: view

    def release(self) -> None:
        if self._reread and self.digest:  # Asking for the hash here makes sure that it is of the first copy.
            self._held = None

    def _read_again(self) -> Array:
        assert self._reread
        if xxhash.xxh3_128_hexdigest((content := self._reread()).data) != self.digest:
            raise ModelError(f"{self.path} was overwritten after it was opened; load the model again")
        return content


class _OpenFile:
    """It stays open, and so keeps its content when it is deleted or another file is renamed over it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    def stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self) -> Array:
        require_room(self.size, f"reading {self._path}")
        memory, filled = aligned_bytes(self.size).data, 0
        while count := self._read_at(memory[filled:], filled):
            filled += count
        # Views keep an array alive if its own memory comes from something that is not an array.
        return np.frombuffer(memory[:filled].toreadonly(), U8)

    def digest(self) -> str:
        state, memory, done = xxhash.xxh3_128(), aligned_bytes(HASHED_BYTES).data, 0
        while count := self._read_at(memory[: self.size - done], done):
            state.update(memory[:count])
            done += count
        return state.hexdigest()

    def _read_at(self, memory: memoryview, offset: int) -> int:
        try:
            return system.read_at(self._file, memory, offset)
        except OSError as error:
            raise ModelError(f"cannot read {self._path}: {error.strerror}") from None
