import pickle
import random
from collections import deque
from dataclasses import make_dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import references
from numpy.testing import assert_allclose, assert_array_equal

import fusewright as fw
from fusewright.frontends.sketch import captured


def test_attention(device, rng):
    @fw.jit(device=device)
    def attend(q, k, v):
        return fw.softmax(q @ k.mT * 0.125) @ v

    q, k, v = rng.normal(size=(3, 2, 20, 16)).astype(np.float32)
    assert_allclose(attend(q, k, v=v), references.softmax(q @ k.mT * 0.125) @ v, atol=1e-5)
    assert len(attend.model(q, k, v).plan().kernels) == 1


def test_it_is_traced_once_for_each_signature():
    traced = []

    @fw.jit(device="cpu")
    def scaled(x, factor):
        traced.append(factor)
        return x * factor

    x = np.int32([1, 2])
    for factor in (1, 1.0, True, 0.0, -0.0) * 2:
        found, expected = scaled(x, factor), (x * factor).astype(np.float32 if type(factor) is float else np.int32)
        assert found.dtype == expected.dtype and found.tobytes() == expected.tobytes()
    assert scaled(np.float64(x), 1).dtype == np.float64
    assert len(traced) == 6


def test_arguments_and_results_may_be_nested():
    @fw.jit(device="cpu")
    def step(state, *, change):
        return {"sum": state["a"][0] + change, "rest": [state["a"][1], "label"]}

    a, b = np.float32([1]), np.float32([2])
    result = step({"a": (a, b)}, change=b)
    assert result["sum"] == 3 and result["rest"] == [2, "label"]


def test_sizes_that_change_share_one_model(rng):
    weights = rng.normal(size=(4, 4))

    def heads(xp, x):
        batch, length, _ = x.shape
        split = xp.reshape(x, (batch * length, 2, 4)) @ weights
        return xp.reshape(split, (batch, length, 8))[:, : length - 1] / length

    compiled, models = fw.jit(lambda x: heads(fw, x), device="cpu"), set()
    for length in range(17, 40):
        x = rng.normal(size=(3, length, 8)).astype(np.float32)
        assert_allclose(compiled(x), heads(np, x), atol=1e-6)
        models.add(compiled.model(x))
    assert sum(model.compilations for model in models) <= 3


