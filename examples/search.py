"""Rank sentences by how well they answer a query, with MiniLM.

python examples/search.py ["a query" ["a sentence" ...]]
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fusewright as fw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The train to Edinburgh leaves at nine.",
    "Knead the dough for ten minutes, then let it rise.",
    "Fusing operators into fewer kernels speeds up deep learning inference.",
    "Interval training helps sprinters run faster.",
    "A GPU multiplies large matrices quickly.",
]


class Embedder:
    """Sentences in, unit vectors out. The pooling is compiled together with the network."""

    def __init__(self, **options):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()  # to the longest sentence of each batch

        sketch = fw.Sketch()
        ids, mask = (sketch.input(name, ("sentences", "tokens"), "int64") for name in ("ids", "mask"))
        tokens = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        states = fw.call(f"hf://{REPOSITORY}/onnx/model.onnx", tokens)["last_hidden_state"]
        total = fw.sum(states * mask[:, :, None], axis=1)
        sketch.output("embedding", total / fw.sqrt(fw.sum(total * total, axis=1, keepdims=True)))
        self.model = sketch.compile(**options)

    def __call__(self, sentences):
        encodings = self.tokenizer.encode_batch(list(sentences))
        inputs = {"ids": [e.ids for e in encodings], "mask": [e.attention_mask for e in encodings]}
        return self.model.run(inputs)["embedding"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    embed, texts = Embedder(device=arguments.device), [arguments.query, *arguments.sentences]
    embed(texts)  # compiles for these sizes, or finds the kernels in the cache
    start = time.perf_counter()
    vectors = embed(texts)
    milliseconds = (time.perf_counter() - start) * 1e3

    print(arguments.query)
    scores = vectors[1:] @ vectors[0]
    for number in np.argsort(-scores):
        print(f"{scores[number]:7.3f}  {arguments.sentences[number]}")
    print(f"MiniLM embedded {len(texts)} sentences in {milliseconds:.1f} ms on {embed.model.device}.")


if __name__ == "__main__":
    main()
