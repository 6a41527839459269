"""The pane beside the graph: an overview of the model, or the details of one kernel."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fusewright.api.model import Model
from fusewright.api.plan import NamedTensor, PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report.index import Entry
from fusewright.cli.report.markup import Markup, link, tag
from fusewright.cli.report.tensors import WRITTEN, kind_of, memory_of, type_of
from fusewright.cli.text import counted, duration, size, summary, typed
from fusewright.devices.base import Role
from fusewright.dtypes import Array

LISTED = 8  # A list of the slowest or the largest has this many rows.


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], **attributes: str) -> Markup:
    top = [tag("tr", *(tag("th", name) for name in head))] if head else []
    return tag("table", *top, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows), **attributes)


def overview(
    model: Model,
    inputs: Mapping[str, Array],
    plan: PlanInfo,
    timings: Sequence[Timing],
    nodes: Sequence[Entry],
    notes: Sequence[str],
) -> Markup:
    memory, fates = memory_of(model, inputs, plan), Counter(node.fate for node in nodes)
    written = {x.name for x in plan.tensors if x.role is Role.OUTPUT}
    distinct = (x for x in plan.tensors if x.role is not Role.INPUT or x.name not in written)
    largest = sorted(distinct, key=lambda tensor: -tensor.size)[:LISTED]
    ends = [("input", typed(x.dtype, x.shape), name) for name, x in inputs.items()]
    ends += [("output", str(info), name) for name, info in model.outputs.items()]
    return Markup.of(
        *(tag("p", f"{note[0].upper()}{note[1:]}.", class_="note") for note in notes),
        tag("h2", "Slowest kernels"),
        _slowest(plan, timings),
        tag("p", _about_floors(timings)),
        tag("h2", "Memory"),
        _table((), [(size(n), part) for part, n in (memory | {"in all": sum(memory.values())}).items()], id="memory"),
        tag("h2", "Largest tensors"),
        _table(
            ("size", "kind", "kernel", "name"),
            [(size(x.size), kind_of(x, model), link(x.kernels[0], str(x.kernels[0])), x.name) for x in largest],
            id="largest",
        ),
        tag("h2", f"{counted(len(nodes), 'node')}, stored tensors included"),
        _table((), [(f"{count:,}", fate) for fate, count in fates.most_common()], id="fates"),
        tag(
            "details",
            tag("summary", f"{counted(len(inputs), 'input')} and {counted(len(model.outputs), 'output')}"),
            _table((), ends),
        ),
    )


def _share(timing: Timing, timings: Sequence[Timing]) -> str:
    return f"{timing.seconds / (sum(x.seconds for x in timings) or 1):.1%}"


def _slowest(plan: PlanInfo, timings: Sequence[Timing]) -> Markup:
    rows = (
        (
            link(n, str(n)),
            duration(timing.seconds),
            _share(timing, timings),
            "none" if timing.floor is None else duration(timing.floor),
            summary(plan.kernels[n].ops).replace(" x", "\N{NO-BREAK SPACE}x"),
        )
        for n, timing in sorted(enumerate(timings), key=lambda item: -item[1].seconds)[:LISTED]
    )
    return _table(("kernel", "time", "share", "floor", "operators"), rows, id="slowest")


def _unbroken(text: str) -> Markup:
    return tag("span", text, class_="unbroken")


def _about_floors(timings: Sequence[Timing]) -> Markup:
    bounded = [timing for timing in timings if timing.floor is not None]
    floor, seconds = sum(x.floor or 0 for x in bounded), sum(x.seconds for x in bounded)
    text = (
        "A floor is the time that a kernel's arithmetic or memory traffic takes at the best rate measured on this "
        "device, in test kernels or this model's. They add up to "
    )
    totals = [_unbroken(duration(floor)), ", against ", _unbroken(duration(seconds)), "."]
    if unbounded := len(timings) - len(bounded):
        totals.append(f" That leaves out {counted(unbounded, 'kernel')} whose work depends on the zeros in the data.")
    return Markup.of(text, *totals)


def details(model: Model, plan: PlanInfo, timings: Sequence[Timing]) -> Iterator[Markup]:
    used: dict[int, list[NamedTensor]] = defaultdict(list)
    for tensor in plan.tensors:
        for number in dict.fromkeys(tensor.kernels):
            used[number].append(tensor)
    writers = {x.name: x.kernels[0] for x in plan.tensors if x.role is Role.OUTPUT}

    def line(tensor: NamedTensor, number: int) -> Markup:
        writer = tensor.kernels[0] if tensor.role in WRITTEN else writers.get(tensor.name)
        source = [" from ", link(writer, f"kernel {writer}")] if writer is not None and writer < number else []
        return tag("div", f"{tensor.name} ", tag("small", f"{kind_of(tensor, model)} {type_of(tensor)}"), *source)

    for number, (kernel, timing) in enumerate(zip(plan.kernels, timings)):
        written = [x for x in used[number] if x.role in WRITTEN and x.kernels[0] == number]
        facts = {
            "time": f"{duration(timing.seconds)}, {_share(timing, timings)} of the whole",
            "floor": f"none: {timing.bound}"
            if timing.floor is None
            else f"{duration(timing.floor)}, set by {timing.bound}",
            "work": f"{kernel.flops / 1e6:,.1f} MFLOP, {size(kernel.bytes)} moved",
            "launch": f"{counted(kernel.launch.grid[0], 'workgroup')} of {counted(kernel.launch.group[0], 'thread')}",
            "boundary": plan.boundary(number),
            "reads": Markup.of(*(line(x, number) for x in used[number] if x not in written)),
            "writes": Markup.of(*(line(x, number) for x in written)),
        }
        yield tag(
            "section",
            tag("a", "Back to the overview", href="#", class_="back"),
            tag("h2", f"Kernel {number}"),
            tag("code", kernel.name),
            tag("dl", *(Markup.of(tag("dt", name), tag("dd", fact)) for name, fact in facts.items())),
            tag("h3", counted(len(kernel.ops), "source operator")),
            _table((), zip(kernel.ops, kernel.nodes), class_="operators"),
            tag("h3", "Generated source"),
            id=f"details{number}",
            data_source=kernel.name,
        )
