"""Compiling a graph for made-up hardware, under random legal schedules, and comparing it with the reference."""

from dataclasses import replace
from functools import cache
from random import Random

import numpy as np
from core.error_bounds import reference
from core.fences import run_fenced
from core.graphs import Graph

from fusewright.dtypes import BF16, F16
from fusewright.fusion.goal import Goal
from fusewright.graph import placeholder
from fusewright.index import example, guards
from fusewright.runtime.cache import Cache
from fusewright.runtime.compiler import compile_graph
from fusewright.runtime.loader import Loader
from fusewright.runtime.plan import Plan


class NoCache(Cache):
    def get(self, kind, key):
        return None

    def put(self, kind, key, data):
        pass


def gpu_shaped(device, **features):
    """An OpenCL device as a GPU, even if it is a CPU. It spells out the instructions that it lacks."""
    return replace(replace(device.traits, core_vector_bytes=0).hardware, **features)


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
            fast_bytes=random.choice([32, 512, 2048]) * 1024,
            converts_half=hardware.converts_half and random.random() < 0.5,
            dots=hardware.dots if vector_bytes == hardware.vector_bytes else (),
        )
    elif device.name.startswith("opencl"):
        shares_memory = random.random() < 0.8
        matrix_types = (F16, BF16) if shares_memory and random.random() < 0.7 else ()
        hardware = gpu_shaped(
            device,
            shares_memory=shares_memory,
            registers=random.choice([16, 32, 48]),
            matrix_types=matrix_types,
            block_matrices=bool(matrix_types),
            math_library=random.random() < 0.5,
        )
    rates = {name: getattr(hardware, name) * 10 ** random.uniform(-3, 1) for name in ("flops", "bandwidth")}
    return replace(hardware, units=random.choice([1, 2, 5, 16, 132]), **rates)


def build(inputs, outputs, device, goal, random=None):
    """The plan, having been through its encoding, on the device. Without `random`, each schedule is the likeliest."""

    def choose(problems):
        few = [problem.schedules[: random.choice([1, 8, 10**6]) if random else 1] for problem in problems]
        return [random.choice(schedules) if random else schedules[0] for schedules in few]

    with guards.recording() as assumed:
        plan, recipes = compile_graph(list(inputs), outputs, device, goal, choose)
        loaded = Loader(device, NoCache()).load(plan, recipes)
    return replace(loaded, plan=Plan.decode(replace(plan, guards=tuple(assumed)).encode()))


def run(loaded, device, arrays, sizes, random):
    job = loaded.job(sizes)
    if device.name != "cpu":
        return device.executor().prepare(job)(list(arrays), None, None, None)
    return run_fenced(job, arrays, device.threads, at_end=random.random() < 0.7, apart=random.random() < 0.5)


def compare(outputs, found, balls, context):
    for (name, value), array, ball in zip(outputs.items(), found, balls, strict=True):
        assert (array.shape, array.dtype) == (tuple(map(example, value.shape)), value.dtype), f"{name} of {context}"
        if len(wrong := np.argwhere(ball.excludes(array))):
            at = tuple(map(int, wrong[0]))
            raise AssertionError(
                f"{len(wrong)} of {array.size} elements of {name} are wrong; at {at}, {array[at]} "
                f"is not within {ball.radius[at]:.2g} of {ball.centre[at]}; {context}"
            )


def check(recipe, device):
    """Compare the fused and the unfused graph with the reference, and return the reference."""
    random = Random(f"{recipe.seed} target")
    hardware, precision = imagined(device, random), random.choice([None] * 4 + [F16, F16, BF16])
    with guards.recording() as assumed:
        graph = Graph(recipe)
    graphs = [graph, *(Graph(recipe, attempt) for attempt in (1, 2) if graph.symbolic)]
    expected = cache(lambda g: reference(list(g.outputs.values()), g.inputs, precision))
    for fuse in (True, False):
        loaded = build(graph.inputs, graph.outputs, device, Goal(hardware, precision, fuse), random)
        plan = replace(loaded.plan, guards=(*loaded.plan.guards, *assumed))
        assert plan.serves(graph.sizes)
        for sized in (g for g in graphs if plan.serves(g.sizes)):
            found = run(loaded, device, sized.inputs.values(), sized.sizes, random)
            context = f"{fuse=}, {precision=}, {sized.sizes}, {[step.kernel for step in plan.steps]}"
            compare(sized.outputs, found, expected(sized), context)
    return expected(graph)


def agrees(function, device, *arrays, **goal):
    """Check one hand-written graph: `function` takes a value for each array and gives one result or several."""
    inputs = {placeholder(f"x{i}", array.shape, array.dtype): array for i, array in enumerate(arrays)}
    results = function(*inputs)
    outputs = {f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])}
    aim = Goal(**{"hardware": device.hardware} | goal)
    loaded = build(inputs, outputs, device, aim)
    found = run(loaded, device, arrays, {}, Random(1))
    compare(outputs, found, reference(list(outputs.values()), inputs, aim.precision), aim)
    return loaded.plan
