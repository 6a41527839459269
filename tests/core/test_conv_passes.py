"""Convolutions that are computed otherwise than the file says, against onnxruntime."""

import numpy as np
import pytest
from onnx_models import assert_like_onnxruntime, floats, parsed

import fusewright as fw


def products(model):
    return sum(kernel.flops for kernel in model.plan().kernels)


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (4, 2), (32, 1)])
def test_parallel_branches_become_one(device, groups, stride):
    common = f"group={groups}, strides=[{stride}, {stride}]"
    model = parsed(
        f"""(float[1, 32, 11, 13] x) => (float y) {{
            a = Conv<{common}>(x, point, bias)  b = Conv<{common}, pads=[1, 2, 1, 2]>(x, whole)
            c = Conv<{common}, pads=[0, 1, 0, 1]>(x, line)  normal = BatchNormalization(c, bias, bias, bias, spread)
            ab = Add(a, b)  y = Add(normal, ab) }}""",
        point=floats(32, 32 // groups, 1, 1), whole=floats(32, 32 // groups, 3, 5), line=floats(32, 32 // groups, 1, 3),
        bias=floats(32), spread=1 + floats(32) ** 2,
    )  # fmt: skip
    x = floats(1, 32, 11, 13)
    x[0, 3, 4, 5] = np.nan
    loaded = assert_like_onnxruntime(device, model, {"x": x}, atol=2e-4)
    assert products(loaded) == 2 * 32 * 32 // groups * 15 * -(-11 // stride) * -(-13 // stride)


@pytest.mark.parametrize(
    "other",
    ["<pads=[0, 0, 2, 2]>(x, v)", "<pads=[2, 2, 2, 2], dilations=[2, 2]>(x, v)", "<pads=[1, 1, 1, 1]>(z, v)"],
    ids=["shifted", "dilated", "another image"],
)
def test_branches_with_other_windows_stay_apart(other):
    model = parsed(
        f"""(float[1, 4, 9, 9] x) => (float y) {{
            z = Abs(x)  a = Conv<pads=[1, 1, 1, 1]>(x, u)  b = Conv{other}  y = Add(a, b) }}""",
        u=floats(4, 4, 3, 3), v=floats(4, 4, 3, 3),
    )  # fmt: skip
    assert_like_onnxruntime("cpu", model, {"x": floats(1, 4, 9, 9)})


@pytest.mark.parametrize(("taps", "pads", "more"), [(3, [1, 1, 1, 1], [1, 1]), (5, [2, 1, 2, 3], [0, 1])])
def test_a_large_transposed_convolution_goes_by_phases_and_keeps_nan_in_its_windows(taps, pads, more):
    model = parsed(
        f"""(float[1, 128, 24, 28] x) => (float y) {{
            y = ConvTranspose<strides=[2, 2], pads={pads}, output_padding={more}>(x, w) }}""",
        w=floats(128, 64, taps, taps) / 16,
    )
    x = floats(1, 128, 24, 28)
    x[0, 7, 5, 6] = np.nan
    loaded = assert_like_onnxruntime("cpu", model, {"x": x}, atol=1e-4, threads=1)
    assert any("winograd" in kernel.name for kernel in loaded.plan().kernels)


@pytest.mark.parametrize("size", [1, 2])
def test_groups_of_very_few_channels(size):
    model = parsed(
        "(float[1, 64, 9, 14] x) => (float y) { a = Conv(x, u)  y = Conv<group=32, pads=[1, 1, 1, 1]>(a, w) }",
        u=floats(64, 64, 1, 1) / 8,
        w=floats(32 * size, 2, 3, 3),
    )
    loaded = assert_like_onnxruntime("cpu", model, {"x": floats(1, 64, 9, 14)})
    assert any("stencil" in kernel.name for kernel in loaded.plan().kernels)


def test_slices_of_a_concatenation_read_its_parts():
    def taken_apart(a, b):
        whole = np.concatenate([a, np.tanh(b)]).T
        return whole[:, :4] * 2, whole[::-1, 4:].max(axis=1), whole[:, 3:5] + 1

    a, b = floats(4, 50), floats(20, 50)
    for found, expected in zip(fw.jit(taken_apart)(a, b), taken_apart(a, b), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
