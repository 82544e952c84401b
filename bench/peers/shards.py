"""Tensors as the first rank's shards under FSDP2. A plain step has no collective, so the other
ranks need not exist."""

import contextlib
from collections.abc import Iterator
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS = 8


@contextlib.contextmanager
def absent_ranks() -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        yield
    finally:
        dist.destroy_process_group()


def as_shards(params: list[torch.Tensor]) -> list[torch.Tensor]:
    """They share their memory and their gradients' with these."""
    mesh, shards = init_device_mesh(params[0].device.type, (RANKS,)), []
    for param in params:
        shard = DTensor.from_local(param.detach(), mesh, [Shard(0)]).requires_grad_()
        shard.grad = DTensor.from_local(cast(torch.Tensor, param.grad), mesh, [Shard(0)])
        shards.append(shard)
    return shards
