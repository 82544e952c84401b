"""PyTorch optimizers with 8-bit state, under the names that bitsandbytes users know."""

from typing import TYPE_CHECKING

import torch  # noqa: F401 - first, so that the extension finds its OpenMP and starts no second one

from . import _native, _rules, nn
from ._backward import step_in_backward
from ._device import NonFiniteGradientWarning
from ._keywords import Options
from ._optimizer import Optimizer
from ._overrides import GlobalOptimManager
from ._trainer_arguments import for_trainer
from ._transformers import patch_transformers

if TYPE_CHECKING:
    from ._signatures import *  # noqa: F403

globals().update(_rules.CLASSES)

__version__: str = _native.VERSION
__all__ = ["NonFiniteGradientWarning", "Optimizer", "Options", "step_in_backward"]
__all__ += ["GlobalOptimManager", "for_trainer", "nn", "patch_transformers"]
__all__ += _rules.CLASSES
