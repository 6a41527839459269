"""Small ragged graphs that between them reach every kind of schedule, and their plans under each."""

import inspect
import re
from dataclasses import fields, replace
from itertools import count

import numpy as np
from core.differential import compare
from core.error_bounds import reference
from onnx_models import FULL
from references import BF16

import fusewright as fw
from fusewright.compiler.pipeline import Partition, compile_graph
from fusewright.devices.cache import Cache
from fusewright.devices.opencl.profiles import PROFILES
from fusewright.dtypes import F16, I8, I32
from fusewright.fusion.target import Target
from fusewright.graph import Value, constant, placeholder, topological
from fusewright.graph.primitives import Contract, Scatter, Suppress
from fusewright.graph.views import section
from fusewright.index import variable, variables
from fusewright.index.guards import hinting
from fusewright.machines.instructions import DP4A, emulated
from fusewright.machines.nvidia import describe_nvidia
from fusewright.operators.indexing import select
from fusewright.operators.linear import convolve
from fusewright.operators.scatter import compact
from fusewright.operators.sorting import ranking
from fusewright.passes.conv import winograd
from fusewright.passes.conv.convolutions import Convolution
from fusewright.runtime.loader import Loader
from fusewright.schedules.common.schedule import Schedule


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def whole(low, high, *shape, dtype):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def sketched(function, *arrays):
    sketch = fw.Sketch()
    results = function(*(sketch.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)))
    for n, result in enumerate(results if isinstance(results, tuple) else [results]):
        sketch.output(f"y{n}", result)
    inputs = {f"x{n}": placeholder(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)}
    return dict(zip(inputs.values(), arrays)), sketch.record().trace(inputs)


def scatter():
    arrays = normal(2, 9, 5), whole(0, 9, 2, 4, 5, dtype=np.int64), normal(2, 4, 5)
    values = tuple(placeholder(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))
    return dict(zip(values, arrays)), {"y": Value(Scatter(None), values, values[0].shape, values[0].dtype)}


def suppression():
    corners = normal(1, 80, 2)
    arrays = np.concatenate([corners, corners + abs(normal(1, 80, 1)) / 3], 2), normal(1, 2, 80)
    boxes, scores = (placeholder(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))
    operands = ranking(scores, scores > -1.7), boxes, constant(0.1, boxes.dtype)
    return dict(zip((boxes, scores), arrays)), {"y": select(Value(Suppress(), operands, (1, 2, 5, 67), I32), 2, 0)}


def compaction():
    arrays = normal(2, 45, 11), np.arange(45) % 3 > 0
    x, mask = (placeholder(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))
    return dict(zip((x, mask), arrays)), {"y": section(compact(x, mask, 1), 1, 0, 30)}


def transform(height):
    """Too small for Winograd's method to be chosen, so it is applied here."""
    x = placeholder("x", (1, height, 10, 10), np.dtype("f4"))
    y = convolve(x, constant(normal(18, 3, 3, 5)), stride=(1, 1), padding=[(1, 0)] * 2, dilation=(1, 1), groups=2)
    (product,) = (value for value in topological([y]) if isinstance(value.op, Contract))
    tiled = winograd._convolve(Convolution.of(product), [winograd.Axis(n, 3, 1, 1, 2, 3) for n in (height - 1, 9)])
    image = normal(*x.shape)
    image[0, :2, :4] = 0  # Its tiles take the direct sum.
    return {x: image}, {"y": tiled}


