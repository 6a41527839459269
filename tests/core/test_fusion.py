"""Fusion is general: each graph gives the right values in the stated number of kernels, on every device."""

import numpy as np
import pytest
from core.differential import agrees, gpu_shaped

from fusewright.compiler.pipeline import Partition
from fusewright.devices import open_device
from fusewright.dtypes import F16, F32
from fusewright.functions import Fn
from fusewright.fusion.layout import Layouts
from fusewright.fusion.target import Target
from fusewright.graph import apply, cast, constant, placeholder, views
from fusewright.kernel.builder import Builder
from fusewright.machines.instructions import WARP, emulated
from fusewright.operators import indexing, pooling
from fusewright.operators.activations import gelu, leaky_relu, relu, sigmoid
from fusewright.operators.elementwise import is_nan, where
from fusewright.operators.linear import channels_first, channels_last, convolve, matmul
from fusewright.operators.reductions import mean, reduce, softmax
from fusewright.schedules.common.access import Access
from fusewright.schedules.common.arguments import Arguments


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape).astype(F32)


def weights(*shape):
    return constant(normal(*shape, scale=0.2))


def transposed(x):
    return views.move_axis(x, -1, -2)


def diamond(x, y):
    shared = apply(Fn.TANH, x * y)
    return shared, sigmoid(shared + x) * (shared - y), cast(shared > 0, F16)


def around_a_product(x, scale, residual):
    y = matmul(transposed(x) * scale + 1, weights(19, 40)) + weights(40)
    return y, views.permute(views.reshape(gelu(y) + residual, (33, 5, 8)), (1, 0, 2))


def around_a_convolution(x, residual):
    y = convolve(channels_last(relu(x)), weights(24, 3, 3, 8), stride=(2, 2), padding=((1, 1), (1, 1)), dilation=(1, 1))
    return relu(channels_first(y) * weights(24, 1, 1) + residual)


def around_a_reduction(x, y):
    gap = indexing.flip(x, 0) - views.pad(y, [(0, 0), (2, 1)], 1)
    return apply(Fn.SQRT, reduce(Fn.ADD, gap * gap, 1)) + 1, reduce(Fn.MAX, gap, 1)


def around_a_pool(x):
    return pooling.max_pool(-apply(Fn.ABS, x), pooling.Window((3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1))) * 2


def masked_softmax(x, mask):
    return softmax(x * 0.125 + mask) * 3


def spelled_out_layer_norm(x, residual):
    x = x + residual
    centred = x - mean(x, -1, keepdims=True)
    deviation = apply(Fn.SQRT, mean(apply(Fn.POW, centred, 2), -1, keepdims=True) + 1e-5)
    return x, centred / deviation * weights(100) + constant(normal(100))


def queries_keys_and_values(x):
    parts = (matmul(x, constant(normal(48, n) * i)) + weights(n) for i, n in enumerate((32, 16, 16), 1))
    return tuple(views.reshape(part, (9, -1, 8)) for part in parts)


def attention(q, k, v, mask):
    shares = softmax(matmul(q, transposed(k)) * 0.2 + mask)
    return views.permute(matmul(where(is_nan(shares), 0, shares), v), (1, 0, 2))


ONE_KERNEL = {
    diamond: [(7, 33), (33,)],
    around_a_product: [(19, 33), (19,), (33, 40)],
    around_a_convolution: [(1, 8, 5, 5), (1, 24, 3, 3)],
    around_a_reduction: [(6, 70), (6, 67)],
    around_a_pool: [(2, 9, 9, 12)],
    masked_softmax: [(3, 5, 77), (3, 1, 77)],
    spelled_out_layer_norm: [(11, 100), (11, 100)],
}


@pytest.mark.parametrize("function", ONE_KERNEL, ids=lambda function: function.__name__)
def test_it_is_one_kernel(device, function):
    arrays = [normal(*shape, scale=i + 1) for i, shape in enumerate(ONE_KERNEL[function])]
    plan = agrees(function, open_device(device), *arrays)
    # A GPU may first copy a channels-first image, so that its windows are read in whole vectors.
    assert len(plan.steps) <= 1 + (function is around_a_convolution and open_device(device).hardware.simt)


@pytest.mark.parametrize("precision", [None, F16], ids=str)
def test_attention_keeps_no_scores_in_memory(device, precision):
    mask = np.where(normal(37, 45) > 1, -np.inf, 0).astype(F32)
    mask[3] = -np.inf
    arrays = normal(4, 37, 32), normal(4, 45, 32), normal(4, 45, 24), mask
    plan = agrees(attention, open_device(device), *arrays, precision=precision)
    assert len(plan.steps) == 1 and not plan.auxiliary


def test_long_attention_on_matrix_units_survives_masks_and_large_scores(device):
    """Rows whose greatest score comes late, or that start or stay masked, are what a running maximum can get wrong."""
    device = open_device(device)
    features = {"has_shared_memory": True, "instructions": emulated(F16, threads=WARP)}
    hardware = gpu_shaped(device, **features) if device.name == "opencl" else device.hardware
    mask = np.zeros((20, 301), F32)
    mask[0, :200], mask[1], mask[2, 1:], mask[3, 290], mask[4, 150] = -np.inf, -np.inf, -np.inf, 300, np.nan
    mask[5], mask[6, :100], mask[7, 77] = np.linspace(-200, 200, 301), -60000, np.inf
    arrays = normal(2, 20, 16), normal(2, 301, 16), normal(2, 301, 8) + 3, mask
    agrees(attention, device, *arrays, hardware=hardware, precision=F16)


def test_products_of_one_operand_are_one_contraction(device):
    plan = agrees(queries_keys_and_values, open_device(device), normal(9, 48))
    assert [step.flops for step in plan.steps if step.flops] == [2 * 9 * 48 * 64]


def test_an_element_is_computed_again_from_other_results_of_its_anchor():
    x = placeholder("x", (4, 8), np.dtype("f4"))
    outline = Partition({"y": reduce(Fn.ADD, x, 1) * 2 + 1}, Target(open_device("cpu").hardware))
    (group,), k = outline.chains[0].stages, Builder(outline.context.hardware)
    access, one, two = Access(Arguments(k, outline.context), group), k.const(1, x.dtype), k.const(2, x.dtype)
    first, second, third = (access.load(group.stored[0], (0,), (), {group.anchors[0]: s}) for s in (one, two, one))
    assert first is third and first is not second


def test_a_transform_computes_the_activation_of_a_residual_block(rng):
    def layer(x):
        weights = constant(rng.normal(0, 0.1, (32, 5, 32)).astype(np.float32))
        return convolve(leaky_relu(x), weights, stride=[1], padding=[(2, 2)], dilation=[1]) + 1

    def block(x):
        y = layer(x)
        return y + layer(y)

    plan = agrees(block, open_device("cpu", 2), rng.normal(size=(1, 2503, 32)).astype(np.float32))
    assert len(plan.steps) == 2 and len(plan.auxiliary) == 1


def test_an_image_that_is_cut_into_patches_keeps_its_channels_innermost():
    image = views.move_axis(views.copy(placeholder("x", (1, 8, 8, 16), np.dtype("f4"))), -1, 1)
    patches = views.permute(views.reshape(image, (16 * 4, 2, 4, 2)), (0, 2, 1, 3))
    tokens = views.permute(views.reshape(patches, (1, 16, 16, 4)), (0, 3, 2, 1))
    assert Layouts().innermost(tokens) == 3
