"""The operators of `ai.onnx.ml` that prepare numeric features and name results."""

import math

import numpy as np

from fusewright.dtypes import F32, I32, I64, Array, is_float
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.ops.ml_scores import as_real
from fusewright.frontends.onnx.registry import Floats, Ints, Texts, choose, moot, operator
from fusewright.frontends.onnx.tensors import StoredTensor
from fusewright.functions import Fn
from fusewright.graph import Value, apply, cast, constant
from fusewright.graph import views as v
from fusewright.index import equal, volume
from fusewright.operators.elementwise import is_nan, where
from fusewright.operators.indexing import take
from fusewright.operators.reductions import reduce
from fusewright.operators.selection import one_hot
from fusewright.operators.sorting import ordered_integers
from fusewright.operators.trees import keys_of


@operator("ai.onnx.ml.Scaler")
def scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    return cast((as_real(x) - constant(offset, F32)) * constant(scale, F32), F32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    """A row whose norm is 0 stays as it is."""
    real = as_real(x)
    fn, terms = choose(
        "norm", norm, {"MAX": (Fn.MAX, real), "L1": (Fn.ADD, apply(Fn.ABS, real)), "L2": (Fn.ADD, real * real)}
    )
    total = reduce(fn, terms, -1, keepdims=True)
    return cast(where(apply(Fn.EQ, total, 0), real, real / (apply(Fn.SQRT, total) if norm == "L2" else total)), F32)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return cast(x > threshold, x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    old, new = (
        (replaced_value_float, imputed_value_floats)
        if is_float(x.dtype)
        else (replaced_value_int64, imputed_value_int64s)
    )
    if not new:
        raise ModelError(f"it has no values to impute in {x}")
    return where(is_nan(x) if math.isnan(old) else apply(Fn.EQ, x, old), constant(new, x.dtype), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return take(x if x.rank > 1 else v.expand_dims(x, 0), v.flattened(indices), -1)


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*parts: Value, inputdimensions: Ints) -> Value:
    """Each part is cut to its stated width, or padded with zeros."""
    rows = [v.reshape(x, (x.shape[0], volume(x.shape[1:])) if x.rank > 1 else (1, -1)) for x in parts]
    fitted = [v.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in zip(rows, inputdimensions, strict=True)]
    return v.concat([cast(x, F32) for x in fitted], 1)


def _refuse_strings(*strings: Texts) -> None:
    if any(strings):
        raise UnsupportedError("strings are not implemented; give the categories numbers before exporting the model")


def _places(x: Value, listed: Array) -> Value:
    """Find where each element is in a list, found by a binary search, or the list's length if it is not there."""
    keys, order = np.unique(keys_of(listed.astype(x.dtype)), return_index=True)
    table, wanted, place = constant(keys), ordered_integers(x), constant(0, I32)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        further = apply(Fn.MIN, place + (1 << bit), len(keys) - 1)
        place = where(take(table, further) <= wanted, further, place)
    return where(apply(Fn.EQ, take(table, place), wanted), take(constant(order, I32), place), len(listed))


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Value, *, cats_int64s: Ints = (), cats_strings: Texts = (), zeros: bool = True) -> Value:
    """Unless it gives `zeros`, an unknown category is reported as an index out of range."""
    _refuse_strings(cats_strings)
    places = _places(cast(x, I64), np.array(cats_int64s, I64))
    return cast(one_hot(places if zeros else take(constant(range(len(cats_int64s))), places), len(cats_int64s)), F32)


@operator("ai.onnx.ml.LabelEncoder", since=2)
@moot(default_string="`with_numbered_labels` has made an integer of it")
def label_encoder(
    x: Value,
    *,
    keys_int64s: Ints = (),
    keys_floats: Floats = (),
    keys_strings: Texts = (),
    keys_tensor: StoredTensor | None = None,
    values_int64s: Ints = (),
    values_floats: Floats = (),
    values_strings: Texts = (),
    values_tensor: StoredTensor | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: StoredTensor | None = None,
) -> Value:
    _refuse_strings(keys_strings, values_strings)
    keys = keys_tensor.array() if keys_tensor else np.array(keys_int64s or keys_floats)
    values = (
        values_tensor.array()
        if values_tensor
        else np.array(values_int64s or values_floats, I64 if values_int64s else F32)
    )
    if keys.shape != values.shape or not keys.size:
        raise ModelError(f"it has {keys.size} keys and {values.size} values")
    default = default_tensor.array() if default_tensor else default_float if is_float(values.dtype) else default_int64
    return take(constant(np.append(values, np.array(default, values.dtype))), _places(x, keys))


@operator("ai.onnx.ml.ZipMap")
def zip_map(scores: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = ()) -> Value:
    """In place of a map from labels to scores for each row, the scores stay a matrix with a column for each label."""
    if not equal(scores.shape[-1], count := len(classlabels_int64s or classlabels_strings)):
        raise ModelError(f"its scores {scores} do not fit its {count} labels")
    return scores
