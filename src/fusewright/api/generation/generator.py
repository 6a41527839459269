"""Generating tokens and chatting."""

import math
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.api.arguments import is_whole
from fusewright.api.generation.context import ContextWindow
from fusewright.api.generation.folder import Folder
from fusewright.api.generation.sources import Decoder, Sampler
from fusewright.api.load import open_model
from fusewright.api.sessions import open_session
from fusewright.devices import open_device
from fusewright.dtypes import F32, I64
from fusewright.errors import InputError
from fusewright.runtime.dispatcher import Dispatcher
from fusewright.runtime.options import Options

if TYPE_CHECKING:
    from fusewright.api.generation.text import Text

USUAL_CAPACITY = 8192


class Generator:
    """A decoder that optimum or onnxruntime-genai has exported, from its folder or from `hf://OWNER/REPO`.

    `capacity` is the most tokens that a prompt and its answer may have. The other options are those of `load`. All
    compiling is done before this returns.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        operators: Mapping[str, Callable[..., Any]] = {},
        **options: Any,
    ) -> None:
        given, self._folder = Options(**options), Folder(folder)
        self._session = session = open_session(open_device(given.device, given.threads), given)
        path, context = self._folder.model, self._folder.context or math.inf
        if capacity is not None and not (is_whole(capacity) and 0 < capacity <= context):
            raise InputError(f"capacity must be a whole number from 1 to the model's {context}, not {capacity!r}")
        self.device: str = session.device.name
        self.capacity = int(capacity or min(context, USUAL_CAPACITY))
        self.stop_tokens = self._folder.stop_tokens
        decoder = Decoder(open_model(path, operators=operators).source, path, self._folder.shares_buffers)
        width = self._folder.config.get("head_size")  # onnxruntime-genai leaves it open in the model.
        known = {"kv_cache_dim": (width, width)} if is_whole(width) else {}
        self._context, self._lock = ContextWindow(decoder, session, known, self.capacity), threading.Lock()
        self._vocabulary = self._context.vocabulary
        sampler = Dispatcher(Sampler(), session).binding_for([(self._vocabulary,), (4,)])
        assert sampler
        self._sample = sampler.program

    @property
    def compilations(self) -> int:
        """How often it has had to compile, rather than find its kernels in the cache."""
        return self._session.workshop.compilations

    def tokens(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Yield the tokens that follow these, each as soon as it is known. At a temperature of 0 it is the likeliest.

        They end before one of `stop`, which are otherwise the `stop_tokens`, after `max_tokens`, or at the capacity.
        As far as `ids` start as the tokens of the last call did, they are not computed again.
        """
        prompt, ends = (
            self._token_list("ids", ids),
            self.stop_tokens if stop is None else self._token_list("stop", stop),
        )
        if not 0 < len(prompt) <= self.capacity:
            raise InputError(
                f"the prompt has {len(prompt)} tokens; it must have from 1 to the capacity, {self.capacity}"
            )
        for name, count in ("max_tokens", max_tokens), ("top_k", top_k), ("seed", seed):
            if count is not None and not (is_whole(count) and count >= 0):
                raise InputError(f"{name} must be a whole number from 0 up, not {count!r}")
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a finite number from 0 up, not {temperature!r}")
        if not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        room, random = self.capacity + 1 - len(prompt), np.random.default_rng(seed)
        settings = np.clip(temperature, 1e-20, 1e20), min(top_k or math.inf, self._vocabulary), top_p

        def following() -> Iterator[int]:
            for _ in range(room if max_tokens is None else min(room, max_tokens)):
                with self._lock:
                    if temperature:
                        token = self._drawn(self._context.after(prompt)["logits"], [*settings, random.random()])
                    else:
                        token = self._context.likeliest(prompt)
                if token in ends:
                    return
                prompt.append(token)
                yield token

        return following()

    def chat(
        self, messages: Sequence[Mapping[str, Any]], max_tokens: int | None = None, **settings: Any
    ) -> Iterator[str]:
        """Return the answer to a conversation, in pieces of text. The settings are those of `tokens`."""
        settings.setdefault("stop", [*self.stop_tokens, *self._text.stop_tokens])
        return self._text.pieces(self.tokens(self._text.prompt(messages), max_tokens, **settings))

    @cached_property
    def _text(self) -> "Text":
        from fusewright.api.generation.text import Text  # It needs an extra.

        return Text(self._folder)

    def _token_list(self, name: str, given: Iterable[int]) -> list[int]:
        tokens = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [None]
        if not all(map(is_whole, tokens)):
            raise InputError(f"{name} must be a list of whole numbers, not {given!r:.60}")
        for token in (token for token in tokens if name == "ids" and not 0 <= token < self._vocabulary):  # type: ignore[operator]
            raise InputError(f"token {token} is not among the model's {self._vocabulary}")
        return list(map(int, tokens))  # type: ignore[arg-type]

    def _drawn(self, logits: Any, settings: Sequence[float]) -> int:
        device, token = self._session.device, np.empty(1, I64)
        self._sample(
            [logits if isinstance(logits, np.ndarray) else device.adopt(logits, None), np.array(settings, F32)],
            [token],
            None,
            None,
        )
        return int(token[0])
