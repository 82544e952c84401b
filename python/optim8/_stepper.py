"""All that an optimizer derives from its groups and state. It can be dropped and made anew at any
time, except for the runners' step state."""

from collections.abc import Iterable, MutableMapping

import torch

from . import _library as lib
from ._binding import Binding, Copies
from ._geometry import Geometry, local
from ._options import STEP_KEYS, Group, GroupOptions
from ._runner import Runner
from ._state import ParamState

States = MutableMapping[torch.Tensor, ParamState]


def name_of(groups: list[Group], group_index: int, index: int) -> str:
    names = groups[group_index].get("param_names")
    return str(names[index]) if names else f"parameter {index} of group {group_index}"


def check_step_options(groups: list[GroupOptions]) -> None:
    for other in groups[1:]:
        if other.step_values != groups[0].step_values:
            pairs = zip(STEP_KEYS, other.step_values, groups[0].step_values, strict=True)
            key = next(key for key, one, another in pairs if one != another)
            raise ValueError(f"{key} holds for the whole step, and must be the same in all groups")


def needs_all_gradients(config: lib.Config) -> bool:
    return bool(
        config.max_grad_norm
        or config.skip_nonfinite
        or config.loss_scale
        or config.dynamic_loss_scale
    )


class _Batch:
    """The parameters of one step on one device."""

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.params: list[torch.Tensor] = []
        self.copies: list[Copies] = []


class Stepper:
    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.runners: dict[torch.device, Runner] = {}
        self._options: dict[int, GroupOptions] = {}
        self._bindings: dict[int, Binding] = {}  # by position: frameworks swap the parameters

    def forget_bindings(self) -> None:
        self._bindings.clear()

    def runner(self, device: torch.device) -> Runner:
        if device not in self.runners:
            self.runners[device] = Runner(device)
        return self.runners[device]

    def options(self, groups: list[Group], index: int) -> GroupOptions:
        known = self._options.get(index)
        known = known.follow(groups[index]) if known else GroupOptions(self.rule, groups[index])
        self._options[index] = known
        return known

    def _gather(
        self,
        batches: dict[torch.device, _Batch],
        groups: list[Group],
        states: States,
        group_index: int,
        first_position: int,
        indices: Iterable[int],
    ) -> None:
        options = self._options[group_index]
        params = groups[group_index]["params"]
        bindings = self._bindings
        for index in indices:
            param = params[index]
            grad = param.__dict__.get("main_grad")
            if grad is None and (grad := param.grad) is None:
                continue
            binding = bindings.get(first_position + index)
            if not (
                binding and binding.group is options and binding.follow(param, grad, states[param])
            ):
                if param.numel() == 0:
                    continue
                geometry = Geometry.of(param, name_of(groups, group_index, index))
                state = states.get(param, {})
                binding = Binding(geometry, grad, state, options, first_position + index)
                bindings[first_position + index], states[param] = binding, state
            batch = batches.get(binding.device) or batches.setdefault(binding.device, _Batch())
            batch.bindings.append(binding)
            batch.params.append(param)
            if binding.needs_copies:
                batch.copies.append(Copies(binding, param, grad))

    def step(
        self,
        groups: list[Group],
        states: States,
        grad_scale: torch.Tensor | None,
        found_inf: torch.Tensor | None,
    ) -> None:
        options = [self.options(groups, index) for index in range(len(groups))]
        check_step_options(options)
        batches: dict[torch.device, _Batch] = {}
        position = 0
        for index, group in enumerate(groups):
            self._gather(batches, groups, states, index, position, range(len(group["params"])))
            position += len(group["params"])
        if len(batches) > 1 and needs_all_gradients(options[0].config):
            raise ValueError(
                "max_grad_norm, skip_nonfinite and loss_scale need all parameters on one device, "
                f"and they are on {', '.join(map(str, batches))}: "
                "use clip_grad_norm_ and GradScaler"
            )
        for device, batch in batches.items():
            for each, group in zip(options, groups, strict=True):
                each.set_lr(group["lr"], device)
            config = lib.Config.from_buffer_copy(options[0].config)
            scale, skip = (
                None
                if each is None
                else local(each).to(device, torch.float32, non_blocking=device.type != "cpu")
                for each in (grad_scale, found_inf)
            )
            config.grad_scale_pointer = None if scale is None else scale.data_ptr()
            config.skip_pointer = None if skip is None else skip.data_ptr()
            self._run(device, batch, config)
        for device in batches:  # last, since a warning may be raised as an error
            self.runners[device].warn_of_nonfinite()

    def step_one(self, groups: list[Group], states: States, group_index: int, index: int) -> None:
        options = self.options(groups, group_index)
        if needs_all_gradients(options.config):
            raise ValueError(
                "max_grad_norm, skip_nonfinite and loss_scale need all gradients at once, "
                "which stepping in backward never has"
            )
        batches: dict[torch.device, _Batch] = {}
        position = sum(len(group["params"]) for group in groups[:group_index])
        self._gather(batches, groups, states, group_index, position, (index,))
        for device, batch in batches.items():
            options.set_lr(groups[group_index]["lr"], device)
            self._run(device, batch, lib.Config.from_buffer_copy(options.config))
            self.runners[device].warn_of_nonfinite()

    def _run(self, device: torch.device, batch: _Batch, config: lib.Config) -> None:
        self.runner(device).step(batch.bindings, config)
        for copies in batch.copies:
            copies.write_back(config.zero_grad)
        torch.autograd.graph.increment_version(batch.params)
