"""A bad file gives a quick error that names the cause, and never anything but a `fusewright.Error`."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import FULL, floats, one_node, parsed

import fusewright as fw

GOOD = "(float[2] x) => (float[2] y) { y = Add(x, w) }"


def load_and_run(model):
    loaded = fw.load(model, device="cpu")
    shapes = {name: [n if isinstance(n, int) else 2 for n in info.shape or ()] for name, info in loaded.inputs.items()}
    if all(np.prod(shape, dtype=float) < 1e6 and len(shape) < 32 for shape in shapes.values()):
        loaded.run({name: np.ones(shape, loaded.inputs[name].dtype) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (parsed(GOOD, w=floats(2)).SerializeToString()[:40], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b'{\n  "architectures": []}', "JSON file"),
        (b"\x89PNG\r\n\x1a\n" + bytes(64), "not an ONNX model"),
        (b"\x14\0\0\0ORTM" + bytes(64), "onnxruntime's own format"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras"),
        *[(text, "as text") for text in (b"<\n   ir_version: 10,", b'{\n  "ir_version": "10"', b"ir_version: 10")],
    ],
)
def test_files_that_are_no_model(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    for model in (tmp_path / "model.onnx", content):
        with pytest.raises(fw.ModelError, match=cause):
            fw.load(model)


def test_arguments_of_the_wrong_kind():
    model = parsed(GOOD, w=floats(2))
    with pytest.raises(fw.ModelError, match="not a GraphProto"):
        fw.load(model.graph)
    for names in ("xy", None, iter(["x"])):
        with pytest.raises(fw.InputError, match="a list of names"):
            fw.load(model, extra_outputs=names)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, "missing"),
        ({"location": "inner"}, "missing"),
        ({"location": "weights.bin", "offset": "4"}, "too short"),
        ({"location": "weights.bin", "length": "4"}, "holds 4 bytes"),
        ({"location": "weights.bin", "offset": "-4"}, "offset"),
        ({"location": "../outside.bin"}, "leaves the model's folder"),
        ({"location": "inner/../../outside.bin"}, "leaves the model's folder"),
        ({"location": "..\\outside.bin"}, "leaves the model's folder"),
        ({"location": "{outside}"}, "leaves the model's folder"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    folder, model = tmp_path / "model", parsed(GOOD)
    (folder / "inner").mkdir(parents=True)
    for path in (folder / "weights.bin", tmp_path / "outside.bin"):
        path.write_bytes(bytes(8))
    tensor = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(outside=tmp_path / "outside.bin"))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(fw.ModelError, match=cause):
        fw.load(folder / "model.onnx")


def with_initializer(**fields):
    model = parsed(GOOD)
    model.graph.initializer.add(name="w", data_type=1, **fields)
    return model


def calling(*bodies):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = "".join(f"{header} f{i} (a) => (b) {{ {body} }}" for i, body in enumerate(bodies))
    return parsed("(float[2] x) => (float[2] y) { y = local.f0(x) }", functions=functions)


def image(node, **weights):
    return parsed(f"(float[1, 1, 4, 4] x) => (float[] y) {{ {node} }}", **weights)


BAD_MODELS = {
    "holds 4 bytes": with_initializer(dims=[2], raw_data=bytes(4)),
    "holds 8 bytes": with_initializer(dims=[10**9], float_data=[1, 2]),
    "negative size": with_initializer(dims=[-1]),
    "rank of tensor 'w'": with_initializer(dims=[1] * 99, float_data=[1]),
    "opset 99": parsed(GOOD, opset=99, w=floats(2)),
    "cycle": image("a = Add(x, y)  y = Neg(a)"),
    "'ghost', which is undefined": image("y = Add(x, ghost)"),
    "defined twice": image("y = Neg(x)  y = Abs(x)"),
    "Conv 'y': its strides": image("y = Conv<strides = [0, 1]>(x, w)", w=floats(1, 1, 2, 2)),
    "MaxPool 'y': a window .* is larger": image("y = MaxPool<kernel_shape = [5, 5]>(x)"),
    "Add 'y': shapes .* do not broadcast": image("y = Add(x, w)", w=floats(3)),
    "MatMul 'y': .* inner sizes": image("y = MatMul(x, w)", w=floats(3, 3)),
    "one element type": image("y = Add(x, w)", w=np.int64(1)),
    "attribute 'axis' has the wrong type": image('y = Softmax<axis = "last">(x)'),
    "attribute 'colour' is not implemented": image("y = Relu<colour = 1>(x)"),
    "ConstantOfShape 'c': .* too large": image("c = ConstantOfShape(w)  y = ReduceSum(c)", w=[10**5, 10**5]),
    "Expand 'y': .* too large": image("y = Expand(x, w)", w=[10**7, 10**7, 1, 1]),
    "would take .* bytes": image("y = Expand(x, w)", w=[10**5, 10**5, 1, 1]),
    "recursive": calling("b = local.f1(a)", "b = local.f0(a)"),
    "number of nodes": calling(*(f"t = local.f{i + 1}(a)  b = local.f{i + 1}(t)" for i in range(30)), "b = Neg(a)"),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_invalid_models(cause):
    with pytest.raises(fw.Error, match=cause):
        load_and_run(BAD_MODELS[cause])


@pytest.mark.parametrize("indices", [[-1], [2], [0, 1], [[0, 0]]])
def test_a_sparse_initializer_needs_a_place_for_each_value(indices):
    model = parsed(GOOD)
    parts = numpy_helper.from_array(floats(1), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    with pytest.raises(fw.ModelError, match=r"'w': .*(outside its shape|do not fit indices)"):
        load_and_run(model)


def test_nesting_is_limited(tmp_path):
    def field(number, content):
        size = len(content)
        return bytes([number << 3 | 2, size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14]) + content

    graph = b""
    for _ in range(2000):  # written by hand: the protobuf library refuses such depths
        graph = field(
            1, field(5, onnx.AttributeProto(type=onnx.AttributeProto.GRAPH).SerializeToString() + field(6, graph))
        )
    (tmp_path / "deep.onnx").write_bytes(field(7, graph) + field(8, helper.make_opsetid("", 21).SerializeToString()))
    with pytest.raises(fw.ModelError, match="nesting"):
        fw.load(tmp_path / "deep.onnx")


SEEDS = [
    parsed(
        """(float[n, 2, 5, 5] x) => (float[] y, int64[] i) {
            c = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w)  p = MaxPool<kernel_shape = [2, 2]>(c)
            r = Reshape(p, shape)  t = Transpose<perm = [1, 0]>(r)  s = Softmax<axis = 0>(t)  y, i = TopK(s, k) }""",
        w=floats(1, 2, 2, 2), shape=[-1, 3], k=[1],
    ),
    parsed(
        """(float[3, 2] x, bool c) => (float[] y) {
            y = If(c) <then_branch = g () => (float[] t) { s = Slice(x, a, b)  t = Pad<mode = "edge">(s, pads) },
                       else_branch = h () => (float[] e) { n = NonZero(x)  e = Cast<to = 1>(n) }> }""",
        a=[1], b=[3], pads=[1, 0, 0, 2],
    ),
    calling("t = local.f1(a)  b = Mul(t, a)", "b = MeanVarianceNormalization<axes = [0]>(a)"),
    one_node("GRU", floats(2, 2, 2), list(floats(1, 3, 2)), list(floats(1, 3, 1)), outputs=2, hidden_size=1)[0],
    one_node("Resize", floats(2, 2), None, list(np.float32([1, 2])), mode="linear")[0],
]  # fmt: skip


@pytest.mark.parametrize("number", range(len(SEEDS)))
def test_mutated_files_give_only_our_errors(tmp_path, number):
    rng, original = random.Random(number), SEEDS[number].SerializeToString()
    for _ in range(3000 if FULL else 60):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 4])):
            place = rng.randrange(len(data))
            data[place] = rng.choice([data[place] ^ 1 << rng.randrange(8), rng.randrange(8), rng.randrange(256)])
        (tmp_path / "model.onnx").write_bytes(data)
        with contextlib.suppress(fw.Error):
            load_and_run(tmp_path / "model.onnx")
