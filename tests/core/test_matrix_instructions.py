"""GEMMs with each kind of dot-product and matrix instruction. AMX's are emulated where the processor lacks them."""

import re
from functools import partial
from random import Random

import numpy as np
import pytest
from core.differential import build, compare, run, with_emulated_amx
from core.error_bounds import reference
from portability.test_processors import ARM, AVX512, NEON, Emulated, needs_qemu
from portability.workloads import sketched
from references import BF16

import fusewright as fw
from fusewright.codegen.native import Processor
from fusewright.compiler.pipeline import Partition, compile_graph
from fusewright.devices import open_device
from fusewright.devices.cache import Cache
from fusewright.devices.cpu.device import CpuDevice
from fusewright.dtypes import I32
from fusewright.fusion.target import Target
from fusewright.graph import cast, constant, placeholder
from fusewright.graph.views import move_axis
from fusewright.index import variable
from fusewright.operators.activations import relu
from fusewright.operators.linear import channels_last, convolve, matmul
from fusewright.operators.reductions import softmax
from fusewright.runtime.loader import Loader

WITHOUT_AMX = AVX512 | {"avx512vnni", "avx512bf16"}
AMX = WITHOUT_AMX | {"amx-tile", "amx-bf16", "amx-int8"}
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def whole(*shape, dtype=np.int8):
    return RNG.integers(0, 256, shape).astype(dtype)


def product(x, w):
    return matmul(cast(x, I32), cast(w, I32))


def convolution(x, w, stride=1):
    return relu(convolve(x, w, stride=(stride, stride), padding=[(1, 1), (2, 1)], dilation=(1, 1)))


def with_infinite_row(x):
    x[1] = np.inf  # The padding of its neighbours must not see it.
    return x


CASES = {  # Each has a function, its inputs, and its constants.
    "weights": (
        lambda x, y, w: relu(matmul(x, w) + y),
        [with_infinite_row(normal(77, 67)), normal(77, 53)],
        [normal(67, 53)],
    ),
    "many weights": (matmul, [normal(41, 300)], [normal(300, 130)]),
    "few rows": (matmul, [with_infinite_row(normal(3, 37))], [normal(37, 70)]),
    "first layer": (lambda x, w: convolution(channels_last(x), w, 2), [normal(1, 3, 45, 39)], [normal(24, 5, 5, 3)]),
    "changing filters": (lambda x, w: convolution(x, channels_last(w)), [normal(2, 5, 6, 34), normal(9, 34, 3, 3)], []),
    "attention": (
        lambda q, k, v: matmul(softmax(matmul(q, move_axis(k, 1, 2)), 2), v),
        [normal(2, 50, 21), normal(2, 45, 21), normal(2, 45, 19)],
        [],
    ),
    "bytes": (product, [whole(49, 131, dtype=np.uint8)], [whole(131, 45)]),
    "signed bytes": (product, [whole(31, 133)], [whole(133, 29)]),
    "few signed bytes": (product, [whole(1, 35)], [whole(35, 45)]),
    "few rows of bytes": (product, [whole(2, 35, dtype=np.uint8)], [whole(35, 45)]),
}  # fmt: skip


def graph_of(name, rows=None):
    function, arrays, constants = CASES[name]
    shapes = [(rows or len(x), *x.shape[1:]) for x in arrays]
    inputs = {placeholder(f"x{i}", shape, x.dtype): x for i, (shape, x) in enumerate(zip(shapes, arrays))}
    return inputs, {"y": function(*inputs, *map(constant, constants))}


@pytest.fixture(params=["own", "emulated AMX"])
def target(request):
    hardware = open_device("cpu").hardware
    if request.param != "own":
        hardware = with_emulated_amx(hardware)
    return Target(hardware, BF16)


@pytest.mark.parametrize("name", [name for name in CASES if "signed" not in name])
def test_products(target, name):
    (inputs, outputs), device = graph_of(name), open_device("cpu")
    expected = reference(list(outputs.values()), inputs, BF16)
    for random in (None, Random(0)):
        loaded = build(inputs, outputs, device, target, random)
        compare(outputs, run(loaded.job({}), device, inputs.values(), Random(1)), expected, loaded.plan.steps)


@needs_qemu
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("weights", "bfmmla"),
        ("first layer", "bfmmla"),
        ("few rows", "bf(mmla|dot)"),
        ("attention", "bfdot"),
        ("signed bytes", "smmla"),
        ("few signed bytes", "sdot"),
    ],
)
def test_arms_instructions(tmp_path, name, wanted):
    device = Emulated(Processor(ARM, "neoverse-v1", NEON | {"dotprod", "i8mm", "bf16"}), tmp_path)
    inputs, outputs = graph_of(name)
    plan, recipes = compile_graph(list(inputs), Partition(outputs, Target(device.hardware, BF16)), device)
    assert re.search(wanted, "".join(map(device.processor.assembly, plan.sources.values())))
    found = device.run(Loader(device, Cache(off=True)).load(plan, recipes).job({}), list(inputs.values()))
    compare(outputs, found, reference(list(outputs.values()), inputs, BF16), plan.steps)


