"""Sets each contender's final held-out losses against those of the 32-bit runs."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from .contenders import BASELINE
from .run import Case, Result, Run


@dataclass
class Comparison:
    """Both lists have a result for each seed, in the same order."""

    case: Case
    contender: str
    results: list[Result]
    baseline: list[Result]

    @property
    def losses(self) -> list[float]:
        return [result.held_out_loss[-1] for result in self.results]

    @property
    def baseline_losses(self) -> list[float]:
        return [result.held_out_loss[-1] for result in self.baseline]

    @property
    def spread(self) -> tuple[float, float]:
        return min(self.baseline_losses), max(self.baseline_losses)

    @property
    def gaps(self) -> list[float]:
        return [own - base for own, base in zip(self.losses, self.baseline_losses, strict=True)]

    @property
    def gap_error(self) -> float:
        """The standard error of the mean gap. statistics.stdev would fail on a diverged run."""
        mean, count = fmean(self.gaps), len(self.gaps)
        return math.sqrt(sum((gap - mean) ** 2 for gap in self.gaps) / (count - 1) / count)

    @property
    def verdict(self) -> str:
        """A tie is a mean loss between the lowest and the highest of the 32-bit runs."""
        if not all(map(_learned, self.baseline)):
            return "32-bit did not learn"
        if self.contender == BASELINE:
            return ""
        if not all(map(_learned, self.results)):
            return "diverged"
        lowest, highest = self.spread
        mean = fmean(self.losses)
        return "better" if mean < lowest else "worse" if mean > highest else "tie"

    def is_within(self, percent: float) -> bool:
        """All runs learned, and a worse loss is at most that far above the 32-bit mean."""
        if self.verdict == "worse":
            return fmean(self.gaps) <= percent / 100 * fmean(self.baseline_losses)
        return all(map(_learned, self.results + self.baseline))


def _learned(result: Result) -> bool:
    return result.held_out_loss[-1] < result.held_out_loss[0]  # false for a NaN too


def compare(results: dict[Run, Result]) -> list[Comparison]:
    """One for each case and contender, the baseline included."""
    runs_of: dict[tuple[Case, str], list[Run]] = defaultdict(list)
    for run in results:
        runs_of[run.case, run.contender].append(run)
    return [
        Comparison(
            case,
            contender,
            [results[run] for run in runs],
            [results[Run(case, BASELINE, run.seed)] for run in runs],
        )
        for (case, contender), runs in runs_of.items()
    ]
