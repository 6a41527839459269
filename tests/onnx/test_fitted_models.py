"""Real exports of scikit-learn and XGBoost, against onnxruntime and the libraries' own predictions."""

import warnings

import numpy as np
import pytest
from onnx import helper, save
from onnx_models import FULL, assert_like_onnxruntime, assert_same, floats, only_in_full, reference_session

import fusewright as fw
from fusewright.cli import main
from fusewright.onnxruntime import InferenceSession

to_onnx = pytest.importorskip("skl2onnx").to_onnx

from sklearn import (  # noqa: E402
    ensemble,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline  # noqa: E402

f32 = np.float32

# Each with its number of classes, or 0 for a regression.
ESTIMATORS = {
    "forest": (ensemble.RandomForestClassifier(5, random_state=0), 4),
    "forest of two classes": (ensemble.ExtraTreesClassifier(3, random_state=0), 2),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=4), 3),
    "boosting of two classes": (ensemble.GradientBoostingClassifier(n_estimators=4), 2),
    "scaled logistic": (make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), 3),
    "imputed ridge": (make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), linear_model.Ridge()), 0),
    "support vectors of two classes": (svm.SVC(kernel="poly"), 2),
    "support vector regression": (svm.SVR(kernel="sigmoid"), 0),
}
if FULL:
    ESTIMATORS |= {
        "support vectors with chances": (svm.SVC(probability=True, random_state=0), 3),
        "histograms": (ensemble.HistGradientBoostingRegressor(max_iter=5), 0),
        "bins": (make_pipeline(preprocessing.KBinsDiscretizer(encode="onehot-dense"), svm.LinearSVR()), 0),
        "neighbours": (neighbors.KNeighborsClassifier(), 3),
        "outliers": (svm.OneClassSVM(), 0),
    }


def fitted(estimator, classes, missing=False):
    x = floats(200, 5)
    y = x[:, 0] * x[:, 1] + x[:, 2]
    y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(with_gaps(x) if missing else x, y)


def with_gaps(x):
    return np.where(floats(*x.shape) > 1, np.nan, x)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_exports_of_scikit_learn(name):
    estimator, classes = ESTIMATORS[name]
    with warnings.catch_warnings(action="ignore"):
        model = to_onnx(fitted(estimator, classes), floats(1, 5), options={"zipmap": False} if classes else None)
    assert_like_onnxruntime("cpu", model, {"X": with_gaps(floats(70, 5)) if "imputed" in name else floats(70, 5)})


@pytest.mark.parametrize("classes", [2, *(pytest.param(n, marks=only_in_full) for n in (0, 3))])
def test_exports_of_xgboost(classes):
    xgboost, convert_xgboost = pytest.importorskip("xgboost"), pytest.importorskip("onnxmltools").convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    kind = xgboost.XGBClassifier if classes else xgboost.XGBRegressor
    estimator, x = fitted(kind(n_estimators=6, max_depth=4, n_jobs=1), classes, missing=True), with_gaps(floats(70, 5))
    model = convert_xgboost(estimator, initial_types=[("X", FloatTensorType([None, 5]))])
    first, *_ = assert_like_onnxruntime("cpu", model, {"X": x}).run({"X": x}).values()
    np.testing.assert_allclose(first.ravel(), estimator.predict(x), atol=1e-5)


def test_maps_of_chances_come_as_a_matrix():
    estimator, x = fitted(linear_model.LogisticRegression(), 3), floats(9, 5)
    loaded = fw.load(to_onnx(estimator, x), device="cpu")
    assert_same(loaded.run({"X": x})["output_probability"], estimator.predict_proba(x).astype(f32))
    assert loaded.outputs["output_probability"].shape[1] == 3


def test_in_place_of_onnxruntime_they_come_as_maps():
    model, feed = to_onnx(linear_model.LogisticRegression().fit(x := floats(4, 2), [7, 1, 7, 1]), x), {"X": x}
    ours, theirs = InferenceSession(model.SerializeToString()), reference_session(model)
    assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
    for found, expected in zip(ours.run(None, feed)[1], theirs.run(None, feed)[1], strict=True):
        assert found == pytest.approx(expected, abs=1e-6)


LABELLED = {
    "linear": (linear_model.LogisticRegression(), 2),
    "forest": (ensemble.RandomForestClassifier(3, max_depth=3), 3),
    "neighbours": (neighbors.KNeighborsClassifier(), 3),
}
if FULL:
    LABELLED |= {
        "forest of two classes": (ensemble.RandomForestClassifier(3), 2),
        "boosting": (ensemble.GradientBoostingClassifier(n_estimators=3), 2),
        "support vectors": (svm.SVC(), 3),
        "linear support vectors": (svm.LinearSVC(), 2),
        "ridge": (linear_model.RidgeClassifier(), 3),
        "Bayes": (naive_bayes.GaussianNB(), 3),
        "perceptrons": (neural_network.MLPClassifier(8), 3),
        "votes": (
            ensemble.VotingClassifier([("a", naive_bayes.GaussianNB())], voting="soft", flatten_transform=False),
            3,
        ),
        "bags": (ensemble.BaggingClassifier(n_estimators=3), 3),
        "AdaBoost": (ensemble.AdaBoostClassifier(n_estimators=3), 3),
        "one against the rest": (multiclass.OneVsRestClassifier(linear_model.LogisticRegression()), 3),
    }


def labelled(estimator, classes):
    x = floats(60, 4)
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x, np.array(["setosa", "größer", 'a "b"'])[x[:, :classes].argmax(1)])
        return to_onnx(estimator, x[:1])


@pytest.mark.parametrize("name", LABELLED)
def test_labels_that_are_strings(name):
    model, feed = labelled(*LABELLED[name]), {"X": floats(20, 4)}
    ours, theirs = InferenceSession(model.SerializeToString()), reference_session(model)
    assert [(x.type, x.shape) for x in ours.get_outputs()] == [(x.type, x.shape) for x in theirs.get_outputs()]
    (labels, scores), expected = ours.run(None, feed), theirs.run(None, feed)
    assert labels.dtype == object and labels.tolist() == expected[0].tolist()
    for found, wanted in zip(scores, expected[1], strict=True):
        assert found == pytest.approx(wanted, abs=1e-5)
    assert next(iter(ours.model.run(feed).values())).tolist() == labels.tolist()


def test_labels_outlast_the_cache_and_the_command_checks_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feed = labelled(*LABELLED["linear"]), {"X": floats(9, 4)}
    save(model, "model.onnx")
    expected = reference_session(model).run(["output_label"], feed)[0].astype(str)
    for _ in range(2):
        assert fw.load("model.onnx", device="cpu").run(feed)["output_label"].tolist() == expected.tolist()
    np.savez("inputs.npz", **feed)
    for status, labels in enumerate([expected, np.char.upper(expected)]):
        np.savez("expected.npz", output_label=labels)
        assert main(["check", "model.onnx", "--device=cpu", "--inputs=inputs.npz", "--expected=expected.npz"]) == status


def test_strings_are_not_computed_with_nor_written_in_place():
    model, x = labelled(*LABELLED["linear"]), floats(3, 4)
    with pytest.raises(fw.InputError, match="holds strings"):
        fw.load(model, device="cpu").run({"X": x}, out={"output_label": np.zeros(3, np.int64)})
    model.graph.node.append(helper.make_node("Equal", ["output_label"] * 2, ["same"]))
    with pytest.raises(fw.UnsupportedError, match=r"Equal.* is given the strings"):
        fw.load(model, extra_outputs=["same"])
