"""One plan for every size: `sizes=`, and what a model does without it."""

import pickle
import threading

import numpy as np
import pytest
from onnx_models import assert_like_onnxruntime, assert_same, floats, parsed, reference_session
from runtime.samples import assert_answer, assert_works, feed, layers, output_of, start

import fusewright as fw
from fusewright.cli import main
from fusewright.compiler.building import Builder
from fusewright.devices import open_device
from fusewright.index import guards, variable
from fusewright.kernel import builder
from fusewright.machines.nvidia import describe_nvidia
from fusewright.runtime.signature import value_of

f32 = np.float32


@pytest.fixture
def ahead(folder, monkeypatch):
    """Loads a model with `sizes=`, and compares it with onnxruntime on some feeds, for which no kernel may be built."""

    def check(device, model, feeds, sizes="any", **options):
        loaded, reference = fw.load(model, device=device, sizes=sizes, **options), reference_session(model)
        with monkeypatch.context() as patch:
            patch.setattr(type(open_device(device)), "load", lambda *_: pytest.fail("a kernel came late"))
            for inputs in feeds:
                for found, expected in zip(loaded.run(inputs).values(), reference.run(None, inputs), strict=True):
                    assert_same(found, expected, atol=1e-4)
        assert loaded.compilations == 1
        return loaded

    return check


ATTENTION = """(float[b, new, 16] x, float[b, past, 16] cache, float[b, total] mask) => (float[b, new, 16] y) {
    keys = Concat<axis = 1>(cache, x)  queries = MatMul(x, w)  transposed = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(queries, transposed)  wide = Unsqueeze(mask, one)  masked = Add(scores, wide)
    weights = Softmax(masked)  y = MatMul(weights, keys) }"""
ROW_BY_ROW = "(float[n, 2] x) => (float[m, 2] y) { s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s) }"


def step(b, new, past, total=None):
    return {"x": floats(b, new, 16), "cache": floats(b, past, 16), "mask": floats(b, total or new + past)}


def test_a_decoder_takes_any_batch_prompt_and_cache(ahead, device):
    sizes = (1, 1, 0), (1, 7, 0), (1, 1, 7), (3, 2, 1), (2, 70, 33), (1, 1, 3000), (0, 3, 2), (2, 0, 5), (2, 3, 4, 1)
    ahead(device, parsed(ATTENTION, w=floats(16, 16) / 4, one=[1]), [step(*own) for own in sizes])


def test_attention_loads_no_plan_for_a_million_keys(ahead):
    model = parsed("""(float[2, 16] q, float[n, 16] x) => (float[2, 16] y) {
        k = Concat<axis = 0>(x, q)  t = Transpose(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, k) }""")
    loaded = ahead("cpu", model, [{"q": floats(2, 16), "x": floats(9, 16)}])
    assert len(list(loaded._dispatcher.variants)) == 1


def test_an_image_network_takes_any_size_that_it_accepts(ahead, device):
    model = parsed(
        """(float[b, 3, h, w] x) => (float[b, 8, p, q] y) {
            fine = Conv<pads = [1, 1, 1, 1]>(x, first)  bent = Relu(fine)
            spread = Conv<pads = [1, 1, 1, 1], group = 8>(bent, each)
            coarse = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(spread)
            again = Resize(coarse, , twice)  both = Add(again, fine)  y = Resize<mode = "linear">(both, , odd) }""",
        first=floats(8, 3, 3, 3), each=floats(8, 1, 3, 3), twice=f32([1, 1, 2, 2]), odd=f32([1, 1, 0.8, 1.3]),
    )  # fmt: skip
    shapes = (1, 2, 2), (2, 6, 40), (1, 1, 4), (1, 64, 30), (1, 10, 1)  # A side of 1 is broadcast.
    loaded = ahead(device, model, [{"x": floats(b, 3, h, w)} for b, h, w in shapes])
    with pytest.raises(fw.InputError, match="broadcast"):
        loaded.run({"x": floats(1, 3, 5, 4)})
    assert loaded.compilations == 1


