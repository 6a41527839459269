"""Write the kernels that the benchmark models get on several machines, or compare those of two commits.

A change that only rearranges the compiler must leave them as they were. Nothing is built or run, so no GPU is needed.
"""

import argparse
import difflib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from benchmarks.workloads import WORKLOADS
from fusewright.api.load import read
from fusewright.codegen import c, cuda, llvm
from fusewright.compiler.pipeline import Partition, compile_graph
from fusewright.devices.opencl.profiles import PROFILES
from fusewright.dtypes import DType
from fusewright.fusion.target import Target
from fusewright.graph import Value, placeholder
from fusewright.kernel.ir import Kernel
from fusewright.machines.cpu import describe_cpu
from fusewright.machines.hardware import Hardware
from fusewright.machines.nvidia import describe_nvidia
from fusewright.runtime.options import Options
from fusewright.runtime.plan import Plan


class Described(NamedTuple):
    """As much of a device as writing its kernels takes."""

    hardware: Hardware
    print: Callable[[Kernel], str]
    kernels_per_module: int = 1
    fingerprint: str = ""
    description: str = "a described machine"


def x86(*features: str) -> Described:
    return Described(describe_cpu({"sse2", "avx2", "fma", "f16c", *features}, 4, 1 << 20), llvm.print_kernel)


MACHINES = {
    "avx2": x86(),
    "avx512": x86("avx512f", "avx512vl", "avx512bw", "avx512vnni"),
    **{name: Described(PROFILES[name].hardware, PROFILES[name].print) for name in ("radeon-7900", "mali-g610")},
    "h100": Described(describe_nvidia(90, 132, 232448), partial(c.print_kernel, dialect=cuda.CUDA)),
}
MODELS = "resnet50", "mobilenetv2", "minilm", "minilm-int8", "whisper"
CASES = [*MODELS, *(f"{name}:1:float16" for name in ("resnet50", "minilm", "whisper"))]


def anonymous(source: str, name: str) -> str:
    """A kernel without its name, and with its values and labels numbered in the order that they appear."""
    numbers: dict[str, int] = {}
    names = r"(?<=%)[vbs]\d+|^b\d+" if source.startswith("define") else r"\b[vi]\d+\b"  # in LLVM IR, i32 is a type
    numbered = re.sub(names, lambda x: f"v{numbers.setdefault(x[0], len(numbers))}", source, flags=re.MULTILINE)
    return numbered.replace(name, "kernel")


def listing(plan: Plan) -> str:
    """Each launch of a plan, and each kernel where it is first launched."""
    lines, seen = [], set()
    for step in plan.steps:
        lines.append(f"== {step.workgroups} x {step.threads} threads on {[(str(role), n) for role, n in step.buffers]}")
        if step.kernel not in seen:
            lines.append(anonymous(plan.sources[step.kernel], step.kernel))
            seen.add(step.kernel)
    return "\n".join(lines)


def traced(case: str, options: argparse.Namespace) -> tuple[list[Value], dict[str, Value], DType | None]:
    """Return a case's inputs, its results and its precision."""
    name, batch, precision = [*case.split(":"), "", ""][:3]
    workload = WORKLOADS[name]
    source = read(workload.file(name, int(batch or 1), options.folder, options.offline))
    inputs = {name: placeholder(name, x.shape, x.dtype) for name, x in workload.inputs(int(batch or 1)).items()}
    return list(inputs.values()), source.trace(inputs), Options(precision=precision or None).narrow_type


def write(folder: Path, cases: Iterable[str], options: argparse.Namespace) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for case in cases:
        inputs, results, narrow = traced(case, options)
        for machine in options.machines:
            device: Any = MACHINES[machine]
            plan, _ = compile_graph(inputs, Partition(results, Target(device.hardware, narrow)), device)
            (folder / f"{case.replace(':', '-')}.{machine}.txt").write_text(listing(plan))


def written_by(commit: str, scratch: Path, options: argparse.Namespace) -> Path:
    """Each commit runs its own copy of this script, so the names that it imports may differ between the two."""
    tree = Path(tempfile.mkdtemp(dir=scratch))
    archive = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    command = [sys.executable, "-m", "benchmarks.sources", "--into", "kernels", "--folder", options.folder.resolve()]
    command += ["--cases", *options.cases, "--machines", *options.machines, *["--offline"] * options.offline]
    subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree / "src")}, check=True)
    return tree / "kernels"


def differences(old: Path, new: Path) -> int:
    """Print how the first few lines differ in each listing, and count the listings that do."""
    count = 0
    for path in sorted(old.iterdir()):
        before, after = (x.read_text().splitlines() for x in (path, new / path.name))
        if before != after:
            first = next((i for i, pair in enumerate(zip(before, after)) if pair[0] != pair[1]), 0)
            shown = slice(max(0, first - 3), first + 12)
            print(f"{path.name}, line {first + 1}:", *difflib.ndiff(before[shown], after[shown]), sep="\n")
            count += 1
    print(f"{count} of {len(list(old.iterdir()))} listings differ")
    return count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sources", description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--into", type=Path, help="write this tree's kernels into a folder")
    action.add_argument("--compare", nargs=2, metavar=("OLD", "NEW"), help="two commits")
    parser.add_argument("--cases", nargs="+", default=CASES, help="as for benchmarks: WORKLOAD[:BATCH[:PRECISION]]")
    parser.add_argument("--machines", nargs="+", default=list(MACHINES), choices=MACHINES)
    parser.add_argument("--offline", action="store_true", help="export models instead of downloading them")
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.into:
        write(options.into, options.cases, options)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        return bool(differences(*(written_by(commit, Path(scratch), options) for commit in options.compare)))


if __name__ == "__main__":
    sys.exit(main())
