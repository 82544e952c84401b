"""What all the optimizers share."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from . import _library as lib
from . import _overlay, _state_dict, _step_state
from ._entries import read_header, restore_description, split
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
    simplify,
)
from ._runner import Runner
from ._state_dict import Loaded, Receiver, StateDict, Target
from ._stepper import Place, Stepper, check_step_options, name_of

_LOADED = object()  # a key that is no parameter's, so that torch's loader hands its value on


def _main_runner(stepper: Stepper, groups: list[Group]) -> Runner:
    """That of the device which has stepped, or else of the first parameter's."""
    for runner in stepper.runners.values():
        return runner
    params = (param for group in groups for param in group["params"])
    return stepper.runner(local(next(params, torch.empty(0))).device, groups)


class Optimizer(torch.optim.Optimizer):
    """The base of optim8's optimizers."""

    _rule: ClassVar[str]
    _fixed_bits: ClassVar[int | None] = None

    # Under step_in_backward: how often each parameter was stepped since the last step().
    _steps_in_backward: Counter[Place] | None = None
    _decay_is_in_doubt = False

    profile_hook_step = staticmethod(wrapped_when_watched)

    def __init__(self, params: ParamsT, hyperparameters: Group, options: Options) -> None:
        for key in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
        refuse_unsupported(options)
        defaults = shared_defaults(self._rule) | {"optim_bits": self._fixed_bits or 32}
        defaults |= {key: value for key, value in options.items() if key in defaults}
        defaults |= {key: True for key in IMPLEMENTATION_KEYS if options.get(key)}
        if self._fixed_bits and defaults["optim_bits"] != self._fixed_bits:
            raise ValueError(
                f"optim_bits={defaults['optim_bits']!r} contradicts {type(self).__name__}"
            )
        self._stepper = Stepper(self._rule)
        is_named_as_in_bitsandbytes = bool(self._fixed_bits) or "optim_bits" in options
        if self._rule == "adam" and "decoupled_weight_decay" not in options:
            self._decay_is_in_doubt = is_named_as_in_bitsandbytes
        defaults = hyperparameters | defaults
        simplify(self._rule, defaults)
        super().__init__(params, defaults)
        if (lr := defaults["lr"]) is not None and lr < 0:  # only a schedule may go there
            raise ValueError(f"lr is {lr}, and must be 0 or more")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks before each step. If so, it hands over its scale and overflow flag, and
        never waits for the device. Otherwise it unscales and skips by itself."""
        if self._steps_in_backward is not None:
            raise RuntimeError(
                "GradScaler and a trainer's clipping come too late under step_in_backward, which "
                "has already stepped with the gradients as they were, scaled or not"
            )
        if self.defaults.get("fused"):
            return True
        params = (param for group in self.param_groups for param in group["params"])
        if any(getattr(param, "main_grad", None) is not None for param in params):
            raise ValueError(
                "GradScaler and a trainer's clipping do not see main_grad: use the options "
                "dynamic_loss_scale and max_grad_norm, or pass fused=True"
            )
        return False

    def _say_which_decay(self, group: Group) -> None:
        if self._decay_is_in_doubt and group["weight_decay"]:
            self._decay_is_in_doubt = False
            warnings.warn(
                "optim8's Adam adds weight_decay to the gradient, as torch.optim.Adam does. That "
                "of bitsandbytes decays like AdamW: pass decoupled_weight_decay=True for that, or "
                "False to keep this without the warning",
                stacklevel=3,
            )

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
        if self._steps_in_backward is not None:
            raise RuntimeError("step_in_backward would miss a new group: remove() it first")
        chooses_decay = False
        if isinstance(param_group, dict):  # torch refuses anything else
            chooses_decay = "decoupled_weight_decay" in param_group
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
        # torch.distributed.checkpoint takes only the live groups' keys from a flattened state dict.
        self.param_groups[0].setdefault(_step_state.KEY, None)
        if not chooses_decay:
            self._say_which_decay(param_group)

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
        if self._steps_in_backward:
            (((_, group_index, index), steps),) = self._steps_in_backward.most_common(1)
            self._steps_in_backward.clear()
            if steps > 1:
                raise RuntimeError(
                    f"step_in_backward has stepped {name_of(self.param_groups, group_index, index)}"
                    f" {steps} times for one step(): it cannot accumulate gradients"
                )
        grad_scale, found_inf = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        with torch.no_grad():
            self._stepper.step(self.param_groups, self.state, grad_scale, found_inf)

    def _main_runner(self) -> Runner:
        return _main_runner(self._stepper, self.param_groups)

    def nonfinite_count(self, param: torch.Tensor | None = None) -> int:
        """Elements that were left out of a step so far, of one parameter or of all. With 32-bit
        state, a parameter's own count starts anew when its state is loaded or replaced."""
        if param is None:
            runners = self._stepper.runners.values()
            return sum(int(each.field("nonfinite", torch.int64)) for each in runners)
        own, _ = split(self.state.get(param, {}), self._rule)
        return read_header({"step": 0} | own, "the parameter")[1]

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
        return self._main_runner().saved() if self._stepper.runners else _step_state.FRESH

    def _restore_descriptions(self) -> None:
        for key, state in self.state.items():
            if isinstance(key, torch.Tensor):
                restore_description(state)

    def state_dict(self) -> StateDict:
        """Tensors and plain values only. As in torch.optim, the tensors are the live ones."""
        self._restore_descriptions()

        def complete(_: torch.optim.Optimizer, state_dict: StateDict) -> None:
            states, groups = state_dict["state"], state_dict["param_groups"]
            keys = {key for group in groups for key in group["params"]} & states.keys()
            # The next step may add or drop entries, perhaps while a thread is saving these.
            states.update({key: dict(states[key]) for key in keys})
            words = self._saved_step_state()
            groups[0][_step_state.KEY] = _step_state.packed(words, map(states.get, keys))
            if _overlay.is_being_prepared():
                states.update({key: _overlay.with_vacancies(states[key]) for key in keys})
                groups[0][_step_state.KEY] = _step_state.with_vacancies(words)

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

        # torch would cast the codes to the weights' dtype, so the state goes round its loader: out
        # in the last hook before it, and back in __setstate__().
        def take_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            if _LOADED in saved.get("state", ()):  # an interrupt has left this hook in place
                return saved
            fixes_width = self._fixed_bits is not None
            into = Receiver(self._rule, self.param_groups, self.state, self.defaults, fixes_width)
            with torch.no_grad():
                loaded = _state_dict.load(saved, into)
            return {"state": {_LOADED: loaded}, "param_groups": loaded.packed_groups}

        with self.register_load_state_dict_pre_hook(take_state):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._restore_descriptions()
        return super().__getstate__() | {_step_state.KEY: self._saved_step_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Prepares everything first. torch then sets it in one call, which no interrupt divides."""
        state = dict(state)
        step_state = state.pop(_step_state.KEY, None)
        loaded: Loaded | None = state.get("state", {}).get(_LOADED)
        if loaded:
            state["state"], step_state = defaultdict(dict, loaded.states), loaded.step_state
        if step_state is not None:
            state["_stepper"] = stepper = Stepper(self._rule)
            if any(step_state):
                _main_runner(stepper, state["param_groups"]).restore(step_state)
        try:
            super().__setstate__(state)
        finally:
            self.defaults.pop("differentiable", None)  # torch adds it, and it is no option here
