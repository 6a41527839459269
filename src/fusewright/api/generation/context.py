"""The tokens that a decoder's caches hold, and the steps that bring them to another sequence."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fusewright.api.generation.sources import Decoder
from fusewright.api.stepper import Stepper
from fusewright.api.stream import Stream
from fusewright.devices.base import Argument
from fusewright.dtypes import F32, I64, U8, Array, DType
from fusewright.errors import Error
from fusewright.index import specialise
from fusewright.operators.attention import FEW_QUERIES
from fusewright.runtime.dispatcher import Dispatcher
from fusewright.runtime.runners import runner_for
from fusewright.runtime.session import Session
from fusewright.runtime.sizes import Ranges

# A prompt goes in pieces, which bounds the workspace. None attends to the later ones, which its mask would hide.
SHORTEST_PIECE, LONGEST_PIECE = FEW_QUERIES + 1, 256
# Padded caches grow by so many places at once. The steps between have the same sizes, and so nothing to work out.
GROWTH, GPU_GROWTH = 32, 512


class ContextWindow:
    def __init__(self, decoder: Decoder, session: Session, sizes: Ranges, capacity: int) -> None:
        stepper = Stepper(decoder, decoder.pairs, runner_for(Dispatcher(decoder, session)), sizes)
        self._decoder, self._stream, self._capacity = decoder, Stream(stepper, capacity), capacity
        self._session, self._growth = session, GPU_GROWTH if session.device.is_gpu else GROWTH
        self._runs_ahead = decoder.padded and session.device.name != "cpu"
        self._ahead: Callable[[], Array] | None = None  # It gives the token that follows those held.
        self._held: list[int] = []  # The stream may be longer: with padding, or after an interruption.
        one, span = self._inputs([0]), {"span": (1, capacity)}
        (_, logits, *_), *_ = self._stream._prepare(one, {"new": (1, 1), **span})
        self._stream._prepare(one, {"new": (SHORTEST_PIECE, LONGEST_PIECE), **span})
        self._can_cut = all(state.grows for state in stepper.start(one)[0])  # A recurrent layer cannot go back.
        self.vocabulary = specialise(logits[0])

    def likeliest(self, tokens: list[int]) -> int:
        """The token after these. A GPU starts the step for that token before the host knows it, and so never idles."""
        try:
            if self._ahead and self._held == tokens:
                awaited, self._ahead = self._ahead, None
                ahead = self._run_ahead()
                token = int(awaited().item())
            else:
                token = int(self.after(tokens)["token"].item())
                ahead = self._run_ahead(token) if self._runs_ahead else None
        except Error:
            self._forget()
            raise
        if ahead:
            self._held.append(token)
            self._ahead = ahead
        return token

    def _run_ahead(self, token: int | None = None) -> Callable[[], Array] | None:
        """Without a token, it is the result of the last step that ran ahead."""
        past, (logits, nothing, *sets) = len(self._held), self._arrays
        if past == self._capacity:
            return None
        (ids, place), (following, later), span = sets[past % 2], sets[1 - past % 2], self._span(past + 1)
        if token is not None:
            ids, place = np.full((1, 1), token, ids.dtype), np.array([past], I64)
        started = self._stream._start_again([ids, place, span], [following, logits, later, nothing])
        return self._session.executor.download_later(following) if started else None

    @cached_property
    def _arrays(self) -> list[Any]:
        """On the device: the logits, an empty array, and two sets of a token and its place, which take turns."""

        def sent(shape: tuple[int, ...], dtype: DType) -> Argument:
            return self._stream._sent(np.zeros(shape, dtype))

        sets = [(sent((1, 1), self._decoder.inputs["input_ids"].dtype), sent((1,), I64)) for _ in range(2)]
        return [sent((self.vocabulary,), F32), sent((0,), U8), *sets]

    def after(self, tokens: list[int]) -> dict[str, Any]:
        """The logits and the likeliest token after these. As far as the caches hold them, they are kept."""
        held, count, self._ahead = self._held, len(tokens) - 1, None
        if held != tokens[:count]:
            del held[next((n for n, (a, b) in enumerate(zip(held, tokens[:count])) if a != b), count) :]
        if not self._can_cut and self._stream.length > len(held):
            self._forget()
        while left := count - (start := len(held)):
            piece = tokens[start : start + min(left, LONGEST_PIECE)]
            if self._can_cut and 2 < left < SHORTEST_PIECE <= self._capacity - start:
                self._step(piece, padding=SHORTEST_PIECE - left)
            else:
                self._step(piece if left >= SHORTEST_PIECE else piece[:1])
        return self._step(tokens[-1:])

    def _step(self, tokens: list[int], padding: int = 0) -> dict[str, Any]:
        """No token sees the padding after it, and the next step writes over that."""
        inputs = self._inputs(tokens + tokens[-1:] * padding)
        if self._stream.length > (most := inputs["span"].shape[1] if self._decoder.padded else len(self._held)):
            self._stream.truncate(most)
        try:
            results = self._stream.run(inputs, on_device=["logits", "next"])
        except Error:
            self._forget()  # It may have left infinities in the padding, and even a weight of 0 makes those NaN.
            raise
        self._held += tokens
        return results

    def _forget(self) -> None:
        self._held.clear()
        self._stream.reset()

    def _inputs(self, tokens: list[int]) -> dict[str, Array]:
        inputs, past = {"input_ids": np.array([tokens], self._decoder.inputs["input_ids"].dtype)}, len(self._held)
        if self._decoder.padded:
            inputs |= {"past": np.array([past]), "span": self._span(past + len(tokens))}
        return inputs

    def _span(self, length: int) -> Array:
        return np.zeros((0, min(-(-length // self._growth) * self._growth, self._capacity)), U8)
