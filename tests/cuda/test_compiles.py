"""Every schedule compiles for every generation of NVIDIA GPU. NVRTC needs no GPU for that."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from portability.workloads import GPU_WORKLOADS, WORKLOADS, kind_of, normal, plans, sketched
from references import BF16

import fusewright as fw
from fusewright.codegen import c, cuda
from fusewright.dtypes import F16, F32
from fusewright.functions import Fn
from fusewright.fusion.target import Target
from fusewright.graph import placeholder
from fusewright.index import variable
from fusewright.machines.nvidia import describe_nvidia
from fusewright.operators.reductions import reduce

pytest.importorskip("cuda.bindings")

SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
PRODUCTS = "matmul", "attention", "quantized"


def sources(capability, cases):
    hardware, found = describe_nvidia(capability, 4, SHARED_BYTES[capability]), {}
    device = SimpleNamespace(
        hardware=hardware, kernels_per_module=1, fingerprint="", print=lambda kernel: c.print_kernel(kernel, cuda.CUDA)
    )
    for graph, precision in cases:
        for plan, _ in plans(graph, device, Target(hardware, precision), set()):
            assert all(step.shared_bytes <= hardware.shared_bytes for step in plan.steps)
            found |= plan.sources
    return found


def assert_compiled(kernels, capability):
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(
            lambda source: cuda.compile_source(cuda.CUDA.prelude + source, capability), kernels.values()
        )
        assert all(name.encode() in binary for name, binary in zip(kernels, binaries))


def test_every_schedule():
    deep = sketched(lambda x: x @ normal(1024, 72, dtype=F16), normal(700, 1024, dtype=F16))
    cases = [(WORKLOADS[name](), None) for name in GPU_WORKLOADS if name != "images"]
    heads = sketched(lambda q, k, v: fw.softmax(q @ k.mT) @ v, *(normal(2, n, 40, dtype=F16) for n in (130, 90, 90)))
    cases += [(deep, F16), (heads, F16)]
    kernels = sources(90, [*cases, *((WORKLOADS[name](), half) for name in PRODUCTS for half in (F16, BF16))])
    kinds = {"pointwise", "row_reduction", "cluster_reduction", "simt_gemm", "mma_gemm", "wgmma_gemm"}
    kinds |= {"mma_flash_attention", "wgmma_flash_attention", "persistent_gemm", "persistent_flash_attention"}
    assert kinds <= set(map(kind_of, kernels))
    assert_compiled(kernels, 90)


@pytest.mark.parametrize("capability", sorted(SHARED_BYTES.keys() - {90}))
def test_each_generation_gets_what_it_has(capability):
    kernels = sources(capability, [(WORKLOADS[name](), F16) for name in (*PRODUCTS, "rows")])
    text = "".join(kernels.values())
    assert "mma_float16" in text and "mma_int8" in text
    assert ("griddepcontrol" in text) == (capability >= 90)
    assert "wgmma" not in text
    assert_compiled(kernels, capability)


def test_nvrtc_keeps_the_sense_of_a_mask_in_a_loop_over_an_open_size(monkeypatch):
    """A running product starts at a padded 1, so a mask both skips a load and selects that 1."""
    x = placeholder("x", (2, variable("n", 0, 10**6, example=64)), F32)
    kernels = sources(89, [(([x], {"y": reduce(Fn.MUL, x, 1)}), None)])
    (scan,) = (source for name, source in kernels.items() if kind_of(name) == "scan")
    real = cuda._nvrtc  # For a GPU that NVRTC does not know, the result is PTX.
    monkeypatch.setattr(cuda, "_nvrtc", lambda name, *x: [89] if name == "GetSupportedArchs" else real(name, *x))
    ptx = cuda.compile_source(cuda.CUDA.prelude + scan, 100).decode()
    assert "ld.global" in ptx and "0f3F800000" in ptx
    for skipping, loaded in re.findall(r"@(%p\d+) bra[^:]*?ld\.global\.f32\s+(%f\d+)", ptx):
        assert not re.search(rf"selp\.f32\s+%f\d+, {loaded}, 0f3F800000, {skipping};", ptx)
