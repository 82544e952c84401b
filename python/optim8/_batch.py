"""Parameters as the library steps them: each bound to its addresses, and a device's together."""

import functools
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch

from . import _device, _native
from ._collectives import MeshSums
from ._entries import ParamState
from ._geometry import Geometry, check_memory, is_wrapper
from ._options import GroupOptions
from ._sharding import local
from ._state import Layout

ByPosition = Sequence[Any] | Mapping[int, Any]


class Binding(Layout):
    """Making one is slow, so steps reuse it for as long as `_native.refresh` finds that it holds.
    It keeps no weight or state array alive, so they can be offloaded and replaced."""

    def __init__(self, geometry: Geometry, options: GroupOptions, position: int) -> None:
        super().__init__(geometry, options, options.rule)
        self.position, self.device = position, geometry.device
        self.is_sharded = bool(geometry.sharding.cuts)

    def bind(self, param: torch.Tensor, grad: torch.Tensor, state: ParamState) -> None:
        geometry = self.geometry
        geometry.check_grad(grad)
        check_memory(local(param), geometry.name)
        attached, keys = self.conform(state)
        if _device.is_capturing(self.device) and any(
            attached[key] is not state.get(key) for key in attached
        ):
            raise RuntimeError(
                f"{geometry.name} needs its state set up, and a graph would repeat that in each "
                "replay: take a step before capturing"
            )
        # Python handles Ctrl-C between bytecodes, and none runs between these two calls.
        list(
            map(methodcaller("__call__"), (state.clear, functools.partial(state.update, attached)))
        )

        self.copies_weight = not geometry.is_in_order(local(param))
        copies_grad = geometry.sharding.must_move(grad) or not geometry.is_in_order(local(grad))
        self.needs_copies = self.copies_weight or copies_grad
        # The imaginary part of a conjugate is a negative view, which DLPack does not show. It has
        # gaps unless it is a single number, and autograd then hands it over as it is.
        self.may_need_copies = self.needs_copies or local(grad).numel() == 1
        tensors = [(None, param), (None, grad), *((key, state[key]) for key in keys)]
        watched = [(key, each, local(each), is_wrapper(local(each))) for key, each in tensors]
        _native.watch(self, watched, len(state))


class _Copies:
    """Dense stand-ins, for a wrapper, a weight with gaps or a gradient that lies otherwise."""

    @torch.no_grad()
    def __init__(self, binding: Binding, param: torch.Tensor, grad: torch.Tensor) -> None:
        self._weight, self._grad = local(param), local(grad)
        self._dense_weight = binding.geometry.in_order(self._weight, self._weight.dtype)
        self._dense_grad = binding.geometry.in_order(
            binding.geometry.sharding.part_of_grad(grad), grad.dtype
        )
        binding.point_at("weight", self._dense_weight)
        binding.point_at("grad", self._dense_grad)

    @torch.no_grad()
    def write_back(self, zero_grad: bool) -> None:
        """It may be repeated."""
        if self._dense_weight is not self._weight:
            self._weight.copy_(self._dense_weight)
        if zero_grad and self._dense_grad is not self._grad:
            self._grad.zero_()


def _scalar_on(device: torch.device, value: torch.Tensor | float | None) -> torch.Tensor | None:
    if value is None:
        return None
    return _device.sent_to(device, local(torch.as_tensor(value)).reshape(()).float())


class Batch:
    """The bindings of one call of the library. It lasts for as long as the same ones take part."""

    def __init__(self, bindings: list[Binding], state: _device.DeviceState) -> None:
        self._bindings, self.state = bindings, state
        self._positions = [each.position for each in bindings]
        self._irregular = [each for each in bindings if each.may_need_copies]
        self._copies_weights = any(each.copies_weight for each in self._irregular)
        self._is_sharded = any(each.is_sharded for each in bindings)
        self._scratch_bytes = _native.scratch_bytes(bindings)

    @functools.cached_property
    def _sums(self) -> MeshSums:
        return MeshSums([each.geometry.sharding for each in self._bindings], self.state.device)

    def _all_reduce(self, scratch: torch.Tensor, address: int, count: int) -> None:
        self._sums.reduce(scratch[address - scratch.data_ptr() :][: 8 * count].view(torch.float64))

    def check_overlaps(self, params: ByPosition) -> None:
        """The library cannot see what the weights behind copies overlap."""
        if self._copies_weights:
            views = [(each.geometry.name, local(params[each.position])) for each in self._bindings]
            _native.check_views([each for each in views if not is_wrapper(each[1])])

    def _copies(self, params: ByPosition, grads: ByPosition) -> list[_Copies]:
        return [
            _Copies(each, params[each.position], grads[each.position])
            for each in self._irregular
            if each.needs_copies or local(grads[each.position]).is_neg()
        ]

    def _call(self) -> tuple[Any, list[Binding], torch.Tensor, Any]:
        on = _device.target_of(self.state.device)
        scratch = self.state.scratch(on[-1], self._scratch_bytes)
        all_reduce = functools.partial(self._all_reduce, scratch) if self._is_sharded else None
        return on, self._bindings, scratch, all_reduce

    def total_grads(self, params: ByPosition, grads: ByPosition) -> torch.Tensor:
        """The sum of their squares, and the number that are not finite."""
        _copies = self._copies(params, grads)
        totals = torch.empty(2, dtype=torch.float64, device=self.state.device)
        _native.total_grads(*self._call(), totals)
        return totals

    def step(
        self,
        params: ByPosition,
        grads: ByPosition,
        zero_grad: bool,
        grad_scale: torch.Tensor | float | None = None,
        found_inf: torch.Tensor | float | None = None,
        totals: torch.Tensor | None = None,
    ) -> None:
        """`totals` are those of all devices, if there are several."""
        copies, device = self._copies(params, grads), self.state.device
        scale, skip = _scalar_on(device, grad_scale), _scalar_on(device, found_inf)
        totals = None if totals is None else _device.sent_to(device, totals)

        def finish() -> None:
            for each in copies:
                each.write_back(zero_grad)
            torch.autograd.graph.increment_version(map(params.__getitem__, self._positions))

        try:
            _native.step(*self._call(), self.state.step_state, scale, skip, totals)
            finish()
        except ValueError:  # the library has refused, and written nothing
            raise
        except BaseException:  # Ctrl-C arrives when the library returns, with the state stepped
            finish()
            raise
