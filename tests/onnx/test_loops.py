"""Recurrences and scans, whose steps repeat within one plan."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_like_onnxruntime, assert_same, floats, parsed, reference_session

import fusewright as fw

STACKED = parsed(
    """(float[t, b, 6] x) => (float[t, b, 6] y, float[1, b, 6] last) {
        embedded = MatMul(x, e)
        both = LSTM<hidden_size = 3, direction = "bidirectional">(embedded, w, r)
        sides = Transpose<perm = [0, 2, 1, 3]>(both)  joined = Reshape(sides, shape)
        steps, last = GRU<hidden_size = 6>(joined, u, q)
        flat = Squeeze(steps, one)  y = Add(flat, embedded) }""",
    e=floats(6, 6), w=floats(2, 12, 6), r=floats(2, 12, 3) / 2, u=floats(1, 18, 6), q=floats(1, 18, 6) / 3,
    shape=[0, 0, 6], one=[1],
)  # fmt: skip


def test_a_gpu_narrows_the_indices_of_a_loop_over_an_open_length(opencl):
    assert_like_onnxruntime("opencl@mali-g610", STACKED, *({"x": floats(t, 2, 6)} for t in (5, 6)), atol=1e-4)


def test_stacked_recurrences_share_their_kernels_among_lengths(device):
    lengths = (5,) if device == "opencl" else (5, 6, 16, 15, 2, 1, 5)
    loaded = assert_like_onnxruntime(device, STACKED, *({"x": floats(t, 2, 6)} for t in lengths), atol=1e-4)
    assert loaded.compilations <= 3  # the first length, the others, and a single step
    assert {kernel.segment for kernel in loaded.plan({"x": (6, 2, 6)}).kernels} == {0}


def test_a_loop_is_tuned_saved_and_run_in_the_callers_workspace(tmp_path, monkeypatch):
    feed = {"x": floats(7, 1, 6)}
    loaded = assert_like_onnxruntime("cpu", STACKED, feed, atol=1e-4, tune=True)
    assert len(loaded.profile(feed)) == len(loaded.plan(inputs=feed).kernels)
    loaded.save(tmp_path / "model.fw")
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    again = fw.load(tmp_path / "model.fw", trusted=True)
    found = again.run(feed, workspace=np.empty(again.plan(inputs=feed).workspace_bytes, np.uint8))
    assert_same(found["y"], reference_session(STACKED).run(None, feed)[0], atol=1e-4)
    assert again.compilations == 0


def test_scans_nest_and_see_the_values_around_them(device):
    model = parsed(
        """(float[3] start, float[n, m, 3] x) => (float[3] end, float[n, m, 3] all, float[n, 3] same) {
            gain = Tanh(start)
            end, all, same = Scan(start, x) <num_scan_inputs = 1, body = outer (s, rows) => (t, inner, fixed) {
                bias = ReduceMean<keepdims = 0>(rows, zero)  fixed = Neg(gain)
                t, inner = Scan(s, rows) <num_scan_inputs = 1, body = g (a, row) => (b, c) {
                    m = Mul(a, gain)  n = Add(m, bias)  b = Add(n, row)  c = Sub(row, s) }> }> }""",
        zero=[0],
    )
    shapes = [(4, 3), (3, 5), (1, 2), (2, 1)][: 4 if device == "cpu" else 1]
    assert_like_onnxruntime(device, model, *({"start": floats(3), "x": floats(n, m, 3)} for n, m in shapes))


@pytest.mark.parametrize("table", ["x", "w"])
def test_a_scan_over_constants_takes_each_of_their_rows(table):
    model = parsed(
        f"""(float[5, 2] x) => (float[2] y, float[4, 2] picked) {{
            sum, picked = Scan(zeros, ids) <num_scan_inputs = 1, body = g (s, id) => (t, row) {{
                row = Gather({table}, id)  t = Add(s, row) }}>
            y = Add(sum, zeros) }}""",
        zeros=np.float32([0, 0]), ids=[3, 0, 4, 3], w=floats(5, 2),
    )  # fmt: skip
    assert_like_onnxruntime("cpu", model, {"x": floats(5, 2)})


def test_a_scan_that_needs_its_rows_as_sizes_runs_in_steps():
    model = parsed(
        """(float[9] x, int64[n, 1] counts) => (float[n] y) {
            y = Scan(counts) <num_scan_inputs = 1, body = g (count) => (sum) {
                some = Slice(x, zero, count)  sum = ReduceSum<keepdims = 0>(some) }> }""",
        zero=[0],
    )
    assert_like_onnxruntime("cpu", model, {"x": floats(9), "counts": np.array([[3], [9], [5]])})


def test_a_loop_that_only_counts_needs_no_cut(device):
    model = parsed(
        """(float[n] x, int64 trips, bool start) => (float[n] last, float[k] sums) {
            last, sums = Loop(trips, start, x) <body = g (int64 i, bool going, float[n] old)
                                                      => (bool more, float[n] new, float sum) {
                more = Identity(going)  gain = Gather(w, i)  scaled = Mul(old, gain)  new = Add(scaled, x)
                sum = ReduceSum<keepdims = 0>(new) }> }""",
        w=floats(20),
    )
    calls = [(4, True), (19, True), (20, True), (19, True), (1, True), (0, True), (4, False)][
        : 4 if device == "opencl" else 7
    ]
    feeds = [{"x": floats(3), "trips": np.array(trips), "start": np.array(start)} for trips, start in calls]
    loaded = assert_like_onnxruntime(device, model, *feeds)
    assert {kernel.segment for kernel in loaded.plan(inputs=feeds[0]).kernels} == {0}
    with pytest.raises(fw.InputError, match="out of range in Gather"):
        loaded.run(feeds[0] | {"trips": np.array(21)})


def test_a_loop_whose_state_grows_despite_its_declaration_is_unrolled():
    model = parsed("""(float[n] x, int64 trips) => (float[k] y) {
        y = Loop(trips, "", x) <body = g (int64 i, bool going, float[m] old) => (bool more, float[m] new) {
            more = Identity(going)  new = Concat<axis = 0>(old, x) }> }""")
    x = floats(2)
    assert_same(fw.load(model, device="cpu").run({"x": x, "trips": np.array(3)})["y"], np.tile(x, 4))


def test_a_state_may_take_its_shape_in_the_first_iteration():
    model = parsed(
        """(float[n] x, int64 trips) => (float[k] y, float[t, k] all) {
            y, all = Loop(trips, "", zero) <body = g (int64 i, bool going, float[m] old)
                                                  => (bool more, float[m] new, float[m] row) {
                more = Identity(going)  gain = Gather(w, i)  sum = Add(old, x)
                row = Mul(sum, gain)  new = Tanh(row) }> }""",
        zero=np.zeros(1, np.float32),
        w=floats(60),
    )
    feeds = [{"x": floats(3), "trips": np.array(trips)} for trips in (2, 40, 41, 60)]
    loaded = assert_like_onnxruntime("cpu", model, *feeds)
    assert max(kernel.turns for kernel in loaded.plan(inputs=feeds[-1]).kernels) == 59
    assert loaded.compilations == 2


def test_a_loop_over_sizes_can_give_a_size():
    model = parsed(
        """(float[n] x) => (float[k] y) {
            trips = Size(x)
            sum = Loop(trips, "", zero) <body = g (int64 i, bool going, int64[1] old) => (bool more, int64[1] new) {
                more = Identity(going)  new = Add(old, i) }>
            y = Tile(x, sum) }""",
        zero=[0],
    )
    assert_like_onnxruntime("cpu", model, *({"x": floats(n)} for n in (3, 4, 5)))


def test_a_sketch_can_call_a_recurrent_model(tmp_path):
    onnx.save(STACKED, path := tmp_path / "model.onnx")
    sketch = fw.Sketch()
    sketch.output("y", -fw.call(path, {"x": 2 * sketch.input("x", ("time", 2, 6), "float32")})["y"])
    assert sketch.validate(device="cpu") == []
    x = floats(5, 2, 6)
    (expected, _) = reference_session(STACKED).run(None, {"x": 2 * x})
    assert_same(sketch.compile(device="cpu").run({"x": x})["y"], -expected, atol=1e-4)


@pytest.mark.parametrize("trips", ['""', "most"])
def test_a_loop_stops_at_the_iteration_that_its_data_say(device, trips):
    """A further iteration would look past the end of the table."""
    model = parsed(
        f"""(float[n] x, float[m] table, int64 most) => (float[n] last, float[k, n] all) {{
            size = Size(table)
            last, all = Loop({trips}, yes, x) <body = g (int64 i, bool going, old) => (more, new, row) {{
                gain = Gather(table, i)  sum = Add(old, gain)  new = Sin(sum)  row = Neg(old)
                next = Add(i, one)  more = Less(next, size) }}> }}""",
        yes=True,
        one=1,
    )
    cases = [(5, 1, 9), (5, 2, 9), (5, 7, 3)]
    cases += [(5, 256, 999), (5, 601, 257), (40000, 5, 4), (0, 3, 9)] if device == "cpu" else []
    feeds = [{"x": floats(n), "table": floats(m), "most": np.array(most)} for n, m, most in cases]
    assert_like_onnxruntime(device, model, *feeds, atol=1e-4)


def test_a_counted_loop_can_lie_within_one_that_stops():
    model = parsed(
        """(float[3] start, float[m, 3] x) => (float[3] end, int64[k] iterations) {
            end, iterations = Loop("", yes, start) <body = outer (int64 i, bool going, old) => (more, new, iteration) {
                new = Scan(old, x) <num_scan_inputs = 1, body = g (float[3] a, float[3] row) => (float[3] b) {
                    c = Abs(row)  b = Add(a, c) }>
                least = ReduceMin<keepdims = 0>(new)  more = Less(least, limit)  iteration = Identity(i) }> }""",
        yes=True,
        limit=np.float32(50),
    )
    assert_like_onnxruntime("cpu", model, *({"start": floats(3), "x": floats(m, 3)} for m in (4, 5, 2)))
