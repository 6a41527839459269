"""A module through torch.compile, beside PyTorch's own compiler with its default settings.

"default" reads the weights on every call, as Inductor does, and "freezing" packs them. With `--onnx` the module's
export runs too, and so does the floor: the export together with a call of a back end that computes nothing, which no
back end can beat with the same kernels. On a GPU each compiled call is also captured in a CUDA graph and replayed.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from threading import Barrier, Lock

import numpy as np
import platformdirs
import torch

import fusewright as fw
from benchmarks.large import LARGE
from benchmarks.workloads import WORKLOADS, Function, Inputs, Workload, normal

LAYERS, PAST = 30, 127
CAPACITY, POSITION = 2048, 1500  # of a static cache
ROUNDS = 3
PAUSE = 0.05  # seconds between contestants on the CPU, for spinning threads to stop


def smollm2() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=LAYERS, tie_word_embeddings=True, **sizes))


class StaticStep(torch.nn.Module):
    """A step with a cache of buffers, which it writes in place."""

    def __init__(self) -> None:
        super().__init__()
        self.network, self.position = smollm2(), torch.nn.Buffer(torch.tensor([POSITION]))
        for number in range(2 * LAYERS):
            self.register_buffer(f"past{number}", torch.randn(1, 3, CAPACITY, 64))

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object
    ) -> list[torch.Tensor]:
        past = [getattr(self, f"past{2 * layer + number}") for number in (0, 1)]
        return [own.index_copy_(2, self.position, new) for own, new in zip(past, (keys, values))]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        position = self.position
        model, visible = self.network.model, torch.arange(CAPACITY, device=ids.device)[None, None, None] <= position
        x = model.embed_tokens(ids)
        given = {"position_embeddings": model.rotary_emb(x, position[None]), "attention_mask": visible}
        for layer in model.layers:
            x = layer(x, past_key_values=self, **given)
        return self.network.lm_head(model.norm(x))


def decoding_step() -> torch.nn.Module:
    from transformers import DynamicCache

    def forward(network: torch.nn.Module, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = network(ids, past_key_values=cache).logits
        return logits, *[x for layer in cache.layers for x in (layer.keys, layer.values)]

    return Function(forward, smollm2())


def decoding_inputs(batch: int) -> Inputs:
    past = {name: x for n in range(2 * LAYERS) for name, x in normal(f"past{n}", batch, 3, PAST, 64).items()}
    return {"ids": np.full((batch, 1), 1000)} | past


MODULES = (
    WORKLOADS
    | LARGE
    | {
        "smollm2": Workload(decoding_inputs, decoding_step),
        "smollm2-static": Workload(lambda _: {"ids": np.full((1, 1), 1000)}, StaticStep),
    }
)


def idle(graph: torch.fx.GraphModule, examples: list[object], **_: object) -> Callable[..., object]:
    """What is left is PyTorch's own work for a call: its guards, and fetching the parameters."""
    results = graph(*examples)
    return lambda *_: results


def replayed(call: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return lambda: (graph.replay(), result, call)[1]


def first(results: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    return results if torch.is_tensor(results) else results[0]


@torch.no_grad()
def contestants(case: str, options: argparse.Namespace) -> tuple[dict[str, Callable[[], object]], dict[str, float]]:
    """Functions that run the case once, and how far their results are from eager PyTorch's in float32."""
    name, batch, precision = [*case.split(":"), "", ""][:3]
    torch.backends.cudnn.allow_tf32 = False
    workload, dtype = MODULES[name], getattr(torch, {"": "float32", "float8": "float16"}.get(precision, precision))
    with torch.device(options.device):
        arrays, module = workload.inputs(int(batch or 1)), workload.build()
    given = [torch.from_numpy(array).to(options.device) for array in arrays.values()]
    expected = first(module(*given))
    module, tensors = module.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in given]
    fewer = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe} if options.unguarded else {}

    def compiled(backend: object, **settings: object) -> Callable[[], torch.Tensor]:
        return partial(torch.compile(module, backend=backend, fullgraph=True, options=settings | fewer), *tensors)

    ours = {"precision": precision} if precision == "float8" else {}
    calls = {
        "Inductor": compiled("inductor"),
        "default": compiled("fusewright", **ours),
        "freezing": compiled("fusewright", freezing=True, **ours),
    }
    calls = {label: call for label, call in calls.items() if label not in options.without}
    errors = {label: ((first(call()) - expected).norm() / expected.norm()).item() for label, call in calls.items()}
    if options.device == "cuda":
        calls |= {f"{label}, replayed": replayed(call) for label, call in calls.items()}
    if options.onnx:
        path = workload.file(name, int(batch or 1), options.folder, True)
        model, empty = fw.load(path, device=options.device, precision=precision or None), compiled(idle)
        export = partial(model.run, arrays if options.device == "cpu" else dict(zip(arrays, given)))
        calls |= {"ONNX": export, "floor": lambda: (empty(), export())}
        calls["floor"]()
    return calls, errors


def compete(case: str, options: argparse.Namespace, ready: Barrier, turn: Lock) -> dict[str, float]:
    """The median seconds of each contestant."""
    try:
        calls, errors = contestants(case, options)
    finally:
        ready.wait()
    samples, wait = defaultdict(list), getattr(torch, options.device).synchronize
    with turn, torch.no_grad():
        for label, call in [*calls.items()] * ROUNDS:
            time.sleep(PAUSE * (options.device == "cpu"))
            call(), wait()
            end = time.perf_counter() + options.seconds / ROUNDS / len(calls)
            while (start := time.perf_counter()) < end:
                call(), wait()
                samples[label].append(time.perf_counter() - start)
        seconds = {label: median(times) for label, times in samples.items()}
        timed = "; ".join(f"{label} {1e6 * own:.0f} us" for label, own in seconds.items())
        print(f"{case}: {timed} | errors", *(f"{error:.0e}" for error in errors.values()), flush=True)
    # In 16 bits, rounding alone takes some models far, and float8 has 7 bits fewer.
    allowed = max(1e-3, 3 * errors.get("Inductor", 1)) * (2**6 if case.endswith("float8") else 1)
    assert max(errors.values()) <= allowed, f"{case} gives wrong results: {errors}"
    return seconds


def summarise(results: list[dict[str, float]]) -> None:
    for label in results[0]:
        own, comma, how = label.partition(",")
        if own in ("default", "freezing") and (peer := f"Inductor{comma}{how}") in results[0]:
            ratios = [seconds[peer] / seconds[label] for seconds in results]
            print(f"{label}: {geometric_mean(ratios):.2f}x Inductor, from", *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    usual = ["resnet50", "mobilenetv2", "minilm", "vit"]
    parser.add_argument("cases", nargs="*", default=usual, help="WORKLOAD[:BATCH[:PRECISION]]")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--onnx", action="store_true", help="also time the export and the floor")
    parser.add_argument("--without", action="append", default=[], choices=["Inductor", "default", "freezing"])
    parser.add_argument("--unguarded", action="store_true", help="without PyTorch's guards on the modules")
    parser.add_argument("--seconds", type=float, default=5, help="for each case")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile at once; timing takes turns")
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = []
    with multiprocessing.Manager() as manager:
        for start in range(0, len(options.cases), options.jobs):
            together = options.cases[start : start + options.jobs]
            run = partial(compete, options=options, ready=manager.Barrier(len(together)), turn=manager.Lock())
            with ProcessPoolExecutor(len(together), multiprocessing.get_context("fork")) as pool:
                results += pool.map(run, together)
    summarise(results)


if __name__ == "__main__":
    main()
