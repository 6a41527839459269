"""Random ONNX files in which sizes depend on data. Each is called at several shapes, in random order, and compared with
onnxruntime.

Every step suits an operand of any shape, so only ranks are tracked. Elements are small whole numbers, which float32
computes with exactly: no rounding can move one across a threshold, and results must be equal.
"""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_models import reference_session
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

import fusewright as fw

CALLS = 6
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 33, 70]  # with every rank, and both sides of the ends of vectors
MOST_ELEMENTS = 3000
STEPS = {}


@dataclass(frozen=True)
class FileRecipe:
    seed: int
    steps: tuple[tuple[str, int], ...]

    @staticmethod
    def numbered(number, most_steps=6):
        random = Random(f"{number} file")
        names = random.choices(list(STEPS), k=min(most_steps, random.randint(1, 4)))
        names[random.randrange(len(names))] = random.choice([name for name in STEPS if name.startswith("count")])
        return FileRecipe(number, tuple((name, random.randrange(10**6)) for name in names))

    def shorter(self):
        return (FileRecipe(self.seed, self.steps[:i] + self.steps[i + 1 :]) for i in range(len(self.steps)))


class Operand(NamedTuple):
    """A float32 tensor."""

    name: str
    rank: int


class File:
    def __init__(self, recipe):
        self.random, self.nodes, self.stored, self.names = Random(recipe.seed), [], [], 0
        rank = self.random.randint(1, 4)
        shape = [self.random.choice(["a", "b", "a", f"own{axis}", 1, 3, 4]) for axis in range(rank)]
        shape[self.random.randrange(rank)] = "a"
        self.declared = {"x": shape, "z": [self.random.choice(["a", "b", "c"])]}
        self.operands = [Operand("z", 1), Operand("x", rank)]
        self.also_shown = self.random.random() < 0.3
        for name, seed in recipe.steps:
            self.random = Random(seed)
            self.operands.append(Operand(*STEPS[name](self, self.operands[-1])))

    def model(self):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, own) for name, own in self.declared.items()]
        shown = dict.fromkeys(x.name for x in self.operands[-2 if self.also_shown else -1 :])
        nodes = self.nodes + [helper.make_node("Identity", [name], [f"y{n}"]) for n, name in enumerate(shown)]
        graph = helper.make_graph(nodes, "g", inputs, [_declared(f"y{n}") for n in range(len(shown))], self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def add(self, op, *operands, outputs=1, **attributes):
        """Operands that are no names become initializers: lists of int64, and floats of float32."""
        inputs = [x if isinstance(x, str) else self.name() for x in operands]
        for name, x in zip(inputs, operands):
            if not isinstance(x, str):
                self.stored.append(numpy_helper.from_array(np.asarray(x, "f4" if type(x) is float else None), name))
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, results, **attributes))
        return results[0] if outputs == 1 else results

    def subgraph(self, inputs, build):
        outer, self.nodes = self.nodes, []
        outputs = [_declared(self.add("Identity", name), kind) for name, kind in build()]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.name(), inputs, outputs)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def flat(self, x):
        return self.add("Reshape", x.name, [-1])

    def real(self, name):
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def small(self, name):
        return self.add("Mod", name, 7.0, fmod=1)

    def extent(self, x, axis):
        return self.add("Shape", x.name, start=axis, end=axis + 1)

    def mask(self, name):
        return self.add("Greater", name, float(self.random.choice([-9, -1, 0, 0, 2, 9])))

    def count(self, x, below):
        """A vector of one number, which depends on the elements of x."""
        found = self.add("Cast", self.mask(self.flat(x)), to=TensorProto.INT64)
        return self.add("Mod", self.add("ReduceSum", found), [below])

    def places(self, x):
        return self.add("Transpose", self.add("NonZero", self.mask(x.name)))


