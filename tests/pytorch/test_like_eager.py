"""What results are besides their values: views, strides, gradients and errors. Each scenario runs eagerly too."""

import pytest
from torch_modules import assert_close, assert_like_eager, compiled, moved, torch

import fusewright as fw

nn, F = torch.nn, torch.nn.functional


def layouts(tensors):
    """For each tensor: the first that shares its storage, its offset and its strides."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [(storages.index(own), x.storage_offset(), x.stride()) for own, x in zip(storages, tensors)]


def channels_last(*shape, place):
    return torch.randn(shape, device=place).contiguous(memory_format=torch.channels_last)


def test_results_share_memory_and_have_strides_as_in_eager(place):
    def function(x):
        y, z, w = x * 2, x.sin(), x.cos()
        row = y[0]
        y.add_(1)
        views = (
            y,
            row,
            y.mT,
            y[:, 1:, ::2],
            *z.chunk(2, 1),
            F.dropout(z, training=False),
            w.diagonal(1, 2, 3),
            w.sum(0).expand(2, -1, -1, -1),
        )
        return *views, y.clone(), x[1:], x.roll(1, 2), x.mean((2, 3), keepdim=True), (x + 1).permute(3, 0, 1, 2)

    ours = compiled(function)
    for batch in (2, 3, 4):
        x = channels_last(batch, 4, 3, 5, place=place)
        found, expected = ours(x), function(x)
        assert_close(found, moved(expected, "cpu"))
        assert layouts((x, *found)) == layouts((x, *expected))


def test_a_write_after_a_graph_break_reaches_every_view(place):
    def function(x):
        whole = x.exp()
        left, right = whole[:, :3], whole[:, 1:]
        torch._dynamo.graph_break()
        left.mul_(10)
        return whole, right + 1

    x = torch.randn(2, 4)
    assert_close(torch.compile(function, backend="fusewright")(x.to(place)), function(x))


def test_as_strided_reads_the_memory_that_eager_does(place):
    def function(x, part):
        rolled, sliced = x.roll(1, 2), (x * 2)[:, :, 1:]
        written = x + 1
        written.as_strided((4,), (3,), 2).zero_()
        strided = rolled.as_strided((6, 3), (3, 1)), sliced.as_strided((5,), (2,)), part.as_strided((4,), (2,))
        return [y + 1 for y in strided], written, rolled.contiguous().as_strided((7,), (2,), 1) * 2

    ours, memory = compiled(function), torch.randn(20, device=place)
    for start, width in [(0, 3), (5, 3), (5, 4), (5, 5)]:
        x = channels_last(1, 3, 2, width, place=place)
        assert_close(ours(x, memory[start:][:3]), moved(function(x, memory[start:][:3]), "cpu"))


def test_arguments_may_overlap_in_another_way_on_each_call(place):
    def function(a, b):
        a.add_(1)
        return a * b

    ours = compiled(function)
    for first, second, size in [(0, 4, 4), (0, 1, 4), (2, 1, 4), (0, 4, 4), (0, 1, 5), (0, 5, 5), (3, 3, 5)]:
        own, theirs = torch.arange(10.0, device=place), torch.arange(10.0)
        found, expected = (f(x[first:][:size], x[second:][:size]) for f, x in ((ours, own), (function, theirs)))
        assert_close((found, own), (expected, theirs))


def test_results_require_gradients_where_eager_ones_do(place):
    def function(x):
        with torch.no_grad():
            hidden = module(x)
        return hidden, module(x), module(x).detach(), x * 2, module(x).argmax(), module.weight.detach(), module.weight.T

    module, x = nn.Linear(3, 3).to(place), torch.randn(2, 3, device=place)
    with torch.enable_grad():
        found = compiled(function)(x)
        assert torch.is_grad_enabled() and [y.requires_grad for y in found] == [y.requires_grad for y in function(x)]
        with pytest.raises(fw.UnsupportedError, match="computes no gradients"):
            found[1].add_(1).sum().backward()


def test_a_write_never_gives_a_wrong_gradient(place):
    x, weight = torch.ones(3, device=place), torch.ones(3, device=place, requires_grad=True)
    with torch.enable_grad():
        for written in (x.clone(), x * weight):
            compiled(lambda y: y.mul_(weight * 3).sum().detach())(written)
            assert written.tolist() == [3] * 3
            with pytest.raises(fw.UnsupportedError, match="computes no gradients"):
                written.sum().backward()


@pytest.mark.parametrize("mode", [False, True])
def test_the_gradient_mode_is_left_as_the_function_sets_it(mode):
    def function(x):
        torch.set_grad_enabled(mode)
        return x * 2

    with torch.set_grad_enabled(not mode):
        assert compiled(function)(torch.ones(1, requires_grad=True)).requires_grad == torch.is_grad_enabled() == mode


def test_comparisons_and_numbers_promote_as_in_eager(place):
    def function(half, tenth, small, large):
        floats = tenth < half, half <= tenth, tenth.double() == half.float(), half == 0.1, large == 2.0**24
        return floats, small < 300, small == large[0], small > -1, small + 300, (half > 0).any(dim=())

    half, small = torch.tensor([0.1, 0.2]).bfloat16(), torch.tensor([255, 1], dtype=torch.uint8)
    assert_like_eager(place, function, (half, torch.tensor(0.1), small, torch.tensor([2**24 + 1])))


def test_bytes_are_resized_with_pytorchs_rounding():
    def function(x):
        return [F.interpolate(x, (5, 13), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]

    assert_like_eager("cpu", function, (torch.randint(2, (1, 3, 11, 7), dtype=torch.uint8) * 255,))


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x[:, None]),
    "gather": lambda x, i: x.gather(0, i),
    "index_select": lambda x, i: x.index_select(0, i),
    "scatter": lambda x, i: x.scatter(0, i, 5),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "nll_loss": lambda x, i: F.nll_loss(x[None], i),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_negative_index_is_an_error_where_it_is_in_eager(lookup):
    ours, x = compiled(lookup), torch.arange(3.0)
    assert_close(ours(x, torch.tensor([2])), lookup(x, torch.tensor([2])))
    with pytest.raises((IndexError, RuntimeError)):
        lookup(x, torch.tensor([-1]))
    with pytest.raises(fw.InputError, match="out of range"):
        ours(x, torch.tensor([-1]))


def test_a_negative_index_counts_from_the_end_where_it_does_in_eager(place):
    def function(x, i):
        return x[i], x.take(i), x.index_fill(0, i, 7), x.index_put((i,), x[:1]), x.put(i, x[:1])

    assert_like_eager(place, function, (torch.arange(3.0), torch.tensor([-1])))


def test_an_assertion_on_elements_is_kept():
    def function(x):
        torch._assert_async((x > 0).all(), "it must be positive")
        return x.log()

    assert compiled(function)(torch.ones(2)).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="it must be positive"):
        compiled(function)(-torch.ones(2))


def test_an_integer_division_by_zero_is_an_error():
    ours, x = compiled(lambda a, b: a % (b - 1)), torch.tensor([7, 9])
    assert ours(x, torch.tensor([3, 5])).tolist() == [1, 1]
    with pytest.raises(fw.InputError, match="by zero"):
        ours(x, torch.tensor([3, 1]))
    by_number = compiled(lambda a, n: a // n, dynamic=True)
    assert by_number(x, 3).tolist() == [2, 3]
    with pytest.raises(fw.InputError, match="by zero"):
        by_number(x, 0)


def test_a_histogram_of_halves_does_not_overflow_and_needs_a_finite_range():
    ours, x = compiled(lambda x: torch.histc(x, 100)), torch.arange(0, 1000, 37).half()
    assert torch.equal(ours(x), torch.histc(x.float(), 100).half())
    with pytest.raises(RuntimeError, match="not finite"):
        ours(x / 0)


def test_repeats_must_add_up_to_the_output_size():
    ours, x = compiled(lambda x, repeats: x.repeat_interleave(repeats, output_size=4)), torch.arange(3)
    assert ours(x, torch.tensor([1, 0, 3])).tolist() == [0, 2, 2, 2]
    with pytest.raises(RuntimeError, match="do not add up"):
        ours(x, torch.tensor([1, 1, 3]))


def test_a_result_may_be_a_view_of_arguments_that_overlap():
    def function(a, b):
        a.add_(10)
        return b[:2], a.view(2, 3)[1]

    x, y = torch.arange(8.0), torch.arange(8.0)
    results, expected = compiled(function)(x[1:7], x[4:]), function(y[1:7], y[4:])
    torch.testing.assert_close((results, x), (expected, y))
    assert [r.data_ptr() - x.data_ptr() for r in results] == [e.data_ptr() - y.data_ptr() for e in expected]


@pytest.mark.parametrize("outer", [False, True])
def test_results_of_a_block_have_its_inference_mode(outer):
    def function(x):
        with torch.inference_mode(not outer):
            y, row = x * 2, x[0]
        return y, y[1], row, x + 1

    x = torch.randn(2, 3)
    with torch.inference_mode(outer):
        found, expected = compiled(function)(x), function(x)
    assert [y.is_inference() for y in found] == [y.is_inference() for y in expected]
    assert layouts(found) == layouts(expected) and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_single_number_is_rounded_where_eager_rounds_it(place, dtype):
    def function(x, near, far):
        return x - near, near - x, x - far, x - 1.0042, 1.0042 - x, x % near

    x, number = torch.linspace(0.98, 1.02, 9, device=place).to(dtype), torch.tensor(1.0042)
    arguments = x, number.to(place, copy=True), number
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=0.01, atol=0)


def test_distances_in_an_empty_batch(place):
    a, b = torch.ones(1, 4, 5, device=place), torch.ones(0, 3, 5, device=place)
    assert compiled(lambda a, b: torch.cdist(a, b, torch.inf))(a, b).shape == (0, 4, 3)


def test_a_block_in_inference_mode_may_be_broken_and_have_parameters():
    layer, x = nn.Linear(3, 2), torch.randn(2, 3)

    def function(x):
        with torch.inference_mode():
            y = layer(x)
            torch._dynamo.graph_break()
            z = y + layer(x)
        return y, z, layer(x)

    found, expected = torch.compile(function, backend="fusewright")(x), function(x)
    assert [(y.is_inference(), y.requires_grad) for y in found] == [
        (y.is_inference(), y.requires_grad) for y in expected
    ]
    torch.testing.assert_close(found, expected)


def test_nonzero_static_fills_a_result_as_long_as_its_input(place):
    x = torch.tensor([0.0, 1, 0, 0, 2], device=place)
    assert compiled(lambda x: torch.nonzero_static(x, size=5))(x).flatten().tolist() == [1, 4, -1, -1, -1]


def test_padding_and_logic_keep_eagers_strides(place):
    def function(x, a, b):
        return nn.ReflectionPad2d(1)(x), F.pad(x, (1, 0, 2, 1), "replicate"), torch.logical_or(a, b)

    arguments = (
        channels_last(2, 3, 4, 5, place=place),
        *(torch.randn(s, device=place).permute(2, 1, 0) for s in [(5, 1, 4), (5, 3, 1)]),
    )
    found, expected = compiled(function)(*arguments), function(*arguments)
    assert layouts(found) == layouts(expected) and all(map(torch.equal, found, expected))
