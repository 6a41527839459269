"""`explain --html`, in a real browser."""

import shutil

import numpy as np
import onnx
import pytest
from onnx_models import parsed

import fusewright as fw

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
