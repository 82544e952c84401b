"""One rule's picture: for each workload the loss curves, and below them the gaps to 32-bit."""

from math import isfinite
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .comparison import Comparison
from .contenders import BASELINE, CONTENDERS, RULES

_COLOURS = dict(
    zip(
        (BASELINE, *CONTENDERS),
        ("black", "#0072b2", "#009e73", "#56b4e9", "#d55e00", "#cc79a7"),
        strict=True,
    )
)
_LINES = {"fp32": "-", "bf16": "--"}
_BAND = "#dddddd"


def _draw_curves(axes: Axes, compared: list[Comparison]) -> None:
    for comparison in compared:
        curves = (result.held_out_loss for result in comparison.results)
        axes.plot(
            comparison.results[0].steps,
            [fmean(losses) for losses in zip(*curves, strict=True)],
            _LINES[comparison.case.weights],
            color=_COLOURS[comparison.contender],
            linewidth=3 if comparison.contender == BASELINE else 1.3,  # the others lie on it
        )
    # The first drop would flatten the rest, so the view ends a little above what follows it.
    later = [x for c in compared for r in c.results for x in r.held_out_loss[1:] if isfinite(x)]
    if later and (span := max(later) - min(later)):
        axes.set_ylim(min(later) - 0.05 * span, max(later) + 0.3 * span)
    first = compared[0]
    millions = first.results[0].parameters / 1e6
    axes.set_title(f"{first.case.workload}, {millions:.2g}M parameters", fontsize="medium")
    axes.set_xlabel("step")


def _draw_gaps(axes: Axes, compared: list[Comparison]) -> None:
    labels = []
    for row, comparison in enumerate(c for c in compared if c.contender != BASELINE):
        colour, centre = _COLOURS[comparison.contender], fmean(comparison.baseline_losses)
        lowest, highest = comparison.spread
        axes.barh(row, highest - lowest, 0.8, lowest - centre, color=_BAND)
        axes.plot(comparison.gaps, [row] * len(comparison.gaps), "|", color=colour, markersize=11)
        axes.plot(fmean(comparison.gaps), row, "o", color=colour)
        beside = axes.get_yaxis_transform()
        axes.text(1.02, row, comparison.verdict, transform=beside, va="center", color=colour)
        labels.append(f"{comparison.contender}, {comparison.case.weights}")
    axes.axvline(0, color="black", linewidth=0.6, zorder=1)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params("x", nbins=4)
    axes.set_xlabel("final loss minus 32-bit's")


def plot_rule(compared: list[Comparison], text_name: str, path: Path) -> None:
    workloads = list(dict.fromkeys(c.case.workload for c in compared))
    contenders = dict.fromkeys(c.contender for c in compared)
    weights = dict.fromkeys(c.case.weights for c in compared)
    heights = [2.6, 0.4 + 0.3 * (len(contenders) - 1) * len(weights)]
    figure = Figure((3 + 2.7 * len(workloads), 1.8 + sum(heights)), layout="constrained")
    grid = figure.subplots(2, len(workloads), squeeze=False, height_ratios=heights)
    for (curves, gaps), workload in zip(grid.T, workloads, strict=True):
        column = [c for c in compared if c.case.workload == workload]
        _draw_curves(curves, column)
        _draw_gaps(gaps, column)
        gaps.tick_params(labelleft=workload == workloads[0])
    grid[0, 0].set_ylabel("held-out loss, nats a token")

    key = [Line2D([], [], color=_COLOURS[name], label=name) for name in contenders]
    key += [Line2D([], [], color="grey", ls=_LINES[w], label=f"{w} weights") for w in weights]
    seed = Line2D([], [], color="grey", ls="", marker="|", markersize=11, label="one seed's gap")
    mean = Line2D([], [], color="grey", ls="", marker="o", label="mean gap")
    band = Patch(color=_BAND, label="32-bit seed spread")
    figure.legend(
        handles=[*key, seed, mean, band],
        loc="outside lower center",
        ncols=min(4, 2 + len(workloads)),
        frameon=False,
    )
    rule, seeds = RULES[compared[0].case.rule].name, len(compared[0].results)
    figure.suptitle(f"{rule} on {text_name}, {seeds} seeds", parse_math=False)
    figure.savefig(path, dpi=100)