def test_sizes_of_0_and_1_broadcast_and_reduce(ahead, device):
    model = parsed(
        """(float[a, b] x, float[c, d] z) => (float[e, f] y, float[f] sums, float[b, b] gram) {
            y = Add(x, z)  sums = ReduceSum<keepdims = 0>(y, zero)  t = Transpose(x)  gram = MatMul(t, x) }""",
        zero=[0],
    )
    pairs = [(n, n) for n in (0, 1, 5)] + [(1, 5), (5, 1), (0, 1)]
    ahead(device, model, [{"x": floats(a, b), "z": floats(c, d)} for a, c in pairs for b, d in pairs if b])


@pytest.mark.parametrize(
    "condition",
    ["c = Identity(flag)", "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)", "n = Size(x) c = Greater(n, nine)"],
)
@pytest.mark.parametrize("other", ["e = Neg(x)", "keep = Less(x, zero) e = Compress(x, keep)"])
def test_both_sides_of_a_branch_are_ready(ahead, condition, other):
    model = parsed(
        f"""(float[n] x, bool flag) => (float[m] y) {{ {condition}
            z = If(c) <then_branch = a () => (float[] t) {{ t = Concat<axis = 0>(x, x) }},
                       else_branch = b () => (float[] e) {{ {other} }}>  y = Exp(z) }}""",
        zero=f32(0), nine=np.int64(9),
    )  # fmt: skip
    ahead("cpu", model, [{"x": abs(floats(n)) * s, "flag": np.array(s > 0)} for n in (1, 4, 30) for s in (1, -1)])


def test_the_pieces_between_counts_and_loops_are_ready(ahead, device):
    model = parsed(
        """(float[n] x) => (float[m] y, float[k, j] rows) {
            keep = Greater(x, zero)  some = Compress(x, keep)  go = Constant<value = bool {1}>()
            grown, rows = Loop(three, go, some) <
                body = b (int64 i, bool on, float[] was) => (bool more, float[] now, float[] row) {
                now = Concat<axis = 0>(was, x)  row = Neg(x)  more = Identity(on) }>
            y = Exp(grown) }""",
        zero=f32(0), three=np.int64(3),
    )  # fmt: skip
    ahead(device, model, [{"x": x} for x in (floats(20), -abs(floats(3)), f32([1]), floats(500))])


def test_a_count_among_the_inputs_may_be_any(ahead):
    model = parsed("(float[n] x, int64[1] k) => (float[k] y, int64[k] i) { y, i = TopK(x, k) }")
    ahead("cpu", model, [{"x": floats(n), "k": np.array([k])} for n, k in ((1, 1), (9, 3), (9, 9), (700, 40))])


@pytest.mark.parametrize(
    ("text", "operator"),
    [
        ("(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }", "Reshape"),
        ("(float[n] x, float[1] scale) => (float[m] y) { y = Resize(x, , scale) }", "Resize"),
        (ROW_BY_ROW, "SplitToSequence"),
    ],
)
def test_a_model_that_cannot_be_general_says_so_at_load(text, operator):
    with pytest.raises(fw.UnsupportedError, match=f"cannot be compiled for all its sizes.*{operator}"):
        fw.load(parsed(text), device="cpu", sizes="any")


def test_a_short_range_of_such_a_model_is_compiled_size_by_size(ahead):
    model = parsed(ROW_BY_ROW)
    ahead("cpu", model, [{"x": floats(n, 2)} for n in range(1, 7)], {"n": (1, 6)})
    assert_like_onnxruntime("cpu", model, *({"x": floats(n, 2)} for n in (3, 9, 12)))


