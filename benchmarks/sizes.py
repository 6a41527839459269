"""Time sizes that change: one plan for all beside a plan for each, and decoders whose caches grow with every token."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import numpy as np
import platformdirs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

import fusewright as fw
from benchmarks import decoders
from benchmarks.timing import PAUSE, medians
from benchmarks.workloads import WORKLOADS, Inputs

TOKENS = 200
SENTENCES = "1x1", "1x3", "1x9", "1x20", "1x50", "1x128", "1x197", "1x512", "4x33", "8x128", "32x16", "32x512"
PICTURES = "1x3x160x160", "1x3x320x320", "1x3x480x640", "1x3x736x960", "4x3x320x320"
TURN = 20  # tokens, before the other contestant has the cores
ANY_SENTENCES = replace(
    WORKLOADS["minilm"], open_axes={name: {0: "batch", 1: "tokens"} for name in WORKLOADS["minilm"].inputs(1)}
)

Run = Callable[[Inputs], Sequence[np.ndarray]]


def resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def session_of(path: Path) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = os.cpu_count(), 3
    return onnxruntime.InferenceSession(path, settings)


def in_turns(models: Sequence[fw.Model], inputs: Inputs) -> list[float]:
    """Each one's median time. A turn is several calls, so that its weights are in the caches as if it ran alone."""
    turns, end = [], time.perf_counter() + 0.3
    while len(turns) < 3 or time.perf_counter() < end:
        turns.append([[seconds(model.run, inputs) for _ in range(4)][1:] for model in models])
    return np.median(turns, (0, 2))


def seconds(action: Callable[[Inputs], object], inputs: Inputs) -> float:
    start = time.perf_counter()
    action(inputs)
    return time.perf_counter() - start


def feed(model: fw.Model, shape: Sequence[int]) -> Inputs:
    """Sentences for a model that takes token numbers, and otherwise pictures."""
    random = np.random.default_rng(shape)
    if "input_ids" not in model.inputs:
        return {name: random.random(shape, np.float32) for name in model.inputs}
    ids = random.integers(1000, 30000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def general_and_specialised(path: Path, shapes: Sequence[str], **options: str) -> None:
    """One model for all sizes, beside a model for each shape alone, and on the CPU beside onnxruntime."""
    start, general, ratios = time.perf_counter(), fw.load(path, sizes="any", **options), {}
    loading, peer, leads = time.perf_counter() - start, options["device"] == "cpu" and session_of(path), {}
    for shape in shapes:
        inputs, specialised = feed(general, list(map(int, shape.split("x")))), fw.load(path, **options)
        for found, expected in zip(general.run(inputs).values(), specialised.run(inputs).values()):
            assert np.linalg.norm(found - expected) <= 1e-2 * np.linalg.norm(expected), "the results differ"
        ratios[shape] = np.divide(*in_turns([general, specialised], inputs))
        if peer:
            times = medians({"peer": partial(peer.run, None, inputs), "ours": partial(general.run, inputs)}, 0.3, PAUSE)
            leads[shape] = times["peer"] / times["ours"]
    listed = ", ".join(f"{shape}: {ratio:.2f}" for shape, ratio in ratios.items())
    summary = f"{geometric_mean(ratios.values()):.2f}, at most {max(ratios.values()):.2f}"
    print(f"{path.stem} {options}: loads in {loading:.1f} s; time over specialised kernels' {summary} ({listed})")
    if leads:
        print("    onnxruntime's time over it:", ", ".join(f"{shape}: {lead:.2f}" for shape, lead in leads.items()))


class Generation:
    """Feeds each step's caches to the next. `grown` tells which output each comes from."""

    def __init__(self, run: Run, inputs: Inputs, grown: dict[str, int]) -> None:
        self.run, self.inputs, self.grown = run, dict(inputs), grown
        self.times: list[float] = []

    def step(self) -> None:
        start = time.perf_counter()
        outputs = self.run(self.inputs)
        self.times.append(time.perf_counter() - start)
        self.inputs |= {name: outputs[position] for name, position in self.grown.items()}
        if "mask" in self.inputs:
            self.inputs["mask"] = np.pad(self.inputs["mask"], ((0, 0), (0, 1)), constant_values=1)


def generate(name: str, path: Path, device: str, inputs: Inputs, grown: dict[str, int]) -> None:
    """Every timed step has sizes that its model has never seen. The kernels are compiled by a first generation."""
    first = fw.load(path, device=device)
    rehearsal, memory = Generation(lambda feed: list(first.run(feed).values()), inputs, grown), []
    for _ in range(2):
        for _ in range(TOKENS // 2):
            rehearsal.step()
        memory.append(resident_megabytes())
    model, session = fw.load(path, device=device), session_of(path)
    ours = Generation(lambda feed: list(model.run(feed).values()), inputs, grown)
    theirs = Generation(lambda feed: session.run(None, feed), inputs, grown)
    for _ in range(TOKENS // TURN):
        for contestant in (ours, theirs):
            time.sleep(PAUSE)
            for _ in range(TURN):
                contestant.step()
    error = max(np.linalg.norm(ours.inputs[n] - theirs.inputs[n]) / np.linalg.norm(theirs.inputs[n]) for n in grown)
    # The slowest steps are those that load a variant from the cache.
    mine, peer = (mean(sorted(x.times)[: -first.compilations]) for x in (ours, theirs))
    print(
        f"{name}: {peer / mine:.2f}x | a token {mine * 1e3:.2f} ms, onnxruntime {peer * 1e3:.2f} ms | error {error:.0e}"
        f" | {first.compilations} compilations | {memory[0]} MB halfway, {memory[1]} MB after {TOKENS} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    cases = "minilm, whisper-step, smollm2-step, or an ONNX file that takes pictures of any size"
    parser.add_argument("cases", nargs="*", default=["minilm", "whisper-step", "smollm2-step"], help=cases)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["float32"], help="except for the decoders")
    parser.add_argument("--shapes", nargs="+", help="at which the others are timed, such as 1x128")
    parser.add_argument("--offline", action="store_true", help="export models instead of downloading them")
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        workload, label = (ANY_SENTENCES, "minilm-any") if name == "minilm" else (WORKLOADS.get(name), name)
        path = workload.file(label, 1, options.folder, options.offline) if workload else Path(name)
        with tempfile.TemporaryDirectory() as os.environ["FUSEWRIGHT_CACHE"]:
            if not name.endswith("-step"):
                shapes = options.shapes or (SENTENCES if workload else PICTURES)
                for precision in options.precisions:
                    general_and_specialised(path, shapes, device=options.device, precision=precision)
            elif name == "whisper-step":
                inputs = decoders.whisper_step(4)
                caches = enumerate((name for name in inputs if name.startswith("past")), 1)
                generate(name, path, options.device, inputs, {x: n for n, x in caches if "decoder" in x})
            else:
                grown = {cache: position for position, cache in enumerate(decoders.SMOLLM2_CACHES, 1)}
                generate(name, path, options.device, decoders.smollm2_step(4), grown)


if __name__ == "__main__":
    main()
