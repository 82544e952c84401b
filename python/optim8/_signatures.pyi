"""The classes that _rules.py makes, for type checkers and editors."""

from torch import Tensor
from typing_extensions import Unpack

from ._keywords import Options, Params
from ._optimizer import Optimizer

class Adam(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        betas: tuple[float, float] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        amsgrad: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...

class AdamW(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        betas: tuple[float, float] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        amsgrad: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...

class RMSprop(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        alpha: float = ...,
        eps: float = ...,
        weight_decay: float = ...,
        momentum: float = ...,
        centered: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...

class SGD(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        momentum: float = ...,
        dampening: float = ...,
        weight_decay: float = ...,
        nesterov: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...

class Adagrad(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        lr_decay: float = ...,
        weight_decay: float = ...,
        initial_accumulator_value: float = ...,
        eps: float = ...,
        **options: Unpack[Options],
    ) -> None: ...

class StableAdamW(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        betas: tuple[float, float] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        clip_thresh: float = ...,
        **options: Unpack[Options],
    ) -> None: ...

class Lion(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        betas: tuple[float, float] = ...,
        weight_decay: float = ...,
        **options: Unpack[Options],
    ) -> None: ...

class AdEMAMix(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        betas: tuple[float, float, float] = ...,
        alpha: float = ...,
        t_alpha: int | None = ...,
        t_beta3: int | None = ...,
        eps: float = ...,
        weight_decay: float = ...,
        **options: Unpack[Options],
    ) -> None: ...

class LAMB(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = ...,
        bias_correction: bool = ...,
        betas: tuple[float, float] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        amsgrad: bool = ...,
        adam_w_mode: bool = ...,
        *,
        max_unorm: float | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

class LARS(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = ...,
        dampening: float = ...,
        weight_decay: float = ...,
        nesterov: bool = ...,
        *,
        trust_coefficient: float = ...,
        max_unorm: float | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

class Adam8bit(Adam): ...
class Adam32bit(Adam): ...
class AdamW8bit(AdamW): ...
class AdamW32bit(AdamW): ...
class RMSprop8bit(RMSprop): ...
class RMSprop32bit(RMSprop): ...
class SGD8bit(SGD): ...
class SGD32bit(SGD): ...
class Adagrad8bit(Adagrad): ...
class Adagrad32bit(Adagrad): ...
class StableAdamW8bit(StableAdamW): ...
class StableAdamW32bit(StableAdamW): ...
class Lion8bit(Lion): ...
class Lion32bit(Lion): ...
class AdEMAMix8bit(AdEMAMix): ...
class AdEMAMix32bit(AdEMAMix): ...
class LAMB8bit(LAMB): ...
class LAMB32bit(LAMB): ...
class LARS8bit(LARS): ...
class LARS32bit(LARS): ...
