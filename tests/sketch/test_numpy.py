"""The same function, run by NumPy on arrays and traced. Most cases go through the graph's reference evaluator, which
leaves time for many; the last tests compile."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import fusewright as fw
from fusewright.api.effects import Effects
from fusewright.frontends.sketch.arguments import leaves
from fusewright.frontends.sketch.numpy_api.ufuncs import UFUNCS
from fusewright.graph import constant
from fusewright.graph.evaluate import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
TYPES = "bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"


def evaluated(function):
    def call(*args):
        effects = Effects(sketch := fw.Sketch(), function, args, {})
        results = sketch.record().trace({f"x{n}": constant(x.copy()) for n, x in enumerate(args)})
        return effects.apply(dict(zip(results, map(np.array, evaluate(list(results.values()))))), list(args), args)

    return call


def agree(function, *args, run=evaluated):
    """The results, and the arguments afterwards."""
    theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
    expected, found = leaves([function(*theirs), theirs]), leaves([run(function)(*ours), ours])
    for want, got in zip(map(np.asarray, expected), map(np.asarray, found), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            tolerance = 20 * float(np.finfo(want.dtype).eps)
            assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want[np.isfinite(want)]).max(initial=1))
        else:
            assert_array_equal(got, want)


def sample(shape, dtype, seed=0):
    numbers = np.random.default_rng(seed).uniform(-4 * (np.dtype(dtype).kind != "u"), 4, shape)
    return np.asarray(numbers > 0 if dtype == "bool" else numbers).astype(dtype)


EXPRESSIONS = """
x.astype(np.int32); x.astype("float16"); x.reshape(2, -1); x.reshape((-1,)); x.reshape(6, 4, order="F"); x.ravel()
x.transpose(); x.transpose(1, 0); x.T.flatten(); x.swapaxes(0, 1); x[None].squeeze(); x.copy(); x.nbytes + x; x.sum()
x.sum(0, keepdims=True); x.sum(dtype=np.float32); x.prod(0); x.max(1); x.min(initial=1); x.mean(); x.mean((0, 1))
x.std(ddof=1); x.var(0); x.argmax(); x.argmin(1); x.any(0); x.all(); x.clip(1, 2); x.clip(max=1.5); x.round(1)
x.cumsum(); x.cumprod(1); x.argsort(kind="stable"); x.repeat(2, 0); x.repeat([1, 0, 2, 1], 0); x.take([1, -1], 1)
x.take([7, 99], mode="wrap"); x.dot(y.T); x.diagonal(1); x.trace(); x.view(f"u{x.itemsize}"); np.exp(x); np.sqrt(x)
np.maximum(x, 0.5); np.add(x, v); np.multiply.outer(v, v); np.add.reduce(x); np.power(x, 2)
np.maximum.accumulate(x, axis=1); np.divide(x, 3); np.where(x > 1, x, 0.5); np.where(x > 1, 1, 0); np.clip(x, -1, v)
np.select([x > 2, x > 1], [x, y], 7); np.concatenate([x, np.ones((1, 6))]); np.concatenate((x, y), axis=None)
np.stack([x, y], -1); np.hstack([v, 1]); np.vstack([x, v]); np.dstack([x, y]); np.column_stack([v, x.T])
np.append(v, [1, 2]); np.split(x, 3, 1); np.split(x, [1, 3]); np.array_split(x, 4, axis=-1); np.hsplit(x, 2)
np.unstack(x, axis=1); np.pad(x, 1); np.pad(x, ((1, 0), (2, 3)), "reflect"); np.pad(x, (1, 2), constant_values=(3, 4))
np.pad(v, 2, mode="wrap"); np.pad(x, 2, constant_values=1.5); np.flip(x); np.fliplr(x); np.rot90(x, 3); np.roll(x, 2, 1)
np.roll(x, (1, -2), (0, 1)); np.tile(v, (2, 2)); np.moveaxis(x[None], 0, -1); np.expand_dims(x, (0, 2))
np.atleast_3d(v); np.broadcast_to(v, (2, 6)); np.diag(v, -1); np.diag(x); np.tril(x, 1); np.triu(v)
np.meshgrid(v, v[:2]); np.delete(x, [0, 2], 1); np.zeros_like(x); np.full_like(x, 2.5, shape=3); np.ones_like(v, bool)
np.array([v, v], like=x); np.lib.stride_tricks.sliding_window_view(x, (2, 3)); np.einsum("ij,kj->ik", x, y)
np.einsum("ij,j", x, v); np.einsum("ii", x[:, :4]); np.dot(v, v); np.inner(x, y); np.outer(v, x)
np.tensordot(x, y, (1, 1)); np.matmul(x, v); np.vdot(x, y); np.kron(x, v); np.cross(x[:, :3], y[:, 3:])
np.dot(x, np.stack([y.T, x.T])); np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True); np.linalg.norm(v, 1)
np.linalg.norm(x, np.inf); np.linalg.norm(x, 1); np.linalg.norm(x, 3, 0); np.convolve(v, v[:4], "same")
np.convolve(v[:2], v); np.correlate(v, v[:3]); np.correlate(v[:2], v, "same"); np.sort(x, None); np.median(x, 0)
np.percentile(x, [10, 75], 1); np.quantile(x, 0.3, keepdims=True); np.ptp(x, 1); np.average(x, 1, v * v + 1)
np.count_nonzero(x, 0); np.diff(x, prepend=0); np.gradient(x, 2); np.cov(x); np.corrcoef(x); np.sum(x, where=y > 1)
np.nanmean(np.where(x > 2, np.nan, x), 0); np.nanmax(np.where(x > 0, np.nan, x), 0)
np.nanstd(np.where(x > 2, np.nan, x)); np.nan_to_num(np.divide(x, y)); np.isclose(x, y, atol=1); np.allclose(x, x)
np.array_equal(x, y); np.isin(x, [1, 2]); np.polyval([1, 2, 3], x); np.sinc(x); np.searchsorted(np.sort(v), x)
np.searchsorted([0, 1, 1, 2], x, "right"); np.digitize(x, [0, 2]); np.interp(x, [0, 1, 3], [5, 2, 4])
np.take_along_axis(x, x.argsort(kind="stable")[:, :2], 1); x[[0, 2], 1:]; x[np.array([True, False, True, True])]
x[x > 1].sum(); x[x > 1].mean(); np.max(x[x > 1]); (x[x > 1] * y[x > 1]).sum(); x[x[:, 0] > 0].std(axis=0); divmod(x, 2)
x.flat[3:9]; x.imag; np.insert(v, -1, 2); np.insert(x, 1, v[:4], 1); np.insert(x, 4, y, 0); np.block([[x, y], [v, v]])
np.choose(x.argmax(0) % 2, [v, 1]); np.unravel_index(x.argmax(), x.shape); np.nanargmin(np.where(x < 1, np.nan, x))
np.trapezoid(x, axis=0); np.trapezoid(x, v); np.linalg.matrix_power(x[:, :4], 3); np.cov(x[0], v)
np.corrcoef(x, y, rowvar=False); np.tensordot(x, y, np.int64(2)); x[x[:, 0] > 0].size; divmod(7, x * x + 1)
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_an_expression_has_numpys_value_and_type(expression):
    function = eval(f"lambda x, y, v: {expression}")
    for dtype in ("float32", "int32", "uint8"):
        agree(function, sample((4, 6), dtype), sample((4, 6), dtype, 1), sample(6, dtype, 2))


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@settings(seeded, max_examples=12)
@given(types=st.tuples(st.sampled_from(TYPES), st.sampled_from([*TYPES, 2, 1.5])))
def test_a_ufunc_promotes_as_numpy_does(ufunc, types):
    given = [sample((3, 3), kind, n) if isinstance(kind, str) else kind for n, kind in enumerate(types)][: ufunc.nin]
    operands, numbers = ([x for x in given if isinstance(x, np.ndarray) == wanted] for wanted in (True, False))
    try:
        expected = ufunc(*given)
    except (TypeError, ValueError):
        return
    if not (ufunc.signature and expected.dtype == bool):
        operands = [x + (x == 0) for x in operands] if ufunc is np.reciprocal else operands
        agree(lambda *xs: ufunc(*xs, *numbers), *operands)