def test_a_function_may_use_sizes_in_any_way():
    def odd(xp, x):
        n = len(x)
        return xp.roll(x, n // 2 if n != 6 else 1) * (n**0.5 if n > 7 else n) + np.arange(n * (n == 5) + (n != 5))

    compiled = fw.jit(lambda x: odd(fw, x), device="cpu")
    for n in (2, 4, 8, 6, 5, 3, 9, 4):
        x = np.arange(n, dtype=np.float32)
        assert_allclose(compiled(x), odd(np, x), rtol=1e-6)


def test_sizes_that_an_operator_needs_fixed_stay_so(rng):
    first = fw.jit(lambda x: fw.unstack(x)[0], device="cpu")
    convolve = fw.jit(fw.conv2d, device="cpu")
    for n in (3, 4, 5):
        x, w = rng.normal(size=(1, 2, 2, 6)).astype(np.float32), rng.normal(size=(n, 1, 1, 6)).astype(np.float32)
        assert_array_equal(first(w), w[0])
        (y,) = pickle.loads(pickle.dumps(convolve.model(x, w))).run({"x0": x, "x1": w}).values()
        assert_allclose(y, x @ w[:, 0, 0].T, atol=1e-5)


def test_compiled_functions_compose_and_bind():
    double = fw.jit(lambda x: x * 2, device="cpu")

    class Layer:
        offset = np.float32([1, 2])

        @fw.jit(device="cpu")
        def forward(self, x):
            return double(x) + self.offset

    assert_array_equal(Layer().forward(np.float32([3, 4])), [7, 10])


def test_torch_tensors_are_arrays():
    torch = pytest.importorskip("torch")
    assert_array_equal(fw.jit(fw.relu, device="cpu")(torch.tensor([-1.0, 2.0])), [0, 2])


def test_torch_parameters_and_sizes_are_constants():
    torch = pytest.importorskip("torch")
    layer, x, shape = torch.nn.Linear(3, 4), torch.randn(2, 3), torch.Size([8])
    compiled = fw.jit(lambda x, shape: fw.reshape(x @ layer.weight.T + layer.bias, shape), device="cpu")
    assert_allclose(compiled(x, shape), layer(x).detach().reshape(shape), atol=1e-6)


def test_any_real_number_is_a_number():
    x = np.float32([3, 6])
    assert_allclose(fw.jit(lambda x: x * Fraction(1, 3), device="cpu")(x), x / 3, rtol=1e-6)


def test_mistakes_are_named():
    for options in ({1}, make_dataclass("Frozen", ["w"], frozen=True)(np.ones(2))):
        with pytest.raises(fw.InputError, match="hashable"):
            fw.jit(lambda x, options: x, device="cpu")(np.ones(1), options)
    with pytest.raises(TypeError, match="options by keyword"):
        fw.jit("cpu")
    with pytest.raises(fw.ModelError, match="no sketch value"):
        fw.jit(lambda x: None, device="cpu")(np.ones(1))


def test_an_operator_is_no_method():
    with pytest.raises(AttributeError, match=r"write fw\.softmax\(x"):
        fw.jit(lambda x: x.softmax(), device="cpu")(np.ones(3, np.float32))


def test_changes_to_what_it_closes_over_are_seen():
    class Layer:
        def __init__(self):
            self.parts, self.unused = {"bias": np.zeros(2, np.float32)}, 0

        def shifted(self, x):
            return x + self.parts["bias"]

    def function(x, layer):
        traced.append(x)
        return layer.shifted(x * weights[::-1] * scale)

    compiled, layer, x = fw.jit(function, device="cpu"), Layer(), np.float32([1, 2])
    traced, weights, scale = [], np.float32([3, 4]), 1.0
    assert compiled(x, layer).tolist() == [4, 6]
    layer.unused += 1
    assert compiled(x, layer).tolist() == [4, 6] and len(traced) == 1
    weights[0] = 5
    assert compiled(x, layer).tolist() == [4, 10]
    scale = 2.0
    assert compiled(x, layer).tolist() == [8, 20]
    layer.parts["bias"] = np.float32([1, 1])
    assert compiled(x, layer).tolist() == [9, 21]


def test_a_write_through_any_view_of_a_large_array_is_seen():
    memory = np.ones((1 << 9, 1 << 9), np.float32)
    weights, other = np.broadcast_to(memory.T, (2, *memory.shape)), memory.reshape(-1)
    compiled, x = fw.jit(lambda x: x + weights[1, -2:, -1], device="cpu"), np.float32([1, 2])
    assert compiled(x).tolist() == [2, 3]
    other[-1] = 7
    assert compiled(x).tolist() == [2, 9]


def test_a_large_read_only_array_is_not_read_until_it_is_writeable_again(monkeypatch):
    weights = np.ones(1 << 17, np.float32)
    weights.flags.writeable = False
    compiled, x = fw.jit(lambda x: x + weights[-2:], device="cpu"), np.float32([1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(captured, "_fingerprint", None)
        assert compiled(x).tolist() == compiled(x).tolist() == [2, 3]
    weights.flags.writeable = True
    weights[-1] = 7
    assert compiled(x).tolist() == [2, 9]


def test_changes_to_torch_parameters_are_seen():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    compiled = fw.jit(lambda x: x + layer[0].bias, device="cpu")
    for number in (1, 2):
        layer[0].bias.data.fill_(number)
        assert compiled(x).tolist() == [1 + number] * 2


def test_state_cannot_be_kept_outside_the_function():
    class Counter:
        total = np.zeros(2, np.float32)

        @fw.jit(device="cpu")
        def add(self, x):
            self.total = self.total + x
            return self.total

    with pytest.raises(fw.ModelError, match="return the value"):
        Counter().add(np.float32([1, 2]))


@pytest.mark.parametrize(
    "keep",
    [
        lambda state, x: state.table.update(h=x),
        lambda state, x: state.rows.append(x),
        lambda state, x: state.recent.append(x),
        lambda state, x: state.table.update(pair=(x, x)),
    ],
)
def test_state_cannot_be_kept_in_a_container_either(keep):
    state = SimpleNamespace(table={}, rows=[], recent=deque())
    with pytest.raises(fw.ModelError, match="return the value"):
        fw.jit(lambda x: keep(state, x + 1) or x, device="cpu")(np.ones(2))


def test_a_list_that_is_read_is_state_and_no_log():
    rows = []
    with pytest.raises(fw.ModelError, match="return the value"):
        fw.jit(lambda x: rows.append(x) or sum(rows), device="cpu")(np.ones(2))


def test_state_that_needs_no_sketch_values_advances():
    def oscillator():
        state = SimpleNamespace(steps=0, time=0.0, phase=np.zeros(2), gain=np.ones(2))

        def step(x):
            state.steps += 1
            state.time += 0.5
            state.phase = state.phase + 1
            state.gain *= 2
            return x * state.gain + state.phase + state.time * state.steps

        return step

    plain, compiled = oscillator(), fw.jit(oscillator(), device="cpu")
    for _ in range(3):
        assert_array_equal(compiled(np.ones(2)), plain(np.ones(2)))


def test_state_in_containers_advances():
    def counters():
        table, cell, history, nested = {"n": 0}, [0], [], SimpleNamespace(parts=[{"n": 0}], log=[])

        def step(x):
            table["n"] += 1
            cell[0] += 10
            history.append("called")
            nested.parts[0]["n"] += 1000
            nested.log.append("called")
            return x * (table["n"] + cell[0] + 100 * len(history) + nested.parts[0]["n"])

        return step

    plain, compiled = counters(), fw.jit(counters(), device="cpu")
    for _ in range(3):
        assert_array_equal(compiled(np.ones(2)), plain(np.ones(2)))


def test_a_log_and_a_memo_cost_no_trace_in_each_call():
    owner, memo = SimpleNamespace(log=[]), {}

    @fw.jit(device="cpu")
    def scaled(x):
        owner.log.append("traced")
        return x * memo.setdefault("gain", 3)

    assert [scaled(np.ones(1))[0] for _ in range(5)] == [3] * 5 and len(owner.log) == 2


def test_a_counter_that_only_counts_costs_no_trace():
    traces = 0

    @fw.jit(device="cpu")
    def double(x):
        nonlocal traces
        traces += 1
        return x * 2

    assert [double(np.ones(n)).sum() for n in (1, 2, 1, 2)] == [2, 4, 2, 4] and traces == 2


def test_changes_to_a_deque_or_a_set_are_seen():
    gains, names, x = deque([2]), {"a"}, np.ones(2)
    scaled = fw.jit(lambda x: x * gains[-1] + len(names), device="cpu")
    assert scaled(x)[0] == 3
    gains.append(5)
    assert scaled(x)[0] == 6
    names.add("b")
    assert scaled(x)[0] == 7


def test_pythons_random_numbers_are_refused():
    with pytest.raises(fw.ModelError, match="random numbers"):
        fw.jit(lambda x: x * random.random(), device="cpu")(np.ones(2))


def test_a_constant_result_is_new_in_each_call():
    pair = fw.jit(lambda x: (x + 1, np.zeros(2)), device="cpu")
    pair(np.ones(2))[1][:] = 7
    assert not pair(np.ones(2))[1].any()


@pytest.mark.parametrize("slots", [False, True])
def test_values_cannot_be_returned_inside_an_object(slots):
    Result = make_dataclass("Result", ["y"], slots=slots)
    with pytest.raises(fw.ModelError, match="inside a Result"):
        fw.jit(lambda x: (x, int, "name", Result(x * 2)), device="cpu")(np.ones(2))


def test_a_generator_made_inside_needs_a_seed():
    noisy, x = fw.jit(lambda x, seed: x + np.random.default_rng(seed).random(2), device="cpu"), np.zeros(2)
    np.testing.assert_array_equal(noisy(x, 1), np.random.default_rng(1).random(2))
    with pytest.raises(fw.ModelError, match="draws random numbers"):
        noisy(x, None)
