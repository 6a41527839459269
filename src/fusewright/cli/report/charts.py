"""Time and memory over the course of a run. Both have one column for each kernel."""

from collections.abc import Sequence

from fusewright.api.plan import PlanInfo
from fusewright.cli.floors import Timing
from fusewright.cli.report.markup import Markup, link, tag
from fusewright.cli.text import duration, size, summary, typed

HEIGHT = 100
THINNEST = 1.0  # No tensor should be too small to see.


def times(plan: PlanInfo, timings: Sequence[Timing]) -> Markup:
    longest = max((timing.seconds for timing in timings), default=0)

    def bar(number: int, seconds: float, kind: str) -> Markup:
        height = HEIGHT * seconds / (longest or 1)
        return tag("rect", x=number + 0.08, y=HEIGHT - height, width=0.84, height=height, class_=kind)

    columns = (
        link(
            number,
            tag("title", f"{number}: {summary(kernel.ops)}\n{duration(timing.seconds)}"),
            bar(number, longest, "column"),
            bar(number, timing.seconds, "time"),
            bar(number, timing.floor or 0, "floor"),
            tabindex=-1,
        )
        for number, (kernel, timing) in enumerate(zip(plan.kernels, timings))
    )
    return _chart(plan, f"Time of each kernel, up to {duration(longest)}; the dark part is its floor", *columns)


def workspace(plan: PlanInfo) -> Markup:
    scale = HEIGHT / (plan.workspace_bytes or 1)
    blocks = (
        link(
            x.kernels[0],
            tag("title", f"{typed(x.dtype, x.shape)}, {size(x.size)}\nkernels {x.kernels[0]} to {x.kernels[-1]}"),
            tag(
                "rect",
                x=x.kernels[0],
                y=HEIGHT - x.offset * scale - max(x.size * scale, THINNEST),
                width=x.kernels[-1] + 1 - x.kernels[0],
                height=max(x.size * scale, THINNEST),
                class_=f"tensor{number % 3}",
            ),
            tabindex=-1,
        )
        for number, x in enumerate(plan.auxiliary)
        if x.kernels
    )
    caption = f"The workspace of {size(plan.workspace_bytes)}: where each intermediate tensor lies, while it is needed"
    return _chart(plan, caption, *blocks)


def _chart(plan: PlanInfo, caption: str, *shapes: Markup) -> Markup:
    cursor = tag("rect", x=-2, y=0, width=1, height=HEIGHT, class_="cursor")
    picture = tag("svg", *shapes, cursor, viewBox=f"0 0 {len(plan.kernels) or 1} {HEIGHT}", preserveAspectRatio="none")
    return tag("figure", tag("figcaption", caption), picture)
