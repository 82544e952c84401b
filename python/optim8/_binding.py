"""One parameter as the library sees it. Making a binding is slow, so steps reuse it."""

import torch

from . import _library as lib
from ._atomic import replace_contents
from ._entries import ParamState
from ._footprint import Footprint
from ._geometry import Geometry, as_dtensor, check_memory, local
from ._options import GroupOptions
from ._state import Layout, conformed


def check_grad(geometry: Geometry, grad: torch.Tensor) -> None:
    name, weight, part = geometry.name, geometry.weight, local(grad)
    if not isinstance(part, torch.Tensor):
        raise TypeError(f"{name} has a main_grad of type {type(part).__name__}, not a tensor")
    if part.layout != torch.strided:
        raise ValueError(f"{name} has a sparse gradient, and only dense ones are supported")
    if part.dtype not in lib.DTYPES:
        raise ValueError(f"{name} has a gradient of {part.dtype}, which is not supported")
    param, spread = as_dtensor(geometry.param), as_dtensor(grad)
    if param is not None and spread is not None and spread.placements != param.placements:
        raise ValueError(
            f"{name} is placed as {param.placements}, and its gradient as {spread.placements}"
        )
    if (part.shape, part.device) != (weight.shape, weight.device):
        raise ValueError(
            f"{name} is {tuple(weight.shape)} on {weight.device}, "
            f"and its gradient is {tuple(part.shape)} on {part.device}"
        )
    check_memory(weight, name)
    check_memory(part, f"{name} has a gradient that")


def _attach(state: ParamState, layout: Layout, rule: str) -> None:
    attached = conformed(state, layout, rule)
    geometry = layout.geometry
    if (
        geometry.weight.is_cuda
        and torch.cuda.is_current_stream_capturing()
        and any(value is not state.get(key) for key, value in attached.items())
    ):
        raise RuntimeError(
            f"{geometry.name} needs its state set up, and a graph would repeat that in each "
            "replay: take a step before capturing"
        )
    replace_contents(state, attached)


class Binding:
    """It keeps no weight or state array alive, so they can be offloaded and replaced."""

    def __init__(
        self,
        geometry: Geometry,
        grad: torch.Tensor,
        state: ParamState,
        group: GroupOptions,
        position: int,
    ) -> None:
        check_grad(geometry, grad)
        param, weight, part = geometry.param, geometry.weight, local(grad)
        layout = Layout(geometry, group.options)
        _attach(state, layout, group.rule)

        self.group = group
        self.position = position
        self.device = weight.device
        spread = as_dtensor(param)
        self.mesh = spread.device_mesh if spread is not None else None
        self.placements = spread.placements if spread is not None else ()
        self.name = geometry.name
        self.is_weight_copied = not geometry.is_in_order(weight)
        self.needs_copies = self.is_weight_copied or not geometry.is_in_order(part)
        # The imaginary part of a conjugate is a negative view, which a footprint does not show. It
        # has gaps unless it is a single number, and autograd then hands it over as it is.
        self.may_turn_negative = part.numel() == 1 and not self.needs_copies

        self.tensor = layout.tensor
        self.tensor.grad_dtype = lib.DTYPES[part.dtype]
        self.is_sharded = self.mesh is not None and self.tensor.global_rows > 0
        self._param = layout.param()  # keeps alive what the records point at
        self.tensor_record, self.param_record = bytes(self.tensor), bytes(self._param)
        self.footprint = Footprint.of_one(
            param, grad, state, (*layout.buffers, *layout.header_keys)
        )

    def holds(self, param: torch.Tensor, grad: torch.Tensor, state: ParamState) -> bool:
        return self.footprint.match([param], [grad], [state], lib.Tensor())
