"""Sums over a device mesh, for clipping, skipping and trust ratios."""

import torch
import torch.distributed as dist

from ._binding import Binding


class MeshSums:
    """Reduces the sums of all tensors in one collective over the whole mesh. Each piece of a tensor
    is counted on one rank alone, so replicas do not inflate a norm, and all ranks get the same
    bits."""

    def __init__(self, bindings: list[Binding], device: torch.device) -> None:
        self.bindings = bindings
        sharded = [each.mesh for each in bindings if each.mesh is not None and each.is_sharded]
        mesh = sharded[0]
        if any(other != mesh for other in sharded):
            raise ValueError(
                "clipping, skipping and trust ratios need all sharded parameters of an optimizer "
                "on one device mesh"
            )
        coordinate = mesh.get_coordinate() or ()

        def counts_here(binding: Binding) -> bool:
            if not binding.tensor.global_rows:
                return not any(coordinate)
            places = zip(coordinate, binding.placements, strict=True)
            return not any(index for index, placement in places if placement.is_replicate())

        # Copying a mask makes a GPU wait, and stepping in backward comes here for each parameter.
        elsewhere = [not counts_here(each) for each in bindings]
        if len(set(elsewhere)) == 1:
            self._elsewhere = torch.full((1, 1), elsewhere[0], device=device)
        else:
            self._elsewhere = torch.tensor(elsewhere, device=device).unsqueeze(1)
        self._device_type = mesh.device_type
        self._group: dist.ProcessGroup | None
        if mesh.ndim == 1:
            self._group = mesh.get_group()
        elif mesh.size() == dist.get_world_size():
            self._group = dist.group.WORLD
        else:
            self._group = mesh._flatten().get_group()

    def reduce(self, sums: torch.Tensor) -> None:
        own = sums.view(-1, 2).masked_fill_(self._elsewhere, 0)
        if own.device.type == self._device_type:
            dist.all_reduce(own, group=self._group)
            return
        staged = own.to(self._device_type)  # FSDP has offloaded the shards, and NCCL needs a GPU
        dist.all_reduce(staged, group=self._group)
        own.copy_(staged)
