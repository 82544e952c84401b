"""The results as text."""

import statistics
from collections import Counter
from collections.abc import Iterator

from .cases import FLOOR, PYTHON, C
from .results import Result, Run, Spread

_ROW = "  {:13} {:>10}  {:21} {:21} {:>6}  {}"


def _ratio(spread: Spread | None) -> str:
    if not spread:
        return "-"
    digits = 2 if spread.median < 10 else 1
    return f"{spread.median:.{digits}f}x ({spread.low:.{digits}f}-{spread.high:.{digits}f})"


def _milliseconds(result: Result, contender: str) -> str:
    seconds = result.seconds.get(contender)
    return f"{1e3 * statistics.median(seconds):.4f}" if seconds else "-"


def heading(run: Run) -> Iterator[str]:
    yield from (f"{device}: {hardware}" for device, hardware in run.hardware.items())
    yield ", ".join(f"{name} {version}" for name, version in run.versions.items())
    yield "How many times as fast optim8 is: the median of the rounds' ratios, and their quartiles."
    yield ""
    yield _ROW.format("", "ms a step", "through Python", "through C", "target", "").rstrip()


def rows(result: Result) -> Iterator[str]:
    title = f"{result.name}: {result.parameters:,} parameters"
    if result.skipped:
        yield f"{title}, not run: {result.skipped}"
        return
    floor = "device copy" if result.name.startswith("cuda/") else "bare loop"
    low, median, high = (bandwidth / 1e9 for bandwidth in result.floor_bandwidth())
    yield (
        f"{title}, {result.kernels}, rounds: {len(result.seconds[FLOOR])}, "
        f"{floor} at {median:.0f} GB/s ({low:.0f}-{high:.0f})"
    )
    for route in PYTHON, C:
        yield _ROW.format(route, _milliseconds(result, route), *[""] * 4).rstrip()
    for rival, target in result.targets.items():
        yield _ROW.format(
            floor if rival == FLOOR else rival,
            _milliseconds(result, rival),
            _ratio(result.speedup(PYTHON, rival)),
            _ratio(result.speedup(C, rival)),
            f"{target:g}x" if target else "",
            result.verdict(rival) or "",
        ).rstrip()
    yield from (f"  {name} failed: {why}" for name, why in result.failures.items())


def summary(run: Run) -> Iterator[str]:
    verdicts = Counter(result.verdict(rival) for result in run.results for rival in result.targets)
    yield ""
    yield "Targets: " + ", ".join(f"{verdicts[v]} {v}" for v in ("met", "missed", "not run"))
    yield from run.notes
