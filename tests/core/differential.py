"""Compiling a graph for made-up hardware, under random legal schedules, and comparing it with the reference."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from random import Random
from unittest.mock import patch

import numpy as np
from core.error_bounds import may_overflow_float16, reference
from core.fences import POISON, run_fenced
from core.graphs import Graph
from references import BF16

from fusewright.compiler.pipeline import Partition, compile_graph
from fusewright.devices.base import Spec, strides_of
from fusewright.devices.cache import Cache
from fusewright.dtypes import F16
from fusewright.errors import Error
from fusewright.fusion.target import Target
from fusewright.graph import Value, placeholder, rewrite
from fusewright.index import Strides, guards
from fusewright.machines.cpu import describe_cpu
from fusewright.machines.instructions import emulated
from fusewright.passes.conv import winograd
from fusewright.passes.split import long_products
from fusewright.runtime.loader import Loaded, Loader
from fusewright.runtime.plan import Plan


def gpu_shaped(device, **features):
    """An OpenCL device as a GPU, even if it is a CPU. It spells out the instructions that it lacks."""
    return replace(replace(device.traits, core_vector_bytes=0).hardware, **features)


def with_emulated_amx(hardware):
    features = {"avx512f", "avx512vl", "avx512bw", "avx512vnni", "avx512bf16", "amx-bf16", "amx-int8"}
    rows = tuple(x._replace(spelling="") for x in describe_cpu(features, 1, 1).instructions)
    return replace(hardware, vector_bytes=64, registers=32, instructions=rows)


def imagined(device, random):
    """Hardware that the real device can stand in for. Other rates lead small graphs down the paths of large ones."""
    hardware = device.hardware
    if random.random() < 0.25:
        return hardware
    if device.name == "cpu":
        vector_bytes = random.choice([16, 16, 32, 64])
        hardware = replace(
            hardware,
            vector_bytes=vector_bytes,
            registers=random.choice([16, 32]),
            shared_bytes=random.choice([32, 512, 2048]) * 1024,
            converts_half=hardware.converts_half and random.random() < 0.5,
            instructions=hardware.instructions if vector_bytes == hardware.vector_bytes else (),
        )
        if vector_bytes == 64 and hardware.registers == 32:
            hardware = with_emulated_amx(hardware)
    elif device.name.startswith("opencl"):
        has_shared_memory = random.random() < 0.8
        matrix_types = (F16, BF16) if has_shared_memory and random.random() < 0.7 else ()
        hardware = gpu_shaped(
            device,
            has_shared_memory=has_shared_memory,
            registers=random.choice([16, 32, 48]),
            instructions=(*device.hardware.instructions, *emulated(*matrix_types)),
            math_library=random.random() < 0.5,
        )
    rates = {name: getattr(hardware, name) * 10 ** random.uniform(-3, 1) for name in ("flops", "bandwidth")}
    return replace(hardware, cores=random.choice([1, 2, 5, 16, 132]), **rates)


def build(inputs, outputs, device, target, random=None, strides=None):
    """The plan, having been through its encoding, on the device. Without `random`, each schedule is the likeliest."""

    def any_of(schedules):
        kind = random.choice(list(dict.fromkeys(map(type, schedules))))
        return random.choice([s for s in schedules if type(s) is kind][: random.choice([1, 8, 10**6])])

    def choose(problems):
        return [any_of(problem.schedules) if random else problem.schedules[0] for problem in problems]

    with guards.recording() as assumed:
        plan, recipes = compile_graph(list(inputs), Partition(outputs, target, strides), device, choose)
        loaded = Loader(device, Cache(off=True)).load(plan, recipes)
    return Loaded(Plan.decode(replace(plan, guards=tuple(assumed)).encode()), loaded.functions, loaded.weights)


def run(job, device, arrays, random):
    if device.name != "cpu":
        return device.executor().prepare(job)(list(arrays), None, None, None)
    return run_fenced(job, arrays, device.threads, at_end=random.random() < 0.7, apart=random.random() < 0.5)


class Scattered:
    """An array's place in a larger buffer: its axes in any order and direction, with gaps."""

    def __init__(self, value, random):
        steps, offset, size = [0] * value.rank, random.choice([0, 1, 4]), random.choice([1, 1, 1, 2])
        for axis in random.sample(range(value.rank), value.rank) if random.random() < 0.5 else range(value.rank)[::-1]:
            backwards = random.random() < 0.15
            steps[axis] = -size if backwards else size
            offset += backwards * size * max(0, value.shape[axis] - 1)
            size *= value.shape[axis] + random.choice([0, 0, 1, 4])
        self.value, self.strides = value, Strides(offset, tuple(steps))
        self.spec = Spec((strides_of(value.shape, steps, offset)[2],), value.dtype)

    def within(self, buffer):
        steps = [step * buffer.itemsize for step in self.strides.steps]
        return np.lib.stride_tricks.as_strided(buffer[self.strides.offset :], self.value.shape, steps)

    def holding(self, array):
        buffer = np.full(self.spec.nbytes, POISON, np.uint8).view(array.dtype)
        self.within(buffer)[...] = array
        return buffer


