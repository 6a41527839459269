"""How compiled modules behave. PyTorch itself is the reference."""

import copy
import gc
import weakref

import numpy as np
import pytest
from torch_modules import assert_close, assert_like_eager, compiled, torch

import fusewright as fw

nn = torch.nn
FREEZING = {"freezing": True}


def layer():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).eval()


def eager(module, x):
    return copy.deepcopy(module).cpu()(x.cpu())


def test_sizes_change_without_compiling_for_each(place, variants):
    assert_like_eager(place, layer(), *[(torch.randn(rows, 8),) for rows in range(33, 56)])
    assert len(variants) == 2 and len(variants[0].plan.steps) == 1


def test_a_lazily_negated_tensor_keeps_its_sign(place):
    ours, x = compiled(lambda x: x + 1), torch.randn(4, device=place)
    for given in (x, x, torch._neg_view(x), torch._neg_view(x), x):
        assert_close(ours(given), (given + 1).cpu())


def test_a_vector_is_added_to_a_product_with_joined_rows(place):
    arguments = torch.randn(6), torch.randn(2, 3, 4), torch.randn(4)
    assert_like_eager(place, lambda c, a, b: torch.addmv(c, a.reshape(6, 4), b), arguments)


@pytest.mark.parametrize("freezing", [False, True])
def test_a_module_never_runs_with_the_weights_of_another(place, freezing):
    class Lookup(nn.Embedding):
        def __init__(self, first):
            super().__init__(4, 3)
            self.register_buffer("first", torch.tensor([first]))

        def forward(self, ids):
            return super().forward(ids - self.first)

    modules = {first: Lookup(first).to(place) for first in (0, 100)}
    for first in (0, 0, 100, 0, 100, 0):
        ids = torch.tensor([first, first + 3], device=place)
        assert_close(compiled(modules[first], options={"freezing": freezing})(ids), modules[first](ids).cpu())


def test_numbers_as_arguments_and_results(place):
    def function(x, count, gain):
        return x[:, :count] * gain, x.shape[0] * 2, None

    ours = compiled(function)
    for rows, count, gain in [(3, 2, 0.5), (4, 3, 1.5), (5, 4, 2.5)]:
        x = torch.randn(rows, 6)
        assert_close(ours(x.to(place), count, gain), function(x, count, gain))


def swap_data(a, b):
    a.data, b.data = b.data, a.data


UPDATES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "one element through .data": lambda m: m[0].weight.data[3, 5].add_(1),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 3),
    "transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "swapped": lambda m: swap_data(m[0].bias, m[1].weight),
    "new parameter": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].bias + 1)),
    "buffer": lambda m: m[1].running_var.add_(1),
    "state dict": lambda m: m.load_state_dict(layer().state_dict()),
}


def test_updates_are_seen_by_every_graph(place):
    module, x = layer().to(place), torch.randn(4, 8, device=place)
    ours, other = compiled(module), compiled(lambda x: -module(x))
    for name, update in UPDATES.items():
        before, _ = ours(x), other(x)
        update(module)
        after, negated = ours(x), other(x)
        assert not torch.equal(before, after), name
        assert_close([after, -negated], [eager(module, x)] * 2)


def test_a_parameter_that_moves_within_its_storage_is_seen(place):
    module, x, both = layer().to(place), torch.randn(4, 8, device=place), torch.randn(2, 8, 8, device=place)
    ours = compiled(module)
    for weight in both:
        module[0].weight.data = weight
        assert_close(ours(x), eager(module, x))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("options", [{}, {"groups": 4, "bias": False}])
def test_a_batch_norm_after_a_convolution(place, kind, options):
    norm = nn.BatchNorm1d(4) if kind is nn.Conv1d else nn.BatchNorm2d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    x = torch.randn(2, 4, 7) if kind is nn.Conv1d else torch.randn(2, 4, 7, 5)
    for settings in ({}, FREEZING):
        assert_like_eager(place, nn.Sequential(kind(4, 4, 3, **options), norm).eval(), (x,), options=settings)


