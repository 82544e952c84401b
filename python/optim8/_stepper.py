"""All that an optimizer derives from its groups and state. It can be dropped and made anew at any
time, except for the devices' step state."""

from collections import defaultdict
from collections.abc import Callable, MutableMapping
from itertools import chain
from operator import itemgetter
from typing import Any

import torch

from . import _native
from ._batch import Batch, Binding
from ._device import DeviceState, sent_to
from ._entries import ParamState
from ._geometry import Geometry
from ._keywords import Group
from ._options import GroupOptions, check_step_options
from ._overrides import ORIGIN
from ._sharding import local, wait_for_offloaded_grad
from ._ties import joint_grad, ties_in

States = MutableMapping[torch.Tensor, ParamState]
Index = tuple[int, int]  # of the group, and in it. A position counts the parameters of all groups

_params_of = itemgetter("params")


def params_in(groups: list[Group]) -> list[torch.Tensor]:
    return list(chain.from_iterable(map(_params_of, groups)))


def indices_in(groups: list[Group]) -> list[Index]:
    return [(number, i) for number, group in enumerate(groups) for i in range(len(group["params"]))]


def name_of(groups: list[Group], index: Index) -> str:
    group = groups[index[0]]
    (number, first), names = group.get(ORIGIN, (index[0], 0)), group.get("param_names")
    i = first + index[1]
    return str(names[i]) if names else f"parameter {i} of group {number}"


def check_steps_alone(options: GroupOptions) -> None:
    if options.needs_all_grads():
        raise ValueError(
            "max_grad_norm, skip_nonfinite and loss_scale need all gradients at once, "
            "which stepping in backward never has"
        )


