"""A sample of the campaign, and proof that it sees faults."""

import pytest
from core.campaign import Worker
from core.differential import check
from core.graphs import STEPS, Graph, Recipe
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fusewright.devices import open_device
from fusewright.fusion import partition
from fusewright.index import guards
from fusewright.kernel import approximations, memory
from fusewright.runtime import jobs
from fusewright.schedules.common import access

SAMPLE = {"cpu": 60, "opencl": 6, "cuda": 90}


@pytest.mark.parametrize("part", range(3))
def test_random_graphs_agree_with_the_reference(device, part):
    for number in range(part, SAMPLE[device], 3):
        check(Recipe.numbered(number), open_device(device))


seeds = st.integers(0, 10**6)
steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), seeds), min_size=1, max_size=4).map(tuple)


@settings(derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.builds(Recipe, seeds, steps))
@example(Recipe(510445, (("reduce", 934987),)))  # a split row of float16 must not pass through bfloat16
def test_any_steps_in_any_order_agree_with_the_reference(recipe):
    """Every step is as likely as another here, unlike in the campaign."""
    check(recipe, open_device("cpu"))


# A step that can show the fault, to shorten the search; what is replaced; and by what, given the original.
FAULTS = {
    "padding is always zero": ("pad", access, "filled", lambda real: lambda *a: real(*a[:-1], 0)),
    "a load ignores its mask": ("pad", memory, "load", lambda real: lambda *a: real(*a[:3])),
    "fusion ignores which elements are read": ("rejoin", partition, "operand_points", lambda _: lambda *_: ()),
    "live tensors share memory": ("matmul", jobs, "pack", lambda real: lambda s, n: ([0] * len(n), real(s, n)[1])),
    "guards are forgotten": ("crop", guards, "_assume", lambda _: lambda *_: None),
    "exp is off by 1e-4": ("softmax", approximations, "_LN2", lambda real: real + 1e-4),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(monkeypatch, fault):
    step, owner, name, spoiled = FAULTS[fault]
    recipes = (r for r in map(Recipe.numbered, range(10_000)) if step in dict(r.steps) and len(r.steps) < 4)
    with monkeypatch.context() as patch, Worker("cpu", 1) as worker:
        patch.setattr(owner, name, spoiled(getattr(owner, name)))
        suitable = (recipe for recipe in recipes if owner is not guards or Graph(recipe).symbolic)
        failing = next(recipe for recipe in suitable if isinstance(worker.outcome(recipe), str))
    check(failing, open_device("cpu", 1))
