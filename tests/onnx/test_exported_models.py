"""Small versions of real architectures, as PyTorch's exporters and onnxruntime's converters write them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx_models import FULL, assert_like_onnxruntime, assert_same, floats, integers, reference_session

import fusewright as fw

if not FULL:
    pytest.skip("exporting is slow; set FUSEWRIGHT_FULL_TESTS=1", allow_module_level=True)

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
LAYERS = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 6}
RESNET = {"embedding_size": 16, "hidden_sizes": [32, 48, 64, 96], "depths": [1, 2, 1, 1]}


class Calling(torch.nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def exported(folder, family, config, call, feed, **options):
    torch.manual_seed(0)
    path, module = folder / "model.onnx", Calling(family(config), call).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(map(torch.from_numpy, feed.values())), path, input_names=list(feed), **options)
    return path


def logits(network, x):
    return network(x).logits


@both_exporters
def test_vit(device, dynamo, tmp_path):
    config, feed = transformers.ViTConfig(image_size=48, patch_size=8, **LAYERS), {"x": floats(1, 3, 48, 48)}
    path = exported(tmp_path, transformers.ViTForImageClassification, config, logits, feed, dynamo=dynamo)
    assert_like_onnxruntime(device, path, feed)


def step(network, ids, mask, *past):
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    found = network(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return found, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@both_exporters
def test_two_hundred_tokens_compile_a_few_times(device, dynamo, tmp_path):
    caches = [f"past{number}" for number in range(4)]
    example = {"ids": integers(0, 99, 1, 5), "mask": np.ones((1, 8), np.int64)} | {
        x: floats(1, 2, 3, 8) for x in caches
    }
    axes = {"ids": {1: "new"}, "mask": {1: "total"}} | {name: {2: "past"} for name in caches}
    free = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
    options = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": axes}
    config = transformers.LlamaConfig(vocab_size=99, num_key_value_heads=2, **LAYERS)
    path = exported(tmp_path, transformers.LlamaForCausalLM, config, step, example, dynamo=dynamo, **options)
    model, session = fw.load(path, device=device), reference_session(path)
    feed = {"ids": example["ids"]} | {name: floats(1, 2, 0, 8) for name in caches}
    for total in range(5, 205):
        feed["mask"] = np.ones((1, total), np.int64)
        found = list(model.run(feed).values())
        for ours, theirs in zip(found, session.run(None, feed), strict=True):
            assert_same(ours, theirs)
        feed = {"ids": found[0][:, -1:].argmax(-1), **dict(zip(caches, found[1:]))}
    assert model.compilations <= 6


def test_a_detector_at_two_sizes(device, tmp_path):
    backbone = transformers.ResNetConfig(out_features=["stage4"], **RESNET)
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=48,
        decoder_ffn_dim=48, num_queries=10,
    )  # fmt: skip
    feeds = [{"x": floats(1, 3, *size)} for size in ((96, 128), (150, 70))]
    path = exported(
        tmp_path, transformers.DetrForObjectDetection, config, lambda network, x: network(x)[:2], feeds[0],
        dynamo=False, dynamic_axes={"x": {2: "height", 3: "width"}},
    )  # fmt: skip
    assert_like_onnxruntime(device, path, *feeds, atol=1e-4)


@pytest.mark.parametrize("form", ["float16", "qdq"])
def test_conversions_of_a_resnet(device, form, tmp_path):
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    config, feed = transformers.ResNetConfig(num_labels=50, **RESNET), {"x": floats(1, 3, 64, 64)}
    path = exported(tmp_path, transformers.ResNetForImageClassification, config, logits, feed, dynamo=False)
    if form == "float16":
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    else:
        samples = iter([feed, None])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples)})
        quantization.quantize_static(path, path, reader(), per_channel=True)
    (expected,) = reference_session(path).run(None, feed)
    one_step = np.ptp(expected) / 255
    assert_same(
        *fw.load(path, device=device).run(feed).values(), expected, atol=2 * one_step if form == "qdq" else 2e-3
    )
