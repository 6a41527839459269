"""Models that speak, and decoders that take one token at a time."""

import numpy as np
import torch
from torch import nn

Inputs = dict[str, np.ndarray]

PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER_DECODER = "Xenova/whisper-tiny/onnx/decoder_model_merged.onnx"
SMOLLM2_CACHES = [f"past{number}" for number in range(60)]
SMOLLM2_OPEN_AXES = {"ids": {1: "new"}, "mask": {1: "total"}} | {name: {2: "past"} for name in SMOLLM2_CACHES}


def phonemes(count: int) -> Inputs:
    """Without noise, so that runtimes can be compared."""
    ids = np.random.default_rng(0).integers(1, 60, (1, count))
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


def whisper_step(past: int) -> Inputs:
    normal = np.random.default_rng(0).standard_normal
    caches = {
        f"past_key_values.{layer}.{side}.{half}": normal((1, 6, length, 64), np.float32)
        for layer in range(4)
        for side, length in (("decoder", past), ("encoder", 1500))
        for half in ("key", "value")
    }
    heard = normal((1, 1500, 384), np.float32)
    return {
        "input_ids": np.array([[440]]),
        "encoder_hidden_states": heard,
        **caches,
        "use_cache_branch": np.array([True]),
    }


def smollm2_step(past: int) -> Inputs:
    normal = np.random.default_rng(0).standard_normal
    caches = {name: normal((1, 3, past, 64), np.float32) for name in SMOLLM2_CACHES}
    return {"ids": np.array([[440]]), "mask": np.ones((1, past + 1), np.int64), **caches}


class SmolLM2(nn.Module):
    """The 135M architecture. Its results are the logits, and then each cache with the new token."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        config = LlamaConfig(
            vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
            num_key_value_heads=3, tie_word_embeddings=True,
        )  # fmt: skip
        self.network = LlamaForCausalLM(config)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = self.network(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))
