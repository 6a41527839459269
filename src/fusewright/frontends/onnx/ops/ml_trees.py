"""The tree ensembles of `ai.onnx.ml`. Their lists of nodes are brought into the form of `operators.trees`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any

import numpy as np

from fusewright.dtypes import F32, F64, I64, Array, DType, limits
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.ml_scores import TRANSFORMS, as_rows, best_label, labels_of, transformed, two_classes
from fusewright.frontends.onnx.registry import Floats, Ints, Texts, choose, moot, operator
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.functions import Fn
from fusewright.graph import Value, cast, constant
from fusewright.operators.elementwise import is_infinite, where
from fusewright.operators.trees import Forest, Votes, keys_of, predict

_HINT = "how often a node is reached is only a hint for speed"
_AGGREGATES = {"AVERAGE": Fn.ADD, "SUM": Fn.ADD, "MIN": Fn.MIN, "MAX": Fn.MAX}


class Mode(IntEnum):
    """A node's test, as TreeEnsemble numbers them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class _Nodes:
    """A node goes to `yes` if its test holds, or if its feature is NaN and it is `lenient`."""

    modes: Array
    features: Array
    values: Array
    yes: Array
    no: Array
    lenient: Array

    def forest(self, roots: Array, members: Mapping[int, Array]) -> Forest:
        if len({len(column) for column in vars(self).values()}) > 1 or not len(self.modes):
            raise ModelError("its lists of nodes are empty, or differ in length")
        nodes = self._only_comparing(members)
        is_leaf, own = nodes.modes == Mode.LEAF, np.arange(len(nodes.modes))
        # NaN fails every comparison, so a node that lets it pass asks the opposite and swaps its children.
        modes = np.where(nodes.lenient, Mode.BRANCH_GT - nodes.modes, nodes.modes)
        passed, failed = np.where(is_leaf, own, np.where(nodes.lenient, [nodes.no, nodes.yes], [nodes.yes, nodes.no]))
        falling, strict = (modes >= Mode.BRANCH_GTE) & ~is_leaf, modes % 2 == 1
        keys = keys_of(np.where(falling, -nodes.values, nodes.values))
        least, greatest = limits(keys.dtype)
        bounds = np.where(np.isnan(nodes.values), np.where(nodes.lenient, greatest - 1, least), keys - strict)
        if min(passed.min(), failed.min(), roots.min()) < 0:
            raise ModelError("a node names a child that does not exist")
        return Forest(np.where(is_leaf, 0, nodes.features), falling, bounds.astype(keys.dtype), passed, failed, roots)

    def _only_comparing(self, members: Mapping[int, Array]) -> "_Nodes":
        """Each test for being one of some numbers becomes a binary search through further nodes."""
        added: list[tuple[Any, ...]] = []
        columns = [column.copy() for column in vars(self).values()]

        def search(numbers: Array, feature: int, yes: int, no: int) -> int:
            """Add the nodes that look among sorted numbers, and return the first."""
            if len(numbers) > 1:
                lower, upper = (search(half, feature, yes, no) for half in np.array_split(numbers, 2))
                added.append((Mode.BRANCH_LEQ, feature, numbers[(len(numbers) - 1) // 2], lower, upper, False))
            elif len(numbers):
                added.append((Mode.BRANCH_GTE, feature, numbers[0], yes, no, False))
                added.append((Mode.BRANCH_LEQ, feature, numbers[0], len(self.modes) + len(added) - 1, no, False))
            return len(self.modes) + len(added) - 1 if len(numbers) else no

        for node in np.flatnonzero((self.modes >= Mode.BRANCH_EQ) & (self.modes != Mode.LEAF)):
            mode, feature, value, yes, no, lenient = (column[node] for column in columns)
            found, absent = (no, yes) if mode == Mode.BRANCH_NEQ else (yes, no)
            first = search(np.unique(members.get(int(node), value)), feature, found, absent)
            # Only NaN is not at most infinity.
            row = Mode.BRANCH_LEQ, feature, np.inf, first, yes if lenient else absent, False
            for column, item in zip(columns, row):
                column[node] = item
        more = list(zip(*added)) or [()] * len(columns)
        return _Nodes(*(np.concatenate([old, np.array(new, old.dtype)]) for old, new in zip(columns, more)))


def _numbers(listed: Floats, stored: StoredTensor | None, dtype: DType) -> Array:
    """Newer versions of an operator may hold a list of floats as a tensor instead."""
    return np.asarray(stored.array() if stored else listed, dtype).ravel()


def _lenient(flags: Ints, count: int) -> Array:
    return np.array(flags, bool) if flags else np.zeros(count, bool)


def _aggregated(x: Value, forest: Forest, votes: Votes, count: int, aggregate: str) -> Value:
    if len({len(column) for column in vars(votes).values()}) > 1 or not np.all(
        (votes.targets >= 0) & (votes.targets < count)
    ):
        raise ModelError(f"its lists of weights differ in length, or name other targets than its {count}")
    scores = predict(x, forest, votes, count, fn := choose("aggregate_function", aggregate, _AGGREGATES))
    if fn is not Fn.ADD:  # A target for which no leaf has voted scores 0.
        return where(is_infinite(scores), 0, scores)
    return scores / len(forest.roots) if aggregate == "AVERAGE" else scores


@moot(nodes_hitrates=_HINT, nodes_hitrates_as_tensor=_HINT)
def _scores(
    x: Value,
    leaves: tuple[Ints, Ints],
    targets: Ints,
    weights: Array,
    count: int,
    aggregate: str,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_modes: Texts,
    nodes_featureids: Ints,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: StoredTensor | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    base_values: Floats = (),
    base_values_as_tensor: StoredTensor | None = None,
) -> Value:
    """Score an ensemble that names each node by its tree and its number there. A tree's first node is its root."""
    names = np.array(nodes_treeids, I64) << 32 | np.array(nodes_nodeids, I64)
    order = np.argsort(names, kind="stable")

    def places(trees: Ints, numbers: Ints) -> Array:
        """A node that does not exist gets -1."""
        wanted = np.array(trees, I64) << 32 | np.array(numbers, I64)
        found = order[np.minimum(np.searchsorted(names[order], wanted), len(names) - 1)]
        return np.where(names[found] == wanted, found, -1)

    codes = {name: choose("node mode", name, dict(Mode.__members__)) for name in set(nodes_modes)}
    modes, values = np.array([*map(codes.get, nodes_modes)]), _numbers(nodes_values, nodes_values_as_tensor, x.dtype)
    yes, no = (places(nodes_treeids, own) for own in (nodes_truenodeids, nodes_falsenodeids))
    lenient = _lenient(nodes_missing_value_tracks_true, len(modes))
    if Mode.BRANCH_MEMBER in modes or (voters := places(*leaves)).min(initial=0) < 0:
        raise ModelError("it tests for membership without having sets, or gives a weight to a node that does not exist")
    nodes = _Nodes(modes, np.array(nodes_featureids, I64), values, yes, no, lenient)
    forest = nodes.forest(np.unique(nodes_treeids, return_index=True)[1], {})
    scores = _aggregated(x, forest, Votes(voters, np.array(targets, I64), weights), count, aggregate)
    base = _numbers(base_values, base_values_as_tensor, x.dtype)
    return scores + constant(base[:count]) if len(base) else scores


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int = 1,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: StoredTensor | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Annotated[Any, _scores],
) -> Value:
    weights, leaves = _numbers(target_weights, target_weights_as_tensor, F64), (target_treeids, target_nodeids)
    scores = _scores(as_rows(x), leaves, target_ids, weights, n_targets, aggregate_function, **attributes)
    return cast(transformed(scores, post_transform), F32)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Value,
    *,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: StoredTensor | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
    **attributes: Annotated[Any, _scores],
) -> tuple[Value, Value]:
    """Of two classes, exporters give weights to only one. Those speak for the second, whichever they name."""
    labels, count = labels_of(classlabels_int64s, classlabels_strings), len(classlabels_int64s)
    weights, leaves = _numbers(class_weights, class_weights_as_tensor, F64), (class_treeids, class_nodeids)
    if count == 2 and len(set(class_ids)) == 1:
        score = _scores(as_rows(x), leaves, [0] * len(class_ids), weights, 1, "SUM", **attributes)
        is_chance = post_transform != "LOGISTIC" and bool(weights.min() >= 0)  # Otherwise the score is a margin.
        return two_classes(labels, score, post_transform, is_chance / 2, is_chance)
    scores = _scores(as_rows(x), leaves, class_ids, weights, count, "SUM", **attributes)
    return best_label(labels, scores), cast(transformed(scores, post_transform), F32)


def _sets(listed: Array) -> Iterator[Array]:
    """A NaN ends each set."""
    return (part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed))))