STATEMENTS = """
x[1:3, ::2] = 7 | x[:, -1] = v[:4] | x[::-2] = v | x[...] = y[None] | x[1, 2] = y.sum() | x[None, 1:] = x[:-1]
x[x > 1] = 0 | x[x > 1] *= 2 | x[y > 1] = y[y > 1] + 1 | x[x[:, 0] > 0] = v | x[:, v > 1] = 1 | x[x[:, 0] > 0, 2] = 1
x[[0, 2, 0]] = y[:3] | x[[0, 2, 0], [1, 1, 1]] += 1 | x[np.arange(4), y.argmax(1)] = 9
x[np.eye(4, 6, dtype=bool)] = v[:4] | x[1:] += x[:-1] | x[0], x[1] = x[1], x[0] | x[[0, 1]] = x[[1, 0]] | x[0] = 2.75
x.T[0] *= 2 | x.reshape(-1)[::5] = 1 | r = x; r += 1 | r = x[0]; x += 1 | r = x[0, 0]; x += 1
r = x.sum(); s = r; s += 1 | r = x.copy(); r *= 2 | r = x.astype(x.dtype); r += 1
r = x.astype(x.dtype, copy=False); r += 1 | r = x.flatten(); x += 1 | r = x[[0]]; r += 1 | r = x.diagonal(); x += 1
r = np.split(x, 2); r[1] += 1 | r = [row.fill(n) or row for n, row in enumerate(x)] | r = (x + 1).T.reshape(-1); r += 1
np.add(x, y, out=x) | np.maximum(x, y, out=y, where=x > 1) | np.clip(x, 1, 2, out=x) | np.sum(y, 0, out=v) | x.sort()
np.add.at(v, [0, 0, 1], 1) | np.maximum.at(x, (y.argmax(0), 1), v) | np.copyto(x, v, where=y > 1)
np.fill_diagonal(x, 5) | np.put_along_axis(x, y.argmax(1, keepdims=True), 8, 1) | r = copy.copy(x); r += 1
r = +x; r += 1 | x[2:2] = 1 | np.add.at(v, np.arange(6) > 2, 1)
x.T.flat[::5] += 1 | r = x.flat[:2]; x += 1
"""


