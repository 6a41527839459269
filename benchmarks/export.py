"""An exported model in C: its latency beside `model.run`'s, and its start beside onnxruntime's. Needs Linux."""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles

import numpy as np

import fusewright as fw
from benchmarks.start import PEER, measure
from benchmarks.timing import medians

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "net.h"
int main(void) {
    net *model = net_open("net.weights", 0);
    void *inputs[net_input_count], *outputs[net_output_count];
    FILE *file = fopen("inputs", "rb");
    for (int i = 0; i < net_input_count; i++) {
        size_t bytes = net_input_shape(0, i, 0);
        if (!fread(inputs[i] = aligned_alloc(64, bytes + 64), bytes, 1, file)) return 1;
    }
    for (int i = 0; i < net_output_count; i++) outputs[i] = aligned_alloc(64, net_output_shape(0, i, 0) + 64);
    for (int run = 0; run < 3; run++, puts("done"), fflush(stdout))
        if (net_run(model, 0, (const void *const *)inputs, outputs)) return 1;
    char line[256];
    for (file = fopen("/proc/self/status", "r"); fgets(line, sizeof line, file);)
        if (sscanf(line, "VmHWM: %s", line) == 1) puts(line);
}
"""


def started(folder: Path) -> tuple[float, float]:
    """Seconds from starting the program to its first result, and the most megabytes that it has resident."""
    began = time.perf_counter()
    with subprocess.Popen(folder / "program", cwd=folder, stdout=subprocess.PIPE) as process:
        _, seconds = process.stdout.readline(), time.perf_counter() - began
        *_, kilobytes = process.stdout
    return seconds, int(kilobytes) / 1024


def loaded(folder: Path, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> Callable[[], int]:
    """A run of the library within this process, so that it can take quick turns with `model.run`."""
    library = ctypes.CDLL(str(folder / "net.so"))
    library.net_open.restype = ctypes.c_void_p
    net = ctypes.c_void_p(library.net_open(bytes(folder / "net.weights"), 0))
    addresses = [(ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)) for arrays in (inputs, outputs)]
    return lambda: library.net_run(net, None, *addresses)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("model", type=Path, help="a file whose sizes are fixed")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    model, random = fw.load(options.model, device="cpu"), np.random.default_rng(0)
    inputs = {name: random.normal(size=x.shape).astype(x.dtype) for name, x in model.inputs.items()}
    expected = list(model.run(inputs).values())
    with tempfile.TemporaryDirectory() as name:
        folder, outputs = Path(name), list(map(np.zeros_like, expected))
        _, code, weights = (path.stat().st_size / 2**20 for path in model.export(folder))
        (folder / "inputs").write_bytes(b"".join(x.tobytes() for x in inputs.values()))
        for target in (["-I.", "-xc", "-", "-o", "program"], ["-shared", "-o", "net.so"]):
            subprocess.run(
                ["cc", "net.o", *target, "-lpthread", "-lm"], input=PROGRAM, text=True, cwd=folder, check=True
            )

        runs = {"C": loaded(folder, list(inputs.values()), outputs), "Python": lambda: model.run(inputs)}
        rounds = [list(medians(runs, seconds=0.25, pause=0.002).values()) for _ in range(options.rounds)]
        np.testing.assert_equal(outputs, expected)
        in_c, in_python = 1e3 * np.median(rounds, axis=0)
        low, middle, high = quantiles(c / python for c, python in rounds)
        print(f"a run: {in_c:.3f} ms in C, {in_python:.3f} ms from Python: {middle:.3f}x ({low:.3f} to {high:.3f})")

        np.savez(folder / "inputs.npz", **inputs)
        starts, peers = [], []
        for _ in range(7):  # They take turns, since what fresh memory costs varies with the machine's state.
            starts.append(started(folder))
            if options.model.suffix == ".onnx":
                peers.append(measure(PEER, [options.model, folder / "inputs.npz"], folder)[0])
        (start, memory), workspace = np.median(starts, axis=0), model.plan().workspace_bytes / 2**20
        print(f"MB: object {code:.2f}, weights {weights:.1f}, workspace {workspace:.1f}, most resident {memory:.1f}")
        print(f"first result: {start:.3f} s", *[f"against onnxruntime's {median(peers):.3f} s"] if peers else [])


if __name__ == "__main__":
    main()