@operator("ai.onnx.ml.TreeEnsemble")
@moot(nodes_hitrates=_HINT)
def tree_ensemble(
    x: Value,
    *,
    n_targets: int = 1,
    tree_roots: Ints,
    nodes_modes: StoredTensor,
    nodes_featureids: Ints,
    nodes_splits: StoredTensor,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falseleafs: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: StoredTensor | None = None,
    leaf_targetids: Ints,
    leaf_weights: StoredTensor,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    """It lists its leaves apart from its tests. Here they follow them."""
    rows, modes, tests, leaves = as_rows(x), nodes_modes.array().astype(I64), len(nodes_featureids), len(leaf_targetids)
    if modes.max(initial=0) >= Mode.LEAF:
        raise ModelError(f"{modes.max()} is not the number of a node mode")
    pairs = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    children = (np.array(numbers, I64) + tests * np.array(is_leaf, bool) for numbers, is_leaf in pairs)
    values, lenient = _numbers((), nodes_splits, rows.dtype), _lenient(nodes_missing_value_tracks_true, tests)
    columns = (np.pad(column, (0, leaves)) for column in (np.array(nodes_featureids, I64), values, *children, lenient))
    nodes = _Nodes(np.pad(modes, (0, leaves), constant_values=Mode.LEAF), *columns)
    sets = _sets(_numbers((), membership_values, rows.dtype))
    members = {int(node): next(sets, values[:0]) for node in np.flatnonzero(modes == Mode.BRANCH_MEMBER)}
    votes = Votes(tests + np.arange(leaves), np.array(leaf_targetids, I64), _numbers((), leaf_weights, F64))
    aggregate = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    scores = _aggregated(rows, nodes.forest(np.array(tree_roots, I64), members), votes, n_targets, aggregate)
    return cast(transformed(scores, choose("post_transform", post_transform, dict(enumerate(TRANSFORMS)))), x.dtype)
