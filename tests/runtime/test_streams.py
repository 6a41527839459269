"""State that stays on the device between calls."""

from functools import cache

import numpy as np
import pytest
from decoders import VOCABULARY, decoder, reference_logits, step_inputs
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import floats, parsed, reference_session

import fusewright as fw
from fusewright.runtime.options import Options

IDS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 12))


@cache
def loaded(grouped, device):
    return fw.load(decoder(grouped), device=device)


@cache
def summing(device):
    """Each step appends rows of a table, and gives the sum of all so far."""
    sketch = fw.Sketch()
    rows = fw.take(np.arange(40, dtype=np.float32).reshape(10, 4), sketch.input("x", ("new",), "int64"), axis=0)
    present = sketch.output("present", np.concatenate([sketch.input("past", ("n", 4)), rows]))
    sketch.output("y", present[:, 0].sum() / 4)
    return sketch.compile(device=device)


def total(stream, *rows):
    return stream.run({"x": list(rows)})["y"]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_decoder_follows_onnxruntime_and_writes_only_new_rows(device, grouped):
    model, expected = loaded(grouped, device), reference_logits(decoder(grouped))(IDS)
    stream, seen = model.stateful(capacity=12), set()
    for start, end in (0, 5), (5, 6), (6, 7), (7, 10), (4, 5), (0, 2), (2, 12):
        stream.truncate(start)
        (logits,) = stream.run(step_inputs(stream.inputs, IDS[:, start:end], start)).values()
        assert_allclose(logits, expected[:, start:end], atol=1e-4)
        seen.add((model.compilations, *(id(own.buffer) for own in stream._now.held)))
    assert (stream.length, len(seen)) == (12, 1)


def test_each_sequence_of_a_padded_batch_goes_on_from_its_own_end(device):
    stream, logits = loaded(True, device).stateful(capacity=12), reference_logits(decoder(True))
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    stream.run({"input_ids": IDS[:, :4], "attention_mask": mask})
    found = stream.run({"input_ids": IDS[:, 4:5], "attention_mask": np.c_[mask, [1, 1]]})["logits"]
    assert_allclose(found[:, 0], [logits(IDS[0, :5])[0, -1], logits(IDS[1, [0, 1, 4]])[0, -1]], atol=1e-4)


def test_arrays_on_the_device_stay_there(opencl):
    stream = summing(opencl).stateful()
    y = stream.run({"x": [3]}, on_device=["y"])["y"]
    assert stream.run({"x": y.astype(np.int64).reshape(1)})["y"].get() == 6


def test_a_failed_step_leaves_the_state_as_it_was(device):
    stream = summing(device).stateful(capacity=5)
    assert total(stream, 1, 2, 3) == 6
    with pytest.raises(fw.InputError, match="from a length of 3 to 6, but the stream's capacity is 5"):
        total(stream, 1, 1, 1)
    with pytest.raises(fw.InputError, match="out of range"):
        total(stream, 9, 10)
    with pytest.raises(fw.InputError, match="has the unknown"):
        stream.run({"x": [1], "past": np.zeros((1, 4))})
    assert total(stream, 4, 5) == 15
    assert_array_equal(stream.state()["past"], np.arange(4, 24).reshape(5, 4))


def test_streams_are_independent_and_share_kernels(device):
    model = summing(device)
    first, second = model.stateful(), model.stateful({"past": "present"}, capacity=1000)
    assert total(first, 2) == 2
    compilations = model.compilations
    for turn in range(1, 30):  # Without a capacity, the buffer grows several times.
        assert (total(first, *[1] * 9), total(second, 3)) == (2 + 9 * turn, 3 * turn)
    first.reset()
    assert (total(first, 7), total(second, 0), model.compilations) == (7, 87, compilations)


def test_recurrent_state_takes_an_unnamed_batch_from_the_first_step(device):
    text = """(float[?, 8] x, float[1, ?, 8] state, int64 rate) => (float[?, 8] y, float[1, ?, 8] stateN) {
        wide = Equal(rate, usual)
        scaled = If (wide) <then_branch = a () => (float[?, 8] s) { s = Identity(x) },
                            else_branch = b () => (float[?, 8] t) { t = Neg(x) }>
        steps = Unsqueeze(scaled, zero)
        all, stateN = GRU <hidden_size = 8> (steps, w, r, , , state)
        y = Squeeze(stateN, zero)
    }"""
    model = parsed(text, usual=16000, zero=[0], w=floats(1, 24, 8), r=floats(1, 24, 8))
    stream, session = fw.load(model, device=device).stateful(), reference_session(model)
    state = np.zeros((1, 3, 8), np.float32)
    for rate in 16000, 16000, 8000:
        inputs = {"x": floats(3, 8), "rate": np.array(rate)}
        y, state = session.run(None, inputs | {"state": state})
        assert_allclose(stream.run(inputs)["y"], y, atol=1e-5)
    with pytest.raises(fw.InputError):
        stream.run({"x": floats(2, 8), "rate": 8000})


