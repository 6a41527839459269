import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import parsed

import fusewright as fw
from fusewright.api.model import Model
from fusewright.frontends.sketch.recording import restore
from fusewright.runtime.options import Options


def test_a_stored_value_feeds_later_operators(device, rng):
    weights, sketch = rng.normal(size=(24, 8)), fw.Sketch()
    a, c = sketch.input("a", ("rows", 24)), sketch.input("c", ("rows", 8))
    sketch.output("z", fw.astype(fw.clamp(sketch.output("y", a @ weights + c), 0, 2), "float16"))
    model = sketch.compile(device=device)
    assert [(name, info.shape) for name, info in model.outputs.items()] == [("y", ("rows", 8)), ("z", ("rows", 8))]
    for rows in (3, 3, 10):
        inputs = {name: rng.normal(size=(rows, n)).astype(np.float32) for name, n in (("a", 24), ("c", 8))}
        results = model.run(inputs)
        assert_allclose(results["y"], inputs["a"] @ weights + inputs["c"], atol=1e-5)
        assert_array_equal(results["z"], np.clip(results["y"], 0, 2).astype(np.float16))
    (kernel,) = model.plan({"a": (3, 24)}).kernels
    assert kernel.ops == ("matmul", "add", "clip", "astype")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x @ np.ones((3, 3)), "matmul: cannot multiply"),
        (lambda x: x + np.ones(3), "do not broadcast"),
        (lambda x: fw.reshape(x, (7, -1)), "cannot reshape"),
        (lambda x: fw.clamp(x, 2, 1), "below the lower bound"),
        (lambda x: fw.softmax(x, axis=4), "out of range"),
        (lambda x: fw.conv2d(x, np.ones((2, 9, 9, 4))), "larger than the padded input"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 3))), "channel counts"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 4)), np.ones(3)), "bias"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 4)), stride=0), "positive"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 4)), padding=-1), "negative"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 4)), stride=1.5), "stride must be an integer or a pair"),
        (lambda x: fw.conv2d(x, np.ones((2, 1, 1, 4)), layout="HWC"), "'NHWC' or 'NCHW'"),
        (lambda x: fw.depthwise_conv2d(x, np.ones((3, 3, 6))), "multiple of 4"),
        (lambda x: fw.pool2d(x, "median", 2), "'max' or 'avg' or 'l2'"),
        (lambda x: fw.resize(x, (0, 2)), "at least 1"),
        (lambda x: fw.pad(x, [(1, 1)] * 3), "4 of them"),
        (lambda x: fw.quantize(x, 0.0, 0, "int8"), "positive"),
        (lambda x: fw.quantize(x, 1.0, 200, "int8"), "outside the range"),
        (lambda x: fw.quantize(x, [1.0, 2.0], 0, "int8", axis=3), "shape"),
        (lambda x: fw.dequantize(x, 1.0, 0), "integers"),
        (lambda x: fw.astype(x, "float33"), "not an element type"),
        (lambda x: x[0, 6], "out of range"),
        (lambda x: fw.diff(x, n=-1), "negative"),
        (lambda x: fw.tensordot(x, x, -1), "negative"),
        (lambda x: fw.arange(0, fw.inf), "finite"),
        (lambda x: x + np.ma.masked_equal([1, 2, 3, 4], 2), "masked"),
        (lambda x: x & 1, "bitwise"),
        (lambda x: x + None, "x2 must be"),
        (lambda x: x + fw.Sketch().input("x", ()), "different sketches"),
        (lambda x: x if x[0, 0, 0, 0] > 0 else -x, "fw.where"),
    ],
)
def test_an_invalid_operator_raises_at_once_and_leaves_no_trace(mistake, message):
    sketch = fw.Sketch()
    x = sketch.input("x", (1, 6, 6, 4))
    sketch.output("y", -x)
    before = sketch.record().digest
    with pytest.raises(fw.ModelError, match=message):
        mistake(x)
    assert sketch.record().digest == before


