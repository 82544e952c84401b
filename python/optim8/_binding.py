"""One parameter as the library sees it. Making a binding is slow; checking that it still holds is
all that a step does for each tensor."""

from operator import itemgetter

import torch

from . import _library as lib
from ._geometry import Geometry, as_dtensor, local
from ._options import GroupOptions
from ._state import Layout, ParamState, conformed

_address = torch.Tensor.data_ptr


def _local_address(tensor: torch.Tensor) -> int:
    return local(tensor).data_ptr()


def _check_grad(geometry: Geometry, grad: torch.Tensor) -> None:
    name, weight, part = geometry.name, geometry.weight, local(grad)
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
    if part.numel() and not (part.data_ptr() and weight.data_ptr()):
        raise ValueError(f"{name} or its gradient has no memory of its own")


class Binding:
    """It keeps no tensor alive, so that state can be offloaded and parameters replaced."""

    def __init__(
        self,
        geometry: Geometry,
        grad: torch.Tensor,
        state: ParamState,
        group: GroupOptions,
        position: int,
    ) -> None:
        _check_grad(geometry, grad)
        weight, grad = geometry.weight, local(grad)
        if not state and weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{geometry.name} has no state yet, and a graph would zero it in each replay: "
                "take a step before capturing"
            )
        layout = Layout(geometry, group.options)
        attached = dict(conformed(state, layout, group.rule))
        state.clear()
        state.update(attached)

        self.group = group
        self.device = weight.device
        spread = as_dtensor(geometry.param)
        self.mesh = spread.device_mesh if spread is not None else None
        self.placements = spread.placements if spread is not None else ()
        self.tensor = layout.tensor
        self.tensor.id = position + 1
        self.tensor.grad_dtype = lib.DTYPES[grad.dtype]
        self._param = layout.param()
        self.record = bytes(self._param)
        self.needs_copies = not (geometry.is_in_order(weight) and geometry.is_in_order(grad))

        self._tensors_of = itemgetter("step", *layout.buffers or ["step"])
        self._address_of = _address if spread is None else _local_address
        self._signature = self._signature_of(weight, grad, state)
        self.tensor.grad = grad.data_ptr()

    def _signature_of(
        self, weight: torch.Tensor, grad: torch.Tensor, state: ParamState
    ) -> tuple[object, ...]:
        return (
            weight.shape,
            weight.stride(),
            weight.dtype,
            weight.device,
            grad.shape,
            grad.stride(),
            grad.dtype,
            grad.device,
            *map(self._address_of, self._tensors_of(state)),
        )

    def follow(self, param: torch.Tensor, grad: torch.Tensor, state: ParamState) -> bool:
        """Takes the addresses of weight and gradient. False if anything else has changed."""
        if self.mesh is not None:
            if getattr(grad, "placements", self.placements) != self.placements:
                return False
            param, grad = local(param), local(grad)
        try:
            if grad.is_sparse or self._signature_of(param, grad, state) != self._signature:
                return False
        except (KeyError, TypeError, RuntimeError):  # binding anew will say what is wrong
            return False
        tensor = self.tensor
        tensor.weight = param.data_ptr()
        tensor.grad = address = grad.data_ptr()
        return address != 0 or grad.numel() == 0


class Copies:
    """Dense stand-ins, for a weight with gaps in its memory or a gradient in another order."""

    def __init__(self, binding: Binding, param: torch.Tensor, grad: torch.Tensor) -> None:
        geometry = Geometry.of(param, "")
        self._weight, self._grad = geometry.weight, local(grad)
        self._dense_weight = geometry.in_order(self._weight)
        self._dense_grad = geometry.in_order(self._grad)
        binding.tensor.weight = self._dense_weight.data_ptr()
        binding.tensor.grad = self._dense_grad.data_ptr()

    def write_back(self, zero_grad: bool) -> None:
        if self._dense_weight is not self._weight:
            self._weight.copy_(self._dense_weight)
        if zero_grad and self._dense_grad is not self._grad:
            self._grad.zero_()
