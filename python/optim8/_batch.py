"""The tensors of one step on one device, as the arrays that the library takes."""

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from . import _library as lib
from ._binding import Binding
from ._footprint import Footprint, Tensors
from ._geometry import Geometry, local

ByPosition = Sequence[Any] | Mapping[int, Any]


def _set_column(structs: "ctypes.Array[Any]", offset: int, addresses: Sequence[int]) -> None:
    """Sets the pointer at this offset in all the structs."""
    words = memoryview(structs).cast("B").cast("Q")
    words[offset // words.itemsize :: len(words) // len(structs)] = array("Q", addresses)


class Batch:
    """It lasts for as long as the same bindings take part."""

    def __init__(self, bindings: list[Binding]) -> None:
        self.bindings = bindings
        self.device = bindings[0].device
        self.is_sharded = any(
            each.mesh is not None and each.tensor.global_rows for each in bindings
        )
        self._positions = [each.position for each in bindings]
        self._footprint = Footprint.joined([each.footprint for each in bindings])
        self._copied = [row for row, each in enumerate(bindings) if each.needs_copies]

        count = len(bindings)
        self._tensors = (lib.Tensor * count).from_buffer_copy(
            b"".join([each.tensor_record for each in bindings])
        )
        self.records = (lib.Param * count).from_buffer_copy(
            b"".join([each.param_record for each in bindings])
        )
        first, size = ctypes.addressof(self._tensors), ctypes.sizeof(lib.Tensor)
        _set_column(self.records, lib.Param.tensor.offset, range(first, first + count * size, size))

    def _pick(self, values: ByPosition) -> list[Any]:
        if isinstance(values, list) and len(values) == len(self._positions):
            return values
        return list(map(values.__getitem__, self._positions))

    def follow(self, params: ByPosition, grads: ByPosition, states: ByPosition) -> bool:
        """Takes the addresses of weights and gradients. False if anything else has changed."""
        addresses = self._footprint.match(Tensors(*map(self._pick, (params, grads, states))))
        if addresses is None:
            return False
        _set_column(self._tensors, lib.Tensor.weight.offset, addresses.weights)
        _set_column(self._tensors, lib.Tensor.grad.offset, addresses.grads)
        return True

    @contextmanager
    def writing(self, params: ByPosition, grads: ByPosition, zero_grad: bool) -> Iterator[None]:
        """Goes round the library's step, which needs dense memory and is hidden from autograd."""
        copies = [
            _Copies(self._tensors[row], params[self._positions[row]], grads[self._positions[row]])
            for row in self._copied
        ]
        yield
        for each in copies:
            each.write_back(zero_grad)
        torch.autograd.graph.increment_version(self._pick(params))


class _Copies:
    """Dense stand-ins, for a weight with gaps in its memory or a gradient in another order."""

    def __init__(self, tensor: lib.Tensor, param: torch.Tensor, grad: torch.Tensor) -> None:
        geometry = Geometry.of(param, "")
        self._weight, self._grad = geometry.weight, local(grad)
        self._dense_weight = geometry.in_order(self._weight)
        self._dense_grad = geometry.in_order(self._grad)
        tensor.weight = self._dense_weight.data_ptr()
        tensor.grad = self._dense_grad.data_ptr()

    def write_back(self, zero_grad: bool) -> None:
        if self._dense_weight is not self._weight:
            self._weight.copy_(self._dense_weight)
        if zero_grad and self._dense_grad is not self._grad:
            self._grad.zero_()
