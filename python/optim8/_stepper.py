"""All that an optimizer derives from its groups and state. It can be dropped and made anew at any
time, except for the runners' step state."""

from collections.abc import MutableMapping, Sequence
from itertools import chain, compress, count, repeat
from operator import attrgetter, is_, is_not, itemgetter

import torch

from . import _library as lib
from ._batch import Batch, ByPosition, batches_of
from ._binding import Binding
from ._entries import ParamState
from ._geometry import Geometry, local
from ._options import STEP_KEYS, Group, GroupOptions
from ._runner import Runner
from ._ties import Tie, joint_grad, ties_in

States = MutableMapping[torch.Tensor, ParamState]
Place = tuple[int, int, int]  # among all parameters, then the group and the index in it

_params_of = itemgetter("params")
_is_uphill = attrgetter("is_uphill")


def places_in(groups: list[Group]) -> list[Place]:
    positions = count()
    return [
        (next(positions), group_index, index)
        for group_index, group in enumerate(groups)
        for index in range(len(group["params"]))
    ]


def name_of(groups: list[Group], group_index: int, index: int) -> str:
    names = groups[group_index].get("param_names")
    return str(names[index]) if names else f"parameter {index} of group {group_index}"


def check_step_options(groups: list[GroupOptions]) -> None:
    first = groups[0].step_values
    for other in groups:
        if other.step_values != first:
            pairs = zip(STEP_KEYS, other.step_values, first, strict=True)
            key = next(key for key, one, another in pairs if one != another)
            raise ValueError(f"{key} holds for the whole step, and must be the same in all groups")


def needs_all_gradients(config: lib.Config) -> bool:
    return bool(
        config.max_grad_norm
        or config.skip_nonfinite
        or config.loss_scale
        or config.dynamic_loss_scale
    )


def check_steps_alone(options: GroupOptions) -> None:
    if needs_all_gradients(options.config):
        raise ValueError(
            "max_grad_norm, skip_nonfinite and loss_scale need all gradients at once, "
            "which stepping in backward never has"
        )


def _scalar_on(device: torch.device, value: torch.Tensor | float) -> torch.Tensor:
    scalar = local(torch.as_tensor(value)).reshape(())
    return scalar.to(device, torch.float32, non_blocking=device.type != "cpu")


def _grads_of(params: list[torch.Tensor]) -> list[torch.Tensor | None]:
    return [
        each.grad if (main := getattr(each, "main_grad", None)) is None else main for each in params
    ]


def _states_of(states: States, params: list[torch.Tensor]) -> Sequence[ParamState | None]:
    """They are usually in the parameters' order, and hashing a tensor is a call into Python."""
    if len(states) == len(params) and all(map(is_, states, params)):
        return list(states.values())
    return list(map(states.get, params))


def _finish_tie(params: list[torch.Tensor], zero_grad: bool) -> None:
    """The library saw only the first of them, and the sum of their gradients."""
    grads = [grad for grad in _grads_of(params) if grad is not None]
    if grads:
        torch.autograd.graph.increment_version(params)
    for grad in grads if zero_grad else ():
        grad.zero_()