def mixed_types(x, i, flag):
    narrow = fw.astype(fw.where(flag, x * 40, -x), "int8")
    return fw.where(narrow > 3, i // 3, i << 2), fw.astype(fw.tanh(x), "float16"), fw.logical_xor(flag, i < 0), narrow


def quantized(x):
    weights = fw.dequantize(whole(-127, 128, 21, 13, dtype=np.int8), 0.25, 0)
    return fw.dequantize(x, 0.5, 3) @ weights


def through_image(a, b):
    tile = fw.TileSettings(2, 4, 4, rhs_image=True)
    return fw.matmul(a, b, settings=tile), fw.matmul(a, normal(12, 7), settings=tile)


def attention(q, k, v):
    return fw.softmax(q @ k.mT) @ v


def two_layers(x):
    return fw.relu(x @ normal(12, 21)) @ normal(21, 9)


MANY = {"n": 48}


def few_of_many(function, length=5):
    """On far fewer rows than its kernels are planned for, given `hinting(MANY)`."""
    x = placeholder("x", (2, variable("n", 2, 48, example=length), 16), np.dtype("f4"))
    sketch = fw.Sketch()
    sketch.output("y", function(sketch.input("x", (2, "n", 16))))
    return {x: normal(2, length, 16)}, sketch.record().trace({"x": x})


def rectified_layer(x):
    return fw.relu(x) @ normal(70, 75)


def normed_layer(x):
    return (normed := fw.layer_norm(x)), normed @ normal(24, 70)


WORKLOADS = {
    "elementwise": lambda: sketched(
        mixed_types, normal(3, 20), whole(-99, 99, 3, 20, dtype=np.int64), normal(3, 20) > 0
    ),
    "movement": lambda: sketched(
        lambda x, i: fw.concat([fw.pad(x.T, ((1, 0), (0, 2))), fw.take(x, i, axis=1)[:, :9].T[:4, :1] + x[0, :9]]),
        normal(7, 11),
        whole(-11, 11, 9, dtype=np.int64),
    ),
    "pixels": lambda: sketched(lambda x: fw.stack([x, x * 2, x + 1], axis=-1), normal(4, 37)),
    "depthwise": lambda: sketched(lambda x: fw.depthwise_conv2d(x, normal(3, 3, 12), padding=1), normal(1, 3, 9, 12)),
    "columns": lambda: sketched(lambda x: fw.sum(x, axis=0), normal(37, 6)),
    "rows": lambda: sketched(lambda x: fw.softmax(fw.layer_norm(x)), normal(5, 268)),
    "long columns": lambda: sketched(lambda x: fw.softmax(x, axis=0), normal(131, 12)),
    "convolution": lambda: sketched(
        lambda x: fw.relu(fw.conv2d(x, normal(9, 3, 3, 8), normal(9), stride=2, padding=1)), normal(1, 5, 5, 8)
    ),
    "matmul": lambda: sketched(lambda a, b, c: a @ b + c, normal(35, 70), normal(70, 19), normal(19)),
    "quantized": lambda: sketched(quantized, whole(-128, 128, 7, 21, dtype=np.int8)),
    "attention": lambda: sketched(attention, normal(1, 19, 16), normal(1, 21, 16), normal(1, 21, 16)),
    "open attention": lambda: few_of_many(lambda x: attention(x, x, x)),
    "decoding": lambda: sketched(attention, normal(2, 1, 12), normal(2, 21, 12), normal(2, 21, 12)),
    "grouped": lambda: sketched(attention, normal(1, 3, 8), normal(1, 45, 8), normal(1, 45, 8)),
    "gemv": lambda: sketched(lambda x: x @ normal(136, 11), normal(2, 136)),
    "layers": lambda: sketched(two_layers, normal(19, 12)),
    "rectified": lambda: sketched(rectified_layer, normal(9, 70)),
    "normed": lambda: sketched(normed_layer, normal(11, 24)),
    "scan": lambda: sketched(lambda x: fw.cumulative_sum(x, axis=1), normal(3, 7, 11)),
    "sort": lambda: sketched(fw.argsort, whole(-9, 9, 2, 19, dtype=np.int32)),
    "scatter": scatter,
    "suppression": suppression,
    "compaction": compaction,
    "winograd": lambda: transform(9),
    "winograd apart": lambda: transform(3),
    "images": lambda: sketched(through_image, normal(5, 12), normal(12, 20)),
}
GPU_WORKLOADS = [name for name in WORKLOADS if not name.startswith("winograd")]
CONTRACTIONS = "convolution", "matmul", "attention", "layers", "normed"

_PLAIN = {
    "warp_specialization": False,
    "shuffles": False,
    "max_cluster": 1,
    "async_copies": False,
    "dependent_launch": False,
    "quick_math": False,
    "extremes_pass_nan": False,
}
_CPU = replace(PROFILES["radeon-7900"], core_vector_bytes=32, cores=2).hardware
_MATRIX_UNITS = replace(describe_nvidia(90, 2, 200 * 1024), instructions=(DP4A, *emulated(F16, BF16, I8)), **_PLAIN)

# What to compile each workload for, with every instruction that plain OpenCL C lacks spelled out.
CASES = [
    *((name, Target(PROFILES["radeon-7900"].hardware)) for name in GPU_WORKLOADS),
    *((name, Target(_CPU)) for name in WORKLOADS),
    ("quantized", Target(replace(_CPU, instructions=(DP4A,)))),
    *((name, Target(PROFILES["mali-g610"].hardware)) for name in ("convolution", "rows", "quantized")),
    ("convolution", Target(PROFILES["mali-g610"].hardware, F16)),
    *((name, Target(_MATRIX_UNITS, F16)) for name in (*CONTRACTIONS, "quantized", "grouped", "gemv")),
    *((name, Target(_MATRIX_UNITS, BF16)) for name in CONTRACTIONS if FULL),
]


def kind_of(kernel_name):
    return re.match(r"[a-z_]+(?=_)", kernel_name)[0]


def parts(schedule):
    """A schedule, and those that it is made of."""
    values = (getattr(schedule, field.name) for field in fields(schedule))
    inner = (x for value in values for x in (value if isinstance(value, tuple) else [value]))
    return [schedule, *(part for x in inner if isinstance(x, Schedule) for part in parts(x))]


def kinds(base=Schedule):
    """The names of all schedules that there are."""
    concrete = {kind.__name__ for kind in base.__subclasses__() if not inspect.isabstract(kind)}
    return concrete.union(*map(kinds, base.__subclasses__()))


def representatives(schedules):
    """Of each kind, the smallest that makes the most choices other than 1; for a full run, also the likeliest."""

    def choices(schedule):
        numbers = [getattr(part, field.name) for part in parts(schedule) for field in fields(part)]
        return [n for n in numbers if isinstance(n, int)]

    by_kind = {}
    for schedule in schedules:
        by_kind.setdefault(tuple(map(type, parts(schedule))), []).append(schedule)
    chosen = []
    for own in by_kind.values():
        small = [s for s in own if s.threads <= max(128, min(other.threads for other in own))]
        chosen += [max(small, key=lambda s: (sum(n > 1 for n in choices(s)), -sum(choices(s)))), *own[: 4 * FULL]]
    return chosen


def plans(graph, device, target, seen):
    """Plans in which each kernel takes each of its representatives. Their kinds are added to `seen`."""
    inputs, outputs = graph
    for turn in count():
        more = []

        def choose(problems, turn=turn, more=more):
            options = [representatives(problem.schedules) for problem in problems]
            more += [own for own in options if len(own) > turn + 1]
            chosen = [own[turn % len(own)] for own in options]
            seen.update(base.__name__ for s in chosen for part in parts(s) for base in type(part).__mro__)
            return chosen

        with hinting(MANY):
            compiled = compile_graph(list(inputs), Partition(outputs, target), device, choose)
        yield compiled
        if not more:
            return


def check(name, device, target, seen=None, adapt=lambda job: job):
    """Run a workload under each representative schedule, and compare it with the float64 reference."""
    inputs, outputs = graph = WORKLOADS[name]()
    expected = reference(list(outputs.values()), inputs, target.precision)
    sizes = {var.name: var.example for x in inputs for var in variables(*x.shape)}
    for plan, recipes in plans(graph, device, target, set() if seen is None else seen):
        job = adapt(Loader(device, Cache(off=True)).load(plan, recipes).job(sizes))
        found = device.executor().prepare(job)(list(inputs.values()), None, None, None)
        compare(outputs, found[: len(outputs)], expected, f"{name}: {list(plan.sources)}")
