"""set_state_dict(full_state_dict=True) asks the optimizer for its state dict, lays the saved
entries over it, and has the result loaded. It raises KeyError for a saved scalar that has no place
there, and leaves the optimizer's own entries where the saved run had none."""

import inspect
from collections.abc import Iterable

import torch

from ._entries import ARRAY_NAMES, CODE_KEYS, CODES, ParamState, coded_names, split
from ._format_1 import SCALARS, upgraded
from ._state import Layout

VACANT = object()  # a place that a saved entry may take


def is_being_prepared() -> bool:
    """Whether that loader is what asks for a state dict. Nothing but the call stack tells."""
    callers, frame = set(), inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            callers.add(frame.f_code.co_name)
        frame = frame.f_back
    return callers >= {"_load_optim_state_dict", "_get_optim_state_dict"}


def with_vacancies(own: ParamState, keys: Iterable[str] = SCALARS) -> ParamState:
    """By default, for the scalars of state that has another width or format."""
    return dict.fromkeys(keys, VACANT) | own


def without_vacancies(saved: ParamState) -> ParamState:
    return {key: value for key, value in saved.items() if value is not VACANT}


def saved_part(state: ParamState, current: ParamState, layout: Layout) -> ParamState:
    """Of a state that this loader has made, and else all of it. The saved arrays are those that are
    new. The optimizer's own arrive beside them if they are of another width or of other options.
    `layout` is that of the saved options."""
    was_overlaid = state.keys() >= set(SCALARS)  # a saved format 1 has them too, but no live tensor
    state = upgraded(without_vacancies(state), len(layout.geometry.shape), layout.geometry.name)
    if not was_overlaid:
        return state

    def is_old(key: str) -> bool:
        return id(state[key]) == id(current.get(key))

    arrays = state.keys() & (ARRAY_NAMES | CODE_KEYS)
    if not all(map(is_old, arrays)):
        wanted = {*layout.buffers, *layout.names, *(each + CODES for each in layout.names)}
        unwanted = split(state, layout.rule)[0].keys() & ({*arrays, "residual", "history"} - wanted)
        state = {key: state[key] for key in state if not (key in unwanted and is_old(key))}
    names = coded_names(state)
    if not any(is_old(each + CODES) for each in names):
        return {key: state[key] for key in state if not (key in names and is_old(key))}
    step = state.get("step")
    is_torchs = isinstance(step, torch.Tensor) and step.is_floating_point() and not is_old("step")
    if is_torchs and names.isdisjoint(state):
        raise ValueError(
            f"{layout.geometry.name}: the step count is torch.optim's, but its moments did not "
            "arrive. Convert such a state dict without broadcast_from_rank0"
        )
    return state
