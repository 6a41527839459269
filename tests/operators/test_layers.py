import itertools
import re

import numpy as np
import pytest
import references
from numpy.testing import assert_allclose, assert_array_equal
from references import BF16, assert_sums_close, run

import fusewright as fw


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def test_the_references_agree_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    f, x, w = torch.nn.functional, rng.normal(size=(2, 9, 8, 4)), rng.normal(size=(6, 2, 3, 2))
    image, filters = (torch.tensor(a).permute(0, 3, 1, 2) for a in (x, w))
    window = {"stride": (2, 3), "padding": ((1, 1), (1, 1))}
    pairs = [
        (
            references.conv2d(x, w, dilation=(2, 1), groups=2, **window),
            f.conv2d(image, filters, None, (2, 3), 1, (2, 1), 2),
        ),
        (
            references.pool2d(x, "max", (2, 3), rounding="ceil", **window),
            f.max_pool2d(image, (2, 3), (2, 3), 1, 1, True),
        ),
        (
            references.pool2d(x, "avg", (4, 3), rounding="ceil", exclude_padding=False, **window),
            f.avg_pool2d(image, (4, 3), (2, 3), 1, True),
        ),
        (references.resize(x, (5, 13), "bilinear", "center"), f.interpolate(image, (5, 13), mode="bilinear")),
    ]
    for ours, theirs in pairs:
        assert_allclose(ours, theirs.permute(0, 2, 3, 1), atol=1e-12)


def test_ceil_rounding(device, rng):
    x, w = normal(rng, 1, 8, 5, 4), normal(rng, 3, 3, 2, 4)
    options = {"stride": (2, 3), "padding": ((0, 0), (1, 2)), "rounding": "ceil"}  # one window more, and one fewer
    kinds = list(itertools.product(["max", "avg", "l2"], [True, False]))

    def layers(t):
        pools = [fw.pool2d(t, kind, (3, 2), exclude_padding=exclude, **options) for kind, exclude in kinds]
        return [fw.conv2d(t, w, **options), fw.depthwise_conv2d(t, w[0], **options), *pools]

    expected = [references.conv2d(x, w, **options), references.depthwise_conv2d(x, w[0], **options)]
    expected += [references.pool2d(x, kind, (3, 2), exclude_padding=exclude, **options) for kind, exclude in kinds]
    for found, wanted in zip(run(layers, x, device=device), expected):
        assert found.shape[1:3] == (4, 2)
        assert_allclose(found, wanted, atol=1e-5)


def test_global_pooling(device, rng):
    x = normal(rng, 2, 3, 9, 7)
    found = run(lambda t: [fw.pool2d(t, kind, layout="NCHW") for kind in ("max", "avg", "l2")], x, device=device)
    over = {"axis": (2, 3), "keepdims": True}
    assert_allclose(found, [x.max(**over), x.mean(**over), np.sqrt((x * x).mean(**over))], atol=1e-6)