def as_function(statement):
    exec(f"def function(x, y, v):\n r = 0\n {statement}\n return r, x[0]", scope := {"np": np, "copy": copy})
    return scope["function"]


@pytest.mark.parametrize("statement", STATEMENTS.strip().replace("\n", " | ").split(" | "))
def test_a_statement_changes_what_it_changes_in_numpy(statement):
    for dtype in ("float32", "int64"):
        agree(as_function(statement), sample((4, 6), dtype), sample((4, 6), dtype, 1), sample(6, dtype, 2))


def steps_for(x):
    """Ways to derive a value from x, which may or may not be views, and ways to change it."""
    keys = arrays.basic_indices(x.shape, allow_newaxis=True)
    axes = st.integers(0, max(x.ndim - 1, 0))
    plain = np.ravel, np.squeeze, np.copy, np.negative, np.zeros_like, np.flip, lambda a: a.copy(), lambda a: a * 1
    options = [
        st.sampled_from([*plain, lambda a: a.reshape(-1), lambda a: a.reshape(a.shape[::-1])]),
        st.permutations(range(x.ndim)).map(lambda order: lambda a: a.transpose(order)),
        keys.map(lambda key: lambda a: a[key]),
        st.integers(1, 99).map(lambda n: lambda a: a.__iadd__(n) if hasattr(a, "__iadd__") else a + n),
    ]
    if x.ndim:
        options.append(keys.map(lambda key: lambda a: a.__setitem__(key, np.flip(a[key]) * 2) or a))
        options.append(axes.map(lambda axis: lambda a: np.concatenate([a, a[...]], axis)))
        options.append(axes.map(lambda axis: lambda a: a.sum(axis)))
    if x.size and x.ndim:
        options.append(axes.map(lambda axis: lambda a: a[(*[slice(None)] * axis, [0, -1])]))
    return st.one_of(options)


