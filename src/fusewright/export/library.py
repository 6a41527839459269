"""One object file: a model's kernels, the driver that Python uses too, and the functions of the header."""

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.codegen.native import Processor
from fusewright.codegen.processors import ARCHITECTURES
from fusewright.devices.cpu.pool import MAX_NESTING, driver_source
from fusewright.devices.opencl.traits import Traits
from fusewright.export.contents import Contents
from fusewright.export.module import Module
from fusewright.export.opencl import OpenCLProgram, OpenCLTable
from fusewright.export.tables import Base, CpuTable, Table
from fusewright.export.weights import WeightsFile
from fusewright.runtime.plan import Plan

FUNCTIONS = "open", "run", "reset", "close", "input_shape", "output_shape", "result_shape", "error"


def object_code(name: str, contents: Contents, weights: WeightsFile, host: Processor, opencl: Traits | None) -> bytes:
    """Make an object file for Linux. All but a CPU's kernels keep to the first instructions of the host's
    architecture."""
    module, architecture = Module(), ARCHITECTURES[host.architecture]
    module.parts.append(driver_source(host))
    if opencl:
        program, kernels = OpenCLProgram(contents, weights, opencl), []
        _add_library(module, contents, weights, partial(OpenCLTable, program))
        program.add_to(module)
    else:
        _add_library(module, contents, weights, CpuTable)
        kernels = _add_cpu(module, contents, host)
    plain = Processor(architecture.triple, architecture.first_processor, architecture.baseline)
    return plain.link([str(module), *kernels], f"{name}.", {function: f"{name}_{function}" for function in FUNCTIONS})


def _add_library(
    module: Module, contents: Contents, weights: WeightsFile, table: Callable[[str, Contents, WeightsFile, Plan], Table]
) -> None:
    plans = [variant.plan for variant in contents.variants]
    functions, sizes = zip(*(table(f"plan.{n}", contents, weights, plan).written() for n, plan in enumerate(plans)))
    tensors, (plain, weighted) = len(contents.inputs) + len(contents.outputs), weights.checksum()
    ranges = [f"%Size {{ ptr {module.string(name)}, i64 {lo}, i64 {hi} }}" for name, (lo, hi) in contents.sizes.items()]
    module.include(
        "library.ll",
        inputs=len(contents.inputs),
        outputs=len(contents.outputs),
        tensors=tensors,
        most_axes=contents.most_axes,
        size_count=len(ranges),
        sizes=", ".join(ranges),
        bases=Base.FIRST_ARRAY + tensors + MAX_NESTING,
        table_bytes=max(sizes),
        weight_bytes=weights.size,
        state_bytes=weights.state_bytes,
        plain_sum=plain,
        weighted_sum=weighted,
    )
    module.parts += *functions, _bind(len(plans)), _fault_message(module, plans)


def _bind(plans: int) -> str:
    """The first plan that serves the sizes fills in the table."""
    tries = "".join(
        f"try{n}: %right{n} = call i1 @plan.{n}(ptr %sizes, ptr %table)\n"
        f"br i1 %right{n}, label %bound, label %try{n + 1}\n"
        for n in range(plans)
    )
    return (
        f"define internal i1 @bind(ptr %sizes, ptr %table) {{\n{tries}try{plans}: ret i1 false\nbound: ret i1 true }}"
    )


def _fault_message(module: Module, plans: Sequence[Plan]) -> str:
    messages = {code: message for plan in plans for code, message in plan.faults.items()}
    cases = " ".join(f"i32 {code}, label %is{code}" for code in messages)
    returns = "".join(f"is{code}: ret ptr {module.string(message)}\n" for code, message in messages.items())
    body = f"switch i32 %fault, label %other [{cases}]\n{returns}other: ret ptr {module.string('')}"
    return f"define internal ptr @fault_message(i32 %fault) {{\n{body} }}"


def _add_cpu(module: Module, contents: Contents, host: Processor) -> list[str]:
    """Add the CPU's part, and return the kernels' own modules. They are granted exactly those features that the library
    checks when it opens."""
    extensions = {name: x for name, x in ARCHITECTURES[host.architecture].extensions.items() if name in host.features}
    features = [
        f"%Feature {{ ptr {module.string(name)}, i32 {query}, i32 {part}, i32 {word}, i64 {bits} }}"
        for name, questions in extensions.items()
        for query, part, word, bits in questions
    ]
    module.include("cpu.ll", feature_count=len(features), features=", ".join(features))
    module.include(f"{host.architecture}.ll")
    sources = {name: text for variant in contents.variants for name, text in variant.plan.sources.items()}
    module.parts += [f"declare void @{name}(ptr, i64, ptr)" for name in sources]
    granted = ",".join(f"+{name}" for name in (*sorted(ARCHITECTURES[host.architecture].baseline), *extensions))
    attributes = f'attributes #0 = {{ "tune-cpu"="{host.name}" "target-features"="{granted}"'
    return [text.replace("attributes #0 = {", attributes) for text in sources.values()]
