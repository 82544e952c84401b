"""torch.optim wraps step() for hooks and the profiler. That takes a third of a small step's time,
so the wrapper runs only when there is one of them."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def wrapped_when_watched(func: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    wrapped = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def choose(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        optimizer: Any = args[0]
        is_watched = (
            profiler._is_profiler_enabled
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        return (wrapped if is_watched else func)(*args, **kwargs)

    return choose
