"""What a state dict has beside the parameters' states: a list of integers in its first group.

It starts with the library's step state, which was all of it in format 1. The format and a census
follow. A distributed loader may pass over entries that the optimizer has no place for, and the
census shows that. It is all one key, since loaders also want each key of a group to be in the file.
"""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import _native
from ._entries import FORMAT, ParamState, coded_names, has_codes
from ._overlay import VACANT

KEY = "step_state"
WORDS = _native.STEP_STATE_BYTES // 8
FRESH = [0] * WORDS


class Census(NamedTuple):
    """How many parameters have each thing."""

    states: int
    codes: int
    codes_alone: int  # without values that were set beside them
    residual: int
    history: int

    @staticmethod
    def of(states: Iterable[ParamState]) -> "Census":
        stepped = [each for each in states if "step" in each]
        coded = list(filter(has_codes, stepped))
        return Census(
            len(stepped),
            len(coded),
            sum(coded_names(each).isdisjoint(each) for each in coded),
            sum("residual" in each for each in stepped),
            sum("history" in each for each in stepped),
        )

    def check_arrival(self, arrived: "Census") -> None:
        if arrived.states != self.states:  # the caller has chosen among them
            return
        for part, is_missing in {
            "codes": arrived.codes < self.codes,
            "moments": arrived.codes_alone > self.codes,
            "residual": arrived.residual < self.residual,
            "history": arrived.history < self.history,
        }.items():
            if is_missing:
                raise ValueError(
                    f"the saved {part} did not arrive. Build the optimizer with the optim_bits, "
                    "rounding and percentile_clipping of the saved run"
                )


def packed(words: list[int], states: Iterable[ParamState]) -> list[int]:
    return [*words, FORMAT, *Census.of(states)]


def with_vacancies(words: list[int]) -> list[object]:
    """A loader lays the list over it number by number, and that of format 1 is shorter."""
    return [*words, *[VACANT] * (1 + len(Census._fields))]


def unpacked(saved: Any) -> tuple[list[int], Census | None]:  # noqa: ANN401 - it is from a file
    """None is what a live group has."""
    try:
        given = FRESH if saved is None else saved
        numbers = [operator.index(each) for each in given if each is not VACANT]
    except TypeError:
        raise ValueError(f"{KEY} is {saved!r}, and should be a list of integers") from None
    words, rest = numbers[:WORDS], numbers[WORDS:]
    if rest and rest[0] != FORMAT:
        raise ValueError(f"{KEY} has format {rest[0]}, and this optim8 reads formats 1 to {FORMAT}")
    is_whole = len(words) == WORDS and len(rest) in (0, 1 + len(Census._fields))
    if not (is_whole and all(-(2**63) <= each < 2**63 for each in words)):
        raise ValueError(f"{KEY} is {saved!r}, which has the wrong length or a number out of range")
    _native.check_step_state(torch.tensor(words, device="cpu"))
    return words, Census(*rest[1:]) if rest else None
