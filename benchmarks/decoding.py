"""One step of a Llama on a GPU: python -m benchmarks.decoding SIZE WAY [--bits 4] [--batch 16] [--device opencl]

The cache has room for 2,048 tokens, and holds 1,500. The ways are `generator`, for which the time is the mean over 400
tokens; `stream`, with a mask as long as the cache, as PyTorch's static cache has; and `torch` and `inductor`, which are
the backends of torch.compile, with frozen weights and in a CUDA graph.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np

import fusewright as fw
from benchmarks.llamas import CONTEXT, SIZES, Sizes, module, write_folder

POSITION, TOKENS = 1500, 400

Timer = Callable[[], float]  # It gives the seconds of a step.


def timer_of(step: Callable[[], object]) -> Timer:
    def seconds() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return lambda: median(seconds() for _ in range(100))


def generator(folder: Path, _: Sizes, batch: int, device: str) -> Timer:
    loaded, rng = fw.Generator(folder, device=device), np.random.default_rng(0)

    def seconds() -> float:
        start, tokens = time.perf_counter(), loaded.tokens(rng.integers(0, 999, POSITION).tolist(), stop=[])
        next(tokens)
        print(f"first token {time.perf_counter() - start:.3f} s")
        start = time.perf_counter()
        count = len(list(islice(tokens, TOKENS)))
        return (time.perf_counter() - start) / count

    return seconds


def stream(folder: Path, _: Sizes, batch: int, device: str) -> Timer:
    own = fw.load(folder / "model.onnx", device=device).stateful(capacity=CONTEXT)
    mask = np.tile(np.arange(CONTEXT) <= POSITION, (batch, 1)).astype(np.int64)
    inputs = {"input_ids": np.full((batch, 1), 7), "attention_mask": mask}
    own._prepare(inputs, {"new": (1, 1), "total": (CONTEXT, CONTEXT)})  # Plans for prompts would only delay the start.
    own.run(inputs)
    return timer_of(lambda: own.run(inputs, on_device=["logits"]))


def compiled(backend: str) -> Callable[[Path, Sizes, int, str], Timer]:
    def way(_: Path, sizes: Sizes, batch: int, device: str) -> Timer:
        import torch

        llama = module(sizes, batch, device)
        inputs = torch.full((batch, 1), 7, device=device), torch.tensor([POSITION], device=device)
        function, graph = torch.compile(llama, backend=backend, options={"freezing": True}), torch.cuda.CUDAGraph()
        with torch.no_grad():
            expected = llama(*inputs)
            for _ in range(3):
                function(*inputs)
            with torch.cuda.graph(graph):
                found = function(*inputs)
        graph.replay()
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)
        return timer_of(lambda alive=(function, inputs): (graph.replay(), torch.cuda.synchronize()))

    return way


WAYS = {"generator": generator, "stream": stream, "torch": compiled("fusewright"), "inductor": compiled("inductor")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    sizes = SIZES[arguments.size]
    with tempfile.TemporaryDirectory() as place:
        folder, start = write_folder(Path(place), sizes, arguments.bits), time.perf_counter()
        timer = WAYS[arguments.way](folder, sizes, arguments.batch, arguments.device)
        print(f"loaded in {time.perf_counter() - start:.1f} s")
        seconds = min(timer() for _ in range(3))
    rate = sizes.step_bytes(arguments.bits, arguments.batch, POSITION) / seconds
    print(f"{1e6 * seconds:.0f} us a step, {arguments.batch / seconds:.0f} tokens a second, {rate / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
