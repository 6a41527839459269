"""The disk cache. Entries are named by content, written by rename and checked when read, so it can never hurt:
whatever goes wrong with it is a miss."""

import logging
import os
import re
import tempfile
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import platformdirs
import xxhash

from fusewright import system
from fusewright.devices.memory import aligned_bytes, as_bytes
from fusewright.dtypes import Array
from fusewright.errors import InputError

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 16
DEFAULT_LIMIT = 10 * 2**30
KINDS = "kernels", "plans", "tuning", "weights"
POOLED_WINNERS = "0" * 32  # This entry lists winners of tuning whose kernels are not known.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.\w+")


def key_of(*parts: object) -> str:
    return digest_of(repr(parts))


def digest_of(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


@cache
def compiler_digest() -> str:
    """Hash this package's own source, so that no release or edit ever reads what another one compiled."""
    state = xxhash.xxh3_128()
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):  # Paths would take twice as long.
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                state.update(file.read())
    return state.hexdigest()


class Entry(NamedTuple):
    kind: str
    path: Path
    size: int
    used: float


# For each folder: how much this process may still write before it measures the cache again.
_allowances: dict[Path, int] = {}


class Cache:
    def __init__(self, off: bool = False) -> None:
        self.folder = Path(os.environ.get("FUSEWRIGHT_CACHE") or platformdirs.user_cache_dir("fusewright"))
        limit = os.environ.get("FUSEWRIGHT_CACHE_BYTES") or str(DEFAULT_LIMIT)
        if not limit.isdecimal():
            raise InputError(f"FUSEWRIGHT_CACHE_BYTES is {limit!r}; it must be a whole number of bytes")
        self.limit = 0 if off else int(limit)

    def get(self, kind: str, key: str) -> Array | None:
        if not self.limit:
            return None
        try:
            with (self.folder / kind / key).open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if not system.is_private(status):
                    return None  # Entries are native code, and another user could have written this one.
                data = aligned_bytes(max(0, status.st_size - CHECKSUM_BYTES))
                checksum, filled = file.read(CHECKSUM_BYTES), 0
                while filled < data.size and (count := file.readinto(data[filled:].data)):
                    filled += count
                with suppress(OSError):  # A read-only cache still serves.
                    os.utime(file.name)
        except OSError:
            return None
        return data if checksum == _checksum(key, data.data) else None

    def text(self, kind: str, key: str) -> str | None:
        return None if (entry := self.get(kind, key)) is None else entry.tobytes().decode()

    def put(self, kind: str, key: str, data: bytes | Array) -> None:
        content = memoryview(data) if isinstance(data, bytes) else as_bytes(data).data
        try:
            if not self._make_room(CHECKSUM_BYTES + len(content)):
                return
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / kind).mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder / kind, prefix=f".{key}.", delete=False) as file:
                try:
                    file.write(_checksum(key, content))
                    file.write(content)
                    file.close()  # Windows cannot rename an open file.
                    os.replace(file.name, self.folder / kind / key)
                finally:
                    file.close()
                    Path(file.name).unlink(missing_ok=True)
        except OSError as error:
            log.info("not cached: %s", error)

    def entries(self) -> list[Entry]:
        """List entries and what killed writers have left, but nothing else that the folder's owner keeps there."""
        found = []
        for kind in KINDS:
            for path in (self.folder / kind).glob("*"):
                if _ENTRY_NAME.fullmatch(path.name):
                    with suppress(FileNotFoundError):  # Another process may just have removed it.
                        status = path.stat()
                        found.append(Entry(kind, path, status.st_size, status.st_mtime))
        return found

    def clear(self) -> None:
        for entry in self.entries():
            entry.path.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        """Drop what was used longest ago, and tuning last: it is small, and slow to make again."""
        if size > self.limit // 2:
            return False
        if _allowances.get(self.folder, 0) < size:
            allowance = max(size, self.limit // 16)  # Measuring is slow, so room is made for many entries at once.
            entries = sorted(self.entries(), key=lambda entry: (entry.kind == "tuning", entry.used), reverse=True)
            for entry, total in zip(entries, accumulate(entry.size for entry in entries)):
                if total + allowance > self.limit:
                    entry.path.unlink(missing_ok=True)
            _allowances[self.folder] = allowance
        _allowances[self.folder] -= size
        return True


def _checksum(key: str, data: memoryview) -> bytes:
    state = xxhash.xxh3_128(key.encode())
    state.update(data)
    return state.digest()
