"""The disk cache. Entries are named by content, written by rename and checked when read, so it can never hurt:
whatever goes wrong with it is a miss."""

import logging
import os
import tempfile
from functools import cache
from pathlib import Path

import platformdirs
import xxhash

from fusewright.devices.memory import aligned_bytes, as_bytes
from fusewright.dtypes import Array

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 16


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@cache
def compiler_digest() -> str:
    """Of this package's own source, so that no release or edit ever reads what another one compiled."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


class Cache:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("FUSEWRIGHT_CACHE") or platformdirs.user_cache_dir("fusewright"))

    def get(self, kind: str, key: str) -> Array | None:
        try:
            with (self.folder / kind / key).open("rb", buffering=0) as file:
                data = aligned_bytes(max(0, os.fstat(file.fileno()).st_size - CHECKSUM_BYTES))
                checksum, filled = file.read(CHECKSUM_BYTES), 0
                while filled < data.size and (count := file.readinto(data[filled:].data)):
                    filled += count
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def put(self, kind: str, key: str, data: bytes | Array) -> None:
        content = data if isinstance(data, bytes) else as_bytes(data)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / kind).mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder / kind, prefix=".", delete=False) as file:
                try:
                    file.write(_checksum(key, content))
                    file.write(memoryview(content))
                    file.flush()
                    os.replace(file.name, self.folder / kind / key)
                finally:
                    Path(file.name).unlink(missing_ok=True)
        except OSError as error:
            log.info("not cached: %s", error)


def _checksum(key: str, data: bytes | Array) -> bytes:
    state = xxhash.xxh3_128(key.encode())
    state.update(memoryview(data))
    return state.digest()
