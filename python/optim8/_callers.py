"""The call stack. Some frameworks tell an optimizer in no other way what they are doing."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers(*modules: str) -> Iterator[FrameType]:
    """The frames of those modules and their submodules, or of all, from the innermost out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(modules or ""):
            yield frame


def in_torchs_state_dict_code() -> dict[str, FrameType]:
    """By the function's name."""
    return {
        each.f_code.co_name: each for each in callers("torch.distributed.checkpoint.state_dict")
    }
