"""Steps the tensors of one device."""

import ctypes

import torch

from . import _library as lib
from ._alarms import Alarms
from ._batch import Batch
from ._binding import Binding
from ._mesh import MeshSums


class Runner:
    """Owns what the library needs on a device besides each tensor's state."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"take a step on {device} before capturing one in a graph")
        self.device = device
        self._is_cuda = device.type == "cuda"
        self.step_state = torch.zeros(
            ctypes.sizeof(lib.StepState), dtype=torch.uint8, device=device
        )
        self._host_scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Steps in backward may run on several streams at once, so each stream has its own. An
        # outgrown one is kept, since a captured graph may still use it.
        self._device_scratch: dict[int | None, list[torch.Tensor]] = {}
        self._mesh_sums: MeshSums | None = None

        self._copied_at = 0
        self._copied: torch.Event | None = None
        self._host_state = self.step_state
        if self._is_cuda:
            self._host_state = torch.zeros_like(self.step_state, device="cpu", pin_memory=True)
        self._seen = lib.StepState.from_address(self._host_state.data_ptr())
        self._alarms = Alarms(device, self._seen)

    def field(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        offset = getattr(lib.StepState, name).offset
        return self.step_state[offset : offset + dtype.itemsize].view(dtype)[0]

    def restore(self, saved: list[int]) -> None:
        self.step_state.copy_(
            torch.tensor(saved, dtype=torch.int64, device="cpu").view(torch.uint8)
        )
        self._host_state.copy_(self.step_state)
        self._alarms = Alarms(self.device, self._seen)

    def saved(self) -> list[int]:
        return self.step_state.view(torch.int64).tolist()

    def _workspace_for(self, batch: Batch, stream: int | None) -> lib.Workspace:
        workspace = batch.workspace
        if self._host_scratch.nbytes < workspace.host.bytes:
            self._host_scratch = self._host_scratch.new_empty(2 * workspace.host.bytes)
        buffers = self._device_scratch.setdefault(stream, [])
        if not buffers or buffers[-1].nbytes < workspace.device.bytes:
            buffers.append(self.step_state.new_empty(2 * workspace.device.bytes))
        workspace.host.data = self._host_scratch.data_ptr()
        workspace.device.data = buffers[-1].data_ptr()
        return workspace

    def _all_reduce(
        self, bindings: list[Binding], address: int, count: int, stream: int | None
    ) -> None:
        if self._mesh_sums is None or self._mesh_sums.bindings != bindings:
            self._mesh_sums = MeshSums(bindings, self.device)
        scratch = self._device_scratch[stream][-1]
        offset = address - scratch.data_ptr()
        self._mesh_sums.reduce(scratch[offset : offset + 8 * count].view(torch.float64))

    def step(self, batch: Batch, config: lib.Config) -> None:
        config.device, stream = lib.device_and_stream(self.device)
        failures: list[BaseException] = []

        def all_reduce(_context: int, address: int, count: int, _stream: int) -> int:
            try:
                self._all_reduce(batch.bindings, address, count, stream)
            except BaseException as failure:  # it cannot pass through C
                failures.append(failure)
            return len(failures)

        if batch.is_sharded:
            config.all_reduce = lib.AllReduce(all_reduce)
        workspace = self._workspace_for(batch, stream)
        status = lib.c.o8_step(
            config, batch.records, len(batch.records), self.step_state.data_ptr(), workspace, stream
        )
        if failures:
            raise failures[0]
        lib.check(status)

    def warn_of_nonfinite(self, step: int) -> None:
        """On a GPU the counts arrive by a copy that nothing waits for, so the warning is late."""
        if self._is_cuda and (
            torch.cuda.is_current_stream_capturing() or (self._copied and not self._copied.query())
        ):
            return
        nonfinite, skipped = self._seen.nonfinite, self._seen.skipped_steps
        if self._is_cuda:
            step, self._copied_at = self._copied_at, step
            self._host_state.copy_(self.step_state, non_blocking=True)
            self._copied = torch.cuda.current_stream(self.device).record_event()
        self._alarms.observe(step, nonfinite, skipped)
