"""The graph: a box of operators for each kernel, in launch order, with the flow of data in lanes beside them.

One column, like the history of a repository, stays readable however many kernels there are.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from fusewright.api.plan import PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report.markup import Markup, link, tag
from fusewright.cli.text import duration

LANE, LANES_WIDTH = 10, 90  # Lanes move closer together once they fill that width.
HEIGHT, GAP = 46, 6  # The rows in page.css have the same measures.


@dataclass
class Row:
    labels: Sequence[str]
    kernel: int | None = None  # Inputs, outputs and host steps have none.
    readers: set[int] = field(default_factory=set)  # These rows read what this one writes.


def draw(plan: PlanInfo, timings: Sequence[Timing], inputs: Sequence[str], outputs: Sequence[str]) -> Markup:
    rows = _rows(plan, inputs, outputs)
    lanes = _lanes(rows)
    pitch = min(LANE, LANES_WIDTH / (max(lanes.values(), default=0) + 1))
    width = pitch * (max(lanes.values(), default=0) + 2) + LANE
    longest = max((timing.seconds for timing in timings), default=0) or 1

    def flow(number: int) -> Markup:
        """Out of the lower edge of a box's side, down a lane, and into the upper edge of each reader's."""
        x, start = width - LANE - pitch * (lanes[number] + 1), number * (HEIGHT + GAP) + HEIGHT - 12
        ends = [reader * (HEIGHT + GAP) + 12 for reader in sorted(rows[number].readers)]
        bends = "".join(f"M{x:.1f} {y - 5}q0 5 5 5H{width:.1f}l-4 -2.5v5l4 -2.5" for y in ends)
        path = f"M{width:.1f} {start}H{x + 5:.1f}q-5 0 -5 5V{ends[-1] - 5}{bends}"
        kernels = (rows[n].kernel for n in (number, *rows[number].readers))
        return tag("path", d=path, class_="flow", data_kernels=" ".join(str(n) for n in kernels if n is not None))

    def box(row: Row) -> Markup:
        chips = (Markup.of(tag("span", label), " ") for label in row.labels)
        labels = tag("span", *chips, class_="labels", title=" ".join(row.labels))  # A narrow box cuts them off.
        if row.kernel is None:
            return tag("div", tag("span", labels, class_="box"), tag("span", class_="timing"), class_="row edge")
        content = tag("span", tag("span", str(row.kernel), class_="number"), labels, class_="box")
        timing = _bars(timings[row.kernel], longest)
        return link(row.kernel, content, timing, id=f"kernel{row.kernel}", class_="row kernel", tabindex=-1)

    flows = tag("svg", *map(flow, lanes), width=width, height=len(rows) * (HEIGHT + GAP), aria_hidden="true")
    return Markup.of(flows, tag("div", *map(box, rows), class_="rows"))


def _rows(plan: PlanInfo, inputs: Sequence[str], outputs: Sequence[str]) -> list[Row]:
    """List the inputs, each kernel, a row for the host between the segments of a cut model, and the outputs."""
    rows, places = [Row(["in:", *inputs])], dict[int, int]()
    for segment, numbers in groupby(range(len(plan.kernels)), lambda n: plan.kernels[n].segment):
        if places:
            rows.append(Row(["a step on the host"]))
        start = rows[-1]
        for number in numbers:
            kernel, places[number] = plan.kernels[number], len(rows)
            if kernel.inputs:
                start.readers.add(len(rows))
            repeats = [(op, len(list(run))) for op, run in groupby(kernel.ops or ["(a copy)"])]
            rows.append(Row([op if n == 1 else f"{op} x{n}" for op, n in repeats], number))
        for number, place in places.items():
            if plan.kernels[number].segment == segment and plan.kernels[number].outputs:
                rows[place].readers.add(len(rows))
    for tensor in plan.auxiliary:
        for reader in tensor.kernels[1:]:
            rows[places[tensor.kernels[0]]].readers.add(places[reader])
    return [*rows, Row(["out:", *outputs])]


def _lanes(rows: Sequence[Row]) -> dict[int, int]:
    """Choose a lane for each row that is read. Short flows choose first, so that long ones pass outside them."""
    spans = {number: range(number, max(row.readers)) for number, row in enumerate(rows) if row.readers}
    taken: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for number in sorted(spans, key=lambda n: len(spans[n])):
        lanes[number] = next(lane for lane in count() if taken[lane].isdisjoint(spans[number]))
        taken[lanes[number]].update(spans[number])
    return lanes


def _bars(timing: Timing, longest: float) -> Markup:
    floor = tag("span", class_="floor", style=f"width: {(timing.floor or 0) / (timing.seconds or 1):.1%}")
    bar = tag("span", floor, class_="time", style=f"width: {timing.seconds / longest:.1%}")
    return tag("span", duration(timing.seconds), bar, class_="timing")
