import json
import logging
import os
import subprocess
import sys
import time
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import assert_same, parsed, reference_session

import fusewright as fw
from fusewright.cli import progress
from fusewright.compiler import pipeline
from fusewright.functions import Fn
from fusewright.graph import Value, rewrite
from fusewright.graph.primitives import Elementwise

BRANCH = """(float[4] x) => (float[4] y) {
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[4] p) { p = Exp(x) },
                      else_branch = b () => (float[4] n) { n = Neg(x) }>
}"""


def saved(text, **weights):
    onnx.save(parsed(text, **weights), "model.onnx")
    return "model.onnx"


def renamed(name):
    """A model whose input, node and output all carry a name."""
    model = parsed("(float[2] x) => (float[2] y) { y = Neg(x) }")
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = graph.node[0].name = name
    graph.output[0].name = graph.node[0].output[0] = f"{name}!"
    onnx.save(model, "model.onnx")
    return "model.onnx"


def test_run_gives_what_onnxruntime_gives(cli, layers, feed, device):
    np.savez("in.npz", **(inputs := feed()))
    status, out, err = cli("run", layers, "--inputs", "in.npz", "--output", "out.npz", "--device", device)
    assert (status, err) == (0, "") and "float32[3, 4]" in out and "random" not in out
    assert_same(np.load("out.npz")["y"], reference_session(layers).run(None, inputs)[0])


