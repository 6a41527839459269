"""Finding the few traces that together serve all sizes of a signature.

A trace answers its questions from example sizes, and serves the sizes that pass its guards. So the search is that of
concolic testing: trace at typical sizes, look for sizes that would have answered otherwise, trace at those, and go on
until none are left. It looks among samples rather than with a solver. Sizes that it misses are compiled when they come.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import ModelError, UnsupportedError
from fusewright.index import Expr, Index, Operation, variables
from fusewright.index.evaluator import evaluator
from fusewright.index.expr import terms_of
from fusewright.index.guards import Guards, Reason
from fusewright.runtime.signature import LARGEST_SIZE, Signature, Sizes

MOST_PLANS = 32
MOST_FAILURES = 64  # The search ends after this many traces at sizes that the model refuses.
DENSE = 1100  # Every value up to this is sampled along each axis.
LARGEST_SAMPLE = 1 << 20  # Only a declared range that ends beyond this gets larger samples.
MIXTURES = 2000


@dataclass
class _Path:
    """The guards of one trace, and the volumes of its outputs if it came to an end."""

    guards: Guards
    volumes: Sequence[Index] = ()
    costly: bool = False  # Another plan like this one would take long to compile.


class Coverage:
    """This tells which sizes of a signature no trace has dealt with yet, the most ordinary first."""

    def __init__(self, signature: Signature, typical: Sizes) -> None:
        self._signature, self._variables = signature, signature.variables
        self._typical = np.array([[typical[var.name] for var in self._variables]], float)
        self._samples = self._typical  # Each row is a point that no path has settled.
        self._paths: list[_Path] = []
        self._plans, self._failures = 0, list[ModelError]()
        self._specialisers = Counter[str]()
        self._random = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, int]]:
        """The caller reports on each of these before it asks for the next."""
        while len(self._samples) and len(self._failures) < MOST_FAILURES:
            distances = np.abs(np.arcsinh(self._samples) - np.arcsinh(self._typical)).sum(1)
            yield {var.name: int(n) for var, n in zip(self._variables, self._samples[distances.argmin()])}
        if not self._plans:
            raise self._failures[0]

    def refused(self, point: Sizes, guards: Guards, error: ModelError) -> None:
        self._failures.append(error)
        self._add(_Path(guards), self._around(point, self._signature, guards))

    def passes_over(self, point: Sizes, guards: Guards) -> bool:
        """Tell whether a costly plan would be for an accident, which can wait until it comes."""
        found = any(guard.reason is Reason.BROADCAST and self._is_accident(x) for x, guard in guards.items())
        if found and self._plans:
            self._add(_Path(guards, (), True), self._samples[:0])
        return found and bool(self._plans)

    def served(self, point: Sizes, guards: Guards, tight: Signature, volumes: Sequence[Index], costly: bool) -> None:
        """`guards` is read again by `look_again`, so compiling may add to it."""
        self._plans += 1
        self._specialisers.update({x.asker for x in guards.values() if x.reason is Reason.SPECIALISATION})
        self._add(
            _Path(guards, volumes, costly),
            self._around(point, self._signature, guards),
            self._around(point, tight, guards),
        )
        if len(self._samples) and (self._plans >= MOST_PLANS or self._is_hopeless(guards)):
            asker = max(self._specialisers, key=self._specialisers.__getitem__, default=None)
            raise UnsupportedError(
                f"the model cannot be compiled for all its sizes ahead: {asker or [*guards.values()][-1].asker} needs "
                "other code for each; fix the size that it depends on with sizes=, or give that a short range"
            )

    def look_again(self, point: Sizes, guards: Guards, tight: Signature) -> None:
        """Take in the guards that compiling has added to those that `served` was given."""
        self._specialisers.update({x.asker for x in guards.values() if x.reason is Reason.SPECIALISATION})
        self._add(None, self._around(point, self._signature, guards), self._around(point, tight, guards))

    def _is_hopeless(self, guards: Guards) -> bool:
        """Tell whether an operator keeps fixing a size that has more values left than there may be plans."""
        fixed = [x for x, guard in guards.items() if guard.reason is Reason.SPECIALISATION]
        if max(self._specialisers.values(), default=0) < 4:
            return False
        return any(len(np.unique(values)) > MOST_PLANS for values in self._evaluate(fixed, self._samples))

    def _add(self, path: _Path | None, *samples: Array) -> None:
        self._paths += [path] if path else []
        fresh = np.concatenate(samples)
        for earlier in self._paths:
            fresh = fresh[~self._settled(earlier, fresh)]
        kept = self._samples[~self._settled(path, self._samples)] if path else self._samples
        self._samples = np.concatenate([kept, fresh])

    def _settled(self, path: _Path, samples: Array) -> Array:
        """Mark the samples that take the same path, or leave it where nothing need be compiled ahead."""
        along, settled = np.ones(len(samples), bool), np.zeros(len(samples), bool)
        for value, (condition, guard) in zip(self._evaluate(path.guards, samples), path.guards.items()):
            if self._may_be_left(condition, guard.reason, path.costly):
                settled |= along & (value < 0)
            along &= value >= 0
        if path.volumes:  # A size of 0 that empties all outputs needs no kernels, and so can wait until it comes.
            settled |= (samples == 0).any(1) & (sum(map(np.abs, self._evaluate(path.volumes, samples))) == 0)
        return settled | along

    def _may_be_left(self, condition: Index, reason: Reason, costly: bool) -> bool:
        match reason:
            case Reason.LIMIT:
                return any(var.hi == LARGEST_SIZE for var in variables(condition))
            case Reason.NO_BROADCAST:
                return costly and self._is_accident(condition)
        return reason is Reason.REQUIREMENT

    def _is_accident(self, condition: Index) -> bool:
        """A caller may well mean one input to be broadcast against another. A size that is computed becomes 1 beside a
        larger one only by accident, as in a feature pyramid over a picture of four pixels."""
        extents = {str(x) for shape in self._signature.shapes for x in shape}
        sides = [str(Expr({monomial: 1})) for monomial in terms_of(condition) if monomial]
        return len(sides) > 2 or not extents.issuperset(sides)

    def _evaluate(self, expressions: Iterable[Index], samples: Array) -> tuple[Array, ...]:
        """Evaluate in floats, whose products cannot wrap around."""
        return evaluator(expressions, on_arrays=True)({var.name: x for var, x in zip(self._variables, samples.T)})

    def _around(self, point: Sizes, space: Signature, guards: Guards) -> Array:
        """Return samples that move each variable of `space` alone, and mixtures of telling values for all of them."""
        free, base = space.variables, np.array([point[var.name] for var in space.variables], float)
        marks = np.array([n + step for n in {0, 2, *_constants(guards)} for step in (-1, 0, 1)], float)
        line = np.r_[np.arange(DENSE * 8 // max(8, len(free))), np.outer(marks, 2.0 ** np.arange(6)).flat]
        line = np.r_[line, 2.0 ** np.arange(21)]
        line = np.unique(np.r_[line[line <= LARGEST_SAMPLE], -line[line <= 64]])
        parts = [np.where(self._random.random((MIXTURES, len(free))) < 0.5, base, self._mixtures(marks, len(free)))]
        for axis, var in enumerate(free):
            values = np.r_[line[(var.lo <= line) & (line <= var.hi)], [n for n in (var.lo, var.hi) if abs(n) < 1 << 30]]
            parts.append(np.where(np.arange(len(free)) == axis, values[:, None], base))
        moved = np.concatenate(parts)
        meanings = {x: y for x, y in zip(self._signature.numbers, space.numbers) if not isinstance(x, int)}
        own = [next(y for x, y in meanings.items() if x.atom is var) for var in self._variables]
        columns = evaluator(own, on_arrays=True)({var.name: x for var, x in zip(free, moved.T)})
        samples = np.stack([np.broadcast_to(x, len(moved)) for x in columns], 1).astype(float)
        lows, highs = np.array([(var.lo, var.hi) for var in self._variables]).T
        inside: Array = samples[((lows <= samples) & (samples <= highs)).all(1)]
        return inside

    def _mixtures(self, marks: Array, count: int) -> Array:
        """Some variables share a value in each, since a guard may ask for that."""
        pool = np.r_[np.arange(4).repeat(6), np.arange(4, 20), marks[marks <= LARGEST_SAMPLE]]
        values = self._random.choice(pool, (MIXTURES, count))
        return np.where(self._random.random(values.shape) < 0.3, values[:, :1], values)


def _constants(expressions: Iterable[Index]) -> set[int]:
    """Return the numbers that sizes are compared with."""
    pending, seen, found = list(expressions), set[Operation](), set[int]()
    for x in pending:
        found.add(abs(terms_of(x).get((), 0)))
        atoms = {atom for monomial in terms_of(x) for atom in monomial if isinstance(atom, Operation)} - seen
        seen |= atoms
        pending += (side for atom in atoms for side in (atom.left, atom.right))
    return found
