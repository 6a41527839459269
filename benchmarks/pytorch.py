"""A module through torch.compile, beside its ONNX export.

The floor is the export's time together with a call of a back end that computes nothing, and so what no back end can
beat with the same kernels. On a GPU the call is also captured in a CUDA graph and replayed, which takes no guards.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from threading import Barrier, Lock

import numpy as np
import platformdirs
import torch

import fusewright as fw
from benchmarks.workloads import WORKLOADS, Function, Inputs, Workload, normal

LAYERS, PAST = 30, 127


def decoding_step() -> torch.nn.Module:
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    def forward(network: torch.nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = network(ids, past_key_values=cache).logits
        return logits, *[x for layer in cache.layers for x in (layer.keys, layer.values)]

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=LAYERS, tie_word_embeddings=True, **sizes)
    return Function(forward, LlamaForCausalLM(config))


def decoding_inputs(batch: int) -> Inputs:
    past = {name: x for n in range(2 * LAYERS) for name, x in normal(f"past{n}", batch, 3, PAST, 64).items()}
    return {"ids": np.full((batch, 1), 1000)} | past


MODULES = WORKLOADS | {"smollm2": Workload(decoding_inputs, decoding_step)}


def idle(graph: torch.fx.GraphModule, examples: list[object], **_: object) -> Callable[..., object]:
    """What is left is PyTorch's own work for a call: its guards, and fetching the parameters."""
    results = graph(*examples)
    return lambda *_: results


@torch.no_grad()
def contestants(case: str, options: argparse.Namespace) -> tuple[dict[str, Callable[[], object]], float]:
    """Functions that run the case once, to the end, and the relative difference between their results."""
    name, batch, precision = [*case.split(":"), "", ""][:3]
    workload, settings = MODULES[name], {"precision": precision or None}
    arrays, module = workload.inputs(int(batch or 1)), workload.build().to(options.device)
    model = fw.load(workload.file(name, int(batch or 1), options.folder, True), device=options.device, **settings)
    tensors = [torch.from_numpy(array).to(options.device) for array in arrays.values()]
    inputs = arrays if options.device == "cpu" else dict(zip(arrays, tensors))
    fewer = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe} if options.unguarded else {}
    ours = torch.compile(module, backend="fusewright", fullgraph=True, options=settings | fewer)
    empty = torch.compile(module, backend=idle, fullgraph=True, options=dict(fewer))
    found, expected = ours(*tensors), torch.from_dlpack(next(iter(model.run(inputs).values())))
    empty(*tensors)
    wait = getattr(torch, options.device).synchronize
    runs = {
        "ONNX": lambda: (model.run(inputs), wait()),
        "torch.compile": lambda: (ours(*tensors), wait()),
        "floor": lambda: (empty(*tensors), model.run(inputs), wait()),
    }
    results = [found]
    if options.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append(ours(*tensors))
        graph.replay()
        runs["replayed"] = lambda: (graph.replay(), wait())
    errors = [((y if torch.is_tensor(y) else y[0]) - expected).norm() / expected.norm() for y in results]
    return runs, max(errors).item()


def compete(case: str, options: argparse.Namespace, ready: Barrier, turn: Lock) -> str:
    try:
        runs, difference = contestants(case, options)
    finally:
        ready.wait()
    samples = defaultdict(list)
    with turn, torch.no_grad():
        end = time.perf_counter() + options.seconds
        while time.perf_counter() < end:
            for label, run in runs.items():
                run()
                for _ in range(5):
                    start = time.perf_counter()
                    run()
                    samples[label].append(time.perf_counter() - start)
    seconds = {label: median(times) for label, times in samples.items()}
    base = seconds.pop("ONNX")
    excess = ", ".join(f"{label} {1e6 * (t - base):+.0f} us ({t / base - 1:+.1%})" for label, t in seconds.items())
    return f"{case}: ONNX {1e6 * base:.0f} us, {excess} | difference {difference:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    usual = ["resnet50", "mobilenetv2", "minilm", "vit", "smollm2"]
    parser.add_argument("cases", nargs="*", default=usual, help="WORKLOAD[:BATCH[:PRECISION]]")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--unguarded", action="store_true", help="without PyTorch's guards on the modules")
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at once; timing takes turns")
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with multiprocessing.Manager() as manager:
        for first in range(0, len(options.cases), options.jobs):
            together = options.cases[first : first + options.jobs]
            ready, turn = manager.Barrier(len(together)), manager.Lock()
            with ProcessPoolExecutor(len(together), multiprocessing.get_context("fork")) as pool:
                for future in [pool.submit(compete, case, options, ready, turn) for case in together]:
                    print(future.exception() or future.result())


if __name__ == "__main__":
    main()