FORMS = {
    "fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_npy_files_in_any_form(cli, layers, feed, form):
    inputs = feed()
    np.save("x=1.npy", form(inputs["x"]))
    np.savez_compressed("rest.npz", c=form(inputs["c"]))
    assert cli("run", layers, "--input", "x=x=1.npy", "--inputs", "rest.npz", "-o", "y.npy").status == 0
    assert_same(np.load("y.npy"), reference_session(layers).run(None, inputs)[0])


def test_unnamed_arrays_are_taken_in_order(cli, layers, feed):
    np.savez("in.npz", *(inputs := feed()).values())
    assert cli("run", layers, "--inputs", "in.npz", "-o", "y.npy").status == 0
    assert_same(np.load("y.npy"), reference_session(layers).run(None, inputs)[0])


def test_scalars_bfloat16_and_a_lone_input(cli):
    np.save("x.npy", np.array(1.5, ml_dtypes.bfloat16))
    model = saved("(bfloat16 x) => (bfloat16 file) { file = Add(x, x) }")
    assert cli("run", model, "--input", "x.npy", "-o", "out").status == 0
    assert np.load("out")["file"].tolist() == 3


def test_random_inputs_are_announced_and_seeded(cli, layers):
    first, again, other = (cli("run", layers, "--shape", "x=5x8", "--seed", seed).out for seed in (1, 1, 2))
    assert "random" in first and "c float32[5, 4]" in first
    assert first == again and first.splitlines()[1] != other.splitlines()[1]
    assert "y  float32[7, 4]" in cli("run", "--shape", "rows=7", layers).out
    assert "y  float32[6, 4]" in cli("run", "--shape", "x=6x8", "c=6x4", layers).out


@pytest.mark.parametrize("command", ["run", "explain", "check", "bench"])
def test_names_are_never_markup(cli, command):
    model = renamed("[bold]a=b[/x] :smile: \x1b[31m")
    status, out, _ = cli(command, model, *["--seconds", 0] * (command == "bench"))
    assert status == 0 and "[bold]a=b[/x] :smile: \\x1b[31m" in out and "\x1b" not in out
    assert "\x1b" not in (failed := cli(command, model, "--shape", "z=1")).err and "[/x]" in failed.err


@pytest.mark.parametrize("name", ["a=b", "dir/x:0", "größe", "allow_pickle"])
def test_awkward_names_pass_through_files(cli, name):
    np.save("x.npy", np.float32([1, 2]))
    assert cli("run", renamed(name), "--input", f"{name}=x.npy", "-o", "out.npz").status == 0
    assert np.load("out.npz")[f"{name}!"].tolist() == [-1, -2]


MISTAKES = [
    (["--input", "x=missing.npy"], 2, "cannot read missing.npy"),
    (["--input", "x=~no-such-user/x.npy"], 2, "no-such-user"),
    (["--input", "x=x.npy"], 2, "lacks ['c']"),
    (["--input", "z=x.npy"], 2, "a name from ['x', 'c']"),
    (["--input", "x=x.npy", "c=x.npy"], 2, "input 'c' has shape [3, 8]"),
    (["--input", "x=objects.npy"], 2, "pickled objects"),
    (["--input", "x=cut.npy"], 2, "cut.npy is not a .npy or .npz file"),
    (["--inputs", "layers.onnx"], 2, "is not a .npy or .npz file"),
    (["--inputs", "words.npz"], 2, "expected float32"),
    (["--shape", "x=3x9"], 2, "input 'x' has shape [3, 9]"),
    (["--shape", "x=3xten"], 2, "write it as NAME=1x128"),
    (["--shape", "x=3x8", "--fast"], 2, "unrecognized arguments: --fast"),
    (["--output", "no/such/folder.npz"], 2, "cannot write"),
    (["--threads", "0"], 2, "threads"),
    (["--precision", "float4"], 2, "invalid choice"),
    (["--device", "cuda:99"], 3, "CUDA"),
    (["--device", "abacus"], 3, "there is no device 'abacus'"),
]


@pytest.mark.parametrize(("arguments", "status", "words"), MISTAKES)
def test_mistakes_are_explained(cli, layers, feed, arguments, status, words):
    np.save("x.npy", feed()["x"])
    np.save("objects.npy", np.array([{}]))
    np.savez("words.npz", **{name: x.astype(str) for name, x in feed().items()})
    (layers.parent / "cut.npy").write_bytes((layers.parent / "x.npy").read_bytes()[:-9])
    finished = cli("run", layers, *arguments)
    assert (finished.status, finished.out) == (status, "") and words in finished.err


@pytest.mark.posix
def test_bad_models_are_explained(cli):
    assert "cannot read nowhere.onnx" in cli("run", "nowhere.onnx").err
    os.mkfifo("pipe")
    assert "cannot read pipe: it is not a regular file" in cli("run", "pipe").err
    assert "hf://OWNER/REPO/PATH" in cli("run", "hf://only/two").err
    status, _, err = cli("explain", saved("(float[2] x) => (float[2] y) { y = local.Mystery(x) }"))
    assert status == 2 and "Mystery" in err


def test_bench(cli, layers, device):
    result = json.loads(cli("bench", layers, "--shape", "x=9x8", "--json", "--seconds", 0, "--device", device).out)
    plan = fw.load(layers, device=device).plan({"x": (9, 8)})
    assert [kernel["name"] for kernel in result["kernels"]] == [kernel.name for kernel in plan.kernels]
    assert list(result["startup_ms"]) == ["read", "open device", "compile", "first run"]
    assert 0 < result["latency_ms"]["min"] <= result["latency_ms"]["median"] <= result["latency_ms"]["p90"]
    assert all(kernel["ms"] > 0 and kernel["floor_ms"] > 0 for kernel in result["kernels"])


def test_sizes_that_were_guessed_are_named_beside_an_error(cli):
    text = "(float[batch, width] x) => (float[batch, 2] y) { y = MatMul(x, w) }"
    onnx.save(parsed(text, w=np.ones((5, 2), np.float32)), "open.onnx")
    status, _, err = cli("run", "open.onnx", "--shape", "batch=3")
    assert status == 2 and "as if given --shape width=128\n" in err
    assert "guessing" not in cli("run", "open.onnx", "--shape", "3x5").out
    assert "guessing" not in cli("run", "open.onnx", "--shape", "batch=3", "--size", "width=5").out


def test_bench_takes_ranges_of_sizes(cli, layers):
    assert "latency" in cli("bench", layers, "--size", "rows=2..8", "--seconds", "0").out


def test_check_takes_the_kernels_of_a_trusted_file(cli, layers, monkeypatch, tmp_path):
    cli("compile", layers, "-o", "model.fw")
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "empty"))
    status, _, log = cli("check", "model.fw", "--trusted", "--verbose")
    assert status == 0 and "compiling" not in log


