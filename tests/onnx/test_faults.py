"""Kinds of fault that other compilers have shipped, fused and unfused, against one cache."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx_models import FULL, assert_like_onnxruntime, assert_same, floats, integers, parsed

import fusewright as fw

CASES = Path(__file__).parents[3] / "shared" / "cases"
f32, u8, i8 = np.float32, np.uint8, np.int8
TYPES = {"float32": "float", "float16": "float16"}


def case(nodes, inputs, outputs="y", **weights):
    declared = ", ".join(f"{TYPES.get(x.dtype.name, x.dtype.name)}{list(x.shape)} {n}" for n, x in inputs.items())
    return parsed(f"({declared}) => ({outputs}) {{ {nodes} }}", **weights), inputs


def statistics(count):
    return {"gain": floats(count), "shift": floats(count), "centre": floats(count), "spread": 1 + floats(count) ** 2}


def masked_scores():
    scores = floats(3, 700)
    scores[0, :650] = scores[1, 30:] = scores[2, 100:600] = -np.inf
    return scores


KINDS = {
    "names that collide once cleaned up": case(
        '"a b" = Neg(x)  "a_b" = Abs(x)  "*/ int" = Sub("a b", "a_b")  y = Mul("*/ int", "a_b")', {"x": floats(5)}
    ),
    "partial windows in ceil mode": case(
        """y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 0],
                           ceil_mode = 1, count_include_pad = 1>(x)
           z = MaxPool<kernel_shape = [3, 2], strides = [2, 3], ceil_mode = 1>(x)""",
        {"x": -abs(floats(1, 3, 6, 10))}, "y, z",
    ),
    "a broadcast that enlarges a product": case(
        "p = MatMul(x, w)  y = Add(p, b)", {"x": floats(1, 7), "b": floats(2, 3, 9)}, w=floats(7, 9)
    ),
    "a broadcast that enlarges a norm": case(
        "n = LayerNormalization(x, w)  y = Mul(n, s)", {"x": floats(1, 2, 9)}, w=floats(9), s=floats(3, 1, 9)
    ),
    "a folded result with other readers": case(
        "c = Conv(x, w)  n = BatchNormalization(c, gain, shift, centre, spread)  d = Conv(x, w)  y = Mul(n, d)",
        {"x": floats(1, 2, 4, 4)}, "y, c", w=floats(3, 2, 1, 1), **statistics(3),
    ),
    "depthwise with a multiplier": case(
        "y = Conv<group = 5, dilations = [3, 2], strides = [1, 2], pads = [2, 0, 1, 3]>(x, w)",
        {"x": floats(2, 5, 9, 8)}, w=floats(15, 1, 2, 3),
    ),
    "two roundings in a row": case(
        "a = QuantizeLinear(x, s)  b = DequantizeLinear(a, s)  c = QuantizeLinear(b, t)  y = DequantizeLinear(c, t)",
        {"x": abs(floats(33))}, s=f32(0.5), t=f32(1 / 64),
    ),
    "a function in front of padding": case(
        "n = BatchNormalization(x, gain, shift, centre, spread)  e = Cos(n)  y = Conv<pads = [2, 1, 0, 1]>(e, w)",
        {"x": floats(1, 3, 5, 5)}, w=floats(4, 3, 3, 3), **statistics(3),
    ),
    "empty operands": case(
        "y = MatMul(a, b)  z = Concat<axis = 1>(a, y)  s = ReduceProd(b)  m = Softmax(b)",
        {"a": floats(3, 0), "b": floats(0, 4)}, "y, z, s, m",
    ),
    "a half-precision sum that would overflow": case(
        "y = GlobalAveragePool(x)", {"x": np.full((1, 2, 40, 40), 500, np.float16)}
    ),
    "transposes that do not swap the matrix": case(
        "s = Transpose<perm = [1, 0, 2]>(a)  t = Transpose<perm = [0, 1]>(b)  y = MatMul(s, t)",
        {"a": floats(4, 4, 4), "b": floats(4, 4)},
    ),
    "signs of quotients and remainders": case(
        "y = Div(a, b)  z = Mod(a, b)  r = Mod<fmod = 1>(a, b)  h = Div(a, four)  m = Mod(a, four)",
        {"a": integers(-99, 99, 21), "b": integers(1, 9, 21) * (-1) ** np.arange(21)}, "y, z, r, h, m",
        four=np.int64(4),
    ),
    "vectors in matrix products": case(
        "t = Transpose<perm = [0, 2, 1]>(m)  y = MatMul(v, t)  z = MatMul(t, v)  d = MatMul(v, v)",
        {"v": floats(5), "m": floats(2, 5, 5)}, "y, z, d",
    ),
    "masks that are constant": case(
        "y = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)", {"x": floats(1, 1, 5, 5)}
    ),
    "an index that only middle lanes need": case(
        "g = GatherElements(x, i)  c = Concat<axis = 1>(a, g, a)  y = Concat<axis = 2>(c, c, c, c)",
        {"x": floats(3, 1, 1), "i": np.array([[[2]]]), "a": floats(1, 1, 1)},
    ),
    "ragged vectors": case(
        "c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  y = ReduceMax(r, axes)",
        {"x": floats(1, 7, 5, 13)}, "y, r", w=floats(19, 7, 3, 3), axes=[1],
    ),
    "outputs that no kernel computes": case(
        "y = Identity(x)  z = Identity(y)  c = Neg(w)  s = Shape(x)", {"x": floats(2, 3)}, "y, z, c, s, w", w=floats(2)
    ),
    "padding with the zero point": case(
        "y = ConvInteger<pads = [1, 2, 1, 0]>(x, w, xz, wz)", {"x": integers(0, 256, 1, 5, 4, 4, dtype=u8)},
        w=integers(0, 256, 3, 5, 3, 3, dtype=u8), xz=u8(131), wz=u8(7),
    ),
    "ties with an odd zero point": case(
        "y = QuantizeLinear(x, s, z)", {"x": np.arange(-20, 20, dtype=f32) / 8}, s=f32(0.25), z=i8(-3)
    ),
    "clips in a row": case(
        'r = Relu(x)  y = Clip(r, "", low)  z = Clip(r, low)  a = Clip(x, low)  c = Clip(a, high, low)',
        {"x": floats(17)}, "y, z, c", low=f32(-0.5), high=f32(0.5),
    ),
    "backward slices": case(
        "y = Slice(x, starts, ends, axes, steps)", {"x": floats(7, 8, 3)},
        starts=[2**63 - 1, -2, -9], ends=[-(2**63), 0, -(2**63)], axes=[0, 1, 2], steps=[-3, -1, -1],
    ),
    "masked stretches of a row": case("s = Softmax(x)  y = MatMul(s, v)", {"x": masked_scores(), "v": floats(700, 8)}),
    "large arguments": case(
        'y = Tanh(x)  g = Gelu<approximate = "tanh">(x)  s = Sigmoid(x)  p = Softplus(x)  m = Mish(x)',
        {"x": f32([-1e12, -200, -45, 0, 45, 200, 1e12])}, "y, g, s, p, m",
    ),
    "like updates of which one repeats its indices": case(
        "e = Expand(i, shape)  y = ScatterElements(x, e, u)  z = ScatterElements(x, j, u)",
        {"x": floats(5, 9), "u": floats(1, 9), "i": np.array([[3]]), "j": integers(0, 5, 1, 9)}, "y, z", shape=[1, 9],
    ),
    "explicit padding before a pool": case(
        """p = Pad(x, pads)  y = MaxPool<kernel_shape = [2, 2]>(p)
           z = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(p)""",
        {"x": -1 - abs(floats(1, 2, 3, 3))}, "y, z", pads=[0, 0, 1, 0, 0, 0, 0, 1],
    ),
}  # fmt: skip


pytestmark = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])

if not FULL:

    @pytest.fixture
    def device():
        """Other devices take too long to compile all these in a quick run."""
        return "cpu"


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_fault(device, fuse, kind):
    assert_like_onnxruntime(device, *KINDS[kind], fuse=fuse)


@pytest.mark.parametrize("norm", ["InstanceNormalization(x, one, zero)", "MeanVarianceNormalization<axes = [0, 2]>(x)"])
def test_variance_survives_a_large_mean(device, fuse, norm):
    x = 4096 + floats(1, 2, 256)
    model, feed = case(f"y = {norm}", {"x": x}, one=f32([1, 1]), zero=f32([0, 0]))
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(2, keepdims=True)) / wide.std(2, keepdims=True)
    # float32 resolves 4096 to 0.0005.
    assert_same(fw.load(model, device=device, fuse=fuse).run(feed)["y"], expected.astype(f32), atol=2e-3)


def test_a_constant_row_is_normalized_to_zeros(device, fuse):
    x = np.repeat(np.arange(1, 99, dtype=f32)[:, None], 41, 1)
    model, feed = case("y = LayerNormalization<epsilon = 1e-12>(x, w)", {"x": x}, w=floats(41))
    assert_same(fw.load(model, device=device, fuse=fuse).run(feed)["y"], np.zeros_like(x), atol=0)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (f32, "bfloat16")])
@pytest.mark.parametrize(
    "greatest",
    ["r = ReduceMax(x, one)  m = ReduceMax(r, two)", "r = ReduceMax(x, one)  t, i = TopK(r, one)  m = Identity(t)"],
    ids=["reduced", "gathered"],
)
def test_a_maximum_equals_one_of_its_elements_in_16_bits(device, fuse, greatest, dtype, precision):
    inputs = {name: floats(30, 5, 9, dtype=dtype) for name in "ab"}
    model, feed = case(f"p = Mul(a, b)  x = Add(p, b)  {greatest}  y = Equal(x, m)", inputs, one=[1], two=[2])
    assert fw.load(model, device=device, fuse=fuse, precision=precision).run(feed)["y"].any((1, 2)).all()


def test_the_maximum_of_a_long_half_precision_row_is_found(device, fuse):
    a = np.zeros((1, 900_000), np.float16)
    a[0, 12_345] = 0.7
    model, feed = case("x = Mul(a, c)  y = ArgMax<axis = 1>(x)", {"a": a}, c=np.float16(0.3))
    assert fw.load(model, device=device, fuse=fuse, threads=2).run(feed)["y"].item() == 12_345


def test_byte_products_are_summed_exactly(device, fuse):
    a, b = np.full((3, 70), 255, u8), np.tile(i8([127, -128]), (70, 5))
    model, feed = case("y = MatMulInteger(a, b)", {"a": a}, b=b)
    assert_same(fw.load(model, device=device, fuse=fuse).run(feed)["y"], a.astype(np.int32) @ b)


def test_twins_that_differ_in_one_number_do_not_share_results(device, fuse):
    w, x = floats(40, 40), {"x": floats(2, 40)}
    for alpha, corner in [(0.1, 0), (0.2, 0), (0.1, 1)]:
        w[-1, -1] = corner
        assert_like_onnxruntime(
            device, *case(f"p = MatMul(x, w)  y = LeakyRelu<alpha = {alpha}>(p)", x, w=w), fuse=fuse
        )


def test_twins_within_one_model_keep_their_own_numbers_at_open_sizes(device, fuse):
    nodes = "a = Add(x, p)  b = Add(x, q)  y = Mul(a, p)  z = Mul(b, q)"
    model = parsed(f"(float[n] x) => (y, z) {{ {nodes} }}", p=f32(3), q=f32(5))
    assert_like_onnxruntime(device, model, *({"x": floats(n)} for n in (4, 7)), fuse=fuse)


@pytest.mark.skipif(not CASES.is_dir(), reason="the folder ../shared/cases is missing")
@pytest.mark.parametrize("folder", sorted(CASES.glob("*/")) or [None], ids=lambda folder: folder and folder.name)
def test_recorded_cases(device, fuse, folder):
    about, data = json.loads((folder / "about.json").read_text()), np.load(folder / "data.npz")
    model = fw.load(folder / "model.onnx", device=device, fuse=fuse)
    results = model.run({name: data[f"in:{name}"] for name in model.inputs})
    for name in (key.removeprefix("out:") for key in data if key.startswith("out:")):
        assert_same(results[name], data[f"out:{name}"], about["rtol"], about["atol"])
