"""The optimizers. Signatures are those of torch.optim, and of bitsandbytes where torch has none."""

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from ._optimizer import Optimizer
from ._options import Options, refuse_unsupported


class Adam(Optimizer):
    """torch.optim.Adam."""

    _rule = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, own, options)


class Adam8bit(Adam):
    _fixed_bits = 8


class Adam32bit(Adam):
    _fixed_bits = 32


class AdamW(Optimizer):
    """torch.optim.AdamW."""

    _rule = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, own, options)


class AdamW8bit(AdamW):
    _fixed_bits = 8


class AdamW32bit(AdamW):
    _fixed_bits = 32


class StableAdamW(Optimizer):
    """AdamW that slows a tensor down while its gradient outgrows its second moment."""

    _rule = "stable_adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0.2,
        clip_thresh: float = 1,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "clip_thresh": clip_thresh,
        }
        super().__init__(params, own, options)


class StableAdamW8bit(StableAdamW):
    _fixed_bits = 8


class StableAdamW32bit(StableAdamW):
    _fixed_bits = 32


class AdEMAMix(Optimizer):
    """Adam with a second, slow average. `t_alpha` and `t_beta3` are warm-up steps."""

    _rule = "ademamix"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "alpha": alpha,
            "t_alpha": t_alpha,
            "t_beta3": t_beta3,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, own, options)


class AdEMAMix8bit(AdEMAMix):
    _fixed_bits = 8


class AdEMAMix32bit(AdEMAMix):
    _fixed_bits = 32


class LAMB(Optimizer):
    """AdamW's update, stretched to the norm of each weight."""

    _rule = "lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        *,
        max_unorm: None = None,
        **options: Unpack[Options],
    ) -> None:
        refuse_unsupported({"bias_correction": bias_correction, "max_unorm": max_unorm})
        if not adam_w_mode and options.setdefault("decoupled_weight_decay", False):
            raise ValueError("adam_w_mode=False contradicts decoupled_weight_decay=True")
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, own, options)


class LAMB8bit(LAMB):
    _fixed_bits = 8


class LAMB32bit(LAMB):
    _fixed_bits = 32


class Lion(Optimizer):
    """The sign of a blend of gradient and momentum."""

    _rule = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, own, options)


class Lion8bit(Lion):
    _fixed_bits = 8


class Lion32bit(Lion):
    _fixed_bits = 32


class RMSprop(Optimizer):
    """torch.optim.RMSprop."""

    _rule = "rmsprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
        }
        super().__init__(params, own, options)


class RMSprop8bit(RMSprop):
    _fixed_bits = 8


class RMSprop32bit(RMSprop):
    _fixed_bits = 32


class Adagrad(Optimizer):
    """torch.optim.Adagrad."""

    _rule = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(params, own, options)


class Adagrad8bit(Adagrad):
    _fixed_bits = 8


class Adagrad32bit(Adagrad):
    _fixed_bits = 32


class SGD(Optimizer):
    """torch.optim.SGD."""

    _rule = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, own, options)


class SGD8bit(SGD):
    _fixed_bits = 8


class SGD32bit(SGD):
    _fixed_bits = 32


class LARS(Optimizer):
    """SGD on a gradient that is stretched to a share of each weight's norm."""

    _rule = "lars"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 1e-3,
        max_unorm: None = None,
        **options: Unpack[Options],
    ) -> None:
        refuse_unsupported({"max_unorm": max_unorm})
        own = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "trust_coefficient": trust_coefficient,
        }
        super().__init__(params, own, options)


class LARS8bit(LARS):
    _fixed_bits = 8


class LARS32bit(LARS):
    _fixed_bits = 32


# Hugging Face's Trainer up to release 4.51, and the many trainers copied from it, import
# bitsandbytes for any class of this name. Pickle goes by __qualname__, which stays.
Adam8bit.__name__ = "Adam8Bit"
