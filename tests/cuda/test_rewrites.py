"""What the passes make of large work for an H100. NumPy evaluates their graphs, so this needs no GPU."""

from collections.abc import Sequence

import numpy as np
import pytest
from portability.workloads import sketched

import fusewright as fw
from fusewright.compiler.observers import observing
from fusewright.compiler.pipeline import Partition
from fusewright.dtypes import F16, is_float8
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import topological
from fusewright.graph.evaluate import evaluate
from fusewright.graph.primitives import Contract, Reduce
from fusewright.machines.nvidia import describe_nvidia
from fusewright.passes.simplify import gates
from fusewright.passes.split import moments
from fusewright.schedules.gpu.flash_attention import band_of

torch = pytest.importorskip("torch")
F = torch.nn.functional
H100 = describe_nvidia(90, 132, 232448)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def rewritten(function, *arrays, **settings):
    """Give the chains, the GEMMs and the result."""
    inputs, outputs = sketched(function, *arrays)
    partition = Partition(outputs, Target(H100, **settings))
    roots = list(partition.outputs.values())
    (result,) = evaluate(roots, {value.op.name: array for value, array in inputs.items()})
    return partition.chains, [x for x in topological(roots) if isinstance(x.op, Contract)], result


def distance(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def convolved(x, w):
    x, w = (torch.from_numpy(a).double().permute(0, 3, 1, 2) for a in (x, w))
    return F.conv2d(x, w, padding=1).permute(0, 2, 3, 1).numpy()


def test_the_moments_of_a_norm_survive_a_large_mean(monkeypatch):
    monkeypatch.setattr(moments, "LEAST_ELEMENTS", 0)
    x = normal(2, 7 * 33, 6, 5) + 1000

    def norm(x):
        centred = x - x.mean((1, 3), keepdims=True)
        return centred / fw.sqrt((centred * centred).mean((1, 3), keepdims=True) + 1e-5)

    chains, _, found = rewritten(norm, x)
    expected = F.group_norm(torch.from_numpy(x).double().flatten(2).mT, 6).mT.reshape(x.shape)
    assert distance(found, expected) < 3e-4  # That is how much of the values the mean's rounding takes.
    assert [chain.stages[0].domain for chain in chains][:2] == [(2, 7, 33, 30), (2, 7, 6, 5)]


def test_a_gate_is_the_epilogue_of_two_gemms(monkeypatch):
    monkeypatch.setattr(gates, "LEAST_ELEMENTS", 0)
    x, w, b = normal(3, 50, 40), normal(40, 72), normal(72)
    chains, gemms, found = rewritten(lambda x: (y := x @ w + b)[..., :36] * fw.sigmoid(y[..., 36:]), x)
    assert distance(found, F.glu(torch.from_numpy(x @ w + b))) < 1e-6
    assert len(gemms) == sum(len(chain.stages) for chain in chains) == 2


@pytest.mark.parametrize(("factor", "taps"), [(2, 2), (3, 3)])
def test_doubling_folds_into_the_convolution_after_it(factor, taps):
    x, w = normal(2, 5, 7, 16), normal(24, 3, 3, 16)
    rows, columns = (np.arange(n * factor) // factor for n in x.shape[1:3])
    _, (gemm,), found = rewritten(lambda x: fw.conv2d(fw.take(fw.take(x, rows, 1), columns, 2), w, padding=1), x)
    assert distance(found, convolved(x[:, rows][:, :, columns], w)) < 1e-6
    assert gemm.operands[1].shape[:2] == (taps, taps)


def test_a_deep_convolution_is_split():
    x, w = normal(2, 8, 9, 640), normal(130, 3, 3, 640)
    _, (gemm,), found = rewritten(lambda x: fw.conv2d(x, w, padding=1), x, precision=F16)
    assert distance(found, convolved(x, w)) < 1e-6
    assert gemm.op.batch == 1


QUERIES, KEYS = np.ogrid[:70, :90]


@pytest.mark.parametrize(
    ("visible", "band"),
    [
        (KEYS <= QUERIES + 20, (None, 20, 0.25)),
        (abs(KEYS - QUERIES - 2) <= 9, (7, 11, 0.25)),
        ((abs(KEYS - QUERIES) <= 9) & (KEYS != 30), (None, None, None)),
    ],
)
def test_attention_finds_the_band_in_a_constant_mask(visible, band):
    mask, arrays = np.where(visible, 0, -np.inf).astype(np.float32), [normal(2, n, 16) for n in (70, 90, 90)]
    (chain,), _, _ = rewritten(lambda q, k, v: fw.softmax(q @ k.mT * 0.25 + mask) @ v, *arrays, precision=F16)
    assert band_of(chain)[:3] == band


def test_a_mask_of_padding_becomes_a_bias_of_the_keys():
    (q, k, v), visible = (normal(2, n, 16) for n in (70, 90, 90)), np.array([33, 90])[:, None, None] > KEYS

    def attend(q, k, v, visible):
        return fw.softmax(q @ k.mT * 0.25 + fw.where(visible & (QUERIES >= 0), 0.0, -np.inf)) @ v

    chains, _, found = rewritten(attend, q, k, v, visible, precision=F16)
    assert distance(found, F.scaled_dot_product_attention(*map(torch.from_numpy, (q, k, v, visible)))) < 1e-6
    assert band_of(chains[-1]).bias


@pytest.mark.parametrize("result", [np.float16, np.float32])
def test_widened_attention_rounds_its_weights_only_if_its_result_is_rounded(result):
    def attend(*operands):
        q, k, v = (x.astype(np.float32) for x in operands)
        return (fw.softmax((q * 0.5) @ (k.mT * 0.5)) @ v).astype(result)

    arrays = [normal(2, n, 16, dtype=np.float16) for n in (70, 90, 91)]
    arrays[2] = arrays[2][:, :90].copy()
    _, gemms, found = rewritten(attend, *arrays)
    expected = F.scaled_dot_product_attention(*(torch.from_numpy(x).double() for x in arrays))
    assert distance(found, expected) < (5e-4 if result is np.float16 else 1e-6)
    assert [gemm.operands[0].dtype for gemm in gemms] == [np.float16, result]


def test_float8_scales_every_row_and_spares_the_last_layer():
    x = normal(520, 512) * np.logspace(-6, 6, 520, dtype=np.float32)[:, None]
    x[7], (a, b, c) = 0, (normal(*shape) / 25 for shape in ((512, 1024), (1024, 528), (528, 1024)))
    chains, gemms, found = rewritten(lambda x: fw.relu(x @ a) @ b @ c, x, precision=F16, float8=True)
    expected = np.maximum(x.astype(np.float64) @ a, 0) @ b @ c
    assert (np.linalg.norm(found - expected, axis=1) <= 0.08 * np.linalg.norm(expected, axis=1)).all()
    assert [is_float8(gemm.operands[0].dtype) for gemm in gemms] == [True, True, False]
    assert sum(len(chain.stages) for chain in chains) == 4  # Only the input needs a kernel to round it.


def test_float8_is_refused_where_nothing_multiplies_it():
    with pytest.raises(fw.UnsupportedError, match=r"cannot multiply 8-bit floats.*float16"):
        fw.jit(lambda x: x + 1, device="cpu", precision="float8")(normal(3))


@pytest.mark.parametrize("boolean", [False, True])
def test_pytorchs_expanded_masks_stay_rows(boolean):
    q, k, v = (torch.from_numpy(normal(2, 3, n, 16)) for n in (70, 90, 90))
    visible = torch.arange(90) < torch.tensor([0, 33])[:, None, None, None]  # The first sequence has no key at all.
    mask = visible if boolean else torch.where(visible, 0, -torch.inf)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask.expand(2, 3, 70, 90))

    graphs = []
    with observing(lambda _, ir: graphs.append(ir) if isinstance(ir, Sequence) else None):
        found = torch.compile(attend, backend="fusewright", fullgraph=True)(q, k, v, mask)
    torch.testing.assert_close(found, attend(q, k, v, mask))
    maxima = [x.operands[0].shape[2:] for x in topological(graphs[-1]) if x.op == Reduce(Fn.MAX, (3,))]
    assert sorted(maxima) == [(1, 90), (70, 90)]
