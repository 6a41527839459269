"""The page that `explain --html` writes. It needs no other file, and no network."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import islice
from string import Template

from fusewright.api.model import Model
from fusewright.api.plan import PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report import charts, graph, panels
from fusewright.cli.report.index import end_entries, node_entries
from fusewright.cli.report.markup import Markup, tag
from fusewright.cli.request import listed
from fusewright.cli.text import duration, size
from fusewright.dtypes import Array

INPUTS_IN_TITLE = 3


def page(
    title: str,
    model: Model,
    inputs: Mapping[str, Array],
    plan: PlanInfo,
    timings: Sequence[Timing],
    notes: Sequence[str],
) -> str:
    sources = {kernel.name: kernel.source for kernel in plan.kernels}  # Repeated layers share one.
    nodes = node_entries(model, plan)
    first, more = listed(dict(islice(inputs.items(), INPUTS_IN_TITLE))), len(inputs) - INPUTS_IN_TITLE
    figures = {
        "device": model.device,
        "precision": model.options.precision or "the model's own",
        "kernels": f"{len(plan.kernels):,} ({len(sources)} distinct)",
        "kernel time": duration(sum(timing.seconds for timing in timings)),
        "weights": size(plan.weight_bytes),
        "workspace": size(plan.workspace_bytes),
    }
    return Template(_part("page.html")).substitute(
        style=_part("page.css"),
        script=_part("page.js"),
        title=Markup.of(title),
        inputs=Markup.of(f"{first} and {more} more" if more > 0 else first),
        figures=Markup.of(*(tag("div", tag("dt", name), tag("dd", text)) for name, text in figures.items())),
        times=charts.times(plan, timings),
        workspace=charts.workspace(plan),
        graph=graph.draw(plan, timings, list(model.inputs), list(model.outputs)),
        overview=panels.overview(model, inputs, plan, timings, nodes, notes),
        details=Markup.of(*panels.details(model, plan, timings)),
        sources=Markup.of(*(tag("pre", source, id=name, tabindex=0) for name, source in sources.items())),
        entries=json.dumps([*end_entries(model, plan), *nodes]).replace("<", "\\u003c"),
    )


def _part(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
