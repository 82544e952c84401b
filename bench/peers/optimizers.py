"""The contenders that are called from Python, each with its fastest documented settings."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

import optim8

from . import cases
from .cases import Variant
from .shards import as_shards

Step = Callable[[], object]

_HYPERPARAMETERS: dict[str, Any] = {"lr": cases.LEARNING_RATE, "weight_decay": cases.WEIGHT_DECAY}

# Module, class and options. FlashOptim's default keeps 8 more bits of a bf16 weight, which is more
# work than the others do.
_8BIT_PEERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    cases.BITSANDBYTES: ("bitsandbytes.optim", "AdamW8bit", {}),
    cases.TORCHAO: ("torchao.optim", "AdamW8bit", {}),
    cases.FLASHOPTIM: ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
}


def is_missing(name: str) -> bool:
    """Whether it is a peer that is not installed. One that is there and breaks is a failure."""
    if name not in _8BIT_PEERS:
        return False
    return not importlib.util.find_spec(_8BIT_PEERS[name][0].partition(".")[0])


def _rule_options(variant: Variant) -> dict[str, Any]:
    return _HYPERPARAMETERS | ({"momentum": cases.MOMENTUM} if variant.rule == "sgd" else {})


def torch_optimizer(
    params: list[torch.Tensor], variant: Variant, fused: bool
) -> torch.optim.Optimizer:
    rule = torch.optim.SGD if variant.rule == "sgd" else torch.optim.AdamW
    return rule(params, fused=fused, **_rule_options(variant))


def _torch_step(params: list[torch.Tensor], variant: Variant) -> Step:
    optimizer = torch_optimizer(params, variant, fused=True)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, cases.MAX_GRAD_NORM, foreach=True)
        optimizer.step()

    return clip_and_step if variant.clips else optimizer.step


def _spare_flashoptim_its_tuning() -> None:
    """It times six forms of the kernel that encodes fresh state, for each size of tensor. That adds
    up to minutes, and no step uses that kernel."""
    del importlib.import_module("flashoptim.optimizers")._triton_quantize_kernel.configs[1:]


def make_step(name: str, params: list[torch.Tensor], variant: Variant) -> Step:
    if name == cases.TORCH:
        return _torch_step(params, variant)
    options = _rule_options(variant)
    rule: Callable[..., torch.optim.Optimizer]
    own: dict[str, Any]
    if name == cases.PYTHON and variant.sharded:
        params = as_shards(params)
    if name in (cases.PYTHON, cases.UNSHARDED):
        rule = optim8.SGD if variant.rule == "sgd" else optim8.AdamW
        clip = cases.MAX_GRAD_NORM if variant.clips else None
        own = {"optim_bits": variant.bits, "codec": variant.codec, "max_grad_norm": clip}
    else:
        module, class_name, own = _8BIT_PEERS[name]
        rule = getattr(importlib.import_module(module), class_name)
        if name == cases.FLASHOPTIM:
            _spare_flashoptim_its_tuning()
    return rule(params, **options, **own).step
