"""The layout of a .fw file: named runs of bytes, each with a checksum, behind a JSON index.

    magic | format version | length of the index | checksum of the index | index | parts, end to end

Not a zip file, whose checksums alone take longer than the rest of a model's start.
"""

import json
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fusewright.api.writing import replacing
from fusewright.devices.memory import aligned_bytes, as_bytes
from fusewright.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError

MAGIC = b"\x89FUSEWR\n"
VERSION = 2  # Version 2 may hold ranges of sizes, custom operators and more kinds of call in a sketch.
_HEAD = struct.Struct("<8sIQ16s")


def write(path: Path, facts: Mapping[str, Any], parts: Mapping[str, Array]) -> None:
    contents = [as_bytes(part).data for part in parts.values()]
    listed = [[name, len(content), xxhash.xxh3_128_hexdigest(content)] for name, content in zip(parts, contents)]
    index = json.dumps({"facts": facts, "parts": listed}).encode()
    head = _HEAD.pack(MAGIC, VERSION, len(index), xxhash.xxh3_128_digest(index))
    with replacing(path) as file:
        file.writelines([head, index, *contents])


def read(path: Path, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a file's facts, and those of its parts whose names are wanted."""
    try:
        with path.open("rb") as file:
            return _read(file, wanted)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (LookupError, RecursionError, TypeError, ValueError, struct.error) as error:
        raise ModelError(f"{path} is damaged ({error}); copy or save it again") from None


def _read(file: BinaryIO, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], dict[str, Array]]:
    _, version, length, checksum = _HEAD.unpack(file.read(_HEAD.size))
    if not 1 <= version <= VERSION:
        raise UnsupportedError(f"{file.name} has format version {version}; this Fusewright reads up to {VERSION}")
    total = os.fstat(file.fileno()).st_size
    text = file.read(min(length, total))
    if len(text) != length or xxhash.xxh3_128_digest(text) != checksum:
        raise ValueError("its index is truncated or does not match its checksum")
    index = json.loads(text)
    sizes = [size for _, size, _ in index["parts"]]
    if min(sizes, default=0) < 0 or file.tell() + sum(sizes) != total:
        raise ValueError(f"it is truncated or extended: {total} bytes instead of {file.tell() + sum(sizes)}")
    parts = {}
    for name, size, digest in index["parts"]:
        if not wanted(str(name)):
            file.seek(size, os.SEEK_CUR)
            continue
        part = parts[str(name)] = aligned_bytes(size)
        file.readinto(part.data)  # type: ignore[attr-defined]
        if xxhash.xxh3_128_hexdigest(part.data) != digest:
            raise ValueError(f"its part {name!r} does not match its checksum")
    return dict(index["facts"]), parts
