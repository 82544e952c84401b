"""What an optimizer has on a device besides each tensor's state."""

import warnings

import torch

from . import _native

_OFFSETS = _native.step_state_offsets()


class NonFiniteGradientWarning(RuntimeWarning):
    """Weights were left out of a step, or many steps in a row were skipped, because gradients were
    NaN, infinite or huge. While that goes on, it is repeated ever more rarely."""


def target_of(device: torch.device) -> tuple[bool, int, int, int, int]:
    """Where the library is to run, in the form that the extension takes."""
    if device.type == "cpu":
        return False, 0, torch.get_num_threads(), 0, 0
    return True, device.index, 0, 0, torch.cuda.current_stream(device).cuda_stream


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """In order on the streams of both devices. Only the CPU has to wait for what it is sent."""
    return tensor.to(device, non_blocking=device.type != "cpu")


class DeviceState:
    def __init__(self, device: torch.device) -> None:
        if is_capturing(device):
            raise RuntimeError(f"take a step on {device} before capturing one in a graph")
        self.device, self._is_cuda = device, device.type == "cuda"
        self.step_state = torch.zeros(_native.STEP_STATE_BYTES, dtype=torch.uint8, device=device)
        self._on_host = self.step_state
        if self._is_cuda:
            self._on_host = torch.zeros_like(self.step_state, device="cpu", pin_memory=True)
        self._alarm = _native.new_alarm(self._on_host)
        self._copied: torch.Event | None = None
        self._copied_at = self._seen_at = 0
        self._scratch: dict[int, list[torch.Tensor]] = {}

    def field(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self.step_state[_OFFSETS[name] :][: dtype.itemsize].view(dtype)[0]

    def saved(self) -> list[int]:
        return self.step_state.view(torch.int64).tolist()

    def restore(self, saved: list[int]) -> None:
        self._on_host.view(torch.int64).copy_(torch.tensor(saved, device="cpu"))
        self.step_state.copy_(self._on_host)
        self._alarm = _native.new_alarm(self._on_host)

    def follow(self, other: "DeviceState") -> None:
        """Takes over its loss scale and its count of skipped steps, but not that of elements."""
        nonfinite = self.field("nonfinite", torch.int64)
        own_count = nonfinite.clone()
        self.step_state.copy_(sent_to(self.device, other.step_state))
        nonfinite.copy_(own_count)

    def scratch(self, stream: int, size: int) -> torch.Tensor:
        """Steps in backward may run on several streams at once, so each stream has its own. An
        outgrown one is kept, since a captured graph may still use it."""
        buffers = self._scratch.setdefault(stream, [])
        if not buffers or buffers[-1].nbytes < size:
            buffers.append(self.step_state.new_empty(2 * size))
        return buffers[-1]

    def warn_of_nonfinite(self, step: int) -> None:
        """On a GPU the counts arrive by a copy that nothing waits for, so the warning is late."""
        if self._is_cuda:
            if is_capturing(self.device) or (self._copied and not self._copied.query()):
                return
            step, self._copied_at = self._copied_at, step
        steps, self._seen_at = step - self._seen_at, step
        message = _native.update_alarm(self._alarm, self._on_host, steps)
        if self._is_cuda:
            self._on_host.copy_(self.step_state, non_blocking=True)
            self._copied = torch.cuda.current_stream(self.device).record_event()
        if message:
            message = message.replace(" were ", f" on {self.device} were ", 1)
            message = message.replace(
                ". This", ". optimizer.nonfinite_count(param) tells where. This"
            )
            warnings.warn(message, NonFiniteGradientWarning, stacklevel=2)
