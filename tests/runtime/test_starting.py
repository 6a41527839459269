"""The short cuts of a cold and of a warm start lead to the same model as the long way."""

import pickle
import time
from functools import cache

import numpy as np
import onnx
import pytest
from onnx_models import floats, parsed

import fusewright as fw
from fusewright.compiler import observers, writers, writing
from fusewright.frontends import snapshot

LAYER = "(float[n, 24] x) => (float[n, 40] y) { y = MatMul(x, w) }"


def tower(weights):
    """Each layer has a kernel of its own."""
    sketch = fw.Sketch()
    x = sketch.input("x", ("rows", 3))
    for w in weights:
        x = fw.tanh(x @ w)
    sketch.output("y", x)
    return sketch.compile(device="cpu", sizes="any", fuse=False)


def plans(model):
    return [variant.plan.encode() for variant in model._dispatcher.variants]


def test_other_processes_write_the_same_kernels(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_BYTES", "0")
    monkeypatch.setattr(observers, "_observers", [])
    weights = [floats(3, 70), floats(70, 90), floats(90, 5)]  # One is too large to be sent.
    monkeypatch.setattr(writers, "FEW_KERNELS", 1000)
    at_home = plans(tower(weights))
    monkeypatch.setattr(writers, "FEW_KERNELS", 0)
    monkeypatch.setattr(writers, "count", lambda: 2)
    monkeypatch.setattr(writers, "_processes", cache(writers._processes.__wrapped__))
    monkeypatch.setattr(writing, "write", None)  # This process cannot write any longer.

    def start_and_wait(start=writers.start):
        assert any(start() or time.sleep(0.05) for _ in range(6000))
        return True

    monkeypatch.setattr(writers, "start", start_and_wait)
    model = tower(weights)
    assert plans(model) == at_home
    expected = x = floats(7, 3)
    for w in weights:
        expected = np.tanh(expected @ w)
    np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-4)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_file_that_the_cache_knows_is_parsed_only_for_new_sizes(folder, tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(snapshot, "KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(snapshot, "HASHED_BYTES", 1000)
    for w in (floats(24, 40), floats(24, 40)):  # The second file replaces the first.
        onnx.save(parsed(LAYER, w=w), path := tmp_path / "model.onnx")
        (first := fw.load(path, device="cpu")).run({"x": (x := floats(5, 24))})
        second = fw.load(path, device="cpu")
        np.testing.assert_allclose(second.run({"x": x})["y"], x @ w, atol=1e-4)
        assert (second.inputs, second.outputs, second.source._source) == (first.inputs, first.outputs, None)
        for model in (second, pickle.loads(pickle.dumps(second))):
            np.testing.assert_allclose(model.run({"x": x[:2]})["y"], x[:2] @ w, atol=1e-4)
