"""Whatever happens to a model's files, its results are those of the bytes that were loaded, or a ModelError."""

import gc
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_models import parsed

import fusewright as fw
from fusewright import system
from fusewright.frontends import snapshot

PRODUCT = "(float[n, 300] x) => (float[n, 300] y) { y = MatMul(x, w) }"
IN_PIECES = """(float[n, 300] x) => (float[m, 300] y) {
    total = ReduceSum<keepdims=0>(x, axis)
    chosen = Cast<to=9>(total)
    rows = Compress<axis=0>(x, chosen)
    y = MatMul(rows, w)
}"""

pytestmark = pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])


@pytest.fixture(autouse=True)
def large_files(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "KEPT_BYTES", 1000)
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))


def written(folder, value, external, text=PRODUCT):
    """The model, and the file that holds its weights. All have the same date, as in a reproducible build."""
    folder.mkdir()
    model = parsed(text, w=np.full((300, 300), value, np.float32), axis=np.array([1]))
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="data")
    os.utime(weights := folder / ("data" if external else "model.onnx"), (1, 1))
    return folder / "model.onnx", weights


def weight_of(model, rows=1):
    return model.run({"x": np.ones((rows, 300), np.float32)})["y"][0, 0] / 300


@pytest.mark.parametrize("text", [PRODUCT, IN_PIECES], ids=["one graph", "pieces"])
@pytest.mark.parametrize("cut", [False, True], ids=["copied over", "cut short"])
def test_an_overwritten_file_reaches_neither_results_nor_the_cache(tmp_path, external, text, cut):
    (path, weights), (twin, _), (_, others) = (
        written(tmp_path / name, value, external, text) for name, value in [("a", 1), ("b", 1), ("c", 2)]
    )
    model = fw.load(path, device="cpu")
    weights.write_bytes(b"failed download") if cut else shutil.copy2(others, weights)
    for use in (weight_of, lambda model: weight_of(pickle.loads(pickle.dumps(model)))):
        if system.CAN_REPLACE_OPEN_FILES:
            with pytest.raises(fw.ModelError, match="overwritten"):
                use(model)
        else:
            assert use(model) == 1
    assert weight_of(fw.load(twin, device="cpu")) == 1
    assert cut or weight_of(fw.load(path, device="cpu")) == 2


@pytest.mark.parametrize("event", ["touched", "replaced", "deleted"])
def test_a_model_outlives_what_leaves_its_bytes_alone(tmp_path, external, event):
    (path, weights), (_, others) = written(tmp_path / "a", 1, external), written(tmp_path / "b", 2, external)
    model = fw.load(path, device="cpu")
    {"touched": weights.touch, "replaced": lambda: others.replace(weights), "deleted": weights.unlink}[event]()
    assert weight_of(model) == 1


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_file_that_changes_while_it_is_read(tmp_path, external, overwritten, monkeypatch):
    (path, weights), (_, others) = written(tmp_path / "a", 1, external), written(tmp_path / "b", 2, external)
    read_at, events = system.read_at, [others.read_bytes() if overwritten else weights.read_bytes()]

    def interrupted(file, memory, offset):
        if offset and memory.nbytes and events:
            weights.write_bytes(events.pop())
        return read_at(file, memory[:100_000], offset)

    monkeypatch.setattr(system, "read_at", interrupted)
    if overwritten:
        with pytest.raises(fw.ModelError, match="overwritten"):
            fw.load(path, device="cpu")
    else:
        assert weight_of(fw.load(path, device="cpu")) == 1


@pytest.mark.skipif(not system.CAN_REPLACE_OPEN_FILES, reason="the files are closed, and so kept in memory")
def test_the_original_weights_leave_memory_after_compiling(tmp_path, external):
    path, _ = written(tmp_path / "a", 1, external)
    tracemalloc.start()
    try:
        assert weight_of(model := fw.load(path, device="cpu")) == 1
        gc.collect()
        large = [trace.size for trace in tracemalloc.take_snapshot().traces if trace.domain and trace.size > 300_000]
    finally:
        tracemalloc.stop()
    assert model and len(large) == 1  # That is the packed weight.
