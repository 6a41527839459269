"""The page that `explain --html` writes. It needs no other file, and no network."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

from fusewright.api.model import Model
from fusewright.api.plan import PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report import charts, graph
from fusewright.cli.report.markup import Markup, link, tag
from fusewright.cli.request import listed
from fusewright.cli.text import counted, duration, size, summary, typed
from fusewright.dtypes import Array

SLOWEST = 8


def page(title: str, model: Model, inputs: Mapping[str, Array], plan: PlanInfo, timings: Sequence[Timing]) -> str:
    sources = {kernel.name: kernel.source for kernel in plan.kernels}  # repeated layers share one
    figures = {
        "device": model.device,
        "precision": model.options.precision or "the model's own",
        "operators": f"{plan.operators:,}",
        "kernels": f"{len(plan.kernels):,} ({len(sources)} distinct)",
        "kernel time": duration(sum(timing.seconds for timing in timings)),
        "floor": duration(sum(timing.floor for timing in timings)),
        "workspace": size(plan.workspace_bytes),
    }
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=Markup.of(title),
        inputs=Markup.of(listed(inputs)),
        figures=Markup.of(*(tag("div", tag("dt", name), tag("dd", text)) for name, text in figures.items())),
        times=charts.times(plan, timings),
        workspace=charts.workspace(plan),
        graph=graph.draw(plan, timings, list(model.inputs), list(model.outputs)),
        slowest=_slowest(plan, timings),
        details=Markup.of(*(_details(plan, number, timing) for number, timing in enumerate(timings))),
        sources=Markup.of(*(tag("pre", source, id=name) for name, source in sources.items())),
    )


def _slowest(plan: PlanInfo, timings: Sequence[Timing]) -> Markup:
    numbers = sorted(range(len(timings)), key=lambda n: timings[n].floor - timings[n].seconds)[:SLOWEST]
    rows = (
        (link(n, str(n)), duration(timings[n].seconds), duration(timings[n].floor), summary(plan.kernels[n].ops))
        for n in numbers
    )
    head = tag("tr", *(tag("th", name) for name in ("kernel", "time", "floor", "operators")))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def _details(plan: PlanInfo, number: int, timing: Timing) -> Markup:
    kernel = plan.kernels[number]
    used = [tensor for tensor in plan.auxiliary if number in tensor.kernels]
    reads = [
        tag("div", typed(x.dtype, x.shape), " from ", link(x.kernels[0], f"kernel {x.kernels[0]}"))
        for x in used
        if x.kernels[0] != number
    ]
    writes = [tag("div", typed(x.dtype, x.shape)) for x in used if x.kernels[0] == number]
    facts = {
        "time": f"{duration(timing.seconds)} against a floor of {duration(timing.floor)}, set by {timing.bound}",
        "work": f"{kernel.flops / 1e6:,.1f} MFLOP, {size(kernel.bytes)} moved",
        "precision": ", ".join(map(str, kernel.dtypes)),
        "launch": f"{counted(kernel.launch.grid[0], 'group')} of {counted(kernel.launch.group[0], 'thread')}",
        "boundary": plan.boundary(number),
        "reads": Markup.of(*reads, *[tag("div", "an input")] * len(kernel.inputs)),
        "writes": Markup.of(*writes, *[tag("div", "an output")] * len(kernel.outputs)),
    }
    operators = (tag("tr", tag("td", op), tag("td", node)) for op, node in zip(kernel.ops, kernel.nodes))
    return tag(
        "section",
        tag("h2", f"Kernel {number}"),
        tag("code", kernel.name),
        tag("dl", *(Markup.of(tag("dt", name), tag("dd", fact)) for name, fact in facts.items())),
        tag("h3", counted(len(kernel.ops), "source operator")),
        tag("div", tag("table", *operators), class_="operators"),
        tag("h3", "Generated source"),
        id=f"details{number}",
        data_source=kernel.name,
    )
