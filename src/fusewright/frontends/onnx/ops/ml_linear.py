"""The linear models and support vector machines of `ai.onnx.ml`."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import Annotated, Any

import numpy as np

from fusewright.dtypes import F32, I64
from fusewright.errors import ModelError
from fusewright.frontends.onnx.ops.ml_scores import as_rows, best_label, labels_of, transformed, two_classes
from fusewright.frontends.onnx.registry import Floats, Ints, Texts, choose, moot, operator
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant, loops
from fusewright.graph import views as v
from fusewright.index import Index, equal
from fusewright.operators.activations import sigmoid
from fusewright.operators.elementwise import clip, full, power, where
from fusewright.operators.indexing import positions, take
from fusewright.operators.linear import matmul
from fusewright.operators.reductions import reduce

COUPLING_SWEEPS = 16  # libsvm allows 100, but stops at its tolerance within a handful.


def _matrix(numbers: Floats, rows: int, like: Value) -> Value:
    return constant(np.reshape(numbers, (rows, -1)).T, like.dtype)


def _affine(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    product = matmul(x, _matrix(coefficients, count, x))
    return product + constant(intercepts, x.dtype) if intercepts else product


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Value, *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Value:
    return cast(transformed(_affine(as_rows(x), coefficients, intercepts, targets), post_transform), F32)


@operator("ai.onnx.ml.LinearClassifier")
@moot(multi_class="it says how the model was fitted; post_transform says how the scores are combined")
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels, count = labels_of(classlabels_ints, classlabels_strings), len(intercepts or classlabels_ints)
    scores = _affine(as_rows(x), coefficients, intercepts, count)
    if (count, len(classlabels_ints)) == (1, 2):
        return two_classes(labels, scores, post_transform, 0, post_transform != "LOGISTIC")
    return best_label(labels, scores), cast(transformed(scores, post_transform), F32)


def squared_distances(x: Value, columns: Value) -> Value:
    """Measure from each row to each column. Differences come first, since products of near vectors would cancel."""
    differences = v.expand_dims(x, 2) - v.copy(columns)
    return reduce(Fn.ADD, differences * differences, 1)


@operator("com.microsoft.CDist")
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    squares = squared_distances(a, v.move_axis(b, 0, 1))
    return apply(Fn.SQRT, squares) if choose("metric", metric, {"sqeuclidean": False, "euclidean": True}) else squares


def _rows_or_one(x: Value) -> Value:
    """One row gets a plan of its own, in which the support vectors fill the lanes that many rows would."""
    rows = as_rows(x)
    return v.reshape(rows, (1, rows.shape[1])) if equal(rows.shape[0], 1) else rows


def _kernel(
    x: Value, count: int, *, support_vectors: Floats = (), kernel_type: str = "LINEAR", kernel_params: Floats = ()
) -> Value:
    """Compute the kernel of each row with each of `count` support vectors."""
    vectors, (gamma, shift, degree) = _matrix(support_vectors, count, x), kernel_params or (0.0, 0.0, 0.0)
    kernels = {
        "LINEAR": lambda: matmul(x, vectors),
        "POLY": lambda: power(matmul(x, vectors) * gamma + shift, degree),
        "SIGMOID": lambda: apply(Fn.TANH, matmul(x, vectors) * gamma + shift),
        "RBF": lambda: apply(Fn.EXP, squared_distances(x, vectors) * -gamma),
    }
    result: Value = choose("kernel_type", kernel_type, kernels)()
    return result


@operator("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    one_class: bool = False,
    post_transform: str = "NONE",
    **attributes: Annotated[Any, _kernel],
) -> Value:
    x = _rows_or_one(x)
    score = _affine(_kernel(x, n_supports, **attributes) if n_supports else x, coefficients, rho, 1)
    return cast(where(score > 0, 1, -1) if one_class else transformed(score, post_transform), F32)


@operator("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    vectors_per_class: Ints = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
    **attributes: Annotated[Any, _kernel],
) -> tuple[Value, Value]:
    """Every pair of classes has a score, and the class that wins the most pairs is chosen."""
    x, labels, count = _rows_or_one(x), labels_of(classlabels_ints, classlabels_strings), len(classlabels_ints)
    if not vectors_per_class:
        scores = _affine(x, coefficients, rho[:1], count)
        return best_label(labels, scores), cast(transformed(scores, post_transform), F32)
    pairs, starts = list(combinations(range(count), 2)), list(accumulate(vectors_per_class, initial=0))
    if len(vectors_per_class) != count or len(rho) != len(pairs):
        raise ModelError(f"its vectors_per_class and rho do not fit {count} classes")
    listed, weights = np.reshape(coefficients, (count - 1, starts[-1])), np.zeros((len(pairs), starts[-1]))
    for row, (i, j) in zip(weights, pairs):  # A class's vectors have a row of coefficients for each other class.
        row[starts[i] : starts[i + 1]] = listed[j - 1, starts[i] : starts[i + 1]]
        row[starts[j] : starts[j + 1]] = listed[i, starts[j] : starts[j + 1]]
    scores = _affine(_kernel(x, starts[-1], **attributes), weights.ravel().tolist(), rho, len(pairs))
    meetings = np.zeros((count, count), I64)
    meetings[np.triu_indices(count, 1)] = np.arange(len(pairs))

    def tournament(for_first: Value) -> Value:
        """The result is [class, rival, row]. The rows come last, so that they fill the vector lanes."""
        own = take(v.copy(v.move_axis(for_first, 0, 1)), constant(meetings + meetings.T))
        return where(positions(own, 0) < positions(own, 1), own, 1 - own)

    votes = _among_rivals(tournament(cast(scores > 0, F32)))
    chosen = best_label(labels, v.move_axis(votes, 0, 1))
    if prob_a:
        chances = clip(sigmoid(-(scores * constant(prob_a, x.dtype) + constant(prob_b, x.dtype))), 1e-7, 1 - 1e-7)
        scores = v.move_axis(_coupled(tournament(chances)), 0, 1)
    elif count == 2:
        scores = v.concat([-scores, scores], 1)
    return chosen, cast(transformed(scores, post_transform), F32)


def _is_itself(x: Value) -> Value:
    return apply(Fn.EQ, positions(x, 0), positions(x, 1))


def _among_rivals(x: Value) -> Value:
    return reduce(Fn.ADD, where(_is_itself(x), 0, x), 1)


def _coupled(wins: Value) -> Value:
    """Return the chance of each class, from its chances against each rival, by the iteration of Wu, Lin and Weng.

    It minimises p.Qp. Each step improves one class, and a row stops at libsvm's tolerance."""
    count, _, rows = wins.shape
    diagonal = v.copy(_among_rivals((1 - wins) * (1 - wins)))
    q = v.copy(where(_is_itself(wins), diagonal, wins * (wins - 1)))

    def step(iteration: Index, states: Sequence[Value]) -> list[Value]:
        p, going = states
        q_p = reduce(Fn.ADD, q * p, 1)
        excess = reduce(Fn.ADD, p * q_p, 0, keepdims=True) - q_p
        settled = reduce(Fn.MAX, apply(Fn.ABS, excess), 0, keepdims=True) * count < 0.005
        current = loops.counter(iteration % count)
        going = where(settled & (current < 1), 0, going)
        change = where(apply(Fn.EQ, positions(p, 0), current), excess / diagonal * going, 0)
        return [(p + change) / (1 + reduce(Fn.ADD, change, 0, keepdims=True)), going]

    start = [full((count, rows), 1, wins.dtype) / count, full((1, rows), 1, wins.dtype)]
    return loops.repeat(COUPLING_SWEEPS * count, start, step)[0]
