"""Cache entries that travel with a model, so that another process or machine need not compile it."""

from collections.abc import Mapping

import numpy as np

from fusewright.devices.cache import Cache
from fusewright.dtypes import U8, Array
from fusewright.runtime.function import Function, Session
from fusewright.runtime.signature import encode_calls


class Bundle(Cache):
    """Entries named KIND/KEY, in front of the disk cache. They are never written to it."""

    def __init__(self, entries: Mapping[str, Array]) -> None:
        super().__init__()
        self._entries = entries

    def get(self, kind: str, key: str) -> Array | None:
        entry = self._entries.get(f"{kind}/{key}")
        return super().get(kind, key) if entry is None else entry


class _Witness(Cache):
    """Keeps what passes in and out of another cache."""

    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self._cache = cache
        self.kept: dict[str, Array] = {}

    def get(self, kind: str, key: str) -> Array | None:
        if (entry := self._cache.get(kind, key)) is not None:
            self.keep(kind, key, entry)
        return entry

    def put(self, kind: str, key: str, data: bytes | Array) -> None:
        self.keep(kind, key, data)
        self._cache.put(kind, key, data)

    def keep(self, kind: str, key: str, data: bytes | Array) -> None:
        self.kept[f"{kind}/{key}"] = np.frombuffer(data, U8) if isinstance(data, bytes) else data


def gather(session: Session) -> dict[str, Array]:
    """All that a session's variants are made of. They are loaded once more to see what that takes, which also makes
    again whatever the disk cache has lost."""
    witness = _Witness(session.cache)
    twin = Session(session.device, session.options, witness)
    with session.lock:
        for function in list(session.functions):
            copy = Function(function.source, twin)
            copy.foresee(function.calls)
            witness.keep("calls", copy.key, encode_calls(copy.calls))
    return witness.kept
