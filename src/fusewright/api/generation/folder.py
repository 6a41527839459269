"""The files that optimum and onnxruntime-genai write for a decoder."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fusewright.api.hub import HubFile
from fusewright.errors import ModelError

_MODELS = [f"{folder}{name}.onnx" for folder in ("", "onnx/") for name in ("model", "decoder_model_merged")]
_CONTEXTS = "context_length", "max_position_embeddings", "n_positions"


class Folder:
    """A folder is local, or on the Hugging Face Hub, from which only the files that are asked for are downloaded."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ModelError(f"a decoder is a folder or hf://OWNER/REPO, not a {type(location).__name__}")
        self._location = os.fspath(location).rstrip("/")
        if not HubFile.at(self._at("config.json")) and not os.path.isdir(location):
            raise ModelError(f"{self} is not a folder; pass the one that holds the ONNX file and config.json")

    def __str__(self) -> str:
        return self._location

    def _at(self, name: str) -> str:
        return f"{self}/{name}"

    def find(self, name: str) -> Path | None:
        if remote := HubFile.at(self._at(name)):
            return remote.download_if_there()
        return Path(self._at(name)) if os.path.isfile(self._at(name)) else None

    def text(self, name: str) -> str | None:
        try:
            return path.read_text("utf-8") if (path := self.find(name)) else None
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self._at(name)}: {error}") from None

    def settings(self, name: str) -> dict[str, Any]:
        """A file that is not there has none."""
        try:
            found = json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise ModelError(f"{self._at(name)} is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise ModelError(f"{self._at(name)} holds a {type(found).__name__}; expected an object")
        return {key: value for key, value in found.items() if value is not None}

    @cached_property
    def config(self) -> dict[str, Any]:
        """This joins the settings of either tool's files on one level."""
        genai = self.settings("genai_config.json").get("model", {})
        if not isinstance(genai, dict) or not isinstance(decoder := genai.get("decoder", {}), dict):
            raise ModelError(f"{self._at('genai_config.json')} does not describe a decoder")
        if not (config := genai | decoder or self.settings("config.json")):
            raise ModelError(f"{self} has neither config.json nor genai_config.json")
        return config | self.settings("generation_config.json")

    @property
    def model(self) -> str:
        names = [str(self.config["filename"])] if "filename" in self.config else _MODELS
        if any(Path(name).anchor or ".." in Path(name).parts for name in names):
            raise ModelError(f"the model {names[0]!r} lies outside {self}")
        for name in filter(self.find, names):
            return self._at(name)
        raise ModelError(f"{self} has no {' or '.join(names)}; export the model with optimum or onnxruntime-genai")

    @property
    def context(self) -> int | None:
        """The most tokens that the model has positions for."""
        return next((n for n in map(self.config.get, _CONTEXTS) if isinstance(n, int) and n > 0), None)

    @property
    def shares_buffers(self) -> bool:
        """Whether onnxruntime-genai would give the model caches with room to spare."""
        search = self.settings("genai_config.json").get("search")
        return isinstance(search, dict) and search.get("past_present_share_buffer") is True

    @property
    def stop_tokens(self) -> list[int]:
        ends = self.config.get("eos_token_id", [])
        return [token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)]
