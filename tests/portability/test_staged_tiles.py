"""Staged tiles in shapes that no estimate would choose, on sizes that end inside a tile, a slab and a band."""

import random

import pytest
from core.differential import NoCache, compare
from core.error_bounds import reference
from portability.workloads import normal, sketched

import fusewright as fw
from fusewright.devices import open_device
from fusewright.fusion.goal import Goal
from fusewright.runtime.compiler import Outline, compile_graph
from fusewright.runtime.loader import Loader
from fusewright.schedules.products.staged_tiles import StagedTiles

GRAPHS = {
    "plain": lambda: sketched(lambda a, b, c: a @ b + c, normal(53, 150), normal(150, 41), normal(41)),
    "transposed": lambda: sketched(lambda a, b: a @ b.mT, normal(2, 45, 139), normal(2, 37, 139)),
    "windows": lambda: sketched(lambda x: fw.conv2d(x, normal(19, 3, 3, 20), padding=1), normal(1, 7, 6, 20)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_shape_of_tile(opencl, name):
    draw, device, (inputs, outputs) = random.Random(name).choice, open_device(f"{opencl}@radeon-7900"), GRAPHS[name]()

    def choose(problems):
        like = problems[0].schedules[0]
        shape = draw([8, 16]), draw([3, 5, 7]), draw([4, 12]), draw([4, 8]), 4, draw([2, 4])
        schedule = StagedTiles(like.context, like.group, like.product, *shape)
        assert schedule.band_rows < schedule.block_rows
        return [schedule]

    plan, recipes = compile_graph(list(inputs), Outline(outputs, Goal(device.hardware)), device, choose)
    program = device.executor().prepare(Loader(device, NoCache()).load(plan, recipes).job({}))
    found = program(list(inputs.values()), None, None, None)
    compare(outputs, found, reference(list(outputs.values()), inputs, None), str(list(plan.sources)))