def test_bench_can_check_too(cli, layers):
    assert json.loads(cli("bench", layers, "--check", "--json", "--seconds", 0).out)["check"].startswith("ok")


def test_explain_for_a_profile(cli, layers):
    assert "read_imagef" in cli("explain", layers, "--device", "mali-g610", "--source").out


def test_explain(cli, layers):
    fused, apart = cli("explain", layers).out, cli("explain", layers, "--no-fuse", "--source").out
    assert "MatMul Add Tanh" in fused and "boundary" in fused and "define void" not in fused
    assert "5 operators in 5 kernels" in apart and "define void" in apart


def test_explain_shows_the_ir_even_with_a_warm_cache(cli):
    model = saved("(float[4, 8] x) => (float y) { a = Relu(x)  b = Relu(x)  y = Add(a, b) }")
    plain = cli("explain", model).out
    _, traced, shared, kernel = cli("explain", model, "--ir").out.split("\n---- ")
    assert (traced.count("= max("), shared.count("= max(")) == (2, 1) and "= max(" not in plain
    assert shared.startswith("after eliminate_common_subexpressions") and kernel.split()[0] in plain


@pytest.mark.parametrize("options", [[], ["--precision", "float16"]])
def test_check_passes(cli, layers, device, options):
    status, out, _ = cli("check", layers, "--shape", "rows=5", "--device", device, *options)
    assert status == 0 and "ok" in out


def test_commands_follow_control_flow(cli):
    model = saved(BRANCH, zero=np.float32(0))
    assert "relative error" in cli("check", model).out
    assert "Exp" in cli("explain", model).out


def test_check_follows_loops_and_selections(cli):
    text = """(float[5, 2, 3] x) => (int64[4, n] y) {
        steps = RNN<hidden_size = 3>(x, w, w)  positive = Relu(steps)  y = NonZero(positive) }"""
    status, out, _ = cli("check", saved(text, w=np.float32([[[1, -2, 0], [0, 1, 1], [-1, 0, 1]]])))
    assert status == 0 and "ok" in out and any(line.startswith("y ") for line in out.splitlines())


def test_check_names_the_operator_that_was_miscompiled(cli, layers, monkeypatch, tmp_path):
    def sabotage(x):
        return Value(replace(x.op, fn=Fn.NEG), x.operands, x.shape, x.dtype) if x.op == Elementwise(Fn.TANH) else None

    optimize = pipeline.optimize
    monkeypatch.setattr(pipeline, "optimize", lambda roots, *rest: optimize(rewrite(roots, sabotage), *rest))
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "sabotaged"))
    status, out, _ = cli("check", layers, "--shape", "rows=5")
    assert status == 1 and "the first value that differs is the result of Tanh 'squash'" in out


def test_check_against_another_runtime(cli, layers, feed):
    np.savez("in.npz", **(inputs := feed()))
    (y,) = reference_session(layers).run(None, inputs)
    np.savez("right.npz", y=y)
    y[1, 2] = np.nan
    np.savez("wrong.npz", y=y)
    assert cli("check", layers, "--inputs", "in.npz", "--expected", "right.npz").status == 0
    status, out, _ = cli("check", layers, "--inputs", "in.npz", "--expected", "wrong.npz")
    assert status == 1 and "'y' differs, most at [1, 2]" in out


@pytest.mark.parametrize(
    ("expected", "flags", "status", "words"),
    [
        ([1e200, 1e200], [], 1, "FAILED"),
        ([5, 5], ["--tolerance", "nan"], 2, "not a finite number"),
        (["a", "b"], [], 2, "expected real numbers"),
        ([-1 + 1j, -2], [], 2, "expected real numbers"),
    ],
)
def test_check_passes_nothing_that_it_cannot_compare(cli, expected, flags, status, words):
    np.save("x.npy", [1.0, 2.0])
    np.save("y.npy", expected)
    finished = cli("check", renamed("x"), "--input", "x.npy", "--expected", "y.npy", *flags)
    assert finished.status == status and words in finished.out + finished.err


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a name is always text")
def test_a_report_on_a_file_whose_name_is_not_text(cli, layers):
    model = layers.rename(os.fsdecode(b"caf\xe9.onnx"))
    assert cli("explain", model, "--html", "page.html").status == 0
    assert "<title>caf\\udce9.onnx" in (layers.parent / "page.html").read_text()


