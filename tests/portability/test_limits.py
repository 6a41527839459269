"""Limits and failures of drivers that PoCL does not have by itself."""

import re
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from core.differential import check
from core.graphs import Recipe
from numpy.testing import assert_allclose, assert_array_equal
from portability.workloads import normal
from references import softmax

import fusewright as fw
from fusewright.devices import open_device
from fusewright.devices.base import Role
from fusewright.devices.opencl.profiles import PROFILES


@pytest.fixture
def limited(opencl, monkeypatch, tmp_path):
    """A fresh device with the limits of a profile, some of them changed."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))

    def make(profile, **changes):
        monkeypatch.setitem(PROFILES, tmp_path.name, replace(PROFILES[profile], **changes))
        return f"opencl@{tmp_path.name}"

    return make


def compiled(function, *arrays, **options):
    sketch = fw.Sketch()
    sketch.output("y", function(*(sketch.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))))
    return sketch.compile(**options)


def run(model, *arrays, **options):
    return model.run({f"x{n}": x for n, x in enumerate(arrays)}, **options)["y"]


def test_weights_and_workspace_split_around_the_largest_allocation(limited, monkeypatch):
    x, weights, cap = normal(48, 64), [normal(64, 64 + n)[:, :64] / 8 for n in range(3)], 20_000

    def branches(x):
        first, second, third = (x @ w for w in weights)
        return first.T @ second + third.T @ third

    name = limited("rusticl-adreno", max_allocation=cap)
    model = compiled(branches, x, device=name, fuse=False)
    assert model.plan().workspace_bytes > 2 * cap < sum(w.nbytes for w in weights)
    assert all(tensor.offset % 512 == 0 and tensor.alignment == 512 for tensor in model.plan().auxiliary)
    expected = branches(x.astype(np.float64))
    assert_allclose(run(model, x), expected, rtol=1e-4, atol=1e-4)
    array = pytest.importorskip("pyopencl.array")
    workspace = array.empty(open_device(name).queue, model.plan().workspace_bytes + 512, np.uint8)
    assert_allclose(run(model, x, workspace=workspace[512:]), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(fw.InputError, match="multiple of 512"):
        run(model, x, workspace=workspace[128:])


@pytest.mark.parametrize("profile", ["adreno-650", "mali-g610"])
def test_weights_above_the_largest_allocation_are_cut(limited, profile):
    table, w, ids = normal(700, 50), normal(50, 901), np.array([[3, -1, 699], [0, 350, 7]])
    model = compiled(lambda i: fw.take(table, i, axis=0) @ w, ids, device=limited(profile, max_allocation=60_000))
    assert_allclose(run(model, ids), table[ids].astype(np.float64) @ w, rtol=1e-4, atol=1e-4)


def test_an_input_above_the_largest_allocation_is_refused(limited):
    x = normal(64, 64)
    with pytest.raises(fw.DeviceError, match=r"needs \d+ bytes.*at most 4096"):
        run(compiled(fw.sum, x, device=limited("adreno-650", max_allocation=4096)), x)


def test_other_processes_build_while_this_one_is_busy(limited, monkeypatch):
    device, x = open_device(name := limited("radeon-7900")), normal(5)
    builders = device.new_builders()
    monkeypatch.setattr(device, "builders", builders)
    monkeypatch.setattr(device, "loads_source", False)
    with builders._busy_here:
        assert_array_equal(run(compiled(lambda x: x + 1, x, device=name), x), x + 1)
    with pytest.raises(fw.DeviceError, match="failed to build"):  # The other process's failure must be explained.
        device.compile(["not OpenCL C"])


def test_more_inputs_than_one_kernel_can_take(limited):
    arrays = [np.full((2, 1), n, np.float32) for n in range(150)]
    model = compiled(lambda *xs: fw.concat(xs, axis=1), *arrays, device=limited("mali-t860"))
    assert max(len(set(re.findall(r"\b[pn]\d+\b", kernel.source))) for kernel in model.plan().kernels) <= 128
    assert_array_equal(run(model, *arrays), np.concatenate(arrays, axis=1))


@pytest.mark.parametrize(("most", "tune"), [(24, False), (1, False), (16, True)])
def test_a_work_group_that_the_driver_refuses_is_scheduled_smaller(limited, monkeypatch, most, tune):
    x, w, name = normal(70, 40), normal(40, 24), limited("radeon-7900")
    monkeypatch.setattr(type(open_device(name)), "most_threads", lambda device, function: most)
    monkeypatch.setattr("fusewright.compiler.tuner.CANDIDATES", 2)
    model = compiled(lambda x: fw.cumulative_sum(fw.softmax(x @ w), axis=0), x, device=name, tune=tune)
    assert all(kernel.launch.group[0] <= most for kernel in model.plan().kernels)
    assert_allclose(run(model, x), softmax(x.astype(np.float64) @ w).cumsum(axis=0), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("loads_source", [False, True])
def test_a_binary_that_the_driver_disowns_is_built_again(limited, monkeypatch, loads_source):
    x, name = normal(5), limited("adreno-650")
    monkeypatch.setattr(open_device(name), "loads_source", loads_source)
    first = compiled(lambda x: x + 1, x, device=name)
    cache, (key,) = first._dispatcher.session.cache, next(iter(first._dispatcher.variants)).plan.modules
    cache.put("kernels", key, b"from an older driver")
    assert_array_equal(run(compiled(lambda x: x + 1, x, device=name), x), x + 1)
    assert cache.get("kernels", key).tobytes() != b"from an older driver"


def test_a_failed_build_leaves_its_source_and_log(limited, monkeypatch, tmp_path):
    name = limited("mali-g52")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(open_device(name), "prelude", "#error this driver is having a bad day\n")
    with pytest.raises(fw.DeviceError, match="failed to build") as caught:
        compiled(fw.relu, normal(5), device=name)
    source, log = (Path(path).read_text() for path in re.findall(r"\S+\.(?:cl|log)\b", str(caught.value)))
    assert "void pointwise_" in source and "bad day" in log


def test_fast_memory_that_does_not_fit_goes_to_a_buffer(limited):
    x, name = normal(3, 700), limited("radeon-7900", local_bytes=300)
    model = compiled(fw.softmax, x, device=name)
    assert "spilled" in model.plan().kernels[0].source
    assert_allclose(run(model, x), softmax(x), rtol=1e-5)


def test_float64_is_refused_where_the_device_lacks_it():
    with pytest.raises(fw.UnsupportedError, match="pass float32"):
        compiled(fw.exp, np.zeros(3), device="mali-g610")


@pytest.mark.parametrize(("suffix", "way"), [("@radeon-7900", "Staging"), ("@mali-g610", "Mapping"), ("", None)])
def test_large_host_arrays_by_each_way_there(opencl, suffix, way):
    x = normal(40_001)
    model = compiled(lambda x: 2 * x, x[1:], device=opencl + suffix)
    assert way in (None, type(model._dispatcher.session.executor.sharing).__name__)
    frozen, out = x[:-1].copy(), np.empty(40_001, np.float32)[1:]
    frozen.flags.writeable = False
    first, second = run(model, frozen), run(model, x[1:], out={"y": out})  # the second pair is misaligned
    assert_array_equal(first, 2 * frozen)
    assert_array_equal(second, 2 * x[1:])
    result = weakref.ref(run(model, frozen))
    assert result() is None


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("suffix", "adj_rhs", "dtype"), [("", False, "float32"), ("@mali-g610", True, "float16")])
def test_a_right_hand_side_through_an_image(opencl, suffix, adj_rhs, dtype, constant):
    a, b = (np.rint(3 * normal(*shape)).astype(dtype) for shape in ((2, 7, 12), (20, 12) if adj_rhs else (12, 20)))

    def product(a, b=b):
        return fw.matmul(a, b, adj_rhs=adj_rhs, settings=fw.TileSettings(2, 4, 4, rhs_image=True))

    arrays = (a,) if constant else (a, b)
    model = compiled(product, *arrays, device=opencl + suffix)
    assert "read_imagef" in model.plan().kernels[0].source
    assert_array_equal(run(model, *arrays), a @ (b.T if adj_rhs else b))


def test_an_intermediate_tensor_through_an_image(opencl):
    a, b, tile = np.rint(3 * normal(8, 8)), np.rint(3 * normal(8, 12)), fw.TileSettings(2, 4, 4, rhs_image=True)
    model = compiled(lambda a, b: fw.matmul(a, a @ (a @ b), settings=tile), a, b, device=opencl)
    assert any(role is Role.WORKSPACE for role, _ in next(iter(model._dispatcher.variants)).plan.steps[-1].buffers)
    for other in (b, b + 1):
        assert_array_equal(run(model, a, other), a @ a @ a @ other)


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "why"),
    [
        ("cpu", (8, 8), "float32", "image"),
        ("mali-g52", (8, 8), "float32", "no OpenCL images"),
        ("mali-g610", (8, 7), "float32", "multiple of 4"),
        ("mali-g610", (8, 8), "int32", "float32 or float16"),
        ("mali-g610", (8, 40_000), "float32", "65536"),
    ],
)
def test_an_image_that_cannot_be_is_refused(device, shape, dtype, why):
    tile = fw.TileSettings(1, 4, 4, rhs_image=True)
    arrays = np.zeros((3, 8), dtype), np.zeros(shape, dtype)
    with pytest.raises(fw.UnsupportedError, match=why):
        compiled(lambda a, b: fw.matmul(a, b, settings=tile), *arrays, device=device)


def test_a_pool_along_a_symbolic_axis_that_may_be_empty(opencl):
    check(Recipe(seed=519, steps=(("pool", 223229),)), open_device(f"{opencl}@radeon-7900"))
