"""Generating tokens and chatting, with onnxruntime over whole sequences as the reference."""

import contextlib
import io
import json
import os
import shutil
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import onnx
import pytest
from decoders import POSITIONS, VOCABULARY, decoder, reference_logits
from onnx_models import FULL
from tokenizers import Tokenizer, models, pre_tokenizers

import fusewright as fw
from fusewright.cli import main

END, CAPACITY = 2, 64
PROMPT = np.random.default_rng(0).integers(3, VOCABULARY, 50).tolist()
TEMPLATE = "{% for x in messages %}w3 {{ x.content }} {{ eos_token }} {% endfor %}{{ 'w4' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """As optimum writes one, and as onnxruntime-genai does."""
    optimum, genai = (tmp_path_factory.mktemp(name) for name in ("optimum", "genai"))
    onnx.save(decoder(grouped=False), optimum / "model.onnx")
    (optimum / "config.json").write_text(json.dumps({"max_position_embeddings": POSITIONS, "eos_token_id": [END]}))
    model = decoder(grouped=True)
    for cached in model.graph.input[2:]:
        cached.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(model, genai / "net.onnx")
    config = {"context_length": POSITIONS, "eos_token_id": END, "decoder": {"filename": "net.onnx"}}
    (genai / "genai_config.json").write_text(
        json.dumps({"model": config, "search": {"past_present_share_buffer": True}})
    )
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(genai / "tokenizer.json"))
    (genai / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": {"content": "w1"}, "chat_template": TEMPLATE})
    )
    return optimum, genai


@cache
def loaded(folder, device="cpu"):
    return fw.Generator(folder, device=device, capacity=CAPACITY)


def greedy(ids, count, grouped=True, stop=()):
    logits, found = reference_logits(decoder(grouped)), []
    while len(found) < count and (token := int(logits(ids + found)[0, -1].argmax())) not in stop:
        found.append(token)
    return found


@pytest.mark.parametrize("grouped", [False, True])
def test_greedy_tokens_are_those_of_onnxruntime(folders, device, grouped):
    if not (grouped or device == "cpu" or FULL):
        pytest.skip("the tests of streams have this decoder on every device")
    generator = loaded(folders[grouped], device)
    compilations = generator.compilations
    for prompt in PROMPT[:1], PROMPT[:9], PROMPT, PROMPT[:30] + PROMPT[:5], PROMPT[:2]:
        assert list(generator.tokens(prompt, max_tokens=8, stop=[])) == greedy(prompt, 8, grouped)
    assert list(generator.tokens(PROMPT, 4, temperature=5, top_k=1, stop=[])) == greedy(PROMPT, 4, grouped)
    assert generator.compilations == compilations


def test_a_gpu_runs_ahead_while_the_caches_grow_and_answers_take_turns(folders, device, monkeypatch):
    generator = loaded(folders[1], device)
    monkeypatch.setattr(generator._context, "_growth", 8)
    assert list(generator.tokens(PROMPT[:45], stop=[])) == greedy(PROMPT[:45], CAPACITY + 1 - 45)
    answers = [generator.tokens(prompt, stop=[]) for prompt in (PROMPT[:5], PROMPT[3:9])]
    turns = [[list(islice(answer, 4)) for answer in answers] for _ in range(2)]
    assert [a + b for a, b in zip(*turns)] == [greedy(PROMPT[:5], 8), greedy(PROMPT[3:9], 8)]


def test_it_ends_at_a_stop_token_or_at_the_capacity(folders):
    generator, expected = loaded(folders[1]), greedy(PROMPT, CAPACITY + 1 - len(PROMPT))
    assert list(generator.tokens(PROMPT, stop=[])) == expected
    assert list(generator.tokens(PROMPT, stop=[expected[3]])) == expected[: expected.index(expected[3])]
    assert generator.stop_tokens == [END]


def test_the_conversation_so_far_is_not_computed_again(folders, monkeypatch):
    generator, steps = loaded(folders[1]), []
    said = PROMPT[:20] + list(generator.tokens(PROMPT[:20], 5, stop=[]))
    monkeypatch.setattr(
        generator._context, "_step", lambda ids, step=generator._context._step: steps.append(ids) or step(ids)
    )
    assert list(generator.tokens([*said, 7], 1, stop=[])) == greedy([*said, 7], 1)
    assert steps == [said[-1:], [7]]


def test_answers_may_be_read_in_turns(folders):
    prompts = PROMPT[:6], PROMPT[3:30]
    pairs = zip(*(loaded(folders[1]).tokens(prompt, 4, stop=[]) for prompt in prompts))
    assert list(pairs) == list(zip(*(greedy(prompt, 4) for prompt in prompts)))


@pytest.mark.parametrize(("k", "p"), [(None, 1), (5, 1), (None, 0.6), (8, 0.7)])
def test_draws_follow_the_distribution(folders, k, p):
    logits = reference_logits(decoder(True))(PROMPT[:4])[0, -1] / 1.5
    order = np.argsort(-logits)[:k]
    odds = np.exp(logits[order]) / np.exp(logits[order]).sum()
    odds = odds[odds.cumsum() - odds < p]
    settings = {"temperature": 1.5, "top_k": k, "top_p": p, "stop": []}
    draws = [next(loaded(folders[1]).tokens(PROMPT[:4], seed=seed, **settings)) for seed in range(1000)]
    assert set(draws) <= set(order[: len(odds)])
    np.testing.assert_allclose([Counter(draws)[n] / 1000 for n in order[: len(odds)]], odds / odds.sum(), atol=0.05)
    assert draws[:20] == [next(loaded(folders[1]).tokens(PROMPT[:4], seed=seed, **settings)) for seed in range(20)]


def test_the_command_chats_through_the_template(folders, monkeypatch, capsys):
    first = greedy([3, 10, 11, 1, 4], 5, stop=[1, END])
    second = greedy([3, 10, 11, 1, 3, *first, 1, 3, 12, 1, 4], 5, stop=[1, END])
    monkeypatch.setattr("sys.stdin", io.StringIO("w10 w11\n\nw12\n"))
    assert main(["chat", str(folders[1]), "-d", "cpu", "--max-tokens", "5", "--capacity", str(CAPACITY)]) == 0
    assert capsys.readouterr().out.splitlines() == [" ".join(f"w{n}" for n in answer) for answer in (first, second)]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_the_command_says_when_it_cannot_print(folders, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("w10 w11\n"))
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["chat", str(folders[1]), "-d", "cpu", "--max-tokens", "1", "--capacity", str(CAPACITY)]) == 2
    assert "cannot write to standard output" in capsys.readouterr().err


def test_mistakes_are_named(folders):
    generator = loaded(folders[1])
    for ids, settings, message in [
        ([5] * 65, {}, "has 65 tokens.* the capacity, 64"),
        ([], {}, "has 0 tokens"),
        ("text", {}, "list of whole numbers"),
        ([VOCABULARY], {}, "not among the model's 40"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_p": 0}, "top_p"),
        ([5], {"max_tokens": -1}, "max_tokens"),
    ]:
        with pytest.raises(fw.InputError, match=message):
            generator.tokens(ids, **settings)
    with pytest.raises(fw.InputError, match="must be a list such as"):
        generator.chat("Hello")
    with pytest.raises(fw.InputError, match="the model's 128"):
        fw.Generator(folders[1], capacity=129)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("net.onnx", None, "has no net.onnx"),
        ("genai_config.json", None, "neither config.json nor genai_config.json"),
        ("genai_config.json", "{", "is not JSON"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../net.onnx"}}}', "lies outside"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", None, "has no chat template"),
        ("chat_template.jinja", "{{ messages.__class__.__name__ }}", "not safe"),
    ],
)
def test_a_faulty_folder_is_named(folders, tmp_path, name, content, message):
    folder = shutil.copytree(folders[1], tmp_path / "copy")
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(fw.ModelError, match=message):
        fw.Generator(folder, device="cpu", capacity=CAPACITY).chat([{"role": "user", "content": "w5"}])
