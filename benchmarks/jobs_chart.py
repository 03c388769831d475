"""Draws the README's chart of whole jobs, from the manual's table of their measured figures."""

from __future__ import annotations

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.chart import save

PAGE = Path(__file__).resolve().parents[1] / "docs/performance/accelerate.md"
HEADER = "| Job | Model | One thread | Two threads |"


def jobs() -> dict[str, dict[str, str]]:
    """Gives each job's models, with their figures on two threads as the table writes them."""
    table = PAGE.read_text().split(HEADER)[1].split("\n\n")[0]
    found: dict[str, dict[str, str]] = {}
    for row in table.splitlines()[2:]:
        job, model, _, figure = map(str.strip, row.strip("|").split("|"))
        found.setdefault(job, {})[model] = figure
    return found


def draw(path: Path) -> None:
    groups = jobs()
    heights = [len(models) for models in groups.values()]
    figure = Figure(figsize=(8, 1.8 + 0.24 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=heights)
    for axes, (job, models) in zip(panels, groups.items(), strict=True):
        bars = axes.barh(list(models), [float(x.removesuffix("x")) for x in models.values()], 0.7)
        axes.bar_label(bars, list(models.values()), padding=3, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(job, loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.margins(x=0.07)
        axes.tick_params(left=False, bottom=axes is panels[-1], labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[-1].set_xlabel("Speed with te.accelerate over speed without it; the line is no gain")
    figure.suptitle("Whole jobs on two threads of an Ice Lake Xeon", fontsize=10)
    save(figure, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=PAGE.with_name("jobs.svg"))
    draw(parser.parse_args().path)