@pytest.mark.parametrize("shape", [(-1,), (2.0,), "rows", 3, ("",), (None,)])
def test_an_input_needs_a_shape(shape):
    with pytest.raises(fw.ModelError, match="a shape holds"):
        fw.Sketch().input("x", shape)


def test_names_are_unique():
    sketch = fw.Sketch()
    x = sketch.output("y", sketch.input("x", (2,)))
    for repeat in (lambda: sketch.input("x", (3,)), lambda: sketch.output("y", x)):
        with pytest.raises(fw.ModelError, match="already"):
            repeat()


def test_a_constant_is_copied_and_a_model_outlives_its_sketch():
    offsets, sketch = np.float32([1, 2]), fw.Sketch()
    x = sketch.input("x", (2,))
    sketch.output("y", x + offsets)
    offsets[:] = 0
    model = sketch.compile(device="cpu")
    sketch.output("later", x)
    assert {name: y.tolist() for name, y in model.run({"x": [10, 20]}).items()} == {"y": [11, 22]}


def test_validate_builds_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    sketch = fw.Sketch()
    x = sketch.input("x", ("n", 8))
    assert "no outputs" in sketch.validate(device=device)[0]
    sketch.output("y", fw.softmax(fw.reshape(x, (-1, 7))))
    assert sketch.validate(device=device) == sketch.validate(device=device, sizes={"n": 14}) == []
    assert "cannot reshape" in sketch.validate(device=device, sizes={"n": 3})[0]
    for sizes in ({"m": 14}, {"n": -7}, {"n": 3.5}):
        with pytest.raises(fw.InputError, match=r"whole numbers for \['n'\]"):
            sketch.validate(device=device, sizes=sizes)
    assert "opencl" in sketch.validate(device="opencl:99")[0].lower()
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_sizes_are_checked_again_when_they_have_values():
    sketch = fw.Sketch()
    sketch.output("y", sketch.input("a", ("n",)) + sketch.input("b", ("m",)))
    model = sketch.compile(device="cpu")
    assert model.run({"a": [1.0], "b": [1.0, 2.0]})["y"].tolist() == [2, 3]
    with pytest.raises(fw.InputError, match="broadcast"):
        model.run({"a": [1.0, 2.0, 3.0], "b": [1.0, 2.0]})


@pytest.mark.parametrize(
    "use", [max, lambda s: s[0] > 3, lambda s: s[0] ** -0.5, lambda s: 0.5 * s[0], lambda s: int(s[0])]
)
def test_a_symbolic_size_has_no_number_in_python(use):
    with pytest.raises(fw.ModelError, match="no number until the model runs"):
        use(fw.Sketch().input("x", ("n", "m")).shape)


def test_a_symbolic_size_as_a_value(rng):
    sketch, x = fw.Sketch(), rng.normal(size=5).astype(np.float32)
    t = sketch.input("x", ("n",))
    (n,) = t.shape
    sketch.output("y", t * fw.full((), n, "float32") ** -0.5 + n / t + (n < t * 9))
    assert_allclose(sketch.compile(device="cpu").run({"x": x})["y"], x * 5**-0.5 + 5 / x + (x * 9 > 5), rtol=1e-5)


def test_optional_arguments_of_the_array_api(rng):
    def function(xp, x):
        return xp.diff(x, axis=0, prepend=x[1:] * 2, append=x[:1]) + xp.eye(5, 4, dtype=None)

    x = rng.normal(size=(3, 4)).astype(np.float32)
    assert_allclose(fw.jit(lambda x: function(fw, x), device="cpu")(x), function(np, x), atol=1e-6)


