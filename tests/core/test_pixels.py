"""Images of a few interleaved channels on a CPU. They lie against forbidden pages, so a read too far is a crash."""

from dataclasses import replace

import numpy as np
import pytest
from core.differential import agrees

from fusewright.devices import open_device
from fusewright.dtypes import F32, U8
from fusewright.functions import Fn
from fusewright.graph import apply, cast, constant
from fusewright.graph.views import copy, pad, permute, stack
from fusewright.operators import indexing
from fusewright.operators.linear import convolve, matmul
from fusewright.operators.resize import LINEAR, cubic, resize_image
from fusewright.operators.sampling import sample_grid


@pytest.fixture(params=[16, 64])
def check(request):
    """Check a function with vectors of so many bytes, and give its kernels' names."""
    device = open_device("cpu")
    hardware = replace(device.hardware, vector_bytes=request.param, instructions=())
    return lambda function, *arrays: [
        step.kernel for step in agrees(function, device, *arrays, hardware=hardware).steps
    ]


def frame(rng, *shape):
    return rng.integers(0, 256, (1, *shape), np.uint8)


def test_channels_are_taken_apart_and_put_together(check, rng):
    def mixed(x):
        planes = [cast(indexing.select(x, 3, channel), F32) for channel in (2, 0, 1)]
        return copy(cast(apply(Fn.RINT, stack([planes[0] * 2 - 99, planes[1] / 2, planes[2]], -1)), U8))

    (name,) = check(mixed, frame(rng, 9, 75, 4))
    assert name.startswith("planar")


def test_floats_become_bytes_as_defined(check):
    x = np.float32([np.nan, -np.nan, np.inf, -np.inf, -0.5, -1e30, 0.5, 1.5, 2.5, 254.5, 255.5, 2**23, 2**31, 1e30])

    def converted(x):
        rounded = cast(apply(Fn.RINT, x), U8)
        return cast(x, U8), rounded, cast(rounded, F32), cast(apply(Fn.RINT, x), np.dtype(np.uint16))

    check(converted, x)


def test_a_colour_matrix_is_no_gemm(check, rng):
    matrix = constant(rng.standard_normal((3, 2), np.float32))
    (name,) = check(lambda x: matmul(cast(x, F32), matrix), frame(rng, 50, 67, 3))
    assert name.startswith(("planar", "pointwise"))


@pytest.mark.parametrize("width", [100, 360, 97], ids=["periodic", "enlarged", "gathered"])
def test_resizing_bytes(check, rng, width):
    def resized(x):
        return permute(resize_image(x, (60, width), "half_pixel", bilinear=True), (0, 3, 1, 2))

    check(resized, frame(rng, 40, 240, 3))


@pytest.mark.parametrize("kernel", [LINEAR, cubic()], ids=["linear", "cubic"])
def test_sampling_reaches_the_first_and_the_last_byte(check, rng, kernel):
    grid = rng.integers(-10, 11, (1, 3, 37, 2)).astype(np.float32) / 8
    check(lambda x, grid: sample_grid(x, grid, kernel, "zeros", True), frame(rng, 5, 9, 3), grid)


@pytest.mark.parametrize("weights", [np.outer([1, 2, 1], [1, 4, 6, 4, 1]) / 64, [[0, 1, 0], [1, -4, 1], [0, 1, 0]]])
def test_a_filter_is_one_kernel_from_bytes_to_bytes(check, rng, weights):
    filters = constant(np.float32([weights] * 3)[..., None])

    def filtered(x):
        y = convolve(cast(x, F32), filters, stride=[1, 1], padding=[(1, 1), (2, 2)], dilation=[1, 1], groups=3)
        return cast(apply(Fn.RINT, y), U8)

    assert len(check(filtered, frame(rng, 41, 141, 3))) == 1


def test_padding_around_costly_work(check, rng):
    x = rng.standard_normal((70, 150), np.float32)
    check(lambda x: pad(apply(Fn.TANH, x), [(3, 40), (37, 50)], 7), x)
    check(lambda x: indexing.pad(x * 2, [(3, 40), (37, 50)], "reflect"), x)
