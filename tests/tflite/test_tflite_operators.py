"""Each built-in operator against LiteRT's reference kernels, in float32 and in int8."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tflite_models import Tensor, build, run_litert

import fusewright as fw

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3
IMAGE = (1, 7, 6, 4)
SLICED = (1, 5, 3, 2)  # declared for all results: only SLICE checks its own
STRIDES = {"strideH": 2, "strideW": 1}
POOL = {"filterHeight": 3, "filterWidth": 2, "padding": SAME, **STRIDES}


class Given(tuple):
    """The shape of an input of the model."""


class Weights(tuple):
    """The shape of a constant, which in int8 has a scale for each output channel."""


class Bias(int):
    pass


X = Given(IMAGE)

# The operator, its operands (a list is an int32 constant), its options, and the number of results.
MOVEMENT = [
    ("RESHAPE", [X, [-1, 8]]),
    ("SQUEEZE", [X], "Squeeze", {}),
    ("SQUEEZE", [X], "Squeeze", {"squeezeDims": [0, -4]}),
    ("EXPAND_DIMS", [X, [-1]]),
    ("TRANSPOSE", [X, [3, 1, 0, 2]]),
    ("REVERSE_V2", [X, [2]]),
    ("TILE", [X, [2, 1, 1, 3]]),
    ("BROADCAST_TO", [Given((3, 1)), [2, 3, 5]]),
    ("CONCATENATION", [X, Given((1, 7, 2, 4))], "Concatenation", {"axis": -2}),
    ("PACK", [X, X], "Pack", {"valuesCount": 2, "axis": 2}),
    ("UNPACK", [X], "Unpack", {"num": 4, "axis": 3}, 4),
    ("SPLIT", [[2], X], "Split", {"numSplits": 3}, 3),
    ("SPLIT_V", [X, [2, -1], [1]], "SplitV", {"numSplits": 2}, 2),
    ("SLICE", [X, [0, 2, 1, 0], [1, -1, 3, 2]]),
    (
        "STRIDED_SLICE",
        [X, [0, -2, 1, 3], [1, 0, 0, 4], [1, -2, 2, 1]],
        "StridedSlice",
        {"endMask": 4, "shrinkAxisMask": 8},
    ),
    ("STRIDED_SLICE", [X, [0, 0, 1], [0, 0, 3], [1, 1, 1]], "StridedSlice", {"ellipsisMask": 1, "newAxisMask": 2}),
    ("STRIDED_SLICE", [X, [0, -2, 1, -4], [1, 2, 3, 2], [1, 1, 2, 1]], "StridedSlice", {"offset": True}),
    ("PAD", [X, [[0, 0], [1, 2], [0, 3], [1, 0]]]),
    ("MIRROR_PAD", [X, [[0, 0], [1, 2], [0, 3], [1, 0]]], "MirrorPad", {"mode": 0}),
    ("MIRROR_PAD", [X, [[0, 0], [1, 2], [0, 3], [1, 0]]], "MirrorPad", {"mode": 1}),
    ("GATHER", [X, [[5, 0], [1, 1]]], "Gather", {"axis": 2}),
    ("GATHER", [Given((2, 3, 5)), [[4, 0], [1, 2]]], "Gather", {"axis": 2, "batchDims": 1}),
    ("GATHER_ND", [X, [[0, 6], [0, 2]]]),
    ("DEPTH_TO_SPACE", [Given((1, 2, 3, 8))], "DepthToSpace", {"blockSize": 2}),
    ("SPACE_TO_DEPTH", [Given((1, 4, 6, 3))], "SpaceToDepth", {"blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [X, [2, 3], [[1, 0], [1, 2]]]),
    ("BATCH_TO_SPACE_ND", [Given((12, 3, 2, 2)), [2, 3], [[1, 0], [1, 2]]]),
    ("RESIZE_NEAREST_NEIGHBOR", [X, [10, 4]], "ResizeNearestNeighbor", {"halfPixelCenters": True}),
    ("RESIZE_NEAREST_NEIGHBOR", [X, [13, 9]], "ResizeNearestNeighbor", {"alignCorners": True}),
    ("RESIZE_BILINEAR", [X, [14, 12]], "ResizeBilinear", {"halfPixelCenters": True}),
    ("RESIZE_BILINEAR", [X, [4, 11]], "ResizeBilinear", {"alignCorners": True}),
    ("MAX_POOL_2D", [X], "Pool2D", POOL | {"fusedActivationFunction": RELU}),
    ("AVERAGE_POOL_2D", [X], "Pool2D", POOL),
    ("MAXIMUM", [X, X]),
    ("MINIMUM", [X, Given((4,))]),
    ("REDUCE_MAX", [X, [1, -3]], "Reducer", {}),
]
ARITHMETIC = [
    ("ADD", [X, Given((6, 1))], "Add", {}),
    ("ADD", [X, X], "Add", {"fusedActivationFunction": RELU}),
    ("SUB", [X, X], "Sub", {}),
    ("MUL", [X, X], "Mul", {"fusedActivationFunction": RELU6}),
    ("SQUARED_DIFFERENCE", [X, X]),
    ("PRELU", [X, Given((1, 1, 4))]),
    ("LEAKY_RELU", [X], "LeakyRelu", {"alpha": 0.2}),
    ("GELU", [X], "Gelu", {"approximate": True}),
    *[(op, [X]) for op in ("ABS", "ELU", "EXP", "HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")],
    ("MEAN", [X, [1, 2]], "Reducer", {"keepDims": True}),
    ("SUM", [X, [-1]], "Reducer", {}),
    ("CONV_2D", [X, Weights((5, 2, 3, 4)), Bias(5)], "Conv2D", STRIDES | {"fusedActivationFunction": RELU6}),
    ("CONV_2D", [X, Weights((6, 3, 2, 2)), Bias(6)], "Conv2D", STRIDES | {"padding": VALID, "dilationWFactor": 2}),
    ("DEPTHWISE_CONV_2D", [X, Weights((1, 3, 3, 8)), Bias(8)], "DepthwiseConv2D", STRIDES | {"depthMultiplier": 2}),
    ("TRANSPOSE_CONV", [[1, 14, 6, 3], Weights((3, 3, 2, 4)), X, Bias(3)], "TransposeConv", STRIDES),
    ("TRANSPOSE_CONV", [[1, 16, 7, 3], Weights((3, 3, 2, 4)), X], "TransposeConv", STRIDES | {"padding": VALID}),
    ("FULLY_CONNECTED", [X, Weights((5, 24)), Bias(5)], "FullyConnected", {"fusedActivationFunction": RELU}),
    ("BATCH_MATMUL", [X, Given((7, 3, 4))], "BatchMatMul", {"adjY": True}),
]
FIXED_OUTPUT = [  # with the scale and zero point that int8 results must have
    (("LOGISTIC", [X]), 1 / 256, -128),
    (("TANH", [X]), 1 / 128, 0),
    (("SOFTMAX", [X], "Softmax", {"beta": 2.0}), 1 / 256, -128),
    (("LOG_SOFTMAX", [X]), 1 / 16, 127),
    (("L2_NORMALIZATION", [X], "L2Norm", {}), 1 / 128, 0),
]
FLOAT_ONLY = [
    *[(op, [X]) for op in ("CEIL", "COS", "FLOOR", "LOG", "NEG", "ROUND", "RSQRT", "SIN", "SQRT", "SQUARE")],
    *[(op, [X, X]) for op in ("ADD_N", "FLOOR_DIV", "FLOOR_MOD", "POW")],
    ("DIV", [X, X], "Div", {}),
    ("L2_POOL_2D", [X], "Pool2D", POOL),
    ("SUM", [Given(()), [0]], "Reducer", {}),
    ("FULLY_CONNECTED", [X, Weights((5, 24)), Weights((1, 5))], "FullyConnected", {}),
    ("PADV2", [Given((5,)), [[1, 2]], Given((1, 1))]),
    ("REDUCE_PROD", [X, [3]], "Reducer", {}),
    ("REDUCE_MIN", [X, [0, 1]], "Reducer", {}),
]


def name_of(case):
    return case[0] if isinstance(case[0], str) else case[0][0]


def compare(tmp_path, content, operands, **tolerances):
    (path := tmp_path / "model").write_bytes(content)
    arrays, model = [x.array for x in operands if x.given], fw.load(path, device="cpu")
    for found, expected in zip(
        model.run(dict(zip(model.inputs, arrays))).values(), run_litert(content, arrays), strict=True
    ):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_allclose(found.astype(np.float64), expected, **tolerances)


def check(tmp_path, rng, dtype, result, op, listed, options_name=None, options=None, count=1):
    scale, weight_scales = 0.02, None

    def operand(x):
        nonlocal weight_scales
        if isinstance(x, list):
            return Tensor(np.int32(x))
        if dtype == np.float32:
            return Tensor(rng.normal(size=x).astype(dtype), isinstance(x, Given))
        if isinstance(x, Bias):
            return Tensor(rng.integers(-3000, 3000, x, np.int32), False, np.float32(scale) * weight_scales)
        if isinstance(x, Given):
            return Tensor(rng.integers(-128, 128, x, dtype), True, scale, 7)
        axis = 3 * (op == "DEPTHWISE_CONV_2D")
        weight_scales = rng.uniform(0.002, 0.004, x[axis]).astype(np.float32)
        return Tensor(rng.integers(-127, 128, x, dtype), False, weight_scales, 0, axis)

    operands = [operand(x) for x in listed]
    content = build(
        op, operands, [Tensor(np.zeros(SLICED, dtype), False, *result)] * count, options_name, **options or {}
    )
    compare(
        tmp_path, content, operands, **({"rtol": 2e-6, "atol": 2e-6} if dtype == np.float32 else {"atol": 1, "rtol": 0})
    )


@pytest.mark.parametrize("case", MOVEMENT + ARITHMETIC + [case for case, *_ in FIXED_OUTPUT] + FLOAT_ONLY, ids=name_of)
def test_float32(tmp_path, rng, case):
    check(tmp_path, rng, np.float32, (), *case)


@pytest.mark.parametrize(
    "case",
    [(case, 0.02, 7) for case in MOVEMENT] + [(case, 0.047, -20) for case in ARITHMETIC] + FIXED_OUTPUT,
    ids=name_of,
)
def test_int8_is_within_one_step(tmp_path, rng, case):
    check(tmp_path, rng, np.int8, case[1:], *case[0])


@pytest.mark.parametrize("stated", [None, [1.0] * 5])
def test_an_integer_bias_has_the_scale_of_the_products(tmp_path, rng, stated):
    x = Tensor(rng.integers(-50, 50, IMAGE, np.int8), True, 0.02, 3)
    w = Tensor(rng.integers(-50, 50, (5, 1, 1, 4), np.int8), False, rng.uniform(0.005, 0.01, 5))
    operands = [x, w, Tensor(rng.integers(-3000, 3000, 5, np.int32), False, stated)]
    content = build("CONV_2D", operands, [Tensor(x.array, False, 0.02)], "Conv2D", **STRIDES)
    compare(tmp_path, content, operands, atol=1, rtol=0)


def test_operators_that_change_the_type(tmp_path, rng):
    x, q = (
        Tensor(np.float32(rng.integers(-9, 9, IMAGE) / 2), True),
        Tensor(np.int8(rng.integers(-9, 9, IMAGE)), True, 0.5, 3),
    )
    truth = Tensor(x.array > 0, True)
    booleans, integers, floats = (Tensor(np.zeros(1, dtype)) for dtype in (bool, np.int32, np.float32))
    cases = [
        ("QUANTIZE", [x], Tensor(q.array, False, 1.0, -4)),  # full of ties
        ("QUANTIZE", [q], Tensor(np.uint8([0]), False, 0.5, 131)),
        ("DEQUANTIZE", [q], floats),
        ("DEQUANTIZE", [Tensor(np.float16(x.array), True)], floats),
        ("CAST", [x], integers),
        ("ARG_MAX", [q, Tensor(np.int32([2]))], integers, "ArgMax", {"outputType": 2}),
        ("ARG_MIN", [x, Tensor(np.int32([-1]))], integers, "ArgMin", {"outputType": 2}),
        ("SHAPE", [x], integers, "Shape", {"outType": 2}),
        ("FILL", [Tensor(np.int32([2, 3])), Tensor(np.array(1.5, np.float32), True)], floats),
        ("PADV2", [x, Tensor(np.ones((4, 2), np.int32)), Tensor(np.float32([7]))], floats),
        ("SELECT_V2", [truth, x, Tensor(np.float32([9]))], floats),
        ("SELECT", [truth, x, Tensor(-x.array)], floats),
        ("LOGICAL_NOT", [truth], booleans),
        *[(op, [truth, Tensor(x.array < 2)], booleans) for op in ("LOGICAL_AND", "LOGICAL_OR")],
        *[(op, [truth, Tensor(np.int32([3]))], booleans, "Reducer", {}) for op in ("REDUCE_ANY", "REDUCE_ALL")],
        *[
            (op, [x, Tensor(np.float32([1]))], booleans)
            for op in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
        ],
    ]
    for op, operands, result, *options in cases:
        content = build(op, operands, [result], *options[:1], **dict(*options[1:]))
        compare(tmp_path, content, operands, rtol=0, err_msg=op)
