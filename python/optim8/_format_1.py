"""A parameter's state as release 0.1.0 kept it: in a state dict, or live in a pickled optimizer.

It had the header and the description at every width, and the description was not tensors.
"""

import torch

from ._entries import (
    ASIDE,
    DESCRIPTION,
    HEADER,
    ParamState,
    description,
    has_codes,
    integer,
    without_codes,
)
from ._keywords import CODECS
from ._sharding import Sharding, local

_CODECS = ("none", *CODECS)  # saved as the index
_PARTS = ("residual", "history")  # `parts` had a bit for each one that was saved
_DROPPED = ("parts", "checksum", "checksum_step")
SCALARS = (*HEADER[1:], *DESCRIPTION, *_DROPPED)  # but for step; no format has others


def _order_of(saved: object) -> tuple[int, ...]:
    """It was saved as a number, with a byte for each dimension."""
    if isinstance(saved, int):
        digits = abs(saved).to_bytes((saved.bit_length() + 7) // 8, "big")
        return tuple(digit - 1 for digit in digits)
    return tuple(saved) if isinstance(saved, tuple | list) else (-1,)


def _as_pairs(words: torch.Tensor, name: str) -> torch.Tensor:
    pairs = local(words).unsqueeze(-1).view(torch.uint8)
    return Sharding(words, name).spread(pairs, (*words.shape, 2))


def upgraded(state: ParamState, dims: int, name: str) -> ParamState:
    """In today's format. Any other state is returned as it is."""
    has_keys = state.keys() >= {*HEADER[1:], *DESCRIPTION} and ASIDE + "format" not in state
    if not has_keys or integer(state, "format", name) != 1:
        return state
    if "step" not in state:
        raise ValueError(f"{name}: the state lacks step")
    for bit, key in enumerate(_PARTS):
        if int(state.get("parts", 0)) >> bit & 1 and key not in state:
            raise ValueError(
                f"{name}: the saved {key} did not arrive. Build the optimizer with the rounding "
                "and percentile_clipping of the saved run"
            )
    state = {
        key: _as_pairs(value, name) if getattr(value, "dtype", None) == torch.int16 else value
        for key, value in state.items()
        if key not in _DROPPED
    }
    codec = state["codec"]
    codec = _CODECS.index(codec) if codec in _CODECS else integer(state, "codec", name)
    if not codec:
        return without_codes(state)
    if not has_codes(state):
        raise ValueError(f"{name}: the saved codes did not arrive")
    order = state["order"]
    order = _order_of(int(order) if isinstance(order, torch.Tensor) else order)
    if sorted(order) != list(range(dims)):
        raise ValueError(f"{name}: the state is for a tensor of {len(order)} dimensions")
    return state | description(codec - 1, order)
