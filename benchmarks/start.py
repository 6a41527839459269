"""From the start of a process to its first result: time and peak memory beside onnxruntime's. Needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import platformdirs

from benchmarks.workloads import SUITES, WORKLOADS

PROGRAM = """
import sys
import numpy as np
model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
{start}
run()
print(flush=True)
run(), run()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
OURS = "import fusewright; model = fusewright.load(model, device=sys.argv[3]); run = lambda: model.run(inputs)"
PEER = "import onnxruntime; model = onnxruntime.InferenceSession(model); run = lambda: model.run(None, inputs)"


def measure(start: str, arguments: list[str | Path], cache: Path) -> tuple[float, float]:
    """Seconds to the first result, and the most megabytes resident up to the third."""
    environment = os.environ | {"FUSEWRIGHT_CACHE": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    environment |= {"CUDA_CACHE_PATH": str(cache / "nvidia"), "POCL_CACHE_DIR": str(cache / "pocl")}  # drivers' own
    command, began = [sys.executable, "-c", PROGRAM.format(start=start), *arguments], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return time.perf_counter() - began, int(process.stdout.readline()) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SUITES["cpu"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    parser.add_argument("--offline", action="store_true", help="export models instead of downloading them")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # Both get the bytecode that pip would have written, however they were installed.
        os.environ |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        for workload in options.workloads:
            np.savez(inputs := scratch / "inputs.npz", **WORKLOADS[workload].inputs(1))
            arguments = [WORKLOADS[workload].file(workload, 1, options.folder, options.offline), inputs, options.device]
            turns = [
                [measure(start, arguments, scratch / "warm") for start in (OURS, PEER)]
                for _ in range(1 + options.rounds)
            ]
            (seconds, memory), (peer_seconds, peer_memory) = (map(median, zip(*own)) for own in zip(*turns[1:]))
            cold, _ = measure(OURS, arguments, scratch / workload)
            print(
                f"{workload}: warm {seconds:.2f} s, cold {cold:.2f} s, onnxruntime {peer_seconds:.2f} s"
                f" | peak memory, warm, {memory:.0f} MB, onnxruntime {peer_memory:.0f} MB"
            )


if __name__ == "__main__":
    main()
