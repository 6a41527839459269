"""Products by Winograd's inner product, which must be as accurate as plain ones or not be used."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from core.differential import NoCache, run

from fusewright.devices import open_device
from fusewright.dtypes import F32
from fusewright.fusion.goal import Goal
from fusewright.graph import constant, placeholder
from fusewright.index import variable
from fusewright.operators.linear import convolve, matmul
from fusewright.runtime.compiler import compile_graph
from fusewright.runtime.loader import Loader
from fusewright.schedules.paired import Paired


def paired_if_possible(x, y, random):
    """The loaded plan, on hardware with spare adders, and whether a kernel of it is paired."""
    cpu = open_device("cpu")
    goal = Goal(replace(cpu.hardware, vector_bytes=32, registers=16, spare_adders=True))

    def choose(problems):
        return [random.choice([s for s in p.schedules if isinstance(s, Paired)] or p.schedules[:1]) for p in problems]

    plan, recipes = compile_graph([x], {"y": y}, cpu, goal, choose)
    return Loader(cpu, NoCache()).load(plan, recipes), any(step.kernel.startswith("paired") for step in plan.steps)


def multiplied(a, b, seed=0):
    x, random = placeholder("x", a.shape, F32), Random(seed)
    loaded, paired = paired_if_possible(x, matmul(x, constant(b.astype(F32))), random)
    return run(loaded.job({}), open_device("cpu"), [a.astype(F32)], random)[0], paired


def exact(a, b):
    return a.astype(F32).astype(float) @ b.astype(F32).astype(float)


ROWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "rectified": lambda rng, shape: rng.normal(size=shape).clip(0),
    "constant": lambda rng, shape: np.full(shape, 1.9),
    "outliers": lambda rng, shape: rng.standard_cauchy(shape),
}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(ROWS)))
def test_rows_and_columns_of_any_scale_keep_float32_accuracy(rng, seed, kind):
    m, k, n = rng.integers(17, 60), 8 * rng.integers(8, 200), rng.integers(96, 150)
    row_scales, column_scales = 10 ** rng.uniform(-15, 15, (m, 1)), 10 ** rng.uniform(-15, 15, n)
    a, b = ROWS[kind](rng, (m, k)) * row_scales, rng.normal(size=(k, n)) * column_scales
    found, paired = multiplied(a, b, seed)
    typical = np.linalg.norm(a, axis=1, keepdims=True) * column_scales
    assert paired
    assert (np.abs(found - exact(a, b)) / typical).max() < 1e-5


def test_zeros_stay_exact_and_a_bad_row_stays_alone(rng):
    a, b = rng.normal(size=(20, 64)), rng.normal(size=(64, 100))
    a[0], a[1, 5], a[2, 9], a[3, 7], b[:, 4] = 0, np.nan, np.inf, 2e38, 0
    found, paired = multiplied(a, b / 100)
    assert paired
    assert not found[0].any()
    assert not found[3:, 4].any()
    assert not np.isfinite(found[1:3]).any()
    np.testing.assert_allclose(found[3] / 2e36, b[7], atol=1e-5)
    np.testing.assert_allclose(found[4:], exact(a[4:], b / 100), atol=1e-6)


@pytest.mark.parametrize("structure", ["faint row", "blocks", "selection"])
def test_weights_that_ignore_a_huge_input_are_multiplied_plainly(rng, structure):
    a, b = rng.normal(size=(20, 128)), rng.normal(size=(128, 128))
    a[:, 0] *= 1e6
    if structure == "faint row":
        b[0] *= 1e-6
    elif structure == "blocks":
        b[:64, 64:] = b[64:, :64] = 0
    else:
        b[:, -1] = np.arange(128) == 1
    found, paired = multiplied(a, b)
    assert not paired
    np.testing.assert_allclose(found[:, -1], exact(a, b)[:, -1], atol=1e-4)


def test_a_strided_convolution_of_any_height(rng):
    torch = pytest.importorskip("torch")
    x, weights = placeholder("x", (1, variable("h", 2, 16, example=9), 11, 8), F32), rng.normal(size=(99, 3, 3, 8))
    y = convolve(x, constant(weights.astype(F32)), stride=(2, 2), padding=[(1, 1)] * 2, dilation=(1, 1))
    loaded, paired = paired_if_possible(x, y, Random(0))
    assert paired
    for height in (2, 9, 16):
        image = rng.normal(size=(1, height, 11, 8)).astype(F32)
        operands = (torch.from_numpy(array).movedim(-1, 1).double() for array in (image, weights))
        expected = torch.nn.functional.conv2d(*operands, stride=2, padding=1).movedim(1, -1)
        (found,) = run(loaded.job({"h": height}), open_device("cpu"), [image], Random(height))
        np.testing.assert_allclose(found, expected, atol=3e-5)
