"""What the models of `ai.onnx.ml` have in common: rows of features in, and scores and labels out."""

import math
from collections.abc import Callable

from fusewright.dtypes import F32, F64, I64
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.registry import Ints, Texts, choose
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.graph import views as v
from fusewright.operators.activations import sigmoid
from fusewright.operators.elementwise import sign, where
from fusewright.operators.indexing import arg_reduce, take
from fusewright.operators.reductions import softmax


def as_real(x: Value) -> Value:
    return x if x.dtype == F64 else cast(x, F32)


def as_rows(x: Value) -> Value:
    """A vector is the features of one row."""
    if x.rank not in (1, 2):
        raise ModelError(f"its input {x} must be rows of features")
    return as_real(x if x.rank == 2 else v.expand_dims(x, 0))


def _probit(p: Value) -> Value:
    """Compute the normal distribution's quantiles by Winitzki's approximation of erf's inverse, as onnxruntime does."""
    x, a = 2 * p - 1, 0.147
    log = apply(Fn.LOG, (1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    return sign(x) * apply(Fn.SQRT, 2 * (apply(Fn.SQRT, middle * middle - log / a) - middle))


TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "SOFTMAX": softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": lambda x: softmax(where(apply(Fn.ABS, x) > 1e-7, x, -math.inf)),
    "PROBIT": _probit,
}


def transformed(scores: Value, post_transform: str) -> Value:
    result: Value = choose("post_transform", post_transform, TRANSFORMS)(scores)
    return result


def labels_of(numbers: Ints, strings: Texts) -> Value:
    if strings:  # Everywhere else, `with_numbered_labels` has replaced them.
        raise UnsupportedError("labels that are strings are not implemented within a loop or a branch")
    if not numbers:
        raise ModelError("it has no class labels")
    return constant(numbers, I64)


def best_label(labels: Value, scores: Value) -> Value:
    return take(labels, arg_reduce(Fn.MAX, scores, 1))


def two_classes(labels: Value, score: Value, post_transform: str, threshold: float, total: int) -> tuple[Value, Value]:
    """Labels and scores from a column that speaks for the second of two classes. The first gets the rest of `total`."""
    chosen = take(labels, cast(v.squeeze(score, 1) > threshold, I64))
    return chosen, cast(transformed(v.concat([total - score, score], 1), post_transform), F32)
