"""Draw docs/speed.svg from the tables of docs/performance.md: python benchmarks/chart.py"""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {  # by the heading above a table
    "CUDA": "H200, float16, batch 1\nagainst compiled PyTorch",
    "CPU": "2 CPU cores, batch 1\nagainst onnxruntime, OpenVINO, LiteRT",
}


def ratios(page: str, heading: str) -> dict[str, float]:
    """The first ratio of each row of the first table under a heading."""
    table = next(block for block in page.split(f"# {heading}\n")[1].split("\n\n") if block.strip().startswith("|"))
    return {name: float(ratio) for name, ratio in re.findall(r"^\| ([^|*]+) \|.*? ([\d.]+)x \|", table, re.MULTILINE)}


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "axes.titlesize": 9})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(8.5, 3.6), sharex=True, layout="constrained")
    for axes, (heading, title) in zip(panels, PANELS.items()):
        found = ratios(page, heading)
        axes.bar_label(axes.barh(list(found), list(found.values()), color="#2f6f9f"), fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="fastest peer's time over Fusewright's, untuned", xlim=(0, 3.4))
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
