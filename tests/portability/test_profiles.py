"""Networks under the profiles of other vendors' GPUs. The default run takes small ones and a few profiles."""

import re
import subprocess
import sys

import numpy as np
import pytest
import references
from onnx_models import FULL, assert_like_onnxruntime, integers
from pictures import figure
from portability.workloads import normal

import fusewright as fw
from fusewright.devices.opencl.profiles import PROFILES

SAMPLE = PROFILES if FULL else ("mali-g610", "adreno-650")
on_request = pytest.mark.skipif(not FULL, reason="takes minutes; set FUSEWRIGHT_FULL_TESTS=1")

# For each stage of MobileNetV2: its expansion, channels, blocks and stride.
STAGES = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
SAME = (1, 1), (1, 1)


def mobilenet(x, ops, xp, stages):
    """MobileNetV2 with random weights, on sketch values or on arrays."""

    def weights(*shape):
        return normal(*shape) * np.float32(np.sqrt(2 / np.prod(shape[1:])))

    def pointwise(x, channels):
        return ops.conv2d(x, weights(channels, 1, 1, x.shape[-1])) + normal(channels) / 8

    x = xp.clip(ops.conv2d(x, weights(32, 3, 3, 3), stride=(2, 2), padding=SAME), 0, 6)
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            y = xp.clip(pointwise(x, x.shape[-1] * expansion), 0, 6) if expansion > 1 else x
            step = 1 if block else stride
            y = ops.depthwise_conv2d(y, normal(3, 3, y.shape[-1]) / 3, stride=(step, step), padding=SAME)
            y = pointwise(xp.clip(y, 0, 6), channels)
            x = x + y if block else y
    return xp.mean(xp.clip(pointwise(x, 4 * x.shape[-1]), 0, 6), axis=(1, 2)) @ weights(1000, 4 * x.shape[-1]).T


def mobilenet_sketch(side, stages):
    sketch = fw.Sketch()
    sketch.output("y", mobilenet(sketch.input("x", (1, side, side, 3)), fw, fw, stages))
    return sketch


def encoder_layer(x, ops, xp):
    """Attention and a layer norm, as in MiniLM."""
    q, k, v = (xp.permute_dims(xp.reshape(x @ normal(64 + n, 64)[:64] / 8, (-1, 2, 32)), (1, 0, 2)) for n in range(3))
    x = x + xp.reshape(xp.permute_dims(ops.softmax(q @ k.mT / 6) @ v, (1, 0, 2)), (-1, 64))
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-12)


def encoder_sketch():
    sketch = fw.Sketch()
    sketch.output("y", encoder_layer(sketch.input("x", (70, 64)), fw, fw))
    return sketch


def assert_near(found, expected):
    assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("profile", SAMPLE)
def test_mobilenet(opencl, profile):
    side, stages = (224, STAGES) if FULL else (35, STAGES[:1])
    x = normal(1, side, side, 3)
    model = mobilenet_sketch(side, stages).compile(device=f"opencl@{profile}")
    assert model.device == f"opencl@{profile}"
    assert_near(model.run({"x": x})["y"], mobilenet(x, references, np, stages))


@pytest.mark.parametrize("profile", PROFILES if FULL else ("intel-xe", "rusticl-adreno"))
def test_an_encoder_layer(opencl, profile):
    x = normal(70, 64)
    found = encoder_sketch().compile(device=f"opencl@{profile}").run({"x": x})["y"]
    assert_near(found, encoder_layer(x.astype(np.float64), references, np))


@on_request
@pytest.mark.parametrize("profile", PROFILES)
def test_minilm(opencl, profile):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    mask = (np.arange(128) < 100).astype(np.int64)[None]
    feed = {"input_ids": integers(1000, 20000, 1, 128), "attention_mask": mask, "token_type_ids": 0 * mask}
    assert_like_onnxruntime(f"opencl@{profile}", path, feed, atol=1e-4)


@on_request
@pytest.mark.parametrize("profile", PROFILES)
def test_movenet(opencl, shared, profile):
    path = shared / "data/movenet_lightning_int8.tflite"
    models = (fw.load(path, device=name) for name in (f"opencl@{profile}", "cpu"))
    (found,), (expected,) = (model.run(dict.fromkeys(model.inputs, figure())).values() for model in models)
    confident = expected[..., 2] > 0.5
    assert confident.sum() >= 8
    assert abs(found - expected)[confident][:, :2].max() <= 0.025


@pytest.mark.parametrize("profile", PROFILES)
def test_a_plan_keeps_within_a_profile_without_the_hardware(profile):
    traits = PROFILES[profile]
    sketches = mobilenet_sketch(35, STAGES[:2]), encoder_sketch()
    kernels = [kernel for sketch in sketches for kernel in sketch.compile(device=profile).plan().kernels]
    source = "".join(kernel.source for kernel in kernels)
    assert max(kernel.launch.group[0] for kernel in kernels) <= traits.max_threads
    assert max(map(int, re.findall(r"fast_words\[(\d+)", source)), default=0) <= traits.local_bytes
    assert "spilled" not in source and "double" not in source
    assert ("shuffle_xor" in source) == (profile == "intel-xe")
    assert ("read_imagef" in source) == (profile in ("mali-g610", "mali-t860"))
    if not traits.real_local_memory:
        assert "barrier" not in source and "local " not in source


@pytest.mark.parametrize(
    ("rows", "precision", "tile"), [(200, None, "4x4x4"), (200, "float16", "4x8x4"), (49, None, "1x4x16")]
)
def test_a_mobile_gpu_starts_from_the_table_of_tiles(rows, precision, tile):
    sketch = fw.Sketch()
    sketch.output("y", sketch.input("x", (rows, 64)) @ normal(64, 96))
    (kernel,) = sketch.compile(device="mali-g610", precision=precision).plan().kernels
    assert kernel.name.startswith(f"simt_gemm_1x{tile}x")


def test_a_profile_plans_without_pyopencl_and_says_how_to_run():
    program = """
import sys
sys.modules["pyopencl"] = None
import fusewright as fw
sketch = fw.Sketch()
sketch.output("y", fw.relu(sketch.input("x", (2,))))
model = sketch.compile(device="adreno-650")
print(model.plan().kernels[0].source)
model.run({"x": [1, 2]})
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "reqd_work_group_size" in finished.stdout
    assert re.search("DeviceError: .*'opencl@adreno-650'", finished.stderr)


@pytest.mark.parametrize("name", ["opencl@mali", "cuda@mali-g610"])
def test_a_misspelt_profile_lists_the_real_ones(name):
    with pytest.raises(fw.DeviceError, match="mali-g610, mali-g52"):
        encoder_sketch().compile(device=name)


def test_a_chain_that_no_schedule_has_room_for_is_cut_or_refused(opencl):
    def layers(x, a, b):
        return fw.layer_norm(x) @ a @ b

    arrays = x, a, b = normal(64, 17, 3000), normal(64, 3000, 2) / 50, normal(64, 2, 3)
    expected = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) @ a @ b
    np.testing.assert_allclose(fw.jit(layers, device="opencl@adreno-650")(*arrays), expected, rtol=1e-3, atol=1e-3)
    sketch = fw.Sketch()
    inputs = [sketch.input(name, array.shape, "float32") for name, array in zip("xab", arrays)]
    with fw.one_kernel():
        sketch.output("y", layers(*inputs))
    assert "do not fit in shared memory" in sketch.validate(device="adreno-650")[0]
