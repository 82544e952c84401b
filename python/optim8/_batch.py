"""The tensors of one step on one device, as the arrays that the library takes."""

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _library as lib
from ._binding import Binding
from ._footprint import Footprint
from ._geometry import Geometry, local
from ._overlaps import refuse_overlaps

ByPosition = Sequence[Any] | Mapping[int, Any]


class Batch:
    """It lasts for as long as the same bindings take part."""

    def __init__(self, bindings: list[Binding]) -> None:
        self.bindings = bindings
        self.device = bindings[0].device
        self.is_sharded = any(each.is_sharded for each in bindings)
        self._positions = [each.position for each in bindings]
        self._footprint = Footprint.joined([each.footprint for each in bindings])
        self._copied = [row for row, each in enumerate(bindings) if each.needs_copies]
        self._single = [row for row, each in enumerate(bindings) if each.may_turn_negative]

        self._copies_weights = any(bindings[row].is_weight_copied for row in self._copied)
        self._checked_addresses: list[int] = []

        count = len(bindings)
        self._tensors = (lib.Tensor * count).from_buffer_copy(
            b"".join([each.tensor_record for each in bindings])
        )
        self.records = (lib.Param * count).from_buffer_copy(
            b"".join([each.param_record for each in bindings])
        )
        first, size = ctypes.addressof(self._tensors), ctypes.sizeof(lib.Tensor)
        words = memoryview(self.records).cast("B").cast("Q")  # a record starts with its tensor
        words[:: len(words) // count] = array("Q", range(first, first + count * size, size))

        self.workspace = lib.Workspace()  # the runner supplies the memory
        lib.check(lib.c.o8_workspace_describe(self.workspace, self.records, count))

    def pick(self, values: ByPosition) -> list[Any]:
        if type(values) is list and len(values) == len(self._positions):
            return values
        return list(map(values.__getitem__, self._positions))

    def follow(self, params: ByPosition, grads: ByPosition, states: ByPosition) -> bool:
        """Takes the addresses of weights and gradients. False if anything else has changed."""
        pick = self.pick
        return self._footprint.match(pick(params), pick(grads), pick(states), self._tensors)

    @property
    def weight_moved(self) -> bool:
        return self._footprint.weight_moved

    def _refuse_overlaps(self, params: ByPosition) -> None:
        weights = self.pick(params)
        addresses = [local(each).data_ptr() for each in weights]
        if addresses != self._checked_addresses:
            refuse_overlaps(list(map(Geometry.of, weights, (each.name for each in self.bindings))))
            self._checked_addresses = addresses

    def use_copies(self, params: ByPosition, grads: ByPosition, uphill: bool) -> list["Copies"]:
        """For the tensors that the library cannot step where they are. `uphill` if any group is."""
        if self._copies_weights:
            self._refuse_overlaps(params)
        rows, at = self._copied, self._positions
        if self._single:
            rows = rows + [row for row in self._single if local(grads[at[row]]).is_neg()]
        mirrored = {
            row for row, each in enumerate(self.bindings if uphill else ()) if each.group.is_uphill
        }
        return [
            Copies(self._tensors[row], params[at[row]], grads[at[row]], row in mirrored)
            for row in mirrored.union(rows)
        ]


def batches_of(bindings: list[Binding]) -> list[Batch]:
    by_device = defaultdict(list)
    for binding in bindings:
        by_device[binding.device].append(binding)
    return list(map(Batch, by_device.values()))


class Copies:
    """Dense stand-ins, for a wrapper, a weight with gaps or a gradient in another order."""

    def __init__(
        self, tensor: lib.Tensor, param: torch.Tensor, grad: torch.Tensor, mirrored: bool
    ) -> None:
        geometry = Geometry.of(param, "")
        self._weight, self._grad = geometry.weight, local(grad)
        self._dense_weight = geometry.in_order(self._weight)
        self._mirror = self._dense_weight.clone() if mirrored else None
        if mirrored:
            self._dense_weight = self._dense_weight.clone()
        self._dense_grad = geometry.in_order(self._grad)
        tensor.weight = self._dense_weight.data_ptr()
        tensor.grad = self._dense_grad.data_ptr()

    def write_back(self, zero_grad: bool) -> None:
        """It may be repeated."""
        if self._mirror is not None:
            self._weight.copy_(self._mirror - (self._dense_weight - self._mirror))
        elif self._dense_weight is not self._weight:
            self._weight.copy_(self._dense_weight)
        if zero_grad and self._dense_grad is not self._grad:
            self._grad.zero_()
