"""Control flow, and sizes that depend on data."""

import numpy as np
import pytest
from onnx_models import assert_like_onnxruntime, floats, one_node, parsed

import fusewright as fw
from fusewright.frontends.onnx import read

GROWING_LOOP = """(float[n] x, int64 trips, float limit) => (float[m] last, float[k] sums) {
    start = Constant<value = bool {1}>()
    last, sums = Loop(trips, start, x) <body = g (int64 i, bool going, so_far) => (bool more, next, float sum) {
        step = Cast<to = 1>(i)
        shifted = Add(x, step)
        scaled = Mul(shifted, w)
        next = Concat<axis = 0>(so_far, scaled)
        sum = ReduceSum<keepdims = 0>(next)
        more = Less(sum, limit)
    }>
}"""


def is_one_graph(model):
    return read(model).steps(lambda source: None) is None


def test_shape_arithmetic_costs_no_cut_and_no_kernel():
    model = parsed(
        """(float[a, b, 6] x) => (float[a, c] y) {
            shape = Shape(x)  rows = Slice(shape, zero, one)  rest = Slice(shape, one, three)
            columns = ReduceProd(rest)  target = Concat<axis = 0>(rows, columns)
            flat = Reshape(x, target)  y = Relu(flat) }""",
        zero=[0], one=[1], three=[3],
    )  # fmt: skip
    loaded = assert_like_onnxruntime(
        "cpu", model, *({"x": floats(a, b, 6)} for a, b in [(2, 3), (4, 5), (1, 7), (5, 5)])
    )
    assert is_one_graph(model)
    assert len(loaded.plan({"x": (3, 4, 6)}).kernels) == 1


def test_a_variant_is_keyed_on_the_values_it_read():
    model, feed = one_node("Slice", floats(40), np.array([0]), np.array([9]), None, np.array([1]))
    bounds = [(0, 9, 1), (3, 9, 1), (4, 11, 2), (9, 4, 1), (5, 5, 1), (-3, 99, 1), (12, 2, -3), (6, 13, 3), (0, 9, 1)]
    feeds = [feed | {"x1": np.array([a]), "x2": np.array([b]), "x4": np.array([c])} for a, b, c in bounds]
    assert_like_onnxruntime("cpu", model, *feeds)


@pytest.mark.parametrize("condition", ["c = Identity(flag)", "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)"])
def test_if_takes_each_branch_with_its_own_shape(condition):
    model = parsed(
        f"""(float[n] x, bool flag) => (float[m] y) {{ {condition}
            y = If(c) <then_branch = a () => (float[] t) {{ t = Concat<axis = 0>(x, x) }},
                       else_branch = b () => (float[] e) {{ e = Neg(x) }}> }}""",
        zero=np.float32(0),
    )
    feeds = [{"x": abs(floats(3)) * sign, "flag": np.array(sign > 0)} for sign in (1, -1, 1)]
    assert_like_onnxruntime("cpu", model, *feeds)


def test_a_branch_that_is_not_taken_may_be_impossible():
    model = parsed(
        """(float[n] x, bool flag) => (float[m] y) {
            y = If(flag) <then_branch = a () => (float[] t) { t = Add(x, w) },
                          else_branch = b () => (float[] e) { e = Neg(x) }> }""",
        w=floats(4),
    )
    assert is_one_graph(model)
    feeds = {"x": floats(3), "flag": np.array(False)}, {"x": floats(4), "flag": np.array(True)}
    assert_like_onnxruntime("cpu", model, *feeds)


def test_a_loop_carries_growing_values_and_stops_on_its_condition(device):
    x, model = abs(floats(3)), parsed(GROWING_LOOP, w=np.float32(0.5))
    cases = [(3, 1e9), (50, 40), (0, 1e9)] if device == "cpu" else [(2, 1e9)]
    feeds = [{"x": x, "trips": np.array(trips), "limit": np.array(limit, np.float32)} for trips, limit in cases]
    assert_like_onnxruntime(device, model, *feeds)


def test_a_loop_that_never_runs_gives_a_copy_of_its_input():
    x = floats(3)
    feed = {"x": x, "trips": np.array(0), "limit": np.float32(0)}
    assert not np.shares_memory(fw.load(parsed(GROWING_LOOP, w=np.float32(1)), device="cpu").run(feed)["last"], x)


def test_loops_branches_sequences_and_computed_sizes_nest():
    model = parsed(
        """(float[n, 4] x, int64 trips) => (float[m] y) {
            none = SequenceEmpty<dtype = 1>()
            start = Constant<value = bool {1}>()
            parts = Loop(trips, start, none) <body = g (int64 i, bool going, old) => (bool more, new) {
                more = Identity(going)
                row = Gather(x, i)
                odd = Mod(i, two)
                c = Cast<to = 9>(odd)
                part = If(c) <then_branch = a () => (float[] t) { keep = Greater(row, w) t = Compress(row, keep) },
                              else_branch = b () => (float[] e) { e = Mul(row, w) }>
                new = SequenceInsert(old, part)
            }>
            y = ConcatFromSequence<axis = 0>(parts) }""",
        two=np.int64(2),
        w=floats(4),
    )
    assert_like_onnxruntime("cpu", model, *({"x": floats(6, 4), "trips": np.array(trips)} for trips in (6, 3)))


def test_scan_follows_its_axes_and_directions():
    model = parsed("""(float[2] start, float[2, n] a, float[n, 2] b) => (float[2] end, float[2, n] all) {
        end, all = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = g (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u) {
                m = Mul(s, p) t = Add(m, q) u = Neg(t) }> }""")
    assert_like_onnxruntime("cpu", model, *({"start": floats(2), "a": floats(2, n), "b": floats(n, 2)} for n in (5, 1)))


def test_computed_lengths_compile_only_a_few_times():
    model = parsed(
        """(float[n] durations) => (float[m] y) {
            total = ReduceSum<keepdims = 0>(durations)  count = Cast<to = 7>(total)
            steps = Range(zero, count, one)  real = Cast<to = 1>(steps)  y = Mul(real, total) }""",
        zero=np.int64(0), one=np.int64(1),
    )  # fmt: skip
    loaded = assert_like_onnxruntime("cpu", model, *({"durations": np.float32([n, 0.5])} for n in range(60)))
    again = fw.load(model, device="cpu")
    again.run({"durations": np.float32([40, 0])})
    assert again.compilations == 0  # a new process meets another length first, and still finds its kernels
    assert loaded.compilations <= 5  # the sum; then lengths of 0, of 1, up to 16 and up to 64


def test_a_size_class_gets_the_same_kernels_whichever_size_came_first(tmp_path, monkeypatch):
    model, kernels = parsed("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=floats(64, 64)), []
    for rows in (2, 11):
        monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / str(rows)))
        loaded = assert_like_onnxruntime("cpu", model, {"x": floats(99, 64)}, {"x": floats(rows, 64)})
        kernels.append([kernel.source for kernel in loaded.plan({"x": (12, 64)}).kernels])
    assert kernels[0] == kernels[1]
