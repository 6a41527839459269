"""What only a real NVIDIA GPU shows: its own instructions, and kernels that overlap."""

import gc

import numpy as np
import pytest
import references
from turns import take_turns

import fusewright as fw


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def attend(q, k, v, mask):
    return fw.softmax(q @ k.mT * 0.2 + mask) @ v


def attention_case(rows, columns, width):
    mask = np.where(np.arange(columns) < columns // 2 + 1, -np.inf, 0).astype(np.float32)
    q, k, v = normal(2, 3, rows, width), normal(2, 3, columns, width), -normal(2, 3, columns, width + 8)
    return attend, (q, k, v, mask), references.softmax(q @ k.mT * 0.2 + mask) @ v


def product_case(rows, depth, columns):
    x, w, c = normal(rows, depth), normal(depth, columns), normal(rows, columns)
    return (lambda x, c: fw.relu(x @ w + c)), (x, c), np.maximum(x.astype(np.float64) @ w + c, 0)


def normed_case():
    x, w = normal(100, 256), normal(256, 520)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    return (lambda x: (n := fw.layer_norm(x))[:, :1] + n @ w), (x,), normed[:, :1] + normed @ w


def convolution_case():
    x, w = normal(2, 15, 13, 72), normal(200, 3, 3, 72)
    return (lambda x: fw.conv2d(x, w, padding=1)), (x,), references.conv2d(x, w, padding=((1, 1), (1, 1)))


CASES = {
    "wgmma_gemm": [lambda: product_case(333, 1000, 264), convolution_case],
    "mma_gemm": [lambda: product_case(77, 333, 100), convolution_case],
    "spread": [normed_case],
    "wgmma_flash_attention": [lambda: attention_case(150, 197, 64), lambda: attention_case(70, 1024, 88)],
    "mma_flash_attention": [lambda: attention_case(50, 197, 64), lambda: attention_case(20, 9001, 40)],
}


@pytest.mark.parametrize(("precision", "bound"), [("float16", 2e-3), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind, cases in CASES.items() for case in cases])
def test_schedules_on_matrix_units(cuda, monkeypatch, tmp_path, kind, case, precision, bound):
    function, arrays, expected = case()
    for seed in take_turns(monkeypatch, tmp_path, kind, 6):
        found = fw.jit(function, device=cuda, precision=precision)(*arrays)
        assert np.linalg.norm(found - expected) < bound * np.linalg.norm(expected), seed


def test_the_persistent_gemm_multiplies_bytes(cuda, monkeypatch, tmp_path, rng):
    x, w = (rng.integers(-128, 128, shape).astype(np.int8) for shape in ((9, 31, 37, 128), (200, 3, 3, 128)))
    expected = references.conv2d(x.astype(np.float64), w.astype(np.float64), padding=((1, 1), (1, 1)))
    for _ in take_turns(monkeypatch, tmp_path, "persistent_gemm", 3):
        found = fw.jit(lambda x: fw.conv2d(fw.dequantize(x, 1.0, 0), fw.dequantize(w, 1.0, 0), padding=1), device=cuda)
        np.testing.assert_array_equal(found(x), expected)


def test_wgmma_pads_with_the_zero_point(cuda, monkeypatch, tmp_path, rng):
    x, w = (rng.integers(-128, 128, shape).astype(np.int8) for shape in ((3, 9, 11, 48), (72, 3, 3, 48)))
    expected = references.conv2d(x.astype(np.float64) - 7, w.astype(np.float64), padding=((1, 1), (1, 1)))
    for _ in take_turns(monkeypatch, tmp_path, "wgmma_gemm", 4):
        found = fw.jit(lambda x: fw.conv2d(fw.dequantize(x, 1.0, 7), fw.dequantize(w, 1.0, 0), padding=1), device=cuda)
        np.testing.assert_array_equal(found(x), expected)


@pytest.mark.parametrize(("shape", "axis"), [((70, 50257), 1), ((67, 200_000), 1), ((3000, 132), 0), ((5, 999, 77), 1)])
def test_long_rows_in_clusters(cuda, monkeypatch, tmp_path, shape, axis):
    x = normal(*shape) * 3
    expected = np.moveaxis(references.softmax(np.moveaxis(x, axis, -1)), -1, axis)
    for _ in take_turns(monkeypatch, tmp_path, "cluster_reduction", 4):
        np.testing.assert_allclose(fw.jit(lambda x: fw.softmax(x, axis), device=cuda)(x), expected, rtol=2e-5)


def test_a_thousand_runs_give_the_same_bits(cuda):
    """Runs follow one another without a wait, so a kernel that read before its producer had ended would show."""
    torch = pytest.importorskip("torch")
    sketch = fw.Sketch()
    x = sketch.input("x", (4, 128, 256), "float32")
    for layer in range(4):
        q, k, v = (x @ (normal(256 + i + layer, 256)[:256] / 16) for i in range(3))
        x = fw.layer_norm(x + fw.gelu(attend(q, k, v, 0) @ (normal(256, 1024) / 16)) @ (normal(1024, 256) / 32))
    sketch.output("y", x)
    model = sketch.compile(device=cuda, precision="float16")
    inputs = torch.randn(7, 4, 128, 256, device="cuda")
    expected = [torch.from_numpy(model.run({"x": x.cpu()})["y"]).cuda() for x in inputs]
    results = [torch.from_dlpack(model.run({"x": inputs[i % 7]})["y"]) for i in range(1000)]
    assert all(torch.equal(found, expected[i % 7]) for i, found in enumerate(results))


def test_a_call_like_an_earlier_one_is_still_checked_and_writes_its_own_out(cuda):
    torch = pytest.importorskip("torch")
    sketch = fw.Sketch()
    sketch.output("y", sketch.input("x", (64, 64)) * 2)
    model, x = sketch.compile(device="cuda"), torch.rand(64, 64, device="cuda")
    for y in [torch.zeros_like(x), torch.zeros_like(x)] * 2:
        x += 1
        assert model.run({"x": x}, out={"y": y})["y"] is y
        assert torch.equal(y, x * 2)
    with pytest.raises(fw.InputError, match="overlap"):
        model.run({"x": x}, out={"y": x})


def test_a_run_on_the_callers_memory_can_be_captured(cuda):
    torch = pytest.importorskip("torch")
    sketch, w = fw.Sketch(), normal(64, 64)
    sketch.output("y", fw.softmax(sketch.input("x", (64, 64)) @ w, 0) @ w)
    model, x, y = sketch.compile(device="cuda"), torch.rand(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
    workspace = torch.empty(model.plan().workspace_bytes, dtype=torch.uint8, device="cuda")
    model.run({"x": x})
    gc.collect()  # freeing an earlier test's model would wait for the GPU, which ends a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.run({"x": x}, out={"y": y}, workspace=workspace, stream=torch.cuda.current_stream())
    x.normal_()
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), model.run({"x": x.cpu()})["y"])


def test_finalizers_leave_a_capture_alone(cuda):
    torch = pytest.importorskip("torch")
    x, side = torch.ones(64, 64, device="cuda"), torch.cuda.Stream()
    doubled = fw.jit(lambda x: x @ (2 * np.eye(64, dtype=np.float32)), device=cuda)
    garbage = [doubled, doubled(x), doubled(np.ones((3, 64), np.float32))]
    with torch.cuda.stream(side):
        garbage.append(torch.from_dlpack(doubled(x)))
    del doubled
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        y = x + 1
        garbage.clear()
        gc.collect()
    graph.replay()
    assert y.sum().item() == 2 * 64 * 64
    assert fw.jit(lambda x: x + 2, device=cuda)(x).numpy().sum() == 3 * 64 * 64


def test_the_largest_cluster_is_asked_for(cuda):
    device = fw.devices.open_device(cuda)
    assert device.hardware.max_cluster >= 8 if device.capability >= 90 else device.hardware.max_cluster == 1
