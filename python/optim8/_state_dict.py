"""Loading and exporting state dicts. Loading builds all anew, so a failure changes nothing."""

from collections.abc import Iterator
from typing import Any, Literal

import torch

from . import _bitsandbytes_format, _checksum, _own_format, _torch_format
from ._geometry import Geometry
from ._options import IMPLEMENTATION_KEYS, STEP_KEYS, STORAGE_KEYS, Group, GroupOptions
from ._state import Layout, ParamState, array_names, check_format, conformed, moments_of, state_from
from ._stepper import States, check_step_options, name_of
from ._variants import check_arrays

StateDict = dict[str, Any]
Target = Literal["torch", "bitsandbytes"]

# In the first group. The live group has it too, as None, since torch.distributed.checkpoint takes
# only the live groups' keys from a flattened state dict.
STEP_STATE_KEY = "step_state"

# Keys of other optimizers' groups that would change or break this one if they were kept.
_FOREIGN_KEYS = ("alpha", "t_alpha", "t_beta3", "eps", *IMPLEMENTATION_KEYS)


def _merged_group(
    current: Group, saved: Group, defaults: Group, rule: str, from_bitsandbytes: bool
) -> Group:
    """What was saved wins. Options that another optimizer does not have stay as they are."""
    is_foreign = from_bitsandbytes or "optim_bits" not in saved
    if is_foreign:
        if from_bitsandbytes or _bitsandbytes_format.is_group(saved, rule):
            saved = _bitsandbytes_format.import_group(saved, rule)
        saved = {key: saved[key] for key in saved if key in defaults or key not in _FOREIGN_KEYS}
    kept = {key: current.get(key, default) for key, default in defaults.items()}
    # Whether gradients get zeroed is the training loop's affair, and torch's AdamW stays decoupled.
    ignored = [STEP_STATE_KEY, "zero_grad"]
    if is_foreign and rule == "adamw":
        ignored.append("decoupled_weight_decay")
    return kept | {key: value for key, value in saved.items() if key not in ignored}


def _loaded_state(
    saved: ParamState, current: ParamState, layout: Layout, group: Group, rule: str
) -> ParamState:
    geometry = layout.geometry
    if _bitsandbytes_format.is_state(saved):
        moments, step = _bitsandbytes_format.import_state(saved, geometry, group, rule)
    elif _own_format.is_state(saved):
        state = _own_format.unpacked(saved, geometry.name)
        check_format(state, geometry.name)
        state = _own_format.without_leftovers(state, current, geometry.name)
        check_arrays(array_names(state), rule, geometry.name)
        loaded = conformed(_own_format.placed(state, current, layout, rule), layout, rule)
        # A dict that this optimizer gave out may have had other state laid over it.
        if state["step"] is not current.get("step"):
            _checksum.verify(saved, state, geometry.name)
        return loaded
    else:
        moments, step = _torch_format.import_state(saved, geometry)
    check_arrays(set(moments), rule, geometry.name)
    return state_from(layout, moments, step)


def _each_param(
    groups: list[Group], packed: list[Group]
) -> Iterator[tuple[int, Any, torch.Tensor, str]]:
    """The group's index, the key in the state dict, the parameter and its name."""
    for group_index, (group, packed_group) in enumerate(zip(groups, packed, strict=True)):
        for index, (key, param) in enumerate(
            zip(packed_group["params"], group["params"], strict=True)
        ):
            yield group_index, key, param, name_of(groups, group_index, index)


def load(
    saved: StateDict, groups: list[Group], states: States, defaults: Group, rule: str
) -> tuple[list[Group], States]:
    """The packed groups and the state that an optimizer should have after loading."""
    if missing := {"state", "param_groups"} - saved.keys():
        raise ValueError(f"this is no optimizer's state dict: it lacks {sorted(missing)}")
    sizes, saved_sizes = (
        [len(each["params"]) for each in side] for side in (groups, saved["param_groups"])
    )
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of {sizes}"
        )
    from_bitsandbytes = any(map(_bitsandbytes_format.is_state, saved["state"].values()))
    merged = [
        _merged_group(current, each, defaults, rule, from_bitsandbytes)
        for current, each in zip(groups, saved["param_groups"], strict=True)
    ]
    merged[0][STEP_STATE_KEY] = None
    options = [GroupOptions(rule, group) for group in merged]
    for each, group in zip(options, merged, strict=True):
        each.validate(group["lr"])
    check_step_options(options)

    loaded: States = {}
    for group_index, key, param, name in _each_param(groups, merged):
        if saved["state"].get(key) and param.numel():
            layout = Layout(Geometry.of(param, name), options[group_index].options)
            loaded[param] = _loaded_state(
                saved["state"][key], states.get(param, {}), layout, merged[group_index], rule
            )
    return merged, loaded


def export(
    packed: list[Group], groups: list[Group], states: States, rule: str, target: Target
) -> StateDict:
    if target not in ("torch", "bitsandbytes"):
        raise ValueError(f"target={target!r} is not 'torch' or 'bitsandbytes'")
    ours = (*STORAGE_KEYS, *STEP_KEYS, STEP_STATE_KEY)
    export_group = (_torch_format if target == "torch" else _bitsandbytes_format).export_group
    exported_groups = [
        export_group({key: group[key] for key in group if key not in ours}, rule)
        for group in packed
    ]

    # torch's Adagrad makes its state up front, and expects to find it.
    needs_fresh = (rule, target) == ("adagrad", "torch")
    exported = {}
    for group_index, key, param, name in _each_param(groups, packed):
        group, state = groups[group_index], states.get(param)
        if not (needs_fresh or (state and state["step"])):
            continue
        geometry = Geometry.of(param, name)
        if not state:
            fresh = {"sum": geometry.zeros(param.dtype)}
            exported[key] = _torch_format.export_state(fresh, 0, geometry, group)
            continue
        layout = Layout(geometry, GroupOptions(rule, group).options)
        state = conformed(dict(state), layout, rule)
        moments, step = moments_of(state, geometry, rule), int(state["step"])
        if target == "torch":
            exported[key] = _torch_format.export_state(moments, step, geometry, group)
        else:
            exported[key] = _bitsandbytes_format.export_state(
                moments, step, geometry, rule, layout.state.bits == 8
            )
    return {"state": exported, "param_groups": exported_groups}
