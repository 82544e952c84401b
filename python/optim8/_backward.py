"""Stepping each parameter as soon as its gradient is ready."""

import functools
import threading
from types import TracebackType

import torch
import torch.distributed as dist

from ._geometry import as_dtensor
from ._optimizer import Optimizer
from ._options import GroupOptions
from ._stepper import Place, check_steps_alone, name_of, places_in


class step_in_backward:  # noqa: N801 - used like a function, as torch.no_grad is
    """From now on, backward steps each of the optimizer's parameters and frees its gradient, so
    that all gradients never exist at once. `remove()` ends that, as does leaving a `with` block.

    There is nothing left to accumulate, clip by a global norm or unscale afterwards.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._lock = threading.Lock()  # autograd has a thread for each device
        groups = optimizer.param_groups
        check_steps_alone(GroupOptions(optimizer._rule, groups[0]))
        params = (param for group in groups for param in group["params"])
        trained = [
            (param, place)
            for param, place in zip(params, places_in(groups), strict=True)
            if param.requires_grad
        ]
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            for param, (_, group_index, index) in trained:
                if as_dtensor(param) is None:
                    raise ValueError(
                        f"{name_of(groups, group_index, index)} would be stepped before DDP has "
                        "averaged its gradient, and the replicas would drift apart"
                    )
        self._hooks = [
            param.register_post_accumulate_grad_hook(functools.partial(self._step, place))
            for param, place in trained
        ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, place: Place, param: torch.Tensor) -> None:
        optimizer = self._optimizer
        _, group_index, index = place
        if optimizer.param_groups[group_index]["params"][index] is not param:
            raise RuntimeError("the optimizer's parameters have changed since step_in_backward()")
        with self._lock, torch.no_grad():
            optimizer._stepper.step_one(optimizer.param_groups, optimizer.state, place)
        param.grad = None
        # Schedulers would warn that they ran before any step.
        optimizer.__dict__["_opt_called"] = True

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
