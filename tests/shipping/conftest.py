from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx_models import parsed

from fusewright.cli import main

LAYERS = """(float[rows, 8] x, float[rows, 4] c) => (float[rows, 4] y) {
    [product] p = MatMul(x, w)
    [sum] s = Add(p, c)
    [squash] t = Tanh(s)
    [mix] q = MatMul(t, v)
    [last] y = Relu(q)
}"""


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def layers(tmp_path, rng):
    """A file with two dense layers and an open number of rows."""
    weights = {"w": rng.normal(size=(8, 4)).astype(np.float32), "v": rng.normal(size=(4, 4)).astype(np.float32)}
    onnx.save(parsed(LAYERS, **weights), tmp_path / "layers.onnx")
    return tmp_path / "layers.onnx"


@pytest.fixture
def feed(rng):
    return lambda rows=3: {"x": rng.normal(size=(rows, 8)).astype("f4"), "c": rng.normal(size=(rows, 4)).astype("f4")}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in the test's own folder; on the CPU, unless it names a device."""
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments):
        on_cpu = ["--device", "cpu"] if command in ("run", "bench", "explain", "check", "compile") else []
        try:
            status = main([command, *on_cpu, *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    return run
