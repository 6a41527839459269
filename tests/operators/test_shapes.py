import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import run

import fusewright as fw

X = np.random.default_rng(0).permutation(120).reshape(2, 3, 4, 5).astype(np.float32) - 60
PICKS = np.array([[2, 0], [-1, 1]])

# Each is run with `xp` as NumPy and as Fusewright.
REARRANGEMENTS = [
    lambda xp, x: x[1, ::-1, 1:-1, -9:9:2],
    lambda xp, x: x[..., None, 3:0:-2],
    lambda xp, x: x[:, 5:, -2],
    lambda xp, x: x[:, PICKS],
    lambda xp, x: x[1, :, PICKS, 1:],
    lambda xp, x: x[:, PICKS, [0, 3]],
    lambda xp, x: x[:, [1, 0], :, [4, 2]],
    lambda xp, x: x.T + x.mT.T[:1, :1],
    lambda xp, x: xp.reshape(xp.permute_dims(x, (2, 0, 3, 1)), (-1, 15)),
    lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=(0, -1)), axis=0),
    lambda xp, x: xp.broadcast_to(x[:, :1], (3, 2, 6, 4, 5)),
    lambda xp, x: xp.broadcast_arrays(x[0, 0, 0], x[:, :, :1, :1])[0],
    lambda xp, x: xp.concat([x, x[:, :0], x[:, 1:] * 2], axis=1),
    lambda xp, x: xp.concat([x[0], x[1, 1]], axis=None),
    lambda xp, x: xp.stack(xp.unstack(x, axis=2)[::-1], axis=-1),
    lambda xp, x: xp.flip(x, axis=(0, 3)),
    lambda xp, x: xp.roll(x, (1, -7), axis=(1, 3)) + xp.roll(x, 11),
    lambda xp, x: xp.tile(x[0, 0], (2, 1, 3)),
    lambda xp, x: xp.repeat(x, 3, axis=2),
    lambda xp, x: xp.tril(x, k=1) + xp.triu(x, k=-1),
    lambda xp, x: xp.take(x, PICKS, axis=-1),
    lambda xp, x: xp.take_along_axis(x, PICKS.reshape(2, 1, 2, 1), axis=2),
    lambda xp, x: xp.diff(x, axis=2, n=2),
    lambda xp, x: xp.pad(x, 1),
    lambda xp, x: xp.pad(x, (2, 1), mode="edge"),
    lambda xp, x: xp.pad(x, [(0, 0), (1, 2), (9, 0), (0, 3)], mode="reflect"),
    lambda xp, x: xp.pad(x, [(0, 5), (1, 2), (9, 0), (0, 3)], mode="symmetric"),
    lambda xp, x: xp.pad(x, [(0, 0), (7, 2), (0, 0), (0, 3)], mode="wrap"),
    lambda xp, x: x * xp.eye(4, 5, k=1, dtype="float32") + xp.arange(9, -1, -2, dtype="float32"),
    lambda xp, x: x + xp.linspace(-1, 2, 5, dtype=xp.float32),
    lambda xp, x: x * xp.linspace(0, 1, 4, endpoint=False, dtype=xp.float32)[:, xp.newaxis],
    lambda xp, x: xp.stack(xp.meshgrid(x[0, 0, 0], x[0, 0, :, 0], x[0, :, 0, 0])),
    lambda xp, x: xp.stack(xp.meshgrid(x[0, 0, 0], x[0, 0, :, 0], indexing="ij")),
    lambda xp, x: xp.full_like(x, 3) + xp.ones((4, 1), dtype="float32") + xp.zeros_like(x),
]

