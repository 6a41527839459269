"""How far `precision="float8"` takes trained models from float32. It needs no GPU: NumPy evaluates the graph with the
roundings that the compiler puts in. That leaves out the float16 tensors, and the tensor cores' shorter sums.

The text is the start of Python's own reference, and the images are parts of scikit-learn's two photographs.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks.workloads import Function
from fusewright.api.load import read
from fusewright.dtypes import F16, is_float8
from fusewright.fusion.target import Target
from fusewright.graph import placeholder, topological
from fusewright.graph.evaluate import evaluate
from fusewright.graph.primitives import Contract
from fusewright.machines.nvidia import describe_nvidia
from fusewright.passes.pipeline import optimize

TOKENS, MASKED_EVERY = 512, 7
MODELS = {
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
}


def sample(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Give an input, the rows of the logits that are predictions, and the right answers to those."""
    if name == "vit":
        from sklearn.datasets import load_sample_images

        crops = [x[100:324, left : left + 224] for x in load_sample_images().images for left in (0, 208, 416)]
        return np.float32(np.stack(crops).transpose(0, 3, 1, 2) / 127.5 - 1), np.arange(len(crops)), None
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(MODELS[name][0]), " ".join(topics["objects"].split())
    ids = np.array(tokenizer(text, truncation=True, max_length=TOKENS).input_ids)
    if name == "smollm2":
        return ids[None], np.arange(TOKENS - 1), ids[1:]
    hidden = np.arange(TOKENS) % MASKED_EVERY == 3
    return np.where(hidden, tokenizer.mask_token_id, ids)[None], np.flatnonzero(hidden), ids[hidden]


def compare(name: str) -> None:
    (repository, kind), (x, rows, answers) = MODELS[name], sample(name)
    network = kind.from_pretrained(repository, dtype=torch.float32, attn_implementation="eager")
    module = Function(lambda network, x: network(x)[0], network).eval()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        expected, path = module(torch.from_numpy(x)), Path(folder, "model.onnx")
        torch.onnx.export(module, (torch.from_numpy(x),), path, input_names=["x"], dynamo=False)
        traced = read(path).trace({"x": placeholder("x", x.shape, x.dtype)})
        graph = optimize(list(traced.values()), Target(describe_nvidia(90, 132, 232448), F16, float8=True))
        found = torch.from_numpy(evaluate(graph, {"x": x})[0].copy())
    narrow = sum(isinstance(x.op, Contract) and is_float8(x.operands[0].dtype) for x in topological(graph))
    expected, found = (logits.flatten(0, -2)[rows] for logits in (expected, found))
    error, agree = (found - expected).norm() / expected.norm(), (found.argmax(1) == expected.argmax(1)).sum()
    print(f"{name}: {narrow} GEMMs in 8 bits, logits off by {error:.1%}, {agree} of {len(rows)} predictions the same")
    if answers is not None:
        losses = (torch.nn.functional.cross_entropy(logits, torch.from_numpy(answers)) for logits in (expected, found))
        print("  perplexity in float32 and float8:", *(f"{loss.exp():.2f}" for loss in losses), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.float8", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    for model in parser.parse_args().models:
        compare(model)