def test_a_call_outside_a_range_is_told_the_range():
    model = layers(sizes={"rows": (2, 32)})
    for rows in (2, 32):
        assert_works(model, rows)
    for rows in (1, 33):
        with pytest.raises(fw.InputError, match=f"'rows' is {rows}.*2 to 32"):
            model.run(feed(rows))
    with pytest.raises(fw.InputError, match="7 to 7"):
        layers(sizes={"x:0": 7}).plan({"x": (8, 24)})


@pytest.mark.parametrize("sizes", ["all", 5, {"rows": (3, 2)}, {"rows": -1}, {"rows": 1.5}, {"cols": 2}, {"x:1": 24}])
def test_a_mistake_in_sizes_is_explained(sizes):
    with pytest.raises(fw.InputError, match="sizes"):
        layers(sizes=sizes)


def test_a_file_and_a_pickle_keep_the_ranges(folder, tmp_path, monkeypatch):
    model = layers(sizes={"rows": (1, 64)})
    model.save(tmp_path / "m.fw")
    pickled = pickle.loads(pickle.dumps(model))
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(Builder, "build", lambda *_: pytest.fail("it compiled"))
    for again in (pickled, *(fw.load(tmp_path / "m.fw", device="cpu", trusted=True, threads=n) for n in (1, 5))):
        assert_works(assert_works(again, 1), 64)
        with pytest.raises(fw.InputError, match="1 to 64"):
            again.run(feed(65))


def test_the_command_line_declares_sizes(tmp_path):
    layers().save(tmp_path / "m.fw")
    for flag, ranges in (("rows=2..9", {"rows": (2, 9)}), ("any", {})):
        assert not main(["compile", str(tmp_path / "m.fw"), "-d", "cpu", "--size", flag, "-o", str(tmp_path / "n.fw")])
        loaded = fw.load(tmp_path / "n.fw", device="cpu", trusted=True)
        assert (loaded.options.sizes, assert_works(loaded, 9).compilations) == (ranges, 0)


def test_one_row_and_many_take_different_kernels_of_one_plan():
    sketch, w = fw.Sketch(), floats(256, 8192)
    sketch.output("y", sketch.input("x", ("n", 256)) @ w)
    model = sketch.compile(device="cpu", sizes="any")
    (few,), (many,) = (model.plan({"x": (n, 256)}).kernels for n in (1, 1000))
    assert few.name != many.name and len(list(model._dispatcher.variants)) == 1
    for x in (floats(n, 256) for n in (*range(1, 20), 100, 1000)):
        np.testing.assert_allclose(model.run({"x": x})["y"], x @ w, atol=1e-3)


def test_jit_compiles_once_more_whichever_axis_changes(folder):
    softmax, models = fw.jit(lambda x: fw.softmax(x * 2), device="cpu"), set()
    for x in (floats(*shape) for shape in ((1, 20), (1, 30), (4, 30), (9, 1), (0, 3), (2, 5000))):
        np.testing.assert_allclose(softmax(x), np.exp(x * 2) / np.exp(x * 2).sum(1, keepdims=True), rtol=1e-4)
        models.add(softmax.model(x))
    assert sum(model.compilations for model in models) == 2


def test_a_call_does_not_wait_for_a_compilation_that_it_does_not_need(folder, monkeypatch):
    model, begun, may_end, build = assert_works(layers(), 5), threading.Event(), threading.Event(), Builder.build
    monkeypatch.setattr(Builder, "build", lambda *call: begun.set() or (may_end.wait(60) and build(*call)))
    (other := threading.Thread(target=assert_works, args=(model, 6))).start()
    assert begun.wait(60)
    model._checked.clear(), model._dispatcher.bindings.clear()
    assert_works(model, 5)
    assert other.is_alive()
    may_end.set(), other.join()
    assert model.compilations == 2


