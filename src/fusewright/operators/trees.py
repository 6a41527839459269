"""Ensembles of decision trees. Every row descends every tree at once, a level at a time and without a branch.

All tests have one form: whether an integer key is at most a bound. A feature has two keys, one that rises with it and
one that falls, and NaN is the greatest in both. So a comparison in either direction can send NaN either way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from functools import reduce as fold
from itertools import combinations, pairwise

import numpy as np

from fusewright.dtypes import U32, U64, Array
from fusewright.errors import ModelError
from fusewright.functions import Fn, identity
from fusewright.graph import Value, apply, broadcast_to, cast, constant, known, loops
from fusewright.graph import views as v
from fusewright.index import at_most
from fusewright.operators.indexing import take
from fusewright.operators.reductions import reduce
from fusewright.operators.sorting import ordered_integers

LANES = 16  # The widest vectors have this many.
FEW_ROWS, SOME_ROWS = 7, 63  # This many rows leave half of the lanes idle, or up to a quarter.
BANDS = 3  # Trees are sorted by depth into this many bands, so that one deep tree does not hold up all.
BAND_TESTS = 64  # A further band has to save this many tests for each row.
UNROLLED_LEVELS = 32  # Deeper trees are descended in a loop.
LEVELS_IN_A_STEP = 8  # Each iteration of that loop descends this many.


@dataclass(frozen=True)
class Forest:
    """Each array but `roots` has an entry for every node. A leaf is a node whose children are itself."""

    features: Array
    falling: Array  # It says whether the node tests the falling key.
    bounds: Array
    passed: Array  # A row goes to this child if its key is at most the bound.
    failed: Array
    roots: Array

    def levels(self) -> tuple[Array, Array]:
        """Return the number of tests on each tree's longest path, and a tree that each node belongs to, or -1."""
        trees, level, inner = np.full(len(self.passed), -1), self.roots, list[Array]()
        trees[level] = np.arange(len(level))
        while len(level := np.unique(level[(self.passed[level] != level) | (self.failed[level] != level)])):
            if len(inner) > len(trees):
                raise ModelError("the nodes of its trees form a cycle")
            inner.append(level)
            trees[self.passed[level]] = trees[self.failed[level]] = trees[level]
            level = np.concatenate([self.passed[level], self.failed[level]])
        heights = np.zeros(len(trees), int)
        for level in reversed(inner):
            heights[level] = 1 + np.maximum(heights[self.passed[level]], heights[self.failed[level]])
        return heights[self.roots], trees

    def shares_nodes(self, trees: Array) -> bool:
        astray = (trees >= 0) & ((trees[self.passed] != trees) | (trees[self.failed] != trees))
        return bool(astray.any() or (trees[self.roots] != np.arange(len(self.roots))).any())

    def with_empty_leaf(self) -> "Forest":
        own = len(self.passed)
        ends = {"features": 0, "falling": False, "bounds": 0, "passed": own, "failed": own}
        return replace(self, **{name: np.insert(getattr(self, name), own, end) for name, end in ends.items()})


@dataclass(frozen=True)
class Votes:
    """What leaves contribute: each entry is a weight that one leaf gives to one target."""

    leaves: Array
    targets: Array
    weights: Array


def keys_of(numbers: Array) -> Array:
    """Return the rising keys of floats."""
    return known(ordered_integers(constant(numbers)))


