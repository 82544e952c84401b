"""A parameter's state in optim8's own state dicts.

It is the live state, in the forms that torch.distributed can handle. `codec` and `order` are
numbers, since a flattened state dict holds only those and tensors. An int16 tensor is viewed as
pairs of bytes, since neither NCCL nor gloo can gather int16. `parts` says which optional tensors
were saved, since a distributed load passes over those that the optimizer has no place for.
"""

import torch

from . import _checksum
from . import _library as lib
from ._geometry import Geometry, as_dtensor, local, spread_like
from ._state import CODES, HEADER, PLAIN, Layout, ParamState, array_names, is_callers, moments_of

_CODECS = (PLAIN, *lib.CODECS)
_OPTIONAL = ("residual", "history")


def is_state(saved: ParamState) -> bool:
    return "format" in saved


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return spread_like(tensor, local(tensor).unsqueeze(-1).view(torch.uint8), (*tensor.shape, 2))


def _from_bytes(pairs: torch.Tensor) -> torch.Tensor:
    part = local(pairs) if local(pairs).stride(-1) == 1 else local(pairs).contiguous()
    return spread_like(pairs, part.view(torch.int16).squeeze(-1), tuple(pairs.shape[:-1]))


def _tensors_of(state: ParamState, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {key: value for key, value in state.items() if getattr(value, "dtype", None) == dtype}


def packed(state: ParamState) -> ParamState:
    if not is_state(state):
        return dict(state)
    order = int.from_bytes(bytes(dim + 1 for dim in state["order"]), "big")
    pairs = {key: _as_bytes(value) for key, value in _tensors_of(state, torch.int16).items()}
    parts = sum(1 << bit for bit, key in enumerate(_OPTIONAL) if key in state)
    numbers = {"codec": _CODECS.index(state["codec"]), "order": order, "parts": parts}
    return state | pairs | numbers | _checksum.entries_for(state)


def unpacked(saved: ParamState, name: str) -> ParamState:
    """What is not valid stays as it is, for the later checks to refuse."""
    state = {key: value for key, value in saved.items() if key not in _checksum.KEYS}
    parts = state.pop("parts", 0)
    for bit, key in enumerate(_OPTIONAL):
        if parts >> bit & 1 and key not in state:
            raise ValueError(
                f"{name}: the saved {key} did not arrive. Build the optimizer with the rounding "
                "and percentile_clipping of the saved run"
            )
    if isinstance(codec := state.get("codec"), int) and 0 <= codec < len(_CODECS):
        state["codec"] = _CODECS[codec]
    if isinstance(order := state.get("order"), int):
        digits = abs(order).to_bytes((order.bit_length() + 7) // 8, "big")
        state["order"] = tuple(digit - 1 for digit in digits)
        for key, value in _tensors_of(state, torch.uint8).items():
            if value.shape[len(digits) :] == (2,):
                state[key] = _from_bytes(value)
    return state


def _without_codes(state: ParamState) -> ParamState:
    plain = {key: state[key] for key in state if not key.endswith(CODES) and key != "scales"}
    return plain | {"codec": PLAIN}


def without_leftovers(state: ParamState, current: ParamState, name: str) -> ParamState:
    """set_state_dict(full_state_dict=True) lays the saved entries over the optimizer's own. If one
    side has codes and the other values, both arrive, and the saved ones are those that are new."""
    values = array_names(state) & state.keys()
    has_codes = any(key.endswith(CODES) for key in state)
    if has_codes and values - current.keys():
        return _without_codes(state)
    if has_codes and torch.as_tensor(state["step"]).is_floating_point():
        raise ValueError(
            f"{name}: the step count is torch.optim's, but its moments did not arrive. "
            "Convert such a state dict without broadcast_from_rank0"
        )
    return {key: state[key] for key in state if not (has_codes and key in values)}


def placed(state: ParamState, current: ParamState, layout: Layout, rule: str) -> ParamState:
    """A copy whose tensors are sharded like the parameter."""
    geometry = layout.geometry
    scales = state.get("scales")
    has_whole_codes = isinstance(scales, torch.Tensor) and as_dtensor(scales) is None
    if has_whole_codes and as_dtensor(geometry.param) is not None and not layout.fits(state):
        # Their blocks may cross the cuts.
        state = _without_codes(state) | moments_of(state, geometry.unsharded(), rule)
    return {
        key: _own_copy(key, value, current, geometry) if isinstance(value, torch.Tensor) else value
        for key, value in state.items()
    }


def _own_copy(
    key: str, value: torch.Tensor, current: ParamState, geometry: Geometry
) -> torch.Tensor:
    """A loader that filled the optimizer's own tensors hands them back, and they need no copy."""
    if id(value) == id(current.get(key)):
        return value
    if is_callers(key):
        return value.clone()
    if key in (*HEADER, "history"):
        return local(value).clone()
    return geometry.spread(geometry.part_of(value, key).clone(), tuple(value.shape))
