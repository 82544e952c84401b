"""From a parameter group's keys to the library's options."""

import copy
import ctypes
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import torch

from . import _library as lib

Group = dict[str, Any]


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes."""

    maximize: bool
    decoupled_weight_decay: bool

    optim_bits: Literal[8, 32]
    min_8bit_size: int
    percentile_clipping: int
    codec: Literal["adaptive", "dynamic"]
    rounding: Literal["stochastic", "nearest", "residual8", "residual16"]

    seed: int
    max_grad_norm: float | None
    skip_nonfinite: bool
    zero_grad: bool
    loss_scale: float | None
    dynamic_loss_scale: bool
    growth_factor: float
    backoff_factor: float
    growth_interval: int

    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: Literal[False]
    block_wise: Literal[True]
    is_paged: Literal[False]
    args: None


# These choose among PyTorch's implementations. Every step here is fused and capturable.
IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable")

# The one value of each that is supported, and what to say of any other.
_UNSUPPORTED = {
    "differentiable": (False, "autograd cannot see into the fused step"),
    "block_wise": (True, "8-bit state is always kept in blocks"),
    "is_paged": (False, "state is not paged"),
    "args": (None, "pass the options as keywords"),
    "max_unorm": (None, "LAMB and LARS use the trust ratios of their papers"),
    "bias_correction": (True, "LAMB always corrects the bias"),
}

STORAGE_KEYS = ("optim_bits", "min_8bit_size", "percentile_clipping", "codec", "rounding")
STEP_KEYS = (
    "seed",
    "max_grad_norm",
    "skip_nonfinite",
    "zero_grad",
    "loss_scale",
    "dynamic_loss_scale",
    "growth_factor",
    "backoff_factor",
    "growth_interval",
)
_SAME_NAME = (
    "weight_decay",
    "decoupled_weight_decay",
    "maximize",
    "eps",
    "amsgrad",
    "alpha",
    "centered",
    "momentum",
    "dampening",
    "nesterov",
    "clip_thresh",
    "lr_decay",
    "trust_coefficient",
    "percentile_clipping",
    "min_8bit_size",
)
_FIELDS = {key: key for key in _SAME_NAME} | {
    "initial_accumulator_value": "initial_accumulator",
    "t_alpha": "alpha_warmup",
    "t_beta3": "beta3_warmup",
}
_WATCHED_KEYS = (*_FIELDS, "betas", "optim_bits", "codec", "rounding", *STEP_KEYS, *_UNSUPPORTED)


def refuse_unsupported(keywords: Mapping[str, Any]) -> None:
    for key, (supported, reason) in _UNSUPPORTED.items():
        if keywords.get(key, supported) != supported:
            raise ValueError(f"{key}={keywords[key]!r} is not supported: {reason}")


def shared_defaults(rule: str) -> Group:
    """Of the keywords in `Options` that groups keep."""
    options, config = lib.default_options(rule), lib.default_config()
    keys = ("maximize", "decoupled_weight_decay", "min_8bit_size", "percentile_clipping")
    return (
        {key: getattr(options, key) for key in keys}
        | {key: getattr(config, key) for key in STEP_KEYS}
        | {"codec": lib.CODECS[options.codec], "rounding": lib.ROUNDINGS[options.rounding]}
        | {"max_grad_norm": None, "loss_scale": None}
    )


def _assign(struct: ctypes.Structure, field: str, key: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        value = value.item()
    if value is None and key in ("t_alpha", "t_beta3", "max_grad_norm", "loss_scale"):
        value = 0
    try:
        setattr(struct, field, value)
    except TypeError:
        raise TypeError(f"{key}={value!r} has the wrong type") from None
    if getattr(struct, field) != value:  # ctypes wraps integers and takes anything as a bool
        raise ValueError(f"{key}={value!r} is out of range")


def _choose(group: Group, key: str, choices: tuple[object, ...]) -> int:
    if group[key] not in choices:
        raise ValueError(f"{key}={group[key]!r} is not one of {', '.join(map(repr, choices))}")
    return choices.index(group[key])


def _options_of(rule: str, group: Group) -> lib.Options:
    refuse_unsupported(group)
    options = lib.default_options(rule)
    for key, field in _FIELDS.items():
        if key in group:
            _assign(options, field, key, group[key])
    if "betas" in group:
        count = 3 if rule == "ademamix" else 2
        if len(group["betas"]) != count:
            raise ValueError(f"betas={group['betas']!r} must be {count} numbers")
        for number, beta in enumerate(group["betas"], 1):
            _assign(options, f"beta{number}", "betas", beta)
    options.state_bits = (0, 32)[_choose(group, "optim_bits", (8, 32))]
    options.codec = _choose(group, "codec", lib.CODECS)
    options.rounding = _choose(group, "rounding", lib.ROUNDINGS)
    return options


def _config_of(group: Group) -> lib.Config:
    config = lib.default_config()
    for key in STEP_KEYS:
        _assign(config, key, key, group[key])
    return config


def _state_key(options: lib.Options) -> tuple[object, ...]:
    """All that decides which state a tensor has."""
    return (
        *(options.state_bits, options.min_8bit_size, options.codec, options.rounding),
        *(options.amsgrad, options.centered, options.momentum > 0),
        options.percentile_clipping < 100,
    )


class GroupOptions:
    """A group's options as the library reads them. They keep their address for as long as they call
    for the same state."""

    def __init__(self, rule: str, group: Group) -> None:
        self.rule = rule
        self.options = _options_of(rule, group)
        self.config = _config_of(group)
        self.step_values = [group[key] for key in STEP_KEYS]
        self._seen = copy.deepcopy(list(map(group.get, _WATCHED_KEYS)))
        self._lr_tensor: torch.Tensor | None = None

    def validate(self, lr: object) -> None:
        """Has the library check now what it would otherwise refuse in the first step."""
        _assign(self.options, "lr", "lr", lr)
        lib.describe_state(lib.Tensor(ctypes.sizeof(lib.Tensor)), self.options)
        lib.check(lib.c.o8_step(self.config, None, 0, ctypes.byref(lib.StepState()), None, None))

    def follow(self, group: Group) -> "GroupOptions":
        """These options brought up to date, or new ones if the state has to change."""
        if list(map(group.get, _WATCHED_KEYS)) == self._seen:
            return self
        changed = GroupOptions(self.rule, group)
        if _state_key(changed.options) != _state_key(self.options):
            return changed
        ctypes.pointer(self.options)[0] = changed.options
        self.config, self.step_values, self._seen = (
            changed.config,
            changed.step_values,
            changed._seen,
        )
        return self

    def set_lr(self, lr: float | torch.Tensor, device: torch.device) -> None:
        """A rate that is on a GPU is read there, so that nothing waits and a graph follows it."""
        if isinstance(lr, torch.Tensor) and lr.device.type != "cpu" and device.type != "cpu":
            self._lr_tensor = lr.to(device, torch.float32)
            self.options.lr, self.options.lr_pointer = 0, self._lr_tensor.data_ptr()
        else:
            self.options.lr, self.options.lr_pointer = float(lr), None
