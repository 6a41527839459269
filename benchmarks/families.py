"""The smallest model of each of timm's families, with random weights, in float32 on one thread, against onnxruntime.

pip install timm
python -m benchmarks.families [dla xception ...] [--kernels 10]
"""

import argparse
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnxruntime
import platformdirs

import fusewright as fw
from benchmarks.timing import medians


def export(family, path):
    """`family` is a module of timm, or the name of one model."""
    import timm
    import torch

    def parameters(name):
        with torch.device("meta"):
            return sum(x.numel() for x in timm.create_model(name).parameters())

    torch.manual_seed(0)
    model = timm.create_model(min(timm.list_models(module=family) or [family], key=parameters))
    images = torch.randn(2, *model.pretrained_cfg["input_size"])
    # Norms without statistics, or with the scales of zero that timm starts from, would make most activations zero.
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        if norm.affine:
            torch.nn.init.uniform_(norm.weight, 0.5, 1)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model(images)
        torch.onnx.export(model.eval(), images[:1], path, input_names=["images"], dynamo=False)


def speedup(path, device, seconds, kernels):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    model = fw.load(path, device=device, threads=1)
    inputs = {"images": np.random.default_rng(0).standard_normal(session.get_inputs()[0].shape, np.float32)}
    (expected,), (found,) = session.run(None, inputs), model.run(inputs).values()
    if not (error := np.abs(found - expected).max() / np.abs(expected).max()) < 1e-2:
        raise SystemExit(f"{path.stem}: the results differ by {error:.1e} of the largest")
    theirs, ours = medians({0: partial(session.run, None, inputs), 1: partial(model.run, inputs)}, seconds, 0).values()
    print(f"{path.stem:24}onnxruntime {theirs * 1e3:7.2f} ms   Fusewright {ours * 1e3:7.2f} ms   {theirs / ours:.2f}x")
    plan, times = model.timed_plan(inputs)
    for time, kernel in sorted(zip(times, plan.kernels), key=lambda pair: -pair[0])[:kernels]:
        print(f"{time * 1e3:12.3f} ms  {kernel.name}")
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="modules of timm, or single models; all modules by default")
    parser.add_argument("--models", type=Path, default=platformdirs.user_cache_path("fusewright-benchmarks"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the slowest")
    parser.add_argument("--seconds", type=float, default=1, help="for each contestant")
    options = parser.parse_args()

    options.models.mkdir(parents=True, exist_ok=True)
    ratios = {}
    for family in options.families or import_module("timm").list_modules():
        if not (path := options.models / f"{family}.onnx").exists():
            try:
                export(family, path)
            except RuntimeError as error:
                print(f"{family:24}PyTorch cannot export it: {str(error).splitlines()[0]}")
                continue
        ratios[family] = speedup(path, options.device, options.seconds, options.kernels)
    least = min(ratios, key=ratios.get)
    print(f"geometric mean of {len(ratios)}: {geometric_mean(ratios.values()):.2f}x; {least}: {ratios[least]:.2f}x")


if __name__ == "__main__":
    main()
