"""`fusewright bench`."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np

from fusewright.api.model import Model
from fusewright.cli.check import checked
from fusewright.cli.floors import timed_plan
from fusewright.cli.request import inputs_for, read_model
from fusewright.cli.text import Outcome, counted, duration, size, summary, table
from fusewright.devices import open_device
from fusewright.dtypes import Array

log = logging.getLogger(__name__)

LEAST_RUNS = 5


def bench(arguments: Namespace) -> Outcome:
    """Time a model: its start-up by stage, its latency, and each kernel."""
    stages: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        stages[name] = (time.perf_counter() - start) * 1e3

    with stage("read"):
        opened, options = read_model(arguments)
    inputs = inputs_for(opened.source.inputs, arguments, options)
    with stage("open device"):
        device = open_device(options.device, options.threads)
    with stage("compile"):
        model = Model(opened.source, options, device, opened.cache)
        model.plan(inputs=inputs)
    with stage("first run"):
        model.run(inputs)
    compilations, samples = model.compilations, _latencies(model, inputs, arguments.seconds)
    plan, timings, doubts = timed_plan(model, inputs)
    arguments.notes += doubts
    least, median, slow = np.percentile(samples, [0, 50, 90]) * 1e3
    result = {
        "model": arguments.model,
        "device": model.device,
        "description": device.description,
        "inputs": {name: array.shape for name, array in inputs.items()},
        "startup_ms": stages,
        "compilations": compilations,
        "latency_ms": {"median": median, "min": least, "p90": slow},
        "runs": len(samples),
        "workspace_bytes": plan.workspace_bytes,
        "kernels": [
            {"name": kernel.name, "ops": kernel.ops, "ms": seconds * 1e3, "floor_ms": floor and floor * 1e3}
            for kernel, (seconds, floor, _) in zip(plan.kernels, timings)
        ],
    }
    status = 0
    if arguments.check:  # This comes last, so that the start-up above found nothing that the check had compiled.
        checker = checked(model, inputs)
        result["check"], status = checker.verdict, checker.status
    if not arguments.json:
        return Outcome(_in_words(result), status)
    result["notes"], arguments.notes = arguments.notes, []
    return Outcome(json.dumps(result, indent=2), status)


def _latencies(model: Model, inputs: Mapping[str, Array], seconds: float) -> list[float]:
    samples: list[float] = []
    log.info("timing runs")
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(samples) < LEAST_RUNS:
        model.run(inputs)
        samples.append(time.perf_counter() - start)
    return samples


def _in_words(result: Mapping[str, Any]) -> str:
    def times(milliseconds: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {duration(own / 1e3)}" for name, own in milliseconds.items())

    def floor_of(kernel: Mapping[str, Any]) -> str:
        return "none" if kernel["floor_ms"] is None else duration(kernel["floor_ms"] / 1e3)

    kernels = result["kernels"]
    total = sum(kernel["ms"] for kernel in kernels) or 1
    rows = [
        (n, duration(k["ms"] / 1e3), f"{k['ms'] / total:.1%}", floor_of(k), summary(k["ops"]))
        for n, k in enumerate(kernels)
    ]
    overview = [
        ("device", f"{result['device']}: {result['description']}"),
        ("start-up", times(result["startup_ms"]) + ("" if result["compilations"] else " (compiled before)")),
        ("latency", f"{times(result['latency_ms'])} over {result['runs']} runs"),
        ("plan", f"{counted(len(kernels), 'kernel')}, {size(result['workspace_bytes'])} of workspace"),
    ]
    if "check" in result:
        overview += zip_longest(["check"], result["check"].splitlines(), fillvalue="")
    return f"{table([('kernel', 'time', 'share', 'floor', 'operators'), *rows], '>>>><')}\n\n{table(overview, '<<')}"
