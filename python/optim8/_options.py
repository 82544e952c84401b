"""From a parameter group's keys to the library's options."""

import ctypes
import functools
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import compress, count
from operator import is_, itemgetter, ne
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
    "adam_w_mode": (True, "a group sets decoupled_weight_decay instead"),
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
SHARED_KEYS = {"lr", *STORAGE_KEYS, *STEP_KEYS}  # every group has them, whatever the rule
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
_FIELD_TYPES = {name: kind for name, kind, *_ in (*lib.Options._fields_, *lib.Config._fields_)}

# Keywords of bitsandbytes that are refused in the groups of only some rules.
_REFUSED_IN = {
    "args": (),
    "adam_w_mode": ("lamb",),
    "bias_correction": ("lamb",),
    "max_unorm": ("lamb", "lars"),
}

_step_values_of = itemgetter(*STEP_KEYS)
_getter_of = functools.cache(itemgetter)  # groups share one, which stays in the processor's cache


def refuse_unsupported(keywords: Mapping[str, Any]) -> None:
    for key, (supported, reason) in _UNSUPPORTED.items():
        if (keywords.get(key, supported) or None) != (supported or None):
            raise ValueError(f"{key}={keywords[key]!r} is not supported: {reason}")


def _has_field(rule: str, field: str) -> bool:
    options = lib.default_options(rule)
    setattr(options, field, 1)
    try:
        lib.describe_state(lib.Tensor(ctypes.sizeof(lib.Tensor)), options)
    except ValueError as error:
        return "has no such option" not in str(error)
    return True


@functools.cache
def keys_of(rule: str) -> tuple[str, ...]:
    """The keys that the rule reads in a group, but for lr. All others are the user's own."""
    fields = _FIELDS | {"betas": "beta1"}
    return (
        *(key for key in fields if _has_field(rule, fields[key])),
        *(("amsgrad",) if rule == "lamb" else ()),  # its constructor takes it, to refuse it
        *("optim_bits", "codec", "rounding", *STEP_KEYS),
        *(key for key in _UNSUPPORTED if rule in _REFUSED_IN.get(key, lib.RULES)),
    )


def _incomplete(missing: Collection[str]) -> ValueError:
    return ValueError(
        f"a parameter group lacks {', '.join(sorted(missing))}: "
        "add groups with add_param_group(), which fills in the defaults, and delete no option"
    )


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
        if value.numel() != 1:
            raise ValueError(f"{key} is a tensor of {value.numel()} elements, and must have one")
        value = value.item()
    if value is None and key in ("t_alpha", "t_beta3", "max_grad_norm", "loss_scale"):
        value = 0
    if value is None and _FIELD_TYPES[field] is ctypes.c_bool:  # an unset flag of a config
        value = False
    if isinstance(value, numbers.Number) and not isinstance(value, numbers.Integral | complex):
        value = float(value)  # type: ignore[arg-type]
        if value.is_integer():  # counts are often written as 1e4
            value = int(value)
    try:
        setattr(struct, field, value)
    except TypeError:
        raise TypeError(f"{key}={value!r} has the wrong type") from None
    if getattr(struct, field) != value:  # ctypes wraps integers and takes anything as a bool
        raise ValueError(f"{key}={value!r} is out of range")


