"""Arm Compute Library's dynamic-fusion benchmark: `addend + A @ B` at 144x384x64 in float32, on OpenCL.

python benchmarks/acl.py [--device opencl:N] [--no-tune]

The generated kernel meets the same operators unfused, and a hand-written fused kernel at the best of several tilings.
All three read arrays that are on the device, write to one that is given, and are waited for after every run.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array

import fusewright as fw
from fusewright.devices import open_device

M, K, N = 144, 384, 64
RUNS, ROUNDS = 200, 10

HAND_WRITTEN = """
kernel void fused(global const float* a, global const float* b, global const float* addend, global float* y) {
  const int column = get_global_id(0) * N0, row = get_global_id(1) * M0;
  VECTOR sums[M0];
  #pragma unroll
  for (int i = 0; i < M0; i++) sums[i] = *(global const VECTOR*)(addend + (row + i) * N + column);
  for (int k = 0; k < K; k += 4) {
    VECTOR right[4];
    #pragma unroll
    for (int j = 0; j < 4; j++) right[j] = *(global const VECTOR*)(b + (k + j) * N + column);
    #pragma unroll
    for (int i = 0; i < M0; i++) {
      const float4 left = *(global const float4*)(a + (row + i) * K + k);
      sums[i] += left.x * right[0];
      sums[i] += left.y * right[1];
      sums[i] += left.z * right[2];
      sums[i] += left.w * right[3];
    }
  }
  #pragma unroll
  for (int i = 0; i < M0; i++) *(global VECTOR*)(y + (row + i) * N + column) = sums[i];
}
"""
TILES = [(1, 4), (2, 4), (4, 4), (4, 8), (4, 16), (6, 16)]
GROUPS = [(1, 1), (4, 1), (4, 4), (4, 12), (8, 4), (16, 2), (16, 4)]


class Contestant(NamedTuple):
    run: Callable  # and wait
    device_seconds: Callable  # of its kernels alone, by the device's clock
    stages: dict
    kernels: str


class Stages(dict):
    @contextmanager
    def timing(self, name):
        start = time.perf_counter()
        yield
        self[name] = time.perf_counter() - start


def latencies(run, count):
    ticks = [time.perf_counter()]
    for _ in range(count):
        run()
        ticks.append(time.perf_counter())
    return np.diff(ticks).tolist()


def generated(queue, arrays, y, tune, **options):
    stages = Stages()
    with stages.timing("build"):
        sketch = fw.Sketch()
        a, b, addend = (sketch.input(name, array.shape) for name, array in arrays.items())
        sketch.output("y", addend + a @ b)
    with stages.timing("compile"):
        model = sketch.compile(**options)
    if tune:
        with stages.timing("tune"):
            model = sketch.compile(tune=True, **options)

    def run():
        model.run(arrays, out={"y": y})
        queue.finish()

    with stages.timing("first run"):
        run()
    names = " + ".join(kernel.name.rsplit("_", 1)[0] for kernel in model.plan().kernels)
    return Contestant(run, lambda: sum(model.profile(arrays)), stages, names)


def hand_written(queue, arrays, y):
    def build(m0, n0):
        sizes = {"K": K, "N": N, "M0": m0, "N0": n0, "VECTOR": f"float{n0}"}
        kernel = (
            cl.Program(queue.context, HAND_WRITTEN)
            .build([f"-D{n}={v}" for n, v in sizes.items()], cache_dir=False)
            .fused
        )
        kernel.set_args(*(array.data for array in (*arrays.values(), y)))
        return kernel

    def runner(kernel, grid, group):
        def run():
            cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
            queue.finish()

        return run

    stages, runs = Stages(), {}
    with stages.timing("compile"):
        kernels = {TILES[0]: build(*TILES[0])}
    with stages.timing("first run"):
        runner(kernels[TILES[0]], (N // TILES[0][1], M // TILES[0][0]), None)()
    with stages.timing("tune"):
        kernels |= {tile: build(*tile) for tile in TILES[1:]}
        for (m0, n0), group in itertools.product(TILES, GROUPS):
            grid = N // n0, M // m0
            if grid[0] % group[0] == grid[1] % group[1] == 0:
                runs[f"{m0}x{n0}x4, groups of {group[0]}x{group[1]}"] = kernels[m0, n0], grid, group
        best = min(runs, key=lambda name: statistics.median(latencies(runner(*runs[name]), 30)))
    clocked = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def device_seconds():
        events = [cl.enqueue_nd_range_kernel(clocked, *runs[best]) for _ in range(7)]
        clocked.finish()
        return statistics.median(event.profile.end - event.profile.start for event in events) * 1e-9

    return Contestant(runner(*runs[best]), device_seconds, stages, best)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--no-tune", dest="tune", action="store_false")
    arguments = parser.parse_args()

    device, random = open_device(arguments.device), np.random.default_rng(0)
    shapes = {"a": (M, K), "b": (K, N), "addend": (M, N)}
    host = {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    queue, expected = device.queue, host["addend"] + host["a"].astype(np.float64) @ host["b"]
    arrays = {name: pyopencl.array.to_device(queue, array) for name, array in host.items()}
    y = pyopencl.array.empty(queue, (M, N), np.float32)
    contestants = {
        "generated": generated(queue, arrays, y, arguments.tune, device=arguments.device),
        "fuse=False": generated(queue, arrays, y, arguments.tune, device=arguments.device, fuse=False),
        "hand-written": hand_written(queue, arrays, y),
    }
    times, on_device = ({name: [] for name in contestants} for _ in range(2))
    for _, (name, contestant) in itertools.product(range(ROUNDS), contestants.items()):
        y.set(np.full((M, N), np.nan, np.float32))
        times[name] += latencies(contestant.run, RUNS // ROUNDS)
        np.testing.assert_allclose(y.get(), expected, atol=1e-4)
        on_device[name].append(contestant.device_seconds())

    stage_names = "build", "tune", "compile", "first run"
    print(f"{device.description}; start-up in ms, latency over {RUNS} runs and time in kernels in us")
    print(f"{'':13}" + "".join(f"{name:>10}" for name in (*stage_names, "mean", "median", "kernels")))
    for name, (_, _, stages, kernels) in contestants.items():
        start_up = "".join(f"{stages[stage] * 1e3:10.1f}" if stage in stages else " " * 10 for stage in stage_names)
        figures = np.mean(times[name]), np.median(times[name]), np.median(on_device[name])
        print(f"{name:13}{start_up}{''.join(f'{seconds * 1e6:10.1f}' for seconds in figures)}  {kernels}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # start-up is measured cold
        os.environ |= dict.fromkeys(["FUSEWRIGHT_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"], cache)
        main()