def test_a_pad_folds_into_a_convolution_and_layouts_mix(device, rng):
    x, first, second = normal(rng, 1, 7, 6, 8), normal(rng, 8, 3, 3, 8), normal(rng, 4, 8, 2, 2)

    def network(t):
        hidden = fw.conv2d(fw.pad(t, [(0, 0), (1, 0), (0, 2), (0, 0)]), first, padding="same", stride=2)
        return fw.conv2d(fw.permute_dims(hidden, (0, 3, 1, 2)), second, layout="NCHW")

    hidden = references.conv2d(x, first, padding=((1, 1), (0, 3)), stride=(2, 2))
    expected = references.conv2d(hidden, second.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert_allclose(run(network, x, device=device, kernels=2), expected, atol=1e-4)


def test_batch_axes_broadcast_beyond_rank_six(device, rng):
    a, b = normal(rng, 2, 1, 3, 1, 2, 5, 7), normal(rng, 2, 1, 3, 1, 7, 4)
    assert_sums_close(run(fw.matmul, a, b, device=device, kernels=1), np.float64(a) @ b, abs(a) @ abs(b), 7)


def test_gemm(device, rng):
    a, b, c = normal(rng, 2, 5, 7), normal(rng, 7, 6), normal(rng, 6)
    found = run(lambda a, b, c: fw.relu(fw.gemm(a, b, c, alpha=0.5, beta=-2)), a, b, c, device=device, kernels=1)
    assert_allclose(found, np.maximum(0.5 * a @ b - 2 * c, 0), atol=1e-5)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", None), ("uint8", "int32"), ("int64", None)])
def test_integer_products_wrap(device, rng, dtype, out_dtype):
    a, b = (rng.integers(-(2**40), 2**40, shape).astype(dtype) for shape in ((5, 19), (19, 6)))
    found = run(lambda a, b: fw.matmul(a, b, out_dtype=out_dtype), a, b, device=device)
    assert_array_equal(found, np.matmul(a, b, dtype=out_dtype), strict=True)


@pytest.mark.parametrize(("axis", "beta", "log"), [(0, 1, False), (2, -3, True), (-1, 0.5, False)])
def test_softmax_fuses_with_its_neighbours_on_any_axis(device, rng, axis, beta, log):
    x, mask = 50 * normal(rng, 3, 2, 11, 2, 9), normal(rng, 9)
    found = run(lambda t: fw.softmax(t + mask, axis, beta=beta, log=log) * 2, x, device=device, kernels=1)
    assert_allclose(found, references.softmax(x + mask, axis, beta, log) * 2, rtol=1e-4, atol=1e-4 if log else 1e-30)


FORMATS = ["OHWI", "OHWIo4", "OHWIo64", "OHWIo8i2", "OHWIo2i8", "OHWIo8i4_bf16"]


@pytest.mark.parametrize("name", FORMATS)
def test_packing_puts_each_weight_where_the_format_says(rng, name):
    w, (v, b) = normal(rng, 11, 2, 3, 5), [*map(int, re.findall(r"[oi](\d+)", name)), 1, 1][:2]
    packed = fw.pack_weights(w, name)
    assert packed.shape == (-(-11 // v) * v, 2, 3, -(-5 // b) * b) and (packed.dtype == BF16) == name.endswith("bf16")
    memory = packed.reshape(-1, 2, 3, packed.shape[3] // b, v, b)
    for o, h, x, i in np.ndindex(w.shape):
        assert memory[o // v, h, x, i // b, o % v, i % b] == w[o, h, x, i].astype(packed.dtype)
    assert np.count_nonzero(packed) == w.size


@pytest.mark.parametrize("name", [None, "OHWIo2i8", "OHWIo8i4_bf16"])
def test_packed_weights_are_read_in_place_on_every_run(device, rng, name):
    x, shape, sketch = normal(rng, 1, 20, 20, 13), (19, 3, 3, 13), fw.Sketch()
    name = name or fw.weight_format(x.shape, shape, "float32", device=device, padding=1)
    packed = fw.pack_weights(np.zeros(shape, np.float32), name)
    w = sketch.input("w", packed.shape, packed.dtype)
    sketch.output("y", fw.conv2d(sketch.input("x", x.shape), w, stride=2, weight_format=name, out_channels=19))
    model = sketch.compile(device=device)
    assert all(aux.shape[:3] == x.shape[:3] for aux in model.plan().auxiliary)  # at most the image is rearranged
    for weights in (normal(rng, *shape), normal(rng, *shape)):
        found = references.run_guarded(model, {"x": x, "w": fw.pack_weights(weights, name)})["y"]
        a, b = x.astype(packed.dtype), weights.astype(packed.dtype)
        assert found.dtype == np.float32
        assert_sums_close(found, *(references.conv2d(p, q, stride=(2, 2)) for p, q in ((a, b), (abs(a), abs(b)))), 117)


def test_some_convolutions_have_no_fixed_format():
    assert fw.weight_format((1, 8, 8, 4), (4, 3, 3, 4), "int32", device="cpu") is None
    assert fw.weight_format((1, 8, 8, 4), (4, 3, 3, 2), "float32", device="cpu", groups=2) is None
    with pytest.raises(fw.ModelError, match="not a weight format"):
        fw.pack_weights(np.ones((1, 1, 1, 1)), "OHWIo3")


def test_one_huge_feature_spoils_only_the_results_that_weigh_it(device, rng):
    """This rules out the fast products that add activations to weights, or to one another."""
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((128, 256), (256, 256)))
    x[:, 5], x[3, 0], w[5, :40] = 1e6, np.inf, 0
    expected = x.astype(np.float64) @ w
    found = fw.jit(lambda x: x @ w, device=device)(x)
    np.testing.assert_allclose(found[:, :40], expected[:, :40], rtol=1e-5, atol=1e-4)
