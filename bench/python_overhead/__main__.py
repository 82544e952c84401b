"""What Python adds to a step: the time of `step()` with the call of the library left out.

torch's fused AdamW is measured in the same way, without the call of its kernel. Warm steps follow
one another. Cold ones each follow a pass over much memory, as they do in training.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import optim8
from optim8 import _native

Groups = list[dict[str, Any]]

# How to build each optimizer, and where the function that does its work is.
CONTENDERS: dict[str, tuple[Callable[[Groups], torch.optim.Optimizer], object, str]] = {
    "optim8": (optim8.AdamW8bit, _native, "step"),
    "torch fused": (functools.partial(torch.optim.AdamW, fused=True), torch, "_fused_adamw_"),
}


@contextmanager
def left_out(owner: object, name: str) -> Iterator[None]:
    """Replaces the function by one that returns at once."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *_, **__: 0)
    try:
        yield
    finally:
        setattr(owner, name, real)


class Case(NamedTuple):
    tensors: int
    groups: int = 1
    sharded: bool = False
    changing: bool = False  # another tensor has no gradient in each step
    moving: bool = False  # the gradients are at other addresses in each step


def make_params(case: Case) -> list[torch.nn.Parameter]:
    values = [torch.randn(16, 256) for _ in range(case.tensors)]
    if case.sharded:
        mesh = init_device_mesh("cpu", (1,))
        values = [DTensor.from_local(value, mesh, [Shard(0)]) for value in values]
    params = [torch.nn.Parameter(value) for value in values]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def microseconds_a_tensor(contender: str, case: Case, repeats: int, sweep: torch.Tensor) -> float:
    """Each step comes after a pass over `sweep`."""
    build, owner, name = CONTENDERS[contender]
    params = make_params(case)
    optimizer = build([{"params": params[first :: case.groups]} for first in range(case.groups)])
    optimizer.step()
    spares: list[torch.Tensor | None] = [torch.ones_like(param) for param in params]
    times = []
    with left_out(owner, name):
        for repeat in range(repeats):
            for group in optimizer.param_groups:  # as a scheduler would
                group["lr"] = 1 / (1000 + repeat)
            for index, param in enumerate(params if case.moving else ()):
                param.grad, spares[index] = spares[index], param.grad
            param = params[repeat % len(params)]
            if case.changing:
                param.grad = None
            sweep.add_(1)
            start = time.thread_time()  # not the time that other processes take
            optimizer.step()
            times.append(time.thread_time() - start)
            param.grad = torch.ones_like(param)
    return statistics.median(times) * 1e6 / case.tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=448)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--sweep", type=int, default=256, help="MiB that empty the caches")
    arguments = parser.parse_args()
    if min(arguments.tensors, arguments.repeats, arguments.sweep) < 1:
        parser.error("--tensors, --repeats and --sweep must be at least 1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)

    count = arguments.tensors
    cases = {
        f"{count} tensors, one group": Case(count),
        f"{count} tensors, a group each": Case(count, groups=count),
        f"{count} tensors, a changing set": Case(count, changing=True),
        f"{count} tensors, new gradients": Case(count, moving=True),
        f"{count} DTensors, one group": Case(count, sharded=True),
        "1 tensor": Case(1),
    }
    sweeps = {"warm": torch.zeros(0), "cold": torch.zeros(arguments.sweep << 18)}
    columns = list(itertools.product(sweeps, CONTENDERS))
    titles = (f"{f'{name}, {caches}':>18}" for caches, name in columns)
    print(f"{'median microseconds a tensor':32}", *titles)
    for label, case in cases.items():
        times = (
            microseconds_a_tensor(name, case, arguments.repeats, sweeps[caches])
            for caches, name in columns
        )
        print(f"{label:32}", *(f"{each:18.2f}" for each in times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