def _declared(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def step(function):
    STEPS[function.__name__] = function


@step
def count_by_mask(f, x):
    return f.add("GatherND", x.name, f.places(x)), 1


@step
def count_and_assign(f, x):
    places = f.places(x)
    return f.add("ScatterND", x.name, places, f.add("Neg", f.add("GatherND", x.name, places))), x.rank


@step
def count_coordinates(f, x):
    return f.small(f.real(f.add("NonZero", f.mask(x.name)))), 2


@step
def count_slices(f, x):
    axis = f.axis(x)
    others = np.array([a for a in range(x.rank) if a != axis], np.int64)
    sums = f.add("ReduceSum", x.name, others, keepdims=0, noop_with_empty_axes=1)
    return f.add("Compress", x.name, f.mask(sums), axis=axis), x.rank


@step
def count_distinct(f, x):
    items, firsts, inverse, counts = f.add("Unique", f.flat(x), outputs=4, sorted=f.random.randrange(2))
    return f.small(
        f.add("Add", items, f.real(counts)) if f.random.randrange(2) else f.real(f.add("Gather", firsts, inverse))
    ), 1


@step
def count_greatest(f, x):
    axis = f.axis(x)
    k = f.add("Min", f.count(x, 20), f.extent(x, axis))
    values, places = f.add("TopK", x.name, k, outputs=2, axis=axis, largest=f.random.randrange(2))
    return f.small(f.add("Add", values, f.real(places))), x.rank


@step
def count_and_slice(f, x):
    ends = [f.count(x, 5), f.random.choice([[99], [-1], f.count(x, 40)])]
    stride = f.random.choice([1, 1, 2, -1])
    return f.add("Slice", x.name, *ends[:: 1 if stride > 0 else -1], [f.axis(x)], [stride]), x.rank


@step
def count_and_pad(f, x):
    return f.add("Pad", x.name, f.add("Concat", f.count(x, 4), f.count(x, 3), axis=0), 2.0, [f.axis(x)]), x.rank


@step
def count_and_tile(f, x):
    axis, ones = f.axis(x), np.ones(x.rank, np.int64)
    return f.add("Tile", x.name, f.add("Concat", ones[:axis], f.count(x, 3), ones[axis + 1 :], axis=0)), x.rank


@step
def count_up(f, x):
    numbers = f.real(f.add("Range", np.int64(0), f.add("Squeeze", f.count(x, 40)), np.int64(f.random.randint(1, 3))))
    return f.small(f.add("Add", f.add("Unsqueeze", f.add("Slice", f.flat(x), [0], [20]), [1]), numbers)), 2


@step
def count_boxes(f, x):
    scores = f.flat(x)
    lows = f.add("Unsqueeze", f.small(f.add("CumSum", scores, np.int64(0))), [0, 2])
    boxes = f.add("Add", lows, np.float32([0, 0, 3, 2]))
    # Equal scores would leave the order open.
    ranks = f.add("CumSum", f.add("Expand", 2.0**-15, f.add("Shape", scores)), np.int64(0))
    ranked = f.add("Unsqueeze", f.add("Add", scores, ranks), [0, 1])
    kept = f.add("NonMaxSuppression", boxes, ranked, [f.random.choice([2, 50])], 0.15, float(f.random.randint(-3, 3)))
    return f.add("Gather", scores, f.add("Gather", kept, np.int64(2), axis=1)), 1


@step
def count_and_branch(f, x):
    def side():
        result = Operand(*STEPS[f.random.choice(["arithmetic", "count_by_mask", "count_and_slice", "join"])](f, x))
        return [(f.flat(result), TensorProto.FLOAT)]

    condition = f.add(
        "Greater", f.count(x, 2) if f.random.randrange(3) else f.extent(x, 0), [f.random.choice([0, 0, 3])]
    )
    return f.add("If", condition, then_branch=f.subgraph([], side), else_branch=f.subgraph([], side)), 1


@step
def count_and_loop(f, x):
    iteration, going, state = f.name(), f.name(), Operand(f.name(), 1)
    how, stops = f.random.choice(["arithmetic", "count_by_mask", "join"]), f.random.randrange(2)

    def body():
        new = Operand(*STEPS[how](f, state))
        more = f.add("Squeeze", f.add("Greater", f.count(new, 4), [0])) if stops else going
        return [(more, TensorProto.BOOL), (new.name, TensorProto.FLOAT)]

    inputs = [
        _declared(iteration, TensorProto.INT64, []),
        _declared(going, TensorProto.BOOL, []),
        _declared(state.name),
    ]
    trips = f.add("Squeeze", f.count(x, 4))
    return f.add("Loop", trips, np.True_, f.flat(x), body=f.subgraph(inputs, body)), 1


@step
def arithmetic(f, x):
    other = f.random.choice([x.name, 3.0, f.real(f.extent(x, f.axis(x))), f.add("ReduceSum", "z")])
    return f.small(f.add(f.random.choice(["Add", "Sub", "Mul", "Max"]), f.add("Sub", 1.0, x.name), other)), x.rank


@step
def join(f, x):
    return f.add("Concat", f.flat(x), f.flat(f.random.choice(f.operands)), axis=0), 1


@step
def transpose(f, x):
    return f.add("Transpose", x.name, perm=f.random.sample(range(x.rank), x.rank)), x.rank


@step
def reshape(f, x):
    length = f.extent(x, f.axis(x))
    rest = f.add("Div", f.add("Size", x.name), f.add("Max", length, [1]))
    return f.add("Reshape", x.name, f.add("Concat", rest, length, axis=0), allowzero=1), 2


@step
def sums(f, x):
    if f.random.randrange(2):
        return f.small(f.add("CumSum", x.name, np.int64(f.axis(x)), reverse=f.random.randrange(2))), x.rank
    return f.small(f.add("ReduceSum", x.name, [f.axis(x)])), x.rank


@step
def product(f, x):
    rows = f.add("Slice", f.add("Flatten", x.name, axis=f.axis(x)), [0], [40])
    return f.small(f.add("MatMul", rows, f.add("Transpose", rows))), 2


@step
def convolve(f, x):
    weights = np.float32([f.random.randint(-2, 2) for _ in range(6)]).reshape(2, 1, 3)
    signal = f.add("Unsqueeze", f.flat(x), [0, 1])
    return f.small(f.add("Conv", signal, weights, pads=[2, 2], strides=[f.random.randint(1, 3)])), 3


@step
def resize(f, x):
    scales = np.ones(x.rank, np.float32)
    scales[f.axis(x)] = f.random.choice([0.5, 0.7, 1.3, 2])
    # onnxruntime only copies where no size changes, whatever the scale.
    padded = f.add("Pad", x.name, [4 * int(scale != 1) for scale in scales] + [0] * x.rank)
    return f.add("Resize", padded, "", scales, nearest_mode=f.random.choice(["floor", "round_prefer_ceil"])), x.rank


def feeds(recipe, declared):
    """Some shapes come twice, with other elements."""
    random, numbers, shapes = Random(f"{recipe.seed} calls"), np.random.default_rng(recipe.seed), []
    while len(shapes) < CALLS - 2:
        sizes = {n: random.choice(SIZES) for shape in declared.values() for n in shape if isinstance(n, str)}
        own = {name: [sizes.get(n, n) for n in shape] for name, shape in declared.items()}
        shapes += [own] * (int(np.prod(own["x"])) <= MOST_ELEMENTS)
    for own in random.sample(shapes + random.sample(shapes, 2), CALLS):
        least = random.choice([-6, -6, -3, 1])
        yield {name: numbers.integers(least, 7, shape).astype(np.float32) for name, shape in own.items()}


def check_file(recipe, device, threads=None):
    """Whether onnxruntime could answer most of the calls, once all that it did answer have matched."""
    file = File(recipe)
    ours, theirs = fw.load(model := file.model(), device=device, threads=threads), reference_session(model, quiet=True)
    answered = 0
    for feed in feeds(recipe, file.declared):
        try:
            expected = theirs.run(None, feed)
        except (
            refusals.Fail,
            refusals.InvalidArgument,
            refusals.RuntimeException,
        ):  # as it does for some empty tensors
            continue
        answered += 1
        for found, wanted in zip(ours.run(feed).values(), expected, strict=True):
            shapes = {name: x.shape for name, x in feed.items()}
            np.testing.assert_array_equal(found, wanted, f"in call {answered}, of {shapes}", strict=True)
    return 2 * answered > CALLS
