"""A decoder's perplexity beside onnxruntime-genai's: python -m benchmarks.perplexity FOLDER TEXT [--device NAME]

Both take the text a token at a time, as they do when they generate.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
from tokenizers import Tokenizer

import fusewright as fw

TOKENS = 1000


def fusewright(folder: Path, ids: list[int], device: str) -> Iterator[np.ndarray]:
    context = fw.Generator(folder, device=device, capacity=2048)._context
    for length in range(1, len(ids)):
        logits = context.after(ids[:length])["logits"]
        yield logits if isinstance(logits, np.ndarray) else logits.numpy() if device == "cuda" else logits.get()


def genai(folder: Path, ids: list[int]) -> Iterator[np.ndarray]:
    model = og.Model(str(folder))
    generator = og.Generator(model, og.GeneratorParams(model))
    for token in ids[:-1]:
        generator.append_tokens([token])
        yield generator.get_logits().ravel()


def perplexity(steps: Iterable[np.ndarray], ids: list[int]) -> float:
    surprises = [np.logaddexp.reduce(x.astype(float)) - x[token] for x, token in zip(steps, ids[1:], strict=True)]
    return float(np.exp(np.mean(surprises)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    folder, text = arguments.folder, " ".join(arguments.text.read_text("utf-8").split())
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:TOKENS]
    print(f"fusewright {perplexity(fusewright(folder, ids, arguments.device), ids):.3f}")
    print(f"genai      {perplexity(genai(folder, ids), ids):.3f}")


if __name__ == "__main__":
    main()
