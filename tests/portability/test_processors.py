"""Code for other processors than this one."""

import platform
import re
import shutil
import subprocess
from itertools import accumulate

import numpy as np
import pytest
from portability.workloads import WORKLOADS, check, normal, plans, sketched
from references import BF16

import fusewright as fw
from benchmarks import inner_loops
from fusewright.codegen.native import Processor
from fusewright.devices import open_device
from fusewright.devices.base import Executor, Role
from fusewright.devices.cpu.device import CpuDevice
from fusewright.devices.cpu.pool import source_for_python
from fusewright.devices.memory import as_bytes
from fusewright.dtypes import F16
from fusewright.functions import TRANSCENDENTALS
from fusewright.fusion.target import Target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
SSE2 = frozenset({"64bit", "cmov", "sse", "sse2"})
AVX2 = SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}
NEON = frozenset({"neon", "fp-armv8"})

CASES = [(name, None) for name in WORKLOADS if name != "images"] + [("matmul", F16), ("layers", BF16)]


def assembly(device, graph, precision=None):
    sources = [
        s for plan, _ in plans(graph, device, Target(device.hardware, precision), set()) for s in plan.sources.values()
    ]
    return "".join(map(device.processor.assembly, sources))


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_this_processor(name, precision):
    device = open_device("cpu", 2)
    check(name, device, Target(device.hardware, precision))


def test_code_for_apple_silicon_calls_only_what_macos_has():
    processor = Processor("arm64-apple-darwin", "apple-m2", NEON | {"dotprod", "fullfp16", "i8mm", "bf16"})
    functions = [fw.tan, fw.asin, fw.acos, fw.sinh, fw.cosh, fw.asinh, fw.acosh, fw.atanh, fw.sin, fw.cos, fw.exp]
    x = normal(9, dtype=np.float64)
    rare = [sketched(lambda x: sum(f(x) for f in functions) + x**x + 10**x + x % 3, y) for y in (x, x.astype("f4"))]
    cases = [*((graph, None) for graph in rare), *((WORKLOADS[name](), precision) for name, precision in CASES)]
    text = "".join(assembly(CpuDevice(processor, 2), *case) for case in cases)
    text += processor.assembly(driver := source_for_python(processor))
    assert processor.compile(driver).startswith(bytes.fromhex("cffaedfe0c000001"))  # It is Mach-O for AArch64.
    called = set(re.findall(r"\s_(\w+)", text)) - set(re.findall(r"^_(\w+):", text, re.M))
    of_c99 = {name + suffix for name in ["fmod", *(fn.value for fn in TRANSCENDENTALS)] for suffix in ("", "f")}
    of_posix = {"memcpy", "memmove", "memset", "bzero", "sched_yield", "time"}
    of_apple = {"__sincos_stret", "__sincosf_stret", "__exp10", "__exp10f"}  # as in its math.h
    assert {"tanf", "sched_yield"} <= called
    assert {name for name in called if not name.startswith(("Py", "_TEXT", "_DATA"))} <= of_c99 | of_posix | of_apple


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
@pytest.mark.parametrize(("name", "precision"), CASES)
def test_the_first_x86_64(name, precision):
    device = CpuDevice(Processor(Processor.host().triple, "x86-64", SSE2), 2)
    later = re.findall(
        r"^\t(?:v\w+|round[ps][sd]|blendv\w+|pmulld|pshufb)\b", assembly(device, WORKLOADS[name](), precision), re.M
    )
    assert not later
    check(name, device, Target(device.hardware, precision))


@pytest.mark.parametrize("extra", [(), ("avx512vnni",)])
def test_avx512_compiles_to_its_own_instructions(extra):
    device = CpuDevice(Processor(X86, "skylake-avx512", AVX512 | set(extra)), 2)
    cases = [("quantized", None)] if extra else CASES
    text = "".join(assembly(device, WORKLOADS[name](), precision) for name, precision in cases)
    assert re.search(r"vpdp\w+\s.*%zmm" if extra else r"vfmadd\w+\s.*%zmm", text)


