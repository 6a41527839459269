"""What is timed. A workload is a PyTorch module with random weights, a published model file, or both."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import decoders, quantizers

Inputs = dict[str, np.ndarray]
TOKENS = 128


@dataclass(frozen=True)
class Workload:
    inputs: Callable[[int], Inputs]  # for a batch size
    module: Callable[[], nn.Module] | None = None
    published: str | None = None  # OWNER/REPO/PATH on Hugging Face
    open_axes: dict[str, dict[int, str]] | None = None  # of the export's inputs
    trained: str | None = None  # OWNER/REPO of an image classifier; its weights decide how many zeros a ReLU leaves
    convert: Callable[[Path, Inputs], None] | None = None  # rewrites the export, given a sample

    def build(self) -> nn.Module:
        assert self.module, "this workload exists only as a file, so PyTorch cannot run it"
        torch.manual_seed(0)
        return self.module().eval()

    def file(self, name: str, batch: int, folder: Path, offline: bool) -> Path:
        """A file of that name in `folder`, else the published one, else an export: of trained weights, if possible."""
        for given in (folder / f"{name}.onnx", folder / f"{name}.tflite"):
            if given.exists():
                return given
        if self.published and not offline:
            from huggingface_hub import hf_hub_download

            owner, repository, path = self.published.split("/", 2)
            return Path(hf_hub_download(f"{owner}/{repository}", path))
        trained = None if offline else self.trained
        if not (path := folder / f"{name}-{batch}{'-trained' * bool(trained)}.onnx").exists():
            module = trained_classifier(trained) if trained else self.build()
            inputs, draft = self.inputs(batch), folder / f"{name}-{os.getpid()}"
            with warnings.catch_warnings(action="ignore"):
                arguments = tuple(map(torch.from_numpy, inputs.values()))
                torch.onnx.export(
                    module, arguments, draft, input_names=list(inputs), dynamic_axes=self.open_axes, dynamo=False
                )
            if self.convert:
                self.convert(draft, inputs)
            draft.replace(path)
        return path


class Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*self.parts, *inputs)


class UNet(nn.Module):
    """Three levels, of 16 to 64 channels, with instance norms."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        conv, widen, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm"))

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layers = conv(inputs, outputs, 3, stride, 1), conv(outputs, outputs, 3, 1, 1)
            return nn.Sequential(*(x for own in layers for x in (own, norm(outputs, affine=True), nn.LeakyReLU())))

        self.down = nn.ModuleList([block(1, 16), block(16, 32, 2), block(32, 64, 2)])
        self.widen = nn.ModuleList([widen(64, 32, 2, 2), widen(32, 16, 2, 2)])
        self.up, self.head = nn.ModuleList([block(64, 32), block(32, 16)]), conv(16, 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [x := block(x) for block in self.down]
        for skipped, widen, block in zip(levels[-2::-1], self.widen, self.up):
            x = block(torch.cat([skipped, widen(x)], 1))
        return self.head(x).softmax(1)


def normal(name: str, *shape: int, dtype: str = "float32") -> Inputs:
    return {name: np.random.default_rng(len(name)).standard_normal(shape, np.float32).astype(dtype, copy=False)}


def sentences(batch: int) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, TOKENS))
    mask = np.tile(np.arange(TOKENS) < 100, (batch, 1)).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def classifier(family: str, size: int = 224, **settings: object) -> Workload:
    def module() -> nn.Module:
        import transformers

        config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
        network = getattr(transformers, f"{family}ForImageClassification")(config)
        for layer in network.modules():  # some families draw these scales at random, and their values fade away
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
        if family == "EfficientNet":  # it pools with a window far larger than the image, which OpenVINO refuses
            network.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
        with torch.no_grad():
            network.train()(torch.randn(2, 3, size, size))
        return Function(lambda network, x: network(x)[0], network)

    return Workload(lambda batch: normal("pixels", batch, 3, size, size), module)


