"""`explain --html`, in a real browser."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_models import parsed

import fusewright as fw
from fusewright.cli.floors import Sample, doubts_about, timing_of

BLOCKS = 300


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def report(browser, cli, tmp_path):
    """Opens a model's page, which must raise no error and ask for no other file."""
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}), []

    def show(*arguments):
        assert cli("explain", *arguments, "--html", "page.html").status == 0
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: "page.html" in request.url or trouble.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not trouble


def test_selecting_a_kernel_shows_its_details(report, layers):
    page = report(layers, "--no-fuse")
    kernels = fw.load(layers, device="cpu", fuse=False).plan({"x": (1, 8)}).kernels
    assert page.locator("#graph .kernel").count() == len(kernels) == 5
    assert page.locator("#graph .flow").count() == 6 and page.locator("figure [class^=tensor]").count() == 4
    page.click("#kernel2 .number")
    details = page.locator("#details2")
    details.wait_for()
    assert all(words in details.inner_text() for words in ("Tanh", "squash", "float32", "floor", kernels[2].reason))
    assert details.locator("pre").text_content().strip() == kernels[2].source.strip()
    details.get_by_text("kernel 1", exact=True).click()
    page.locator("#details1").wait_for()
    assert not details.is_visible()


def test_names_are_only_text(report, tmp_path):
    name = "</pre></script><img src=x> \"' $title &amp;"
    model = parsed("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    onnx.save(model, tmp_path / "<b>.onnx")
    page = report("<b>.onnx")
    assert page.locator("img, b").count() == 0
    assert name in page.text_content("h1") and name in page.text_content("#details0")


def test_a_large_model_stays_legible_and_searchable(report, tmp_path):
    block = "m{0} = MatMul(x{0}, w) r{0} = Relu(m{0}) [block{0}] x{1} = Add(r{0}, x{0})"
    body = " ".join(block.format(n, n + 1) for n in range(BLOCKS))
    text = f"(float[4, 8] x0) => (float[4, 8] x{BLOCKS}) {{ {body} }}"
    onnx.save(parsed(text, w=-np.eye(8, dtype=np.float32)), tmp_path / "deep.onnx")
    page = report("deep.onnx")
    assert page.evaluate("graph.scrollWidth <= graph.clientWidth")
    page.fill("input", "block271")
    page.press("input", "Enter")
    page.locator("section.selected", has_text="block271").wait_for()
    box = page.locator(".kernel.selected").bounding_box()
    assert 0 < box["y"] < 900 and box["height"] > 20


@pytest.fixture
def attention(tmp_path, rng):
    """Projections that merge, and a node for each fate."""
    text = """(float[n, 16] x, bool flag) => (float[n, n] y, int64[1, m] places) {
        [query] q = MatMul(x, wq)  [query_bias] qb = Add(q, bias)  [key] k = MatMul(x, wk)
        [query_bias_2] kb = Add(k, bias)
        [turn] kt = Transpose(kb)  [scores] s = MatMul(qb, kt)  [same] y = Identity(s)  [idle] nothing = Exp(x)
        [measure] shape = Shape(x)  [double] twice = Add(bias, bias)  [lift] r = Expand(twice, shape)
        [shift] t = Add(x, r)  [total] u = Einsum<equation = "ij->j">(t)  [find] found = NonZero(u)
        [negate] places = Neg(found)
    }"""
    weights = {name: rng.normal(size=(16, 16)).astype(np.float32) for name in ("wq", "wk")}
    onnx.save(parsed(text, bias=np.ones(16, np.float32), **weights), tmp_path / "attention.onnx")
    return "attention.onnx", "--shape", "n=8"


def test_every_node_input_and_output_is_found(report, attention):
    page = report(*attention)
    fates = {"query": "in kernel", "query_bias": "in kernel", "find": "in kernel", "idle": "dropped", "same": "folded"}
    fates |= {"measure": "from the sizes", "double": "constants", "x": "read by kernel", "places": "written by kernel"}
    for name, fate in fates.items():
        page.fill("input", name)
        first = page.locator("#results li").first
        assert first.locator("mark").inner_text() == name and fate in first.inner_text()
    page.fill("input", "query_bias")
    assert page.inner_text("output").startswith("2 found")
    page.press("input", "Enter")
    assert page.locator("section.selected tr.marked").inner_text().split() == ["Add", "query_bias"]
    page.fill("input", "kb")
    assert "query_bias_2" in page.inner_text("#results")
    page.fill("input", "nothing")
    assert "idle" in page.inner_text("#results") and page.inner_text("output") == "1 found; Enter shows it"


def test_the_overview_gives_time_and_memory_and_the_details_name_things(report, attention):
    page = report(*attention)
    assert "inputs were random" in page.inner_text("#overview")
    memory = {row.split("\t")[1]: row.split("\t")[0] for row in page.locator("#memory tr").all_inner_texts()}
    assert memory["weights"].endswith("KiB") and (memory["inputs"], memory["outputs"]) == ("513 B", "384 B")
    assert "wq, wk" in page.locator("#largest tr").nth(1).inner_text()
    shares = [float(cell[:-1]) for cell in page.locator("#slowest td:nth-child(3)").all_inner_texts()]
    assert shares == sorted(shares, reverse=True) and sum(shares) <= 100.5
    texts = page.locator("section[id^=details] dl").all_text_contents()
    assert sum("output " in text for text in texts) == 2
    assert any("MatMul 'scores'" in text and "MatMul 'query' (merged" in text for text in texts)


def test_floors_hold_when_the_probes_were_slow_and_noise_is_reported(layers, feed):
    kernel = fw.load(layers, device="cpu").plan(inputs=feed()).kernels[0]
    probe, quick = Sample(replace(kernel, bytes=1 << 30), 1.0), Sample(kernel, 1e-9)
    for sample in (quick, Sample(kernel, 4e-9)):
        assert timing_of(sample, [probe, quick]).floor == pytest.approx(1e-9)
    assert not doubts_about([1, 1.05], 0.99) and "noisy" in doubts_about([1, 1.5], 0.99)[0]
    assert "busy" in doubts_about([1, 1], 0.4)[0]


def test_a_kernel_that_skips_zeros_has_no_floor(cli, tmp_path, rng):
    text = "(float[1, 256, 14, 14] x) => (float[1, 256, 14, 14] y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, w) }"
    onnx.save(parsed(text, w=rng.normal(size=(256, 256, 1, 1)).astype(np.float32)), tmp_path / "net.onnx")
    kernels = json.loads(cli("bench", "net.onnx", "--json", "--seconds", "0.01").out)["kernels"]
    assert all(0 < x["floor_ms"] <= x["ms"] for x in kernels if x["floor_ms"])
    assert None in [x["floor_ms"] for x in kernels]


@pytest.mark.parametrize("width", [375, 620, 960])
def test_narrow_windows_hide_nothing(report, attention, width):
    page = report(*attention)
    page.set_viewport_size({"width": width, "height": 700})
    nav, aside, timing = (page.locator(x).first.bounding_box() for x in ("nav", "aside", ".kernel .timing"))
    assert nav["x"] + nav["width"] <= aside["x"] or nav["y"] + nav["height"] <= aside["y"]
    assert timing["x"] + timing["width"] <= nav["width"] and page.locator(".kernel").first.inner_text().endswith("s")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && graph.scrollWidth <= graph.clientWidth")


def test_keys_and_the_way_back(report, layers):
    page = report(layers, "--no-fuse")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.type") == "search"
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    page.locator("#details1").wait_for()
    assert page.evaluate("document.activeElement.id") == "kernel1"
    assert page.evaluate("pane.scrollTop = 20, pane.scrollTop") == 20
    page.locator("figure a").nth(2).click()
    page.locator("#details2").wait_for()
    assert page.evaluate("[pane.scrollTop, getComputedStyle(document.activeElement).outlineStyle]") == [0, "none"]
    page.click("#details2 .back")
    page.locator("#overview").wait_for()


def test_many_inputs_leave_room(report, tmp_path):
    names = [f"past_key_values_{n}_decoder" for n in range(65)]
    text = f"({', '.join(f'float[2] {name}' for name in names)}) => (float[2] y) {{ y = Sum({', '.join(names)}) }}"
    onnx.save(parsed(text), tmp_path / "wide.onnx")
    page = report("wide.onnx")
    assert page.locator("header").bounding_box()["height"] < 300 and "62 more" in page.inner_text("h1")
