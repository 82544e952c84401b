"""Stepping each parameter as soon as its gradient is ready."""

import functools
import threading
from types import TracebackType

import torch

from ._geometry import as_dtensor
from ._optimizer import Optimizer
from ._stepper import name_of


class step_in_backward:  # noqa: N801 - used like a function, as torch.no_grad is
    """From now on, backward steps each of the optimizer's parameters and frees its gradient, so
    that all gradients never exist at once. `remove()` ends that, as does leaving a `with` block.

    There is nothing left to accumulate, clip by a global norm or unscale afterwards.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._lock = threading.Lock()  # autograd has a thread for each device
        groups = optimizer.param_groups
        trained = [
            (param, group_index, index)
            for group_index, group in enumerate(groups)
            for index, param in enumerate(group["params"])
            if param.requires_grad
        ]
        if (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and torch.distributed.get_world_size() > 1
        ):
            for param, group_index, index in trained:
                if as_dtensor(param) is None:
                    raise ValueError(
                        f"{name_of(groups, group_index, index)} would be stepped before DDP has "
                        "averaged its gradient, and the replicas would drift apart"
                    )
        self._hooks = [
            param.register_post_accumulate_grad_hook(
                functools.partial(self._step, group_index, index)
            )
            for param, group_index, index in trained
        ]

    def _step(self, group_index: int, index: int, param: torch.Tensor) -> None:
        optimizer = self._optimizer
        with self._lock, torch.no_grad():
            optimizer._stepper.step_one(optimizer.param_groups, optimizer.state, group_index, index)
        param.grad = None

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "step_in_backward":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.remove()
