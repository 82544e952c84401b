"""The results as a Markdown table, over the seeds."""

from collections import defaultdict
from statistics import fmean

from console.markdown_table import markdown_table

from .measure import Result

_LEGEND = (
    "Error and drift are means over the seeds, in percent, and ± is half the range. "
    "Spike is the largest."
)


def _cells(seeds: list[Result]) -> list[str]:
    errors = [100 * each.errors.error for each in seeds]
    return [
        f"{fmean(errors):.2f} ± {(max(errors) - min(errors)) / 2:.2f}",
        f"{100 * fmean(each.errors.drift for each in seeds):.2f}",
        f"{max(each.errors.spike for each in seeds):.2f}",
    ]


def _of_signs(seeds: list[Result]) -> str:
    first = seeds[0]
    flipped = fmean(each.errors.flipped or 0 for each in seeds)
    stopped = fmean(each.errors.stopped or 0 for each in seeds)
    return (
        f"- {first.rule}, {first.optimizer}, {first.workload}: "
        f"{flipped:.2%} of the signs flipped, {stopped:.2%} stopped"
    )


def report(results: list[Result]) -> str:
    grouped: dict[tuple[str, str, float], dict[str, list[Result]]] = defaultdict(dict)
    for each in results:
        by_workload = grouped[each.rule, each.optimizer, each.state_bytes]
        by_workload.setdefault(each.workload, []).append(each)

    rows, notes = [["Rule", "Optimizer", "Bytes"]], []
    for workload in dict.fromkeys(each.workload for each in results):
        rows[0] += f"Error, {workload}", "Drift", "Spike"
    for (rule, optimizer, size), by_workload in grouped.items():
        rows.append([rule, optimizer, f"{size:.2f}"])
        for seeds in by_workload.values():
            rows[-1] += _cells(seeds)
            if seeds[0].errors.flipped is not None:
                notes.append(_of_signs(seeds))

    return "\n".join([markdown_table(rows[0], rows[1:]), "", _LEGEND, *notes])