class Stepper:
    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.runners: dict[torch.device, Runner] = {}
        self._options: list[GroupOptions] = []
        self._bindings: dict[int, Binding] = {}  # by position: frameworks swap the parameters

        self._group_sizes: list[int] = []
        self._places: list[Place] = []
        self._batches: list[Batch] = []
        self._batches_are_for: object = None
        self._empty: list[int] = []  # positions that the batches leave out for having no elements

        self._may_have_ties = True
        self._steps = 0
        self._stepped_alone: set[int] = set()  # positions, in the latest backward pass

    def runner(self, device: torch.device, groups: list[Group]) -> Runner:
        """The first runner's step state is the optimizer's, and goes along if the model moves."""
        if device not in self.runners:
            runner = Runner(device)
            used = {local(param).device for group in groups for param in group["params"]}
            if self.runners and (first := next(iter(self.runners))) not in used:
                runner.restore(self.runners[first].saved())
                others = {key: each for key, each in self.runners.items() if key != first}
                self.runners = {device: runner} | others
            self.runners[device] = runner
        return self.runners[device]

    def _resize_options(self, groups: list[Group]) -> None:
        if len(groups) != len(self._options):
            kept = self._options[: len(groups)]
            self._options = kept + [GroupOptions(self.rule, group) for group in groups[len(kept) :]]

    def _follow_sizes(self, groups: list[Group]) -> None:
        group_sizes = list(map(len, map(_params_of, groups)))
        if group_sizes != self._group_sizes:
            self._group_sizes, self._places = group_sizes, places_in(groups)

    def _join(
        self,
        groups: list[Group],
        tie: Tie,
        params: list[torch.Tensor],
        grads: list[torch.Tensor | None],
    ) -> None:
        """Leaves a gradient to the first alone."""
        places = [self._places[position][1:] for position in tie]
        members = [
            Geometry.of(params[position], name_of(groups, *place))
            for position, place in zip(tie, places, strict=True)
        ]
        first = places[0][0]
        for member, (other, _) in zip(members, places, strict=True):
            if other != first and not (
                self._options[other].values == self._options[first].values
                and groups[other]["lr"] == groups[first]["lr"]
            ):
                raise ValueError(
                    f"{member.name} shares its memory with {members[0].name}, "
                    "so their groups must have the same options"
                )
        grads[tie[0]] = joint_grad(members, [grads[position] for position in tie])
        for position in tie[1:]:
            grads[position] = None

    def _binding_for(
        self, groups: list[Group], states: States, place: Place, grad: torch.Tensor
    ) -> Binding:
        """The one there is if it still holds, or else a new one."""
        position, group_index, index = place
        param, options = groups[group_index]["params"][index], self._options[group_index]
        binding, state = self._bindings.get(position), states.get(param, {})
        if not (binding and binding.group is options and binding.holds(param, grad, state)):
            geometry = Geometry.of(param, name_of(groups, group_index, index))
            binding = Binding(geometry, grad, state, options, position)
            self._bindings[position], states[param] = binding, state
        return binding

    def _reuse(
        self, places: list[Place], params: ByPosition, grads: ByPosition, state_at: ByPosition
    ) -> list[Batch] | None:
        """Of the bindings there are, if they all hold. Checking them at once is much faster."""
        trusted = [
            binding
            for position, group_index, _ in places
            if (binding := self._bindings.get(position))
            and binding.group is self._options[group_index]
        ]
        if len(trusted) == len(places):
            batches = batches_of(trusted)
            if all(batch.follow(params, grads, state_at) for batch in batches):
                return batches
        return None

    def _bind(
        self,
        groups: list[Group],
        states: States,
        places: list[Place],
        params: ByPosition,
        grads: ByPosition,
    ) -> list[Batch]:
        batches = batches_of(
            [self._binding_for(groups, states, place, grads[place[0]]) for place in places]
        )
        state_at = {position: states[params[position]] for position, _, _ in places}
        if not all(batch.follow(params, grads, state_at) for batch in batches):
            raise RuntimeError("parameters, gradients or state changed while the step was set up")
        return batches

    def _update_batches(
        self,
        groups: list[Group],
        states: States,
        params: list[torch.Tensor],
        grads: list[torch.Tensor | None],
        may_bind: bool,
    ) -> bool:
        """False if that takes new bindings, which it may not make."""
        state_at = _states_of(states, params)
        has_grad = list(map(is_not, grads, repeat(None)))
        needed_for = (has_grad, self._group_sizes, self._options.copy())
        if (
            needed_for == self._batches_are_for
            and not any(params[i].numel() for i in self._empty)
            and all(batch.follow(params, grads, state_at) for batch in self._batches)
        ):
            return True
        self._batches_are_for = None  # in case binding fails
        places = list(compress(self._places, has_grad))
        self._empty = [position for position, _, _ in places if not params[position].numel()]
        if self._empty:
            places = [place for place in places if params[place[0]].numel()]
        batches = self._reuse(places, params, grads, state_at)
        if batches is None:
            if not may_bind:
                return False
            batches = self._bind(groups, states, places, params, grads)
        self._batches, self._batches_are_for = batches, needed_for
        return True

    def _set_up(
        self,
        groups: list[Group],
        states: States,
        params: list[torch.Tensor],
        grads: list[torch.Tensor | None],
    ) -> list[Tie]:
        """Looking for ties takes time, and none can appear unless a weight moves or is bound."""
        if not self._may_have_ties and self._update_batches(
            groups, states, params, grads, may_bind=False
        ):
            self._may_have_ties = any(batch.weight_moved for batch in self._batches)
            if not self._may_have_ties:
                return []
        self._may_have_ties, ties = True, ties_in(params)
        for tie in ties:
            self._join(groups, tie, params, grads)
        self._update_batches(groups, states, params, grads, may_bind=True)
        self._may_have_ties = bool(ties) or any(batch.weight_moved for batch in self._batches)
        return ties

    def _run(
        self,
        groups: list[Group],
        batch: Batch,
        config: lib.Config,
        params: ByPosition,
        grads: ByPosition,
    ) -> None:
        """The library's step needs dense memory, and is hidden from autograd."""
        copies = batch.use_copies(params, grads, any(map(_is_uphill, self._options)))

        def finish() -> None:
            for each in copies:
                each.write_back(config.zero_grad)
            torch.autograd.graph.increment_version(batch.pick(params))

        try:
            self.runner(batch.device, groups).step(batch, config)
            finish()
        except ValueError:  # the library has refused, and written nothing
            raise
        except BaseException:  # Ctrl-C arrives when the library returns, with the state stepped
            finish()
            raise

    def step(
        self,
        groups: list[Group],
        states: States,
        grad_scale: torch.Tensor | float | None,
        found_inf: torch.Tensor | float | None,
    ) -> None:
        self._resize_options(groups)
        options = self._options = list(map(GroupOptions.follow, self._options, groups))
        check_step_options(options)
        params = list(chain.from_iterable(map(_params_of, groups)))
        grads = _grads_of(params)
        was_unscaled = found_inf is not None and grad_scale is None
        if was_unscaled and any(getattr(param, "main_grad", None) is not None for param in params):
            raise ValueError("GradScaler.unscale_() has left main_grad scaled: use loss_scale")
        self._follow_sizes(groups)
        ties = self._set_up(groups, states, params, grads)
        if len(self._batches) > 1 and needs_all_gradients(options[0].config):
            raise ValueError(
                "max_grad_norm, skip_nonfinite and loss_scale need all parameters on one device, "
                f"and they are on {', '.join(str(batch.device) for batch in self._batches)}: "
                "use clip_grad_norm_ and GradScaler"
            )
        for batch in self._batches:
            device = batch.device
            for each, group in zip(options, groups, strict=True):
                each.set_lr(group["lr"], device)
            config = lib.Config.from_buffer_copy(options[0].config)
            if grad_scale is not None:
                scale = _scalar_on(device, grad_scale)  # lives until the step is queued
                config.grad_scale_pointer = scale.data_ptr()
            if found_inf is not None:
                skip = _scalar_on(device, found_inf)
                config.skip_pointer = skip.data_ptr()
            self._run(groups, batch, config, params, grads)
        for tie in ties:
            _finish_tie([params[position] for position in tie], options[0].config.zero_grad)
        self._steps += bool(self._batches)
        for batch in self._batches:  # last, since a warning may be raised as an error
            self.runners[batch.device].warn_of_nonfinite(self._steps)

    def step_one(self, groups: list[Group], states: States, place: Place) -> None:
        position, group_index, index = place
        group = groups[group_index]
        self._resize_options(groups)
        options = self._options[group_index] = self._options[group_index].follow(group)
        check_steps_alone(options)
        param = group["params"][index]
        (grad,) = _grads_of([param])
        if grad is None:
            raise RuntimeError(
                f"{name_of(groups, group_index, index)} lost its gradient to another hook, such "
                "as another optimizer's, before step_in_backward got it"
            )
        if not param.numel():
            return
        if position in self._stepped_alone:
            self._steps += 1
            self._stepped_alone.clear()
        self._stepped_alone.add(position)
        self._may_have_ties = True
        params, grads, state_at = {position: param}, {position: grad}, {position: states.get(param)}
        reused = self._reuse([place], params, grads, state_at)
        (batch,) = reused or self._bind(groups, states, [place], params, grads)
        options.set_lr(group["lr"], batch.device)
        self._run(groups, batch, lib.Config.from_buffer_copy(options.config), params, grads)
        self.runners[batch.device].warn_of_nonfinite(self._steps)
