"""State dicts for torch.optim. Its own need no import: they have the form of 32-bit state."""

import torch

from ._entries import ParamState
from ._geometry import Geometry
from ._options import Group
from ._state import Moments, uncentered

_ALWAYS_COUPLED = ("rmsprop", "sgd", "adagrad")


def export_group(group: Group, rule: str) -> Group:
    if rule in _ALWAYS_COUPLED and group["decoupled_weight_decay"] and group["weight_decay"]:
        raise ValueError(f"torch.optim has no decoupled_weight_decay for {rule}")
    return group


def export_state(moments: Moments, step: int, geometry: Geometry, group: Group) -> ParamState:
    moments = dict(moments)
    if "variance" in moments:
        moments["square_avg"] = uncentered(moments)
        del moments["variance"]
    if "sum" in moments:  # the library applies the initial value in each step, as a lower bound
        moments["sum"] = moments["sum"].clamp_min(group["initial_accumulator_value"])
    shape = tuple(geometry.param.shape)
    state: ParamState = {
        key: geometry.spread(value.clone(), shape) for key, value in moments.items()
    }
    state["step"] = torch.tensor(
        step, dtype=torch.float32 if step < 2**24 else torch.float64, device="cpu"
    )
    return state
