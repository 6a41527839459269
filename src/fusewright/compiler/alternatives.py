"""Where no one schedule suits all the sizes that a kernel serves, it gets a few, and each run picks one by its rows, as
a BLAS does. Only contractions need that: one row is a GEMV and many are a GEMM, and a GPU's tiles must fill it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

from fusewright.fusion.chains import DECODING_ROWS, Chain
from fusewright.graph.primitives import Contract
from fusewright.index import Expr, Index, Var, maximum, minimum, size_hint, substitute, variables, volume
from fusewright.index.guards import hinting, traced
from fusewright.machines.hardware import Hardware
from fusewright.runtime.signature import Sizes
from fusewright.schedules.choose import candidates
from fusewright.schedules.common.chain import ChainSchedule
from fusewright.schedules.common.schedule import Schedule

_T = TypeVar("_T")

MOST_ALTERNATIVES = 3  # A GPU has two more, since its tiles have to fill it at each size.
WORTH_A_KERNEL = 1.12  # The estimate without it is this many times that with it, at some size.
RUNG_RATIO = 1.3  # A rung has at least this many times the rows of the one below.
RANKED_EVERY = 3  # A core's schedules are ranked at every this many rungs, and a GPU's at one fewer.
FEW_PIXELS = 4096
MOST_ROWS = 1 << 16  # From here on every device is full, and nothing changes.


class Rung(NamedTuple):
    rows: int
    sizes: Sizes  # These hints give that many rows. The rung of the traced sizes has none.


class Ladder:
    """The sizes that a chain is likely to have, in order of its rows."""

    def __init__(self, chain: Chain, hardware: Hardware) -> None:
        products = [(x, x.op) for stage in chain.stages for x in stage.anchors if isinstance(x.op, Contract)]
        self.rows: Index = (
            volume(products[0][0].shape[products[0][1].batch :][: products[0][1].rows]) if products else 1
        )
        self._simt, self.rungs = hardware.simt, [Rung(traced(self.rows), {})]
        if not isinstance(self.rows, Expr):
            return
        lhs, op = products[0][0].operands[0], products[0][1]
        powers = _powers(self.rows, volume(lhs.shape[op.batch + op.rows : -1]) != 1, hardware)
        if hardware.simt:  # Attention's open batch fills a GPU as its rows do, but a few queries stay a case apart.
            entries = volume([x for x in lhs.shape[: op.batch] if isinstance(x, Expr)])
            self.rows *= 1 + maximum(entries - 1, 0) * _reaches(self.rows, DECODING_ROWS + 1)
            self.rungs = [Rung(traced(self.rows), {})]
        examples = {v: traced(Expr({(v,): 1})) for v in variables(self.rows)}
        # A batch of one could only double at a stroke, which would leave a gap between the rungs.
        moving = {v: n for v, n in examples.items() if n > 1} or examples
        for power in sorted(powers, key=abs):
            sizes = {v.name: min(max(int(n * 2**power), v.lo, 1), v.hi) for v, n in moving.items()}
            with hinting(sizes):
                rows = size_hint(self.rows)
            apart = all(max(rows, x.rows) >= RUNG_RATIO * min(rows, x.rows) for x in self.rungs)
            if apart and rows <= MOST_ROWS:
                self.rungs.append(Rung(rows, sizes))
        self.rungs.sort(key=lambda rung: rung.rows)

    def spans(self, choices: Sequence[_T]) -> Iterator[tuple[_T, Index]]:
        """From the rungs' choices, yield each choice with an expression that is 1 for its rows and 0 for others."""
        runs = [
            (choice, [rung for rung, _ in run]) for choice, run in groupby(zip(self.rungs, choices), lambda x: x[1])
        ]
        # One row more than a GPU's tiles were chosen for can take a whole further wave.
        ends = [(below[-1].rows, above[0].rows) for (_, below), (_, above) in pairwise(runs)]
        starts = [(low if self._simt else (low + high) // 2) + 1 for low, high in ends]
        reached = [1, *(_reaches(self.rows, start) for start in starts), 0]
        for choice in dict.fromkeys(choices):
            yield choice, sum(reached[n] - reached[n + 1] for n, run in enumerate(runs) if run[0] == choice)

    def switch(self, question: Callable[[], bool]) -> list[bool]:
        """Answer at each rung a question whose answer changes to yes at most once as the rows grow."""

        def answer(rung: Rung) -> bool:
            with hinting(rung.sizes):
                return question()

        first = bisect_left(self.rungs, True, key=answer)
        return [number >= first for number in range(len(self.rungs))]


def _reaches(x: Index, least: int) -> Index:
    return minimum(1, maximum(0, x - least + 1))


def _powers(rows: Expr, slides: bool, hardware: Hardware) -> list[float]:
    """List the powers of two by which the open sizes are likely to differ from those traced."""
    # A sequence or a batch is often of one. An image, whose sizes come divided by strides, is not.
    plain = all(isinstance(atom, Var) for monomial in rows.terms for atom in monomial)
    plain &= traced(rows) < FEW_PIXELS and not slides
    if hardware.simt:
        return [quarters / 4 for quarters in (range(-36, 33) if plain else range(-3, 9))]
    return [*range(-9, 7)] if plain else []  # A core's tasks adapt by themselves to any but a very few rows.


def alternatives(chain: Chain, usual: Schedule, wanted: Index) -> Iterator[tuple[Schedule, Sizes, Index]]:
    """Yield each schedule, with the hints that it is to be written under, and what `Ladder.spans` gives. `usual` serves
    at least the sizes that were traced, and no schedule is needed for those at which `wanted` is 0."""
    ladder = Ladder(chain, usual.hardware)
    ladder.rungs = [rung for rung in ladder.rungs if _at(rung, wanted)] or ladder.rungs
    pool: dict[str, tuple[Schedule, Sizes]] = {usual.name: (usual, {})}
    for rung in (rung for rung in ladder.rungs[:: RANKED_EVERY - usual.hardware.simt] if rung.sizes):
        with hinting(rung.sizes):
            for best in candidates(chain, usual.context)[:1]:  # A chain has none for rows too long for its memory.
                pool.setdefault(best.name, (best, rung.sizes))
    if len(pool) == 1:
        yield usual, {}, 1
        return
    times = [
        _estimates(pool, rung) if rung.sizes else {name: 1 + (name != usual.name) for name in pool}
        for rung in ladder.rungs
    ]

    def losses(names: list[str]) -> list[float]:
        return [min(own[name] for name in names) / min(own.values()) for own in times]

    kept = [usual.name for rung in ladder.rungs if not rung.sizes]
    while not kept or (len(kept) < MOST_ALTERNATIVES + 2 * usual.hardware.simt and max(losses(kept)) > WORTH_A_KERNEL):
        kept.append(min(pool, key=lambda name: sum(losses([*kept, name]))))
    for name, serves in ladder.spans([min(kept, key=own.__getitem__) for own in times]):
        yield *pool[name], serves


def _at(rung: Rung, x: Index) -> int:
    return traced(substitute([x], rung.sizes)[0])


def _estimates(pool: dict[str, tuple[Schedule, Sizes]], rung: Rung) -> dict[str, float]:
    with hinting(rung.sizes):
        return {name: afresh(schedule).seconds() + 1e-6 for name, (schedule, _) in pool.items()}


def afresh(schedule: Schedule) -> Schedule:
    """Return a copy that has not remembered anything that it worked out under other hints."""
    if isinstance(schedule, ChainSchedule):
        return replace(schedule, stages=tuple(map(replace, schedule.stages)))
    return replace(schedule)
