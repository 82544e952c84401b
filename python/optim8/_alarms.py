"""Tells of a run that is not learning: again and again, but ever more rarely."""

import warnings

import torch

from . import _library as lib

_GROWTH = 4
_LONG_STREAK = 32  # a dynamic loss scale that starts too high comes down in fewer steps


class NonFiniteGradientWarning(RuntimeWarning):
    """Weights were left out of a step, or many steps in a row were skipped, because gradients were
    NaN, infinite or huge."""


def _warn(message: str) -> None:
    warnings.warn(message, NonFiniteGradientWarning, stacklevel=2)


class Alarms:
    """Each message has its own numbers, since Python shows the same text only once."""

    def __init__(self, device: torch.device, counts: lib.StepState) -> None:
        self._device = device
        self._reported = counts.nonfinite
        self._quiet_until, self._interval = 0, 1
        self._skipped, self._seen_at = counts.skipped_steps, 0
        self._streak, self._long_streak = 0, _LONG_STREAK

    def observe(self, step: int, nonfinite: int, skipped: int) -> None:
        """The counts as they were after that step of this process."""
        steps, self._seen_at = step - self._seen_at, step
        skips, self._skipped = skipped - self._skipped, skipped
        if skips < steps:
            self._streak, self._long_streak = 0, _LONG_STREAK
        elif skips:
            self._streak += skips
            if self._streak >= self._long_streak:
                self._long_streak = self._streak * _GROWTH
                _warn(
                    f"the last {self._streak} steps on {self._device} were all skipped because "
                    f"gradients were NaN or infinite ({skipped} so far): no weight is changing"
                )
        if nonfinite > self._reported and step >= self._quiet_until:
            news, self._reported = nonfinite - self._reported, nonfinite
            self._interval *= _GROWTH
            self._quiet_until = step + self._interval
            _warn(
                f"{news} weights on {self._device} were left unchanged because their gradients "
                f"were NaN, infinite or too large to square ({nonfinite} so far). "
                "optimizer.nonfinite_count(param) tells where. This will not be said again for "
                f"{self._interval} steps"
            )