def trained_classifier(repository: str) -> nn.Module:
    from transformers import AutoModelForImageClassification

    return Function(
        lambda network, x: network(x)[0], AutoModelForImageClassification.from_pretrained(repository)
    ).eval()


def encoder(published: str | None = None, **settings: int) -> Workload:
    def forward(bert: nn.Module, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        embedded = bert.embeddings(input_ids=ids, token_type_ids=types)
        return bert.encoder(embedded, attention_mask=(1 - mask[:, None, None].to(embedded.dtype)) * -1e4)[0]

    def module() -> nn.Module:
        from transformers import BertConfig, BertModel

        return Function(forward, BertModel(BertConfig(attn_implementation="sdpa", **settings), add_pooling_layer=False))

    return Workload(sentences, module, published)


def operator(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...], dtype: str = "float32") -> Workload:
    def inputs(_: int) -> Inputs:
        return {k: x for i, shape in enumerate(shapes) for k, x in normal("x" * (i + 1), *shape, dtype=dtype).items()}

    return Workload(inputs, lambda: Function(function))


def operators(dtype: str, suffix: str, scale: int) -> dict[str, Workload]:
    """Memory-bound graphs, `scale` times the size that overflows a CPU's caches."""
    rows = 4096 * scale
    table: dict[str, tuple[Callable[..., torch.Tensor], *tuple[tuple[int, ...], ...]]] = {
        "softmax": (lambda x: x.softmax(-1), (rows, 1024)),
        "softmax-wide": (lambda x: x.softmax(-1), (rows // 4, 4096)),
        "softmax-long": (lambda x: x.softmax(-1), (rows // 128, 131072)),
        "softmax-channels": (lambda x: x.softmax(1), (4 * scale, 21, 256, 256)),
        "softmax-small": (lambda x: x.softmax(-1), (64, 197)),
        "layernorm": (lambda x: nn.functional.layer_norm(x, (768,)), (rows, 768)),
        "elementwise": (lambda x, y: nn.functional.gelu(x * y + 1) + y, (rows, 1024), (rows, 1024)),
        "transpose": (lambda x: x.T.contiguous(), (rows // 2, 2048)),
        "column-sums": (lambda x: x.sum(0), (rows, 1024)),
    }
    return {name + suffix: operator(*entry, dtype=dtype) for name, entry in table.items()}


def large_operators() -> dict[str, Workload]:
    """For a GPU: the memory-bound graphs, rows that are longer than a work-group can hold, and attention."""
    functional = nn.functional
    table: dict[str, tuple[Callable[..., torch.Tensor], *tuple[tuple[int, ...], ...]]] = {
        "softmax-vocabulary": (lambda x: x.softmax(-1), (2600, 50257)),
        "softmax-middle": (lambda x: x.softmax(1), (128, 1024, 1024)),
        "softmax-columns": (lambda x: x.softmax(0), (4096, 32768)),
        "groupnorm": (lambda x: functional.group_norm(x, 32), (64, 256, 96, 96)),
        "attention": (functional.scaled_dot_product_attention, *[(2, 12, 3000, 64)] * 3),
    }
    own = {f"{name}-half": operator(*entry, dtype="float16") for name, entry in table.items()}
    return operators("float16", "-half", 32) | own


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
SMOLLM2_STEP = Workload(lambda _: decoders.smollm2_step(100), decoders.SmolLM2, None, decoders.SMOLLM2_OPEN_AXES)

WORKLOADS = {
    "resnet50": replace(classifier("ResNet"), trained="microsoft/resnet-50"),
    "resnet50-int8": replace(classifier("ResNet"), convert=quantizers.static),
    "mobilenetv2": classifier("MobileNetV2", tf_padding=False),
    "vit": classifier("ViT"),
    "minilm": encoder("Xenova/all-MiniLM-L6-v2/onnx/model.onnx", **MINILM),
    "minilm-int8": Workload(sentences, published="Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"),
    "whisper": Workload(
        lambda batch: normal("input_features", batch, 80, 3000),
        published="Xenova/whisper-tiny/onnx/encoder_model.onnx",
    ),
    "piper": Workload(lambda _: decoders.phonemes(100), published=decoders.PIPER),
    "whisper-step": Workload(lambda _: decoders.whisper_step(30), published=decoders.WHISPER_DECODER),
    "smollm2-step": SMOLLM2_STEP,
    "smollm2-int8-step": replace(SMOLLM2_STEP, convert=quantizers.dynamic),
    "smollm2-4bit-step": replace(SMOLLM2_STEP, convert=quantizers.four_bits),
    # Put MoveNet Lightning's int8 file in the folder, as movenet.tflite.
    "movenet": Workload(
        lambda _: {"serving_default_input:0": np.random.default_rng(0).integers(0, 256, (1, 192, 192, 3), np.uint8)}
    ),
    # The CPU's schedules were developed on these too; on a GPU, only ConvNeXt was looked at.
    "convnext": classifier("ConvNext"),
    "regnet": classifier("RegNet", depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8),
    "efficientnet": classifier("EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280),
    "mobilenetv1": classifier("MobileNetV1", 192, depth_multiplier=0.75, tf_padding=False),
    "regnet-x": classifier(
        "RegNet", depths=[2, 4, 10, 2], hidden_sizes=[72, 168, 408, 912], groups_width=24, layer_type="x"
    ),
    "unet": Workload(lambda batch: normal("pixels", batch, 1, 256, 256), lambda: UNet(2)),
    "unet-3d": Workload(lambda batch: normal("voxels", batch, 1, 48, 48, 48), lambda: UNet(3)),
    "bert": encoder(),
    # No schedule or cost model was fitted to these.
    "regnet-y": classifier("RegNet", depths=[2, 6, 17, 2], hidden_sizes=[48, 120, 336, 888], groups_width=24),
    "focalnet": classifier("FocalNet", focal_levels=[3] * 4),
    "lcnet": classifier("PPLCNet", scale=1.5),
    "swiftformer": classifier("SwiftFormer"),
    "tiny": operator(lambda x, y: (x + y).relu(), (4, 16), (4, 16)),
    "addmm": operator(lambda a, b, c: (a @ b + c).relu(), (144, 384), (384, 64), (144, 64)),
    **operators("float32", "", 1),
    **large_operators(),
}

CONVNETS = ("convnext", "regnet", "efficientnet", "mobilenetv1", "regnet-x")
UNTUNED = ("regnet-y", "focalnet", "lcnet", "swiftformer")
SUITES = {  # of cases: workload[:batch[:precision]]
    "cpu": ["resnet50", "mobilenetv2", "minilm", "whisper"],
    "cpu-convnets": [f"{name}:{batch}" for batch in (1, 16) for name in CONVNETS],
    "cpu-untuned": [f"{name}:{batch}" for batch in (1, 16) for name in UNTUNED],
    "cpu-decoders": ["piper", "whisper-step", "smollm2-step"],
    "cpu-quantized": ["minilm-int8", "resnet50-int8", "smollm2-int8-step", "smollm2-4bit-step"],
    "cpu-operators": ["tiny", "addmm", *operators("float32", "", 1)],
    "gpu": [f"{name}:1:float16" for name in ("resnet50", "mobilenetv2", "minilm", "vit")],
    "gpu-batch": [f"{name}:64:float16" for name in ("resnet50", "mobilenetv2", "minilm")],
    "gpu-float32": ["resnet50", "mobilenetv2", "minilm", "vit"],
    "gpu-untuned": [f"{name}:{batch}:float16" for batch in (1, 8) for name in ("swiftformer", "efficientnet", "bert")],
    "gpu-operators": [*large_operators()],
}
