"""Small exported models, in real C programs, against onnxruntime and NumPy."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import tflite
from export.programs import STRICT, Program, need, need_x86_64
from onnx_models import assert_same, floats, integers, parsed, reference_session

import fusewright as fw
from fusewright.cli import main

ENCODER = """(int64[batch, length] ids) => (float[batch, length, 32] y, float[batch, 32] mean) {
    [lookup] x = Gather(table, ids)
    q = MatMul(x, w)
    k = Transpose<perm=[0, 2, 1]>(x)
    scores = MatMul(q, k)
    weights = Softmax(scores)
    y = MatMul(weights, x)
    mean = ReduceMean<keepdims=0>(y, axis)
}"""
RECURRENT = """(float[8] start, float[steps, 8] x) => (float[8] end, float[steps, 8] all) {
    end, all = Scan(start, x) <num_scan_inputs = 1, body = g (old, row) => (new, copy) {
        mixed = MatMul(old, w)
        sum = Add(mixed, row)
        new = Tanh(sum)
        copy = Identity(new)
    }>
}"""
DENSE = "(float[5, 64] x) => (float[5, 32] y) { p = MatMul(x, w) y = Tan(p) }"


def encoder():
    return parsed(ENCODER, table=floats(50, 32) / 2, w=floats(32, 32) / 6, axis=np.array([1]))


def dense():
    return parsed(DENSE, w=floats(64, 32) / 50)


def assert_like_onnxruntime(program, model, *requests):
    session = reference_session(model)
    for (_, inputs), outputs in zip(requests, program.run(*requests)):
        assert not isinstance(outputs, str), outputs
        for found, expected in zip(outputs, session.run(None, dict(zip(program.model.inputs, inputs))), strict=True):
            assert_same(found, expected)


def sanitized(device):
    return ["-fsanitize=address"] * (device == "cpu")  # PoCL has leaks of its own.


@pytest.fixture(params=["cpu", "opencl"])
def exporting(request):
    return request.getfixturevalue("opencl") if request.param == "opencl" else "cpu"


def test_open_sizes_and_what_is_out_of_range(tmp_path, exporting):
    loaded = fw.load(model := encoder(), device=exporting, sizes={"batch": (1, 4), "length": (1, 300)})
    program = Program(loaded, tmp_path, *sanitized(exporting))
    good = [(shape, [integers(-50, 50, *shape)]) for shape in [(1, 1), (2, 17), (4, 300), (1, 40), (3, 1)]]
    assert_like_onnxruntime(program, model, *good)
    size, index, after = program.run(((5, 9), []), ((1, 2), [np.int64([[3, 50]])]), good[1])
    assert size == "size 'batch' is 5, but its range is 1 to 4"
    assert "an index is out of range in Gather 'lookup'" in index
    assert_same(after[0], loaded.run({"ids": good[1][1][0]})["y"])


def test_sizes_of_any_value(tmp_path):
    model = parsed("(float[a, b, c] x) => (float[a, b, c] y) { y = Neg(x) }")
    program = Program(fw.load(model, device="cpu"), tmp_path)
    assert_like_onnxruntime(
        program, model, *((shape, [floats(*shape)]) for shape in [(2, 0, 3), (1, 1, 1), (3, 5, 70)])
    )
    negative, huge = program.run(((1, -1, 1), []), ((2**31 - 1,) * 3, []))
    assert "size 'b' is -1" in negative and "too large" in huge


def test_a_counted_loop(tmp_path, exporting):
    model = parsed(RECURRENT, w=floats(8, 8) / 3)
    program = Program(fw.load(model, device=exporting, sizes={"steps": (1, 99)}), tmp_path)
    assert_like_onnxruntime(program, model, *(([n], [floats(8), floats(n, 8)]) for n in (7, 1, 30)))


@pytest.mark.parametrize(
    "text",
    [
        "(float[3, 9] x) => (int64[2, n] y) { whole = Round(x) y = NonZero(whole) }",
        "(float[1, 60, 4] x, float[1, 2, 60] s) => (int64[n, 3] y) { y = NonMaxSuppression(x, s, most, iou, least) }",
    ],
    ids=["NonZero", "NonMaxSuppression"],
)
def test_an_output_whose_length_depends_on_data(tmp_path, text, exporting):
    model = parsed(text, most=np.int64([40]), iou=np.float32([0.2]), least=np.float32([0.5]))
    program = Program(loaded := fw.load(model, device=exporting), tmp_path, *sanitized(exporting))
    assert_like_onnxruntime(program, model, *(((), [floats(*x.shape) for x in loaded.inputs.values()]) for _ in "abc"))


def test_state_is_kept_until_it_is_reset(tmp_path, exporting):
    text = """(float[4] past, int64[4] ids) => (float[4] present, float[4] y, float[4] same) {
        x = Gather(table, ids)  present = Add(past, x)  y = Neg(present)  same = Identity(y)
    }"""
    loaded = fw.load(parsed(text, table=np.float32([1, 2])), device=exporting)
    program = Program(loaded, tmp_path, state={"past": "present"})
    answers = program.run(*(((), [np.full(4, n)]) for n in (0, 1, 2, 1, 0)), outputs=["y", "same"], resets=[4])
    assert [x if isinstance(x, str) else x[1][0] for x in answers] == [-1, -3, answers[2], -5, -1]
    assert "out of range" in answers[2]


def test_the_variables_of_a_tflite_file_last_as_in_litert(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from tflite_models import BUILTIN, File, LiteRT, Subgraph, blank

    def total(graph):
        return graph.add("VAR_HANDLE", [], [blank(type=tflite.TensorType.RESOURCE)], "VarHandle", sharedName="total")[0]

    graph, start = (file := File()).main, Subgraph(file)
    start.add("ASSIGN_VARIABLE", [total(start), np.float32([10, 20])], [])
    graph.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.give())
    (old,) = graph.add("READ_VARIABLE", [handle := total(graph)], [blank((2,))])
    (new,) = graph.add("ADD", [old, graph.input((2,))], [blank((2,))], "Add")
    graph.add("ASSIGN_VARIABLE", [handle, new], [])
    graph.give(new)
    litert, calls = LiteRT(bytes(file), BUILTIN), [[floats(2)] for _ in range(3)]
    expected = [litert(inputs) for inputs in calls]
    program = Program(fw.load(bytes(file), device="cpu"), tmp_path)
    found = program.run(*(((), inputs) for inputs in [*calls, calls[0]]), resets=[3])
    assert_same(np.array(found), np.array([*expected, expected[0]]))


def test_scratch_memory_of_open_size(tmp_path, exporting):
    model = parsed(
        "(float[3, n] x) => (float[3, n] y) { s = MatMul(w, x) t = Softmax(s) y = MatMul(w, t) }", w=floats(3, 3)
    )
    program = Program(fw.load(model, device=exporting), tmp_path, *sanitized(exporting))
    assert_like_onnxruntime(program, model, *(([n], [floats(3, n)]) for n in (5, 70000, 300)))


def test_fused_steps_around_a_model_go_along(tmp_path, rng):
    sketch, pixels = fw.Sketch(), rng.integers(0, 256, (5, 64), np.uint8)
    x = fw.astype(sketch.input("pixels", pixels.shape, "uint8"), "float32") / 255
    sketch.output("best", fw.argmax(fw.call(model := dense(), {"x": x})["y"], axis=1))
    ((best,),) = Program(sketch.compile(device="cpu"), tmp_path).run(((), [pixels]))
    (scores,) = reference_session(model).run(None, {"x": pixels / np.float32(255)})
    assert best.tolist() == scores.argmax(1).tolist()


def test_labels_that_are_strings_are_listed_in_the_header(tmp_path):
    need("cc")
    model = parsed("""(float[1, 2] x) => (string[1] label) {
        label, scores = ai.onnx.ml.LinearClassifier <
            coefficients = [1.0, 0.0, 0.0, 1.0], classlabels_strings = ["left", "right */ größer"]> (x)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    fw.load(model, device="cpu").export(tmp_path)
    program = """#include <stdio.h>
        #include "net.h"
        int main(void) {
            float x[] = {1, 2};
            int64_t label;
            const void *inputs[] = {x};
            void *outputs[] = {&label};
            return net_run(net_open("net.weights", 1), 0, inputs, outputs) || puts(net_outputs[0].labels[label]) < 0;
        }"""
    command = "cc", "-I.", "net.o", "-xc", "-", "-lpthread", "-lm", "-o", "program"
    subprocess.run(command, input=program.encode(), cwd=tmp_path, check=True)
    assert subprocess.check_output("./program", cwd=tmp_path).decode() == "right */ größer\n"


@pytest.mark.usefixtures("opencl")
def test_a_profile_with_images_needs_no_driver_to_export(tmp_path):
    model = parsed("(float[96, 64] x) => (float[96, 128] y) { y = MatMul(x, w) }", w=floats(64, 128))
    loaded = fw.load(model, device="mali-t860")
    assert "image" in loaded.plan().kernels[0].source
    assert_like_onnxruntime(Program(loaded, tmp_path), model, ((), [floats(96, 64)]))


def test_aarch64_and_a_core_that_lacks_its_instructions(tmp_path):
    program = Program(fw.load(model := dense(), device="cpu@cortex-a76"), tmp_path, core="cortex-a76")
    assert_like_onnxruntime(program, model, ((), [floats(5, 64)]))
    program.emulator[-1] = "cortex-a53"
    assert (program.start().returncode, b"lacks fullfp16" in program.start().stderr) == (1, True)
    with pytest.raises(fw.DeviceError, match="knows no x86-64 or AArch64 processor 'pentium'"):
        fw.load(model, device="cpu@pentium")


def test_an_x86_64_that_lacks_the_instructions(tmp_path):
    need_x86_64("qemu-x86_64")
    program = Program(fw.load(model := dense(), device="cpu@x86-64-v3"), tmp_path)
    program.emulator = ["qemu-x86_64", "-cpu", "max"]
    assert_like_onnxruntime(program, model, ((), [floats(5, 64)]))
    for core, feature in (("core2duo", b"sse4.1"), ("SandyBridge", b"f16c"), ("max,-xsave", b"avx,")):
        program.emulator[-1] = core
        assert (finished := program.start()).returncode == 1 and b"lacks " + feature in finished.stderr


def test_wrong_weights_are_an_error(tmp_path):
    program = Program(fw.load(dense(), device="cpu"), tmp_path, "-fsanitize=address")
    fw.load(dense(), device="cpu").export(tmp_path, "other")
    good = (tmp_path / "net.weights").read_bytes()
    for name, content in {"cut": good[:-1], "long": good + b"0", "empty": b"", "bit": good[:-1] + b"\1"}.items():
        (tmp_path / name).write_bytes(content)
    reasons = dict.fromkeys(["cut", "long", "empty", "."], b"cut short") | {"absent": b"cannot read absent: No such"}
    for name, reason in (reasons | dict.fromkeys(["bit", "other.weights"], b"checksum")).items():
        assert (finished := program.start(weights=name)).returncode == 1
        assert reason in finished.stderr and b"Sanitizer" not in finished.stderr
    assert b"threads is -1" in program.start(threads=-1).stderr and program.start(threads=0).returncode == 0


TWO_MODELS = r"""
#include <cstdio>
#include "first.h"
#include "pool.h"
int main() {
    first *a = first_open("first.weights", 0);
    pool *b = pool_open("pool.weights", 2);
    float x[2] = {1, -2}, y[2], z[2];
    const void *in[] = {x}, *between[] = {y}, *none[] = {nullptr};
    void *middle[] = {y}, *out[] = {z};
    if (first_run(a, nullptr, in, middle) || pool_run(b, nullptr, between, out)) return 1;
    if (!first_run(a, nullptr, none, out) || first_output_shape(nullptr, 1, nullptr) != -1) return 2;
    std::printf("%g %g %s %s", z[0], z[1], pool_inputs[0].name, pool_inputs[0].shape);
    first_close(a), pool_close(b), pool_close(nullptr);
}
"""


def test_two_models_in_one_cpp_program_and_names_stay_text(tmp_path):
    need("c++")
    hostile = '*/ "; ??/ \\ %s $x größe\n#error'
    for name, op in (("first", "Neg"), ("pool", "Relu")):
        model = parsed(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}")
        model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = hostile
        fw.load(model, device="cpu").export(tmp_path, name)
    command = "c++", *STRICT, "-std=c++11", "first.o", "pool.o", "-xc++", "-", "-lpthread", "-o", "two"
    subprocess.run(command, input=TWO_MODELS, text=True, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "two", cwd=tmp_path).decode() == f"0 2 {hostile} [2]"


@pytest.mark.parametrize("name", ["", "2nd", "a-b", "../up", "größe", "int", "class", "_x", "size_t", "net\n"])
def test_a_name_that_c_cannot_use_is_refused(tmp_path, name):
    with pytest.raises(fw.InputError, match="not an identifier"):
        fw.load(dense(), device="cpu").export(tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "operator"),
    [
        ("(float[4] x) => (int64[1, n] y) { [find] at = NonZero(x) y = Neg(at) }", "NonZero 'find'"),
        ("(float[4] x) => (float[4] y) { [noise] y = RandomNormalLike(x) }", "RandomNormalLike 'noise'"),
        ("(float[4] x, int64[2] to) => (float[a, b] y) { [mould] y = Reshape(x, to) }", "Reshape 'mould'"),
    ],
)
def test_a_refusal_names_the_operator(tmp_path, text, operator):
    with pytest.raises(fw.UnsupportedError, match=f"cannot be exported.*{operator}"):
        fw.load(parsed(text), device="cpu").export(tmp_path)