def test_updates_to_borrowed_memory_and_inference_tensors_are_seen(rng):
    with torch.inference_mode():
        module, x, memory = layer(), torch.randn(4, 8), rng.normal(size=(8, 8)).astype(np.float32)
        module[0].weight = nn.Parameter(torch.from_numpy(memory))
        (ours := compiled(module))(x)
        memory[3, 5] *= -1.5
        assert_close(ours(x), module(x))
        module[0].bias.add_(1)
        assert_close(ours(x), module(x))


@pytest.mark.parametrize("freezing", [False, True])
def test_the_module_is_left_as_it_was_found(place, freezing):
    module, x = layer().to(place), torch.randn(4, 8, device=place)
    facts = [(p.data_ptr(), p._version, p.stride()) for p in module.parameters()]
    compiled(module, options={"freezing": freezing})(x)
    assert facts == [(p.data_ptr(), p._version, p.stride()) for p in module.parameters()]
    assert not any(map(torch._C._is_cow_tensor, module.parameters()))
    module[0].weight.untyped_storage().resize_(0)
    torch.utils.swap_tensors(module[0].bias, nn.Parameter(torch.ones(8, device=place)))


def test_only_freezing_packs_weights(place, variants):
    module, x = layer().to(place), torch.randn(4, 8, device=place)
    live, frozen, before = compiled(module), compiled(module, options=FREEZING), eager(module, x)
    assert_close([live(x), frozen(x)], [before] * 2)
    module[0].bias.add_(1)
    assert_close([live(x), frozen(x)], [eager(module, x), before])
    assert [(len(loaded.plan.inputs), bool(loaded.weights)) for loaded in variants] == [(7, False), (1, True)]


@pytest.mark.parametrize("freezing", [False, True])
def test_a_new_type_of_the_weights_is_never_overlooked(place, freezing):
    module, ids = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 3)).to(place), torch.tensor([1, 4], device=place)
    (ours := compiled(module, options={"freezing": freezing}))(ids)
    module.double()
    if freezing and torch.__version__ < "2.13":
        with pytest.raises(fw.InputError, match="new type"):
            ours(ids)
        torch.compiler.reset()
    assert_close(ours(ids), eager(module, ids))


def test_freezing_leaves_other_static_tensors_and_written_buffers_alone(place):
    counter, table = Counter().to(place), torch.zeros(3, device=place)
    torch._dynamo.mark_static_address(table)
    ours = compiled(lambda x: counter(x)[1] + table, options=FREEZING)
    for step in (1, 2):
        table.fill_(10 * step)
        assert ours(torch.ones(1, 3, device=place)).tolist() == [12 * step] * 3


def test_modules_of_one_shape_keep_their_own_weights(place, variants):
    modules, x = [layer().to(place) for _ in range(4)], torch.randn(4, 8, device=place)
    ours = compiled(lambda module, x: module(x), options=FREEZING)
    for module in modules * 2:
        assert_close(ours(module, x), eager(module, x))
    assert [len(loaded.plan.inputs) for loaded in variants] == [1] * 4
    packed = [weakref.ref(loaded) for loaded in variants]
    del modules, module, variants[:]
    gc.collect()
    assert not any(reference() for reference in packed)


def test_like_inputs_at_any_address(place):
    ours, x = compiled(lambda x: x * 2), torch.randn(64)
    own = x.to(place)
    for start in [*range(6)] * 2:
        assert_close(ours(own[start : start + 40]), x[start : start + 40] * 2)


def test_the_graphs_of_one_module_share_its_weights(place, variants):
    assert_like_eager(place, nn.Linear(64, 64), (torch.randn(20, 64),), (torch.randn(24, 64),), options=FREEZING)
    first, second = (loaded.weights for loaded in variants)
    assert first and set(first) == set(second)


class Attention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, self.mask)


def test_a_constant_mask_is_kept_only_if_it_hides_something(place, variants):
    for visible in (7, 6):
        mask = nn.Buffer(torch.arange(7).expand(7, 7) < visible)
        assert_like_eager(place, Attention(mask), (torch.randn(2, 3, 7, 16),), options=FREEZING)
    assert [bool(loaded.weights) for loaded in variants] == [False, True]


