"""transformers' `generate` with a static cache, eager and through torch.compile: python -m benchmarks.static_cache"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

PROMPTS, ANSWER = (24, 20, 22), 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    dtype = torch.float32 if arguments.device == "cpu" else torch.float16
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
    settings = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}

    def answer(name: str, length: int) -> list[int]:
        ids, start = torch.arange(500, 500 + length, device=arguments.device)[None], time.perf_counter()
        tokens = model.generate(ids, min_new_tokens=ANSWER, max_new_tokens=ANSWER, **settings)[0].tolist()
        seconds = time.perf_counter() - start
        print(f"{name:10}  after {length}: {seconds:6.2f} s, {ANSWER / seconds:5.1f} tokens a second", flush=True)
        return tokens

    expected = [answer("eager", length) for length in PROMPTS]
    model.forward = torch.compile(model.forward, backend="fusewright", fullgraph=True, options={"freezing": True})
    print("the same tokens:", [answer("fusewright", length) for length in PROMPTS] == expected)


if __name__ == "__main__":
    main()
