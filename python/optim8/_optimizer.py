"""What all the optimizers share."""

from collections.abc import Callable
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from . import _library as lib
from . import _own_format, _state_dict
from ._geometry import local
from ._hooks import wrapped_when_watched
from ._options import (
    IMPLEMENTATION_KEYS,
    SHARED_KEYS,
    STEP_KEYS,
    Group,
    GroupOptions,
    Options,
    refuse_unsupported,
    shared_defaults,
)
from ._runner import Runner
from ._state_dict import STEP_STATE_KEY, StateDict, Target
from ._stepper import States, Stepper, check_step_options

_STEP_STATE_WORDS = 5


class Optimizer(torch.optim.Optimizer):
    """The base of optim8's optimizers."""

    _rule: ClassVar[str]
    _fixed_bits: ClassVar[int | None] = None

    # GradScaler then hands over its scale and overflow flag, and never waits for the device.
    _step_supports_amp_scaling = True

    profile_hook_step = staticmethod(wrapped_when_watched)

    def __init__(self, params: ParamsT, hyperparameters: Group, options: Options) -> None:
        for key in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
        refuse_unsupported(options)
        defaults = shared_defaults(self._rule) | {"optim_bits": self._fixed_bits or 32}
        defaults |= {key: value for key, value in options.items() if key in defaults}
        defaults |= {key: True for key in IMPLEMENTATION_KEYS if options.get(key)}  # for an export
        if self._fixed_bits and defaults["optim_bits"] != self._fixed_bits:
            raise ValueError(
                f"optim_bits={defaults['optim_bits']!r} contradicts {type(self).__name__}"
            )
        self._stepper = Stepper(self._rule)
        super().__init__(params, hyperparameters | defaults)

    def _refuse_inherited_width(self, group: Group) -> None:
        """A group may ask for another width than the class's. But one that has all our keys got
        them from an optimizer, and its width is likely just that one's default."""
        if group.keys() >= SHARED_KEYS and self._fixed_bits not in (None, group["optim_bits"]):
            raise ValueError(
                f"this group has an optimizer's settings, and their optim_bits="
                f"{group['optim_bits']!r} contradicts {type(self).__name__}: pass a group without "
                "optim_bits, or with only the keys that you mean to set"
            )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            self._refuse_inherited_width(param_group)
            if self.param_groups:
                for key in STEP_KEYS:  # the defaults are stale if these were loaded or changed
                    param_group.setdefault(key, self.param_groups[0][key])
        super().add_param_group(param_group)
        try:
            options = GroupOptions(self._rule, param_group)
            options.validate(param_group["lr"])
            check_step_options([GroupOptions(self._rule, self.param_groups[0]), options])
        except Exception:
            self.param_groups.pop()
            raise
        self.param_groups[0].setdefault(STEP_STATE_KEY, None)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Steps every parameter that has a `main_grad` or a `grad`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        grad_scale, found_inf = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        with torch.no_grad():
            self._stepper.step(self.param_groups, self.state, grad_scale, found_inf)

    def _main_runner(self) -> Runner:
        """That of the device which has stepped, or else of the first parameter's."""
        for runner in self._stepper.runners.values():
            return runner
        params = (param for group in self.param_groups for param in group["params"])
        device = local(next(params, torch.empty(0))).device
        return self._stepper.runner(device, self.param_groups)

    @property
    def grad_norm(self) -> torch.Tensor:
        """The latest step's norm before clipping, if `max_grad_norm` or skipping measured it."""
        return self._main_runner().field("grad_norm", torch.float64).clone()

    @property
    def skipped_steps(self) -> torch.Tensor:
        return self._main_runner().field("skipped_steps", torch.int64).clone()

    @property
    def loss_scale(self) -> torch.Tensor:
        """The factor for the next loss, under the options `loss_scale` and `dynamic_loss_scale`."""
        group = self.param_groups[0]
        current = self._main_runner().field("loss_scale", torch.float32)
        if not group["dynamic_loss_scale"]:
            return torch.full_like(current, group["loss_scale"] or 1)
        return torch.where(current > 0, current, group["loss_scale"] or lib.first_dynamic_scale())

    def _saved_step_state(self) -> list[int]:
        return self._main_runner().saved() if self._stepper.runners else [0] * _STEP_STATE_WORDS

    def state_dict(self) -> StateDict:
        """Tensors and plain values only. As in torch.optim, the tensors are the live ones."""

        def complete(_: torch.optim.Optimizer, state_dict: StateDict) -> None:
            states = state_dict["state"]
            state_dict["state"] = {key: _own_format.packed(states[key]) for key in states}
            state_dict["param_groups"][0][STEP_STATE_KEY] = self._saved_step_state()

        # The user's hooks come after, and see all of it.
        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def export_state_dict(self, target: Target) -> StateDict:
        """A state dict for the optimizer of the same name in torch.optim or in bitsandbytes."""
        with torch.no_grad():
            packed = super().state_dict()["param_groups"]
            return _state_dict.export(packed, self.param_groups, self.state, self._rule, target)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes a state dict of optim8, torch.optim or bitsandbytes. On failure nothing changes."""
        loaded: States = {}
        step_state = [0] * _STEP_STATE_WORDS

        # torch would cast the codes to the weights' dtype, so the state goes round its loader: out
        # in the last hook before it, and back in the first hook after.
        def take_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            with torch.no_grad():
                groups, states = _state_dict.load(
                    saved, self.param_groups, self.state, self.defaults, self._rule
                )
            loaded.update(states)
            step_state[:] = saved["param_groups"][0].get(STEP_STATE_KEY, step_state)
            if len(step_state) != _STEP_STATE_WORDS:
                raise ValueError(f"{STEP_STATE_KEY} should be {_STEP_STATE_WORDS} integers")
            return {"state": {}, "param_groups": groups}

        def give_state(_: torch.optim.Optimizer) -> None:
            self.state.update(loaded)
            self._restore_step_state(step_state)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(give_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore_step_state(self, saved: list[int]) -> None:
        if any(saved) or self._stepper.runners:
            self._main_runner().restore(saved)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {STEP_STATE_KEY: self._saved_step_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != STEP_STATE_KEY})
        self.defaults.pop("differentiable")  # torch has just added it, and it is no option here
        if STEP_STATE_KEY in state:
            self._stepper = Stepper(self._rule)
            self._restore_step_state(state[STEP_STATE_KEY])
        self._stepper.forget_bindings()
