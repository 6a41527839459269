"""The graph as SVG: a box of operators for each kernel, in launch order, with the flow of data in lanes beside them.

One column, like the history of a repository, stays readable however many kernels there are.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, groupby

from fusewright.api.plan import PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report.markup import Markup, link, tag
from fusewright.cli.text import duration

LANE, LANES_WIDTH = 10, 150  # lanes move closer together once they fill that width
NUMBER_WIDTH, BOX_WIDTH, BAR_WIDTH, TIME_WIDTH = 34, 470, 90, 56
LINE, PADDING, GAP, LETTER = 20, 4, 8, 6.7
MAX_LINES, MAX_LETTERS = 3, 60


@dataclass
class Row:
    labels: Sequence[str]
    kernel: int | None = None  # None for inputs, outputs and host steps
    readers: set[int] = field(default_factory=set)  # the rows that read what this one writes


def draw(plan: PlanInfo, timings: Sequence[Timing], inputs: Sequence[str], outputs: Sequence[str]) -> Markup:
    rows = _rows(plan, inputs, outputs)
    lines = [_lines(row.labels) for row in rows]
    tops = list(accumulate((len(own) * LINE + 2 * PADDING + GAP for own in lines), initial=GAP))
    lanes = _lanes(rows)
    pitch = min(LANE, LANES_WIDTH / (max(lanes.values(), default=0) + 1))
    left = pitch * (max(lanes.values(), default=0) + 2) + LANE
    longest = max((timing.seconds for timing in timings), default=0) or 1

    def flow(number: int) -> Markup:
        """Out of the lower edge of a box's side, down a lane, and into the upper edge of each reader's."""
        x, start = left - LANE - pitch * (lanes[number] + 1), tops[number + 1] - GAP - 7
        ends = [tops[reader] + 7 for reader in sorted(rows[number].readers)]
        turns = "".join(f"M{x:.1f} {y - 5}q0 5 5 5H{left:.1f}l-4 -2.5v5l4 -2.5" for y in ends)
        path = f"M{left:.1f} {start}H{x + 5:.1f}q-5 0 -5 5V{ends[-1] - 5}{turns}"
        kernels = (rows[n].kernel for n in (number, *rows[number].readers))
        return tag("path", d=path, class_="flow", data_kernels=" ".join(str(n) for n in kernels if n is not None))

    def box(number: int, row: Row) -> Markup:
        height = len(lines[number]) * LINE + 2 * PADDING
        shapes = [tag("rect", width=BOX_WIDTH, height=height, rx=6, class_="box"), *_chips(lines[number])]
        place = f"translate({left:.1f} {tops[number]})"
        if row.kernel is None:
            return tag("g", *shapes, transform=place, class_="edge")
        shapes += [tag("text", str(row.kernel), x=8, y=18, class_="number"), *_bars(timings[row.kernel], longest)]
        return link(row.kernel, tag("g", *shapes, transform=place), id=f"kernel{row.kernel}", class_="kernel")

    width = left + BOX_WIDTH + GAP + TIME_WIDTH + BAR_WIDTH
    return tag("svg", *map(flow, lanes), *(box(*item) for item in enumerate(rows)), width=width, height=tops[-1])


def _rows(plan: PlanInfo, inputs: Sequence[str], outputs: Sequence[str]) -> list[Row]:
    """The inputs, each kernel, a row for the host between the segments of a model that is cut, and the outputs."""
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
    """A lane for each row that is read. Short flows choose first, so that long ones pass outside them."""
    spans = {number: range(number, max(row.readers)) for number, row in enumerate(rows) if row.readers}
    taken: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for number in sorted(spans, key=lambda n: len(spans[n])):
        lanes[number] = next(lane for lane in count() if taken[lane].isdisjoint(spans[number]))
        taken[lanes[number]].update(spans[number])
    return lanes


def _width(label: str) -> float:
    return len(label) * LETTER + 3 * PADDING


def _lines(labels: Sequence[str]) -> list[list[str]]:
    """The labels, wrapped to the width of a box. Those that it has no room for are only counted."""
    lines: list[list[str]] = [[]]
    for number, whole in enumerate(labels):
        label = whole if len(whole) <= MAX_LETTERS else f"...{whole[3 - MAX_LETTERS :]}"
        if sum(map(_width, [*lines[-1], label])) > BOX_WIDTH - NUMBER_WIDTH:
            if len(lines) == MAX_LINES:
                lines[-1][-2:] = [f"+{len(labels) - number + len(lines[-1][-2:])} more"]
                break
            lines.append([])
        lines[-1].append(label)
    return lines


def _chips(lines: Sequence[Sequence[str]]) -> Iterator[Markup]:
    for number, line in enumerate(lines):
        y = PADDING + number * LINE
        for label, x in zip(line, accumulate(map(_width, line), initial=NUMBER_WIDTH)):
            yield tag("rect", x=x, y=y + 2, width=_width(label) - PADDING, height=LINE - 4, rx=3, class_="chip")
            yield tag("text", label, x=x + PADDING, y=y + 14)


def _bars(timing: Timing, longest: float) -> Iterator[Markup]:
    x = BOX_WIDTH + GAP + TIME_WIDTH
    yield tag("text", duration(timing.seconds), x=x - PADDING, y=18, text_anchor="end")
    for kind, seconds in (("time", timing.seconds), ("floor", min(timing.floor, timing.seconds))):
        yield tag("rect", x=x, y=9, width=BAR_WIDTH * seconds / longest, height=10, class_=kind)