REDUCTIONS = [
    lambda xp, x: xp.sum(x, axis=(0, 2), keepdims=True),
    lambda xp, x: xp.sum(x > 0),
    lambda xp, x: xp.prod(x, axis=1),
    lambda xp, x: xp.max(x, axis=-1) - xp.min(x),
    lambda xp, x: xp.mean(x, axis=1),
    lambda xp, x: xp.var(x + 1e4, axis=(2, 3), correction=1),
    lambda xp, x: xp.std(x, axis=0),
    lambda xp, x: xp.all(x > -50, axis=3) ^ xp.any(x > 50, axis=3),
    lambda xp, x: xp.count_nonzero(x // 20, axis=2),
    lambda xp, x: xp.argmax(x // 30, axis=2),
    lambda xp, x: xp.argmin(x, keepdims=True),
    lambda xp, x: xp.argmax(xp.where(x > 40, float("nan"), x), axis=-1),
    lambda xp, x: xp.cumulative_sum(x, axis=2, include_initial=True),
    lambda xp, x: xp.cumulative_prod(x[0, 0, 0]),
    lambda xp, x: xp.sort(x, axis=1),
    lambda xp, x: xp.argsort(x // 30, axis=-1, stable=True),
    lambda xp, x: xp.vecdot(x, x[0], axis=-2),
    lambda xp, x: xp.tensordot(x, x[0].T, axes=([1, 3], [2, 0])),
]


def test_rearrangements_match_numpy(device):
    found = run(lambda x: [case(fw, x) for case in REARRANGEMENTS[:: 1 if device == "cpu" else 4]], X, device=device)
    for number, (case, result) in enumerate(zip(REARRANGEMENTS[:: 1 if device == "cpu" else 4], found)):
        assert_array_equal(result, case(np, X), f"case {number}", strict=True)


def test_reductions_match_numpy():
    found = run(lambda x: [case(fw, x) for case in REDUCTIONS], X)
    for number, (case, result) in enumerate(zip(REDUCTIONS, found)):
        assert_allclose(result, case(np, X), rtol=1e-5, err_msg=f"case {number}", strict=True)


def test_norms_are_one_kernel_each(device, rng):
    x, scale = rng.normal(100, 1, (5, 37)).astype(np.float32), rng.normal(size=37)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale + 1
    assert_allclose(run(lambda t: fw.layer_norm(t, scale, 1.0), x, device=device, kernels=1), expected, atol=1e-4)
    expected = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * scale
    assert_allclose(run(lambda t: fw.rms_norm(t, scale), x, device=device, kernels=1), expected, rtol=1e-6)


def test_symbolic_sizes_take_part_in_shapes_and_arithmetic(rng):
    def function(xp, x):
        n = x.shape[0]
        ramp = xp.arange(n - 1, dtype="float32") + xp.linspace(-1, 3, n - 1, dtype="float32")
        return xp.reshape(xp.roll(x, 1, axis=0), (n * 2, 3))[1:-1:2, 1][::-1] / n + ramp

    sketch = fw.Sketch()
    x = sketch.input("x", ("n", 6))
    assert x.shape == ("n", 6)
    sketch.output("y", function(fw, x))
    model = sketch.compile(device="cpu")
    for n in (5, 1, 2, 7, 8, 9):
        array = rng.normal(size=(n, 6)).astype(np.float32)
        assert_allclose(model.run({"x": array})["y"], function(np, array), rtol=1e-6)


def test_a_shape_that_is_read_while_sizes_are_open_holds_for_all_of_them():
    sketch = fw.Sketch()
    x, other = sketch.input("x", ("n",)), sketch.input("other", ("m",))
    pooled = fw.pool2d(x[None, :, None, None], "max", 1, stride=3, rounding="ceil")[0, :, 0, 0]
    for number, y in enumerate([x[:5], x[2:], x[-4:-1:2], x[:2:-1], other + x, pooled]):
        sketch.output(str(number), fw.full_like(y, y.shape[0]))
    model = sketch.compile(device="cpu")
    for n in (1, 3, 8):
        for y in model.run({"x": np.ones(n), "other": np.ones(1)}).values():
            assert (y == len(y)).all()


def test_an_index_out_of_range_is_an_input_error(device):
    with pytest.raises(fw.InputError, match="out of range"):
        run(lambda x, i: x[i], X, np.int64([0, 2]), device=device)