def test_a_result_is_freed_as_soon_as_it_is_dropped():
    ours = compiled(layer())
    ours(torch.randn(4, 8))
    result = weakref.ref(ours(torch.randn(4, 8)))
    assert result() is None


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.sum(0)
        x.mul_(2)
        return x[1:].T, self.total * 2


def test_mutation_and_aliasing(place, variants):
    ours, theirs = compiled(Counter().to(place)), Counter()
    for rows in (2, 3, 4, 4):
        x = torch.randn(rows, 3)
        own = x.to(place, copy=True)
        view, total = ours(own)
        assert_close((view, total, own), (*theirs(x), x))
        assert view.data_ptr() == own[1:].data_ptr()
    assert len(variants) == 2


def test_effects_of_a_graph_that_computes_all_its_results(place):
    def changing(x):
        return x.add_(1) * 2

    def switching(x):
        torch.set_grad_enabled(True)
        return x * 2

    x = torch.ones(3, device=place)
    assert compiled(changing)(x).tolist() == [4] * 3 and x.tolist() == [2] * 3
    assert compiled(switching)(x).tolist() == [4] * 3 and torch.is_grad_enabled()


def test_layouts_are_kept_and_nothing_is_copied(place, monkeypatch):
    from fusewright.runtime.dispatcher import Dispatcher

    seen, binding = [], Dispatcher.binding
    monkeypatch.setattr(
        Dispatcher, "binding", lambda self, arrays, *rest: seen.extend(arrays) or binding(self, arrays, *rest)
    )
    module, x = nn.Conv2d(3, 5, 3), torch.randn(2, 3, 6, 7).to(memory_format=torch.channels_last)
    expected, own = module(x), x.to(place)
    found = compiled(module.to(place))(own)
    assert_close(found, expected)
    assert found.stride() == expected.stride()
    addresses = {array.ctypes.data if place == "cpu" else array.memory for array in seen}
    assert addresses == {x.data_ptr() for x in (own, *module.parameters())}