@settings(seeded, max_examples=400)
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=4), st.sampled_from("CF"))
def test_any_mix_of_views_and_changes_agrees_or_is_refused(data, shape, order):
    x = np.arange(np.prod(shape)).reshape(shape).copy(order)
    program, values = [], [x.copy(order)]
    for _ in range(data.draw(st.integers(2, 7))):
        source = data.draw(st.integers(0, len(values) - 1))
        program.append((source, data.draw(steps_for(values[source]))))
        values.append(program[-1][1](values[source]))

    def function(x):
        values = [x]
        for source, step in program:
            values.append(step(values[source]))
        return values

    try:
        agree(function, x)
    except fw.ModelError as error:
        assert "may or may not be a view" in str(error)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("r = x[x > 0]", "fw.where"),
        ("x[x > 0] = y[y > 0]", "same mask"),
        ("r = np.nonzero(x)", "fw.top_k"),
        ("r = np.unique(x)", "np.sort"),
        ("r = np.linalg.inv(x)", "outside"),
        ("r = np.fft.rfft(x)", "complex"),
        ("r = np.asarray(x)", "fw.asarray"),
        ("r = np.array([v, v])", "np.stack"),
        ("r = np.arange(9)[x.argmax()]", r"fw.asarray\(table\)"),
        ("r = np.zeros(6); r += v", "fw.zeros"),
        ("r = np.zeros(6); r[0] = v.sum()", "fw.zeros"),
        ("r = x if x.sum() > 0 else y", "fw.where"),
        ("r = x.item()", "no elements"),
        ("r = ['cat', 'dog'][x.argmax()]", "use it outside"),
        ("r = range(x.argmax())", "a count"),
        ("r = f'{x.sum():.2f}'", "no elements"),
        ("r = x[np.array(True)]", "fw.where"),
        ("r = v[x.argmax() :]", "fw.crop"),
        ("r = np.pad(x, 1, 'median')", "reflect"),
        ("r = np.sort(x, order='a')", "takes only"),
        ("r = x.astype(int); r /= 2", "in place"),
        ("v += x", "in place"),
        ("np.broadcast_to(v, (2, 6))[0] = 1", "read-only"),
        ("x.T.reshape(-1)[0] = 1", "copy"),
        ("r = x + np.random.normal(size=6)", "random numbers"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(statement, advice):
    with pytest.raises(fw.Error, match=advice):
        fw.jit(as_function(statement), device="cpu")(*(sample(shape, "float32") for shape in ((4, 6), (4, 6), 6)))


def test_squeezing_needs_to_know_the_sizes():
    with pytest.raises(fw.ModelError, match="give `axis`"):
        fw.Sketch().input("x", ("n", 1)).squeeze()


def test_operators_keep_their_types_on_either_side_of_an_array():
    x, w = fw.Sketch().input("x", (2, 2)), np.eye(2)
    assert {y.dtype for y in (w @ x, x @ w, w * x, x * w, np.float64(2) - x)} == {np.dtype("float32")}


def test_numpy_code_compiles(device):
    def function(image, weights):
        x = np.pad(image.astype(np.float32), ((1, 1), (1, 1), (0, 0)), "edge")
        x[1:-1:2, ::-3] += 8
        x /= np.linalg.norm(x, axis=-1, keepdims=True) + 1
        left, right = np.split(np.einsum("hwc,cd->hwd", x, weights), 2, axis=-1)
        left[left < 0] *= 0.25
        weights[[0, 2], 1] = right.max()
        return np.concatenate([np.exp(left), right.clip(0, 1)]).mean(0)

    compiled = fw.jit(function, device=device)
    for width in (5, 6, 7):
        agree(function, sample((4, width, 3), "uint8"), sample((3, 8), "float32"), run=lambda _: compiled)


def test_an_argument_that_is_changed_must_be_its_own_and_writable():
    @fw.jit(device="cpu")
    def step(a, b):
        a += b

    x = np.ones(8, np.float32)
    step(x[::2], x[1::2])
    assert x.tolist() == [2, 1] * 4
    with pytest.raises(fw.InputError, match="shares memory"):
        step(x[:4], x[2:6])
    with pytest.raises(fw.InputError, match="read-only"):
        step(np.broadcast_to(x[:1], 4), x[4:])


def test_lists_and_dicts_among_the_arguments_change_too():
    def function(batch, log):
        batch["y"] = batch.pop("x") * 2
        log.append(batch["y"] + 1)

    ones = np.ones(2, np.float32)
    agree(function, {"x": ones, "z": ones * 3}, [ones * 5], run=fw.jit(device="cpu"))


def test_an_output_of_a_sketch_is_what_the_value_held_then():
    sketch = fw.Sketch()
    x = sketch.output("before", sketch.input("x", ("n", 2)))
    x[1:, 0] += 1
    sketch.output("after", np.split(x, 2, axis=1)[0].sum())
    found = sketch.compile(device="cpu").run({"x": np.ones((3, 2))})
    assert (found["before"].sum(), found["after"]) == (6, 5)


@pytest.mark.parametrize("name", ["max", "min"])
def test_the_extreme_of_an_empty_selection_is_an_error(name):
    x = np.arange(6, dtype=np.float32)
    extreme = fw.jit(lambda x: getattr(x[x > 2], name)(), device="cpu")
    assert extreme(x) == getattr(x[x > 2], name)()
    with pytest.raises(fw.InputError, match="no_elements"):
        extreme(-x)
    assert fw.jit(lambda x: getattr(x[x > 2], name)(initial=7), device="cpu")(-x) == 7
