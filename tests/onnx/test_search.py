"""Operators that generate a whole text, against onnxruntime. In these tiny models each token depends on the caches."""

import numpy as np
import pytest
from onnx_models import assert_like_onnxruntime, floats, integers, only_in_full, parsed, reference_session

import fusewright as fw

TOKENS, PAD = 12, 1
GPT = """decoder = gpt (int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask,
        float[2, b, 1, p, 8] past_0) => (float[b, s, 12] logits, float[2, b, 1, t, 8] present_0) {
    words = Gather (table, input_ids)
    places = Gather (wheres, position_ids)
    x = Add (words, places)
    new = Einsum <equation = "bsd,kh->kbhsd"> (x, pair)
    present_0 = Concat <axis = 3> (past_0, new)
    mask = Cast <to = 1> (attention_mask)
    seen = Einsum <equation = "kbhtd,bt->bhd"> (present_0, mask)
    both = Add (x, seen)
    y = Sin (both)
    logits = MatMul (y, w)
}"""
T5 = """model_type = 1, decoder_start_token_id = 0,
    encoder = first (int32[b, e] encoder_input_ids, int32[b, e] encoder_attention_mask)
        => (float[b, 1, e, 8] present_key_cross_0, float[b, 1, e, 8] present_value_cross_0) {
    words = Gather (table, encoder_input_ids)
    present_key_cross_0 = Unsqueeze (words, one)
    present_value_cross_0 = Cos (present_key_cross_0)
}, decoder = later (int32[b, 1] input_ids, int32[b, e] encoder_attention_mask, float[b, 1, p, 8] past_key_self_0,
        float[b, 1, p, 8] past_value_self_0, float[b, 1, e, 8] past_key_cross_0, float[b, 1, e, 8] past_value_cross_0)
        => (float[b, 1, 12] logits, float[b, 1, t, 8] present_key_self_0, float[b, 1, t, 8] present_value_self_0) {
    words = Gather (table, input_ids)
    new = Unsqueeze (words, one)
    present_key_self_0 = Concat <axis = 2> (past_key_self_0, new)
    present_value_self_0 = Concat <axis = 2> (past_value_self_0, new)
    mask = Cast <to = 1> (encoder_attention_mask)
    heard = Einsum <equation = "bhed,bhed,be->bhd"> (past_key_cross_0, past_value_cross_0, mask)
    said = Einsum <equation = "bhtd,bhtd->bhd"> (present_key_self_0, present_value_self_0)
    both = Add (heard, said)
    y = Sin (both)
    logits = MatMul (y, w)
}"""


def searching(op, attributes, feed, outputs):
    inputs = ", ".join(
        f"{x.dtype.name.replace('float32', 'float')}[{', '.join('?' * x.ndim)}] {n}" for n, x in feed.items()
    )
    results = ", ".join(output.split()[-1] for output in outputs)
    text = f"""({inputs}) => ({", ".join(outputs)}) {{
        {results} = com.microsoft.{op} <eos_token_id = 3, pad_token_id = {PAD}, {attributes}> ({", ".join(feed)})
    }}"""
    weights = {"table": floats(TOKENS, 8), "wheres": floats(32, 8), "w": floats(8, TOKENS), "pair": floats(2, 1)}
    return parsed(text, one=[1], **weights)


def request(batch, **numbers):
    prompts = integers(4, TOKENS, batch, 3, dtype=np.int32)
    prompts[0, 0] = PAD
    settings = {name: np.array([x], "f4" if isinstance(x, float) else "i4") for name, x in numbers.items()}
    masks = {"allowed": np.int32(np.arange(TOKENS) != 7), "first": np.int32(floats(batch, TOKENS) > -0.5)}
    return {"prompts": prompts, **settings, **masks}


def by_beams(batch, longest=20, beams=3, results=2):
    return request(batch, longest=longest, least=5, beams=beams, results=results, length=0.8, repetition=1.3)


def beam_search(attributes):
    return searching("BeamSearch", attributes, by_beams(1), ["int32[?, ?, ?] texts", "float[?, ?] scores"])


def test_beams_of_a_decoder():
    model = beam_search(f"early_stopping = 1, no_repeat_ngram_size = 2, {GPT}")
    loaded = assert_like_onnxruntime("cpu", model, by_beams(2), by_beams(3, 7, 4, 4), by_beams(1, 4, 2, 1))
    with pytest.raises(fw.Error, match="max_length"):
        loaded.run(by_beams(1, longest=3))


@only_in_full
def test_beams_after_an_encoder(device):
    """One prompt at a time, since onnxruntime lets the scores of one decide when another is done."""
    assert_like_onnxruntime(device, beam_search(T5), by_beams(1), by_beams(1, 30, 2))


@only_in_full
def test_a_greedy_search():
    feed = request(3, longest=25, least=6, repetition=1.2)
    model = searching("GreedySearch", GPT, feed, ["int32[?, ?] texts"])
    found, (expected,) = fw.load(model, device="cpu").run(feed)["texts"], reference_session(model).run(None, feed)
    # Once all texts have ended, onnxruntime leaves the rest of its output unwritten.
    length = 1 + max(np.flatnonzero((found != PAD).any(0)))
    np.testing.assert_array_equal(found[:, : length + 1], expected[:, : length + 1])
