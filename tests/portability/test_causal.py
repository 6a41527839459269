"""FlashAttention leaves out the keys that a causal mask hides."""

from dataclasses import replace

import numpy as np
import pytest
import references
from core.differential import gpu_shaped
from onnx_models import FULL
from portability.workloads import normal

from fusewright.compiler.pipeline import Partition, compile_graph
from fusewright.devices import open_device
from fusewright.devices.cache import Cache
from fusewright.dtypes import F16
from fusewright.fusion.target import Target
from fusewright.graph import cast, placeholder
from fusewright.graph.masks import band_in
from fusewright.index import variable
from fusewright.machines.instructions import emulated
from fusewright.operators.attention import attended, causal, scores_of
from fusewright.operators.elementwise import where
from fusewright.operators.indexing import positions
from fusewright.runtime.loader import Loader


def test_masks_are_read_back():
    n = variable("n", 2, 4096)
    x = placeholder("x", (2, 3, n, n + 5), np.dtype("f4"))
    keys, queries, other = positions(x, 3), positions(x, 2), placeholder("m", x.shape, np.dtype(bool))

    def causal_offset(scores):
        return band_in(scores, x).ahead

    assert band_in(where((keys <= queries) & (queries - 7 < keys), x * 0.5, -np.inf), x) == (6, 0, 0.5, None)
    assert causal_offset(causal(x, 5)) == 5 and causal_offset(causal(x, n)) == n
    assert causal_offset(x + where((keys < queries) & other, cast(x * 0, x.dtype), -np.inf)) == -1
    for visible in ((keys <= queries) | other, queries <= keys, keys <= queries + queries, keys <= positions(x, 1)):
        assert causal_offset(where(visible, x, -np.inf)) is None
    assert causal_offset(where(keys <= queries, x, -1e4)) is None


@pytest.mark.parametrize("kind", ["mma_flash_attention_2", "wgmma_flash_attention"])
@pytest.mark.parametrize(("queries", "past"), [(70, 135), (131, 0)])
def test_hidden_keys_are_never_read(device, kind, queries, past):
    if device == "cpu":
        pytest.skip("a CPU has no tensor cores")
    if device == "opencl" and not FULL and (kind.startswith("wgmma") or not past):
        pytest.skip("emulating tensor cores is slow; set FUSEWRIGHT_FULL_TESTS=1")
    gpu = open_device(device)
    hardware = gpu.hardware if device == "cuda" else gpu_shaped(gpu, has_shared_memory=True, instructions=emulated(F16))
    if kind.startswith("wgmma") and not hardware.wgmma(F16):
        pytest.skip("this card has no wgmma")
    seen = queries + past
    q, k, v = normal(1, 1, queries, 16), normal(1, 1, seen + 250, 16), normal(1, 1, seen + 250, 24)
    hidden = np.arange(seen + 250) > np.arange(queries)[:, None] + past
    expected = references.softmax(np.where(hidden, -np.inf, q @ k.mT / 4)) @ v
    v[..., seen + 190 :, :] = np.nan  # Multiplying these by a weight of 0 would show.
    inputs = [placeholder(f"x{n}", x.shape, x.dtype) for n, x in enumerate((q, k, v))]
    result = attended(causal(scores_of(*inputs[:2]), past), inputs[2])

    def choose(tasks):
        own = [[s for s in task.schedules if s.name.startswith(kind) and s.steps <= 2] for task in tasks]
        assert any(own)
        return [min(x, key=lambda s: s.threads) if x else task.schedules[0] for x, task in zip(own, tasks)]

    plan, recipes = compile_graph(
        inputs, Partition({"y": result}, Target(replace(hardware, cores=2), F16)), gpu, choose
    )
    (found,) = gpu.executor().prepare(Loader(gpu, Cache(off=True)).load(plan, recipes).job({}))(
        [q, k, v], None, None, None
    )
    np.testing.assert_allclose(found, expected, atol=4e-3)
