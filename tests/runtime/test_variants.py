"""Changing sizes, and the workspace."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import parsed
from runtime.samples import assert_answer, assert_works, feed, layers

import fusewright as fw
from fusewright.devices.base import Role
from fusewright.devices.memory import aligned_bytes
from fusewright.runtime import dispatcher, jobs, variants
from fusewright.runtime.workspace import ALIGNMENT, lives_in, pack


def test_a_hundred_sizes_cost_two_compilations(folder, device):
    model = layers(device=device)
    for rows in (37, *range(101)):
        assert_works(model, rows, rows)
    assert model.compilations == 2  # for the first size, and for all
    assert model._device.is_gpu or len(model._dispatcher.session.loader.weights) == 1


def test_guards_come_back_from_the_cache(folder):
    sketch = fw.Sketch()
    a, b = sketch.input("a", ("n",)), sketch.input("b", ("m",))
    sketch.output(
        "y", fw.pool2d(fw.reshape(fw.concat([a[:5], b[2::3]]), (1, -1, 1, 1)), "max", (2, 1), rounding="ceil")
    )
    for warm in (False, True):
        model = sketch.compile(device="cpu")
        for n, m in [(9, 9), (8, 8), (3, 7), (7, 3), (4, 4), (16, 2), (2, 16), (5, 6), (6, 5), (12, 11)]:
            a, b = np.arange(n, dtype=np.float32), np.arange(m, dtype=np.float32)[::-1]
            joined = np.concatenate([a[:5], b[2::3]])
            expected = [joined[i : i + 2].max() for i in range(0, len(joined), 2)]
            assert model.run({"a": a, "b": b})["y"].ravel().tolist() == expected
        assert (model.compilations == 0) == warm


def test_a_size_that_may_become_zero_is_refused_only_when_it_does():
    sketch = fw.Sketch()
    rest = sketch.input("x", ("n",))[2:]
    sketch.output("y", fw.max(rest) + fw.argmax(rest))
    model = sketch.compile(device="cpu")
    for n in (5, 4, 3):
        assert model.run({"x": np.arange(n, dtype=np.float32)})["y"] == n - 1 + n - 3
    with pytest.raises(fw.InputError, match="empty axis"):
        model.run({"x": [1, 2]})


@pytest.mark.parametrize("sizes", [(9, 2, 5), (9, 5, 2)])
def test_a_product_may_be_empty_at_some_sizes(sizes):
    sketch = fw.Sketch()
    x = sketch.input("x", ("n", 7))
    sketch.output("y", fw.softmax(x @ x[2:].T) @ x[2:])
    model = sketch.compile(device="cpu")
    for n in sizes:
        np.testing.assert_allclose(model.run({"x": np.ones((n, 7))})["y"], np.full((n, 7), float(n > 2)), rtol=1e-6)


def test_forgotten_variants_come_back(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_PROGRAMS", 2)
    monkeypatch.setattr(variants, "MAX_SINGLE_PLANS", 2)
    model = fw.load(parsed("(float[4] x, float[1] scale) => (float[n] y) { y = Resize(x, , scale) }"), device="cpu")
    for scale in (1, 2, 3, 4) * 2:
        y = model.run({"x": np.arange(4.0), "scale": [scale]})["y"]
        assert y.tolist() == np.arange(4).repeat(scale).tolist()
    assert len(list(model._dispatcher.variants)) == len(model._dispatcher.bindings) == 2


def lives_of_tensors_in(uses):
    return lives_in([SimpleNamespace(loops=(), buffers=[(Role.WORKSPACE, n) for n in numbers]) for numbers in uses])


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sets(st.integers(0, 7), max_size=4), max_size=12),
    st.lists(st.integers(0, 3000), min_size=8, max_size=8),
)
def test_tensors_that_are_alive_together_never_overlap(uses, sizes):
    offsets, total = pack(lives_of_tensors_in(uses), sizes)
    lives = {n: times for n in range(8) if (times := [time for time, numbers in enumerate(uses) if n in numbers])}
    assert all(offsets[n] % ALIGNMENT == 0 and offsets[n] + sizes[n] <= total for n in lives)
    for a, b in combinations(lives, 2):
        if max(lives[a][0], lives[b][0]) <= min(lives[a][-1], lives[b][-1]):
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + sizes[a], offsets[b] + sizes[b])


def test_a_chain_of_layers_needs_room_for_two_tensors():
    assert pack(lives_of_tensors_in([{n, n + 1} for n in range(49)]), [4096] * 50)[1] == 2 * 4096


def test_close_sizes_share_a_layout_and_keep_their_own_programs(folder, device, monkeypatch):
    packed = []
    monkeypatch.setattr(jobs, "pack", lambda *given: packed.append(given) or pack(*given))
    model = layers(device=device)
    for rows in (3, *range(65, 129)):
        assert_works(model, rows, rows)
    switches = len({id(lives) for lives, _ in packed[1:]}) - 1  # Other kernels taking over may bring one more each.
    assert 1 + 4 <= len(packed) <= 1 + 4 + switches
    for rows in (128, 66, 127, 67) * 12:
        assert_works(model, rows, rows)


def test_the_planned_workspace_is_enough_whichever_sizes_came_before(folder):
    model = layers(fuse=False)
    for rows in (3, 70, 128, 65, 80, 81):
        plan, inputs = model.plan({"x": (rows, 24)}), feed(rows)
        assert max(tensor.offset + tensor.size for tensor in plan.auxiliary) <= plan.workspace_bytes
        assert_answer(model.run(inputs, workspace=aligned_bytes(plan.workspace_bytes))["y"], inputs)


def test_a_growing_cache_and_its_mask_compile_once_more(folder):
    sketch = fw.Sketch()
    grown = fw.concat([sketch.input("past", ("n",)), sketch.input("new", (1,))])
    sketch.output("y", grown * sketch.input("mask", ("m",)))
    model, past = sketch.compile(device="cpu"), np.float32([0, 1, 2])
    for total in range(4, 204):
        past = model.run({"past": past, "new": [total - 1], "mask": np.ones(total)})["y"]
        assert past.tolist() == list(range(total))
    assert model.compilations == 2