def _choose(key: str, value: object, choices: tuple[object, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{key}={value!r} is not one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def _assign_betas(options: lib.Options, betas: object) -> None:
    needed = 3 if lib.RULES[options.rule] == "ademamix" else 2
    if not isinstance(betas, Collection) or len(betas) != needed:
        raise ValueError(f"betas={betas!r} must be {needed} numbers")
    for field, beta in zip(("beta1", "beta2", "beta3"), betas, strict=False):
        _assign(options, field, "betas", beta)


def _apply(options: lib.Options, config: lib.Config, group: Group, key: str) -> None:
    value = group[key]
    if key in _FIELDS:
        _assign(options, _FIELDS[key], key, value)
    elif key == "betas":
        _assign_betas(options, value)
    elif key in STEP_KEYS:
        _assign(config, key, key, value)
    elif key == "optim_bits":
        options.state_bits = (0, 32)[_choose(key, value, (8, 32))]
    elif key == "codec":
        options.codec = _choose(key, value, lib.CODECS)
    elif key == "rounding":
        options.rounding = _choose(key, value, lib.ROUNDINGS)
    else:
        refuse_unsupported({key: value})


def _in_keywords(message: str) -> str:
    """The library names the fields of its structs."""
    for key, field in _FIELDS.items():
        message = message.replace(f"options.{field} ", f"{key} ")
    return re.sub(r"^tensor: |\b(options|config)\.", "", message)


def _snapshot(value: object) -> object:
    """Tensors and lists can change in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_snapshot, value))
    return value


def simplify(rule: str, group: Group) -> None:
    """Config libraries and NumPy have their own lists and numbers, which `weights_only` would not
    load, and arrays have no truth value to compare by."""

    def simple(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return tuple(value) if value.dim() and id(value) == id(group.get("betas")) else value
        if hasattr(value, "tolist"):
            value = value.tolist()
            if isinstance(value, list) and len(value) == 1:
                (value,) = value
        if isinstance(value, Sequence) and not isinstance(value, str):
            parts = list(map(simple, value))
            is_simple = type(value) in (list, tuple) and all(map(is_, parts, value))
            return value if is_simple else tuple(parts)
        return float(value) if isinstance(value, float) else value

    group.update({key: simple(group[key]) for key in ("lr", *keys_of(rule)) if key in group})


def _state_key(options: lib.Options) -> tuple[object, ...]:
    """All that decides which state a tensor has."""
    return (
        options.state_bits,
        options.min_8bit_size,
        options.codec,
        options.rounding,
        options.amsgrad,
        options.centered,
        options.momentum > 0,
        options.percentile_clipping < 100,
    )


class GroupOptions:
    """A group's options as the library reads them. They keep their address for as long as they call
    for the same state."""

    def __init__(self, rule: str, group: Group) -> None:
        if missing := SHARED_KEYS - group.keys():
            raise _incomplete(missing)
        simplify(rule, group)
        self.rule = rule
        self.options = lib.default_options(rule)
        self.config = lib.default_config()
        self._keys = tuple(key for key in keys_of(rule) if key in group)
        for key in self._keys:
            _apply(self.options, self.config, group, key)
        self.step_values = _step_values_of(group)
        self._key_count = len(group)
        self._values_of = _getter_of(*self._keys)
        self.values = tuple(map(_snapshot, self._values_of(group)))
        self._lr_tensor: torch.Tensor | None = None
        # Some schedules end under 0, and torch.optim steps with that. The library takes no such
        # rate, so it steps a copy with the opposite one, and the step is mirrored.
        self.is_uphill = False

    def validate(self, lr: object) -> None:
        """Has the library check now what it would otherwise refuse in the first step."""
        _assign(self.options, "lr", "lr", lr)
        self.options.lr = abs(self.options.lr)
        try:
            lib.describe_state(lib.Tensor(ctypes.sizeof(lib.Tensor)), self.options)
            step_state = ctypes.byref(lib.StepState())
            lib.check(lib.c.o8_step(self.config, None, 0, step_state, None, None))
        except ValueError as error:
            raise ValueError(_in_keywords(str(error))) from None

    def follow(self, group: Group) -> "GroupOptions":
        """These options brought up to date, or new ones if the state has to change."""
        try:
            values = self._values_of(group)
        except KeyError:
            raise _incomplete(self._keys - group.keys()) from None
        if len(group) != self._key_count:
            return GroupOptions(self.rule, group)
        try:
            if values == self.values:
                return self
        except (ValueError, RuntimeError):  # an array was put in
            return GroupOptions(self.rule, group)

        # Schedulers change a value or two in every step, so only those are looked at.
        seen, state_key = list(self.values), _state_key(self.options)
        options = lib.Options.from_buffer_copy(self.options)
        config = lib.Config.from_buffer_copy(self.config)
        for index in compress(count(), map(ne, values, self.values)):
            _apply(options, config, group, self._keys[index])
            seen[index] = _snapshot(values[index])
        if _state_key(options) != state_key:
            return GroupOptions(self.rule, group)
        ctypes.pointer(self.options)[0] = options
        self.config, self.step_values, self.values = config, _step_values_of(group), tuple(seen)
        return self

    def set_lr(self, lr: float | torch.Tensor, device: torch.device) -> None:
        """A rate that is on a GPU is read there, so that nothing waits and a graph follows it."""
        options = self.options
        options.lr_pointer = None
        if type(lr) is float:
            options.lr = lr
        elif isinstance(lr, torch.Tensor) and not lr.is_cpu and device.type != "cpu":
            self._lr_tensor = lr.reshape(()).to(device, torch.float32)
            options.lr, options.lr_pointer = 0, self._lr_tensor.data_ptr()
        else:
            _assign(options, "lr", "lr", lr)
        self.is_uphill = options.lr < 0
        if self.is_uphill:
            options.lr = -options.lr
