"""Llamas of published sizes with random weights: as onnxruntime-genai's builder writes them, and as PyTorch modules."""

import json
from itertools import count
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTEXT, BLOCK = 2048, 32
SPACING = 1 << 16  # of the tensors' starts in their file


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    groups: int
    head: int
    vocabulary: int

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each product in a layer."""
        width, hidden, joined = self.width, self.hidden, (self.heads + 2 * self.groups) * self.head
        attention = {"qkv": (width, joined), "out": (self.heads * self.head, width)}
        return attention | {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

    def step_bytes(self, bits: int, batch: int, position: int) -> float:
        """What one step has to read."""
        weights = self.layers * sum(map(prod, self.projections.values())) + self.width * self.vocabulary
        caches = 4 * self.layers * batch * self.groups * position * self.head
        return weights * (bits + 16 / BLOCK * (bits < 16)) / 8 + caches

    def angles(self) -> np.ndarray:
        return np.outer(np.arange(CONTEXT), 1e4 ** -np.arange(0, 1, 2 / self.head))


SIZES = {
    "135M": Sizes(30, 576, 1536, 9, 3, 64, 49152),
    "0.6B": Sizes(28, 1024, 3072, 16, 8, 128, 151936),
    "1B": Sizes(16, 2048, 8192, 32, 8, 64, 128256),
    "8B": Sizes(32, 4096, 14336, 32, 8, 128, 128256),
}


def write_folder(folder: Path, sizes: Sizes, bits: int) -> Path:
    """In float16, with weights of 4, 8 or 16 bits. They are overlapping parts of one file, so that each is different
    and yet a large model is written in a moment."""
    folder.mkdir(parents=True, exist_ok=True)
    nodes, tensors, starts, ends = [], [], count(0, SPACING), {"floats": 0, "codes": 0}

    def stored(*shape: int, file: str = "floats") -> str:
        kind, size = (TensorProto.FLOAT16, 2) if file == "floats" else (TensorProto.UINT8, 1)
        tensor = TensorProto(name=f"w{len(tensors)}", dims=shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        start, length = next(starts), size * prod(shape)
        for key, value in ("location", file), ("offset", start), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
        ends[file] = max(ends[file], start + length)
        tensors.append(tensor)
        return tensor.name

    def given(array: Any) -> str:
        tensors.append(numpy_helper.from_array(np.asarray(array), f"w{len(tensors)}"))
        return tensors[-1].name

    def node(op: str, *inputs: str, outputs: Any = None, **attributes: Any) -> str:
        domain, _, op = op.rpartition(".")
        nodes.append(helper.make_node(op, inputs, outputs or [f"x{len(nodes)}"], domain=domain, **attributes))
        return nodes[-1].output[0]

    def product(x: str, k: int, n: int) -> str:
        if bits == 16:
            return node("MatMul", x, stored(k, n))
        codes, scales = stored(n, k // BLOCK, BLOCK * bits // 8, file="codes"), stored(n * k // BLOCK)
        scales = node("Mul", scales, given(np.float16(2.0 ** (2 - bits))))
        return node("com.microsoft.MatMulNBits", x, codes, scales, K=k, N=n, bits=bits, block_size=BLOCK)

    def norm(x: str) -> str:
        return node("SimplifiedLayerNormalization", x, given(np.ones(sizes.width, np.float16)), epsilon=1e-5, axis=-1)

    cosines, sines = (given(f(sizes.angles()).astype(np.float16)) for f in (np.cos, np.sin))
    filled = node("ReduceSum", "attention_mask", given([1]), keepdims=0)
    last = node("Cast", node("Sub", filled, given([1])), to=TensorProto.INT32)
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), given(1)), to=TensorProto.INT32)
    x, shapes = node("Gather", stored(sizes.vocabulary, sizes.width), "input_ids"), sizes.projections
    caches = [f"{layer}.{half}" for layer in range(sizes.layers) for half in ("key", "value")]
    for pair in zip(caches[::2], caches[1::2]):
        mixed = node(
            "com.microsoft.GroupQueryAttention",
            *(product(norm(x), *shapes["qkv"]), "", "", *(f"past_key_values.{name}" for name in pair)),
            *(last, total, cosines, sines),
            outputs=[f"mixed.{pair[0]}", *(f"present.{name}" for name in pair)],
            num_heads=sizes.heads, kv_num_heads=sizes.groups, do_rotary=1,
        )  # fmt: skip
        y = norm(x := node("Add", x, product(mixed, *shapes["out"])))
        gate, up = product(y, *shapes["gate"]), product(y, *shapes["up"])
        x = node("Add", x, product(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), *shapes["down"]))
    node("Identity", product(norm(x), sizes.width, sizes.vocabulary), outputs=["logits"])

    def info(name: str, *shape: int | str, kind: int = TensorProto.FLOAT16) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])

    inputs = [info(*x, kind=TensorProto.INT64) for x in (("input_ids", "new"), ("attention_mask", "total"))]
    inputs += [info(f"past_key_values.{name}", sizes.groups, "past", sizes.head) for name in caches]
    outputs = [info("logits", "new", sizes.vocabulary)]
    outputs += [info(f"present.{name}", sizes.groups, "total", sizes.head) for name in caches]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "llama", inputs, outputs, tensors), opset_imports=opsets)
    model.ir_version, rng = 10, np.random.default_rng(0)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    floats = rng.normal(scale=0.02, size=5_000_011).astype(np.float16)
    np.resize(floats, ends["floats"] // 2).tofile(folder / "floats")
    np.resize(rng.integers(0, 256, 5_000_011, np.uint8), ends["codes"]).tofile(folder / "codes")
    settings = {"model": {"context_length": CONTEXT}, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder


def module(sizes: Sizes, batch: int, device: str) -> Any:
    """In float16, with a static cache that it writes in place. It takes a token for each sequence, and their place."""
    import torch
    from torch import nn
    from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

    class Layer(nn.ModuleDict):
        def __init__(self) -> None:
            super().__init__({name: nn.Linear(*shape, bias=False) for name, shape in sizes.projections.items()})
            self.gains = nn.Parameter(torch.ones(2, sizes.width))
            for name in "cached_keys", "cached_values":
                self.register_buffer(name, torch.randn(batch, sizes.groups, CONTEXT, sizes.head))

        def forward(self, x: Any, place: Any, cos: Any, sin: Any, visible: Any) -> Any:
            def rotated(y: Any) -> Any:
                a, b = y.chunk(2, -1)
                return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

            heads = self.qkv(rms_norm(x, x.shape[-1:], self.gains[0], 1e-5)).view(batch, -1, 1, sizes.head)
            q, k, v = heads.split([sizes.heads, sizes.groups, sizes.groups], 1)
            self.cached_keys[:, :, place], self.cached_values[:, :, place] = rotated(k), v
            mixed = scaled_dot_product_attention(
                rotated(q), self.cached_keys, self.cached_values, visible, enable_gqa=True
            )
            x = x + self.out(mixed.view(batch, 1, -1))
            y = rms_norm(x, x.shape[-1:], self.gains[1], 1e-5)
            return x + self.down(silu(self.gate(y)) * self.up(y))

    class Llama(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table, self.head = (
                nn.Embedding(sizes.vocabulary, sizes.width),
                nn.Linear(sizes.width, sizes.vocabulary, bias=False),
            )
            self.layers = nn.ModuleList(Layer() for _ in range(sizes.layers))
            self.register_buffer("cos", torch.tensor(np.cos(sizes.angles())))
            self.register_buffer("sin", torch.tensor(np.sin(sizes.angles())))

        def forward(self, ids: Any, place: Any) -> Any:
            x, visible = self.table(ids), torch.arange(CONTEXT, device=device) <= place[:, None]
            cos, sin = self.cos[place], self.sin[place]
            for layer in self.layers:
                x = layer(x, place, cos, sin, visible)
            return self.head(rms_norm(x, x.shape[-1:], eps=1e-5))

    with torch.device(device):
        return Llama().half().eval().requires_grad_(False)
