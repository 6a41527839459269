"""Arrays of other libraries as arguments. pyopencl's are in tests/runtime."""

import numpy as np
import pytest
from onnx_models import assert_same, reference_session

import fusewright as fw


@pytest.fixture
def case(layers, feed):
    inputs = feed(6)
    return inputs, reference_session(layers).run(None, inputs)[0]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def torch_on_gpu(cuda, torch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


def test_torch_tensors_on_the_host(torch, layers, case, device):
    (inputs, expected), model = case, fw.load(layers, device=device)
    x = torch.tensor(inputs["x"].T.copy(), requires_grad=True).T
    tensors = {"x": x, "c": torch.tensor(inputs["c"], dtype=torch.float64)}
    assert_same(model.run(tensors)["y"], expected)
    own = torch.zeros(4, 6).T
    assert model.run(tensors, out={"y": own})["y"] is own
    assert_same(own.numpy(), expected)


def test_torch_tensors_without_elements_to_share(torch, layers, case):
    (inputs, _), model = case, fw.load(layers, device="cpu")
    for x in (torch.ones(6, 8, device="meta"), list(torch.ones(6, 8, requires_grad=True))):
        with pytest.raises(fw.InputError, match="input 'x'"):
            model.run(inputs | {"x": x})


def test_a_shape_is_a_tuple(layers):
    with pytest.raises(fw.InputError, match="shape of input 'x' is 3"):
        fw.load(layers, device="cpu").plan({"x": 3})


def test_bfloat16_from_torch(torch):
    x = torch.randn(5).bfloat16()
    assert fw.jit(device="cpu")(lambda x: x * 2)(x).astype(np.float32).tolist() == (x * 2).tolist()


def test_torch_tensors_stay_on_cuda(torch_on_gpu, layers, case):
    torch, (inputs, expected), model = torch_on_gpu, case, fw.load(layers, device="cuda")
    wide = torch.zeros(6, 17, device="cuda")
    wide[:, 1::2] = torch.tensor(inputs["x"])
    y = torch.from_dlpack(model.run({"x": wide[:, 1::2], "c": inputs["c"]})["y"])
    assert y.is_cuda
    assert_same(y.cpu().numpy(), expected)
    with pytest.raises(fw.InputError, match="on a GPU"):
        fw.load(layers, device="cpu").run({"x": wide[:, :8], "c": inputs["c"]})


def test_a_torch_stream_orders_the_work_on_cuda(torch_on_gpu, layers, case):
    torch, (inputs, expected), model = torch_on_gpu, case, fw.load(layers, device="cuda")
    ready = {name: torch.tensor(x, device="cuda") for name, x in inputs.items()}
    own, stream = torch.zeros(6, 4, device="cuda"), torch.cuda.Stream()
    model.run(ready, out={"y": own}, stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late = {name: torch.zeros_like(x) for name, x in ready.items()}
        torch.cuda._sleep(100_000_000)
        model.run({name: x.copy_(ready[name]) for name, x in late.items()}, out={"y": own.zero_()}, stream=stream)
        assert_same(own.cpu().numpy(), expected)


def test_cupy_arrays_stay_on_cuda(cupy, layers, case):
    (inputs, expected), model = case, fw.load(layers, device="cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = {"x": cupy.asarray(inputs["x"], order="F"), "c": cupy.asarray(inputs["c"][::-1].copy())[::-1]}
        assert_same(cupy.from_dlpack(model.run(arrays, stream=stream)["y"]).get(), expected)
        own = cupy.empty((6, 4), "float32")
        model.run(arrays, out={"y": own}, stream=stream)
        assert_same(own.get(), expected)
