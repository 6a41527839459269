"""From the start of a process to its first result: time and memory beside onnxruntime's. Needs Linux."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnx
import platformdirs

from benchmarks.workloads import SUITES, WORKLOADS, Inputs, normal

PROGRAM = """
import json, sys
import numpy as np
model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
{start}
run()
print(flush=True)
run(), run()
status = open("/proc/self/status").read()
print(*(status.partition(name)[2].split()[0] for name in ("VmHWM:", "VmRSS:")))
"""
OURS = "import fusewright as fw; model = fw.load(model, **json.loads(sys.argv[3])); run = lambda: model.run(inputs)"
PEER = "import onnxruntime; model = onnxruntime.InferenceSession(model); run = lambda: model.run(None, inputs)"


class Start(NamedTuple):
    seconds: float  # to the first result
    peak: float  # megabytes resident, up to the third
    resident: float  # after it

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.resident:.0f} MB (at most {self.peak:.0f})"


def measure(start: str, arguments: list[str | Path], cache: Path) -> Start:
    environment = os.environ | {"FUSEWRIGHT_CACHE": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    environment |= {"CUDA_CACHE_PATH": str(cache / "nvidia"), "POCL_CACHE_DIR": str(cache / "pocl")}  # drivers' own
    command, began = [sys.executable, "-c", PROGRAM.format(start=start), *arguments], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return Start(time.perf_counter() - began, *(int(size) / 1024 for size in process.stdout.readline().split()))


def gigabyte(path: Path) -> Path:
    """Sixteen layers of 4096 x 4096 floats."""
    if not path.exists():
        layers = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(16))
        header = '<ir_version: 10, opset_import: ["": 18]> layers (float[1, 4096] x0) => (float[1, 4096] x16)'
        model, random = onnx.parser.parse_model(f"{header} {{ {layers} }}"), np.random.default_rng(0)
        for n in range(16):
            weights = (random.random((4096, 4096), np.float32) - 0.5) / 16
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
        onnx.save(model, path)
    return path


def model_and_inputs(case: str, options: argparse.Namespace) -> tuple[Path, Inputs]:
    if case == "gigabyte":
        return gigabyte(options.folder / "gigabyte.onnx"), normal("x0", 1, 4096)
    if case in WORKLOADS:
        return WORKLOADS[case].file(case, 1, options.folder, options.offline), WORKLOADS[case].inputs(1)
    return Path(case), normal(onnx.load(case).graph.input[0].name, 1, 3, 320, 320)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    cases = "workloads, gigabyte, or ONNX files that take a picture of 320 x 320"
    parser.add_argument("cases", nargs="*", default=SUITES["cpu"], help=cases)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--any", action="store_true", help='load with sizes="any"')
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    parser.add_argument("--offline", action="store_true", help="export models instead of downloading them")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    settings = json.dumps({"device": options.device, "sizes": "any" if options.any else None})
    with tempfile.TemporaryDirectory() as name:
        # Both get the bytecode that pip would have written, however they were installed.
        os.environ.setdefault("PYTHONPYCACHEPREFIX", os.path.join(name, "bytecode"))
        os.environ["PYTHONDONTWRITEBYTECODE"] = ""
        for case in options.cases:
            path, inputs = model_and_inputs(case, options)
            np.savez(stored := Path(name, "inputs.npz"), **inputs)
            rounds, arguments = [], [path, stored, settings]
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory() as cache:
                    rounds.append([measure(start, arguments, Path(cache)) for start in (OURS, OURS, PEER)])
            cold, warm, peer = (Start(*map(median, zip(*own))) for own in zip(*rounds))
            print(f"{case}: cold {cold} | warm {warm} | onnxruntime {peer}", flush=True)


if __name__ == "__main__":
    main()