def test_compile_then_run(cli, layers, monkeypatch, tmp_path):
    assert cli("compile", layers, "-o", "out.fw", "--shape", "rows=3", "--precision", "float16").status == 0
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "empty"))
    expected = cli("run", layers, "--shape", "rows=3", "--precision", "float16").out
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "also empty"))
    status, out, log = cli("run", "out.fw", "--shape", "rows=3", "--trusted", "--verbose")
    assert (status, out) == (0, expected) and "compiling" not in log
    assert "compiling" in cli("run", "out.fw", "--shape", "rows=3", "--verbose").err


def test_devices(cli, device):
    status, out, _ = cli("devices")
    assert status == 0 and device in [line.split()[0] for line in out.splitlines()] and "(default)" in out


def test_clearing_the_cache_spares_other_files(cli, layers, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    cli("run", layers)
    assert list(tmp_path.glob("kernels/*")) and str(tmp_path) in cli("cache").out
    assert cli("cache", "clear").status == 0
    assert not list(tmp_path.glob("kernels/*")) and layers.exists()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")
    seen = ""
    with progress.reporting(verbose=False):
        logging.getLogger("fusewright.test").info("at [/work]", extra={"progress": (1, 2)})
        for _ in range(1000 if terminal else 10):
            time.sleep(0.02)
            if "at [/work]" in (seen := seen + capsys.readouterr().err):
                break
    assert "at [/work]" in seen if terminal else seen == ""


def test_as_a_process_whose_reader_has_gone(layers):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fusewright", "explain", layers, "--source", "--device", "cpu"]
    with os.fdopen(writer) as pipe:
        finished = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_as_a_process_whose_disk_is_full():
    with open("/dev/full", "w") as full:
        finished = subprocess.run([sys.executable, "-m", "fusewright"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert finished.returncode == 2 and finished.stderr.startswith("error: cannot write to standard output")


@pytest.mark.parametrize("command", [("run", "-o"), ("explain", "--html"), ("compile", "-o")], ids=lambda x: x[0])
@pytest.mark.parametrize("victim", ["model.onnx", "data", "link", "in.npz", "x.npy"])
def test_no_input_is_written_over(cli, layers, feed, tmp_path, command, victim):
    onnx.save(onnx.load(layers), "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    os.link("model.onnx", "link")
    np.savez("in.npz", **feed())
    np.save("x.npy", feed()["x"])
    before = (tmp_path / victim).read_bytes()
    status, _, err = cli(command[0], "model.onnx", "--inputs", "in.npz", "-i", "x=x.npy", command[1], victim)
    assert status == 2 and "would overwrite the input" in err
    assert (tmp_path / victim).read_bytes() == before


@pytest.mark.parametrize(("failure", "expected"), [(MemoryError, 3), (OSError(28, "full"), 2), (KeyError, 70)])
def test_a_failure_is_no_difference_and_keeps_the_old_output(cli, layers, tmp_path, monkeypatch, failure, expected):
    def fail(*_):
        raise failure

    (tmp_path / "out.npz").write_bytes(b"earlier")
    monkeypatch.setattr(np, "save", fail)
    status, _, err = cli("run", layers, "-o", "out.npz")
    assert status == expected and "error: " in err and "Traceback" not in err
    assert (tmp_path / "out.npz").read_bytes() == b"earlier" and not list(tmp_path.glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize(
    ("line", "expected"), [("--version >&-", 2), ("--version 2>&-", 0), ("run absent.onnx 2>/dev/full", 2)]
)
def test_closed_and_full_streams(line, expected):
    finished = subprocess.run(f"{sys.executable} -m fusewright {line}", shell=True, capture_output=True, text=True)
    assert finished.returncode == expected and "Traceback" not in finished.stderr
