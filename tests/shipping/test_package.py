import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from runtime.samples import output_of, start

import fusewright as fw

ROOT = Path(__file__).parents[2]

# Stands for an installation without extras.
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "pyopencl", "cuda", "huggingface_hub", "onnxruntime"]))
import fusewright.cli
assert fusewright.__file__.startswith(sys.argv[1])
model = sys.argv[2]
commands = ["explain", model, "--html", "page.html"], ["run", model, "--device", "opencl"], ["run", "hf://a/b/c"]
print([fusewright.cli.main(command) for command in commands])
"""


def test_the_wheel_works_outside_the_checkout_without_extras(tmp_path, layers):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert (site / "fusewright/py.typed").exists()
    command = [sys.executable, "-c", WITHOUT_EXTRAS, site, layers]
    environment = os.environ | {"PYTHONPATH": str(site)}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.stdout.endswith("[0, 3, 2]\n"), finished.stderr
    assert "[opencl]" in finished.stderr and "[hub]" in finished.stderr


@pytest.mark.parametrize(("written", "revision"), [("v2", "v2"), ("refs/pr/3", "refs/pr/3"), ("a%2Fb", "a/b")])
def test_external_data_is_downloaded_with_its_model(layers, feed, tmp_path, monkeypatch, written, revision):
    hub = pytest.importorskip("huggingface_hub")
    remote, local, asked = tmp_path / "remote", tmp_path / "local", []
    for folder in (remote, local):
        (folder / "onnx").mkdir(parents=True)
    onnx.save(onnx.load(layers), remote / "onnx/m.onnx", save_as_external_data=True, location="data", size_threshold=0)

    def download(repository, path, revision):
        asked.append((repository, revision, path))
        return (remote / path).rename(local / path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert fw.load(f"hf://owner/repo@{written}/onnx/m.onnx", device="cpu").run(feed())["y"].shape == (3, 4)
    assert asked == [("owner/repo", revision, "onnx/m.onnx"), ("owner/repo", revision, "onnx/data")]


def test_a_download_that_breaks_off_is_explained(monkeypatch):
    class RemoteProtocolError(Exception):
        """As in httpx, it is no OSError."""

    def download(*_, **__):
        raise RemoteProtocolError("peer closed connection")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    with pytest.raises(fw.ModelError, match="cannot download model from owner/repo: peer closed connection"):
        fw.load("hf://owner/repo/model", device="cpu")


def test_a_warm_start_imports_only_what_it_needs(layers, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    script = f"""
fw.load({str(layers)!r}, device="cpu").plan({{"x": (3, 8)}})
ours = "schedules", "passes", "kernel", "frontends.onnx", "api.jit"
print(*(name for name in (*ours, "ml_dtypes", "onnx") if "fusewright." * (name in ours) + name in sys.modules))
"""
    assert output_of(start(script)) == "schedules passes kernel frontends.onnx"
    assert output_of(start(script)) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the drivers are always asked")
@pytest.mark.parametrize(("files", "asks"), [(["null", "tty"], False), (["null", "mali0"], True)])
def test_auto_asks_the_drivers_only_where_there_may_be_a_gpu(files, asks):
    script = f"""
import ctypes, os
load, listed = ctypes.CDLL.__init__, os.listdir
ctypes.CDLL.__init__ = lambda self, name, *a, **k: load(self, name and name.replace("libcuda", "absent"), *a, **k)
os.listdir = lambda folder: {files} if folder == "/dev" else listed(folder)
fw.devices.open_device("auto")
print("fusewright.devices.cuda" in sys.modules)
"""
    assert output_of(start(script)) == str(asks)


@pytest.mark.parametrize(
    ("start", "words"),
    [(b'\x90\x01\0\0\0\0\0\0{"__metadata__":', "safetensors"), (b"PK\3\4", "zip archive"), (b"GGUF\3", "GGUF")],
)
def test_other_kinds_of_model_file_are_named(start, words, tmp_path):
    (tmp_path / "m.onnx").write_bytes(start + bytes(99))
    with pytest.raises(fw.ModelError, match=f"m.onnx is a {words}.* ONNX"):
        fw.load(tmp_path / "m.onnx", device="cpu")


def test_a_web_address_is_not_taken_for_a_path():
    with pytest.raises(fw.ModelError, match="download it, or write hf://"):
        fw.load("https://example.org/m.onnx", device="cpu")


def test_a_model_loads_from_bytes_and_describes_itself(layers, feed):
    model = fw.load(layers.read_bytes(), device="cpu")
    assert model.run(feed())["y"].shape == (3, 4)
    assert repr(model) == "<Model on cpu: (x: float32[rows, 8], c: float32[rows, 4]) -> (y: float32[rows, 4])>"


def test_a_file_that_cannot_be_reached_does_not_count_as_absent(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def download(*_, **__):
        raise hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(fw.ModelError, match=r"cannot download genai_config\.json .* no connection"):
        fw.Generator("hf://owner/decoder", device="cpu")
