import numpy as np
import pytest
from pictures import figure
from references import FULL
from tflite_models import Tensor, build, run_litert

import fusewright as fw
from fusewright.frontends.tflite.source import TfliteSource
from fusewright.graph import placeholder

X = Tensor(np.zeros((1, 5, 5, 2), np.int8), True, 0.5, 3)
WEIGHTS, BIAS = Tensor(np.ones((2, 3, 3, 2), np.int8), False, [0.1, 0.2]), Tensor(np.int32([1, 2]), False, [0.05, 0.1])
CONVOLUTION = build("CONV_2D", [X, WEIGHTS, BIAS], [X], "Conv2D", strideH=1, strideW=1)


def test_inputs_state_their_quantization():
    (info,) = fw.load(CONVOLUTION, device="cpu").inputs.values()
    assert (info.shape, info.dtype, info.quantization.scale, info.quantization.zero_point) == (
        (1, 5, 5, 2),
        "int8",
        0.5,
        3,
    )


def test_what_is_not_implemented_is_refused_by_name():
    with pytest.raises(fw.UnsupportedError, match="UNIDIRECTIONAL_SEQUENCE_LSTM"):
        fw.load(build("UNIDIRECTIONAL_SEQUENCE_LSTM", [X], [X]), device="cpu")
    with pytest.raises(fw.UnsupportedError, match="COMPLEX64"):
        fw.load(build("ABS", [Tensor(np.zeros(2, np.complex64), True)], [X]), device="cpu")


def test_an_operator_needs_all_its_operands():
    with pytest.raises(fw.ModelError, match="ADD 't1' has wrong operands"):
        fw.load(build("ADD", [X], [X]), device="cpu")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_file_raises_only_our_errors(rng):
    original = np.frombuffer(CONVOLUTION, np.uint8)
    damaged = [original[:length] for length in range(0, len(original), 5)]
    for place in range(len(original)):
        damaged.append(original.copy())
        damaged[-1][place] = rng.choice([0, 1, 2, 127, 128, 255])
    refused = 0
    for data in damaged:
        try:
            source = TfliteSource(data)
            sizes = {name: tuple(2 if isinstance(n, str) else n for n in x.shape) for name, x in source.inputs.items()}
            source.trace({name: placeholder(name, sizes[name], x.dtype) for name, x in source.inputs.items()})
        except fw.Error:
            refused += 1
    assert refused > len(damaged) // 4


def test_movenet_finds_the_pose_that_litert_finds(device, shared):
    if device.startswith("opencl") and not FULL:
        pytest.skip("PoCL takes half a minute to build it; set FUSEWRIGHT_FULL_TESTS=1")
    path = shared / "data/movenet_lightning_int8.tflite"
    model = fw.load(path, device=device)
    assert len(model.plan().kernels) <= 90
    (found,) = model.run(dict.fromkeys(model.inputs, figure())).values()
    (expected,) = run_litert(path.read_bytes(), [figure()], "AUTO")
    confident = expected[..., 2] > 0.5
    assert confident.sum() >= 8
    assert abs(found - expected)[confident][:, :2].max() <= 0.025