def test_constants_for_a_model_file_are_converted_as_in_a_run(tmp_path):
    onnx.save(parsed("(int32[2] i, float[2] x) => (int32[2] j, float[2] y) { j = Neg(i) y = Neg(x) }"), tmp_path / "m")
    results = fw.call(tmp_path / "m", {"i": [1, 2], "x": [3, 4]})
    assert [x.dtype for x in results.values()] == ["int32", "float32"]
    for inputs, words in [({"i": [1.5, 2.5], "x": [3, 4]}, "expected int32"), ([[1, 2], [3, 4]], "pass a dict")]:
        with pytest.raises(fw.ModelError, match=words):
            fw.call(tmp_path / "m", inputs)


def test_a_recording_lasts_without_pickle(rng):
    sketch = fw.Sketch()
    x = sketch.input("x", ("n", 4), "float16")
    y = fw.matmul(x[..., ::-1], rng.normal(size=(4, 6)), out_dtype="float32", settings=fw.TileSettings(2, 4, 2))
    sketch.output("y", fw.unstack(fw.reshape(y, (x.shape[0] * 2, 3)), axis=1)[1] + np.float32(2))
    sketch.output("z", fw.pad(y, 1, -np.inf))
    recording, inputs = sketch.record(), {"x": rng.normal(size=(3, 4))}
    parts = {key: np.frombuffer(bytes(part), np.uint8) for key, part in recording.serialised().items()}
    restored = restore(parts, None)
    assert restored.digest == recording.digest
    for a, b in zip(*(Model(source, Options(device="cpu")).run(inputs).values() for source in (recording, restored))):
        assert_array_equal(a, b)
    with pytest.raises(fw.ModelError, match="damaged"):
        restore(parts | {"constant0": parts["constant0"][:-2]}, None)


def test_a_model_file_is_an_operator(tmp_path, rng):
    text = """<ir_version: 9, opset_import: ["": 18]>
    gate (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { h = MatMul(x, w) y = Sigmoid(h) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "gate.onnx")
    x, w, sketch = rng.normal(size=(3, 4)).astype(np.float32), rng.normal(size=(4, 4)), fw.Sketch()
    t = sketch.input("x", x.shape)
    sketch.output("y", fw.call(path, {"x": t * 2, "w": w})["y"] + t)
    model = sketch.compile(device="cpu")
    assert_allclose(model.run({"x": x})["y"], 1 / (1 + np.exp(-2 * x @ w)) + x, atol=1e-6)
    assert len(model.plan().kernels) == 1
    with pytest.raises(fw.ModelError, match=r"input 'x' of the model is float32\['n', 4\]"):
        fw.call(path, {"x": t.T, "w": w})


def test_a_long_sketch_needs_no_recursion():
    sketch = fw.Sketch()
    y = sketch.input("x", (2,), "int32")
    for _ in range(1500):
        y = y + 1
    sketch.output("y", y)
    assert sketch.compile(device="cpu").run({"x": [0, 1]})["y"].tolist() == [1500, 1501]


def test_importing_is_light():
    heavy = "{'onnx', 'tflite', 'pyopencl', 'cuda', 'torch', 'llvmlite'}"
    subprocess.run([sys.executable, "-c", f"import sys, fusewright; assert not {heavy} & set(sys.modules)"], check=True)


def test_the_order_and_the_size_names_of_a_model_that_is_cut_do_not_matter(tmp_path):
    text = """(float[n] a, float[n] b) => (float[n] y, float[n] z) {
        joined = Concat<axis = 0>(a, b)  mask = Cast<to = 9>(joined)  y = Compress(joined, mask)  z = Neg(y)
    }"""
    onnx.save(parsed(text), path := tmp_path / "cut.onnx")

    @fw.jit(device="cpu")
    def picked(a, b):
        y, z = fw.call(path, {"b": b, "a": a}).values()
        return y, y, y.sum() / y.shape[0], y[z < -1].sum()

    first, second, mean, total = picked(np.float32([1, 0]), np.float32([2, 0, 6]))
    assert (first.tolist(), mean, total) == ([1, 2, 6], 3, 8) and not np.shares_memory(first, second)
