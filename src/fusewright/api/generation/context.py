"""The tokens that a decoder's caches hold, and the steps that bring them to another sequence."""

from typing import Any

import numpy as np

from fusewright.api.generation.sources import Decoder
from fusewright.api.stepper import Stepper
from fusewright.api.stream import Stream
from fusewright.dtypes import U8, Array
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
GROWTH = 32


class ContextWindow:
    def __init__(self, decoder: Decoder, session: Session, sizes: Ranges, capacity: int) -> None:
        stepper = Stepper(decoder, decoder.pairs, runner_for(Dispatcher(decoder, session)), sizes)
        self._decoder, self._stream, self._capacity = decoder, Stream(stepper, capacity), capacity
        self._held: list[int] = []  # The stream may be longer: with padding, or after an interruption.
        one, span = self._inputs([0]), {"span": (1, capacity)}
        (_, logits), *_ = self._stream._prepare(one, {"new": (1, 1), **span})
        self._stream._prepare(one, {"new": (SHORTEST_PIECE, LONGEST_PIECE), **span})
        self._can_cut = all(state.grows for state in stepper.start(one)[0])  # A recurrent layer cannot go back.
        self.vocabulary = specialise(logits[0])

    def after(self, tokens: list[int]) -> dict[str, Any]:
        """The logits and the likeliest token after these. As far as the caches hold them, they are kept."""
        held, count = self._held, len(tokens) - 1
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
            results = self._stream.run(inputs, on_device=["logits"])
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
            span = min(-(-(past + len(tokens)) // GROWTH) * GROWTH, self._capacity)
            inputs |= {"past": np.array([past]), "span": np.zeros((0, span), U8)}
        return inputs
