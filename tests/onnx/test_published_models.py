"""Models as their publishers ship them, against onnxruntime. They are downloaded from Hugging Face."""

import shutil
import subprocess
import wave

import numpy as np
import onnx
import pytest
from onnx_models import FULL, assert_like_onnxruntime, floats, integers, reference_session

import fusewright as fw

pytestmark = pytest.mark.skipif(not FULL, reason="downloads models; set FUSEWRIGHT_FULL_TESTS=1")


def download(repository, file):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def sentence(length):
    ones = np.ones((1, length), np.int64)
    return {"input_ids": integers(1000, 20000, 1, length), "attention_mask": ones, "token_type_ids": 0 * ones}


def test_minilm_compiles_a_few_times_for_a_hundred_lengths(device):
    lengths = np.random.default_rng(0).permutation(np.arange(3, 300))[: 100 if device == "cpu" else 4]
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert assert_like_onnxruntime(device, path, *map(sentence, lengths), atol=1e-4).compilations <= 6


def quantized_minilm():
    """The model with every quantizer's input and results, and every integer product, as outputs; and the quantizers."""
    model = onnx.load(download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    quantizers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = [name for node in quantizers for name in (*node.input, *node.output)]
    names += [node.output[0] for node in model.graph.node if node.op_type == "MatMulInteger"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model, quantizers


def test_quantized_minilm_first_departs_at_a_tie(device):
    """Later layers amplify one such integer to a tenth of the result, so nothing after it can be compared."""
    model, quantizers = quantized_minilm()
    ours, theirs, feed = fw.load(model, device=device), by_name(reference_session(model)), sentence(200)
    found, expected = ours.run(feed), theirs(feed)
    for node in quantizers:
        (real,), (stored, scale, _) = node.input, node.output
        assert error(found[real], expected[real]) < 2e-6
        if (tipped := found[stored] != expected[stored]).any():
            assert np.abs((expected[real] / expected[scale])[tipped] % 1 - 0.5).max() < 1e-4
            break


def test_quantized_minilm_agrees_if_no_tie_can_tip(device):
    """Each quantizer is given the reference's floats. All integers are then the same, and so is the result."""
    (model, quantizers), feed = quantized_minilm(), sentence(200)
    expected = by_name(reference_session(model))(feed)
    for node in quantizers:
        given = f"given {node.input[0]}"
        feed[given], node.input[0] = expected[node.input[0]], given
        model.graph.input.append(onnx.helper.make_tensor_value_info(given, onnx.TensorProto.FLOAT, feed[given].shape))
    for name, found in fw.load(model, device=device).run(feed).items():
        assert error(found, expected[name]) < 2e-6 if found.dtype.kind == "f" else np.array_equal(found, expected[name])


def test_piper_without_noise(device):
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    scales = np.float32([0, 1, 0])
    feeds = [{"input": integers(1, 60, 1, n), "input_lengths": np.array([n]), "scales": scales} for n in (30, 41)]
    assert_like_onnxruntime(device, path, *feeds, atol=1e-3)


def test_kokoro_on_both_sides_of_its_phase(device):
    """It takes the angle of bins that are 0 but for rounding, so one sign decides between pi and -pi, and even
    onnxruntime's optimisation levels give different waveforms. Given one spectrum, the rest has to agree."""
    model = onnx.load(download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = stft.output[0]
    model.graph.output.append(onnx.ValueInfoProto(name=spectrum))
    feed = {"input_ids": integers(1, 100, 1, 12), "style": floats(1, 256) / 10, "speed": np.float32([1])}
    waveform, feed[spectrum] = reference_session(model).run(None, feed)
    stft.output[0] = model.graph.output[-1].name = "computed"
    model.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, [None] * 4))
    found = fw.load(model, device=device).run(feed)
    assert error(found["computed"], feed[spectrum]) < 2e-2  # sines of a running sum; onnxruntime's levels: 5e-3
    assert error(found["waveform"], waveform) < 1e-3


def transcribe(processor, features, encode, decode):
    """Greedy decoding: the first step has empty caches, and each later one a cache that has grown."""
    halves = [
        f"{layer}.{side}.{half}" for layer in range(4) for side in ("decoder", "encoder") for half in ("key", "value")
    ]
    state = {f"past_key_values.{name}": np.zeros((1, 6, 0, 64), np.float32) for name in halves}
    state["encoder_hidden_states"] = encode({"input_features": features})["last_hidden_state"]
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = processor.tokenizer.convert_tokens_to_ids(prompt)
    while tokens[-1] != processor.tokenizer.eos_token_id and len(tokens) < 30:
        cached = len(tokens) > len(prompt)
        step = {"input_ids": np.array([tokens[-1:] if cached else tokens]), "use_cache_branch": np.array([cached])}
        outputs = decode(state | step)
        tokens.append(int(outputs["logits"][0, -1].argmax()))
        grown = (name for name in halves if not cached or "decoder" in name)
        state |= {f"past_key_values.{name}": outputs[f"present.{name}"] for name in grown}
    return processor.decode(tokens, skip_special_tokens=True)


def by_name(session):
    return lambda feed: dict(zip((output.name for output in session.get_outputs()), session.run(None, feed)))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whisper_transcribes_speech(device, tmp_path):
    processor = pytest.importorskip("transformers").WhisperProcessor.from_pretrained("openai/whisper-tiny")
    subprocess.run(["espeak-ng", "-w", tmp_path / "speech.wav", "Hello, this is a test of the computer."], check=True)
    with wave.open(str(tmp_path / "speech.wav")) as file:
        sound, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
    sound = np.interp(np.arange(0, sound.size, rate / 16000), np.arange(sound.size), sound)
    features = processor(sound, sampling_rate=16000, return_tensors="np").input_features
    paths = [download("Xenova/whisper-tiny", f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]
    encoder, decoder = (fw.load(path, device=device) for path in paths)
    text = transcribe(processor, features, encoder.run, decoder.run)
    assert text == transcribe(processor, features, *(by_name(reference_session(path)) for path in paths))
    assert "this is a test" in text.lower()
    assert decoder.compilations <= 4
