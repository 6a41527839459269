"""Estimate with llvm-mca how near the inner loops come to the peak of Arm's cores. It needs no such machine.

python -m benchmarks.inner_loops --mca llvm-mca-19
"""

import argparse
import re
import shlex
import subprocess
from collections.abc import Callable

import numpy as np

import fusewright as fw
from fusewright.codegen.processors import processor_named

# LLVM has no model of the Cortex-A76, and would take the A57's. The Neoverse N1 is the same core.
CORES = {"cortex-a76": "neoverse-n1", "neoverse-v1": "neoverse-v1"}
MULTIPLY = re.compile(r"\t(fmla|smlal2?|sdot|smmla|bfdot|bfmmla)\t")
ITERATIONS = 200


def gemm(x: fw.Tensor, weights: Callable[..., fw.Tensor]) -> fw.Tensor:
    return fw.conv2d(x, weights(192, 1, 1, 192))


def depthwise(x: fw.Tensor, weights: Callable[..., fw.Tensor]) -> fw.Tensor:
    return fw.depthwise_conv2d(x, weights(3, 3, 192), padding=1)


def assembly(layer: Callable[..., fw.Tensor], dtype: str, core: str) -> str:
    sketch, rng, quantized = fw.Sketch(), np.random.default_rng(0), dtype == "int8"

    def weights(*shape: int) -> fw.Tensor:
        if quantized:
            return fw.dequantize(fw.asarray(rng.integers(-127, 128, shape, np.int8)), 0.01, 0)
        return fw.asarray(rng.standard_normal(shape, np.float32))

    x = sketch.input("x", (1, 56, 56, 192), "int8" if quantized else "float32")
    y = layer(fw.dequantize(x, 0.1, 0) if quantized else x, weights)
    sketch.output("y", fw.quantize(y, 0.1, 0, "int8") if quantized else y)
    model = sketch.compile(device=f"cpu@{core}", precision=dtype if dtype == "bfloat16" else None)
    return processor_named(core).assembly(model.plan().kernels[-1].source)


def inner_loop(text: str) -> list[str]:
    """Of the loops with no other inside them, the one that multiplies most. Its branches count as not taken."""
    lines, ends = text.splitlines(), {}
    labels = {line[:-1]: number for number, line in enumerate(lines) if re.fullmatch(r"\.LBB\w+:", line)}
    for end, line in enumerate(lines):
        if (target := re.search(r"\s(\.LBB\w+)$", line)) and labels[target[1]] < end:
            ends[labels[target[1]]] = end
    inner = [(start, end) for start, end in ends.items() if not any(start < other <= end for other in ends)]
    bodies = ([line for line in lines[a : b + 1] if re.match(r"\t\w", line)] for a, b in inner)
    return max(bodies, key=lambda body: sum(bool(MULTIPLY.match(line)) for line in body))


def simulated(mca: list[str], model: str, body: list[str], figure: str) -> float:
    command = *mca, "-mtriple=aarch64", f"-mcpu={model}", f"-iterations={ITERATIONS}"
    report = subprocess.run(command, input="\n".join(body), capture_output=True, text=True, check=True)
    assert "not a recognized" not in report.stderr, f"{mca[0]} does not know {model}; LLVM 19 and later do"
    return float(report.stdout.partition(f"{figure}:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("--mca", type=shlex.split, default="llvm-mca", help="the command, from LLVM 19 or later")
    parser.add_argument("--show", action="store_true", help="print the loops")
    options = parser.parse_args()
    cases = (gemm, "float32"), (gemm, "int8"), (gemm, "bfloat16"), (depthwise, "float32"), (depthwise, "int8")
    for core, model in CORES.items():
        for layer, dtype in cases:
            body = inner_loop(assembly(layer, dtype, core))
            multiplies = list(filter(MULTIPLY.match, body))
            cycles = simulated(options.mca, model, body, "Total Cycles") / ITERATIONS
            least = simulated(options.mca, model, multiplies, "Block RThroughput")
            print(
                f"{core:12} {layer.__name__:10} {dtype:9} {least / cycles:4.0%} of peak: "
                f"{len(multiplies)} {multiplies[0].split()[0]} of {len(body)} instructions in {cycles:.1f} cycles"
            )
            print(*body if options.show else (), sep="\n", end="\n" * options.show)


if __name__ == "__main__":
    main()
