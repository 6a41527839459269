"""Convolutions by Winograd's method, against onnxruntime's direct ones."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from core.differential import build, imagined, run
from onnx_models import assert_like_onnxruntime, floats, integers, one_node, parsed, reference_session

import fusewright as fw
from fusewright.devices import open_device
from fusewright.dtypes import F32
from fusewright.fusion.target import Target
from fusewright.graph import constant, placeholder
from fusewright.index import variable
from fusewright.operators.activations import relu
from fusewright.operators.linear import convolve
from fusewright.passes.conv import winograd
from fusewright.passes.conv.minimal_filters import minimal_filter


def assert_accurate(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize(("m", "r", "stride"), [(2, 2, 1), (6, 2, 1), (4, 3, 1), (6, 3, 1), (4, 5, 1), (4, 3, 2)])
def test_the_matrices_make_a_correlation(rng, m, r, stride):
    of_patches, of_filters, of_results = map(np.array, minimal_filter(m, r, stride)[:3])
    pixels, taps = rng.normal(size=stride * (m - 1) + r), rng.normal(size=r)
    found = of_results @ ((of_patches @ pixels) * (of_filters @ taps))
    np.testing.assert_allclose(found, np.correlate(pixels, taps)[::stride], atol=1e-12)


@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_of_any_convolution(monkeypatch, seed):
    random, cpu = Random(seed), open_device("cpu")
    rank, groups = random.choice([1, 1, 2, 2, 3]), random.choice([1, 1, 3])
    taps = [*(random.choice([1, 2, 3, 3, 5]) for _ in range(rank - 1)), random.choice([2, 3, 3, 3, 7])]
    stride = [random.choice([1, 2]) if n in (1, 3) else 1 for n in taps]
    dilation = [random.choice([1, 1, 2, 3]) if s == 1 else 1 for s in stride]
    padding = [(random.randrange(3), random.randrange(3)) for _ in taps]
    sizes = [(n - 1) * d + random.randint(2, (150, 24, 7)[rank - 1]) for n, d in zip(taps, dilation)]
    inputs, outputs = (random.choice([16, 19, 24, 40]) for _ in range(2))
    weights, images = floats(groups * outputs, *taps, inputs), random.choice([1, 2])
    monkeypatch.setattr(winograd, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(winograd, "_seconds", lambda _, axes, __: random.random() + all(x.m == 1 for x in axes))

    first = variable("n", sizes[0], sizes[0] + 9, example=sizes[0]) if seed % 3 == 0 else sizes[0]
    x = placeholder("x", (images, first, *sizes[1:], groups * inputs), F32)
    y = convolve(x, constant(weights), stride=stride, padding=padding, dilation=dilation, groups=groups)
    hardware = replace(imagined(cpu, random), cores=random.choice([1, 1, 2, 132]))
    loaded = build([x], {"y": relu(y + 0.5)}, cpu, Target(hardware), random)
    assert loaded.plan.steps[0].kernel.startswith("winograd") or len(loaded.plan.steps) >= 3
    for extent in (sizes[0], sizes[0] + 7) if seed % 3 == 0 else sizes[:1]:
        image = floats(images, extent, *sizes[1:], groups * inputs)
        attributes = {"strides": stride, "dilations": dilation, "pads": np.ravel(padding, "F").tolist()}
        model, feed = one_node(
            "Conv", np.moveaxis(image, -1, 1), np.moveaxis(weights, -1, 1), group=groups, **attributes
        )
        (expected,) = reference_session(model).run(None, feed)
        (found,) = run(loaded.job({"n": extent}), cpu, [image], random)
        assert_accurate(found, np.maximum(np.moveaxis(expected, 1, -1) + 0.5, 0))


@pytest.mark.parametrize(
    ("extents", "taps", "attributes", "threads"),
    [
        ((45, 50), (3, 3), {"pads": [1] * 4}, 1),
        ((14, 14), (3, 3), {"pads": [1] * 4}, 2),
        ((90, 83), (3, 3), {"strides": [2, 2]}, 1),
        ((5, 30, 30), (3, 3, 3), {"pads": [1] * 6}, 1),
        ((1500,), (7,), {"dilations": [3], "pads": [9, 9]}, 1),
    ],
)
def test_each_result_depends_only_on_its_own_window(monkeypatch, rng, extents, taps, attributes, threads):
    monkeypatch.setattr(winograd, "_seconds", lambda _, axes, __: sum(x.points * x.pieces / x.m**2 for x in axes))
    channels = 160 if extents == (14, 14) else 36
    weights, bias, noise = floats(40, channels, *taps), floats(40), floats(1, channels, *extents)
    model = fw.load(one_node("Conv", noise, list(weights), list(bias), **attributes)[0], device="cpu", threads=threads)
    direct, norms = (
        reference_session(one_node("Conv", noise, list(w), *b, **attributes)[0])
        for w, b in ((weights, [list(bias)]), (np.ones_like(weights), []))
    )
    images = [noise * np.exp(np.arange(extents[-1], dtype=F32) % 30 - 15), noise * 1e-30, 0 * noise]
    for value in 0, 8, 25, 100, 65535, 1e25, -1e36, np.inf, np.nan:
        images.append(image := noise.copy())
        for _ in range(4):
            area = (slice(i := rng.integers(n), i + (24 if value == 0 else 1)) for n in extents)
            image[0, slice(rng.choice([1, channels])), *area] = value
    for image in images:
        (expected,), found = direct.run(None, {"x0": image}), model.run({"x0": image})["y0"]
        with np.errstate(all="ignore"):
            window = np.sqrt(norms.run(None, {"x0": image**2})[0])  # It is 0 for a blank window.
            bound = 1e-5 * window * np.linalg.norm(weights[0]) + 2e-7 * np.abs(expected) * (window > 0)
            assert np.all((np.abs(found - expected) <= bound) | ~np.isfinite(expected))
        np.testing.assert_array_equal(*(np.where(np.isfinite(y), 0, y) for y in (found, expected)))
    assert any(kernel.name.startswith("winograd") for kernel in model.plan(inputs={"x0": noise}).kernels)


def test_filters_that_were_made_by_hand_count_exactly():
    cells, kernel = integers(0, 2, 1, 32, 48, 48, dtype=F32), integers(-2, 3, 32, 32, 3, 3, dtype=F32)
    for weights in kernel, np.full_like(kernel, 0.25):
        assert_like_onnxruntime("cpu", *one_node("Conv", cells, list(weights)), rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "taps", "stride"), [((33, 38), (3, 3), 1), ((61, 58), (3, 3), 2), ((999,), (7,), 1)])
@pytest.mark.parametrize(("channels", "extreme"), [(41, False), (41, True), (320, True)])
def test_quantized_convolutions_stay_exact(device, shape, taps, stride, channels, extreme):
    if device == "cuda" or (device == "opencl" and (channels, extreme, len(taps)) != (41, True, 1)):
        pytest.skip("one case is enough to show that OpenCL C wraps around as LLVM does")
    image, weights = (integers(0, 256, n, channels, *own, dtype=np.uint8) for n, own in ((1, shape), (40, taps)))
    if extreme:  # the greatest sums, and the greatest transformed values
        image[..., :9], weights[:4] = 255, 255
        image, weights = image // 128 * np.uint8(255), weights // 128 * np.uint8(255)
    model = parsed(
        f"(uint8{list(image.shape)} x) => (int32 y) {{ y = ConvInteger<strides = {[stride] * len(taps)}>(x, w) }}",
        w=weights,
    )
    kernels = assert_like_onnxruntime(device, model, {"x": image}).plan().kernels
    assert device == "opencl" or len(kernels) >= 3 or kernels[-2].name.startswith("winograd")


def test_transformed_filters_may_be_too_large_for_one_allocation():
    cpu, image, weights = open_device("cpu"), floats(1, 48, 40, 40), floats(64, 48, 3, 3)
    x = placeholder("x", (1, 40, 40, 48), F32)
    y = convolve(x, constant(np.moveaxis(weights, 1, -1)), stride=[1, 1], padding=[(0, 0)] * 2, dilation=[1, 1])
    loaded = build([x], {"y": y}, cpu, Target(replace(cpu.hardware, cores=1, max_allocation=2 * weights.nbytes)))
    assert len(loaded.plan.weights) > 1
    model, feed = one_node("Conv", image, weights)
    (found,) = run(loaded.job({}), cpu, [np.moveaxis(image, 1, -1).copy()], Random(0))
    assert_accurate(np.moveaxis(found, -1, 1), reference_session(model).run(None, feed)[0])


def test_each_convolution_of_a_large_image_is_one_kernel():
    model = parsed(
        """(float[1, 32, 61, 67] x) => (float y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, u)  b = Conv(a, v)  c = Conv<pads = [1, 1, 1, 1]>(b, u)
            y = Add(c, b) }""",
        u=floats(32, 32, 3, 3),
        v=floats(32, 32, 1, 1),
    )
    loaded, feed = fw.load(model, device="cpu", threads=2), {"x": floats(1, 32, 61, 67)}
    assert_accurate(loaded.run(feed)["y"], reference_session(model).run(None, feed)[0])
    assert [kernel.name.split("_")[0] for kernel in loaded.plan().kernels[:3]] == ["winograd", "packed", "winograd"]
