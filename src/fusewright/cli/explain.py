"""`fusewright explain`."""

from argparse import Namespace
from pathlib import Path
from textwrap import TextWrapper

from fusewright.api.model import Model
from fusewright.api.plan import PlanInfo
from fusewright.api.writing import replacing
from fusewright.cli.floors import timed_plan
from fusewright.cli.report import page
from fusewright.cli.report.tensors import WRITTEN, kind_of, memory_of, type_of
from fusewright.cli.request import model_and_inputs
from fusewright.cli.text import Outcome, counted, size
from fusewright.compiler.observers import IR, observing
from fusewright.devices.cache import Cache
from fusewright.graph.printer import format_graph
from fusewright.kernel.ir import Kernel
from fusewright.kernel.printer import format_kernel

RANDOM_INPUTS = "the inputs were random, and times can depend on the data; pass real ones with --inputs"


def explain(arguments: Namespace) -> Outcome:
    """Show what fused into which kernel, why each boundary is there, and the memory that a run takes."""
    listings: dict[str, None] = {}
    if arguments.ir:
        with observing(lambda title, ir: listings.setdefault(_listing(title, ir))):
            model, inputs = model_and_inputs(arguments, Cache(off=True))  # A cached plan would skip the compiler.
            model.plan(inputs=inputs)
    else:
        model, inputs = model_and_inputs(arguments)
    if arguments.html:
        plan, timings, doubts = timed_plan(model, inputs)
        notes = [RANDOM_INPUTS, *doubts] if inputs and not (arguments.input or arguments.inputs) else doubts
        html = page(Path(arguments.model).name, model, inputs, plan, timings, notes)
        arguments.notes += doubts
        with replacing(arguments.html, streams=True) as file:
            file.write(html.encode("utf-8", "backslashreplace"))  # A file's name need not be valid text.
        parts = [f"wrote {arguments.html}"]
    else:
        plan = model.plan(inputs=inputs)
        parts = [_kernel(model, plan, number) for number in range(len(plan.kernels))]
    if arguments.source:
        parts += {kernel.name: f"---- {kernel.name} ----\n{kernel.source}" for kernel in plan.kernels}.values()
    parts.append(f"{counted(plan.operators, 'operator')} in {counted(len(plan.kernels), 'kernel')} on {model.device}")
    parts.append("memory: " + ", ".join(f"{part} {size(n)}" for part, n in memory_of(model, inputs, plan).items()))
    return Outcome("\n".join([*listings, *parts]))


def _listing(title: str, ir: IR) -> str:
    return f"---- {title} ----\n{format_kernel(ir) if isinstance(ir, Kernel) else format_graph(ir)}\n"


def _kernel(model: Model, plan: PlanInfo, number: int) -> str:
    kernel = plan.kernels[number]
    written = [x for x in plan.tensors if x.role in WRITTEN and x.kernels[0] == number]
    facts = {
        "fuses": " ".join(kernel.ops),
        "nodes": " to ".join(dict.fromkeys(kernel.nodes[:1] + kernel.nodes[-1:])),
        "writes": ", ".join(f"{x.name} ({kind_of(x, model)} {type_of(x)})" for x in written),
        "repeats": f"{kernel.turns} times" if kernel.turns > 1 else "",
        "boundary": plan.boundary(number),
    }
    lines = [f"{number:>4}  {kernel.name}"]
    for label, fact in facts.items():
        start = f"      {label:<10}"
        lines += TextWrapper(120, start, " " * len(start), break_long_words=False, break_on_hyphens=False).wrap(fact)
    return "\n".join(lines)
