"""Cache entries that travel with a model, so that another process or machine need not compile it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fusewright.api.sessions import build
from fusewright.devices.base import Device
from fusewright.devices.cache import Cache
from fusewright.dtypes import U8, Array
from fusewright.runtime.loader import Loader, Uploaded, entry_of
from fusewright.runtime.session import Session

if TYPE_CHECKING:
    from fusewright.schedules.common.arguments import Weight


class Bundle(Cache):
    """Entries named KIND/KEY, in front of the disk cache. They are never written to it."""

    def __init__(self, entries: Mapping[str, Array], source: Mapping[str, Array]) -> None:
        super().__init__()
        self._entries, self._source = entries, source

    def get(self, kind: str, key: str) -> Array | None:
        if (recipe := self._entries.get(f"recipes/{key}")) is not None:
            from fusewright.compiler.recipes import follow  # This imports much of the compiler.

            return follow(recipe, self._source)
        entry = self._entries.get(f"{kind}/{key}")
        return super().get(kind, key) if entry is None else entry


class _Witness(Cache):
    """This cache keeps what passes in and out of another."""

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


class _RecipeCollector(Loader):
    """Uploads nothing. It finds no weight without its recipe, so each variant is traced again."""

    def __init__(self, device: Device, witness: _Witness, source: Mapping[str, Array]) -> None:
        super().__init__(device, witness)
        self._witness, self._source = witness, source

    def _load_weight(self, key: str, recipes: Mapping[str, Weight]) -> Uploaded | None:
        from fusewright.compiler.recipes import recipe_for

        if key not in recipes:
            return None
        if recipe := recipe_for(recipes[key], self._source):
            self._witness.keep("recipes", entry_of(key), recipe)
        else:
            self._packed(key, recipes)
        return self.weights.setdefault(key, Uploaded(None))


def gather(session: Session, source: Mapping[str, Array]) -> dict[str, Array]:
    """Return all that a session's variants are made of, besides its serialised source. They are loaded once more to see
    what that takes, which also makes again whatever the disk cache has lost."""
    witness = _Witness(session.cache)
    twin = Session(session.options, _RecipeCollector(session.device, witness, source), build)
    for variants in list(session.variants):
        copy = twin.variants_of(variants.source)
        copy.key = variants.key
        for request in variants.requests:
            copy.add(request)
        witness.keep("requests", copy.portable_key, copy.describe())
        witness.keep("plans", copy.portable_key, json.dumps(variants.read).encode())
    return witness.kept