class Emulated(CpuDevice, Executor):
    """Links each run into a program that reads all its memory from its input, and writes it back to its output."""

    def __init__(self, processor, folder):
        super().__init__(processor, 2)
        self.folder = folder

    def load(self, code, names):
        (self.folder / f"{names[0]}.o").write_bytes(code)
        return list(names)

    def executor(self):
        return self

    def prepare(self, job):
        return lambda inputs, *_: self.run(job, inputs)

    def run(self, job, inputs):
        weights = {id(x.where): x.where for launch in job.launches for x in launch.buffers if x.role is Role.WEIGHT}
        blocks = {(Role.INPUT, n): as_bytes(x).tobytes() for n, x in enumerate(inputs)}
        blocks |= {(Role.WEIGHT, key): x.tobytes() for key, x in weights.items()}
        blocks |= {(Role.OUTPUT, n): b"\xff" * spec.nbytes for n, spec in enumerate(job.outputs)}
        blocks |= {(Role.WORKSPACE, 0): b"\xff" * job.workspace_bytes, (Role.FAULTS, 0): bytes(4)}
        padded = [block + bytes(-len(block) % 64) for block in blocks.values()]
        starts = dict(zip(blocks, accumulate(map(len, padded), initial=0)))

        def address(role, where, _):
            if role is Role.WORKSPACE:
                return starts[role, 0] + where
            return starts[role, id(where) if role is Role.WEIGHT else where]

        def arguments(launch):
            return [f"memory + {address(*b)}" for b in launch.buffers] + [f"(void*){n}" for n in launch.sizes]

        calls = "".join(
            f"{{ static void* arguments[] = {{{', '.join(arguments(x))}}};"
            f"void {x.function}(void**, long, void*);"
            f"for (long g = 0; g < {x.workgroups}; g++) {x.function}(arguments, g, fast); }}\n"
            for x in job.launches
        )
        sizes = {"SIZE": sum(map(len, padded)), "FAST": 64 + max(x.shared_bytes for x in job.launches)}
        objects = {f"{launch.function}.o" for launch in job.launches}
        build = "clang", f"--target={ARM}", "-nostdlib", "-static", "-fuse-ld=lld", "-ffreestanding", *objects
        build += *(f"-D{name}={size}" for name, size in sizes.items()), "-x", "c", "-", "-o", "run"
        subprocess.run(build, input=HARNESS.replace("CALLS", calls), text=True, cwd=self.folder, check=True)
        core = "max" if "i8mm" in self.processor.features else self.processor.name  # Debian's knows no such core.
        command = "qemu-aarch64", "-cpu", core, "./run"
        memory = subprocess.run(
            command, input=b"".join(padded), stdout=subprocess.PIPE, cwd=self.folder, check=True
        ).stdout
        return [
            np.frombuffer(memory, dtype, np.prod(shape), starts[Role.OUTPUT, n]).reshape(shape)
            for n, (shape, dtype) in enumerate(job.outputs)
        ]

    time = synchronize = None


HARNESS = r"""
static _Alignas(64) char memory[SIZE], fast[FAST];
enum { READ = 63, WRITE = 64, EXIT = 93 };
static long call(long number, long a, char* b, long c) {
  register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = (long)b, x2 asm("x2") = c;
  asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}
void _start(void) {
  for (long done = 0; done < SIZE;) done += call(READ, 0, memory + done, SIZE - done);
  CALLS
  for (long done = 0; done < SIZE;) done += call(WRITE, 1, memory + done, SIZE - done);
  call(EXIT, 0, 0, 0);
}
"""


needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "clang", "ld.lld"])), reason="needs qemu-user, clang and lld"
)


@needs_qemu
@pytest.mark.parametrize(
    ("core", "name", "precision"), [*(("cortex-a53", *case) for case in CASES), ("cortex-a76", "quantized", None)]
)
def test_aarch64(tmp_path, core, name, precision):
    device = Emulated(Processor(ARM, core, NEON | ({"dotprod"} if core == "cortex-a76" else set())), tmp_path)
    check(name, device, Target(device.hardware, precision))


@pytest.mark.parametrize(
    ("layer", "dtype", "instruction"),
    [("gemm", "float32", r"fmla.*\.s\[\d\]"), ("gemm", "int8", r"sdot.*\.4b\[\d\]"), ("depthwise", "int8", "smlal")],
)
def test_inner_loops_on_aarch64_mostly_multiply_and_spill_nothing(layer, dtype, instruction):
    loop = inner_loops.inner_loop(inner_loops.assembly(getattr(inner_loops, layer), dtype, "cortex-a76"))
    assert sum(bool(re.search(instruction, line)) for line in loop) >= 0.6 * len(loop)
    assert not any("[sp" in line for line in loop)