def run_scattered(graph, device, target, random):
    """As for a caller's strided arrays on a GPU."""
    inputs, outputs = ([Scattered(x, random) for x in values] for values in (graph.inputs, graph.outputs.values()))
    moved = {x.value: Value(replace(x.value.op, strides=x.strides), (), x.value.shape, x.value.dtype) for x in inputs}
    results = dict(zip(graph.outputs, rewrite(list(graph.outputs.values()), moved.get)))
    loaded = build(moved.values(), results, device, target, random, {n: y.strides for n, y in zip(results, outputs)})
    job = replace(loaded.job({}), inputs=tuple(x.spec for x in inputs), outputs=tuple(y.spec for y in outputs))
    buffers = run(job, device, [x.holding(graph.inputs[x.value]) for x in inputs], random)
    return [y.within(buffer) for y, buffer in zip(outputs, buffers)]


def compare(outputs, found, balls, context):
    for (name, value), array, ball in zip(outputs.items(), found, balls, strict=True):
        assert (array.shape, array.dtype) == (tuple(map(guards.traced, value.shape)), value.dtype), (
            f"{name} of {context}"
        )
        if len(wrong := np.argwhere(ball.excludes(array))):
            at = tuple(map(int, wrong[0]))
            raise AssertionError(
                f"{len(wrong)} of {array.size} elements of {name} are wrong; at {at}, {array[at]} "
                f"is not within {ball.radius[at]:.2g} of {ball.centre[at]}; {context}"
            )


def any_tiling(convolution, axes, hardware):
    """An arbitrary cost, which is highest for the direct convolution."""
    return Random(repr(axes)).random() + all(axis.m == 1 for axis in axes)


# These let small graphs through the passes for large ones.
LOWERED_THRESHOLDS = (
    patch.multiple(winograd, LEAST_PRODUCTS=0, _seconds=any_tiling),
    patch.multiple(long_products, LONGEST_SUM=48, SHORTEST_PIECE=16),
)


def check(recipe, device):
    random = Random(f"{recipe.seed} thresholds")
    with ExitStack() as stack:
        for lowered, chance in zip(LOWERED_THRESHOLDS, (0.9, 0.1 * ("long_sum" not in dict(recipe.steps)))):
            if random.random() < chance:
                stack.enter_context(lowered)
        return _check(recipe, device)


def _check(recipe, device):
    """Compare the fused and the unfused graph with the reference, and return the reference."""
    random = Random(f"{recipe.seed} target")
    hardware, precision = imagined(device, random), random.choice([None] * 3 + [F16, F16, BF16])
    with guards.recording() as assumed:
        graph = Graph(recipe)
    graphs = [graph, *(Graph(recipe, attempt) for attempt in (1, 2) if graph.symbolic)]
    expected = cache(lambda g: reference(list(g.outputs.values()), g.inputs, precision))

    def check_for(target):
        if not graph.symbolic and random.random() < 0.12:
            compare(graph.outputs, run_scattered(graph, device, target, random), expected(graph), f"strided, {target}")
            return
        loaded = build(graph.inputs, graph.outputs, device, target, random)
        plan = replace(loaded.plan, guards=(*loaded.plan.guards, *assumed))
        assert plan.serves(graph.sizes)
        for sized in (g for g in graphs if plan.serves(g.sizes)):
            found = run(loaded.job(sized.sizes), device, sized.inputs.values(), random)
            context = f"{target.fuse=}, {precision=}, {sized.sizes}, {[step.kernel for step in plan.steps]}"
            compare(sized.outputs, found, expected(sized), context)

    for fuse in True, False:
        try:
            check_for(Target(hardware, precision, fuse))
        except Error as error:
            refused = precision == F16 and "where float16 ends" in str(error)
            if not (refused and any(may_overflow_float16(list(g.outputs.values()), g.inputs) for g in graphs)):
                raise
    return expected(graph)


def agrees(function, device, *arrays, **target):
    """Check one hand-written graph: `function` takes a value for each array and gives one result or several."""
    inputs = {placeholder(f"x{i}", array.shape, array.dtype): array for i, array in enumerate(arrays)}
    results = function(*inputs)
    outputs = {f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])}
    aim = Target(**{"hardware": device.hardware} | target)
    loaded = build(inputs, outputs, device, aim)
    found = run(loaded.job({}), device, arrays, Random(1))
    compare(outputs, found, reference(list(outputs.values()), inputs, aim.precision), aim)
    return loaded.plan