def test_strided_and_empty_inputs(place):
    ours, x = compiled(lambda x: x.cos() + 1), torch.randn(6, 8)
    for part in (lambda x: x[1::2, 3:], lambda x: x[:1].expand(3, 8), lambda x: x[:0]) * 2:
        assert_close(ours(part(x.to(place))), part(x).cos() + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_modules(place, dtype):
    module, x = layer().to(dtype), torch.randn(4, 8).to(dtype)
    expected = copy.deepcopy(module).float()(x.float())
    found = compiled(module.to(place))(x.to(place))
    assert found.dtype == dtype and (found.cpu() - expected).norm() < 1e-2 * expected.norm()


def test_work_is_ordered_on_the_current_stream(gpu):
    module, x = layer().cuda(), torch.zeros(64, 8, device="cuda")
    (ours := compiled(module))(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for fill in (1, 2):  # the first also makes what this stream needs
            torch.cuda._sleep(100_000_000)
            found = ours(x.fill_(fill)) * 1
            x.zero_()
        assert_close(found, eager(module, torch.full((64, 8), 2.0)))


def captured(function, *arguments):
    gc.collect()  # freeing an earlier test's model would wait for the GPU, which ends a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, function(*arguments)


@pytest.mark.parametrize("freezing", [False, True])
def test_a_cuda_graph_replays_a_call_between_other_work(gpu, freezing):
    module, x = nn.Sequential(layer(), nn.Softmax(0), layer()).cuda(), torch.randn(300, 8, device="cuda")
    (ours := compiled(module, options={"freezing": freezing}))(x)
    graph, y = captured(lambda: ours(ours(x * 2)) + 1)
    ours = None
    torch.compiler.reset()
    gc.collect()
    for _ in range(3):
        x.normal_()
        module[2][0].bias.add_(0 if freezing else 0.25)
        graph.replay()
        assert_close(y, module(module(x * 2)).cpu() + 1)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_refuses_what_a_replay_could_not_do(gpu):
    module, x, gain = layer().cuda(), torch.randn(4, 8, device="cuda"), torch.tensor(2.0)
    (ours := compiled(module, options=FREEZING))(x), (scaled := compiled(lambda x, gain: x * gain))(x, gain)
    module[0].bias = nn.Parameter(module[0].bias + 1)
    with pytest.raises(fw.UnsupportedError, match="weights cannot be packed"):
        captured(ours, x)
    with pytest.raises(fw.UnsupportedError, match="all on the GPU"):
        captured(scaled, x, gain)
    assert_close(ours(x), eager(module, x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.linalg.eigvalsh(x), r"(?s)_linalg_eigh.*torch\.compiler\.disable.*test_backend\.py"),
        (nn.Dropout(), r"\.eval\(\)"),
    ],
)
def test_unsupported_operators_are_named(function, words):
    with pytest.raises(fw.UnsupportedError, match=words):
        compiled(function)(torch.eye(4))


def test_a_bad_index_is_reported_by_the_next_call_at_the_latest(place):
    ours = compiled(nn.Embedding(4, 3).to(place))
    with pytest.raises(fw.InputError, match="out of range in embedding"):
        for index in (4, 0):
            ours(torch.tensor([1, index], device=place)).cpu()


def test_options(variants):
    assert_like_eager("cpu", layer(), (torch.randn(4, 8),), options={"fuse": False})
    assert len(variants[0].plan.steps) > 1
    with pytest.raises(Exception, match="there is no option 'device'"):
        compiled(lambda x: x + 1, options={"device": "cuda"})(torch.ones(1))
    with pytest.raises(Exception, match="freezing must be True or False"):
        compiled(lambda x: x + 1, options={"freezing": "no"})(torch.ones(1))


WRITES = {
    "index_copy_": lambda cache, new, where, start: cache.index_copy_(2, where, new),
    "indices": lambda cache, new, where, start: cache.__setitem__((slice(None), slice(None), where), new),
    "slice": lambda cache, new, where, start: cache[:, :, start : start + 2].copy_(new),
    "select": lambda cache, new, where, start: cache.select(2, start).copy_(new[:, :, 0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_is_written_in_place(place, variants, write):
    def step(cache, new, where, start):
        write(cache, new * 2, where, start)
        return nn.functional.scaled_dot_product_attention(new, cache, cache), cache[0]

    ours, theirs = compiled(step), torch.randn(2, 3, 20, 8)
    own = theirs.to(place, copy=True)
    for start in (2, 4, 17):
        new, where = torch.randn(2, 3, 2, 8), torch.tensor([start, start + 1])
        found = ours(own, new.to(place), where.to(place), start)
        assert_close((found, own), (step(theirs, new, where, start), theirs))
        assert found[1].data_ptr() == own.data_ptr()
    assert all((6, 20, 8) in [tensor.shape for tensor in loaded.plan.outputs.values()] for loaded in variants)


def test_a_cache_keeps_what_is_still_to_be_read_and_survives_a_bad_index():
    def exchange(cache, where):
        old = cache * 1
        cache.index_copy_(0, where, cache[:1] + 10)
        return old

    cache = torch.arange(3.0)
    assert compiled(exchange)(cache, torch.tensor([1])).tolist() == [0, 1, 2] and cache.tolist() == [0, 10, 2]
    with pytest.raises(fw.InputError, match="out of range"):
        compiled(lambda cache, where: cache.index_copy_(0, where, torch.ones(1)))(cache, torch.tensor([3]))
    assert cache.tolist() == [0, 10, 2]


def test_an_offset_into_a_written_slice_is_refused(place):
    def function(x):
        x.add_(100)
        return x.as_strided((2,), (1,), 3) * 2

    ours, x = compiled(function), torch.arange(10.0, device=place)
    assert ours(x[:6]).tolist() == [206, 208]
    with pytest.raises(fw.UnsupportedError, match="pass the whole tensor"):
        ours(x[2:8])
