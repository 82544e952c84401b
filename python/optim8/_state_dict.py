"""Loading and exporting state dicts. Loading builds all anew, so a failure changes nothing."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from . import _bitsandbytes_format, _overlay, _placing, _step_state, _torch_format
from ._entries import ParamState, coded_names, split
from ._format_1 import upgraded
from ._geometry import Geometry
from ._options import IMPLEMENTATION_KEYS, STEP_KEYS, STORAGE_KEYS, Group, GroupOptions
from ._state import Layout, conformed, moments_of, state_from
from ._stepper import States, check_step_options, name_of
from ._variants import check_arrays, refuse_another_rules

StateDict = dict[str, Any]
Target = Literal["torch", "bitsandbytes"]

# bitsandbytes puts these in the groups of every rule.
_ALWAYS_IN_BITSANDBYTES = ("alpha", "t_alpha", "t_beta3", "eps")


class Loaded(NamedTuple):
    """What an optimizer should have after loading."""

    packed_groups: list[Group]
    states: dict[Any, Any]  # by parameter, and the caller's own entries
    step_state: list[int]


class Receiver(NamedTuple):
    """What loading needs to know of an optimizer."""

    rule: str
    groups: list[Group]
    states: States
    defaults: Group
    fixes_width: bool


def _merged_group(into: Receiver, current: Group, saved: Group, from_bitsandbytes: bool) -> Group:
    """What was saved wins. Options that another optimizer does not have stay as they are."""
    # Whether gradients get zeroed is the training loop's affair, and so is whether GradScaler
    # unscales them, which `fused` decides.
    ignored = {_step_state.KEY, "zero_grad", *IMPLEMENTATION_KEYS}
    if into.fixes_width:
        ignored.add("optim_bits")
    if from_bitsandbytes or "optim_bits" not in saved:
        if from_bitsandbytes or _bitsandbytes_format.is_group(saved, into.rule):
            saved = _bitsandbytes_format.import_group(saved, into.rule)
            if from_bitsandbytes or "t_alpha" in saved:
                ignored |= set(_ALWAYS_IN_BITSANDBYTES) - into.defaults.keys()
        if into.rule == "adamw":  # torch's stays decoupled too
            ignored.add("decoupled_weight_decay")
    kept = {key: current.get(key, default) for key, default in into.defaults.items()}
    return kept | {key: value for key, value in saved.items() if key not in ignored}


def _loaded_state(
    saved: ParamState, current: ParamState, layout: Layout, group: Group, rule: str
) -> ParamState:
    geometry = layout.geometry
    if _bitsandbytes_format.is_state(saved):
        moments, step = _bitsandbytes_format.import_state(saved, geometry, group, rule)
        check_arrays(set(moments), rule, geometry.name)
        state = state_from(layout, moments, step)
    else:
        refuse_another_rules({*saved, *coded_names(saved)}, rule, geometry.name)
        own, callers = split(saved, rule)
        device = geometry.weight.device
        state = {key: _placing.copy_of_callers(callers[key], device) for key in callers}
        if not own:
            return state
        own = _placing.placed(own, current, layout, rule)
        state = conformed(own | state, layout, rule)
    layout.check()
    return state


def _each_param(
    groups: list[Group], packed: list[Group]
) -> Iterator[tuple[int, Any, torch.Tensor, str]]:
    """The group's index, the key in the state dict, the parameter and its name."""
    for group_index, (group, packed_group) in enumerate(zip(groups, packed, strict=True)):
        for index, (key, param) in enumerate(
            zip(packed_group["params"], group["params"], strict=True)
        ):
            yield group_index, key, param, name_of(groups, group_index, index)


def load(saved: StateDict, into: Receiver) -> Loaded:
    rule, groups = into.rule, into.groups
    if missing := {"state", "param_groups"} - saved.keys():
        raise ValueError(f"this is no optimizer's state dict: it lacks {sorted(missing)}")
    sizes, saved_sizes = (
        [len(each["params"]) for each in side] for side in (groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of {sizes}"
        )
    keys = {key for group in saved["param_groups"] for key in group["params"]}
    of_params = {key: state for key, state in saved["state"].items() if key in keys}
    from_bitsandbytes = any(map(_bitsandbytes_format.is_state, filter(None, of_params.values())))
    merged = [
        _merged_group(into, current, each, from_bitsandbytes)
        for current, each in zip(groups, saved["param_groups"], strict=True)
    ]
    merged[0][_step_state.KEY] = None
    step_state, census = _step_state.unpacked(saved["param_groups"][0].get(_step_state.KEY))
    options = [GroupOptions(rule, group) for group in merged]
    for each, group in zip(options, merged, strict=True):
        each.validate(group["lr"])
    check_step_options(options)

    states = {key: state for key, state in saved["state"].items() if key not in keys}
    arrived = {}
    for group_index, key, param, name in _each_param(groups, merged):
        if of_params.get(key) and param.numel():
            layout = Layout(Geometry.of(param, name), options[group_index].options)
            current = into.states.get(param, {})
            state = upgraded(_overlay.without_vacancies(of_params[key]), param.dim(), name)
            arrived[key] = _overlay.without_leftovers(state, current, layout, rule)
            states[param] = _loaded_state(arrived[key], current, layout, merged[group_index], rule)
    if census and into.states:  # such loaders give the optimizer state first
        census.check_arrival(_step_state.Census.of(arrived.values()))
    return Loaded(merged, states, step_state)


def export(
    packed: list[Group], groups: list[Group], states: States, rule: str, target: Target
) -> StateDict:
    if target not in ("torch", "bitsandbytes"):
        raise ValueError(f"target={target!r} is not 'torch' or 'bitsandbytes'")
    ours = (*STORAGE_KEYS, *STEP_KEYS, _step_state.KEY)
    export_group = (_torch_format if target == "torch" else _bitsandbytes_format).export_group
    exported_groups = [
        export_group({key: group[key] for key in group if key not in ours}, rule)
        for group in packed
    ]

    # torch's Adagrad makes its state up front, and expects to find it.
    needs_fresh = (rule, target) == ("adagrad", "torch")
    exported = {key: states[key] for key in states if not isinstance(key, torch.Tensor)}
    for group_index, key, param, name in _each_param(groups, packed):
        group, state = groups[group_index], states.get(param, {})
        if not (needs_fresh or state):
            continue
        geometry = Geometry.of(param, name)
        layout = Layout(geometry, GroupOptions(rule, group).options)
        own, callers = split(conformed(state, layout, rule), rule)
        moments, step = moments_of(own, geometry, rule), int(own["step"])
        if not (needs_fresh or step):
            continue
        if target == "torch":
            exported[key] = _torch_format.export_state(moments, step, geometry, group)
        else:
            exported[key] = _bitsandbytes_format.export_state(
                moments, step, geometry, rule, layout.has_codes
            )
        exported[key] |= callers
    return {"state": exported, "param_groups": exported_groups}