class Stepper:
    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.devices: dict[torch.device, DeviceState] = {}
        self._options: list[GroupOptions] = []
        self._sizes: list[int] = []
        self._indices: list[Index] = []
        self._bindings: list[Binding | None] = []  # by position: frameworks swap the parameters
        self._batched: tuple[list[Binding], list[Batch]] = [], []
        self._may_share_memory = True
        self._steps = 0
        self._stepped_alone: set[int] = set()  # positions, in the latest backward pass

    def state_on(self, device: torch.device, groups: list[Group]) -> DeviceState:
        """The first device's step state is the optimizer's, and goes along if the model moves."""
        if device not in self.devices:
            state, used = DeviceState(device), {local(each).device for each in params_in(groups)}
            if self.devices and (first := next(iter(self.devices))) not in used:
                state.restore(self.devices[first].saved())
                others = {key: each for key, each in self.devices.items() if key != first}
                self.devices = {device: state} | others
            elif self.devices:  # or its alarm would take all earlier skips for new ones
                state.follow(self.devices[first])
                state.restore(state.saved())
            self.devices[device] = state
        return self.devices[device]

    def main_state(self, groups: list[Group]) -> DeviceState:
        """That of the device which has stepped, or else of the first parameter's."""
        for state in self.devices.values():
            return state
        return self.state_on(local([*params_in(groups), torch.empty(0)][0]).device, groups)

    def _follow_sizes(self, groups: list[Group]) -> None:
        if (sizes := list(map(len, map(_params_of, groups)))) != self._sizes:
            self._sizes = []  # in case this fails
            self._options = [GroupOptions(self.rule, group) for group in groups]
            self._indices = indices_in(groups)
            self._bindings, self._sizes = [None] * sum(sizes), sizes

    def options_of(self, groups: list[Group], number: int) -> GroupOptions:
        is_known = len(groups) == len(self._sizes) and ORIGIN not in groups[number]
        if not is_known or len(groups[number]["params"]) != self._sizes[number]:
            self._follow_sizes(groups)
        self._options[number].follow(groups[number])
        return self._options[number]

    @torch.no_grad()
    def _bind(self, groups: list[Group], states: States, position: int, grad: Any) -> None:  # noqa: ANN401
        number, i = index = self._indices[position]
        param = groups[number]["params"][i]
        geometry, state = Geometry.of(param, name_of(groups, index)), states.get(param, {})
        binding = Binding(geometry, self._options[number], position)
        binding.bind(param, grad, state)
        self._bindings[position], states[param] = binding, state

    @torch.no_grad()
    def _join(
        self, groups: list[Group], tie: list[int], params: list[torch.Tensor], grads: list[Any]
    ) -> None:
        """Leaves a gradient to the first alone."""
        names = [name_of(groups, self._indices[position]) for position in tie]
        first, *numbers = (self._indices[position][0] for position in tie)
        for name, other in zip(names[1:], numbers, strict=True):
            if other != first and not (
                self._options[other].values == self._options[first].values
                and groups[other]["lr"] == groups[first]["lr"]
            ):
                raise ValueError(
                    f"{name} shares its memory with {names[0]}, "
                    "so their groups must have the same options"
                )
        members = [(name, params[at], grads[at]) for name, at in zip(names, tie, strict=True)]
        grads[tie[0]] = joint_grad(members)
        for position in tie[1:]:
            grads[position] = None

    def _batches(self, groups: list[Group], ready: list[Binding]) -> list[Batch]:
        by_device = defaultdict(list)
        for binding in ready:
            by_device[binding.device].append(binding)
        return [Batch(each, self.state_on(device, groups)) for device, each in by_device.items()]

    def step(
        self,
        groups: list[Group],
        states: States,
        announce: Callable[[list[torch.Tensor]], None] | None,
        grad_scale: torch.Tensor | float | None,
        found_inf: torch.Tensor | float | None,
    ) -> None:
        """`announce` gets the parameters that are about to be bound, and may change the groups."""
        self._follow_sizes(groups)
        for options, group in zip(self._options, groups, strict=True):
            options.follow(group)
        check_step_options(self._options)
        params = params_in(groups)
        grads = _native.gradients(params)
        ready, stale, has_moved = _native.refresh(self._bindings, params, grads, states)
        ties = []
        # No tie or overlap can appear unless a weight moves or is bound.
        if has_moved or self._may_share_memory or (stale and any(params[i].numel() for i in stale)):
            self._may_share_memory, ties = True, ties_in(params)
            for tie in ties:
                self._join(groups, tie, params, grads)
            ready, stale, _ = _native.refresh(self._bindings, params, grads, states)
            if stale := [position for position in stale if params[position].numel()]:
                if announce:
                    announce([params[position] for position in stale])
                    return self.step(groups, states, None, grad_scale, found_inf)
                for position in stale:
                    self._bind(groups, states, position, grads[position])
                ready, stale, _ = _native.refresh(self._bindings, params, grads, states)
                if any(params[position].numel() for position in stale):
                    raise RuntimeError("gradients or state changed while the step was set up")
        if self._may_share_memory or ready != self._batched[0]:
            self._batched, batches = ([], []), self._batches(groups, ready)
            for batch in batches:
                batch.check_overlaps(params)
            self._batched = ready, batches
        self._may_share_memory = bool(ties)
        return self._run(groups, params, grads, ties, (grad_scale, found_inf))

    def _step_together(
        self,
        groups: list[Group],
        params: list[torch.Tensor],
        grads: list[Any],
        from_grad_scaler: tuple[Any, Any],
    ) -> None:
        """Devices that clip or skip as one: by the same totals, and the main one's loss scale."""
        batches, main, totals = self._batched[1], self.main_state(groups), None
        followers = [batch.state for batch in batches if batch.state is not main]
        for state in followers:
            state.follow(main)
        if len(batches) > 1 and self._options[0].needs_all_grads():
            first, *parts = (batch.total_grads(params, grads) for batch in batches)
            totals = sum((sent_to(first.device, part) for part in parts), first)
        self._step_each(groups, params, grads, (*from_grad_scaler, totals))
        if followers and len(followers) == len(batches):  # the main device had no gradient
            main.follow(followers[0])

    def _step_each(
        self,
        groups: list[Group],
        params: list[torch.Tensor],
        grads: list[Any],
        inputs: tuple[Any, ...],
    ) -> None:
        for batch in self._batched[1]:
            for options, group in zip(self._options, groups, strict=True):
                options.follow_lr(group["lr"], batch.state.device)
            batch.step(params, grads, groups[0]["zero_grad"], *inputs)

    def _run(
        self,
        groups: list[Group],
        params: list[torch.Tensor],
        grads: list[Any],
        ties: list[list[int]],
        from_grad_scaler: tuple[Any, Any],
    ) -> None:
        batches, zero_grad = self._batched[1], groups[0]["zero_grad"]
        is_scaled = from_grad_scaler[1] is not None
        if len(self.devices) > 1 and (is_scaled or self._options[0].needs_all_grads()):
            self._step_together(groups, params, grads, from_grad_scaler)
        else:
            self._step_each(groups, params, grads, from_grad_scaler)
        for tie in ties:  # the library saw only the first, and the sum of their gradients
            if grads[tie[0]] is not None:
                members = [params[position] for position in tie]
                torch.autograd.graph.increment_version(members)
                for grad in _native.gradients(members) if zero_grad else ():
                    if grad is not None:
                        grad.detach().zero_()
        self._steps += bool(batches)
        for batch in batches:  # last, since a warning may be raised as an error
            batch.state.warn_of_nonfinite(self._steps)

    def step_one(self, groups: list[Group], states: States, index: Index) -> None:
        group, options = groups[index[0]], self.options_of(groups, index[0])
        position = sum(self._sizes[: index[0]]) + index[1]
        check_steps_alone(options)
        params = [group["params"][index[1]]]
        grads = _native.gradients(params)
        if grads[0] is None:
            raise RuntimeError(
                f"{name_of(groups, index)} lost its gradient to another hook, such as another "
                "optimizer's, before step_in_backward got it"
            )
        if not params[0].numel():
            return
        wait_for_offloaded_grad(params[0])
        if position in self._stepped_alone:
            self._steps += 1
            self._stepped_alone.clear()
        self._stepped_alone.add(position)
        self._may_share_memory = True
        ready, stale, _ = _native.refresh([self._bindings[position]], params, grads, states)
        if stale:
            self._bind(groups, states, position, grads[0])
            ready, _, _ = _native.refresh([self._bindings[position]], params, grads, states)
        (batch,) = self._batches(groups, ready)
        batch.check_overlaps({position: params[0]})
        options.follow_lr(group["lr"], batch.state.device)
        batch.step({position: params[0]}, {position: grads[0]}, group["zero_grad"])
        batch.state.warn_of_nonfinite(self._steps)
