"""Sets an optimizer's updates against the exact ones."""

from typing import NamedTuple

import torch
from torch import Tensor


class Errors(NamedTuple):
    """The package's docstring defines them."""

    error: float
    drift: float
    spike: float
    flipped: float | None
    stopped: float | None


class Sums:
    """What is kept of a sequence of updates, or of their errors."""

    def __init__(self) -> None:
        self.total = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        self.total = self.total + values
        self.squares = self.squares + values.dot(values)


class Tally:
    def __init__(self, of_signs: bool) -> None:
        self._of_signs = of_signs
        self._exact, self._errors = Sums(), Sums()
        self._peak = self._exact_peak = torch.zeros(())
        self._moving = self._flipped = self._stopped = 0

    def add(self, update: Tensor, exact: Tensor) -> None:
        self._exact.add(exact)
        self._errors.add(update - exact)
        self._peak = self._peak.maximum(update.abs().max())
        self._exact_peak = self._exact_peak.maximum(exact.abs().max())
        if self._of_signs:
            self._moving += int(exact.count_nonzero())
            self._flipped += int((update * exact < 0).count_nonzero())
            self._stopped += int(exact[update == 0].count_nonzero())

    def errors(self) -> Errors:
        return Errors(
            error=float((self._errors.squares / self._exact.squares).sqrt()),
            drift=float(
                torch.linalg.norm(self._errors.total) / torch.linalg.norm(self._exact.total)
            ),
            spike=float(self._peak / self._exact_peak),
            flipped=self._flipped / self._moving if self._of_signs else None,
            stopped=self._stopped / self._moving if self._of_signs else None,
        )
