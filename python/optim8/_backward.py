"""Stepping each parameter as soon as its gradient is ready."""

import functools
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from ._geometry import as_dtensor
from ._optimizer import Optimizer
from ._options import GroupOptions
from ._stepper import Place, check_steps_alone, name_of, places_in
from ._ties import ties_in

_FUNCTION_FILE = inspect.getfile(BackwardCFunction)


def _enclosing_node() -> int | None:
    """The sequence number of the outermost autograd.Function whose backward this runs inside."""
    number, frame = None, inspect.currentframe()
    while frame:
        if frame.f_code.co_filename == _FUNCTION_FILE:
            node = frame.f_locals.get("self")
            if isinstance(node, BackwardCFunction):
                number = node._sequence_nr()
        frame = frame.f_back
    return number


class _Running:
    """Autograd holds it while a backward pass runs, and calls it at the end."""

    has_ended = False

    def __call__(self) -> None:
        self.has_ended = True


class _Moment(NamedTuple):
    """Where in autograd a step was taken. Reentrant checkpointing runs a backward pass for each
    segment, inside a node of the outer pass."""

    task: int
    node: int | None
    running: "weakref.ref[_Running]"

    @staticmethod
    def now() -> "_Moment":
        task, running = torch._C._current_graph_task_id(), _Running()
        if task >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(running)
        return _Moment(task, _enclosing_node(), weakref.ref(running))

    def shares_a_pass_with(self, earlier: "_Moment") -> bool:
        if 0 <= self.task < earlier.task:  # a new pass has a higher number than all before it
            return True
        if self.node is not None and earlier.node is not None:  # and so have the nodes of its graph
            return self.task != earlier.task and self.node < earlier.node
        running = earlier.running()
        return self.task != earlier.task and running is not None and not running.has_ended


def _refuse_replica(param: torch.Tensor, name: str) -> None:
    is_spread = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_spread and as_dtensor(param) is None:
        raise ValueError(
            f"{name} would be stepped before DDP has averaged its gradient, "
            "and the replicas would drift apart"
        )


class step_in_backward:  # noqa: N801 - used like a function, as torch.no_grad is
    """From now on, backward steps each of the optimizer's parameters and frees its gradient, so
    that all gradients never exist at once. `remove()` ends that, as does leaving a `with` block.

    There is nothing left to accumulate, clip by a global norm or unscale afterwards.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if optimizer._steps_in_backward is not None:
            raise RuntimeError("step_in_backward() is already on for this optimizer")
        self._optimizer = optimizer
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._latest: dict[Place, _Moment] = {}
        groups = optimizer.param_groups
        check_steps_alone(GroupOptions(optimizer._rule, groups[0]))
        params = [param for group in groups for param in group["params"]]
        places = places_in(groups)
        names = [name_of(groups, *place[1:]) for place in places]
        repeated = set()
        for first, *others in ties_in(params):
            for other in others:
                if params[other] is not params[first]:
                    raise ValueError(
                        f"{names[other]} shares its memory with {names[first]}, so "
                        "step_in_backward would step it twice: make them one Parameter"
                    )
            repeated.update(others)
        for param, name in zip(params, names, strict=True):
            if param.requires_grad:
                _refuse_replica(param, name)
        self._hooks = [
            self._hook(param, place)
            for param, place in zip(params, places, strict=True)
            if place[0] not in repeated and (param.requires_grad or param.is_floating_point())
        ]
        self._steps = optimizer._steps_in_backward = Counter[Place]()

    def _hook(self, param: torch.Tensor, place: Place) -> RemovableHandle:
        """A frozen parameter gets one too, since it may be thawed."""
        requires_grad = param.requires_grad
        register: Callable[..., RemovableHandle] = param.register_post_accumulate_grad_hook
        param.requires_grad_(True)
        hook = register(functools.partial(self._step, place))
        param.requires_grad_(requires_grad)
        return hook

    def _check(self, place: Place, param: torch.Tensor) -> None:
        groups = self._optimizer.param_groups
        _, group_index, index = place
        listed = groups[group_index]["params"] if group_index < len(groups) else ()
        if index >= len(listed) or listed[index] is not param:
            raise RuntimeError("the optimizer's parameters have changed since step_in_backward()")
        name = name_of(groups, group_index, index)
        _refuse_replica(param, name)
        earlier, self._latest[place] = self._latest.get(place), _Moment.now()
        if earlier and self._latest[place].shares_a_pass_with(earlier):
            raise RuntimeError(
                f"step_in_backward got the gradient of {name} in several parts, and has stepped "
                "with the first. Reentrant checkpointing does that to a shared weight: "
                "pass use_reentrant=False"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, place: Place, param: torch.Tensor) -> None:
        optimizer = self._optimizer
        with self._lock, torch.no_grad():
            self._check(place, param)
            self._steps[place] += 1
            optimizer._stepper.step_one(optimizer.param_groups, optimizer.state, place)
        param.grad = None
        # Schedulers would warn that they ran before any step.
        optimizer.__dict__["_opt_called"] = True

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._optimizer._steps_in_backward is self._steps:
            self._optimizer._steps_in_backward = None

    def __enter__(self) -> "step_in_backward":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.remove()
