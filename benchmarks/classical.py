"""Exports of scikit-learn and XGBoost on one thread beside onnxruntime, for one row, a few and a thousand.

python -m benchmarks.classical [FOLDER]    # keeps the exported models there
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import fusewright as fw
from benchmarks.operators import TURNS, seconds

FEATURES = 20
random = np.random.default_rng(0)


def exports() -> Iterator[tuple[str, onnx.ModelProto]]:
    import xgboost
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, pipeline, preprocessing, svm, tree

    x = random.standard_normal((3000, FEATURES), np.float32)
    y = x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2]) + 0.3 * x[:, 3:].sum(1) + 0.3 * random.standard_normal(len(x))
    classes = np.digitize(y, [-1.5, -0.5, 0.5, 1.5])
    scaled = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    for name, estimator in {
        "scaler and logistic regression": scaled.fit(x, classes),
        "support vectors": svm.SVC().fit(x[:1000], classes[:1000]),
        "support vectors with chances": svm.SVC(probability=True, random_state=0).fit(x[:1000], classes[:1000]),
        "one tree": tree.DecisionTreeClassifier(random_state=0).fit(x, classes),
        "random forest": ensemble.RandomForestClassifier(50, random_state=0).fit(x, classes),
    }.items():
        yield name, to_onnx(estimator, x[:1], options={"zipmap": False})
    yield "histogram boosting", to_onnx(ensemble.HistGradientBoostingRegressor().fit(x, y), x[:1])
    declared = [("X", FloatTensorType([None, FEATURES]))]
    yield "XGBoost", convert_xgboost(xgboost.XGBClassifier(n_jobs=1).fit(x, y > 0), initial_types=declared)


def compare(path: Path, rows: int) -> str:
    """Each call has new rows, as a server's would: a processor learns the branches that the same ones take."""
    feeds = cycle([{"X": x} for x in random.standard_normal((20_000 // rows, rows, FEATURES), np.float32)])
    options, feed = onnxruntime.SessionOptions(), next(feeds)
    options.intra_op_num_threads = 1
    ours, theirs = fw.load(path, device="cpu", threads=1), onnxruntime.InferenceSession(path, options)
    for found, expected in zip(ours.run(feed).values(), theirs.run(None, feed), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    turns = [
        (seconds(lambda: ours.run(next(feeds))), seconds(lambda: theirs.run(None, next(feeds)))) for _ in range(TURNS)
    ]
    own, other = np.min(turns, 0)
    return f"{own * 1e6:8.1f} us {other / own:5.2f}x"


def main(folder: Path) -> None:
    if not any(folder.glob("*.onnx")):
        for name, model in exports():
            onnx.save(model, folder / f"{name}.onnx")
    for path in sorted(folder.glob("*.onnx")):
        print(f"{path.stem:32}", *(compare(path, rows) for rows in (1, 10, 1000)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
