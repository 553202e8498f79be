"""The page's charts."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..results import Results
from ..workloads import CONTENDERS, WORKLOADS
from .markdown import number
from .tables import rates
from .targets import SOAK_FIGURES

_COLORS = {"ours": "#0072b2", "dbos": "#e69f00", "huey": "#009e73"}
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "svg.hashsalt": "the same results give the same file",
}


def _throughput(results: Results) -> Figure:
    """Each workload has a linear axis of its own: one scale for all would hide the slow ones."""
    cases = [name for name in WORKLOADS if rates(results, name, "dbos")]
    rows = (len(cases) + 1) // 2
    figure = Figure(figsize=(9, 1.2 * rows), layout="constrained")
    figure.suptitle("Durable turns per second: median and range. Each panel has its own scale.")
    for position, case in enumerate(cases, 1):
        axes = figure.add_subplot(rows, 2, position)
        axes.set_title(WORKLOADS[case].title, loc="left", fontsize=10)
        for row, (contender, color) in enumerate(_COLORS.items()):
            if values := rates(results, case, contender):
                median = statistics.median(values)
                bounds = [[median - min(values)], [max(values) - median]]
                axes.barh(row, median, xerr=bounds, color=color, error_kw={"linewidth": 1})
            label = number(median) if values else "n/a"
            axes.annotate(
                label, (max(values, default=0), row), (4, 0), textcoords="offset points", va="center"
            )
        is_first_column = position % 2 == 1
        axes.set_yticks(range(len(_COLORS)), [CONTENDERS[name] * is_first_column for name in _COLORS])
        axes.set(xticks=[], xlim=(0, 1.25 * axes.get_xlim()[1]), ylim=(len(_COLORS) - 0.4, -0.6))
        axes.spines["bottom"].set_visible(False)
    return figure


def _soak(results: Results) -> Figure:
    samples = results.figures("soak")[0]["samples"]
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), SOAK_FIGURES.items(), strict=True):
        values = [sample[name] for sample in samples]
        axes.plot([sample["turns"] / 1000 for sample in samples], values, color=_COLORS["ours"])
        axes.set(title=f"MiB of {title}", xlabel="Thousands of turns", ylim=(0, 1.15 * max(values)))
    return figure


CHARTS = {
    "peers": (_throughput, "throughput.svg", "Throughput on SQLite"),
    "soak": (_soak, "soak.svg", "The soak"),
}


def draw_charts(measured: dict[str, Results], folder: Path) -> dict[str, str]:
    """Save each chart that has results, and return the regions that show them."""
    regions = {}
    with matplotlib.rc_context(_STYLE):
        for section, (draw, name, caption) in CHARTS.items():
            if section in measured:
                draw(measured[section]).savefig(folder / name, metadata={"Date": None, "Creator": None})
                regions[f"{section}-chart"] = f"![{caption}]({name})"
    return regions
