"""Parameters that are one weight: the same tensor listed twice, or tensors that share all their
memory. The first is stepped, with the sum of their gradients, and has the state."""

from collections import defaultdict
from contextlib import suppress

import torch

from ._binding import check_grad
from ._geometry import Geometry, extent_of, is_wrapper

Tie = list[int]  # positions among all parameters


def _identity(param: torch.Tensor) -> object:
    """A DTensor counts as a wrapper. Its ranks must agree, and empty shards have no address."""
    if param.layout != torch.strided or is_wrapper(param) or not param.data_ptr():
        return id(param)
    is_dense = extent_of(param) == param.numel()
    extent = param.numel() if is_dense else (param.shape, param.stride())
    return param.data_ptr(), param.device, param.dtype, extent


def ties_in(params: list[torch.Tensor]) -> list[Tie]:
    with suppress(RuntimeError):  # a sparse tensor has no address
        addresses = list(filter(None, map(torch.Tensor.data_ptr, params)))
        if len(set(addresses)) == len(addresses) and (
            len(addresses) == len(params) or len(set(map(id, params))) == len(params)
        ):
            return []
    positions = defaultdict(list)
    for position, param in enumerate(params):
        positions[_identity(param)].append(position)
    return [tie for tie in positions.values() if len(tie) > 1]


def _as_seen_by(first: Geometry, geometry: Geometry, grad: torch.Tensor) -> torch.Tensor:
    """The gradient of another view of the first one's memory, as the first one's."""
    check_grad(geometry, grad)
    weight = first.weight
    if (geometry.weight.shape, geometry.weight.stride()) == (weight.shape, weight.stride()):
        return grad
    in_memory_order = grad.permute(geometry.order).contiguous()
    return in_memory_order.as_strided(weight.shape, weight.stride())


def joint_grad(members: list[Geometry], grads: list[torch.Tensor | None]) -> torch.Tensor | None:
    """A gradient that several of them share counts once."""
    parts = [
        _as_seen_by(members[0], geometry, grad)
        for geometry, grad in zip(members, grads, strict=True)
        if grad is not None
    ]
    distinct = list({(_identity(part), part.stride()): part for part in parts}.values())
    return sum(distinct[1:], distinct[0]) if distinct else None
