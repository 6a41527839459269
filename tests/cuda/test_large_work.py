"""The persistent schedules and 8-bit floats, against PyTorch in float32. They run only on an NVIDIA GPU."""

import pytest
from turns import take_turns

torch = pytest.importorskip("torch")
F = torch.nn.functional
REPEATS = 1000


@pytest.fixture(autouse=True)
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these schedules are for sm_90")
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        yield


class Layer(torch.nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.names = function, [f"weight{number}" for number in range(len(weights))]
        for name, weight in zip(self.names, weights):
            self.register_parameter(name, torch.nn.Parameter(weight))

    def forward(self, *inputs):
        return self.function(*inputs, *[getattr(self, name) for name in self.names])


def normal(*shape, scale=1.0, dtype=torch.float16):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def compiled(layer, dynamic=False, **options):
    torch.compiler.reset()
    return torch.compile(layer, backend="fusewright", fullgraph=True, dynamic=dynamic, options=options)


def check(run, layer, inputs, tolerance=1.5e-3):
    wide = (x.float() if x.is_floating_point() else x for x in (*inputs, *layer.parameters()))
    found, expected = run(*inputs), layer.function(*wide)
    assert (found - expected).norm() < tolerance * (8 if found.dtype == torch.bfloat16 else 1) * expected.norm()
    assert not sum((run(*inputs) != found).any() for _ in range(REPEATS))


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("sizes", [(9001, 200, 520), (40000, 64, 136), (4100, 1088, 1300), (5000, 328, 1152)])
def test_gemms(monkeypatch, tmp_path, freezing, sizes):
    rows, depth, columns = sizes
    dtype = torch.bfloat16 if depth == 328 else torch.float16
    weights = normal(columns, depth, scale=depth**-0.5, dtype=dtype), normal(columns, dtype=dtype)
    layer = Layer(lambda x, c, w, b: F.gelu(F.linear(x, w, b)) + c, *weights)
    inputs = normal(rows, depth, dtype=dtype), normal(rows, columns, dtype=dtype)
    for _ in take_turns(monkeypatch, tmp_path, "persistent_gemm", 4):
        check(compiled(layer, freezing=freezing), layer, inputs)


@pytest.mark.parametrize(
    ("image", "filters", "settings"),
    [
        ((5, 64, 61, 47), (200, 3, 3), {"padding": 1}),
        ((9, 128, 50, 71), (136, 2, 5), {"padding": (3, 1), "stride": (2, 1), "dilation": (2, 3)}),
        ((7, 192, 45, 38), (96, 1, 1), {"stride": (1, 3)}),
        ((6, 40, 53, 49), (128, 3, 3), {"padding": 1}),  # The producer's threads copy so few channels.
        ((2, 640, 9, 11), (330, 3, 3), {"padding": 1}),  # K is split.
    ],
)
def test_convolutions(monkeypatch, tmp_path, image, filters, settings):
    layer = Layer(
        lambda x, w: F.silu(F.conv2d(x, w, **settings)), normal(filters[0], image[1], *filters[1:], scale=0.05)
    )
    x = normal(*image).contiguous(memory_format=torch.channels_last)
    for _ in take_turns(monkeypatch, tmp_path, "persistent_gemm", 3):
        check(compiled(layer, freezing=True), layer, [x])


def windowed(q, k, v):
    places = torch.arange(q.shape[2], device="cuda")
    return F.scaled_dot_product_attention(q, k, v, (places[:, None] - places).abs() <= 70)


def padded(q, k, v, lengths, fill=-torch.inf):
    places = torch.arange(k.shape[2], device="cuda")
    hidden = (places >= lengths[:, None]) | (places == 200)
    return F.scaled_dot_product_attention(q, k, v, torch.where(hidden, fill, 0).to(q.dtype)[:, None, None])


def widened(q, k, v, bias):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, bias)


ATTENTIONS = {
    "plain": F.scaled_dot_product_attention,
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :3], v[:, :3], is_causal=True, enable_gqa=True),
    "windowed": windowed,
    "padded": padded,
    "softly padded": lambda *x: padded(*x, fill=-1e4),
    "biased": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias[None]),
    "widened": widened,
    "steep": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=64),
}


@pytest.mark.parametrize(
    ("kind", "length", "width"),
    [
        *(("plain", 333, width) for width in (40, 64, 160, 256)),
        *((kind, length, width) for kind in list(ATTENTIONS)[1:] for length, width in ((1000, 64), (777, 128))),
    ],
)
def test_attention(monkeypatch, tmp_path, kind, length, width):
    dtype = torch.bfloat16 if length == 777 and kind != "steep" else torch.float16
    inputs = [normal(7, length, 6, width, dtype=dtype).transpose(1, 2) for _ in range(3)]
    if "padded" in kind:
        inputs.append(torch.tensor([length, 1, 0, 128, 129, 500, 199], device="cuda"))
    inputs += [normal(6, length, length, dtype=dtype)] * (kind in ("biased", "widened"))
    layer = Layer(ATTENTIONS[kind])
    for _ in take_turns(monkeypatch, tmp_path, "persistent_flash_attention", 3):
        check(compiled(layer), layer, inputs)


def block(x, qkv, out):
    q, k, v = F.linear(x, qkv).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
    return F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2), out)


@pytest.mark.parametrize("kind", ["persistent_gemm", "persistent_flash_attention"])
def test_tensor_maps_follow_open_sizes(monkeypatch, tmp_path, kind):
    layer = Layer(block, normal(768, 256, scale=0.06), normal(256, 256, scale=0.06))
    for _ in take_turns(monkeypatch, tmp_path, kind, 1):
        run = compiled(layer, dynamic=True, freezing=True)
        for batch, length in (9, 700), (5, 1301), (2, 3), (9, 701):
            check(run, layer, [normal(batch, length, 256)], 3e-3)


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("kind", ["persistent_gemm", "wgmma_gemm", "mma_gemm"])
def test_float8_keeps_the_precision_of_rows_of_any_size(monkeypatch, tmp_path, kind, freezing):
    shapes = (1040, 528), (520, 1040), (64, 520)
    layer = Layer(
        lambda x, a, b, c: F.linear(F.linear(F.relu(F.linear(x, a)), b), c), *(normal(*s, scale=0.04) for s in shapes)
    )
    x = normal(3001, 528) * torch.logspace(-2, 3, 3001, device="cuda")[:, None].half()
    expected = layer.function(x.float(), *(w.float() for w in layer.parameters()))
    for _ in take_turns(monkeypatch, tmp_path, kind, 2):
        errors = (compiled(layer, freezing=freezing, precision="float8")(x) - expected).norm(dim=1) / expected.norm(
            dim=1
        )
        assert 0.01 < errors.min() <= errors.max() < 0.1  # Four roundings to 4 bits make about 5%.