def test_a_merged_decoder_keeps_the_keys_of_its_encoder(device):
    text = """(float[batch, new, 4] x, float[batch, frames, 4] heard, bool[1] use_cache_branch,
               float[batch, past, 4] "past.decoder.key", float[batch, heard_length, 4] "past.encoder.key")
        => (float[batch, 1, 4] y, float[batch, total, 4] "present.decoder.key", float[?, ?, 4] "present.encoder.key") {
        y, "present.decoder.key", "present.encoder.key" = If (use_cache_branch) <
            then_branch = later () => (float[?, 1, 4] y1, float[?, ?, 4] d1, float[?, ?, 4] e1) {
                d1 = Concat <axis = 1> ("past.decoder.key", x)  e1 = Identity(nothing)
                a1 = ReduceSum(d1, one)  b1 = ReduceSum("past.encoder.key", one)  y1 = Mul(a1, b1) },
            else_branch = first () => (float[?, 1, 4] y0, float[?, ?, 4] d0, float[?, ?, 4] e0) {
                d0 = Identity(x)  e0 = Neg(heard)
                a0 = ReduceSum(d0, one)  b0 = ReduceSum(e0, one)  y0 = Mul(a0, b0) }>
    }"""
    stream = fw.load(parsed(text, one=[1], nothing=floats(0, 1, 4)), device=device).stateful(capacity=6)
    x, heard = floats(1, 7, 4), floats(1, 20, 4)
    with pytest.raises(fw.InputError, match="capacity is 6"):
        stream.run({"x": x, "heard": heard})
    for start, end in (0, 3), (3, 4), (2, 6):
        stream.truncate(start)
        y = stream.run({"x": x[:, start:end], "heard": heard})["y"]
        assert_allclose(y[0], -x[:, :end].sum(1) * heard.sum(1), rtol=1e-4)


def test_a_sliding_window_is_replaced_and_so_cannot_be_cut_back(device):
    text = """(float[new] x, float[n] past) => (float y, float[m] present) {
        seen = Concat <axis = 0> (past, x)  present = Slice(seen, start, end)  y = ReduceSum <keepdims = 0> (seen) }"""
    stream = fw.load(parsed(text, start=[-3], end=[1 << 40]), device=device).stateful(capacity=3)
    assert [stream.run({"x": [n, n]})["y"] for n in (1, 2, 3, 4)] == [2, 6, 11, 16]
    with pytest.raises(fw.UnsupportedError, match="'past' has been overwritten"):
        stream.truncate(2)


def test_a_model_whose_sizes_depend_on_data_keeps_state_too(device):
    text = """(float[new] x, float[n] past) => (float y, float[m] present) {
        kept = Greater(x, zero)  rows = Compress(x, kept)
        present = Concat <axis = 0> (past, rows)  y = ReduceSum <keepdims = 0> (present) }"""
    stream = fw.load(parsed(text, zero=np.float32(0)), device=device).stateful(capacity=3)
    assert [stream.run({"x": x})["y"] for x in ([1, -1], [-2, 2])] == [1, 3]
    with pytest.raises(fw.InputError, match="capacity is 3"):
        stream.run({"x": [5, 5]})
    assert stream.run({"x": [4, -4]})["y"] == 7


def test_a_model_may_be_tuned_and_saved_while_it_has_a_stream(tmp_path):
    model = fw.Model(summing("cpu").source, Options(device="cpu", tune=True))
    stream = model.stateful()
    assert (total(stream, 1, 2), total(stream, 3)) == (3, 6)
    model.save(tmp_path / "net.fw")
    assert total(fw.load(tmp_path / "net.fw", device="cpu").stateful(), 4) == 4


def test_mistakes_are_named():
    model = summing("cpu")
    for pairs, capacity, message in [
        ({"paste": "present"}, None, "no input 'paste'"),
        ({"past": "gift"}, None, "no output 'gift'"),
        (["past"], None, "pass a dict"),
        ({}, None, "no state was found"),
        (None, 0, "positive whole number"),
    ]:
        with pytest.raises(fw.InputError, match=message):
            model.stateful(pairs, capacity=capacity)
    with pytest.raises(fw.InputError, match="length is 0"):
        model.stateful().truncate(1)
    with pytest.raises(fw.Error, match=r"output 'y' .* cannot replace 'past'"):
        total(model.stateful({"past": "y"}), 1)


@pytest.mark.parametrize("sizes", [None, {"new": (1, 8)}])
def test_a_stream_compiles_when_it_is_made_if_its_sizes_are_known(sizes):
    sketch = fw.Sketch()
    past, x = sketch.input("past", ("length", 3)), sketch.input("x", ("new" if sizes else 1, 3))
    sketch.output("total", sketch.output("present", np.concatenate([past, x])).sum())
    model = sketch.compile(sizes=sizes)
    stream, compilations = model.stateful(capacity=100), model.compilations
    rows = (1, 5, 2) if sizes else (1,) * 8
    assert [stream.run({"x": np.ones((n, 3), np.float32)})["total"] for n in rows][-1] == 24
    assert model.compilations == compilations
