"""Work that fills a data centre's GPU, for `benchmarks.pytorch`. All weights are random."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import Function, Inputs, Workload, encoder, normal


def tokens(length: int) -> Callable[[int], Inputs]:
    return lambda batch: {"ids": np.random.default_rng(0).integers(1000, 30000, (batch, length))}


def padded_tokens(batch: int) -> Inputs:
    ids = tokens(512)(batch)["ids"]
    mask = np.arange(512) < np.linspace(512, 256, batch)[:, None]
    return {"ids": ids, "mask": mask.astype(np.int64), "types": np.zeros_like(ids)}


def transformer(name: str, family: str, **settings: object) -> nn.Module:
    import transformers

    network = getattr(transformers, name)(getattr(transformers, f"{family}Config")(use_cache=False, **settings))
    return Function(lambda network, x: network(x)[0], network)


def llama(layers: int = 16) -> nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 8}
    return transformer("LlamaForCausalLM", "Llama", num_hidden_layers=layers, max_position_embeddings=4096, **sizes)


def diffusion_unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    return Function(lambda unet, *x: unet(*x, return_dict=False)[0], UNet2DConditionModel(cross_attention_dim=768))


def diffusion_inputs(batch: int) -> Inputs:
    return normal("latents", batch, 4, 64, 64) | {"step": np.full(batch, 500)} | normal("text", batch, 77, 768)


def image_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))


def efficientnet_v2() -> nn.Module:
    import timm

    network = timm.create_model("efficientnetv2_s")
    with torch.no_grad():
        network.train()(torch.randn(2, 3, 224, 224))  # This sets the batch norms' statistics.
    return network


LARGE = {
    "bert-512": Workload(padded_tokens, encoder().module),
    "llama-prompt": Workload(tokens(4096), llama),
    "diffusion-unet": Workload(diffusion_inputs, diffusion_unet),
    "efficientnet-v2": Workload(lambda batch: normal("pixels", batch, 3, 224, 224), efficientnet_v2),
    # No schedule or cost was fitted to these.
    "bert-unmasked": Workload(tokens(512), partial(transformer, "BertModel", "Bert")),
    "t5-encoder": Workload(tokens(1024), partial(transformer, "T5EncoderModel", "T5")),
    "modernbert": Workload(tokens(4096), partial(transformer, "ModernBertModel", "ModernBert")),
    "image-decoder": Workload(lambda batch: normal("latents", batch, 4, 64, 64), image_decoder),
}