@pytest.mark.posix
def test_a_child_forked_while_another_thread_compiles_works(folder):
    script = """import threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
(other := threading.Thread(target=lambda: [assert_works(layers(n), n) for n in range(20, 28)])).start()
for rows in (3, 4, 5):
    time.sleep(0.1)
    if not (child := os.fork()):
        os._exit(assert_works(layers(rows), rows).compilations)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert output_of(start(script)).split() == ["1"] * 3


@pytest.mark.posix
def test_a_fork_waits_for_a_finalizer_that_is_inside_llvm(folder):
    script = """import signal, threading, time, warnings
from llvmlite.binding import ffi
warnings.simplefilter("ignore", DeprecationWarning)
assert_works(layers(3), 3)
def finalizer():
    with ffi.lib._lock:
        inside.set(), time.sleep(0.3)
inside = threading.Event()
threading.Thread(target=finalizer).start(), inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(assert_works(layers(4), 4).compilations)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert output_of(start(script)).split() == ["1"]


def held_bytes(executor):
    if hasattr(executor, "store"):
        bound = (x.buffer for launches in executor.launches for x in launches.bound.values())
        return sum(x.size for x in {*executor.store.buffers.values(), *bound})
    if hasattr(executor, "states"):
        return sum(x.size for state in executor.states.values() for x in state.allocations.values())
    return sum(map(len, executor.spare)) + sum(len(block) for x in executor.recyclers.values() for block in x.free)


def test_memory_goes_back_after_a_large_call(device):
    model = assert_works(assert_works(layers(sizes="any", device=device), 10), 300_000)
    assert held_bytes(model.session.executor) > 40e6
    for _ in range(1 if device == "cpu" else 8):
        assert_works(model, 10)
    assert held_bytes(model.session.executor) < 5e6
    assert_works(model, 30_000)


def test_a_gpu_indexes_in_32_bits_until_the_sizes_need_more():
    """No GPU is needed to see that the guard on the narrow kernel turns away what would overflow it."""
    n, k = variable("n", 0, 2**31 - 1, example=100), builder.Builder(describe_nvidia(90, 132, 1 << 16), 1, 32)
    row = k.symbol(k.index(k.thread), n)
    with guards.recording() as assumed:
        assert (k.index(row * 4096 + 7).dtype, k.index(row * n * n * 4096).dtype) == (np.int32, np.int64)
        k.finish("probe")
    served = [all(value_of(x, {"n": size}) >= 0 for x in assumed) for size in (0, 500_000, 2**31 // 4096 + 1)]
    assert served == [True, True, False]


def test_a_sum_that_grows_long_is_shared_out(ahead):
    model = parsed("(float[n] x) => (float y) { y = ReduceMean<keepdims = 0>(x) }")
    loaded = ahead("cpu", model, [{"x": floats(n)} for n in (1, 1000, 3_000_001)], threads=2)
    assert [len(loaded.plan({"x": (n,)}).kernels) for n in (1000, 3_000_001)] == [1, 2]


def on_gpu(device, array):
    if device == "cuda":
        return pytest.importorskip("torch").from_numpy(array).cuda()
    return pytest.importorskip("pyopencl.array").to_device(open_device(device).queue, array)


@pytest.mark.parametrize("sizes", ["any", None])
def test_slices_on_a_gpu_need_no_plan_each(folder, device, sizes, monkeypatch):
    if device == "cpu":
        pytest.skip("the host packs them")
    model, inputs = layers(device=device, sizes=sizes), {"x": floats(30, 50), "c": floats(50, 30)}
    x, c = (on_gpu(device, array) for array in inputs.values())
    for number, rows in enumerate((5, 6, 1, 15, 7)):
        if sizes or number > 1:
            monkeypatch.setattr(type(open_device(device)), "load", lambda *_: pytest.fail("a kernel came late"))
        cut = lambda x, c: {"x": x[: 2 * rows : 2, rows % 4 :][:, :24], "c": c.T[:rows, 3:43]}  # noqa: B023, E731
        y = model.run(cut(x, c))["y"]
        assert_answer(y.numpy() if device == "cuda" else y.get(), cut(**inputs))
