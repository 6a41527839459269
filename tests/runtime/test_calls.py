"""The arguments of `run`: what is accepted, whose memory is used, and what is refused."""

import numpy as np
import pytest
from runtime.samples import assert_answer, assert_works, feed, layers

import fusewright as fw
from fusewright.devices.memory import aligned_bytes

GOOD = feed(6)
X, C = GOOD["x"], GOOD["c"]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(bytearray(b"." + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "fortran": np.asfortranarray,
    "backwards": lambda x: x[::-1].copy()[::-1],
    "padded": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
    "lists": np.ndarray.tolist,
    "read-only": read_only,
    "misaligned": misaligned,
    "subclass": lambda x: x.view(np.recarray),
}


def test_host_inputs_come_in_any_form(device):
    model = assert_works(layers(6, device=device), 6)
    for form in 2 * [*FORMS.values()]:  # what was converted once must be converted again
        assert_answer(model.run({"x": form(X), "c": form(C)})["y"], GOOD)


def test_out_comes_in_any_layout_and_earlier_results_stay(device):
    model = layers(6, device=device)
    first = model.run(GOOD)["y"]
    for form in (np.copy, *(FORMS[name] for name in ("fortran", "backwards", "padded", "misaligned"))):
        out, inputs = form(np.full((6, 40), np.nan, np.float32)), feed(6, 1)
        assert model.run(inputs, out={"y": out})["y"] is out
        assert_answer(out, inputs)
    assert_answer(first, GOOD)


def overlapping_rows():
    return np.lib.stride_tricks.as_strided(np.zeros(100, np.float32), (6, 40), (4, 4))


BAD_CALLS = {
    r"lacks \['c'\]": {"inputs": {"x": X}},
    r"unknown \['z'\]": {"inputs": GOOD | {"z": X}},
    r"lacks \['c'\] and has the unknown \['C'\]": {"inputs": {"x": X, "C": C}},
    "is a list; pass a dict": {"inputs": [X, C]},
    r"'x' has shape \[24\]; expected \['rows', 24\]": {"inputs": GOOD | {"x": X[0]}},
    r"'c' has shape \[6, 24\]": {"inputs": GOOD | {"c": X}},
    "'rows' is 6 in input 'x' but 5 in input 'c'": {"inputs": GOOD | {"c": C[1:]}},
    "'x': it is int64; expected float32": {"inputs": GOOD | {"x": X.astype(np.int64)}},
    "'x': it is complex64": {"inputs": GOOD | {"x": X.astype(np.complex64)}},
    "'x': it is object": {"inputs": GOOD | {"x": None}},
    "'x': it is <U4": {"inputs": GOOD | {"x": "text"}},
    "'x': it is not an array": {"inputs": GOOD | {"x": [[1.0], [1.0, 2.0]]}},
    "'x': its values do not fit float32": {"inputs": GOOD | {"x": X.astype(np.float64) * 1e300}},
    "'x': it has masked elements": {"inputs": GOOD | {"x": np.ma.masked_less(X, 0)}},
    r"out has the unknown \['z'\]": {"out": {"z": C.copy()}},
    r"out\['y'\] is float64\[6, 40\]; expected float32": {"out": {"y": np.zeros((6, 40))}},
    r"out\['y'\] is >f4": {"out": {"y": C.astype(">f4")}},
    r"out\['y'\] is float32\[5, 40\]": {"out": {"y": C[1:].copy()}},
    r"out\['y'\] overlaps input 'c'": {"out": {"y": C}},
    r"out\['y'\] must be a writable array": {"out": {"y": read_only(C)}},
    r"out\['y'\] must be a writable": {"out": {"y": C.tolist()}},
    "elements overlap": {"out": {"y": overlapping_rows()}},
}


def test_a_bad_call_is_explained_and_the_next_is_right(device):
    model = assert_works(layers(device=device), 6)
    for message, call in BAD_CALLS.items():
        with pytest.raises(fw.InputError, match=message):
            model.run(**{"inputs": GOOD} | call)
        assert_works(model, 6)


def test_names_reach_neither_kernels_nor_paths(device, folder):
    names = ["../../marker", '"); marker(); //', "@", "marker\n}\0{0}$x%s\udc80"]
    sketch = fw.Sketch()
    for name in names:
        sketch.output(name, fw.take(sketch.input(name, (f"size {name}",)), sketch.input(name * 2, (1,), "int32")))
    for model in (sketch.compile(device=device), sketch.compile(device=device)):
        for size in (3, 4):
            inputs = {name: np.arange(size, dtype=np.float32) for name in names} | {name * 2: [-1] for name in names}
            assert {name: y.item() for name, y in model.run(inputs).items()} == dict.fromkeys(names, size - 1)
            assert not any("marker" in kernel.name + kernel.source for kernel in model.plan(inputs=inputs).kernels)
    assert not any("marker" in path.name for path in folder.parent.parent.rglob("*"))


def test_integers_must_be_integers_that_fit():
    sketch = fw.Sketch()
    sketch.output("y", sketch.input("n", (2,), "int32") + 1)
    model = sketch.compile(device="cpu")
    assert model.run({"n": np.array([1, 2], np.uint64)})["y"].tolist() == [2, 3]
    for bad, message in [([1.0, 2.0], "expected int32"), ([1, 2**31], "do not fit"), ([1, 2**80], "do not fit")]:
        with pytest.raises(fw.InputError, match=message):
            model.run({"n": bad})


def test_an_index_out_of_range_is_reported(device):
    table, sketch = np.arange(40, dtype=np.float32).reshape(5, 8), fw.Sketch()
    sketch.output("y", fw.take(table, sketch.input("ids", (3,), "int64"), axis=0))
    model = sketch.compile(device=device)
    for bad in (5, -6, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(fw.InputError, match=r"out of range in take"):
            model.run({"ids": [0, bad, 1]})
        assert (model.run({"ids": [4, -5, -1]})["y"] == table[[4, 0, 4]]).all()


def test_two_outputs_may_interleave_but_not_overlap():
    sketch = fw.Sketch()
    x = sketch.input("x", (4,))
    sketch.output("a", x + 1), sketch.output("b", x * 2)
    model, both = sketch.compile(device="cpu"), np.zeros(8, np.float32)
    model.run({"x": [1, 2, 3, 4]}, out={"a": both[::2], "b": both[1::2]})
    assert both.tolist() == [2, 2, 3, 4, 4, 6, 5, 8]
    with pytest.raises(fw.InputError, match=r"out\['a'\] overlaps out\['b'\]"):
        model.run({"x": [1, 2, 3, 4]}, out={"a": both[:4], "b": both[3:7]})


def test_models_share_a_workspace():
    models = {rows: layers(rows) for rows in (6, 50)}
    needed = max(model.plan().workspace_bytes for model in models.values())
    memory = aligned_bytes(needed + 64)
    for rows, model in models.items():
        memory[:], inputs = 255, feed(rows)
        assert_answer(model.run(inputs, workspace=memory[:needed])["y"], inputs)
        assert (memory[:64] != 255).any() and (memory[model.plan().workspace_bytes :] == 255).all()
    refusals = {
        f"has {needed - 1} bytes; these inputs need {needed}": memory[: needed - 1],
        "misaligned": memory[1:],
        "contiguous 1-D uint8": np.zeros(2 * needed, np.uint8)[::2],
        "uint8 array": memory.view(np.int8),
        "overlaps input 'x'": inputs["x"].reshape(-1).view(np.uint8),
    }
    for message, workspace in refusals.items():
        with pytest.raises(fw.InputError, match=message):
            model.run(inputs, workspace=workspace)


def test_out_arrays_like_earlier_ones_are_still_checked(device):
    sketch = fw.Sketch()
    sketch.output("y", sketch.input("x", (4, 16)) * 2)
    model, x, frozen = sketch.compile(device=device), np.ones((4, 16), np.float32), np.ones((4, 16), np.float32)
    frozen.flags.writeable = False
    for order in "CCFF":
        x += 1
        y = np.zeros_like(x, order=order)
        assert model.run({"x": x}, out={"y": y})["y"] is y
        np.testing.assert_array_equal(y, x * 2)
    for bad in (x, x[...], frozen):
        with pytest.raises(fw.InputError):
            model.run({"x": x}, out={"y": bad})


def test_a_switch_must_be_true_or_false():
    with pytest.raises(fw.InputError, match="fuse must be True or False, not 'no'"):
        fw.jit(fw.relu, fuse="no")(np.ones(3, np.float32))