@needs_qemu
def test_depthwise_bytes_on_arm(tmp_path):
    device, x, w = Emulated(Processor(ARM, "cortex-a53", NEON), tmp_path), whole(1, 5, 17, 20), whole(3, 3, 20)
    inputs, outputs = sketched(
        lambda x: fw.depthwise_conv2d(fw.dequantize(x, 0.5, 3), fw.dequantize(w, 0.25, -9), padding=1), x
    )
    loaded = build(inputs, outputs, device, Target(device.hardware))
    padded = np.pad(x - 3.0, [(0, 0), (1, 1), (1, 1), (0, 0)])
    expected = sum(padded[:, i : i + 5, j : j + 17] * (w[i, j] + 9.0) for i, j in np.ndindex(3, 3)) / 8
    np.testing.assert_array_equal(device.run(loaded.job({}), [x])[0], expected)


def test_without_an_instruction_only_large_matrices_are_narrowed():
    x, image, filters = normal(3, 256) * 1e6, normal(1, 9, 9, 96), normal(96, 3, 3, 96)
    large, small, faint = normal(256, 256), normal(256, 8), normal(256, 256) * 1e-9

    def layers(x, image):
        return x @ large, x @ small, (x + 1) @ faint, fw.conv2d(image, filters)

    narrowed, *others = fw.jit(layers, device="cpu", precision="float16", fuse=False)(x, image)
    np.testing.assert_allclose(narrowed, x.astype(float) @ large.astype(np.float16), atol=100)
    np.testing.assert_equal(others, list(fw.jit(layers, device="cpu", fuse=False)(x, image)[1:]))


@pytest.mark.parametrize(("size", "filters"), [(7, 70), (1, 40)])
@pytest.mark.parametrize("name", ["OHWIo16", "OHWIo64", "OHWIo32i2_bf16"])
def test_fixed_formats_are_read_in_place(target, name, size, filters):
    device, x, w = open_device("cpu"), normal(1, size, size, 32), normal(filters, 3, 3, 32)
    layer = partial(fw.conv2d, padding=1, weight_format=name, out_channels=filters)
    inputs, outputs = sketched(layer, x, fw.pack_weights(w, name))
    in_place = []

    def choose(problems):
        in_place.extend(s.gemm.packed for problem in problems for s in problem.schedules[:1] if hasattr(s, "gemm"))
        return [problem.schedules[0] for problem in problems]

    plan, recipes = compile_graph(list(inputs), Partition(outputs, Target(target.hardware)), device, choose)
    found = run(Loader(device, Cache(off=True)).load(plan, recipes).job({}), device, inputs.values(), Random(1))
    compare(outputs, found, reference(list(outputs.values()), inputs), plan.steps)
    assert in_place == ["bf16" not in name or bool(target.hardware.instruction(BF16, BF16))]


def test_an_open_number_of_rows(target):
    device, (function, arrays, constants) = open_device("cpu"), CASES["weights"]
    loaded = build(*graph_of("weights", variable("rows", 1, 1 << 20, example=77)), device, target)
    for rows in (2, 16, 17, 33, 77):
        inputs = {placeholder(f"x{i}", x[:rows].shape, x.dtype): x[:rows] for i, x in enumerate(arrays)}
        outputs = {"y": function(*inputs, *map(constant, constants))}
        found = run(loaded.job({"rows": rows}), device, inputs.values(), Random(rows))
        compare(outputs, found, reference(list(outputs.values()), inputs, BF16), rows)


@pytest.mark.parametrize(
    ("name", "features", "for_floats", "for_bytes"),
    [
        ("sapphirerapids", AMX, "tdpbf16ps", "tdpbusd"),
        ("sapphirerapids", WITHOUT_AMX, None, "vpdpbusd"),
        ("znver4", WITHOUT_AMX, "vdpbf16ps", "vpdpbusd"),
    ],
)
def test_each_processor_gets_its_fastest_instructions(name, features, for_floats, for_bytes):
    device = CpuDevice(Processor("x86_64-unknown-linux-gnu", name, features), 2)
    for case, wanted in ("many weights", for_floats), ("bytes", for_bytes):
        inputs, outputs = graph_of(case)
        plan, _ = compile_graph(list(inputs), Partition(outputs, Target(device.hardware, BF16)), device)
        text = "".join(map(device.processor.assembly, plan.sources.values()))
        assert set(re.findall(r"tdp\w+|vdp\w+|vpdp\w+", text)) == {wanted} - {None}
        assert ("ldtilecfg" in text) == ("tilerelease" in text) == (features == AMX)
