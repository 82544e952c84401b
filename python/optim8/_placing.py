"""Copies a loaded state to where its parameter is, which may be a shard."""

import copy

import torch

from ._entries import DESCRIPTION, HEADER, ParamState, has_codes, without_codes
from ._geometry import Geometry, as_dtensor, check_memory, local
from ._state import Layout, moments_of


def placed(own: ParamState, current: ParamState, layout: Layout, rule: str) -> ParamState:
    """A copy of the optimizer's entries, sharded like the parameter. A loader that filled the
    optimizer's own tensors hands them back, and they need no copy."""
    geometry, scales = layout.geometry, own.get("scales")
    has_whole_codes = has_codes(own) and scales is not None and as_dtensor(scales) is None
    if has_whole_codes and as_dtensor(geometry.param) is not None and not layout.fits(own):
        # Their blocks may cross the cuts.
        own = without_codes(own) | moments_of(own, geometry.unsharded(), rule)
    return {
        key: _copy_of(key, value, geometry)
        if isinstance(value, torch.Tensor) and value is not current.get(key)
        else value
        for key, value in own.items()
    }


def _copy_of(key: str, value: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    check_memory(local(value), f"{geometry.name}: {key}")
    if key in DESCRIPTION:
        return local(value).to("cpu", copy=True)
    if key in (*HEADER, "history"):
        return local(value).clone()
    return geometry.spread(geometry.part_of(value, key).clone(), tuple(value.shape))


def copy_of_callers(value: object, device: torch.device) -> object:
    """As in torch, tensors go to the parameter's device. They keep their dtype."""
    if isinstance(value, torch.Tensor):
        return value.clone() if as_dtensor(value) is not None else value.to(device, copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: copy_of_callers(each, device) for key, each in value.items()})
        return copied
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(copy_of_callers(each, device) for each in value)
    return value
