"""Finds damage to a saved state's tensors, which torch.load() does not look for.

It is a plain sum, which any one changed element alters and no change of layout or device does.
"""

import torch

from ._geometry import as_dtensor
from ._state import HEADER, ParamState, is_callers

KEYS = ("checksum", "checksum_step")
_NONE = -1  # as the step: shards have no checksum, since taking it would be a collective
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 1 << 20  # elements; the CPU widens what it sums


def _sum_of(state: ParamState) -> int | None:
    sums = []
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or key in HEADER or is_callers(key):
            continue
        if as_dtensor(value) is not None:
            return None
        words = (value if value.ndim else value[None]).view(_INTEGERS[value.itemsize])
        rows = max(1, _PIECE * len(words) // max(1, words.numel()))
        sums += [piece.sum(dtype=torch.int64) for piece in torch.split(words, rows)]
    return sum(map(int, sums)) % 2**63


def entries_for(state: ParamState) -> dict[str, int]:
    total = _sum_of(state)
    return dict(
        zip(KEYS, (0, _NONE) if total is None else (total, int(state["step"])), strict=True)
    )


def verify(saved: ParamState, state: ParamState, name: str) -> None:
    """`state` is `saved` unpacked. A state dict holds the live tensors, so one that was stepped
    before it was written has outgrown its checksum."""
    checksum, step = (saved.get(key) for key in KEYS)
    if (
        checksum is not None
        and step == int(state["step"])
        and _sum_of(state) not in (None, checksum)
    ):
        raise ValueError(
            f"{name}: the state does not match its checksum, so the file is damaged. "
            "If you have edited the state, delete its 'checksum'"
        )
