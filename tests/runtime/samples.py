"""Small models with known answers, for tests of what surrounds the kernels."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose  # If a thread were still importing it, a forked child would wait for good.

import fusewright as fw

FULL = bool(os.environ.get("FUSEWRIGHT_FULL_TESTS"))
WEIGHTS = np.random.default_rng(0).normal(0, 0.3, (24, 40)).astype(np.float32)


def layers(rows="rows", weights=WEIGHTS, **options):
    """Two kernels, with an intermediate tensor between them."""
    sketch = fw.Sketch()
    hidden = fw.relu(sketch.input("x", (rows, 24)) @ weights + sketch.input("c", (rows, 40)))
    sketch.output("y", hidden - fw.flip(hidden, axis=0) * 2)
    return sketch.compile(**{"device": "cpu"} | options)


def feed(rows, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=(rows, 24)).astype(np.float32),
        "c": random.normal(size=(rows, 40)).astype(np.float32),
    }


def assert_answer(found, inputs, weights=WEIGHTS):
    hidden = np.maximum(inputs["x"].astype(np.float64) @ weights + inputs["c"], 0)
    assert_allclose(found, hidden - hidden[::-1] * 2, rtol=1e-5, atol=1e-5)


def assert_works(model, rows=300, seed=0, weights=WEIGHTS):
    inputs = feed(rows, seed)
    assert_answer(model.run(inputs)["y"], inputs, weights)
    return model


def start(script, **environment):
    """A fresh interpreter that has this module's names."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", f"from runtime.samples import *\n{script}"]
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def output_of(process):
    """The limit only turns a hang into a failure."""
    try:
        out, errors = process.communicate(timeout=3600 if FULL else 300)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return out.strip()
