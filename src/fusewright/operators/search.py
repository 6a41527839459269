"""Choosing the tokens of a text one at a time: greedily, or by a beam search that keeps several candidates going.

The texts lie in rows of their greatest length, so no shape changes from step to step.
"""

import math
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from fusewright.dtypes import BOOL, F32, I32
from fusewright.functions import Fn
from fusewright.graph import Value, apply, broadcast_to, cast, iota
from fusewright.graph import views as v
from fusewright.index import Index
from fusewright.operators.elementwise import clip, full, power, where
from fusewright.operators.indexing import arg_reduce, positions, select, take, take_along_axis
from fusewright.operators.reductions import reduce
from fusewright.operators.scatter import scatter_along_axis
from fusewright.operators.sorting import argsort, top_k

FORBIDDEN = float(np.finfo(F32).min)  # A token that may not come next gets this score.
UNBORN = -1e9  # At first all beams have the same text, so all but one get this score.


class Search(NamedTuple):
    texts: Value  # These are [batch, beams, room].
    length: Value  # All texts are this long so far.
    scores: Value  # These are the sums of the tokens' log-probabilities, as [batch, beams].
    ended: Value  # These are the best texts that have ended, as many as there are beams, with the best first.
    ended_scores: Value  # These are per length, and minus infinity where there is no text yet.
    done: Value  # This is [batch, 1].

    @staticmethod
    def after(prompts: Value, beams: Index, room: Index, padding: int) -> "Search":
        batch, length = prompts.shape
        padded = v.pad(cast(prompts, I32), [(0, 0), (0, room - length)], padding)
        texts, zeros = broadcast_to(v.expand_dims(padded, 1), (batch, beams, room)), full((batch, beams), 0, F32)
        scores = where(positions(zeros, 1) > 0, UNBORN, zeros)
        return Search(texts, iota((), length, I32), scores, texts, zeros - math.inf, full((batch, 1), False, BOOL))

    def having_seen(self, scores: Value, run: int = 1) -> Value:
        """For each score [batch, beams, token], whether that token would complete a `run` that its text already has."""
        place, last = positions(self.texts, 2), self.texts.shape[2] - 1

        def alike(distance: int) -> Value:
            earlier, latest = (clip(end - distance, 0, last) for end in (v.flattened(place), v.flattened(self.length)))
            return apply(Fn.EQ, take(self.texts, earlier, 2), take(self.texts, latest, 2))

        ends = fold(Value.__and__, map(alike, range(1, run)), (place >= run - 1) & (place < self.length))
        ends = broadcast_to(ends, self.texts.shape)
        marks = scatter_along_axis(full(scores.shape, 0, I32), where(ends, self.texts, 0), cast(ends, I32), 2, Fn.MAX)
        return marks > 0

    def greedily(self, scores: Value, end: int, padding: int) -> tuple["Search", Value, Value]:
        """The search after one more token, those tokens [batch, beams], and the beams that they continue."""
        tokens = cast(arg_reduce(Fn.MAX, scores, 2), I32)
        done = self.done | apply(Fn.EQ, tokens, end)
        tokens = where(done, padding, tokens)
        return self._extended(self.texts, tokens)._replace(done=done), tokens, full(tokens.shape, 0, I32)

    def by_beams(self, scores: Value, end: int, penalty: Value, hasty: bool) -> tuple["Search", Value, Value]:
        """Like `greedily`. Each beam ends in at most one way, so twice their number of candidates leaves enough.

        A search is done once as many texts have ended as there are beams, if it is `hasty` or can find none better."""
        batch, beams, size = scores.shape
        totals, places = top_k(v.reshape(scores + v.expand_dims(self.scores, 2), (batch, beams * size)), 2 * beams)
        origins, tokens = (cast(apply(fn, places, size), I32) for fn in (Fn.DIV, Fn.REM))
        is_end = apply(Fn.EQ, tokens, end)
        ending = v.section(where(is_end, totals, -math.inf), 1, 0, beams)
        search = self.ending(take(self.texts, v.section(origins, 1, 0, beams), 1, batch=1), ending, penalty)
        worst = v.expand_dims(select(search.ended_scores, 1, beams - 1), 1)
        done = worst > -math.inf if hasty else worst >= self._per_length(v.section(totals, 1, 0, 1), penalty)
        going = argsort(cast(is_end, I32), count=beams)
        origins, tokens, totals = (take_along_axis(x, going) for x in (origins, tokens, totals))
        search = search._extended(take(self.texts, origins, 1, batch=1), tokens)
        return search._replace(scores=totals, done=self.done | done), tokens, origins

    def ending(self, texts: Value, scores: Value, penalty: Value) -> "Search":
        """With these among the texts that have ended, where they are good enough."""
        offered = where(self.done, -math.inf, self._per_length(scores, penalty))
        best, places = top_k(v.concat([self.ended_scores, offered], 1), self.scores.shape[1])
        return self._replace(ended=take(v.concat([self.ended, texts], 1), places, 1, batch=1), ended_scores=best)

    @property
    def goes_on(self) -> Value:
        return reduce(Fn.MIN, cast(self.done, I32)) < 1

    def _per_length(self, scores: Value, penalty: Value) -> Value:
        return scores / power(cast(self.length, F32), penalty)

    def _extended(self, texts: Value, tokens: Value) -> "Search":
        texts = where(apply(Fn.EQ, positions(texts, 2), self.length), v.expand_dims(tokens, 2), texts)
        return self._replace(texts=texts, length=self.length + 1)