def test_a_rank_that_depends_on_a_size_is_refused_with_the_way_out(tmp_path):
    model = parsed("(float[n, 4] x) => (float[] y) { y = Squeeze(x) }")
    with pytest.raises(fw.UnsupportedError, match=r"rank of output 'y'.*start its range at 2"):
        fw.load(model, device="cpu", sizes={"n": (1, 8)}).export(tmp_path)
    fw.load(model, device="cpu", sizes={"n": (2, 8)}).export(tmp_path)
    assert list(tmp_path.glob("*.h"))


def test_the_program_in_the_manual(tmp_path):
    need("cc")
    w = np.full((8, 4), 2.5, np.float32)
    (program,) = re.findall(r"```c\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.DOTALL)
    model = parsed("(float[rows, 8] x, float[rows, 4] c) => (float[rows, 4] y) { p = MatMul(x, w) y = Add(p, c) }", w=w)
    fw.load(model, device="cpu", sizes={"rows": (1, 64)}).export(tmp_path / "build")
    command = "cc", *STRICT, "-Ibuild", "build/net.o", "-xc", "-", "-lpthread", "-lm"
    subprocess.run(command, input=program, text=True, cwd=tmp_path, check=True)
    assert float(subprocess.check_output(tmp_path / "a.out", cwd=tmp_path)) == 2.5


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("(float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), "m.weights")
    assert main(["export", "m.weights", "-o", "out", "--name", "m", "--size", "n=1..8", "--size", "m=3"]) == 0
    assert '{"n", 1, 8},\n    {0, 0, 0}' in (tmp_path / "out/m.h").read_text() and "m.o" in capsys.readouterr().out
    assert main(["export", "m.weights", "-o", ".", "--name", "m"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