def predict(x: Value, forest: Forest, votes: Votes, count: int, fn: Fn = Fn.ADD) -> Value:
    """Combine by ADD, MIN or MAX the votes of the leaves that [rows, features] reach, into [rows, count]."""
    depths, trees = forest.levels()
    ufunc, nothing = {Fn.ADD: np.add, Fn.MIN: np.minimum, Fn.MAX: np.maximum}[fn], identity(fn, x.dtype)
    pairs = np.unique(trees[votes.leaves] * count + votes.targets)
    pairs = pairs[pairs >= 0]
    # A leaf may hold a vector, as in a random forest of several classes, or belong to several trees.
    if len(pairs) > len(np.unique(pairs // count)) or forest.shares_nodes(trees):
        voters, rows = np.unique(votes.leaves, return_inverse=True)
        table, numbers = np.full((len(voters) + 1, count), nothing, x.dtype), np.zeros(len(trees), U32)
        ufunc.at(table, (rows + 1, votes.targets), votes.weights)
        numbers[voters] = np.arange(len(voters)) + 1
        reached = v.copy(take(constant(numbers), _descended(x, forest, int(depths.max(initial=0)))))
        return reduce(fn, take(constant(table), reached), 0)
    # Each tree serves one target, as in boosting. The trees are arranged by target, and empty ones fill the rows up.
    own = [sorted(pairs[pairs % count == target] // count, key=lambda tree: -depths[tree]) for target in range(count)]
    width = max(1, *map(len, own))
    arranged = np.array([[*row, *[-1] * (width - len(row))] for row in own])
    roots, depths = np.append(forest.roots, len(trees))[arranged], np.append(depths, 0)[arranged].max(0)
    weights = np.full(len(trees) + 1, nothing, x.dtype)
    ufunc.at(weights, votes.leaves, votes.weights)
    padded, parts = forest.with_empty_leaf(), []
    for band in _bands(depths):
        leaves = _descended(x, replace(padded, roots=roots[:, band]), int(depths[band.start]))
        parts.append(reduce(fn, take(constant(weights), leaves), 1))
    return v.move_axis(fold(partial(apply, fn), parts), 0, 1)


def _bands(depths: Array) -> list[slice]:
    """Cut trees, of which the deepest come first, into whole vectors so that they take the fewest tests in all."""
    step = LANES * -(-len(depths) // (LANES * LANES))
    choices = (cuts for n in range(BANDS) for cuts in combinations(range(step, len(depths), step), n))
    choices = ((0, *cuts, len(depths)) for cuts in choices)
    best = min(choices, key=lambda edges: sum(depths[a] * (b - a) + BAND_TESTS for a, b in pairwise(edges)))
    return [slice(*edges) for edges in pairwise(best)]


def _descended(x: Value, forest: Forest, depth: int) -> Value:
    """Return the leaf that each row reaches from each root, as [*roots, rows]. Many rows fill the vector lanes, so that
    a tree stays in the cache for all of them. With few, the trees do.

    A link holds the column of a node's key in its low bits, and above them where the node's children are listed."""
    (rows, features), kinds = x.shape, 1 + int(forest.falling.any())
    columns = kinds * forest.features + forest.falling
    if depth and not (columns.min() >= 0 and at_most(int(forest.features.max()) + 1, features)):
        raise ModelError(f"its trees test features from {forest.features.min()} to {forest.features.max()} of {x}")
    keys = v.copy(v.reshape(v.stack([ordered_integers(x), ordered_integers(-x)][:kinds], 2), (rows, kinds * features)))
    axis = 0 if at_most(rows, SOME_ROWS if forest.roots.shape[-1] >= LANES else FEW_ROWS) else forest.roots.ndim
    shape, bits = (*forest.roots.shape[:axis], rows, *forest.roots.shape[axis:]), int(columns.max()).bit_length()

    def tables(nodes: Array) -> list[Value]:
        dtype = U32 if 2 * len(columns) << bits <= 1 << 32 else U64
        return [constant(2 * nodes << bits | columns[nodes], dtype), constant(forest.bounds[nodes])]

    children = tables(np.stack([forest.passed, forest.failed], 1).ravel())

    def below(link: Value, bound: Value) -> list[Value]:
        key = v.gather(keys, shape, lambda p: (p[axis], link & (1 << bits) - 1))
        child = apply(Fn.SHR, link, bits) + cast(key > bound, link.dtype)
        return [take(table, child) for table in children]

    def descend(levels: int, state: Sequence[Value]) -> Sequence[Value]:
        return descend(levels - 1, below(*state)) if levels else state

    state: Sequence[Value] = [v.expand_dims(table, axis) for table in tables(forest.roots)]
    if depth <= UNROLLED_LEVELS:
        state = descend(depth, state)
    else:
        state = loops.repeat(depth // LEVELS_IN_A_STEP, below(*state), lambda _, own: descend(LEVELS_IN_A_STEP, own))
        state = descend(max(depth % LEVELS_IN_A_STEP - 1, 0), state)
    return v.move_axis(broadcast_to(apply(Fn.SHR, state[0], bits + 1), shape), axis, -1)
